//! A norm's backward pass that rounds its result to FP8 too.

use super::RmsNormBackward;
use crate::harness::{Case, ROUNDED};
use crate::ops::scaled_matmul::TakesScales;
use crate::ops::{Fp8, FusedQuantise, ProductScales, QuantiseBounded, WithScales};
use crate::{Dtype, Op, Operands, Result, Stream, Tensor};

/// [`RmsNormBackward`] fused with [`QuantiseBounded`] of `d_x`, which it always saves.
pub type RmsNormBackwardQuantise<'a> = FusedQuantise<'a, RmsNormBackward<'a>>;

impl Op for RmsNormBackwardQuantise<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        self.op.validate(dtype)?;
        QuantiseBounded::new(self.op.d_x, self.out).validate(dtype)
    }

    fn operands(&self) -> Operands<'_> {
        self.op.operands().write("values", &self.out.values).write("scales", &self.out.scales)
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        self.op.cpu(stream)?;
        QuantiseBounded::new(self.op.d_x, self.out).cpu(stream)
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        self.op.launch(None, Some(self.out), stream)
    }
}

impl TakesScales<1> for RmsNormBackwardQuantise<'_> {
    fn products(&self) -> [&Tensor; 1] {
        self.op.products()
    }

    fn launch_with(&self, [scales]: [&ProductScales; 1], stream: &Stream) -> Result<()> {
        self.op.launch(Some(scales), Some(self.out), stream)
    }
}

pub(super) fn case(rows: usize, cols: usize, has_scales: bool) -> Case {
    let name = format!("fp8 fused rms_norm backward {rows} x {cols}{}", if has_scales { " with scales" } else { "" });
    Case::new(name, ROUNDED, move |harness| {
        let x = &harness.random(rows, cols)?;
        let d_out = &harness.random(rows, cols)?;
        let d_x = &harness.random(rows, cols)?;
        let weight = &harness.random_as(1, cols, Dtype::F32, 2.0)?;
        let d_weight = &harness.random_as(1, cols, Dtype::F32, 9.0)?;
        let a = &harness.fp8_room(x, false, Fp8::E4m3)?;
        let backward = RmsNormBackward { x, weight, eps: 0.1, d_out, d_x, accumulate: true, d_weight };
        let op = FusedQuantise::new(backward, true, a);
        let scales = &harness.product_scales(d_out)?;
        if has_scales { harness.measure(WithScales::new(op, [scales])) } else { harness.measure(op) }?;
        Ok(vec![d_x.clone(), d_weight.clone(), harness.product_showing(a, d_x)?])
    })
}
