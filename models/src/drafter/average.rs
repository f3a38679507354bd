//! The moving average of a drafter's weights, as held-out rows meet it.

use dflash_kernels::ops::Fill;
use dflash_kernels::{Arena, Stream};

use super::trainer::State;
use super::{Drafter, Trainer};
use crate::workspace::Workspace;
use crate::{Error, Result};

/// The row of the weights' average in a state, after the master weights and the two moments.
pub(super) const AVERAGE: usize = 3;

impl Drafter {
    /// How many rows its trainer's state has.
    pub(super) fn state_rows(&self) -> usize {
        AVERAGE + usize::from(self.average > 0.0)
    }
}

impl Trainer {
    /// Puts the weights' average, if it has one, in the place of the weights that learn, or with `false` puts those back.
    /// All members must make both calls, after an update and before the next pass that learns.
    pub fn use_average(&mut self, is_used: bool, stream: &Stream, arena: &Arena) -> Result<()> {
        if self.drafter.state_rows() <= AVERAGE || self.updates == 0 || self.uses_average == is_used {
            return Ok(());
        }
        self.uses_average = is_used;
        // The gradients are zero between steps, so the master weights can wait in their row.
        let spare = &self.flat_gradients();
        match &self.state {
            State::Apart(shards) => {
                let row = if is_used { AVERAGE } else { 0 };
                return shards.publish(row, self.member.as_mut(), Workspace { stream, arena });
            }
            State::Whole(rows) if is_used => {
                stream.copy(&rows[0], spare)?;
                stream.copy(&rows[AVERAGE], &rows[0])?;
            }
            State::Whole(rows) => {
                stream.copy(spare, &rows[0])?;
                stream.run(Fill::constant(spare, 0.0))?;
            }
        }
        self.drafter.refresh_copies(stream)
    }

    pub(super) fn expect_own_weights(&self) -> Result<()> {
        if self.uses_average {
            return Err(Error::Settings(
                "with average, only held-out rows can follow an update within its step".into(),
            ));
        }
        Ok(())
    }
}
