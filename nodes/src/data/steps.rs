//! Which rows each step has, and how a step is cut into micro-batches. Neither depends on a process's devices or on timing.

use std::collections::HashSet;
use std::ops::Range;

use dflash_engine::Rank;
use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;

/// What a generator is for, so that no two share their numbers. Anchors have 1.
#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    Shuffle = 2,
    Synthetic = 3,
}

pub(crate) fn generator(seed: u64, number: u64, purpose: Purpose) -> ChaCha8Rng {
    let words = [seed, number, 0, purpose as u64].map(u64::to_le_bytes);
    ChaCha8Rng::from_seed(std::array::from_fn(|i| words[i / 8][i % 8]))
}

/// Deals row numbers into steps, epoch after epoch.
pub(crate) struct Dealer {
    rows: Range<usize>,
    batch_size: usize,
    /// The seed, if rows are shuffled.
    shuffle: Option<u64>,
    /// The epoch that was dealt from last, and its order.
    current: Option<(u64, Vec<usize>)>,
}

impl Dealer {
    pub(crate) fn new(rows: Range<usize>, batch_size: usize, shuffle: Option<u64>) -> Self {
        Self { rows, batch_size, shuffle, current: None }
    }

    pub(crate) fn steps_per_epoch(&self) -> u64 {
        self.rows.len().div_ceil(self.batch_size) as u64
    }

    /// The epoch and the rows of the step that follows `done` others. An epoch's last step may be short.
    pub(crate) fn deal(&mut self, done: u64) -> (u64, &[usize]) {
        let epoch = done / self.steps_per_epoch();
        let within = (done % self.steps_per_epoch()) as usize;
        self.current.take_if(|(current, _)| *current != epoch);
        let (_, order) = self.current.get_or_insert_with(|| {
            let mut order: Vec<_> = self.rows.clone().collect();
            self.shuffle.into_iter().for_each(|seed| order.shuffle(&mut generator(seed, epoch, Purpose::Shuffle)));
            (epoch, order)
        });
        (epoch, &order[within * self.batch_size..self.rows.len().min((within + 1) * self.batch_size)])
    }
}

/// Groups rows into few micro-batches of nearly equal size, each within `budget` tokens unless it is one longer row.
pub(crate) fn balance<T>(mut rows: Vec<T>, tokens: impl Fn(&T) -> usize, budget: usize) -> Vec<Vec<T>> {
    let least = rows.iter().map(|row| tokens(row).min(budget)).sum::<usize>().div_ceil(budget);
    let mut batches: Vec<(usize, Vec<T>)> = (0..least).map(|_| (0, Vec::new())).collect();
    rows.sort_by_key(|row| std::cmp::Reverse(tokens(row)));
    for row in rows {
        match batches
            .iter_mut()
            .min_by_key(|(size, _)| *size)
            .filter(|(size, _)| *size == 0 || size + tokens(&row) <= budget)
        {
            Some((size, batch)) => {
                *size += tokens(&row);
                batch.push(row);
            }
            None => batches.push((tokens(&row), vec![row])),
        }
    }
    batches.into_iter().map(|(_, batch)| batch).collect()
}

/// The rows of a step that fall to one rank, so that all have about the same size. Ties go round with the step.
pub(crate) fn share_of(rows: &[usize], size: impl Fn(usize) -> usize, rank: Rank, step: u64) -> Vec<usize> {
    let mut by_size = rows.to_vec();
    by_size.sort_by_key(|&row| std::cmp::Reverse(size(row)));
    let mut loads = vec![0; rank.count];
    let mut own = HashSet::new();
    for row in by_size {
        let ranks = (0..rank.count).map(|offset| (step as usize + offset) % rank.count);
        let idlest = ranks.min_by_key(|&other| loads[other]).unwrap_or(0);
        loads[idlest] += size(row).max(1);
        own.extend((idlest == rank.index).then_some(row));
    }
    rows.iter().copied().filter(|row| own.contains(row)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_epoch_has_each_row_once_in_its_own_order() {
        let mut dealer = Dealer::new(0..10, 4, Some(7));
        let steps: Vec<_> = (0..6).map(|done| dealer.deal(done).1.to_vec()).collect();
        assert_eq!(steps.iter().map(Vec::len).collect::<Vec<_>>(), [4, 4, 2, 4, 4, 2]);
        let mut first = steps[..3].concat();
        let mut second = steps[3..].concat();
        assert_ne!(first, second);
        first.sort();
        second.sort();
        assert_eq!((first, second), ((0..10).collect(), (0..10).collect()));
        assert_eq!(Dealer::new(0..10, 4, Some(7)).deal(4), (1, &steps[4][..]));
    }

    #[test]
    fn ranks_share_a_step_by_size_and_take_turns_at_a_single_row() {
        let shares =
            |rows: &[usize], step| [0, 1].map(|index| share_of(rows, |row| row, Rank { index, count: 2 }, step));
        assert_eq!(shares(&[2, 9, 3, 4], 0), [vec![9], vec![2, 3, 4]]);
        assert_eq!(shares(&[5], 1), [vec![], vec![5]]);
    }

    #[test]
    fn micro_batches_are_even_and_within_the_budget() {
        assert_eq!(balance(vec![10, 60, 50, 40], |&n| n, 100), [vec![60, 10], vec![50, 40]]);
        assert_eq!(balance(vec![60, 60, 60], |&n| n, 100), [[60], [60], [60]]);
        assert_eq!(balance(vec![10, 30_000, 10], |&n| n, 100), [vec![30_000], vec![10, 10]]);
        assert!(balance(vec![], |&n: &usize| n, 100).is_empty());
    }
}
