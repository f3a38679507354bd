//! The whole optimizer step in one pass: averaging, clipping, AdamW, the bf16 copy and clearing the gradients.

use half::bf16;
use half::slice::HalfFloatSliceExt;
use rayon::prelude::*;

use super::SumSquares;
use crate::cuda::{Argument, Module};
use crate::harness::{Case, PRECISE, Suite, Work};
use crate::{Dtype, Op, Result, Stream, Tensor, cpu};

const BETA1: f32 = 0.9;
const BETA2: f32 = 0.999;
const EPSILON: f32 = 1e-8;

/// Updates the weights from `gradients / divisor`, and clears the gradients. If their norm is not finite, as with a
/// divisor of 0, it only clears them. All big tensors are one row, whose length is a multiple of 4.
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
    /// [`SumSquares`] of the gradients.
    pub partials: &'a Tensor,
    /// One f32: the sum of the slots' weights.
    pub divisor: &'a Tensor,
    /// The largest norm that the divided gradients keep.
    pub clip: f32,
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
    Module::new("adamw", include_str!("adamw.cu")).define("PARTIALS", SumSquares::PARTIALS)
}

impl Op for AdamW<'_> {
    fn validate(&self, _: Dtype) -> Result<()> {
        let count = self.weights.cols().next_multiple_of(4);
        for tensor in [self.weights, self.gradients, self.mean, self.square] {
            tensor.expect("the optimizer's state", 1, count, Dtype::F32)?;
        }
        self.rounded.map_or(Ok(()), |rounded| rounded.expect("the rounded weights", 1, count, Dtype::Bf16))?;
        self.partials.expect("the partial sums", 1, SumSquares::PARTIALS, Dtype::F32)?;
        self.divisor.expect("the divisor", 1, 1, Dtype::F32)
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        let (keep, rate, root_correction) = self.factors();
        stream.threads(|| {
            let divisor = self.divisor.row::<f32>(0)[0];
            let norm = SumSquares::root(self.partials.row(0)) as f32 / divisor;
            let scale = (self.clip / (norm + 1e-6)).min(1.0) / divisor;
            let state = [self.weights, self.gradients, self.mean, self.square];
            // SAFETY: these are four different tensors, and the operation has them alone.
            let [weights, gradients, mean, square] =
                state.map(|tensor| unsafe { tensor.row_mut::<f32>(0) }.par_chunks_mut(1 << 14));
            (weights, gradients, mean, square).into_par_iter().for_each(|(weights, gradients, mean, square)| {
                if norm.is_finite() {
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
        let Self { weights, gradients, mean, square, rounded, partials, divisor, clip, .. } = *self;
        let ((keep, rate, root_correction), count) = (self.factors(), weights.cols());
        let tensors: [&dyn Argument; _] = [weights, gradients, mean, square, &rounded, &count, partials, divisor];
        let numbers: [&dyn Argument; _] = [&clip, &keep, &rate, &root_correction, &BETA1, &BETA2, &EPSILON];
        let grid = super::resident(stream, count.div_ceil(1024), 32, 256);
        // SAFETY: the shapes were validated.
        unsafe { stream.launch(&module(), "adamw", grid, &[&tensors[..], &numbers].concat()) }
    }
}

fn case(count: usize, clip: f32, divisor: f32) -> Case {
    Case::new(format!("adamw {count}, clip {clip}, divisor {divisor}"), PRECISE, move |lab| {
        let row = |deviation| lab.random_as(1, count, Dtype::F32, deviation);
        let (weights, gradients, mean, square) = (&row(0.02)?, &row(1.0)?, &row(0.01)?, &row(0.0)?);
        lab.stream.run(super::Fill::constant(square, 1e-4))?;
        let (rounded, partials) =
            (&lab.stream.alloc(1, count, Dtype::Bf16)?, &lab.output_as(1, SumSquares::PARTIALS, Dtype::F32)?);
        lab.stream.run(super::Convert { x: weights, out: rounded })?;
        lab.stream.run(SumSquares { x: gradients, minus: None, partials })?;
        let (divisor, lr, weight_decay) = (&lab.stream.tensor(1, 1, &[divisor])?, 0.01, 0.1);
        let op = AdamW {
            weights,
            gradients,
            mean,
            square,
            rounded: Some(rounded),
            partials,
            divisor,
            clip,
            lr,
            weight_decay,
            update: 3,
        };
        lab.measure(op, Work::Bytes(34 * count))?;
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
