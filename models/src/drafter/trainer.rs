//! One replica's share of training: accumulate over a step's passes, then all-reduce and update.

use dflash_kernels::ops::{Clipping, Fill, SumSquares, Totals};
use dflash_kernels::{Arena, Dtype, Member, Stream, Tensor};

use super::average::AVERAGE;
use super::losses::{Sampler, TOTALS_WIDTH};
use super::model::{Goal, Sinks};
use super::optimizers::{Muon, Step, Update};
use super::parameters::{Gradients, Parameter};
use super::shards::Shards;
use super::spec::Structure;
use super::{Drafter, Objective, Optimizer, Pass};
use crate::Result;
use crate::workspace::Workspace;

/// The totals stand before the gradients in one row, so that one all-reduce sums both. They keep its alignment.
pub(super) const TOTALS_ROOM: usize = 256;

/// The settings that stay the same over a run.
#[derive(Clone, Copy, Debug)]
pub struct Recipe {
    /// The loss.
    pub objective: Objective,
    /// The update.
    pub optimizer: Optimizer,
    /// The largest norm of a step's gradient; infinite for no clipping.
    pub clip: f32,
    /// The decoupled decay.
    pub weight_decay: f32,
}

/// What a step measured, over all replicas and before its update.
#[derive(Clone, Debug)]
pub struct StepMetrics {
    /// The mean loss.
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

/// What the optimizer keeps between steps.
pub(super) enum State {
    /// Flat rows: the drafter's master weights, the two moments, and the weights' average if there is one.
    Whole(Vec<Tensor>),
    /// The drafter's flat row then holds the gradients.
    Apart(Shards),
}

/// A drafter with its gradients and its optimizer's state.
pub struct Trainer {
    pub(super) drafter: Drafter,
    recipe: Recipe,
    muon: Muon,
    /// The totals, then the gradients.
    sums: Tensor,
    gradients: Gradients,
    pub(super) state: State,
    partials: Tensor,
    pub(super) updates: u64,
    /// Where each layer's gradients start in `sums`.
    layer_starts: Vec<usize>,
    pub(super) member: Option<Member>,
    /// The part of `sums` before this has not been given to the all-reduce yet.
    unsent: usize,
    cross_entropy: f64,
    /// Whether the weights' average stands in their place.
    pub(super) uses_average: bool,
}

impl Trainer {
    /// With a `member`, each step's gradients and metrics are summed over its group.
    pub fn new(drafter: Drafter, recipe: Recipe, member: Option<Member>, stream: &Stream) -> Result<Self> {
        let Structure { table, backbone, .. } = &drafter.structure;
        let length = table.length();
        let row = |length| stream.alloc(1, length, Dtype::F32);
        let (sums, state) = match &drafter.apart {
            Some((layout, sums)) => (sums.clone(), State::Apart(Shards::new(&drafter, *layout, stream)?)),
            None => {
                let others = (1..drafter.state_rows()).map(|_| row(length));
                let rows = [Ok(drafter.master.clone())].into_iter().chain(others);
                (row(TOTALS_ROOM + length)?, State::Whole(rows.collect::<Result<_, _>>()?))
            }
        };
        let flat = sums.slice_cols(TOTALS_ROOM..sums.cols());
        Ok(Self {
            gradients: table.views(&flat),
            state,
            partials: row(SumSquares::PARTIALS)?,
            muon: Muon::default(),
            updates: 0,
            uses_average: false,
            cross_entropy: f64::NAN,
            layer_starts: backbone.layer_starts().map(|start| TOTALS_ROOM + start).collect(),
            unsent: sums.cols(),
            drafter,
            recipe,
            sums,
            member,
        })
    }

    /// Sets how [`Optimizer::Muon`] updates.
    pub fn with_muon(self, muon: Muon) -> Self {
        Self { muon, ..self }
    }

    /// Goes through the largest pass of these sizes in a dry run, and returns the bytes of arena that it takes.
    pub fn dry_run_pass(&mut self, tokens: usize, blocks: usize, stream: &Stream) -> Result<usize> {
        let arena = Arena::measuring(stream);
        // Held-out rows take the whole vocabulary, which training with shortlists never does.
        if self.drafter.shortlist.is_some() {
            let (pass, features) = &self.largest_pass(tokens, tokens, blocks, stream);
            self.score(pass, features, stream, &arena)?;
        }
        Ok(self.dry_run_rows(tokens, tokens, blocks, stream)?.max(arena.peak()))
    }

    /// The same in training alone, for tokens in rows of this `length`.
    pub fn dry_run_rows(&mut self, tokens: usize, length: usize, blocks: usize, stream: &Stream) -> Result<usize> {
        let arena = Arena::measuring(stream);
        let (pass, features) = &self.largest_pass(tokens, length, blocks, stream);
        self.accumulate(pass, features, false, stream, &arena)?;
        Ok(arena.peak())
    }

    fn largest_pass(&self, tokens: usize, length: usize, blocks: usize, stream: &Stream) -> (Pass, Tensor) {
        let spec = &self.drafter.spec;
        let features = Tensor::phantom(tokens, spec.feature_width() + spec.shape.hidden, stream.dtype());
        (Pass::largest(tokens, length, blocks, spec.block_size), features)
    }

    /// The same for an update.
    pub fn dry_run_update(&mut self, stream: &Stream) -> Result<usize> {
        let arena = Arena::measuring(stream);
        self.optimise(0.0, stream, &arena).map(|()| arena.peak())
    }

    /// The bytes of host memory that its state takes.
    pub fn offloaded_bytes(&self) -> usize {
        if let State::Apart(shards) = &self.state { shards.offloaded_bytes() } else { 0 }
    }

    /// Passes the turn at the collectives to the next trainer that shares its launcher.
    pub fn end_round(&self) {
        self.member.iter().for_each(Member::end_round);
    }

    /// The drafter as trained so far.
    pub fn drafter(&self) -> &Drafter {
        &self.drafter
    }

    /// Adds a pass to the step. If it `is_last`, each layer's all-reduce starts as soon as that layer is done.
    pub fn accumulate(
        &mut self,
        pass: &Pass,
        features: &Tensor,
        is_last: bool,
        stream: &Stream,
        arena: &Arena,
    ) -> Result<()> {
        self.expect_own_weights()?;
        let totals = &self.totals();
        let goal = self.goal();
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
        arena.scope(|| drafter.learn(pass, features, goal, sinks, Workspace { stream, arena }))
    }

    /// That of the step's passes.
    pub(super) fn goal(&self) -> Goal {
        let sampler = self.drafter.shortlist.map(|size| Sampler { size, step: self.updates });
        Goal { objective: self.recipe.objective, sampler }
    }

    /// The gradients of the step's loss so far, under the names of the export.
    pub fn gradients(&self, stream: &Stream) -> Result<Vec<(String, Vec<f32>)>> {
        let weight = stream.read(&Totals::weight_in(&self.totals()))?[0];
        let read = |parameter: &Parameter| {
            let sums = stream.read(&parameter.view(&self.flat_gradients()))?;
            Ok((parameter.name.clone(), sums.iter().map(|sum| sum / weight).collect()))
        };
        self.drafter.structure.table.iter().map(read).collect()
    }

    /// Ends the step: sums over the replicas, clips and updates. This is where the host waits for the device.
    pub fn update(&mut self, lr: f32, stream: &Stream, arena: &Arena) -> Result<StepMetrics> {
        self.expect_own_weights()?;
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
        self.optimise(lr, stream, arena)?;
        let (totals, mut metrics) = self.take_totals(stream)?;
        metrics.grad_norm = SumSquares::root(&stream.read(&self.partials)?) / f64::from(totals.weight);
        self.updates += u64::from(metrics.grad_norm.is_finite());
        Ok(metrics)
    }

    /// The labels' mean cross-entropy in the last update or scores, with no weights and no further terms.
    pub fn cross_entropy(&self) -> f64 {
        self.cross_entropy
    }

    /// How many steps have changed the weights.
    pub fn updates(&self) -> u64 {
        self.updates
    }

    /// Adds a pass of held-out rows to the figures that [`Trainer::scores`] gives.
    pub fn score(&self, pass: &Pass, features: &Tensor, stream: &Stream, arena: &Arena) -> Result<()> {
        let work = Workspace { stream, arena };
        let exact = Goal { sampler: None, ..self.goal() };
        work.scope(|| self.drafter.score(pass, features, exact, &self.totals(), work).map(drop))
    }

    /// The figures of the passes scored, over all replicas. They have no gradient.
    pub fn scores(&mut self, stream: &Stream) -> Result<StepMetrics> {
        let totals = self.totals();
        if let Some(member) = &mut self.member {
            member.all_reduce(stream, &totals)?;
        }
        Ok(self.take_totals(stream)?.1)
    }

    /// Reads the totals, and clears them.
    fn take_totals(&mut self, stream: &Stream) -> Result<(Totals, StepMetrics)> {
        let [totals, of_labels, log_sums]: [Totals; 3] = bytemuck::cast_slice(&stream.read(&self.totals())?)[0];
        self.cross_entropy = (f64::from(log_sums.weight) - f64::from(of_labels.weight)) / f64::from(totals.counted);
        self.member.iter().try_for_each(Member::confirm)?;
        stream.run(Fill::constant(&self.totals(), 0.0))?;
        let ratio = |a: f32, b: f32| f64::from(a) / f64::from(b);
        let of_slot = |slot: usize| ratio(totals.correct_by_slot[slot], totals.counted_by_slot[slot]);
        let metrics = StepMetrics {
            loss: ratio(totals.loss, totals.weight),
            accuracy: ratio(totals.correct, totals.counted),
            slot_accuracy: (1..=self.drafter.spec.drafted_tokens()).map(of_slot).collect(),
            acceptance: 1.0 + ratio(totals.accepted, totals.blocks),
            grad_norm: f64::NAN,
            rows: totals.rows as u64,
            tokens: totals.tokens as u64,
        };
        Ok((totals, metrics))
    }

    fn totals(&self) -> Tensor {
        self.sums.slice_cols(0..TOTALS_WIDTH)
    }

    pub(super) fn flat_gradients(&self) -> Tensor {
        self.sums.slice_cols(TOTALS_ROOM..self.sums.cols())
    }

    fn optimise(&mut self, lr: f32, stream: &Stream, arena: &Arena) -> Result<()> {
        let gradients = &self.flat_gradients();
        let divisor = &Totals::weight_in(&self.totals());
        let Self { drafter, partials, state, member, recipe, muon, .. } = self;
        stream.run(SumSquares { x: gradients, minus: None, partials })?;
        let step = Step {
            table: &drafter.structure.table,
            optimizer: recipe.optimizer,
            muon: *muon,
            clipping: Clipping { partials, divisor, clip: recipe.clip },
            lr,
            weight_decay: recipe.weight_decay,
            average: drafter.average,
            number: self.updates + 1,
        };
        let work = Workspace { stream, arena };
        match state {
            State::Apart(shards) => shards.update(step, gradients, member.as_mut(), work),
            State::Whole(rows) => {
                let moments = [&rows[1], &rows[2]];
                let average = rows.get(AVERAGE);
                let Drafter { master, bf16, .. } = &*drafter;
                Update { step, span: 0..master.cols(), master, bf16: bf16.as_ref(), gradients, moments, average }
                    .run(member.as_mut(), work)?;
                drafter.refresh_separate_copies(stream)
            }
        }
    }
}
