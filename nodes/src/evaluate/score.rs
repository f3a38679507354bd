//! What trials say of a drafter.

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;
use statrs::distribution::{ContinuousCDF, StudentsT};

use super::{Trial, Trials};

/// Student's t at 97.5%, by degrees of freedom.
fn quantile(freedom: usize) -> f64 {
    StudentsT::new(0.0, 1.0, freedom as f64).map_or(f64::INFINITY, |t| t.inverse_cdf(0.975))
}

/// Tokens per round, over all rounds.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Acceptance {
    /// The mean.
    pub acceptance: f64,
    /// Its 95% confidence interval, for which it takes two rows. Rows vary, not rounds: those of one row go together.
    pub interval: Option<[f64; 2]>,
    /// The rows.
    pub rows: usize,
    /// The rounds.
    pub rounds: usize,
}

impl Acceptance {
    fn of<'a>(trials: impl Iterator<Item = &'a Trial>) -> Self {
        Self::of_rounds(
            trials.map(|trial| (trial.row, trial.acceptance_lengths.iter().sum(), trial.acceptance_lengths.len())),
        )
    }

    /// From each turn's row, tokens and rounds.
    pub(super) fn of_rounds(turns: impl Iterator<Item = (u64, usize, usize)>) -> Self {
        let mut by_row = BTreeMap::<u64, (usize, usize)>::new();
        for (row, tokens, rounds) in turns {
            let sums = by_row.entry(row).or_default();
            *sums = (sums.0 + tokens, sums.1 + rounds);
        }
        let rows = by_row.len();
        let (tokens, rounds) = by_row.values().fold((0, 0), |all, one| (all.0 + one.0, all.1 + one.1));
        let acceptance = tokens as f64 / rounds as f64;
        let interval = (rows > 1 && rounds > 0).then(|| {
            let squares: f64 =
                by_row.values().map(|&(tokens, rounds)| (tokens as f64 - acceptance * rounds as f64).powi(2)).sum();
            let margin = quantile(rows - 1) * (squares * rows as f64 / (rows - 1) as f64).sqrt() / rounds as f64;
            [(acceptance - margin).max(1.0), acceptance + margin]
        });
        Self { acceptance, interval, rows, rounds }
    }
}

impl fmt::Display for Acceptance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let interval = self.interval.map(|[low, high]| format!(" (95%: {low:.2} to {high:.2})")).unwrap_or_default();
        write!(f, "{:.2}{interval} over {} rows and {} rounds", self.acceptance, self.rows, self.rounds)
    }
}

/// What `eval --json` prints.
#[derive(Serialize)]
pub struct Score {
    /// Over all prompts.
    #[serde(flatten)]
    pub overall: Acceptance,
    /// Tokens a second with the drafter over those without, prefills aside.
    pub speedup: f64,
    /// The first of those.
    pub tokens_per_s: f64,
    /// The second.
    pub plain_tokens_per_s: f64,
    /// For each slot from 1, the share of rounds that accepted its drafted token.
    pub slots: Vec<f64>,
    /// For the rows that have one.
    pub categories: BTreeMap<String, Acceptance>,
    /// Every turn, in the order of the data.
    pub prompts: Vec<Trial>,
}

impl Score {
    /// Sums up the trials of a drafter with blocks of this size.
    pub fn of(Trials { turns: mut prompts, tokens, seconds }: Trials, block_size: usize) -> Result<Self, &'static str> {
        prompts.sort_by_key(|trial| (trial.row, trial.turn));
        let overall = Acceptance::of(prompts.iter());
        if overall.rounds == 0 {
            return Err("no reply had a second token, so the drafter was never asked");
        }
        let longer_than =
            |slot| prompts.iter().flat_map(|trial| &trial.acceptance_lengths).filter(|&&length| length > slot).count();
        let mut grouped = BTreeMap::<String, Vec<&Trial>>::new();
        prompts.iter().for_each(|trial| {
            trial.category.iter().for_each(|name| grouped.entry(name.clone()).or_default().push(trial))
        });
        let [tokens_per_s, plain_tokens_per_s] = [0, 1].map(|side| tokens[side] as f64 / seconds[side]);
        Ok(Self {
            overall,
            speedup: tokens_per_s / plain_tokens_per_s,
            tokens_per_s,
            plain_tokens_per_s,
            slots: (1..block_size).map(|slot| longer_than(slot) as f64 / overall.rounds as f64).collect(),
            categories: grouped.into_iter().map(|(name, trials)| (name, Acceptance::of(trials.into_iter()))).collect(),
            prompts,
        })
    }
}

/// What the acceptance by position says of the block size. The target's pass grows with the block once many rows share it.
fn block_advice(slots: &[f64]) -> Option<String> {
    let gain = |size: usize| slots[..size - 1].iter().sum::<f64>();
    let own = slots.len() + 1;
    let smaller = (2..=own * 3 / 4).find(|&size| gain(size) >= 0.95 * gain(own) && gain(own) > 0.0);
    match smaller {
        Some(size) => Some(format!(
            "a block of {size} would give about {:.2}, for less work on a busy server; try --block-size {size}",
            1.0 + gain(size)
        )),
        None => slots.last().filter(|&&last| last >= 0.15 && own < 32).map(|last| {
            format!(
                "{:.0}% of rounds fill the block; a larger one may accept more after fine-tuning at that size",
                100.0 * last
            )
        }),
    }
}

impl fmt::Display for Score {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { overall, speedup, tokens_per_s, plain_tokens_per_s, slots, categories, prompts } = self;
        writeln!(f, "acceptance length {overall}")?;
        writeln!(
            f,
            "  acceptance by position:{}",
            slots.iter().map(|share| format!(" {:.0}%", 100.0 * share)).collect::<String>()
        )?;
        block_advice(slots).iter().try_for_each(|advice| writeln!(f, "  {advice}"))?;
        categories.iter().try_for_each(|(name, acceptance)| writeln!(f, "  {}: {acceptance}", name.escape_debug()))?;
        writeln!(
            f,
            "  speed-up {speedup:.2}: {tokens_per_s:.1} tokens/s, and {plain_tokens_per_s:.1} without the drafter"
        )?;
        match prompts.iter().filter(|trial| !trial.identical).count() {
            0 => write!(f, "  all {} replies are the target's own", prompts.len()),
            differing => write!(
                f,
                "  {differing} of {} replies differ from plain decoding, from a token that rounding decides; the log has each greedy one's gap",
                prompts.len()
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_advice_on_blocks_follows_the_last_positions() {
        assert!(
            super::block_advice(&[0.5, 0.2, 0.1, 0.0, 0.0, 0.0, 0.0])
                .unwrap()
                .starts_with("a block of 4 would give about 1.80")
        );
        assert!(super::block_advice(&[0.8, 0.6, 0.4]).unwrap().starts_with("40% of rounds fill the block"));
        assert_eq!(super::block_advice(&[0.5, 0.2, 0.1]), None);
    }

    #[test]
    fn the_quantiles_are_those_of_the_tables() {
        let found = [1, 2, 5, 30, 1000, 1_000_000].map(|freedom| (super::quantile(freedom) * 1e3).round() / 1e3);
        assert_eq!(found, [12.706, 4.303, 2.571, 2.042, 1.962, 1.96]);
    }
}
