//! What the drafter's last hidden states are scored by, a chunk of logits at a time.

mod distillation;
mod objective;

use std::mem::offset_of;

use dflash_kernels::ops::{
    CrossEntropy, CrossEntropyQuantise, DpaceWeights, Fp8, Outcome, Quantised, ScoredSlots, TallyMetrics, Totals,
};
use dflash_kernels::{Dtype, Tensor};
pub(super) use distillation::Teacher;
pub use objective::{Loss, Objective, Weighting, default_gamma};

use super::blocks::Pass;
use super::heads::{Chunk, DraftHead, HeadInput};
use super::parameters::Gradients;
use crate::weights::Matrix;
use crate::{Precision, Result};

/// The most bytes of logits that exist at once: on a GPU enough rows to fill it, on a CPU fewer. In distillation the
/// teacher's may take as much again.
const GPU_LOGITS: usize = 1280 << 20;
const CPU_LOGITS: usize = 256 << 20;

/// The tallies of the loss, of the labels' logits and of the logsumexps, side by side.
pub(super) const TOTALS_WIDTH: usize = 3 * Totals::WIDTH;

/// The loss of one pass.
pub(super) struct Scoring<'a> {
    pub(super) objective: Objective,
    pub(super) pass: &'a Pass,
    /// The counted slots.
    pub(super) input: HeadInput<'a>,
    /// For each slot its row among those.
    pub(super) slot_rows: &'a Tensor,
    pub(super) head: &'a dyn DraftHead,
    pub(super) lm_head: &'a Matrix,
    pub(super) teacher: Teacher<'a>,
}

impl Scoring<'_> {
    /// Adds the counted slots to the totals, and returns each one's outcome. If it `learns`, it writes the gradient of
    /// the normed slots and adds to those of the draft head.
    pub(super) fn run(&self, totals: &Tensor, learns: Option<(&Tensor, &Gradients)>) -> Result<Tensor> {
        let Self { objective, pass, input: HeadInput { normed, work, .. }, lm_head, .. } = *self;
        let by_slot: Vec<_> = (0..pass.block_size).map(|slot| objective.prior_weight(slot)).collect();
        let weights: Vec<_> = pass.counted.iter().map(|&slot| by_slot[slot as usize % pass.block_size]).collect();
        let weights = &work.column(&weights)?;
        let labels = &work.column(&pass.labels)?;
        let outcomes = &work.take_as(normed.rows(), Outcome::WIDTH, Dtype::F32)?;
        let head = self.head.loss(self.input, pass)?;
        let d_normed = learns.map(|(d_normed, _)| d_normed);
        let rounds_at_once = d_normed.is_some()
            && lm_head.precision() == Precision::Fp8
            && objective.loss != Loss::Kl
            && !head.adds_to_gradient();

        let size = self.chunk_size();
        for slots in (0..normed.rows()).step_by(size).map(|start| start..normed.rows().min(start + size)) {
            let [x, labels, weights, outcomes] =
                [normed, labels, weights, outcomes].map(|all| all.slice_rows(slots.clone()));
            work.scope(|| {
                let logits = work.take(x.rows(), lm_head.outputs())?;
                work.linear(&x, lm_head, None, &logits)?;
                let chunk = Chunk { slots, logits, labels, weights, outcomes };
                // E4M3 would round all but the likeliest tokens of a large vocabulary to zero.
                let rounded = rounds_at_once.then(|| work.fp8_room(&chunk.logits, false, Fp8::E5m2)).transpose()?;
                head.score(&chunk, &|| work.scope(|| self.token_loss(&chunk, rounded.as_ref())))?;
                match (d_normed.map(|all| all.slice_rows(chunk.slots)), &rounded) {
                    (Some(d_x), Some(rounded)) => work.quantised_input_gradient(rounded, lm_head, None, &d_x),
                    (Some(d_x), None) => work.input_gradient(&chunk.logits, Fp8::E5m2, lm_head, None, &d_x),
                    (None, _) => Ok(()),
                }
            })?;
        }

        let scored = ScoredSlots::new(outcomes, weights, self.slot_rows, pass.block_size);
        // D-PACE's weights are known only once whole blocks have been scored, and then multiply the gradient's rows.
        let is_dpace = objective.weighting == Weighting::Dpace;
        if is_dpace {
            work.run(DpaceWeights::new(scored, d_normed))?;
        }
        if let Some((d_normed, gradients)) = learns {
            head.backward(weights, d_normed, gradients)?;
        }
        let tally = |number: usize| totals.slice_cols(number * Totals::WIDTH..(number + 1) * Totals::WIDTH);
        work.run(TallyMetrics::new(scored, pass.data, is_dpace, &tally(0)))?;
        // A tally sums its weights, and the plain cross-entropy is the difference of these two sums.
        for (number, offset) in [(1, offset_of!(Outcome, of_label)), (2, offset_of!(Outcome, log_sum))] {
            let column = offset / size_of::<f32>();
            let terms = &outcomes.slice_cols(column..column + 1);
            let slots = ScoredSlots::new(outcomes, terms, self.slot_rows, pass.block_size);
            work.run(TallyMetrics::new(slots, pass.data, false, &tally(number)))?;
        }
        Ok(outcomes.clone())
    }

    /// The slots whose logits exist at once.
    fn chunk_size(&self) -> usize {
        let stream = self.input.work.stream;
        let slots = self.input.normed.rows();
        let budget = if stream.device().is_gpu() { GPU_LOGITS } else { CPU_LOGITS };
        let most = (budget / stream.dtype().bytes(1, self.lm_head.outputs())).min(slots);
        // Equal chunks suit a GPU best, but a dry run must meet the largest that can occur.
        if stream.is_dry_run() { most } else { slots.div_ceil(slots.div_ceil(most)) }
    }

    /// The cross-entropy of a chunk: in distillation with the teacher's labels, or its distributions. The gradient goes
    /// into `rounded` if there is that.
    fn token_loss(&self, chunk: &Chunk, rounded: Option<&Quantised>) -> Result<()> {
        let Chunk { logits, labels, weights, outcomes, .. } = chunk;
        let work = self.input.work;
        let score = |teacher| {
            let op = CrossEntropy { logits, labels, teacher, weights, outcomes };
            rounded.map_or_else(|| work.run(op), |out| work.run(CrossEntropyQuantise::new(op, false, out)))
        };
        if !self.objective.loss.distils() {
            return score(None);
        }
        let tensors = self.teacher.logits(self.pass, chunk, self.lm_head, work)?;
        let teacher = tensors.op(labels);
        work.run(teacher)?;
        score((self.objective.loss == Loss::Kl).then_some(teacher))
    }
}
