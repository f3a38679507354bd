//! A frozen linear layer, perhaps merged from several and perhaps with a bias.

use dflash_kernels::Tensor;
use dflash_kernels::ops::{
    Add, Fp8, MatmulIntoSwiGlu, RmsNormQuantise, ScaledMatmul, ScaledMatmulIntoNorm, ScaledMatmulIntoSwiGlu, SwiGlu,
    SwiGluQuantise,
};

use crate::weights::{Frozen, Loader, Matrix, Part};
use crate::workspace::{Computed, Input, Output, Workspace};
use crate::{Precision, Result};

#[derive(Clone, Debug)]
pub(crate) struct LinearSpec {
    /// The weight's rows, in the order of the outputs.
    pub(crate) parts: Vec<Part>,
    /// The names and shapes of the bias's parts, if it has one.
    pub(crate) biases: Vec<(String, Vec<usize>)>,
    pub(crate) inputs: usize,
    /// What multiplies the outputs.
    pub(crate) scale: f32,
}

pub(super) struct Linear {
    weight: Frozen,
    bias: Option<Tensor>,
}

impl LinearSpec {
    /// Merges the modules `{prefix}{name}` of the given output widths.
    pub(crate) fn merged(prefix: &str, outputs: &[(&str, usize)], inputs: usize, has_bias: bool) -> Self {
        let parts = outputs.iter().map(|(name, width)| Part::whole(format!("{prefix}{name}.weight"), *width));
        let biases = outputs.iter().map(|(name, width)| (format!("{prefix}{name}.bias"), vec![*width]));
        Self { parts: parts.collect(), biases: biases.filter(|_| has_bias).collect(), inputs, scale: 1.0 }
    }

    pub(super) fn load(&self, loader: &Loader<'_>) -> Result<Linear> {
        let weight = loader.linear(&self.parts, self.inputs, self.scale)?;
        let scaled = |values: &mut [f32]| values.iter_mut().for_each(|value| *value *= self.scale);
        let bias = (!self.biases.is_empty()).then(|| loader.biases(&self.biases, scaled));
        Ok(Linear { weight, bias: bias.transpose()? })
    }
}

impl Linear {
    /// The outputs, cut into the given widths.
    pub(super) fn project<const N: usize>(
        &self,
        x: Input<'_>,
        widths: [usize; N],
        work: Workspace<'_>,
    ) -> Result<[Tensor; N]> {
        let out = work.take(x.tensor().rows(), self.weight.outputs())?;
        self.forward(x, None, &out, work).map(|()| out.split(widths))
    }

    /// The outputs. If it `may_lack_scales` and has no bias, their readers may have to apply those.
    pub(super) fn output(&self, x: Input<'_>, may_lack_scales: bool, work: Workspace<'_>) -> Result<Output> {
        let out = work.take(x.tensor().rows(), self.weight.outputs())?;
        if self.has_bias() || !may_lack_scales {
            return self.forward(x, None, &out, work).map(|()| (&out).into());
        }
        let out = work.output(out, self.precision())?;
        self.weight.with_matrix(None, work, |weight| work.fused_linear(x, false, weight, None, &out)).map(|()| out)
    }

    /// `out = linear(x) + residual`.
    pub(super) fn forward(
        &self,
        x: Input<'_>,
        residual: Option<&Tensor>,
        out: &Tensor,
        work: Workspace<'_>,
    ) -> Result<()> {
        self.weight.with_matrix(None, work, |weight| work.fused_linear(x, false, weight, residual, out))?;
        self.bias.iter().try_for_each(|bias| work.run(Add { x: bias, out: &out.slice_cols(0..bias.cols()) }))
    }

    pub(super) fn precision(&self) -> Precision {
        self.weight.precision()
    }

    /// Its outputs as the input of `next`, whose result is returned in the layer's precision. Only for one without a bias.
    pub(super) fn forward_into_swiglu(&self, x: Input<'_>, next: SwiGlu<'_>, work: Workspace<'_>) -> Result<Computed> {
        let result = match self.precision() {
            Precision::Native => Computed::Native(next.out.clone()),
            Precision::Fp8 => Computed::Fp8(work.fp8_room(next.out, false, Fp8::E4m3)?),
        };
        self.weight.with_matrix(None, work, |weight| match (weight, &work.keep(x, self.precision())?, &result) {
            (Matrix::Native(weight, 1.0), Computed::Native(x), _) => work.run(MatmulIntoSwiGlu::new(x, weight, next)),
            (Matrix::Fp8 { rows: b, .. }, Computed::Fp8(a), Computed::Fp8(rounded)) => {
                let product = ScaledMatmul { a, b, fast: true, add: None, out: next.gate_up };
                work.run(ScaledMatmulIntoSwiGlu::new(product, SwiGluQuantise::new(next, false, rounded)))
            }
            (_, x, _) => work.fused_linear(x.input(), false, weight, None, next.gate_up).and_then(|()| work.run(next)),
        })?;
        Ok(result)
    }

    pub(super) fn has_bias(&self) -> bool {
        self.bias.is_some()
    }

    /// Its outputs plus the residual stream as the input of `next`, which then runs.
    pub(super) fn forward_into_norm(
        &self,
        x: Input<'_>,
        residual: &Tensor,
        next: RmsNormQuantise<'_>,
        work: Workspace<'_>,
    ) -> Result<()> {
        let out = next.op.x;
        if self.has_bias() || self.precision() != Precision::Fp8 {
            return self.forward(x, Some(residual), out, work).and_then(|()| work.run(next));
        }
        self.weight.with_matrix(None, work, |weight| {
            let (Matrix::Fp8 { rows: b, .. }, Computed::Fp8(a)) = (weight, &work.keep(x, Precision::Fp8)?) else {
                unreachable!("both are in FP8")
            };
            let spare = &work.take_like(out)?;
            work.run(ScaledMatmulIntoNorm::new(
                ScaledMatmul { a, b, fast: true, add: Some((residual, spare)), out },
                next,
            ))
        })
    }
}
