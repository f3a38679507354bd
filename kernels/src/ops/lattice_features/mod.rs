//! The first layer of LiLiCorr's MLP on how likely each candidate is.

use super::lattice_shape::ragged_slots;
use super::silu::slope_of_silu;
use super::{Lattice, NO_ROW, Outcome, ScoreLabels, TopK};
use crate::cuda::{Argument, Grid, Module};
use crate::harness::{Case, ROUNDED, Suite};
use crate::{Dtype, Op, Operands, Result, Stream, Tensor, cpu};

const FEATURES: usize = 5;
/// The candidates that one thread of `by_columns` takes.
const ROWS: usize = 64;

/// SiLU of a linear layer on the layer norm of five features: a candidate's log-probability, its probability, its logit
/// less its slot's best, its rank from 0 to 1, and whether it is the best.
#[derive(Clone, Copy)]
pub struct CandidateFeatures<'a> {
    lattice: Lattice<'a>,
    top: TopK<'a>,
    outcomes: &'a Tensor,
    parameters: [&'a Tensor; 4],
    ids: &'a Tensor,
    hidden: &'a Tensor,
}

/// The gradients of [`CandidateFeatures`].
#[derive(Clone, Copy)]
pub struct CandidateFeaturesBackward<'a> {
    of: CandidateFeatures<'a>,
    gradients: [&'a Tensor; 4],
    d_values: &'a Tensor,
    d_logsumexps: &'a Tensor,
}

/// One candidate's, on the CPU.
struct Features {
    /// After the layer norm, before its weight and bias.
    normed: [f32; FEATURES],
    /// After those.
    inputs: [f32; FEATURES],
    inverse_deviation: f32,
    probability: f32,
}

impl<'a> CandidateFeatures<'a> {
    /// The number of features.
    pub const COUNT: usize = FEATURES;

    /// `top` has run, and `outcomes` has the slots' logsumexps. The f32 `parameters` are the norm's weight and bias, and
    /// the linear layer's. `ids` receives each candidate's token, or [`NO_ROW`].
    pub fn new(
        lattice: Lattice<'a>,
        top: TopK<'a>,
        outcomes: &'a Tensor,
        parameters: [&'a Tensor; 4],
        [ids, hidden]: [&'a Tensor; 2],
    ) -> Self {
        Self { lattice, top, outcomes, parameters, ids, hidden }
    }

    /// With the gradient of the output in `hidden`, adds to the parameters' `gradients`, and writes those of the
    /// candidates' logits and of the slots' logsumexps.
    pub fn backward(
        self,
        gradients: [&'a Tensor; 4],
        d_values: &'a Tensor,
        d_logsumexps: &'a Tensor,
    ) -> CandidateFeaturesBackward<'a> {
        CandidateFeaturesBackward { of: self, gradients, d_values, d_logsumexps }
    }

    fn features(&self, candidate: usize) -> Features {
        let rank = candidate % self.lattice.ranks;
        let (log_probability, gap) = self.lattice.row_of(candidate / self.lattice.ranks).map_or((0.0, 0.0), |row| {
            let values = self.top.values.row::<f32>(row);
            (values[rank] - Outcome::at(self.outcomes, row).log_sum, values[rank] - values[0])
        });
        let probability = log_probability.exp();
        let share = rank as f32 / (self.lattice.ranks - 1).max(1) as f32;
        let raw = [log_probability, probability, gap, share, f32::from(rank == 0)];
        let mean = raw.iter().sum::<f32>() / FEATURES as f32;
        let centred = raw.map(|feature| feature - mean);
        let inverse_deviation = cpu::inverse_rms(&centred, 1e-5);
        let normed = centred.map(|feature| feature * inverse_deviation);
        let [weight, bias] = [0, 1].map(|which| self.parameters[which].row::<f32>(0));
        Features {
            normed,
            inputs: std::array::from_fn(|i| normed[i] * weight[i] + bias[i]),
            inverse_deviation,
            probability,
        }
    }

    #[inline(always)]
    fn linear(&self, inputs: &[f32; FEATURES], col: usize) -> f32 {
        let products = inputs.iter().zip(self.parameters[2].row::<f32>(col)).map(|(input, weight)| input * weight);
        products.sum::<f32>() + self.parameters[3].row::<f32>(0)[col]
    }

    fn reads(&self) -> Operands<'a> {
        Operands::default()
            .read("slot_rows", self.lattice.slot_rows)
            .read("values", self.top.values)
            .read("outcomes", self.outcomes)
            .read("norm_weight", self.parameters[0])
            .read("norm_bias", self.parameters[1])
            .read("weight", self.parameters[2])
            .read("bias", self.parameters[3])
    }

    /// # Safety
    /// `more` must be the kernel's other parameters, and everything must have been validated.
    unsafe fn launch(&self, function: &'static str, grid: Grid, more: &[&dyn Argument], stream: &Stream) -> Result<()> {
        let Self { lattice: Lattice { slot_rows, slots, ranks }, parameters: [a, b, c, d], hidden, .. } = *self;
        let args: [&dyn Argument; _] =
            [slot_rows, &slots, &ranks, self.top.values, self.outcomes, a, b, c, d, hidden, &hidden.cols()];
        // SAFETY: passed on to the caller.
        unsafe { stream.launch(&module(), function, grid, &[&args[..], more].concat()) }
    }

    /// The forward pass, or with `gradients` those of the linear layer.
    fn by_columns(&self, gradients: Option<[&Tensor; 4]>, stream: &Stream) -> Result<()> {
        let candidates = self.hidden.rows();
        let grid =
            Grid { blocks: [candidates.div_ceil(ROWS), self.hidden.cols().div_ceil(128)], threads: 128, shared: 0 };
        let ids = gradients.is_none().then_some(self.ids);
        let [.., d_weight, d_bias] = gradients.map_or([None; 4], |all| all.map(Some));
        // SAFETY: the shapes were validated, and the lattice names rows of the slots.
        unsafe { self.launch("by_columns", grid, &[&candidates, self.top.tokens, &ids, &d_weight, &d_bias], stream) }
    }
}

fn module() -> Module {
    Module::new("lattice_features", concat!(include_str!("../lattice_shape.cuh"), include_str!("lattice_features.cu")))
        .define("ROWS", ROWS)
}

impl Op for CandidateFeatures<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        let Self { lattice, top, outcomes, parameters, ids, hidden } = *self;
        lattice.validate()?;
        top.validate(dtype)?;
        top.tokens.expect("the candidates", top.tokens.rows(), lattice.ranks, Dtype::U32)?;
        Outcome::expect(outcomes, top.tokens.rows())?;
        let shapes = [(1, FEATURES), (1, FEATURES), (hidden.cols(), FEATURES), (1, hidden.cols())];
        for (parameter, (rows, cols)) in parameters.into_iter().zip(shapes) {
            parameter.expect("a parameter of the features' MLP", rows, cols, Dtype::F32)?;
        }
        ids.expect("the candidates' tokens", lattice.candidates(), 1, Dtype::U32)?;
        hidden.expect("the candidates' features", lattice.candidates(), hidden.cols(), dtype)
    }

    fn operands(&self) -> Operands<'_> {
        self.reads().read("tokens", self.top.tokens).write("ids", self.ids).write("hidden", self.hidden)
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        let ranks = self.lattice.ranks;
        stream.threads(|| {
            cpu::for_rows(self.ids, |candidate, id: &mut [u32]| {
                id[0] = self
                    .lattice
                    .row_of(candidate / ranks)
                    .map_or(NO_ROW, |row| self.top.tokens.row(row)[candidate % ranks]);
            });
            cpu::for_rows(self.hidden, |candidate, hidden: &mut [f32]| {
                let inputs = self.features(candidate).inputs;
                hidden.iter_mut().enumerate().for_each(|(col, out)| *out = self.linear(&inputs, col));
                hidden.iter_mut().for_each(|x| *x *= cpu::sigmoid(*x));
            });
        })
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        self.by_columns(None, stream)
    }
}

impl Op for CandidateFeaturesBackward<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        self.of.validate(dtype)?;
        self.gradients
            .iter()
            .zip(self.of.parameters)
            .try_for_each(|(d, of)| d.expect_like("a gradient of the features' MLP", of))?;
        self.d_values.expect_like("the gradient of the candidates' logits", self.of.top.values)?;
        self.d_logsumexps.expect("the gradient of the logsumexps", self.d_values.rows(), 1, Dtype::F32)
    }

    fn operands(&self) -> Operands<'_> {
        self.of
            .reads()
            .read("d_hidden", self.of.hidden)
            .update("d_norm_weight", self.gradients[0])
            .update("d_norm_bias", self.gradients[1])
            .update("d_weight", self.gradients[2])
            .update("d_bias", self.gradients[3])
            .write("d_values", self.d_values)
            .write("d_logsumexps", self.d_logsumexps)
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        let Self { of, gradients: [d_norm_weight, d_norm_bias, d_weight, d_bias], d_values, d_logsumexps } = *self;
        let ranks = of.lattice.ranks;
        // One candidate after another, since all add to the same gradients.
        stream.threads(|| {
            for (slot, row) in (0..of.hidden.rows() / ranks).filter_map(|slot| Some((slot, of.lattice.row_of(slot)?))) {
                let rows = [(d_norm_weight, 0), (d_norm_bias, 0), (d_bias, 0), (d_values, row), (d_logsumexps, row)];
                // SAFETY: the gradients are this operation's alone.
                let [d_norm_weight, d_norm_bias, d_bias, d_values, d_logsumexp] =
                    rows.map(|(all, row)| unsafe { all.row_mut::<f32>(row) });
                d_values.fill(0.0);
                d_logsumexp[0] = 0.0;
                for rank in 0..ranks {
                    let Features { normed, inputs, inverse_deviation, probability } = of.features(slot * ranks + rank);
                    let mut d_inputs = [0.0; FEATURES];
                    for (col, d_out) in of.hidden.row::<f32>(slot * ranks + rank).iter().enumerate() {
                        let gradient = d_out * slope_of_silu(of.linear(&inputs, col));
                        cpu::add_scaled(&mut d_inputs, gradient, of.parameters[2].row(col));
                        // SAFETY: as above.
                        cpu::add_scaled(unsafe { d_weight.row_mut(col) }, gradient, &inputs);
                        d_bias[col] += gradient;
                    }
                    cpu::add_scaled(d_norm_bias, 1.0, &d_inputs);
                    (0..FEATURES).for_each(|i| d_norm_weight[i] += d_inputs[i] * normed[i]);
                    let d_normed: [f32; FEATURES] =
                        std::array::from_fn(|i| d_inputs[i] * of.parameters[0].row::<f32>(0)[i]);
                    let mean = d_normed.iter().sum::<f32>() / FEATURES as f32;
                    let along = cpu::dot(&d_normed, &normed) / FEATURES as f32;
                    let d_raw = |i: usize| (d_normed[i] - mean - along * normed[i]) * inverse_deviation;
                    let d_log_probability = d_raw(0) + d_raw(1) * probability;
                    d_values[rank] += d_log_probability + d_raw(2);
                    d_values[0] -= d_raw(2);
                    d_logsumexp[0] -= d_log_probability;
                }
            }
        })
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        let Self { of, gradients, d_values, d_logsumexps } = *self;
        of.by_columns(Some(gradients), stream)?;
        let grid = Grid::line(of.hidden.rows() / of.lattice.ranks, 32 * of.lattice.ranks);
        // SAFETY: the shapes were validated, and the lattice names rows of the slots.
        unsafe { of.launch("by_slots", grid, &[gradients[0], gradients[1], d_values, d_logsumexps], stream) }
    }
}

fn case(ranks: usize, width: usize) -> Case {
    Case::new(format!("candidate features of {ranks} ranks, {width} wide"), ROUNDED, move |harness| {
        let stream = &harness.stream;
        let (slot_rows, counted) = ragged_slots(harness, 7, 6)?;
        let lattice = Lattice::new(&slot_rows, 6, ranks);
        let logits = &harness.random_as(counted, 61, stream.dtype(), 2.0)?;
        let top = TopK {
            logits,
            tokens: &stream.alloc(counted, ranks, Dtype::U32)?,
            values: &harness.output_as(counted, ranks, Dtype::F32)?,
        };
        let outcomes = &harness.output_as(counted, Outcome::WIDTH, Dtype::F32)?;
        stream.run(top)?;
        stream.run(ScoreLabels::new(logits, None, outcomes))?;
        let like_parameters = || -> Result<_> {
            let random = |rows, cols| harness.random_as(rows, cols, Dtype::F32, 0.7);
            Ok([random(1, FEATURES)?, random(1, FEATURES)?, random(width, FEATURES)?, random(1, width)?])
        };
        let parameters = like_parameters()?;
        let ids = &harness.column(0..lattice.candidates())?;
        let hidden = harness.output(lattice.candidates(), width)?;
        stream.run(CandidateFeatures::new(lattice, top, outcomes, parameters.each_ref(), [ids, &hidden]))?;

        let d_hidden = &harness.random(lattice.candidates(), width)?;
        let gradients = like_parameters()?;
        let d_values = harness.output_as(counted, ranks, Dtype::F32)?;
        let d_logsumexps = harness.output_as(counted, 1, Dtype::F32)?;
        let of = CandidateFeatures::new(lattice, top, outcomes, parameters.each_ref(), [ids, d_hidden]);
        stream.run(of.backward(gradients.each_ref(), &d_values, &d_logsumexps))?;
        let tokens: Vec<_> = stream.read_as::<u32>(ids)?.iter().map(|&id| id.min(61) as f32).collect();
        Ok([stream.tensor(tokens.len(), 1, &tokens)?, hidden, d_values, d_logsumexps]
            .into_iter()
            .chain(gradients)
            .collect())
    })
}

pub(super) fn suite() -> Suite {
    Suite { checks: vec![case(8, 200), case(32, 72), case(1, 48)], benches: vec![], modules: vec![module()] }
}
