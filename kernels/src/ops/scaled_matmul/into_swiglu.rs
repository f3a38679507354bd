//! An FP8 product fused with the SwiGLU that reads it.

use super::{ProductScales, ScaledMatmul, Sizes, TakesScales, Variant};
use crate::harness::Case;
use crate::ops::fused_quantise::ROUNDED_APART;
use crate::ops::hopper_matmul::{Kernel, Way};
use crate::ops::{BoundedMatmul, Fp8, QuantiseBounded, SwiGlu, SwiGluQuantise};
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

    fn run_apart(&self, stream: &Stream) -> Result<()> {
        stream.run(BoundedMatmul::new(self.product))?;
        stream.run(self.next)
    }

    fn kernel(&self) -> Kernel<'a> {
        Kernel { a: self.product.a.into(), b: self.product.b.into(), way: Way::SwiGlu, out: self.next.op.out }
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

    /// Nothing of its own: a dry run goes through both parts, and each is charged.
    fn cost(&self) -> OpCost {
        OpCost::moving(0)
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        self.run_apart(stream)
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        let Self { product, next } = self;
        if self.kernel().run_if_faster(stream)? {
            return QuantiseBounded::new(next.op.out, next.out).cuda(stream);
        }
        let variant = (!stream.is_dry_run()).then(|| stream.choose(Sizes::of(product, false, stream))).transpose()?;
        let Some(Variant { scaled: false, algorithm }) = variant.flatten() else { return self.run_apart(stream) };
        let queue = stream.gpu()?;
        queue.gpu().blas()?.multiply(queue, &product.product(false), algorithm)?;
        next.launch_with(
            [&ProductScales { of_rows: product.a.scales.clone(), of_cols: product.b.scales.clone() }],
            stream,
        )
    }
}

pub(super) fn case([rows, width, depth]: [usize; 3]) -> Case {
    Case::new(format!("fp8 matmul {rows} x {depth} -> {width} into SwiGLU"), ROUNDED_APART, move |harness| {
        let stream = &harness.stream;
        let factor = |rows, deviation| harness.bounded(&harness.random_as(rows, depth, Dtype::F32, deviation)?);
        let [a, b] = &[factor(rows, 1.0)?, factor(2 * width, 0.1)?];
        let [gate_up, out] = &[harness.output(rows, 2 * width)?, harness.output(rows, width)?];
        let room = &harness.fp8_room(out, false, Fp8::E4m3)?;
        let product = ScaledMatmul { a, b, fast: true, add: None, out: gate_up };
        harness
            .measure(ScaledMatmulIntoSwiGlu::new(product, SwiGluQuantise::new(SwiGlu { gate_up, out }, true, room)))?;
        let after = harness.product_showing(room, out)?;
        // Only bounded rows pass this one's check on the CPU, and only they keep a GPU's sums of squares finite.
        let own = &room.slice_rows(0..32);
        let squares = harness.output(32, 32)?;
        stream.run(BoundedMatmul::new(ScaledMatmul { a: own, b: own, fast: true, add: None, out: &squares }))?;
        Ok(vec![out.clone(), after, squares])
    })
}
