//! An FP8 product whose scales are applied by the SwiGLU that reads it.

use super::{ScaledMatmul, Sizes, Variant};
use crate::harness::Case;
use crate::ops::fused_quantise::ROUNDED_APART;
use crate::ops::{Fp8, Quantised, SwiGlu, SwiGluQuantise};
use crate::{Dtype, Error, Op, OpCost, Operands, Result, Stream};

/// A [`ScaledMatmul`], then the [`SwiGluQuantise`] of that. Where the library leaves the scales to a further kernel, this
/// spares that pass over the MLP's widest tensor. The product's own result is unspecified.
#[derive(Clone, Copy)]
pub struct ScaledMatmulIntoSwiGlu<'a> {
    product: ScaledMatmul<'a>,
    next: SwiGluQuantise<'a>,
}

impl<'a> ScaledMatmulIntoSwiGlu<'a> {
    /// `next` reads the product's result.
    pub fn new(product: ScaledMatmul<'a>, next: SwiGluQuantise<'a>) -> Self {
        Self { product, next }
    }

    /// Whether it does less than its two parts would.
    pub fn spares_a_pass(&self, stream: &Stream) -> Result<bool> {
        Ok(stream.device().is_gpu() && !stream.is_dry_run() && self.variant(stream)?.is_some_and(|v| !v.scaled))
    }

    fn variant(&self, stream: &Stream) -> Result<Option<Variant>> {
        stream.choose(Sizes::of(&self.product, false, stream))
    }
}

impl Op for ScaledMatmulIntoSwiGlu<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        let Self { product, next } = self;
        if product.add.is_some() || !next.op.gate_up.is_same_view(product.out) {
            return Err(Error::Unsupported("SwiGLU is fused with the product that makes its whole input".into()));
        }
        product.validate(dtype)?;
        next.validate(dtype)
    }

    fn operands(&self) -> Operands<'_> {
        let SwiGluQuantise { op, out, .. } = self.next;
        self.product.operands().write("result", op.out).write("values", &out.values).write("scales", &out.scales)
    }

    fn cost(&self) -> OpCost {
        let product = self.product.cost();
        OpCost { bytes: product.bytes + self.next.cost().bytes, ..product }
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        self.product.cpu(stream)?;
        self.next.cpu(stream)
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        let Self { product, next } = self;
        let Some(Variant { scaled, algorithm }) = self.variant(stream)? else { return next.cuda(stream) };
        let queue = stream.gpu()?;
        queue.gpu().blas()?.multiply(queue, &product.product(scaled), algorithm)?;
        next.launch_scaled((!scaled).then_some([&product.a.scales, &product.b.scales]), stream)
    }
}

pub(super) fn case([rows, width, depth]: [usize; 3]) -> Case {
    Case::new(format!("fp8 matmul {rows} x {depth} -> {width} into SwiGLU"), ROUNDED_APART, move |harness| {
        let stream = &harness.stream;
        let factor = |rows, deviation| {
            harness.quantised(&harness.random_as(rows, depth, Dtype::F32, deviation)?, false, Fp8::E4m3, false)
        };
        let [a, b] = &[factor(rows, 1.0)?, factor(2 * width, 0.1)?];
        let [gate_up, out] = &[harness.output(rows, 2 * width)?, harness.output(rows, width)?];
        let room =
            &Quantised::room(out, false, Fp8::E4m3, stream, |rows, cols, dtype| stream.alloc(rows, cols, dtype))?;
        let product = ScaledMatmul { a, b, fast: true, add: None, out: gate_up };
        harness
            .measure(ScaledMatmulIntoSwiGlu::new(product, SwiGluQuantise::new(SwiGlu { gate_up, out }, true, room)))?;
        Ok(vec![out.clone(), room.scales.clone()])
    })
}
