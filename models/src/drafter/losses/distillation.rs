//! The teacher logits of distillation: the target's own, computed from its final hidden state.

use std::ops::Range;

use dflash_kernels::ops::TeacherLogits;
use dflash_kernels::{Dtype, Tensor};

use super::Shortlist;
use crate::Result;
use crate::drafter::blocks::Pass;
use crate::layers::LogitsSpec;
use crate::weights::Matrix;
use crate::workspace::Workspace;

/// The target, as far as a micro-batch's features hold it.
pub(crate) struct Teacher<'a> {
    /// Those of the whole micro-batch.
    pub(crate) features: &'a Tensor,
    /// The columns of the final hidden state. Only a loss that distils may count on them.
    pub(crate) final_state: Range<usize>,
    pub(crate) logits: LogitsSpec,
}

/// The teacher logits of a chunk, a row for each distinct position.
pub(crate) struct ChunkLogits {
    logits: Tensor,
    summaries: Tensor,
    of_slots: Tensor,
    /// Each slot's likeliest token.
    pub(super) labels: Tensor,
}

impl Teacher<'_> {
    /// Computes them for some counted slots, and sums them up.
    pub(super) fn logits(
        &self,
        pass: &Pass,
        slots: Range<usize>,
        lm_head: &Matrix,
        work: Workspace<'_>,
    ) -> Result<ChunkLogits> {
        let (mut positions, of_slots) = pass.teacher_rows(slots);
        if work.stream.is_dry_run() {
            positions.resize(of_slots.len().min(self.features.rows()), 0);
        }
        let states = &work.gather(&self.features.slice_cols(self.final_state.clone()), &work.column(&positions)?)?;
        let logits = self.logits.compute(states, lm_head, work)?;
        let summaries = work.take_as(positions.len(), TeacherLogits::SUMMARY, Dtype::F32)?;
        let of_slots = work.column(&of_slots)?;
        let chunk = ChunkLogits { logits, summaries, labels: work.take_like(&of_slots)?, of_slots };
        work.run(chunk.op()).map(|()| chunk)
    }
}

impl ChunkLogits {
    /// Weighs them as the drafter's are, so that the loss is still least where the two agree. The labels stay.
    pub(super) fn weigh(&self, shortlist: &Shortlist, work: Workspace<'_>) -> Result<()> {
        shortlist.weigh(&self.logits, work)?;
        work.scope(|| work.run(TeacherLogits { labels: &work.take_like(&self.labels)?, ..self.op() }))
    }

    pub(crate) fn op(&self) -> TeacherLogits<'_> {
        let Self { logits, summaries, of_slots, labels } = self;
        TeacherLogits { logits, summaries, of_slots, labels }
    }
}
