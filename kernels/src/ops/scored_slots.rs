//! The slots of a pass after the loss has scored those that count.

use super::Outcome;
use crate::{Dtype, Result, Tensor};

/// What [`DpaceWeights`](super::DpaceWeights) and [`TallyMetrics`](super::TallyMetrics) work on.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct ScoredSlots<'a> {
    /// An [`Outcome`] for each slot that counts.
    pub outcomes: &'a Tensor,
    /// Their weights, as one f32 column.
    pub weights: &'a Tensor,
    /// For every slot its row in those two, or [`NO_ROW`](super::NO_ROW).
    pub slot_rows: &'a Tensor,
    /// Slots in a block, at most 32.
    pub block_size: usize,
}

impl<'a> ScoredSlots<'a> {
    /// The slots of whole blocks.
    pub fn new(outcomes: &'a Tensor, weights: &'a Tensor, slot_rows: &'a Tensor, block_size: usize) -> Self {
        Self { outcomes, weights, slot_rows, block_size }
    }

    pub(super) fn validate(&self) -> Result<()> {
        let counted = self.outcomes.rows();
        Outcome::expect(self.outcomes, counted)?;
        self.weights.expect("the slots' weights", counted, 1, Dtype::F32)?;
        self.slot_rows.expect("the slots' rows", self.slot_rows.rows().next_multiple_of(self.block_size), 1, Dtype::U32)
    }
}
