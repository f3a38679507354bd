//! The variants of a product, for the tuner.

use std::fmt;

use super::{Form, Matmul};
use crate::cuda::blas::Algorithm;

use crate::ops::Fill;
use crate::tuner::{Scratch, Tunable};
use crate::{Device, Dtype, Result, Stream, Tensor};

/// How many of cuBLASLt's suggestions compete.
const ALGORITHMS: usize = 8;
/// From this many multiplications on, threads always pay, and timing them would only delay the start.
const ALWAYS_THREADED: usize = 1 << 28;

#[derive(Clone, Copy)]
pub(super) enum Variant {
    AllThreads,
    OneThread,
    Blas(Algorithm),
}

impl fmt::Display for Variant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AllThreads => f.write_str("all threads"),
            Self::OneThread => f.write_str("one thread"),
            Self::Blas(algorithm) => algorithm.fmt(f),
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Sizes {
    form: Form,
    pub(super) tokens: usize,
    least_tokens: usize,
    inputs: usize,
    outputs: usize,
    adds: bool,
    dtype: Dtype,
}

impl Sizes {
    pub(super) fn of(matmul: &Matmul<'_>, stream: &Stream) -> Self {
        let (tokens, inputs, outputs) = matmul.sizes();
        let adds = matmul.add.is_some();
        let (tokens, least_tokens) = stream.product_bucket(tokens);
        Self { form: matmul.form, tokens, least_tokens, inputs, outputs, adds, dtype: stream.dtype() }
    }

    fn operands(&self, make: impl Fn(usize, usize, Dtype) -> Result<Tensor>) -> Result<Scratch> {
        let [a, b, out] = self.form.shapes((self.tokens, self.inputs, self.outputs));
        let inputs = vec![make(a.0, a.1, self.dtype)?, make(b.0, b.1, self.dtype)?];
        Ok(Scratch { inputs, output: make(out.0, out.1, self.form.output_type(self.dtype))? })
    }

    fn on<'a>(&self, scratch: &'a Scratch) -> Matmul<'a> {
        let a = &scratch.inputs[0];
        let b = &scratch.inputs[1];
        let out = &scratch.output;
        Matmul { form: self.form, a, b, add: self.adds.then_some(out), factors: [1.0; 2], out }
    }
}

impl Tunable for Sizes {
    const KERNEL: &'static str = "matmul";
    const SOURCE: &'static str = "gemm 0.19, cuBLASLt";
    type Candidate = Variant;

    fn key(&self) -> String {
        let Self { form, tokens, inputs, outputs, adds, dtype, .. } = *self;
        format!("{form:?} {tokens} x {inputs} -> {outputs} {dtype:?}{}", if adds { " adding" } else { "" })
    }

    fn smaller(&self) -> Option<Self> {
        (self.tokens > self.least_tokens).then_some(Self { tokens: self.tokens / 2, ..*self })
    }

    fn candidates(&self, device: &Device) -> Result<Vec<Variant>> {
        let Some(gpu) = device.gpu() else {
            let small = self.tokens * self.inputs * self.outputs < ALWAYS_THREADED;
            return Ok([Variant::AllThreads].into_iter().chain(small.then_some(Variant::OneThread)).collect());
        };
        let shapes = self.operands(|rows, cols, dtype| Ok(Tensor::phantom(rows, cols, dtype)))?;
        Ok(gpu.blas()?.algorithms(&self.on(&shapes).product(), ALGORITHMS)?.into_iter().map(Variant::Blas).collect())
    }

    fn scratch(&self, stream: &Stream) -> Result<Scratch> {
        let scratch = self.operands(|rows, cols, dtype| stream.alloc(rows, cols, dtype))?;
        (1..).zip(&scratch.inputs).try_for_each(|(seed, input)| stream.run(Fill::normal(input, seed, 0.5)))?;
        Ok(scratch)
    }

    fn run(&self, variant: &Variant, scratch: &Scratch, stream: &Stream) -> Result<()> {
        self.on(scratch).run_as(*variant, stream)
    }
}
