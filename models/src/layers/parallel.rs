//! A dense MLP and a mixture of experts side by side, each between norms of its own.

use dflash_kernels::Tensor;
use dflash_kernels::ops::PostNorm;

use super::{Batch, ExpertsSpec, LayerCache, MlpSpec, Norm, NormSpec, Sublayer};
use crate::Result;
use crate::weights::Loader;
use crate::workspace::Input;

/// The layer's feed-forward norm is the one before the MLP.
#[derive(Clone, Debug)]
pub(crate) struct ParallelSpec {
    pub(crate) mlp: MlpSpec,
    pub(crate) after_mlp: NormSpec,
    pub(crate) before_experts: NormSpec,
    pub(crate) experts: ExpertsSpec,
    pub(crate) after_experts: NormSpec,
}

struct Parallel {
    mlp: Box<dyn Sublayer>,
    after_mlp: Norm,
    before_experts: Norm,
    experts: Box<dyn Sublayer>,
    after_experts: Norm,
}

impl ParallelSpec {
    pub(super) fn load(&self, loader: &Loader<'_>) -> Result<Box<dyn Sublayer>> {
        Ok(Box::new(Parallel {
            mlp: self.mlp.load(loader)?,
            after_mlp: self.after_mlp.load(loader)?,
            before_experts: self.before_experts.load(loader)?,
            experts: self.experts.load(loader)?,
            after_experts: self.after_experts.load(loader)?,
        }))
    }
}

impl Sublayer for Parallel {
    fn forward(
        &self,
        input: Input<'_>,
        residual: Option<&Tensor>,
        out: &Tensor,
        _: Option<&LayerCache>,
        batch: &Batch<'_>,
    ) -> Result<()> {
        let Input::RmsNorm(first) = input else { unreachable!("a feed-forward has a norm before it") };
        let work = batch.work;
        let branch = |sublayer: &dyn Sublayer, input, after: &Norm, sum| {
            work.scope(|| {
                let result = &work.take_like(out)?;
                sublayer.forward(input, None, result, None, batch)?;
                work.run(PostNorm::new(after.op(result, out), sum, None))
            })
        };
        assert!(residual.is_none(), "its result is normalised before it is added");
        branch(&*self.mlp, input, &self.after_mlp, None)?;
        branch(
            &*self.experts,
            Input::RmsNorm(self.before_experts.op(first.x, first.out)),
            &self.after_experts,
            Some(out),
        )
    }
}
