//! The gated MLP.

use dflash_kernels::Tensor;
use dflash_kernels::ops::SwiGlu;

use super::linear::Linear;
use super::{Batch, LayerCache, LinearSpec, Sublayer};
use crate::Result;
use crate::weights::Loader;
use crate::workspace::Input;

/// `down(silu(gate(x)) * up(x))`.
#[derive(Clone, Debug)]
pub(crate) struct MlpSpec {
    /// The gate's outputs, then those of `up`.
    pub(crate) gate_up: LinearSpec,
    pub(crate) down: LinearSpec,
}

struct Mlp {
    gate_up: Linear,
    down: Linear,
    width: usize,
}

impl MlpSpec {
    pub(super) fn load(&self, loader: &Loader<'_>) -> Result<Box<dyn Sublayer>> {
        Ok(Box::new(Mlp {
            gate_up: self.gate_up.load(loader)?,
            down: self.down.load(loader)?,
            width: self.down.inputs,
        }))
    }
}

impl Sublayer for Mlp {
    fn forward(
        &self,
        normed: Input<'_>,
        residual: &Tensor,
        out: &Tensor,
        _: Option<&LayerCache>,
        batch: &Batch<'_>,
    ) -> Result<()> {
        let [gate_up] = &self.gate_up.project(normed, [2 * self.width], batch.work)?;
        let activation = &batch.work.take(gate_up.rows(), self.width)?;
        self.down.forward(Input::SwiGlu(SwiGlu { gate_up, out: activation }), Some(residual), out, batch.work)
    }
}
