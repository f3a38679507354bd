//! The learning rate of a run whose length may change when it is resumed.

use dflash_models::drafter::Schedule;
use serde::{Deserialize, Serialize};

use super::Params;

/// What the rate of each step follows from.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Rate {
    steps: u64,
    /// In a run that was shortened: the first step after that, and the share of the peak rate that it would have had.
    decays_from: Option<(u64, f64)>,
}

impl Rate {
    pub(super) fn over(steps: u64) -> Self {
        Self { steps, decays_from: None }
    }

    /// The share of the peak rate.
    pub(super) fn factor(self, step: u64, params: &Params) -> f64 {
        match self.decays_from {
            Some((first, factor)) => factor * Schedule::Linear.factor(step - first + 1, self.steps - first + 1, 0.0),
            None => params.schedule.factor(step, self.steps, params.warmup),
        }
    }

    /// For a run that goes on with step `next`, and now has so many. A shorter schedule would make the rate drop at once.
    pub(super) fn resumed(self, next: u64, steps: u64, params: &Params) -> Self {
        let anew = Self::over(steps);
        if steps == self.steps || next > steps {
            return self;
        }
        let factor = self.factor(next.min(self.steps), params);
        let drops = steps < self.steps && factor > anew.factor(next, params);
        Self { decays_from: drops.then_some((next, factor)), ..anew }
    }
}
