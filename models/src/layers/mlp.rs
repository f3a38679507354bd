//! The gated MLP.

use dflash_kernels::Tensor;
use dflash_kernels::ops::{Activation, Glu, RmsNormQuantise, SwiGlu};

use super::linear::Linear;
use super::{Batch, LayerCache, LinearSpec, Sublayer};
use crate::weights::Loader;
use crate::workspace::{Input, Workspace};
use crate::{Precision, Result};

/// `down(activation(gate(x), up(x)))`.
#[derive(Clone, Debug)]
pub(crate) struct MlpSpec {
    /// The gate's outputs, then those of `up`.
    pub(crate) gate_up: LinearSpec,
    pub(crate) activation: Activation,
    pub(crate) down: LinearSpec,
}

struct Mlp {
    gate_up: Linear,
    activation: Activation,
    down: Linear,
    width: usize,
}

impl MlpSpec {
    pub(super) fn load(&self, loader: &Loader<'_>) -> Result<Box<dyn Sublayer>> {
        Ok(Box::new(Mlp {
            gate_up: self.gate_up.load(loader)?,
            activation: self.activation,
            down: self.down.load(loader)?,
            width: self.down.inputs,
        }))
    }
}

impl Mlp {
    /// Calls `down` with what goes into the last projection.
    fn activate(
        &self,
        normed: Input<'_>,
        work: Workspace<'_>,
        down: impl FnOnce(Input<'_>) -> Result<()>,
    ) -> Result<()> {
        let rows = normed.tensor().rows();
        let [gate_up, inner] = &[work.take(rows, 2 * self.width)?, work.take(rows, self.width)?];
        if self.activation == Activation::SwiGlu && !self.gate_up.has_bias() {
            return down(self.gate_up.forward_into_swiglu(normed, SwiGlu { gate_up, out: inner }, work)?.input());
        }
        self.gate_up.forward(normed, None, gate_up, work)?;
        if self.activation == Activation::SwiGlu {
            return down(Input::SwiGlu(SwiGlu { gate_up, out: inner }));
        }
        let [gate, up] = &gate_up.split([self.width; 2]);
        work.run(Glu::new(self.activation, gate, up, inner))?;
        down(Input::Ready(inner))
    }
}

impl Sublayer for Mlp {
    fn takes_fp8_alone(&self) -> bool {
        self.gate_up.precision() == Precision::Fp8
    }

    fn forward(
        &self,
        normed: Input<'_>,
        residual: Option<&Tensor>,
        out: &Tensor,
        _: Option<&LayerCache>,
        batch: &Batch<'_>,
    ) -> Result<()> {
        self.activate(normed, batch.work, |inner| self.down.forward(inner, residual, out, batch.work))
    }

    fn forward_into_norm(
        &self,
        x: Input<'_>,
        residual: &Tensor,
        next: RmsNormQuantise<'_>,
        _: Option<&LayerCache>,
        batch: &Batch<'_>,
    ) -> Result<()> {
        self.activate(x, batch.work, |inner| self.down.forward_into_norm(inner, residual, next, batch.work))
    }
}
