//! An FP8 product fused with the SwiGLU that reads it.

use super::{ScaledMatmul, Sizes, Variant};
use crate::harness::Case;
use crate::ops::fused_quantise::ROUNDED_APART;
use crate::ops::hopper_matmul::{Ending, Kernel};
use crate::ops::{Fp8, QuantiseBounded, Quantised, SwiGlu, SwiGluQuantise};
use crate::{Dtype, Error, Op, OpCost, Operands, Result, Stream};

/// A [`ScaledMatmul`] of bounded factors, then the [`SwiGluQuantise`] of that. It spares a pass over the MLP's widest
/// tensor: on Hopper a large product computes SwiGLU itself, and elsewhere SwiGLU applies the scales that the library
/// leaves out. The product's own result is unspecified.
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

    /// Whether it does less than its two parts would. A dry run must meet both ways.
    pub fn spares_a_pass(&self, stream: &Stream) -> Result<bool> {
        if stream.is_dry_run() {
            return self.kernel().run_if_faster(stream);
        }
        Ok(self.kernel().is_faster(stream)
            || stream.device().is_gpu() && self.variant(stream)?.is_some_and(|v| !v.scaled))
    }

    fn kernel(&self) -> Kernel<'a> {
        Kernel { a: self.product.a.into(), b: self.product.b.into(), ending: Ending::SwiGlu, out: self.next.op.out }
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
        let quantise = QuantiseBounded::new(next.op.out, next.out);
        if self.kernel().run_if_faster(stream)? {
            return quantise.cuda(stream);
        }
        let Some(Variant { scaled, algorithm }) = self.variant(stream)? else { return next.cuda(stream) };
        let queue = stream.gpu()?;
        queue.gpu().blas()?.multiply(queue, &product.product(scaled), algorithm)?;
        next.launch_scaled((!scaled).then_some([&product.a.scales, &product.b.scales]), stream)
    }
}

pub(super) fn case([rows, width, depth]: [usize; 3]) -> Case {
    Case::new(format!("fp8 matmul {rows} x {depth} -> {width} into SwiGLU"), ROUNDED_APART, move |harness| {
        let stream = &harness.stream;
        let factor = |rows, deviation| harness.bounded(&harness.random_as(rows, depth, Dtype::F32, deviation)?);
        let [a, b] = &[factor(rows, 1.0)?, factor(2 * width, 0.1)?];
        let [gate_up, out] = &[harness.output(rows, 2 * width)?, harness.output(rows, width)?];
        let room =
            &Quantised::room(out, false, Fp8::E4m3, stream, |rows, cols, dtype| stream.alloc(rows, cols, dtype))?;
        let product = ScaledMatmul { a, b, fast: true, add: None, out: gate_up };
        harness
            .measure(ScaledMatmulIntoSwiGlu::new(product, SwiGluQuantise::new(SwiGlu { gate_up, out }, true, room)))?;
        let after = harness.output(rows, 256)?;
        stream.run(ScaledMatmul {
            a: room,
            b: &harness.bounded(&harness.random(256, width)?)?,
            fast: false,
            add: None,
            out: &after,
        })?;
        Ok(vec![out.clone(), after])
    })
}
