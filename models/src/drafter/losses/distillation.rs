//! The teacher logits of distillation: the target's own, computed from its final hidden state.

use dflash_kernels::ops::TeacherLogits;
use dflash_kernels::{Dtype, Tensor};

use crate::Result;
use crate::drafter::blocks::Pass;
use crate::drafter::heads::Chunk;
use crate::layers::LogitsSpec;
use crate::weights::Matrix;
use crate::workspace::Workspace;

/// The target, as far as a micro-batch's features hold it.
pub(crate) struct Teacher<'a> {
    /// Those of the whole micro-batch.
    pub(crate) features: &'a Tensor,
    /// The columns of the final hidden state. Only a loss that distils may count on them.
    pub(crate) final_state: std::ops::Range<usize>,
    pub(crate) logits: LogitsSpec,
}

/// The teacher logits of a chunk, a row for each distinct position.
pub(super) struct ChunkLogits {
    logits: Tensor,
    summaries: Tensor,
    of_slots: Tensor,
}

impl Teacher<'_> {
    pub(super) fn logits(
        &self,
        pass: &Pass,
        chunk: &Chunk,
        lm_head: &Matrix,
        work: Workspace<'_>,
    ) -> Result<ChunkLogits> {
        let (mut positions, of_slots) = pass.teacher_rows(chunk.slots.clone());
        if work.stream.is_dry_run() {
            positions.resize(of_slots.len().min(self.features.rows()), 0);
        }
        let states = &work.gather(&self.features.slice_cols(self.final_state.clone()), &work.column(&positions)?)?;
        let logits = self.logits.compute(states, lm_head, work)?;
        let summaries = work.take_as(positions.len(), TeacherLogits::SUMMARY, Dtype::F32)?;
        Ok(ChunkLogits { logits, summaries, of_slots: work.column(&of_slots)? })
    }
}

impl ChunkLogits {
    /// Sums them up, and replaces the labels by their likeliest tokens.
    pub(super) fn op<'a>(&'a self, labels: &'a Tensor) -> TeacherLogits<'a> {
        TeacherLogits { logits: &self.logits, summaries: &self.summaries, of_slots: &self.of_slots, labels }
    }
}
