//! Causal grouped-query attention with RoPE, over packed rows or a KV cache.

use dflash_kernels::ops::{
    Convert, DecodeAttention, FlashAttention, Fp8, FusedDecodeAttention, KvTable, RmsNormQuantise, Rotary, StoreKv,
};
use dflash_kernels::{Dtype, Stream, Tensor};

use super::linear::Linear;
use super::rope::Frequencies;
use super::{Batch, CacheForm, CacheSize, LayerCache, LinearSpec, Norm, NormSpec, Phase, RopeSpec, Sublayer};
use crate::weights::Loader;
use crate::workspace::{Computed, Input, Workspace};
use crate::{Precision, Result};

/// Whose keys and values a layer attends to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum KvSource {
    Own,
    /// Its own, which later layers borrow under its number.
    Lent(usize),
    /// Those of this layer. It projects queries alone.
    Borrowed(usize),
}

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
    pub(crate) kv_source: KvSource,
    /// The norms of queries and of keys, each as wide as a head or as all heads.
    pub(crate) qk_norms: [Option<NormSpec>; 2],
    /// The `eps` of a norm without a weight on each head of the values.
    pub(crate) value_norm: Option<f32>,
    /// The name of a further logit for each head.
    pub(crate) sinks: Option<String>,
    pub(crate) output: LinearSpec,
}

struct Attention {
    spec: AttentionSpec,
    frequencies: Frequencies,
    qkv: Linear,
    qk_norms: [Option<Norm>; 2],
    value_norm: Option<Norm>,
    sinks: Option<Tensor>,
    output: Linear,
}

impl AttentionSpec {
    /// The width of the keys and values together that it computes.
    fn own_width(&self) -> usize {
        if matches!(self.kv_source, KvSource::Borrowed(_)) { 0 } else { 2 * self.kv_heads * self.head_dim }
    }

    pub(super) fn load(&self, loader: &Loader<'_>) -> Result<Box<dyn Sublayer>> {
        let norm = |which: usize| self.qk_norms[which].as_ref().map(|norm| norm.load(loader)).transpose();
        let value_norm = self.value_norm.map(|eps| loader.ones(self.head_dim).map(|weight| Norm { weight, eps }));
        Ok(Box::new(Attention {
            spec: self.clone(),
            frequencies: self.rope.load(loader.stream)?,
            qkv: self.qkv.load(loader)?,
            qk_norms: [norm(0)?, norm(1)?],
            value_norm: value_norm.transpose()?,
            sinks: self.sinks.as_ref().map(|name| loader.vector(name, self.heads, 0.0)).transpose()?,
            output: self.output.load(loader)?,
        }))
    }

    /// Keys with a bias and no norm, as Qwen2's, have channels so large that rounding them would drown the others.
    fn has_outliers(&self) -> bool {
        !self.qkv.biases.is_empty() && self.qk_norms[1].is_none()
    }

    fn caches_in_fp8(&self, form: CacheForm) -> bool {
        form.is_fp8 && self.head_dim <= KvTable::WIDEST_IN_FP8 && !self.has_outliers()
    }

    /// The bytes of KV cache for each token.
    pub(super) fn cache_bytes(&self, form: CacheForm) -> usize {
        let heads = if self.own_width() > 0 { self.kv_heads } else { 0 };
        KvTable::token_bytes(heads, self.head_dim, self.caches_in_fp8(form), form.dtype)
    }

    pub(super) fn cache(&self, size: CacheSize, earlier: &[LayerCache], stream: &Stream) -> Result<LayerCache> {
        if let KvSource::Borrowed(layer) = self.kv_source {
            return Ok(earlier[layer].clone());
        }
        let is_fp8 = self.caches_in_fp8(size.form);
        Ok(LayerCache::Kv(KvTable::new(size.tokens, self.kv_heads, self.head_dim, is_fp8, stream)?))
    }
}

impl Attention {
    /// Runs a norm that spans all heads, and returns what normalises and rotates each head where it lies.
    fn rotary<'t>(
        &self,
        x: &'t Tensor,
        norm: Option<&'t Norm>,
        angles: &'t Tensor,
        work: Workspace<'_>,
    ) -> Result<Rotary<'t>> {
        let head_dim = self.spec.head_dim;
        let per_head = norm.filter(|norm| norm.weight.cols() == head_dim);
        norm.iter().filter(|_| per_head.is_none()).try_for_each(|norm| work.run(norm.in_place(x)))?;
        let (weight, eps) = per_head.map_or((None, 0.0), |norm| (Some(&norm.weight), norm.eps));
        Ok(Rotary { x, head_dim, weight, eps, angles, out: x })
    }

    /// Normalises its own values, and returns what makes its keys ready.
    fn ready_kv<'t>(&'t self, [k, v]: &'t [Tensor; 2], angles: &'t Tensor, work: Workspace<'_>) -> Result<Rotary<'t>> {
        if let Some(norm) = &self.value_norm {
            work.run(self.rotary(v, Some(norm), &angles.slice_cols(0..0), work)?)?;
        }
        self.rotary(k, self.qk_norms[1].as_ref(), angles, work)
    }

    /// What goes into the output projection.
    fn attend(&self, normed: Input<'_>, cache: Option<&LayerCache>, batch: &Batch<'_>) -> Result<Computed> {
        let AttentionSpec { heads, kv_heads, head_dim, window, scale, is_gated, kv_source, .. } = self.spec;
        let work = batch.work;
        let q_width = heads * head_dim;
        let own_width = self.spec.own_width();
        // RoPE can apply the projection's scales where it is the first to read queries and keys.
        let has_head_norms = self.qk_norms.iter().flatten().all(|norm| norm.weight.cols() == head_dim);
        let qkv = self.qkv.output(normed, has_head_norms && batch.step.is_none(), work)?;
        let [q, kv, gate] = &qkv.tensor.split([q_width, own_width, q_width * usize::from(is_gated)]);
        let ends = [0, q_width, q_width + own_width / 2, q_width + own_width, qkv.tensor.cols()];
        let [projected_q, projected_k, projected_v, of_gate] =
            [0, 1, 2, 3].map(|part| qkv.slice_cols(ends[part]..ends[part + 1]));
        // So can attention, if it alone reads the values and does RoPE too.
        let may_fuse = kv_source == KvSource::Own && self.value_norm.is_none() && batch.step.is_none();
        let others = if may_fuse { of_gate } else { qkv.slice_cols(ends[2]..ends[4]) };
        others.rescale(work)?;
        let gate = is_gated.then_some(gate);
        let sinks = self.sinks.as_ref();
        let angles = batch.angles(&self.spec.rope);
        let own = &halves(kv);
        let of_q = self.rotary(q, self.qk_norms[0].as_ref(), angles, work)?;
        let of_k = (kv.cols() > 0).then(|| self.ready_kv(own, angles, work)).transpose()?;
        let cached = batch.step.zip(cache.and_then(LayerCache::table));
        let store = cached
            .zip(of_k)
            .map(|((step, table), of_k)| StoreKv::new(Some(of_q), of_k, &own[1], &step.cache_rows, table));
        let rotate = || match store {
            Some(store) => work.run(store),
            None => {
                projected_q.read_by(of_q, work)?;
                of_k.map_or(Ok(()), |of_k| projected_k.read_by(of_k, work))
            }
        };
        let out = work.take_like(q)?;

        if let Some((step, table)) = cached.filter(|(step, _)| step.phase != Phase::Prefill) {
            let width = DecodeAttention::working_width(&step.runs, heads, kv_heads, head_dim);
            let partials = &work.take_as(q.rows(), width, Dtype::F32)?;
            let attention = DecodeAttention::over(q, table, &step.runs, partials, &out);
            let attention = attention.scaled(scale).masked(window, true).gated(gate).with_sinks(sinks);
            let Some(store) = store.filter(|_| self.output.precision() == Precision::Fp8) else {
                rotate()?;
                return work.run(attention).map(|()| Computed::Native(out));
            };
            let quantised = work.fp8_room(&out, false, Fp8::E4m3)?;
            work.run(FusedDecodeAttention::new(store, attention, &quantised))?;
            return Ok(Computed::Fp8(quantised));
        }
        let [k, v] = &halves(if let KvSource::Borrowed(layer) = kv_source { batch.lent_by(layer) } else { kv });
        let attention = FlashAttention::new([q, k, v], head_dim, batch.visibility(window), &out);
        let is_int8 = work.attends_in_int8(self.qkv.precision()) && !self.spec.has_outliers();
        let attention = attention.scaled(scale).gated(gate).with_sinks(sinks).in_int8(is_int8);
        if let Some(of_k) = of_k.filter(|_| may_fuse) {
            work.rotate_and_attend([of_q, of_k], attention, [&projected_q, &projected_k, &projected_v])?;
            return Ok(Computed::Native(out));
        }
        rotate()?;
        if let KvSource::Lent(layer) = kv_source {
            work.run(Convert { x: kv, out: batch.lent_by(layer) })?;
        }
        work.attend(attention).map(|()| Computed::Native(out))
    }
}

fn halves(kv: &Tensor) -> [Tensor; 2] {
    kv.split([kv.cols() / 2; 2])
}

impl Sublayer for Attention {
    fn takes_fp8_alone(&self) -> bool {
        self.qkv.precision() == Precision::Fp8
    }

    fn prepare(&self, batch: &mut Batch<'_>) -> Result<()> {
        batch.add_angles(&self.spec.rope, &self.frequencies)?;
        if !batch.has_whole_rows() {
            return Ok(());
        }
        if let KvSource::Lent(layer) = self.spec.kv_source {
            batch.lent.insert(layer, batch.work.take(batch.positions.rows(), self.spec.own_width())?);
        }
        batch.add_visibility(self.spec.window)
    }

    fn forward(
        &self,
        normed: Input<'_>,
        residual: Option<&Tensor>,
        out: &Tensor,
        cache: Option<&LayerCache>,
        batch: &Batch<'_>,
    ) -> Result<()> {
        self.output.forward(self.attend(normed, cache, batch)?.input(), residual, out, batch.work)
    }

    fn forward_into_norm(
        &self,
        x: Input<'_>,
        residual: &Tensor,
        next: RmsNormQuantise<'_>,
        cache: Option<&LayerCache>,
        batch: &Batch<'_>,
    ) -> Result<()> {
        self.output.forward_into_norm(self.attend(x, cache, batch)?.input(), residual, next, batch.work)
    }
}
