//! Causal grouped-query attention with RoPE, over packed rows or a KV cache.

use dflash_kernels::ops::{DecodeAttention, FlashAttention, Rotary, Scatter};
use dflash_kernels::{Dtype, Stream, Tensor};

use super::linear::Linear;
use super::rope::Frequencies;
use super::{Batch, LayerCache, LinearSpec, Norm, NormSpec, Phase, RopeSpec, Sublayer};
use crate::Result;
use crate::weights::Loader;
use crate::workspace::Input;

#[derive(Clone, Debug)]
pub(crate) struct AttentionSpec {
    pub(crate) heads: usize,
    pub(crate) kv_heads: usize,
    pub(crate) head_dim: usize,
    /// A token sees no further back than this, itself included.
    pub(crate) window: Option<usize>,
    /// What multiplies the scores.
    pub(crate) scale: f32,
    pub(crate) rope: RopeSpec,
    /// All queries, all keys, all values, and then the gates if it has those.
    pub(crate) qkv: LinearSpec,
    /// Whether the sigmoid of a gate multiplies the result.
    pub(crate) is_gated: bool,
    /// The per-head norms of queries and of keys.
    pub(crate) qk_norms: Option<[NormSpec; 2]>,
    pub(crate) output: LinearSpec,
}

struct Attention {
    spec: AttentionSpec,
    frequencies: Frequencies,
    qkv: Linear,
    qk_norms: [Option<Norm>; 2],
    output: Linear,
}

impl AttentionSpec {
    fn kv_width(&self) -> usize {
        self.kv_heads * self.head_dim
    }

    pub(super) fn load(&self, loader: &Loader<'_>) -> Result<Box<dyn Sublayer>> {
        let norm = |which: usize| self.qk_norms.as_ref().map(|norms| norms[which].load(loader)).transpose();
        Ok(Box::new(Attention {
            spec: self.clone(),
            frequencies: self.rope.load(loader.stream)?,
            qkv: self.qkv.load(loader)?,
            qk_norms: [norm(0)?, norm(1)?],
            output: self.output.load(loader)?,
        }))
    }

    /// The bytes of KV cache for each token.
    pub(super) fn cache_bytes(&self, dtype: Dtype) -> usize {
        dtype.bytes(1, 2 * self.kv_width())
    }

    pub(super) fn cache(&self, tokens: usize, stream: &Stream) -> Result<LayerCache> {
        Ok(LayerCache::Kv(stream.alloc(tokens, 2 * self.kv_width(), stream.dtype())?))
    }
}

impl Attention {
    /// What goes into the output projection.
    fn attend(&self, normed: Input<'_>, cache: Option<&LayerCache>, batch: &Batch<'_>) -> Result<Tensor> {
        let AttentionSpec { heads, kv_heads, head_dim, window, scale, is_gated, .. } = self.spec;
        let work = batch.work;
        let q_width = heads * head_dim;
        let kv_width = self.spec.kv_width();
        let [q, kv, gate] =
            &self.qkv.project(normed, [q_width, 2 * kv_width, q_width * usize::from(is_gated)], work)?;
        let [k, v] = &kv.split([kv_width; 2]);
        let gate = is_gated.then_some(gate);
        let angles = batch.angles(&self.spec.rope);
        for (x, norm) in [q, k].into_iter().zip(&self.qk_norms) {
            let weight = norm.as_ref().map(|norm| &norm.weight);
            let eps = norm.as_ref().map_or(0.0, |norm| norm.eps);
            work.run(Rotary { x, head_dim, weight, eps, angles, out: x })?;
        }
        let out = work.take_like(q)?;
        if let Some((step, LayerCache::Kv(table))) = batch.step.zip(cache) {
            work.run(Scatter { x: kv, indices: &step.cache_rows, table })?;
            if step.phase != Phase::Prefill {
                let [k, v] = &table.split([kv_width; 2]);
                let width = DecodeAttention::working_width(&step.runs, heads, kv_heads, head_dim);
                let partials = &work.take_as(q.rows(), width, Dtype::F32)?;
                let attention = DecodeAttention::new([q, k, v], head_dim, &step.runs, partials, &out);
                return work.run(attention.scaled(scale).masked(window, true).gated(gate)).map(|()| out);
            }
        }
        let attention = FlashAttention::new([q, k, v], head_dim, batch.visibility(window), &out);
        work.run(attention.scaled(scale).gated(gate)).map(|()| out)
    }
}

impl Sublayer for Attention {
    fn prepare(&self, batch: &mut Batch<'_>) -> Result<()> {
        batch.add_angles(&self.spec.rope, &self.frequencies)?;
        if batch.step.is_none_or(|step| step.phase == Phase::Prefill) {
            batch.add_visibility(self.spec.window)?;
        }
        Ok(())
    }

    fn forward(
        &self,
        normed: Input<'_>,
        residual: &Tensor,
        out: &Tensor,
        cache: Option<&LayerCache>,
        batch: &Batch<'_>,
    ) -> Result<()> {
        self.output.forward(Input::Ready(&self.attend(normed, cache, batch)?), Some(residual), out, batch.work)
    }
}
