//! The root-mean-square norm of whole rows, forward and backward.

mod rounded;

pub use rounded::RmsNormBackwardQuantise;

use super::quantise::LEAST_SCALE;
use super::scaled_matmul::TakesScales;
use super::{ProductScales, Quantised, WithScales};
use crate::cuda::{Argument, Grid, Module};
use crate::harness::{Case, ROUNDED, Suite};
use crate::{Dtype, Op, Operands, Result, Stream, Tensor, cpu};

const THREADS: usize = 256;

/// `out = x / sqrt(mean(x²) + eps) * weight`, row by row.
#[derive(Clone, Copy)]
pub struct RmsNorm<'a> {
    /// The rows.
    pub x: &'a Tensor,
    /// One f32 row.
    pub weight: &'a Tensor,
    /// Keeps the root away from zero.
    pub eps: f32,
    /// Like `x`.
    pub out: &'a Tensor,
}

/// The gradients of [`RmsNorm`].
#[derive(Clone, Copy)]
pub struct RmsNormBackward<'a> {
    /// The forward pass's rows.
    pub x: &'a Tensor,
    /// Its weight.
    pub weight: &'a Tensor,
    /// Its `eps`.
    pub eps: f32,
    /// The gradient of its output.
    pub d_out: &'a Tensor,
    /// Receives the gradient of `x`.
    pub d_x: &'a Tensor,
    /// Whether that is added to what `d_x` holds, which is the residual stream's own gradient.
    pub accumulate: bool,
    /// The weight's gradient is added to this f32 row.
    pub d_weight: &'a Tensor,
}

fn module(width: usize, has_scales: bool, rounds: bool) -> Module {
    let source =
        concat!(include_str!("../quantise/round.cuh"), include_str!("../pieces.cuh"), include_str!("rms_norm.cu"));
    Module::new("rms_norm", source)
        .define("E5M2", 0)
        .define("ROUNDS", rounds.into())
        .define("WIDTH", width)
        .define("THREADS", THREADS)
        .define("SCALED", has_scales.into())
}

/// Writes the norm of `x`, times `weight`, to `out`.
#[inline(always)]
pub(super) fn normalise(x: &[f32], weight: &[f32], eps: f32, out: &mut [f32]) {
    let scale = cpu::inverse_rms(x, eps);
    out.iter_mut().zip(x.iter().zip(weight)).for_each(|(out, (x, weight))| *out = x * scale * weight);
}

/// Adds the gradients of [`normalise`] to `d_x` and `d_weight`.
#[inline(always)]
pub(super) fn normalise_backward(
    x: &[f32],
    weight: &[f32],
    eps: f32,
    d_out: &[f32],
    d_x: &mut [f32],
    d_weight: &mut [f32],
) {
    let scale = cpu::inverse_rms(x, eps);
    let d_normed: Vec<_> = d_out.iter().zip(weight).map(|(d, weight)| d * weight).collect();
    let along = cpu::dot(&d_normed, x) * scale * scale / x.len() as f32;
    d_x.iter_mut().zip(d_normed.iter().zip(x)).for_each(|(d_x, (d, x))| *d_x += scale * (d - x * along));
    d_weight.iter_mut().zip(d_out.iter().zip(x)).for_each(|(d_weight, (d, x))| *d_weight += d * x * scale);
}

impl Op for RmsNorm<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        self.x.expect("a norm's input", self.out.rows(), self.out.cols(), dtype)?;
        self.weight.expect("a norm's weight", 1, self.x.cols(), Dtype::F32)?;
        self.out.expect_like("a norm's output", self.x)
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default().read("x", self.x).read("weight", self.weight).write("out", self.out)
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        let Self { x, weight, eps, out } = *self;
        stream.threads(|| cpu::for_rows(out, |i, out| normalise(x.row(i), weight.row(0), eps, out)))
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        let Self { x, weight, eps, out } = *self;
        super::require_vectors(x.cols())?;
        // SAFETY: the shapes were validated, and the module is compiled for their width.
        unsafe {
            stream.launch(
                &module(x.cols(), false, false),
                "forward",
                Grid::line(x.rows(), THREADS),
                &[x, weight, out, &eps],
            )
        }
    }
}

impl Op for RmsNormBackward<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        RmsNorm { x: self.x, weight: self.weight, eps: self.eps, out: self.d_out }.validate(dtype)?;
        self.d_x.expect_like("the gradient of a norm's input", self.x)?;
        self.d_weight.expect_like("the gradient of a norm's weight", self.weight)
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default()
            .read("x", self.x)
            .read("weight", self.weight)
            .read("d_out", self.d_out)
            .update("d_x", self.d_x)
            .update("d_weight", self.d_weight)
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        let Self { x, weight, eps, d_out, d_x, accumulate, d_weight } = *self;
        stream.threads(|| {
            cpu::for_rows_summing(d_x, d_weight, |i, d_x, d_weight| {
                if !accumulate {
                    d_x.fill(0.0);
                }
                normalise_backward(x.row(i), weight.row(0), eps, d_out.row(i), d_x, d_weight);
            });
        })
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        self.launch(None, None, stream)
    }
}

impl RmsNormBackward<'_> {
    fn launch(&self, scales: Option<&ProductScales>, rounded: Option<&Quantised>, stream: &Stream) -> Result<()> {
        let Self { x, weight, eps, d_out, d_x, accumulate, d_weight } = *self;
        super::require_vectors(x.cols())?;
        rounded.map_or(Ok(()), |_| stream.device().require_fp8())?;
        let (values, of_values) = &rounded.map(|out| (&out.values, &out.scales)).unzip();
        let grid = super::resident(stream, x.rows(), 2, THREADS);
        let [of_rows, of_cols] = &ProductScales::arguments(scales);
        let args: [&dyn Argument; _] = [
            x,
            weight,
            d_out,
            of_rows,
            of_cols,
            d_x,
            &usize::from(accumulate),
            d_weight,
            &x.rows(),
            &eps,
            &LEAST_SCALE,
            values,
            of_values,
        ];
        // SAFETY: the shapes were validated, and the module is compiled for their width.
        unsafe { stream.launch(&module(x.cols(), scales.is_some(), rounded.is_some()), "backward", grid, &args) }
    }
}

impl TakesScales<1> for RmsNormBackward<'_> {
    fn products(&self) -> [&Tensor; 1] {
        [self.d_out]
    }

    fn launch_with(&self, [scales]: [&ProductScales; 1], stream: &Stream) -> Result<()> {
        self.launch(Some(scales), None, stream)
    }
}

fn cases(rows: usize, cols: usize, accumulate: bool) -> [Case; 2] {
    let forward = Case::new(format!("rms_norm {rows} x {cols}"), ROUNDED, move |harness| {
        let x = harness.random(rows, cols)?;
        let weight = harness.random_as(1, cols, Dtype::F32, 2.0)?;
        let out = harness.output(rows, cols)?;
        harness.measure(RmsNorm { x: &x, weight: &weight, eps: 0.1, out: &out })?;
        Ok(vec![out])
    });
    let backward = Case::new(format!("rms_norm backward {rows} x {cols}"), ROUNDED, move |harness| {
        let x = &harness.random(rows, cols)?;
        let d_out = &harness.random(rows, cols)?;
        let d_x = &harness.random(rows, cols)?;
        let weight = &harness.random_as(1, cols, Dtype::F32, 2.0)?;
        let d_weight = &harness.random_as(1, cols, Dtype::F32, 9.0)?;
        let op = RmsNormBackward { x, weight, eps: 0.1, d_out, d_x, accumulate, d_weight };
        harness.measure(op)?;
        let d_scaled = &harness.random(rows, cols)?;
        let d_weight_scaled = &harness.random_as(1, cols, Dtype::F32, 9.0)?;
        let op = RmsNormBackward { d_x: d_scaled, d_weight: d_weight_scaled, ..op };
        harness.stream.run(WithScales::new(op, [&harness.product_scales(d_out)?]))?;
        Ok([d_x, d_weight, d_scaled, d_weight_scaled].map(Clone::clone).into())
    });
    [forward, backward]
}

pub(super) fn suite() -> Suite {
    let rounded = |rows, cols| [false, true].map(|has_scales| rounded::case(rows, cols, has_scales));
    let checks = [cases(700, 576, true), cases(3, 5120, false), rounded(700, 576), rounded(3, 5120)];
    Suite {
        checks: checks.into_iter().flatten().collect(),
        benches: [cases(8192, 4096, true), rounded(8192, 4096)].into_iter().flatten().collect(),
        modules: vec![module(576, false, false), module(5120, false, true), module(5120, true, true)],
    }
}
