//! Products of two FP8 matrices, each with a scale per row.

mod into_norm;
mod into_swiglu;
mod tuning;
mod unscaled;

pub use into_norm::ScaledMatmulIntoNorm;
pub use into_swiglu::ScaledMatmulIntoSwiGlu;
use tuning::{Sizes, Variant};
pub(super) use unscaled::TakesScales;
pub use unscaled::{ProductScales, Rescale, UnscaledMatmul, WithScales};

use super::{Fp8, Quantised};
use crate::cpu::{self, Strided};
use crate::cuda::blas::{Fp8Options, Product};
use crate::cuda::{Grid, Module};
use crate::harness::{Case, ROUNDED, Suite};
use crate::{Dtype, Op, OpCost, Operands, Result, Stream, Tensor};

/// `out = a bᵀ + add`, with the scales of both applied.
#[derive(Clone, Copy)]
pub struct ScaledMatmul<'a> {
    /// A row per row of the result.
    pub a: &'a Quantised,
    /// A row per column of the result; E4M3.
    pub b: &'a Quantised,
    /// Whether the matrix units may keep their short sums to the end. That is a tenth faster, and loses terms under
    /// 2^-14 of the sum so far.
    pub fast: bool,
    /// A term like `out`, which may be `out` itself, and working memory of that shape in the activations' type.
    pub add: Option<(&'a Tensor, &'a Tensor)>,
    /// In the activations' type; or f32 for a weight's gradient, which sums over tokens and has an `add`.
    pub out: &'a Tensor,
}

fn module(result: Dtype) -> Module {
    Module::new("rescale", include_str!("rescale.cu")).define("F32", (result == Dtype::F32).into())
}

fn rescale_on_cpu(raw: &Tensor, scales: [&Tensor; 2]) {
    let [of_rows, of_cols] = scales.map(|scales| scales.row::<f32>(0));
    cpu::for_rows(raw, |i, raw: &mut [f32]| {
        raw.iter_mut().zip(of_cols).for_each(|(raw, scale)| *raw *= of_rows[i] * scale)
    });
}

/// `out = term + raw`, with the scales of its rows and columns.
fn launch_rescale(
    raw: &Tensor,
    scales: [&Tensor; 2],
    term: Option<&Tensor>,
    out: &Tensor,
    stream: &Stream,
) -> Result<()> {
    super::require_vectors(out.cols())?;
    let grid = Grid { blocks: [out.rows(), out.cols().div_ceil(256 * 8)], threads: 256, shared: 0 };
    // SAFETY: the shapes were validated.
    unsafe {
        stream.launch(&module(out.dtype()), "rescale", grid, &[raw, scales[0], scales[1], &term, out, &out.cols()])
    }
}

impl<'a> ScaledMatmul<'a> {
    /// Where the product goes when its scales are applied afterwards.
    fn raw(&self) -> &'a Tensor {
        self.add.map_or(self.out, |(_, spare)| spare)
    }

    fn product(&self, scaled: bool) -> Product<'a> {
        let fp8 = Some(Fp8Options { fast: self.fast, scales: scaled.then_some([&self.a.scales, &self.b.scales]) });
        let (add, out) = if scaled { (self.add.map(|(term, _)| term), self.out) } else { (None, self.raw()) };
        Product { a: (&self.a.values, false), b: (&self.b.values, true), add, factors: [1.0; 2], out, fp8 }
    }

    fn run_as(&self, Variant { scaled, algorithm }: Variant, stream: &Stream) -> Result<()> {
        let queue = stream.gpu()?;
        queue.gpu().blas()?.multiply(queue, &self.product(scaled), algorithm)?;
        if scaled {
            return Ok(());
        }
        launch_rescale(self.raw(), [&self.a.scales, &self.b.scales], self.add.map(|(term, _)| term), self.out, stream)
    }

    fn multiply_on_cpu(&self) {
        let left = Strided::of(&self.a.values);
        let right = Strided::of(&self.b.values).transposed();
        // SAFETY: the tensors are alive, and the raw product is this operation's alone.
        unsafe { cpu::multiply(Strided::of(self.raw()), false, left, right, gemm::Parallelism::Rayon(0)) };
    }
}

impl Op for ScaledMatmul<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        let Self { a, b, add, out, .. } = *self;
        let rows = a.values.rows();
        let cols = b.values.rows();
        super::quantise::require_fp8_width(cols)?;
        b.values.expect("an FP8 product's right factor", cols, a.values.cols(), Fp8::E4m3.dtype(dtype))?;
        self.raw().expect("an FP8 product before its scales", rows, cols, dtype)?;
        out.expect("an FP8 product's result", rows, cols, if out.dtype() == Dtype::F32 { Dtype::F32 } else { dtype })?;
        add.map_or(Ok(()), |(term, _)| term.expect_like("the term added to a product", out))
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default()
            .read("a", &self.a.values)
            .read("a.scales", &self.a.scales)
            .read("b", &self.b.values)
            .read("b.scales", &self.b.scales)
            .read("add", self.add.map(|(term, _)| term))
            .write("spare", self.add.map(|(_, spare)| spare))
            .write_over("out", self.out, "add")
    }

    fn cost(&self) -> OpCost {
        let cost = OpCost::moving(self.a.values.bytes() + self.b.values.bytes() + self.out.bytes());
        OpCost { is_fp8: true, ..cost.multiplying(2 * self.out.count() * self.a.values.cols(), 1.0) }
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        let Self { a, b, add, out, .. } = *self;
        stream.threads(|| {
            self.multiply_on_cpu();
            rescale_on_cpu(self.raw(), [&a.scales, &b.scales]);
            let Some((term, raw)) = add else { return };
            cpu::for_rows(out, |i, row: &mut [f32]| {
                if term.address() != out.address() {
                    row.copy_from_slice(term.row(i));
                }
                cpu::add_scaled(row, 1.0, raw.row(i));
            });
        })
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        stream.choose(Sizes::of(self, false, stream))?.map_or(Ok(()), |variant| self.run_as(variant, stream))
    }
}

/// A product of activations, or with `gradient` that of a weight's gradient, whose factors are transposed.
fn case([rows, cols, depth]: [usize; 3], format: Fp8, adds: bool, gradient: bool) -> Case {
    let name =
        format!("fp8 matmul {rows} x {depth} -> {cols} {format:?}{}", if gradient { ", weight gradient" } else { "" });
    Case::new(name, ROUNDED, move |harness| {
        let [a, b] = [rows, cols].map(|count| {
            if gradient { harness.random(depth, count) } else { harness.random_as(count, depth, Dtype::F32, 1.0) }
        });
        let a = &harness.quantised(&a?, gradient, format, false)?;
        let b = &harness.quantised(&b?, gradient, Fp8::E4m3, false)?;
        let out = &harness.random_as(rows, cols, if gradient { Dtype::F32 } else { harness.stream.dtype() }, 9.0)?;
        let term = if gradient { out.clone() } else { harness.random(rows, cols)? };
        let spare = harness.output(rows, cols)?;
        let op = ScaledMatmul { a, b, fast: format == Fp8::E4m3, add: adds.then_some((&term, &spare)), out };
        harness.measure(op)?;
        Ok(vec![out.clone()])
    })
}

pub(super) fn suite() -> Suite {
    Suite {
        checks: vec![
            case([301, 272, 144], Fp8::E4m3, false, false),
            case([1, 64, 528], Fp8::E4m3, true, false),
            case([77, 128, 2048], Fp8::E5m2, false, false),
            case([272, 144, 301], Fp8::E4m3, true, true),
            case([64, 48, 16_384], Fp8::E4m3, true, true),
            case([20, 48, 34_816], Fp8::E4m3, false, false),
            into_swiglu::case([37, 1040, 144]),
            into_swiglu::case([1100, 3088, 1040]),
            into_norm::case([19, 5120, 144]),
            into_norm::case([1, 576, 528]),
            unscaled::case([301, 288, 144]),
        ],
        benches: vec![
            case([8192, 24576, 4096], Fp8::E4m3, false, false),
            case([24576, 4096, 8192], Fp8::E4m3, true, true),
        ],
        modules: vec![module(Dtype::Bf16), module(Dtype::F32), into_norm::module(5120)],
    }
}
