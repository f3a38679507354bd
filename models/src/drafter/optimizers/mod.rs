//! One update of a drafter's master weights, and the learning rate over a run.

mod muon;
mod schedule;

use std::ops::Range;

use dflash_kernels::ops::{AdamW, Clipping, Lerp};
use dflash_kernels::{Member, Tensor};
pub use muon::Muon;
pub use schedule::Schedule;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::parameters::ParameterTable;
use crate::Result;
use crate::workspace::Workspace;

/// What updates the weights.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Optimizer {
    /// AdamW for all.
    #[default]
    Adamw,
    /// Muon for the matrices, and AdamW for the rest.
    Muon,
}

/// What is the same for all parts of one update.
#[derive(Clone, Copy)]
pub(super) struct Step<'a> {
    pub(super) table: &'a ParameterTable,
    pub(super) optimizer: Optimizer,
    pub(super) muon: Muon,
    pub(super) clipping: Clipping<'a>,
    pub(super) lr: f32,
    pub(super) weight_decay: f32,
    /// About the mean age of the averaged weights, as a share of the updates.
    pub(super) average: f32,
    /// Which update this is, from 1.
    pub(super) number: u64,
}

/// An update of the columns `span` of the flat rows. The tensors have just those.
pub(super) struct Update<'a> {
    pub(super) step: Step<'a>,
    pub(super) span: Range<usize>,
    pub(super) master: &'a Tensor,
    /// Receives the new weights, where the products take bf16.
    pub(super) bf16: Option<&'a Tensor>,
    /// Cleared by the update.
    pub(super) gradients: &'a Tensor,
    /// The running means of the gradients and of their squares.
    pub(super) moments: [&'a Tensor; 2],
    /// The moving average of the master weights.
    pub(super) average: Option<&'a Tensor>,
}

impl Update<'_> {
    /// With a `member`, work that all would repeat is shared out over its group.
    pub(super) fn run(&self, member: Option<&mut Member>, work: Workspace<'_>) -> Result<()> {
        match self.step.optimizer {
            Optimizer::Adamw => self.adamw(self.span.clone(), work),
            Optimizer::Muon => {
                self.step
                    .table
                    .plain_parts()
                    .filter(|part| self.span.contains(&part.start))
                    .try_for_each(|part| self.adamw(part, work))?;
                self.muon(member, work)
            }
        }?;
        // The horizon grows with the run, so the average is as good at any length, and soon forgets the first weights.
        let share = (self.step.average * self.step.number as f32).recip().min(1.0);
        self.average.map_or(Ok(()), |average| work.run(Lerp::new(self.master, share, average)))
    }

    fn adamw(&self, part: Range<usize>, work: Workspace<'_>) -> Result<()> {
        let part = part.start - self.span.start..part.end - self.span.start;
        let Self { step: Step { clipping, lr, weight_decay, number: update, .. }, moments: [mean, square], .. } = *self;
        let [weights, gradients, mean, square] =
            &[self.master, self.gradients, mean, square].map(|flat| flat.slice_cols(part.clone()));
        let bf16 = self.bf16.map(|flat| flat.slice_cols(part));
        work.run(AdamW { weights, gradients, mean, square, rounded: bf16.as_ref(), clipping, lr, weight_decay, update })
    }
}
