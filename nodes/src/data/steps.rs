//! Which rows each step has, and how a step is cut into micro-batches. Neither depends on a process's devices or on timing.

use std::collections::HashSet;

use dflash_engine::Rank;
use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;

use super::mix::Mix;

/// What a generator is for, so that no two share their numbers. Anchors have 1.
#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    Shuffle = 2,
    Synthetic = 3,
}

pub(crate) fn generator(seed: u64, number: u64, purpose: Purpose) -> ChaCha8Rng {
    generator_of_source(seed, number, 0, purpose)
}

fn generator_of_source(seed: u64, number: u64, source: u64, purpose: Purpose) -> ChaCha8Rng {
    let words = [seed, number, source, purpose as u64].map(u64::to_le_bytes);
    ChaCha8Rng::from_seed(std::array::from_fn(|i| words[i / 8][i % 8]))
}

/// A row's index, and how often it has been drawn before.
pub(crate) type Draw = (usize, u64);

/// Deals rows into steps, epoch after epoch.
pub(crate) struct Dealer {
    mix: Mix,
    /// How many rows each source gives to an epoch.
    quotas: Vec<usize>,
    batch_size: usize,
    /// The seed, if rows are shuffled.
    shuffle: Option<u64>,
    /// The epoch that was dealt from last, and its order.
    current: Option<(u64, Vec<Draw>)>,
}

impl Dealer {
    /// Unless rows may be `repeated` within an epoch, weights only decide which come first.
    pub(crate) fn new(mix: Mix, repeated: bool, batch_size: usize, shuffle: Option<u64>) -> Self {
        let by_share = |share: f64| ((share * mix.count() as f64).round() as usize).max(1);
        let quotas =
            mix.sources.iter().map(|s| if mix.is_weighted && repeated { by_share(s.share) } else { s.rows.len() });
        Self { quotas: quotas.collect(), mix, batch_size, shuffle, current: None }
    }

    pub(crate) fn steps_per_epoch(&self) -> u64 {
        self.quotas.iter().sum::<usize>().div_ceil(self.batch_size) as u64
    }

    fn shuffled(&self, rows: impl Iterator<Item = usize>, source: usize, pass: u64) -> Vec<Draw> {
        let mut order: Vec<_> = rows.map(|row| (row, pass)).collect();
        if let Some(seed) = self.shuffle {
            order.shuffle(&mut generator_of_source(seed, pass, source as u64, Purpose::Shuffle));
        }
        order
    }

    /// Each source goes through its rows at its own pace, and its draws are spread evenly over the epoch.
    fn order(&self, epoch: u64) -> Vec<Draw> {
        if !self.mix.is_weighted {
            return self.shuffled(self.mix.rows(), 0, epoch);
        }
        let mut timed = Vec::new();
        for (number, (source, &quota)) in self.mix.sources.iter().zip(&self.quotas).enumerate() {
            let before = epoch * quota as u64;
            let rows = source.rows.len() as u64;
            let passes = (before / rows..).flat_map(|pass| self.shuffled(source.rows.clone(), number, pass));
            let draws = passes.skip((before % rows) as usize).take(quota).enumerate();
            timed.extend(draws.map(|(place, draw)| ((place as f64 + 0.5) / source.share, draw)));
        }
        timed.sort_by(|a, b| a.0.total_cmp(&b.0));
        timed.into_iter().map(|(_, draw)| draw).collect()
    }

    /// The rows of the step that follows `done` others. An epoch's last step may be short.
    pub(crate) fn deal(&mut self, done: u64) -> Vec<Draw> {
        let epoch = done / self.steps_per_epoch();
        let within = (done % self.steps_per_epoch()) as usize;
        let current = self.current.take().filter(|(current, _)| *current == epoch);
        let current = current.unwrap_or_else(|| (epoch, self.order(epoch)));
        self.current.insert(current).1.chunks(self.batch_size).nth(within).unwrap_or_default().into()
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
pub(crate) fn share_of<T: Copy + Eq + std::hash::Hash>(
    rows: &[T],
    size: impl Fn(T) -> usize,
    rank: Rank,
    step: u64,
) -> Vec<T> {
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
        let dealer = || Dealer::new(Mix::single(0..10), true, 4, Some(7));
        let mut whole = dealer();
        let steps: Vec<Vec<_>> =
            (0..6).map(|done| whole.deal(done).into_iter().map(|(row, _)| row).collect()).collect();
        assert_eq!(steps.iter().map(Vec::len).collect::<Vec<_>>(), [4, 4, 2, 4, 4, 2]);
        let mut first = steps[..3].concat();
        let mut second = steps[3..].concat();
        assert_ne!(first, second);
        first.sort();
        second.sort();
        assert_eq!((first, second), ((0..10).collect(), (0..10).collect()));
        assert_eq!(dealer().deal(4), steps[4].iter().map(|&row| (row, 1)).collect::<Vec<_>>());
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
