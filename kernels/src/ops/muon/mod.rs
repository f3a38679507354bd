//! Muon's passes over one matrix. Between the second and the third, matrix products orthogonalise it.
//!
//! That magnifies rounding a hundredfold, so values are rounded to bf16 just where PyTorch rounds them.

use half::bf16;

use super::{Clipping, Convert, SumSquares};
use crate::cuda::{Argument, Module};
use crate::harness::{Case, ROUNDED, Suite};
use crate::{Dtype, Op, Operands, Result, Stream, Tensor, cpu};

const LEAST_NORM: f32 = 1e-7;

/// Moves the running mean, and replaces the gradients by Nesterov's direction: by zeros in a step that is left out.
#[derive(Clone, Copy)]
pub struct Momentum<'a> {
    /// A contiguous f32 matrix.
    pub gradients: &'a Tensor,
    /// Like it.
    pub mean: &'a Tensor,
    /// The step's.
    pub clipping: Clipping<'a>,
}

/// [`Momentum`] with a decay of its own.
#[derive(Clone, Copy)]
pub struct MomentumWith<'a> {
    of: Momentum<'a>,
    decay: f32,
}

impl<'a> Momentum<'a> {
    /// The share of the mean that a step keeps, as in PyTorch.
    pub const DECAY: f32 = 0.95;

    /// The same with another share.
    pub fn with(self, decay: f32) -> MomentumWith<'a> {
        MomentumWith { of: self, decay }
    }
}

/// `out = x / ‖x‖`.
#[derive(Clone, Copy)]
pub struct Normalise<'a> {
    /// A contiguous f32 matrix.
    pub x: &'a Tensor,
    /// Its [`SumSquares`].
    pub partials: &'a Tensor,
    /// In the activations' type.
    pub out: &'a Tensor,
}

/// `weights = weights * keep - rate * directions`, and clears the directions.
#[derive(Clone, Copy)]
pub struct Descend<'a> {
    /// A contiguous f32 matrix.
    pub weights: &'a Tensor,
    /// Like it.
    pub directions: &'a Tensor,
    /// Receives the new weights in bf16.
    pub rounded: Option<&'a Tensor>,
    /// What decay leaves of a weight.
    pub keep: f32,
    /// The length of the step.
    pub rate: f32,
    /// Says whether the step is left out.
    pub clipping: Clipping<'a>,
}

#[inline(always)]
fn coarse(value: f32) -> f32 {
    bf16::from_f32(value).to_f32()
}

fn module() -> Module {
    super::update::module("muon", concat!(include_str!("../update.cuh"), include_str!("muon.cu")))
}

/// # Safety
/// The arguments must be the kernel's, and its tensors contiguous and of the shape of `like`.
unsafe fn launch(function: &'static str, like: &Tensor, args: &[&dyn Argument], stream: &Stream) -> Result<()> {
    super::require_vectors(like.cols())?;
    // SAFETY: passed on to the caller.
    unsafe { stream.launch(&module(), function, super::resident(stream, like.count().div_ceil(1024), 32, 256), args) }
}

fn expect_whole(tensor: &Tensor, like: &Tensor, dtype: Dtype) -> Result<()> {
    let cols = if tensor.is_contiguous() { like.cols() } else { tensor.stride() };
    tensor.expect("a matrix of the optimizer", like.rows(), cols, dtype)
}

impl Op for Momentum<'_> {
    fn validate(&self, _: Dtype) -> Result<()> {
        [self.gradients, self.mean].into_iter().try_for_each(|tensor| expect_whole(tensor, self.mean, Dtype::F32))?;
        self.clipping.validate()
    }

    fn operands(&self) -> Operands<'_> {
        self.clipping.operands().update("gradients", self.gradients).update("mean", self.mean)
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        self.with(Self::DECAY).cpu(stream)
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        self.with(Self::DECAY).cuda(stream)
    }
}

impl Op for MomentumWith<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        self.of.validate(dtype)
    }

    fn operands(&self) -> Operands<'_> {
        self.of.operands()
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        let Self { of: Momentum { gradients, mean, clipping }, decay } = *self;
        stream.threads(|| {
            let scale = clipping.scale();
            cpu::for_rows(gradients, |row, gradients: &mut [f32]| {
                let Some(scale) = scale else { return gradients.fill(0.0) };
                // SAFETY: this row of the mean goes to this task alone, as that of the gradients does.
                for (g, m) in gradients.iter_mut().zip(unsafe { mean.row_mut::<f32>(row) }) {
                    let share = (1.0 - decay) * *g * scale;
                    *m = decay * *m + share;
                    *g = coarse(decay * *m + share);
                }
            });
        })
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        let Self { of: Momentum { gradients, mean, clipping }, decay } = *self;
        let args: [&dyn Argument; _] = [gradients, mean, &mean.count(), &decay];
        // SAFETY: the shapes were validated.
        unsafe { launch("momentum", mean, &[&args[..], &clipping.arguments()].concat(), stream) }
    }
}

impl Op for Normalise<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        expect_whole(self.x, self.x, Dtype::F32)?;
        expect_whole(self.out, self.x, dtype)?;
        self.partials.expect("the partial sums", 1, SumSquares::PARTIALS, Dtype::F32)
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default().read("x", self.x).read("partials", self.partials).write("out", self.out)
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        stream.threads(|| {
            let norm = coarse(SumSquares::root(self.partials.row(0)) as f32).max(LEAST_NORM);
            cpu::for_rows(self.out, |row, out: &mut [f32]| {
                out.iter_mut().zip(self.x.row::<f32>(row)).for_each(|(out, x)| *out = coarse(x / norm));
            });
        })
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        let Self { x, partials, out } = *self;
        // SAFETY: the shapes were validated.
        unsafe { launch("normalise", x, &[x, partials, &LEAST_NORM, out, &x.count()], stream) }
    }
}

impl Op for Descend<'_> {
    fn validate(&self, _: Dtype) -> Result<()> {
        let Self { weights, directions, rounded, clipping, .. } = *self;
        [weights, directions].into_iter().try_for_each(|tensor| expect_whole(tensor, weights, Dtype::F32))?;
        rounded.map_or(Ok(()), |rounded| expect_whole(rounded, weights, Dtype::Bf16))?;
        clipping.validate()
    }

    fn operands(&self) -> Operands<'_> {
        self.clipping
            .operands()
            .update("weights", self.weights)
            .update("directions", self.directions)
            .write("rounded", self.rounded)
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        let Self { weights, directions, rounded, keep, rate, clipping } = *self;
        stream.threads(|| {
            if clipping.scale().is_none() {
                return;
            }
            cpu::for_rows(weights, |row, weights: &mut [f32]| {
                // SAFETY: this row of the directions goes to this task alone, as that of the weights does.
                for (w, d) in weights.iter_mut().zip(unsafe { directions.row_mut::<f32>(row) }) {
                    *w = *w * keep - rate * std::mem::take(d);
                }
            });
        })?;
        rounded.map_or(Ok(()), |out| Convert { x: weights, out }.cpu(stream))
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        let Self { weights, directions, rounded, keep, rate, clipping } = *self;
        let args: [&dyn Argument; _] = [weights, directions, &rounded, &weights.count(), &keep, &rate];
        // SAFETY: the shapes were validated.
        unsafe { launch("descend", weights, &[&args[..], &clipping.arguments()].concat(), stream) }
    }
}

fn case(divisor: f32) -> Case {
    Case::new(format!("muon, divisor {divisor}"), ROUNDED, move |harness| {
        let stream = &harness.stream;
        let matrix = |deviation| harness.random_as(300, 136, Dtype::F32, deviation);
        let weights = &matrix(0.002)?;
        let gradients = &matrix(1.0)?;
        let mean = &matrix(0.0005)?;
        let rounded = &stream.alloc(300, 136, Dtype::Bf16)?;
        let unit = &harness.output_as(300, 136, stream.dtype())?;
        let sums = || harness.output_as(1, SumSquares::PARTIALS, Dtype::F32);
        let clipping = Clipping { partials: &sums()?, divisor: &stream.tensor(1, 1, &[divisor])?, clip: 1.0 };
        let partials = &sums()?;
        stream.run(Convert { x: weights, out: rounded })?;
        stream.run(SumSquares { x: gradients, minus: None, partials: clipping.partials })?;
        stream.run(Momentum { gradients, mean, clipping }.with(0.85))?;
        stream.run(SumSquares { x: gradients, minus: None, partials })?;
        stream.run(Normalise { x: gradients, partials, out: unit })?;
        stream.run(Descend {
            weights,
            directions: gradients,
            rounded: Some(rounded),
            keep: 0.8,
            rate: 2.0,
            clipping,
        })?;
        Ok([weights, gradients, mean, rounded, unit].map(Tensor::clone).into())
    })
}

pub(super) fn suite() -> Suite {
    Suite { checks: vec![case(7.0), case(0.0)], benches: vec![], modules: vec![module()] }
}
