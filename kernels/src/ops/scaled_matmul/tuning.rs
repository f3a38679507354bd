//! The variants of an FP8 product, for the tuner.

use std::fmt;

use super::ScaledMatmul;
use crate::cuda::Module;
use crate::cuda::blas::Algorithm;
use crate::ops::{Fill, Fp8, Quantise, Quantised};
use crate::tuner::{Scratch, Tunable};
use crate::{Device, Dtype, Result, Stream, Tensor};

const ALGORITHMS: usize = 8;

#[derive(Clone, Copy)]
pub(super) struct Variant {
    /// Whether cuBLASLt applies the scales, which it can only on Hopper. Otherwise a further kernel does.
    pub(super) scaled: bool,
    pub(super) algorithm: Algorithm,
}

impl fmt::Display for Variant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.algorithm, if self.scaled { "with scales" } else { "then scales" })
    }
}

#[derive(Clone, Copy)]
pub(super) struct Sizes {
    /// The result's rows and columns, and the length of the sums.
    dims: [usize; 3],
    format: Fp8,
    fast: bool,
    adds: bool,
    result: Dtype,
    least_tokens: usize,
    /// Whether the kernel after it applies the scales in any case.
    is_raw: bool,
}

impl Sizes {
    pub(super) fn of(op: &ScaledMatmul<'_>, is_raw: bool, stream: &Stream) -> Self {
        let dims = [op.out.rows(), op.out.cols(), op.a.values.cols()];
        let mut sizes = Self {
            dims,
            format: op.a.format,
            fast: op.fast,
            adds: op.add.is_some(),
            result: op.out.dtype(),
            least_tokens: 0,
            is_raw,
        };
        let tokens = sizes.tokens();
        (sizes.dims[tokens], sizes.least_tokens) = stream.product_bucket(dims[tokens]);
        stream.charge_tuned_time(&sizes, dims[tokens] as f64 / sizes.dims[tokens] as f64);
        sizes
    }

    /// Which of the dimensions counts tokens.
    fn tokens(&self) -> usize {
        if self.result == Dtype::F32 { 2 } else { 0 }
    }

    fn operands(&self, make: impl Fn(usize, usize, Dtype) -> Result<Tensor>) -> Result<Scratch> {
        let [rows, cols, depth] = self.dims;
        let inputs = [
            (rows, depth, Dtype::Fp8(self.format)),
            (1, rows, Dtype::F32),
            (cols, depth, Dtype::Fp8(Fp8::E4m3)),
            (1, cols, Dtype::F32),
            (if self.adds { rows } else { 0 }, cols, Dtype::Bf16),
        ];
        let inputs = inputs.into_iter().map(|(rows, cols, dtype)| make(rows, cols, dtype)).collect::<Result<_>>()?;
        Ok(Scratch { inputs, output: make(rows, cols, self.result)? })
    }

    fn factors(&self, scratch: &Scratch) -> [Quantised; 2] {
        let factor = |(at, format): (usize, Fp8)| Quantised {
            values: scratch.inputs[at].clone(),
            scales: scratch.inputs[at + 1].clone(),
            format,
        };
        [(0, self.format), (2, Fp8::E4m3)].map(factor)
    }

    fn on<T>(&self, scratch: &Scratch, with: impl FnOnce(ScaledMatmul<'_>) -> T) -> T {
        let [a, b] = &self.factors(scratch);
        let out = &scratch.output;
        with(ScaledMatmul { a, b, fast: self.fast, add: self.adds.then_some((out, &scratch.inputs[4])), out })
    }
}

impl Tunable for Sizes {
    const KERNEL: &'static str = "fp8 matmul";
    const SOURCE: &'static str = include_str!("rescale.cu");
    type Candidate = Variant;

    fn key(&self) -> String {
        let Self { dims: [rows, cols, depth], format, fast, adds, result, is_raw, .. } = *self;
        format!(
            "{rows} x {depth} -> {cols} {format:?} to {result:?}{}{}{}",
            if fast { " fast" } else { "" },
            if adds { " adding" } else { "" },
            if is_raw { " raw" } else { "" }
        )
    }

    fn smaller(&self) -> Option<Self> {
        let mut smaller = *self;
        smaller.dims[self.tokens()] /= 2;
        (self.dims[self.tokens()] > self.least_tokens).then_some(smaller)
    }

    fn candidates(&self, device: &Device) -> Result<Vec<Variant>> {
        let Some(gpu) = device.gpu() else { return Ok(Vec::new()) };
        let shapes = self.operands(|rows, cols, dtype| Ok(Tensor::phantom(rows, cols, dtype)))?;
        let variants = |scaled, count| -> Result<Vec<Variant>> {
            let algorithms = self.on(&shapes, |op| gpu.blas()?.algorithms(&op.product(scaled), count))?;
            Ok(algorithms.into_iter().map(|algorithm| Variant { scaled, algorithm }).collect())
        };
        // A version of the library that cannot apply the scales says so with an error.
        let scaled =
            if gpu.fits(true, 0) && !self.is_raw { variants(true, ALGORITHMS).unwrap_or_default() } else { Vec::new() };
        Ok([variants(false, if scaled.is_empty() { ALGORITHMS } else { 2 })?, scaled].concat())
    }

    fn module(&self, variant: &Variant) -> Option<Module> {
        (!variant.scaled).then(|| super::module(self.result))
    }

    fn scratch(&self, stream: &Stream) -> Result<Scratch> {
        let scratch = self.operands(|rows, cols, dtype| stream.alloc(rows, cols, dtype))?;
        for (seed, out) in (1..).zip(&self.factors(&scratch)) {
            let x = &stream.alloc(out.values.rows(), out.values.cols(), Dtype::Bf16)?;
            stream.run(Fill::normal(x, seed, 0.5))?;
            stream.run(Quantise { x, transpose: false, out })?;
        }
        Ok(scratch)
    }

    fn run(&self, variant: &Variant, scratch: &Scratch, stream: &Stream) -> Result<()> {
        self.on(scratch, |op| op.run_as(*variant, stream))
    }
}
