//! Multi-head latent attention (arXiv 2405.04434). Whole rows expand the latent into heads. Decoding caches only the
//! latent, and takes the expansion into its queries and its results.
//!
//! Here a head's rotary dimensions come first, in the halves that the RoPE kernel pairs.

use dflash_kernels::ops::{Convert, DecodeAttention, FlashAttention, Gather, HeadMatmul, Matmul, Rotary, Scatter};
use dflash_kernels::{Dtype, Tensor};

use super::linear::Linear;
use super::{Batch, DecodeStep, Frequencies, LayerCache, LinearSpec, Norm, NormSpec, Phase, RopeSpec, Sublayer};
use crate::weights::{Loader, Part};
use crate::workspace::{Input, Workspace};
use crate::{Error, Result};

#[derive(Clone, Debug)]
pub(crate) struct LatentAttentionSpec {
    pub(crate) heads: usize,
    /// The dimensions of a key that come from the latent.
    pub(crate) plain_dim: usize,
    pub(crate) value_dim: usize,
    /// What multiplies the scores.
    pub(crate) scale: f32,
    pub(crate) rope: RopeSpec,
    /// The one rotary key, the latent, and then the queries' latent if they have one.
    pub(crate) compress: LinearSpec,
    pub(crate) latent_norm: NormSpec,
    /// Without it the queries are projected from the layer's input.
    pub(crate) query_norm: Option<NormSpec>,
    pub(crate) queries: LinearSpec,
    /// The name of the matrix that gives each head's key and then its value. It is never quantised.
    pub(crate) expansion: String,
    pub(crate) output: LinearSpec,
    /// The most tokens that attend in full, where the model has an indexer to choose among more.
    pub(crate) index_topk: Option<usize>,
}

struct LatentAttention {
    spec: LatentAttentionSpec,
    frequencies: Frequencies,
    compress: Linear,
    latent_norm: Norm,
    query_norm: Option<Norm>,
    queries: Linear,
    to_keys: Tensor,
    to_values: Tensor,
    output: Linear,
}

impl LatentAttentionSpec {
    pub(super) fn cache_width(&self) -> usize {
        self.rope.dims + self.latent_norm.width
    }

    pub(crate) fn check_length(&self, tokens: usize) -> Result<()> {
        let Some(most) = self.index_topk.filter(|&most| tokens > most) else { return Ok(()) };
        Err(Error::Settings(format!(
            "rows of {tokens} tokens pass the model's index_topk, and its indexer is not supported; set max_length to \
             {most} or less"
        )))
    }

    fn head_dim(&self) -> usize {
        self.rope.dims + self.plain_dim
    }

    pub(super) fn load(&self, loader: &Loader<'_>) -> Result<Box<dyn Sublayer>> {
        let each = self.plain_dim + self.value_dim;
        let stored = Part::whole(&self.expansion, self.heads * each);
        let expansion = |first: usize, dims: usize| {
            let parts: Vec<_> =
                (0..self.heads).map(|head| stored.rows(head * each + first..head * each + first + dims)).collect();
            loader.unquantised(&parts, (self.heads * dims, self.latent_norm.width))
        };
        Ok(Box::new(LatentAttention {
            spec: self.clone(),
            frequencies: self.rope.load(loader.stream)?,
            compress: self.compress.load(loader)?,
            latent_norm: self.latent_norm.load(loader)?,
            query_norm: self.query_norm.as_ref().map(|norm| norm.load(loader)).transpose()?,
            queries: self.queries.load(loader)?,
            to_keys: expansion(0, self.plain_dim)?,
            to_values: expansion(self.plain_dim, self.value_dim)?,
            output: self.output.load(loader)?,
        }))
    }
}

impl LatentAttention {
    /// A row for each head of each token, cut after the rotary dimensions.
    fn parts(&self, x: &Tensor) -> [Tensor; 2] {
        let heads = self.by_head(x);
        heads.split([self.spec.rope.dims, heads.cols() - self.spec.rope.dims])
    }

    fn by_head(&self, x: &Tensor) -> Tensor {
        x.reshape(x.rows() * self.spec.heads, x.cols() / self.spec.heads)
    }

    /// The rotated queries, and the rows of the KV cache.
    fn project(&self, input: Input<'_>, batch: &Batch<'_>) -> Result<[Tensor; 2]> {
        let Self { spec, .. } = self;
        let work = batch.work;
        let query_rank = spec.query_norm.as_ref().map_or(0, |norm| norm.width);
        let [cached, query_latent] = self.compress.project(input, [spec.cache_width(), query_rank], work)?;
        let normed = &work.take_like(&query_latent)?;
        let of_queries = self.query_norm.as_ref().map_or(input, |norm| Input::RmsNorm(norm.op(&query_latent, normed)));
        let [q] = self.queries.project(of_queries, [spec.heads * spec.head_dim()], work)?;
        let [key, latent] = &cached.split([spec.rope.dims, spec.latent_norm.width]);
        work.run(self.latent_norm.in_place(latent))?;
        for (x, head_dim) in [(&q, spec.head_dim()), (key, spec.rope.dims)] {
            work.run(Rotary { x, head_dim, weight: None, eps: 0.0, angles: batch.angles(&spec.rope), out: x })?;
        }
        Ok([q, cached])
    }

    fn attend_expanded(&self, q: &Tensor, cached: &Tensor, out: &Tensor, batch: &Batch<'_>) -> Result<()> {
        let Self { spec, to_keys, to_values, .. } = self;
        let work = batch.work;
        let [key, latent] = &cached.split([spec.rope.dims, spec.latent_norm.width]);
        let k = &work.take_like(q)?;
        let v = &work.take_like(out)?;
        let [rotary, plain] = &self.parts(k);
        work.run(Gather { table: key, indices: batch.tokens_of_heads(), out: rotary })?;
        let expanded = &work.take(q.rows(), to_keys.rows())?;
        work.run(Matmul::linear(latent, to_keys, expanded))?;
        work.run(Convert { x: &self.by_head(expanded), out: plain })?;
        work.run(Matmul::linear(latent, to_values, v))?;
        work.run(FlashAttention::new([q, k, v], spec.head_dim(), batch.visibility(None), out).scaled(spec.scale))
    }

    fn attend_absorbed(
        &self,
        q: &Tensor,
        table: &Tensor,
        out: &Tensor,
        step: &DecodeStep,
        work: Workspace<'_>,
    ) -> Result<()> {
        let Self { spec, to_keys, to_values, .. } = self;
        let rank = spec.latent_norm.width;
        let absorbed = &work.take(q.rows(), spec.heads * table.cols())?;
        let [rotary, plain] = &self.parts(q);
        let [same, latent] = &self.parts(absorbed);
        work.run(Convert { x: rotary, out: same })?;
        work.run(HeadMatmul::new(plain, to_keys, spec.heads, latent))?;
        let partials =
            &work.take_as(q.rows(), DecodeAttention::working_width(&step.runs, spec.heads, 1, rank), Dtype::F32)?;
        let mixed = &work.take(q.rows(), spec.heads * rank)?;
        let values = &table.slice_cols(spec.rope.dims..table.cols());
        work.run(
            DecodeAttention::new([absorbed, table, values], table.cols(), &step.runs, partials, mixed)
                .scaled(spec.scale),
        )?;
        work.run(HeadMatmul::new(&self.by_head(mixed), to_values, spec.heads, &self.by_head(out)).transposed())
    }
}

impl Sublayer for LatentAttention {
    fn prepare(&self, batch: &mut Batch<'_>) -> Result<()> {
        // A dry run takes a whole micro-batch as one row.
        if !batch.work.stream.is_dry_run() {
            self.spec.check_length(batch.longest())?;
        }
        batch.add_angles(&self.spec.rope, &self.frequencies)?;
        if batch.has_whole_rows() {
            batch.add_visibility(None)?;
            batch.add_tokens_of_heads(self.spec.heads)?;
        }
        Ok(())
    }

    fn forward(
        &self,
        input: Input<'_>,
        residual: Option<&Tensor>,
        out: &Tensor,
        cache: Option<&LayerCache>,
        batch: &Batch<'_>,
    ) -> Result<()> {
        let work = batch.work;
        let [q, cached] = &self.project(input, batch)?;
        let mixed = &work.take(q.rows(), self.spec.heads * self.spec.value_dim)?;
        if let Some((step, LayerCache::Latent(table))) = batch.step.zip(cache) {
            work.run(Scatter { x: cached, indices: &step.cache_rows, table })?;
            if step.phase != Phase::Prefill {
                self.attend_absorbed(q, table, mixed, step, work)?;
            }
        }
        if batch.has_whole_rows() {
            work.scope(|| self.attend_expanded(q, cached, mixed, batch))?;
        }
        self.output.forward(Input::Ready(mixed), residual, out, work)
    }
}
