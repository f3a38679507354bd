//! What the drafter's last hidden states are scored by, a chunk of logits at a time.

use std::ops::Range;

use dflash_kernels::ops::{
    CrossEntropy, Dpace, Fp8, Gather, Outcome, Select, SelectBackward, Selector, Tally, TeacherLogits, TopK,
};
use dflash_kernels::{Dtype, Tensor};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::parameters::Tensors;
use super::{Drafter, Pass};
use crate::matrix::Products;
use crate::{Result, column};

/// The most bytes of logits that exist at once: on a GPU enough rows to fill the card, on a CPU fewer. In distillation
/// the target's may take as much again.
const GPU_LOGITS: usize = 1280 << 20;
const CPU_LOGITS: usize = 256 << 20;

/// What a slot should predict.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Loss {
    /// The row's own token, by cross-entropy.
    #[default]
    Ce,
    /// The target's likeliest token there.
    TargetArgmax,
    /// The target's whole distribution there, by KL divergence.
    Kl,
}

impl Loss {
    /// Whether the features must end with the target's final hidden state.
    pub fn distils(self) -> bool {
        self != Self::Ce
    }
}

/// What a slot weighs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Weighting {
    /// `exp(-(k - 1) / gamma)` for slot `k`. The loss is a mean over those weights.
    #[default]
    Decay,
    /// D-PACE: what the slot adds to the expected acceptance length. The loss is a mean over rows.
    Dpace,
}

/// All that defines the loss.
#[derive(Clone, Copy, Debug)]
pub struct Objective {
    /// The labels.
    pub loss: Loss,
    /// The weights.
    pub weighting: Weighting,
    /// For [`Weighting::Decay`].
    pub gamma: f64,
}

/// The loss of one pass.
#[derive(Clone, Copy)]
pub(super) struct Scoring<'a> {
    pub(super) drafter: &'a Drafter,
    pub(super) objective: Objective,
    pub(super) pass: &'a Pass,
    /// Those of the whole micro-batch.
    pub(super) features: &'a Tensor,
    /// For each slot its place among those that count.
    pub(super) ranks: &'a Tensor,
    pub(super) products: Products<'a>,
}

/// What the selector has for each counted slot.
struct Candidates {
    tokens: Tensor,
    values: Tensor,
    hidden: Tensor,
    previous: Tensor,
    codebooks: [Tensor; 2],
}

impl Candidates {
    fn slice(&self, slots: Range<usize>) -> Self {
        let [tokens, values, hidden, previous] =
            [&self.tokens, &self.values, &self.hidden, &self.previous].map(|tensor| tensor.slice_rows(slots.clone()));
        Self { tokens, values, hidden, previous, codebooks: self.codebooks.clone() }
    }

    fn selector(&self) -> Selector<'_> {
        Selector { tokens: &self.tokens, values: &self.values, hidden: &self.hidden, codebooks: &self.codebooks }
    }
}

impl Scoring<'_> {
    /// Adds the counted slots to the totals. If it `learns`, it writes the gradient of `normed` and adds to those of
    /// the selector's weights.
    pub(super) fn run(&self, normed: &Tensor, totals: &Tensor, learns: Option<(&Tensor, &Tensors)>) -> Result<()> {
        let (Self { drafter, pass, ranks, products, .. }, slots) = (*self, normed.rows());
        let (Products { stream, arena }, block_size, vocabulary) = (products, pass.block_size, drafter.head.outputs());
        // D-PACE's weights are known only once whole blocks have been scored, and then multiply the gradient's rows.
        let is_paced = self.objective.weighting == Weighting::Dpace;
        let decay =
            |slot: usize| if is_paced { 1.0 } else { ((1.0 - slot as f64) / self.objective.gamma).exp() as f32 };
        let by_slot: Vec<_> = (0..block_size).map(decay).collect();
        let weights: Vec<_> = pass.counted.iter().map(|&slot| by_slot[slot as usize % block_size]).collect();
        let (weights, labels) = (&column(stream, arena, &weights)?, &column(stream, arena, &pass.labels)?);
        let (outcomes, candidates) = (&arena.take_as(slots, Outcome::WIDTH, Dtype::F32)?, self.candidates(normed)?);

        let budget = if stream.device().is_gpu() { GPU_LOGITS } else { CPU_LOGITS };
        let most = (budget / stream.dtype().bytes(1, vocabulary)).min(slots);
        // Equal chunks suit the card best, but a rehearsal must meet the largest that can occur.
        let size = if stream.is_dry_run() { most } else { slots.div_ceil(slots.div_ceil(most)) };
        for part in (0..slots).step_by(size).map(|start| start..slots.min(start + size)) {
            let [x, labels, weights, outcomes] =
                &[normed, labels, weights, outcomes].map(|all| all.slice_rows(part.clone()));
            let candidates = candidates.as_ref().map(|all| all.slice(part.clone()));
            arena.scope(|| {
                let logits = &arena.take(x.rows(), vocabulary)?;
                products.linear(x, &drafter.head, None, logits)?;
                if let Some(Candidates { tokens, values, .. }) = &candidates {
                    stream.run(TopK { logits, tokens, values })?;
                }
                arena.scope(|| {
                    self.compare(part.clone(), CrossEntropy { logits, labels, teacher: None, weights, outcomes })
                })?;
                if let Some(candidates @ Candidates { previous, .. }) = &candidates {
                    let selector = candidates.selector();
                    stream.run(Select { selector, previous, labels, weights, outcomes, d_logits: logits })?;
                }
                // E4M3 would round all but the likeliest tokens of a large vocabulary to zero.
                learns.map_or(Ok(()), |(d_normed, _)| {
                    products.input_gradient(logits, Fp8::E5m2, &drafter.head, None, &d_normed.slice_rows(part))
                })
            })?;
        }
        if is_paced {
            stream.run(Dpace {
                outcomes,
                ranks,
                block_size,
                weights,
                gradient: learns.map(|(d_normed, _)| d_normed),
            })?;
        }
        if let Some((candidates, (d_normed, gradients))) = candidates.zip(learns) {
            self.selector_backward(&candidates, weights, [normed, d_normed], gradients)?;
        }
        let (rows, tokens) = pass.data;
        Ok(stream.run(Tally { outcomes, weights, ranks, block_size, rows, tokens, per_row: is_paced, totals })?)
    }

    /// Runs the cross-entropy of a part of the slots: in distillation with the target's labels, or its distributions.
    fn compare(&self, part: Range<usize>, against_rows: CrossEntropy<'_>) -> Result<()> {
        let (Self { drafter, features, products, .. }, loss) = (*self, self.objective.loss);
        let (Products { stream, arena }, hidden) = (products, drafter.config.shape.hidden);
        if !loss.distils() {
            return Ok(stream.run(against_rows)?);
        }
        let (mut positions, of_slots) = self.pass.lessons(part);
        if stream.is_dry_run() {
            positions.resize(of_slots.len().min(features.rows()), 0);
        }
        let first = drafter.config.feature_width();
        let (table, states) = (&features.slice_cols(first..first + hidden), &arena.take(positions.len(), hidden)?);
        stream.run(Gather { table, indices: &column(stream, arena, &positions)?, out: states })?;
        let teacher = TeacherLogits {
            logits: &arena.take(positions.len(), drafter.head.outputs())?,
            summaries: &arena.take_as(positions.len(), TeacherLogits::SUMMARY, Dtype::F32)?,
            of_slots: &column(stream, arena, &of_slots)?,
            labels: against_rows.labels,
        };
        products.linear(states, &drafter.head, None, teacher.logits)?;
        stream.run(teacher)?;
        Ok(stream.run(CrossEntropy { teacher: (loss == Loss::Kl).then_some(teacher), ..against_rows })?)
    }

    /// Projects the slots for the selector, if there is one.
    fn candidates(&self, normed: &Tensor) -> Result<Option<Candidates>> {
        let (Drafter { weights, config, .. }, Products { stream, arena }) = (self.drafter, self.products);
        let Some((selector, sizes)) = weights.selector.as_ref().zip(config.dflash2) else { return Ok(None) };
        let (slots, hidden) = (normed.rows(), arena.take(normed.rows(), sizes.selector_rank)?);
        self.products.linear(normed, &selector.projection, None, &hidden)?;
        Ok(Some(Candidates {
            tokens: arena.take_as(slots, sizes.selector_top_k, Dtype::U32)?,
            values: arena.take_as(slots, sizes.selector_top_k, Dtype::F32)?,
            hidden,
            previous: column(stream, arena, &self.pass.previous)?,
            codebooks: selector.codebooks.clone(),
        }))
    }

    fn selector_backward(
        &self,
        of: &Candidates,
        weights: &Tensor,
        [normed, d_normed]: [&Tensor; 2],
        gradients: &Tensors,
    ) -> Result<()> {
        let Some((w, g)) = self.drafter.weights.selector.as_ref().zip(gradients.selector.as_ref()) else {
            return Ok(());
        };
        let (d_hidden, previous) = (&self.products.arena.take(of.hidden.rows(), of.hidden.cols())?, &of.previous);
        let backward =
            SelectBackward { selector: of.selector(), previous, weights, d_hidden, d_codebooks: &g.codebooks };
        self.products.stream.run(backward)?;
        self.products.backward(d_hidden, normed, (&w.projection, &g.projection), Some(d_normed), d_normed)
    }
}
