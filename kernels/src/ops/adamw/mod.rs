//! The whole optimizer step in one pass: averaging, clipping, AdamW, the bf16 copy and clearing the gradients.

use half::bf16;
use half::slice::HalfFloatSliceExt;
use rayon::prelude::*;

use super::{Clipping, SumSquares};
use crate::cuda::{Argument, Module};
use crate::harness::{Case, PRECISE, Suite};
use crate::{Dtype, Op, Operands, Result, Stream, Tensor, cpu};

const BETA1: f32 = 0.9;
const BETA2: f32 = 0.999;
const EPSILON: f32 = 1e-8;

/// Updates the weights and clears the gradients. All big tensors are one row, whose length is a multiple of 4.
#[derive(Clone, Copy)]
pub struct AdamW<'a> {
    /// The f32 master weights.
    pub weights: &'a Tensor,
    /// Their summed gradients.
    pub gradients: &'a Tensor,
    /// The running mean of the gradients.
    pub mean: &'a Tensor,
    /// The running mean of their squares.
    pub square: &'a Tensor,
    /// Receives the new weights in bf16.
    pub rounded: Option<&'a Tensor>,
    /// The step's.
    pub clipping: Clipping<'a>,
    /// The learning rate.
    pub lr: f32,
    /// The decoupled decay.
    pub weight_decay: f32,
    /// The number of this update, from 1.
    pub update: u64,
}

impl AdamW<'_> {
    /// What decay leaves of a weight, the rate with the first bias correction, and the root of the second.
    fn factors(&self) -> (f32, f32, f32) {
        let correction = |beta: f32| 1.0 - f64::from(beta).powf(self.update as f64);
        let rate = f64::from(self.lr) / correction(BETA1);
        (1.0 - self.lr * self.weight_decay, rate as f32, correction(BETA2).sqrt().recip() as f32)
    }
}

fn module() -> Module {
    super::update::module("adamw", concat!(include_str!("../update.cuh"), include_str!("adamw.cu")))
}

impl Op for AdamW<'_> {
    fn validate(&self, _: Dtype) -> Result<()> {
        let count = self.weights.cols().next_multiple_of(4);
        for tensor in [self.weights, self.gradients, self.mean, self.square] {
            tensor.expect("the optimizer's state", 1, count, Dtype::F32)?;
        }
        self.rounded.map_or(Ok(()), |rounded| rounded.expect("the rounded weights", 1, count, Dtype::Bf16))?;
        self.clipping.validate()
    }

    fn operands(&self) -> Operands<'_> {
        self.clipping
            .operands()
            .update("weights", self.weights)
            .update("gradients", self.gradients)
            .update("mean", self.mean)
            .update("square", self.square)
            .write("rounded", self.rounded)
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        let (keep, rate, root_correction) = self.factors();
        stream.threads(|| {
            let scale = self.clipping.scale();
            let state = [self.weights, self.gradients, self.mean, self.square];
            // SAFETY: these are four different tensors, and the operation has them alone.
            let [weights, gradients, mean, square] =
                state.map(|tensor| unsafe { tensor.row_mut::<f32>(0) }.par_chunks_mut(1 << 14));
            (weights, gradients, mean, square).into_par_iter().for_each(|(weights, gradients, mean, square)| {
                if let Some(scale) = scale {
                    cpu::vectorised(|| {
                        for ((w, g), (m, v)) in weights.iter_mut().zip(&*gradients).zip(mean.iter_mut().zip(square)) {
                            let g = g * scale;
                            *m = BETA1 * *m + (1.0 - BETA1) * g;
                            *v = BETA2 * *v + (1.0 - BETA2) * g * g;
                            *w = *w * keep - rate * *m / (v.sqrt() * root_correction + EPSILON);
                        }
                    });
                }
                gradients.fill(0.0);
            });
            if let Some(rounded) = self.rounded {
                cpu::for_rows::<bf16>(rounded, |_, rounded| rounded.convert_from_f32_slice(self.weights.row(0)));
            }
        })
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        let Self { weights, gradients, mean, square, rounded, clipping, .. } = *self;
        let (keep, rate, root_correction) = self.factors();
        let count = weights.cols();
        let tensors: [&dyn Argument; _] = [weights, gradients, mean, square, &rounded, &count];
        let numbers: [&dyn Argument; _] = [&keep, &rate, &root_correction, &BETA1, &BETA2, &EPSILON];
        let grid = super::resident(stream, count.div_ceil(1024), 32, 256);
        // SAFETY: the shapes were validated.
        unsafe { stream.launch(&module(), "adamw", grid, &[&tensors[..], &clipping.arguments(), &numbers].concat()) }
    }
}

fn case(count: usize, clip: f32, divisor: f32) -> Case {
    Case::new(format!("adamw {count}, clip {clip}, divisor {divisor}"), PRECISE, move |harness| {
        let row = |deviation| harness.random_as(1, count, Dtype::F32, deviation);
        let weights = &row(0.02)?;
        let gradients = &row(1.0)?;
        let mean = &row(0.01)?;
        let square = &row(0.0)?;
        harness.stream.run(super::Fill::constant(square, 1e-4))?;
        let rounded = &harness.stream.alloc(1, count, Dtype::Bf16)?;
        let partials = &harness.output_as(1, SumSquares::PARTIALS, Dtype::F32)?;
        harness.stream.run(super::Convert { x: weights, out: rounded })?;
        harness.stream.run(SumSquares { x: gradients, minus: None, partials })?;
        let divisor = &harness.stream.tensor(1, 1, &[divisor])?;
        let lr = 0.01;
        let weight_decay = 0.1;
        let op = AdamW {
            weights,
            gradients,
            mean,
            square,
            rounded: Some(rounded),
            clipping: Clipping { partials, divisor, clip },
            lr,
            weight_decay,
            update: 3,
        };
        harness.measure(op)?;
        Ok([weights, gradients, mean, square, rounded].map(Tensor::clone).into())
    })
}

pub(super) fn suite() -> Suite {
    Suite {
        checks: vec![case(100_004, 1.0, 7.0), case(4096, 1000.0, 7.0), case(4096, 1.0, 0.0)],
        benches: vec![case(1 << 28, 1.0, 7.0)],
        modules: vec![module()],
    }
}
