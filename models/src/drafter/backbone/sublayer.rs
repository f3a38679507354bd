//! The way into a layer's attention or MLP and the way out, which an architecture may wrap.

use dflash_kernels::Tensor;
use dflash_kernels::ops::RmsNorm;

use super::Slots;
use crate::Result;
use crate::drafter::parameters::{Gradients, MatrixId};
use crate::workspace::{Computed, Input, Output};

/// The projections into and out of attention or an MLP.
#[derive(Clone, Copy)]
pub(crate) struct Projections {
    pub(super) input: MatrixId,
    pub(super) output: MatrixId,
}

/// What lies between a sublayer's norm and its first projection, and between its last and the residual stream.
pub(crate) trait Sublayer: Send + Sync {
    /// Whether a slot's result there depends on that slot alone.
    fn is_pointwise(&self) -> bool;

    /// Starts a pass over slots whose normed input will be in `normed`.
    fn begin<'a>(&'a self, of: Projections, normed: Tensor, slots: Slots<'a>) -> Result<Box<dyn SublayerPass + 'a>>;
}

/// One sublayer in one pass, with what its backward pass needs.
pub(crate) trait SublayerPass {
    /// The input after its norm. The backward pass leaves its gradient here.
    fn normed(&self) -> &Tensor;

    /// Runs `norm`, and from its result the input projection into `out`.
    fn enter(&self, norm: RmsNorm<'_>, out: &Output) -> Result<()>;

    /// Adds the output projection of `inner` to the residual stream. `out` may be `residual`.
    fn leave(&self, inner: Input<'_>, residual: &Tensor, out: &Tensor) -> Result<()>;

    /// From the gradient of the output to that of the normed input, which it returns. The gradient of `inner` goes into
    /// `d_inner`, and from that `inside` gives the gradient of what [`SublayerPass::enter`] wrote.
    fn backward(
        &self,
        d_out: Input<'_>,
        inner_and_d_inner: (Input<'_>, &Output),
        inside: &dyn Fn() -> Result<Computed>,
        gradients: &Gradients,
    ) -> Result<Output>;
}

/// The projections and nothing more.
pub(crate) struct Pointwise;

struct PointwisePass<'a> {
    of: Projections,
    normed: Tensor,
    slots: Slots<'a>,
}

impl Sublayer for Pointwise {
    fn is_pointwise(&self) -> bool {
        true
    }

    fn begin<'a>(&'a self, of: Projections, normed: Tensor, slots: Slots<'a>) -> Result<Box<dyn SublayerPass + 'a>> {
        Ok(Box::new(PointwisePass { of, normed, slots }))
    }
}

impl SublayerPass for PointwisePass<'_> {
    fn normed(&self) -> &Tensor {
        &self.normed
    }

    fn enter(&self, norm: RmsNorm<'_>, out: &Output) -> Result<()> {
        self.slots.work.fused_linear(Input::RmsNorm(norm), true, &self.slots.weights[self.of.input], None, out)
    }

    fn leave(&self, inner: Input<'_>, residual: &Tensor, out: &Tensor) -> Result<()> {
        self.slots.work.fused_linear(inner, true, &self.slots.weights[self.of.output], Some(residual), out)
    }

    fn backward(
        &self,
        d_out: Input<'_>,
        (inner, d_inner): (Input<'_>, &Output),
        inside: &dyn Fn() -> Result<Computed>,
        gradients: &Gradients,
    ) -> Result<Output> {
        let Self { of, normed, slots: Slots { work, weights, .. } } = self;
        work.linear_backward(d_out, inner, weights.with_gradient(of.output, gradients), None, d_inner)?;
        let d_normed = work.output(normed.clone(), weights[of.input].precision())?;
        work.linear_backward(inside()?.input(), normed, weights.with_gradient(of.input, gradients), None, &d_normed)?;
        Ok(d_normed)
    }
}
