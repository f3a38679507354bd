//! The context in decoding: a KV cache for each layer, in which a token lies where it does in the target's.

use dflash_kernels::ops::{DecodeAttention, KvTable, StoreKv};
use dflash_kernels::{Dtype, Tensor};

use super::{Backbone, Context, ContextStates, Layer, Slots};
use crate::drafter::parameters::Weights;
use crate::layers::DecodeStep;
use crate::workspace::{Output, Workspace};
use crate::{Result, Shape};

pub(crate) struct CachedContext<'a> {
    /// For each layer.
    pub(crate) kv_cache: &'a [KvTable],
    pub(crate) step: &'a DecodeStep,
    /// Those of the step's positions.
    pub(crate) angles: Tensor,
}

impl CachedContext<'_> {
    /// Adds the step's tokens by their taps, and returns their context. Rejected ones are overwritten before a slot sees them.
    pub(crate) fn extend(
        &self,
        backbone: &Backbone,
        taps: &Tensor,
        weights: &Weights,
        work: Workspace<'_>,
    ) -> Result<Tensor> {
        let ContextStates { normed, context, .. } = backbone.context(taps, weights, work)?;
        let kv = &work.take(taps.rows(), 2 * backbone.shape.attention_widths().1)?;
        backbone.layers.iter().try_for_each(|layer| {
            work.fused_linear(context.input(), true, &weights[layer.qkv].slice(layer.kv_rows()), None, kv)?;
            self.store(layer, None, kv, weights, work)
        })?;
        Ok(normed)
    }

    /// Norms and rotates a layer's queries and new keys, and caches those with the values beside them.
    fn store(
        &self,
        layer: &Layer,
        q: Option<&Tensor>,
        kv: &Tensor,
        weights: &Weights,
        work: Workspace<'_>,
    ) -> Result<()> {
        let [k, v] = &kv.split([kv.cols() / 2; 2]);
        let of_q = q.map(|q| layer.rope(layer.q_norm, weights, [q, &self.angles, q]));
        let of_k = layer.rope(layer.k_norm, weights, [k, &self.angles, k]);
        work.run(StoreKv::new(of_q, of_k, v, &self.step.cache_rows, &self.kv_cache[layer.number]))
    }
}

impl Context for CachedContext<'_> {
    type Saved = ();

    /// A block's own keys go into the cache after its context, until that grows over them.
    fn attend(
        &self,
        layer: &Layer,
        Slots { work, weights, .. }: Slots<'_>,
        project: impl FnOnce(&Output) -> Result<()>,
    ) -> Result<(Tensor, ())> {
        let Shape { heads, kv_heads, head_dim, .. } = layer.shape;
        let (q_width, kv_width) = layer.shape.attention_widths();
        let qkv = work.take(self.angles.rows(), q_width + 2 * kv_width)?;
        project(&(&qkv).into())?;
        let [q, kv] = &qkv.split([q_width, 2 * kv_width]);
        self.store(layer, Some(q), kv, weights, work)?;

        let runs = &self.step.runs;
        let width = DecodeAttention::working_width(runs, heads, kv_heads, head_dim);
        let partials = &work.take_as(q.rows(), width, Dtype::F32)?;
        let out = work.take_like(q)?;
        let attention = DecodeAttention::over(q, &self.kv_cache[layer.number], runs, partials, &out);
        work.run(attention.masked(layer.mask.window, layer.mask.causal))?;
        Ok((out, ()))
    }
}
