//! What the optimizers share.

use super::SumSquares;
use crate::cuda::{Argument, Module};
use crate::{Dtype, Operands, Result, Tensor};

/// How a step's summed gradients are averaged and clipped. If their norm is not finite, as with a divisor of 0, the
/// step changes nothing but to clear them.
#[derive(Clone, Copy)]
pub struct Clipping<'a> {
    /// [`SumSquares`] of all the gradients.
    pub partials: &'a Tensor,
    /// One f32, such as the sum of the slots' weights.
    pub divisor: &'a Tensor,
    /// The largest norm that the divided gradients keep.
    pub clip: f32,
}

impl Clipping<'_> {
    pub(super) fn validate(&self) -> Result<()> {
        self.partials.expect("the partial sums", 1, SumSquares::PARTIALS, Dtype::F32)?;
        self.divisor.expect("the divisor", 1, 1, Dtype::F32)
    }

    pub(super) fn operands(&self) -> Operands<'_> {
        Operands::default().read("partials", self.partials).read("divisor", self.divisor)
    }

    /// On the CPU, what multiplies the gradients; `None` for a step that must be left out.
    pub(super) fn scale(&self) -> Option<f32> {
        let divisor = self.divisor.row::<f32>(0)[0];
        let norm = SumSquares::root(self.partials.row(0)) as f32 / divisor;
        norm.is_finite().then(|| (self.clip / (norm + 1e-6)).min(1.0) / divisor)
    }

    /// Those of `gradient_scale` in `update.cuh`.
    pub(super) fn arguments(&self) -> [&dyn Argument; 3] {
        [self.partials, self.divisor, &self.clip]
    }
}

/// A module whose `source` starts with `update.cuh`.
pub(super) fn module(name: &'static str, source: &'static str) -> Module {
    Module::new(name, source).define("PARTIALS", SumSquares::PARTIALS)
}
