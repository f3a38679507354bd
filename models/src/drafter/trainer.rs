//! One replica's share of training: accumulate over a step's passes, then reduce and update.

use dflash_kernels::ops::{AdamW, Fill, SumSquares, Totals};
use dflash_kernels::{Arena, Dtype, Member, Stream, Tensor};

use super::model::Sinks;
use super::parameters::{Tensors, extent};
use super::{Drafter, Pass};
use crate::Result;

/// The totals stand before the gradients in one row, so that one reduction sums both. They keep its alignment.
const TOTALS_ROOM: usize = 128;

/// The settings that stay the same over a run.
#[derive(Clone, Copy, Debug)]
pub struct Recipe {
    /// Slot `k` weighs `exp(-(k - 1) / gamma)`.
    pub gamma: f64,
    /// The largest norm of a step's gradient; infinite for no clipping.
    pub clip: f32,
    /// AdamW's decoupled decay.
    pub weight_decay: f32,
}

/// What a step measured, over all replicas and before its update.
#[derive(Clone, Debug)]
pub struct StepMetrics {
    /// The weighted mean cross-entropy.
    pub loss: f64,
    /// The share of counted slots that were right.
    pub accuracy: f64,
    /// The same for each slot from 1.
    pub slot_accuracy: Vec<f64>,
    /// The mean over blocks of 1 + the run of right slots.
    pub acceptance: f64,
    /// The gradient's norm before clipping. Where it is not finite, the weights were left as they were.
    pub grad_norm: f64,
    /// Rows of data. With none, the other figures are NaN.
    pub rows: u64,
    /// Their tokens.
    pub tokens: u64,
}

/// A drafter with its gradients and its optimizer's state.
pub struct Trainer {
    pub(super) drafter: Drafter,
    recipe: Recipe,
    /// The totals, then the gradients.
    sums: Tensor,
    gradients: Tensors,
    pub(super) moments: [Tensor; 2],
    partials: Tensor,
    pub(super) updates: u64,
    /// Where each layer's gradients start in `sums`.
    layer_starts: Vec<usize>,
    member: Option<Member>,
    /// The part of `sums` before this has not been given to the reduction yet.
    unsent: usize,
}

impl Trainer {
    /// With a `member`, each step's gradients and metrics are summed over its group.
    pub fn new(drafter: Drafter, recipe: Recipe, member: Option<Member>, stream: &Stream) -> Result<Self> {
        let ((length, layer_starts), row) = (extent(&drafter.config), |length| stream.alloc(1, length, Dtype::F32));
        let sums = row(TOTALS_ROOM + length)?;
        let flat = sums.slice_cols(TOTALS_ROOM..sums.cols());
        Ok(Self {
            gradients: Tensors::over(&drafter.config, &flat, &flat),
            moments: [row(length)?, row(length)?],
            partials: row(SumSquares::PARTIALS)?,
            updates: 0,
            layer_starts: layer_starts.iter().map(|start| TOTALS_ROOM + start).collect(),
            unsent: sums.cols(),
            drafter,
            recipe,
            sums,
            member,
        })
    }

    /// Goes through the largest pass of these sizes on a rehearsal stream, and returns the bytes of arena that it takes.
    pub fn rehearse(&mut self, tokens: usize, blocks: usize, stream: &Stream) -> Result<usize> {
        let (config, arena) = (&self.drafter.config, Arena::measuring(stream));
        let features = Arena::measuring(stream).take(tokens, config.taps.len() * config.shape.hidden)?;
        self.accumulate(&Pass::largest(tokens, blocks, config.block_size), &features, false, stream, &arena)?;
        Ok(arena.peak())
    }

    /// Goes through an update on a rehearsal stream.
    pub fn rehearse_update(&self, stream: &Stream) -> Result<()> {
        self.optimise(0.0, stream)
    }

    /// The drafter as trained so far.
    pub fn drafter(&self) -> &Drafter {
        &self.drafter
    }

    /// Adds a pass to the step. If it `is_last`, each layer's reduction starts as soon as that layer is done.
    pub fn accumulate(
        &mut self,
        pass: &Pass,
        features: &Tensor,
        is_last: bool,
        stream: &Stream,
        arena: &Arena,
    ) -> Result<()> {
        let totals = &self.totals();
        let Self { drafter, sums, gradients, layer_starts, member, unsent, .. } = self;
        let layer_done = &mut |layer: usize| match member {
            Some(member) if is_last => Ok(member.contribute(
                stream,
                sums,
                layer_starts[layer]..std::mem::replace(unsent, layer_starts[layer]),
            )?),
            _ => Ok(()),
        };
        let sinks = Sinks { gradients, totals, layer_done };
        arena.scope(|| drafter.learn(pass, features, self.recipe.gamma, sinks, stream, arena))
    }

    /// The gradients of the step's loss so far, under the names of the export.
    pub fn gradients(&self, stream: &Stream) -> Result<Vec<(String, Vec<f32>)>> {
        let weight = stream.read(&Totals::weight_in(&self.totals()))?[0];
        let read = |(name, _, tensor)| Ok((name, stream.read(&tensor)?.iter().map(|sum| sum / weight).collect()));
        self.gradients.named(&self.drafter.config).into_iter().map(read).collect()
    }

    /// Ends the step: sums over the replicas, clips and updates. This is where the host waits for the device.
    pub fn update(&mut self, lr: f32, stream: &Stream) -> Result<StepMetrics> {
        if let Some(member) = &mut self.member {
            // A replica with no work in this step gives the same parts as the others, all now.
            for &start in self.layer_starts.iter().rev().chain(&[0]) {
                if start < self.unsent {
                    member.contribute(stream, &self.sums, start..std::mem::replace(&mut self.unsent, start))?;
                }
            }
            self.unsent = self.sums.cols();
            member.finish(stream, &self.sums)?;
        }
        self.optimise(lr, stream)?;
        let (totals, mut metrics) = self.take_totals(stream)?;
        metrics.grad_norm = SumSquares::root(&stream.read(&self.partials)?) / f64::from(totals.weight);
        self.updates += u64::from(metrics.grad_norm.is_finite());
        Ok(metrics)
    }

    /// How many steps have changed the weights.
    pub fn updates(&self) -> u64 {
        self.updates
    }

    /// Adds a pass of held-out rows to the figures that [`Trainer::scores`] gives.
    pub fn score(&self, pass: &Pass, features: &Tensor, stream: &Stream, arena: &Arena) -> Result<()> {
        arena.scope(|| self.drafter.score(pass, features, self.recipe.gamma, &self.totals(), stream, arena))
    }

    /// The figures of the passes scored, over all replicas. They have no gradient.
    pub fn scores(&mut self, stream: &Stream) -> Result<StepMetrics> {
        let totals = self.totals();
        if let Some(member) = &mut self.member {
            member.contribute(stream, &totals, 0..totals.cols())?;
            member.finish(stream, &totals)?;
        }
        Ok(self.take_totals(stream)?.1)
    }

    /// Reads the totals, and clears them.
    fn take_totals(&self, stream: &Stream) -> Result<(Totals, StepMetrics)> {
        let totals: Totals = bytemuck::cast_slice(&stream.read(&self.totals())?)[0];
        self.member.iter().try_for_each(Member::confirm)?;
        stream.run(Fill::constant(&self.totals(), 0.0))?;
        let ratio = |a: f32, b: f32| f64::from(a) / f64::from(b);
        let of_slot = |slot: usize| ratio(totals.correct_by_slot[slot], totals.counted_by_slot[slot]);
        let metrics = StepMetrics {
            loss: ratio(totals.loss, totals.weight),
            accuracy: ratio(totals.correct, totals.counted),
            slot_accuracy: (1..self.drafter.config.block_size).map(of_slot).collect(),
            acceptance: 1.0 + ratio(totals.accepted, totals.blocks),
            grad_norm: f64::NAN,
            rows: totals.rows as u64,
            tokens: totals.tokens as u64,
        };
        Ok((totals, metrics))
    }

    fn totals(&self) -> Tensor {
        self.sums.slice_cols(0..Totals::WIDTH)
    }

    fn optimise(&self, lr: f32, stream: &Stream) -> Result<()> {
        let (gradients, partials) = (&self.sums.slice_cols(TOTALS_ROOM..self.sums.cols()), &self.partials);
        let (Recipe { clip, weight_decay, .. }, [mean, square]) = (self.recipe, &self.moments);
        let (weights, rounded, divisor) =
            (&self.drafter.master, self.drafter.rounded.as_ref(), &Totals::weight_in(&self.totals()));
        stream.run(SumSquares { x: gradients, minus: None, partials })?;
        let update = self.updates + 1;
        stream.run(AdamW {
            weights,
            gradients,
            mean,
            square,
            rounded,
            partials,
            divisor,
            clip,
            lr,
            weight_decay,
            update,
        })?;
        self.drafter.refresh(stream)
    }
}
