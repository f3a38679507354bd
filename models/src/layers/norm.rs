//! The RMS norm.

use dflash_kernels::Tensor;
use dflash_kernels::ops::{PostNorm, RmsNorm};

use crate::Result;
use crate::weights::Loader;

#[derive(Clone, Debug)]
pub(crate) struct NormSpec {
    /// The weight's name.
    pub(crate) name: String,
    pub(crate) width: usize,
    pub(crate) eps: f32,
    /// Added to the stored weight: 1 for a norm that multiplies by `1 + w`.
    pub(crate) offset: f32,
}

pub(crate) struct Norm {
    pub(crate) weight: Tensor,
    pub(crate) eps: f32,
}

impl NormSpec {
    pub(crate) fn load(&self, loader: &Loader<'_>) -> Result<Norm> {
        Ok(Norm { weight: loader.vector(&self.name, self.width, self.offset)?, eps: self.eps })
    }
}

impl Norm {
    /// Normalises `x` where it lies.
    pub(super) fn in_place<'a>(&'a self, x: &'a Tensor) -> PostNorm<'a> {
        PostNorm::new(self.op(x, x), None, None)
    }

    pub(crate) fn op<'a>(&'a self, x: &'a Tensor, out: &'a Tensor) -> RmsNorm<'a> {
        RmsNorm { x, weight: &self.weight, eps: self.eps, out }
    }
}
