//! What the drafter's last hidden states are scored by, a chunk of logits at a time.

mod distillation;
mod objective;
mod shortlist;

use std::mem::offset_of;
use std::ops::Range;

use dflash_kernels::ops::{
    BlendedLoss, CrossEntropy, CrossEntropyQuantise, DpaceWeights, Fp8, Outcome, Quantised, ScoreLabels, ScoredSlots,
    TallyMetrics, Totals,
};
use dflash_kernels::{Dtype, Tensor};
pub(super) use distillation::{ChunkLogits, Teacher};
pub use objective::{Loss, Objective, TokenLoss, Weighting, default_gamma};
pub(super) use shortlist::{Sampler, Shortlist};

use super::heads::{Chunk, Chunking, DraftHead, HeadInput, HeadPass, Scored};
use crate::weights::Matrix;
use crate::workspace::Output;
use crate::{Precision, Result};

/// The most bytes of logits that exist at once: on a GPU enough rows to fill it, on a CPU fewer. In distillation the
/// teacher's may take as much again.
const GPU_LOGITS: usize = 1280 << 20;
const CPU_LOGITS: usize = 256 << 20;
/// A GPU's largest products take this many rows at a time.
const GPU_TILE: usize = 512;

/// The tallies of the loss, of the labels' logits and of the logsumexps, side by side.
pub(super) const TOTALS_WIDTH: usize = 3 * Totals::WIDTH;

/// The loss of one pass.
pub(super) struct Scoring<'a> {
    /// For the slots' weights.
    pub(super) objective: Objective,
    pub(super) loss: TokenLoss,
    pub(super) of: HeadPass<'a>,
    /// The counted slots.
    pub(super) input: HeadInput<'a>,
    pub(super) head: &'a dyn DraftHead,
    pub(super) head_needs_teacher: bool,
    pub(super) lm_head: &'a Matrix,
    pub(super) teacher: Teacher<'a>,
    /// Set if each chunk is scored over a shortlist, and not the whole vocabulary.
    pub(super) sampler: Option<Sampler>,
}

/// The counted slots of a chunk, with their blocks if they make up whole ones.
type Cut = (Range<usize>, Option<Range<usize>>);

impl Scoring<'_> {
    /// Adds the counted slots to the totals, and returns each one's outcome. In learning, it writes the gradient of the
    /// normed slots and adds to those of the draft head.
    pub(super) fn run(&self, totals: &Tensor, d_normed: Option<&Tensor>) -> Result<Tensor> {
        let Self { objective, of: HeadPass { pass, .. }, input: HeadInput { normed, work, .. }, lm_head, .. } = *self;
        let by_place: Vec<_> = (0..pass.verified()).map(|place| objective.prior_weight(place)).collect();
        let weights: Vec<_> = pass.counted.iter().map(|&slot| by_place[pass.place_of_label(slot)]).collect();
        let weights = &work.column(&weights)?;
        let labels = &work.column(&pass.labels)?;
        let outcomes = &work.take_as(normed.rows(), Outcome::WIDTH, Dtype::F32)?;
        let overlaps = &work.take_like(weights)?;
        let slot_rows = &work.column(&pass.rows_of_labels())?;
        let scored = ScoredSlots::new(outcomes, weights, slot_rows, pass.verified());
        let head = self.head.loss(self.input, self.of)?;
        let is_dpace = objective.weighting == Weighting::Dpace;
        let rounds_at_once =
            d_normed.is_some() && lm_head.precision() == Precision::Fp8 && !self.loss.is_soft() && !head.uses_logits();

        for (slots, blocks) in self.cuts() {
            let [x, labels, weights, outcomes, overlaps] =
                [normed, labels, weights, outcomes, overlaps].map(|all| all.slice_rows(slots.clone()));
            let d_x = d_normed.map(|all| all.slice_rows(slots.clone()));
            work.scope(|| {
                let draw = |sampler: Sampler| sampler.draw(&pass.labels[slots.clone()], lm_head, work);
                let shortlist = self.sampler.map(draw).transpose()?;
                let shortlist = shortlist.as_ref();
                let lm_head = shortlist.map_or(lm_head, |shortlist| &shortlist.lm_head);
                let labels = shortlist.map_or(labels, |shortlist| shortlist.labels.clone());
                let logits = &work.take(x.rows(), lm_head.outputs())?;
                let output = &if rounds_at_once { work.output(logits.clone(), Precision::Fp8)? } else { logits.into() };
                work.linear(&x, lm_head, None, output)?;
                head.add_bias(slots.clone(), logits)?;
                // E4M3 would round all but the likeliest tokens of a large vocabulary to zero.
                let rounded = rounds_at_once.then(|| work.fp8_room(logits, false, Fp8::E5m2)).transpose()?;
                work.scope(|| {
                    let teacher = self.teacher_logits(&slots, shortlist)?;
                    let labels = teacher.as_ref().filter(|_| self.loss.relabels()).map_or(labels, |t| t.labels.clone());
                    let logits = logits.clone();
                    let chunk = &Chunk { slots, logits, shortlist, labels, weights, outcomes, overlaps, teacher };
                    if let Some(blocks) = blocks.filter(|_| is_dpace) {
                        self.weigh_in_advance(chunk, blocks, scored)?;
                    }
                    head.score(chunk, &|d_logsumexps| {
                        self.token_loss(chunk, d_logsumexps, rounded.as_ref().map(|out| (output, out)))
                    })
                })?;
                match (d_x, &rounded) {
                    (Some(d_x), Some(rounded)) => work.quantised_input_gradient(rounded, lm_head, None, &d_x),
                    (Some(d_x), None) => work.input_gradient(logits, Fp8::E5m2, lm_head, None, &d_x),
                    (None, _) => Ok(()),
                }
            })?;
        }

        // D-PACE's weights are known only once whole blocks have been scored, and then multiply the gradient's rows.
        if is_dpace && self.head.chunking() == Chunking::Slots {
            work.run(DpaceWeights::new(scored, d_normed))?;
        }
        head.finish(Scored { weights, outcomes, overlaps }, d_normed)?;
        self.tally(scored, totals).map(|()| outcomes.clone())
    }

    fn cuts(&self) -> Vec<Cut> {
        let pass = self.of.pass;
        let stream = self.input.work.stream;
        let slots = self.input.normed.rows();
        let budget = if stream.device().is_gpu() { GPU_LOGITS } else { CPU_LOGITS };
        let columns = self.sampler.map_or(self.lm_head.outputs(), |sampler| sampler.size);
        let fitting = budget / stream.dtype().bytes(1, columns);
        let tile = if stream.device().is_gpu() && fitting >= GPU_TILE { GPU_TILE } else { 1 };
        let most = (fitting / tile * tile).min(slots);
        if let Some(sampler) = self.sampler {
            return sampler.chunks(&pass.labels, most).into_iter().map(|slots| (slots, None)).collect();
        }
        let cut = |count: usize, most: usize| {
            // Equal chunks suit a GPU best, but a dry run must meet the largest that can occur.
            let size = if stream.is_dry_run() { most } else { count.div_ceil(count.div_ceil(most)) };
            (0..count).step_by(size).map(move |start| start..count.min(start + size))
        };
        let most_blocks = match self.head.chunking() {
            Chunking::Slots => {
                let cuts = cut(slots.div_ceil(tile), most.div_ceil(tile));
                return cuts.map(|tiles| (tiles.start * tile..slots.min(tiles.end * tile), None)).collect();
            }
            Chunking::Blocks if most < slots => (most / (pass.verified() - 1)).max(1),
            Chunking::Blocks | Chunking::Never => pass.blocks(),
        };
        let cuts = cut(pass.blocks(), most_blocks).map(|blocks| (pass.counted_in(blocks.clone()), Some(blocks)));
        cuts.filter(|(slots, _)| !slots.is_empty()).collect()
    }

    fn teacher_logits(&self, slots: &Range<usize>, shortlist: Option<&Shortlist>) -> Result<Option<ChunkLogits>> {
        if !self.loss.distils() && !self.head_needs_teacher {
            return Ok(None);
        }
        let work = self.input.work;
        let lm_head = shortlist.map_or(self.lm_head, |shortlist| &shortlist.lm_head);
        let teacher = self.teacher.logits(self.of.pass, slots.clone(), lm_head, work)?;
        if let Some(shortlist) = shortlist.filter(|_| self.loss.is_soft()) {
            teacher.weigh(shortlist, work)?;
        }
        Ok(Some(teacher))
    }

    /// Gives a chunk of whole blocks D-PACE's weights before its loss, for one more pass over its logits.
    fn weigh_in_advance(&self, chunk: &Chunk<'_>, blocks: Range<usize>, all: ScoredSlots<'_>) -> Result<()> {
        let work = self.input.work;
        work.run(ScoreLabels::new(&chunk.logits, Some(&chunk.labels), &chunk.outcomes))?;
        let slot_rows = &all.slot_rows.slice_rows(blocks.start * all.block_size..blocks.end * all.block_size);
        work.run(DpaceWeights::new(ScoredSlots::new(all.outcomes, all.weights, slot_rows, all.block_size), None))
    }

    /// Scores a chunk's logits. Their gradient replaces them, unless `rounded` has the LM head's output and room for it.
    fn token_loss(
        &self,
        chunk: &Chunk<'_>,
        d_logsumexps: Option<&Tensor>,
        rounded: Option<(&Output, &Quantised)>,
    ) -> Result<()> {
        let Chunk { logits, labels, weights, outcomes, overlaps, .. } = chunk;
        let work = self.input.work;
        // Only now, so that a head has ranked the tokens by their own logits.
        chunk.shortlist.iter().try_for_each(|shortlist| shortlist.weigh(logits, work))?;
        let teacher = chunk.teacher.as_ref().filter(|_| self.loss.is_soft()).map(ChunkLogits::op);
        let is_plain = matches!(self.loss, TokenLoss::Ce | TokenLoss::TargetArgmax | TokenLoss::Kl);
        if is_plain && self.head.chunking() == Chunking::Slots {
            let op = CrossEntropy { logits, labels, teacher, weights, outcomes };
            let Some((output, out)) = rounded else { return work.run(op) };
            return output.read_by(CrossEntropyQuantise::new(op, false, out), work);
        }
        let mut op = BlendedLoss::new([logits, labels, weights], self.loss.blend(), [outcomes, overlaps]);
        op.teacher = teacher;
        op.d_logsumexps = d_logsumexps;
        work.run(op)
    }

    fn tally(&self, scored: ScoredSlots<'_>, totals: &Tensor) -> Result<()> {
        let work = self.input.work;
        let data = self.of.pass.data;
        let tally = |number: usize| totals.slice_cols(number * Totals::WIDTH..(number + 1) * Totals::WIDTH);
        work.run(TallyMetrics::new(scored, data, self.objective.weighting == Weighting::Dpace, &tally(0)))?;
        // A tally sums its weights, and the plain cross-entropy is the difference of these two sums.
        for (number, offset) in [(1, offset_of!(Outcome, of_label)), (2, offset_of!(Outcome, log_sum))] {
            let column = offset / size_of::<f32>();
            let terms = &scored.outcomes.slice_cols(column..column + 1);
            let slots = ScoredSlots::new(scored.outcomes, terms, scored.slot_rows, scored.block_size);
            work.run(TallyMetrics::new(slots, data, false, &tally(number)))?;
        }
        Ok(())
    }
}
