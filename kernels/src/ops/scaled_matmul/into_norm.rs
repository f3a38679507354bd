//! An FP8 product whose scales are applied by the norm that reads it.

use super::ScaledMatmul;
use crate::cuda::{Argument, Grid, Module};
use crate::harness::Case;
use crate::ops::fused_quantise::ROUNDED_APART;
use crate::ops::quantise::LEAST_SCALE;
use crate::ops::{Fp8, RmsNorm, RmsNormQuantise};
use crate::{Dtype, Error, Op, OpCost, Operands, Result, Stream};

/// The second kernel cannot overlap the product, and over few tokens waits on memory rather than fills it.
const NORM_SECONDS: f64 = 4e-6;

/// A [`ScaledMatmul`] that adds to the residual stream, then the [`RmsNormQuantise`] of that. Off Hopper, and over few
/// tokens, products leave their scales to a further kernel, which here does the norm too.
#[derive(Clone, Copy)]
pub struct ScaledMatmulIntoNorm<'a> {
    product: ScaledMatmul<'a>,
    next: RmsNormQuantise<'a>,
}

fn threads(width: usize) -> usize {
    (width / 16).next_multiple_of(32).clamp(32, 1024)
}

pub(super) fn module(width: usize) -> Module {
    let source =
        concat!(include_str!("../quantise/round.cuh"), include_str!("../pieces.cuh"), include_str!("into_norm.cu"));
    Module::new("rescale into a norm", source)
        .define("E5M2", 0)
        .define("WIDTH", width)
        .define("THREADS", threads(width))
}

impl<'a> ScaledMatmulIntoNorm<'a> {
    /// The product has a term to add, and `next` reads its result.
    pub fn new(product: ScaledMatmul<'a>, next: RmsNormQuantise<'a>) -> Self {
        Self { product, next }
    }
}

impl Op for ScaledMatmulIntoNorm<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        let Self { product, next } = self;
        if product.add.is_none() || !next.op.x.is_same_view(product.out) {
            return Err(Error::Unsupported("a norm is fused with the product that adds to its input".into()));
        }
        product.validate(dtype)?;
        next.validate(dtype)
    }

    fn operands(&self) -> Operands<'_> {
        let Self { product, next } = self;
        product
            .operands()
            .read("weight", next.op.weight)
            .write("normed", next.op.out)
            .write("values", &next.out.values)
            .write("scales", &next.out.scales)
    }

    fn cost(&self) -> OpCost {
        let product = self.product.cost();
        OpCost { bytes: product.bytes + self.next.cost().bytes, seconds: NORM_SECONDS, ..product }
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        self.product.cpu(stream)?;
        self.next.cpu(stream)
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        let Self { product, next } = self;
        let RmsNorm { x, weight, eps, out: normed } = next.op;
        product.launch_raw(stream)?;
        let args: [&dyn Argument; _] = [
            product.raw(),
            &product.a.scales,
            &product.b.scales,
            &product.add.map(|(term, _)| term),
            x,
            weight,
            &eps,
            &next.saves.then_some(normed),
            &LEAST_SCALE,
            &next.out.values,
            &next.out.scales,
        ];
        // SAFETY: the shapes were validated, and the module is compiled for their width.
        unsafe { stream.launch(&module(x.cols()), "into_norm", Grid::line(x.rows(), threads(x.cols())), &args) }
    }
}

/// The rounded values are checked through a product that takes them.
pub(super) fn case([rows, cols, depth]: [usize; 3]) -> Case {
    Case::new(format!("fp8 matmul {rows} x {depth} -> {cols} into a norm"), ROUNDED_APART, move |harness| {
        let stream = &harness.stream;
        let factor = |rows, depth| harness.quantised(&harness.random(rows, depth)?, false, Fp8::E4m3, false);
        let [a, b, c] = &[factor(rows, depth)?, factor(cols, depth)?, factor(256, cols)?];
        let x = &harness.random_as(rows, cols, stream.dtype(), 30.0)?;
        let [spare, normed] = &[harness.output(rows, cols)?, harness.output(rows, cols)?];
        let weight = &harness.random_as(1, cols, Dtype::F32, 1.0)?;
        let rounded = &harness.fp8_room(x, false, Fp8::E4m3)?;
        let next = RmsNormQuantise::new(RmsNorm { x, weight, eps: 100.0, out: normed }, true, rounded);
        harness.measure(ScaledMatmulIntoNorm::new(
            ScaledMatmul { a, b, fast: true, add: Some((x, spare)), out: x },
            next,
        ))?;
        let after = harness.output(rows, 256)?;
        stream.run(ScaledMatmul { a: rounded, b: c, fast: false, add: None, out: &after })?;
        Ok(vec![x.clone(), normed.clone(), after])
    })
}
