//! A frozen linear layer, perhaps merged from several and perhaps with a bias.

use dflash_kernels::Tensor;
use dflash_kernels::ops::Add;

use crate::Result;
use crate::weights::{Frozen, Loader, Part};
use crate::workspace::{Input, Workspace};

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
}
