//! A frozen linear layer, perhaps merged from several and perhaps with a bias.

use dflash_kernels::ops::{Add, Maker};
use dflash_kernels::{Stream, Tensor};

use super::Batch;
use super::loader::{Loader, Part};
use crate::Result;
use crate::matrix::Matrix;

pub(super) struct Linear {
    weight: Matrix,
    bias: Option<Tensor>,
}

impl Linear {
    /// Merges the projections `{prefix}{name}` of the given output widths.
    pub(super) fn load(
        loader: &Loader<'_>,
        prefix: &str,
        outputs: &[(&str, usize)],
        inputs: usize,
        bias: bool,
    ) -> Result<Self> {
        let parts: Vec<_> =
            outputs.iter().map(|(name, width)| Part::whole(format!("{prefix}{name}.weight"), *width)).collect();
        let biases: Vec<_> =
            outputs.iter().map(|(name, width)| (format!("{prefix}{name}.bias"), vec![*width])).collect();
        Ok(Self {
            weight: loader.matrix(&parts, inputs, false)?,
            bias: bias.then(|| loader.floats(&biases, 1, 0.0)).transpose()?,
        })
    }

    pub(super) fn without_bias(weight: Matrix) -> Self {
        Self { weight, bias: None }
    }

    /// The outputs, cut into the given widths.
    pub(super) fn project<const N: usize>(
        &self,
        x: Maker<'_>,
        widths: [usize; N],
        batch: &Batch<'_>,
    ) -> Result<[Tensor; N]> {
        let out = batch.arena.take(x.out().rows(), self.weight.outputs())?;
        batch.products().linear_of(x, false, &self.weight, None, &out)?;
        self.add_bias(&out, batch.stream)?;
        Ok(out.split(widths))
    }

    /// `out = residual + linear(x)`.
    pub(super) fn add_to(&self, x: &Tensor, residual: &Tensor, out: &Tensor, batch: &Batch<'_>) -> Result<()> {
        batch.products().linear(x, &self.weight, Some(residual), out)?;
        self.add_bias(out, batch.stream)
    }

    /// The same for an `x` that is yet to be made.
    pub(super) fn add_made_to(&self, x: Maker<'_>, residual: &Tensor, out: &Tensor, batch: &Batch<'_>) -> Result<()> {
        batch.products().linear_of(x, false, &self.weight, Some(residual), out)?;
        self.add_bias(out, batch.stream)
    }

    fn add_bias(&self, out: &Tensor, stream: &Stream) -> Result<()> {
        Ok(self.bias.iter().try_for_each(|bias| stream.run(Add { x: bias, out: &out.slice_cols(0..bias.cols()) }))?)
    }
}
