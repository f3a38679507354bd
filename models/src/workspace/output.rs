//! Where a product goes. On a GPU whose FP8 products cannot apply their scales, the kernel that reads one may do that.

use dflash_kernels::ops::{
    Fp8, ProductScales, Quantised, Rescale, RmsNormBackward, RmsNormBackwardQuantise, SwiGlu, SwiGluBackward,
    SwiGluBackwardQuantise, SwiGluQuantise, WithScales,
};
use dflash_kernels::{Dtype, Op, Tensor};

use super::{Computed, Workspace};
use crate::{Precision, Result};

#[derive(Clone)]
pub(crate) struct Output {
    pub(crate) tensor: Tensor,
    /// If set, the product leaves its scales here and does not apply them.
    pub(super) scales: Option<ProductScales>,
}

impl From<&Tensor> for Output {
    fn from(tensor: &Tensor) -> Self {
        Self { tensor: tensor.clone(), scales: None }
    }
}

impl From<&Output> for Output {
    fn from(output: &Output) -> Self {
        output.clone()
    }
}

impl Output {
    pub(crate) fn slice_cols(&self, range: std::ops::Range<usize>) -> Self {
        let scales = self.scales.as_ref().map(|scales| scales.slice_cols(range.clone()));
        Self { tensor: self.tensor.slice_cols(range), scales }
    }

    /// Runs an operation that reads it, and that applies whatever scales it lacks.
    pub(crate) fn read_by<O: Op>(&self, op: O, work: Workspace<'_>) -> Result<()>
    where
        for<'s> WithScales<'s, O, 1>: Op,
    {
        match &self.scales {
            Some(scales) => work.run(WithScales::new(op, [scales])),
            None => work.run(op),
        }
    }

    /// Makes its tensor fit for any reader.
    pub(crate) fn rescale(&self, work: Workspace<'_>) -> Result<()> {
        self.scales.iter().try_for_each(|scales| work.run(Rescale::new(&self.tensor, scales)))
    }
}

impl Workspace<'_> {
    /// A tensor as the place of a product in this precision, whose reader can apply scales.
    pub(crate) fn output(self, tensor: Tensor, precision: Precision) -> Result<Output> {
        let is_unscaled = precision == Precision::Fp8 && !self.stream.device().scales_products();
        let scales = is_unscaled.then(|| ProductScales::room(&tensor, |length| self.take_as(1, length, Dtype::F32)));
        Ok(Output { scales: scales.transpose()?, tensor })
    }

    /// Runs a norm's backward pass whose `d_out` is this output, and rounds `d_x` too if there is room for that.
    pub(crate) fn norm_backward(self, op: RmsNormBackward<'_>, d_out: &Output, room: Option<&Quantised>) -> Result<()> {
        match room.map(|room| room.slice_rows(0..op.d_x.rows())) {
            Some(rounded) => d_out.read_by(RmsNormBackwardQuantise::new(op, true, &rounded), self),
            None => d_out.read_by(op, self),
        }
    }

    /// SwiGLU's result. In FP8 it takes no room unrounded.
    pub(crate) fn swiglu(self, input: &Output, precision: Precision) -> Result<Computed> {
        let gate_up = &input.tensor;
        let take = || self.take(gate_up.rows(), gate_up.cols() / 2);
        if precision == Precision::Native {
            let out = take()?;
            return self.run(SwiGlu { gate_up, out: &out }).map(|()| Computed::Native(out));
        }
        let rounded = self.fp8_room(&gate_up.slice_cols(0..gate_up.cols() / 2), false, Fp8::E4m3)?;
        self.scope(|| input.read_by(SwiGluQuantise::new(SwiGlu { gate_up, out: &take()? }, false, &rounded), self))?;
        Ok(Computed::Fp8(rounded))
    }

    /// The gradient of its input, which it may overwrite.
    pub(crate) fn swiglu_backward(self, input: &Output, d_out: &Output, precision: Precision) -> Result<Computed> {
        let op = SwiGluBackward { gate_up: &input.tensor, d_out: &d_out.tensor };
        if precision == Precision::Native {
            return self.run(op).map(|()| Computed::Native(input.tensor.clone()));
        }
        let rounded = self.fp8_room(op.gate_up, false, Fp8::E4m3)?;
        let fused = SwiGluBackwardQuantise::new(op, false, &rounded);
        match input.scales.as_ref().zip(d_out.scales.as_ref()) {
            Some(both) => self.run(WithScales::new(fused, both.into())),
            None => self.run(fused),
        }?;
        Ok(Computed::Fp8(rounded))
    }
}
