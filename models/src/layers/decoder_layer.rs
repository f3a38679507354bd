//! A decoder layer: sublayers, each with its norms, that add to the residual stream in turn.

use dflash_kernels::ops::{PostNorm, RmsNormQuantise, Runs};
use dflash_kernels::{Stream, Tensor};

use super::{
    AttentionSpec, Batch, CacheForm, CacheSize, ExpertsSpec, GatedDeltaSpec, LatentAttentionSpec, LayerCache, MlpSpec,
    Norm, NormSpec, ParallelSpec, PerLayerGateSpec, Sublayer,
};
use crate::weights::Loader;
use crate::workspace::Input;
use crate::{Precision, Result};

/// How a layer mixes its tokens.
#[derive(Clone, Debug)]
pub(crate) enum MixerSpec {
    Attention(AttentionSpec),
    LatentAttention(LatentAttentionSpec),
    GatedDelta(GatedDeltaSpec),
}

impl MixerSpec {
    /// The bytes that decoding caches for each token, and for each row.
    pub(crate) fn cache_bytes(&self, form: CacheForm) -> (usize, usize) {
        match self {
            Self::Attention(spec) => (spec.cache_bytes(form), 0),
            Self::LatentAttention(spec) => (form.dtype.bytes(1, spec.cache_width()), 0),
            Self::GatedDelta(spec) => (0, spec.state_bytes(form)),
        }
    }

    /// Its part of a KV cache, given those of the `earlier` layers.
    pub(crate) fn cache(&self, size: CacheSize, earlier: &[LayerCache], stream: &Stream) -> Result<LayerCache> {
        match self {
            Self::Attention(spec) => spec.cache(size, earlier, stream),
            Self::LatentAttention(spec) => {
                Ok(LayerCache::Latent(stream.alloc(size.tokens, spec.cache_width(), stream.dtype())?))
            }
            Self::GatedDelta(spec) => spec.cache(size, stream),
        }
    }

    fn load(&self, loader: &Loader<'_>) -> Result<Box<dyn Sublayer>> {
        match self {
            Self::Attention(spec) => spec.load(loader),
            Self::LatentAttention(spec) => spec.load(loader),
            Self::GatedDelta(spec) => spec.load(loader),
        }
    }
}

/// What a layer does to each token alone.
#[derive(Clone, Debug)]
pub(crate) enum FeedForwardSpec {
    Mlp(MlpSpec),
    Experts(Box<ExpertsSpec>),
    Parallel(Box<ParallelSpec>),
}

impl FeedForwardSpec {
    fn load(&self, loader: &Loader<'_>) -> Result<Box<dyn Sublayer>> {
        match self {
            Self::Mlp(spec) => spec.load(loader),
            Self::Experts(spec) => spec.load(loader),
            Self::Parallel(spec) => spec.load(loader),
        }
    }
}

/// What a layer has whose sublayers' results are normalised before they are added.
#[derive(Clone, Debug)]
pub(crate) struct PostNormsSpec {
    pub(crate) mixer: NormSpec,
    pub(crate) feed_forward: NormSpec,
    /// A third sublayer, which reads the residual stream as it is.
    pub(crate) per_layer: Option<(PerLayerGateSpec, NormSpec)>,
    /// The name of one value that multiplies the residual stream at the layer's end.
    pub(crate) factor: String,
}

/// A pre-norm decoder layer.
#[derive(Clone, Debug)]
pub(crate) struct LayerSpec {
    pub(crate) mixer_norm: NormSpec,
    pub(crate) mixer: MixerSpec,
    pub(crate) feed_forward_norm: NormSpec,
    pub(crate) feed_forward: FeedForwardSpec,
    pub(crate) post_norms: Option<PostNormsSpec>,
}

/// A sublayer between its norms.
struct Branch {
    pre_norm: Option<Norm>,
    sublayer: Box<dyn Sublayer>,
    post_norm: Option<Norm>,
}

/// A layer on a device.
pub(crate) struct Layer {
    /// The mixer's first.
    branches: Vec<Branch>,
    factor: Option<Tensor>,
    precision: Precision,
}

impl LayerSpec {
    pub(crate) fn load(&self, loader: &Loader<'_>) -> Result<Layer> {
        let post = self.post_norms.as_ref();
        let branch = |before: Option<&NormSpec>, sublayer, after: Option<&NormSpec>| -> Result<Branch> {
            let [pre_norm, post_norm] = [before, after].map(|norm| norm.map(|norm| norm.load(loader)).transpose());
            Ok(Branch { pre_norm: pre_norm?, sublayer, post_norm: post_norm? })
        };
        let mut branches = vec![
            branch(Some(&self.mixer_norm), self.mixer.load(loader)?, post.map(|post| &post.mixer))?,
            branch(
                Some(&self.feed_forward_norm),
                self.feed_forward.load(loader)?,
                post.map(|post| &post.feed_forward),
            )?,
        ];
        if let Some((gate, norm)) = post.and_then(|post| post.per_layer.as_ref()) {
            branches.push(branch(None, gate.load(loader)?, Some(norm))?);
        }
        Ok(Layer {
            branches,
            factor: post.map(|post| loader.vector(&post.factor, 1, 0.0)).transpose()?,
            precision: loader.precision,
        })
    }
}

impl Branch {
    /// The norm that the branch before can run for it.
    fn only_norm(&self) -> Option<&Norm> {
        self.pre_norm.as_ref().filter(|_| self.post_norm.is_none())
    }

    /// If it `is_normed`, the batch's handover has its input. Returns the same for the `next` branch.
    fn forward(
        &self,
        [x, out]: [&Tensor; 2],
        is_normed: bool,
        next: Option<&Self>,
        factor: Option<&Tensor>,
        cache: Option<&LayerCache>,
        batch: &Batch<'_>,
    ) -> Result<bool> {
        let work = batch.work;
        let normed = &work.take_like(x)?;
        let input = match &batch.handover {
            Some((normed, quantised)) if is_normed => Input::Quantised(normed, quantised),
            _ => self.pre_norm.as_ref().map_or(Input::Ready(x), |norm| Input::RmsNorm(norm.op(x, normed))),
        };
        if let Some(norm) = &self.post_norm {
            let result = &work.take_like(x)?;
            self.sublayer.forward(input, None, result, cache, batch)?;
            return work.run(PostNorm::new(norm.op(result, out), Some(x), factor)).map(|()| false);
        }
        let Some((norm, (normed, quantised))) = next.and_then(Self::only_norm).zip(batch.handover.as_ref()) else {
            return self.sublayer.forward(input, Some(x), out, cache, batch).map(|()| false);
        };
        let saves = next.is_some_and(|next| !next.sublayer.takes_fp8_alone());
        let next = RmsNormQuantise::new(norm.op(out, normed), saves, quantised);
        self.sublayer.forward_into_norm(input, x, next, cache, batch).map(|()| true)
    }
}

impl Layer {
    pub(crate) fn prepare(&self, batch: &mut Batch<'_>) -> Result<()> {
        let has_pass_for_scales = !batch.has_whole_rows() || !batch.work.stream.device().scales_products();
        let hands_over = self.precision == Precision::Fp8 && has_pass_for_scales;
        if let Some(norm) = self.branches[0].only_norm().filter(|_| hands_over) {
            batch.add_handover(norm.weight.cols())?;
        }
        self.branches.iter().try_for_each(|branch| branch.sublayer.prepare(batch))
    }

    /// Takes the residual stream from `x` by way of `between` to `out`. Any of the three may be the same tensor.
    /// It `is_normed` if the layer before has run its first norm, and returns the same for the `next`.
    pub(crate) fn forward(
        &self,
        [x, between, out]: [&Tensor; 3],
        mut is_normed: bool,
        next: Option<&Self>,
        cache: Option<&LayerCache>,
        batch: &Batch<'_>,
    ) -> Result<bool> {
        let (last, others) = self.branches.split_last().expect("a layer has sublayers");
        for (index, branch) in others.iter().enumerate() {
            let ends = [if index == 0 { x } else { between }, between];
            is_normed = batch
                .work
                .scope(|| branch.forward(ends, is_normed, self.branches.get(index + 1), None, cache, batch))?;
        }
        let next = next.map(|layer| &layer.branches[0]);
        batch.work.scope(|| last.forward([between, out], is_normed, next, self.factor.as_ref(), None, batch))
    }

    /// Moves a recurrent state over the `accepted` tokens of the last verifying pass, which had `drafted` in all.
    pub(crate) fn commit(&self, accepted: &Runs, drafted: usize, cache: &LayerCache, stream: &Stream) -> Result<()> {
        self.branches[0].sublayer.commit(accepted, drafted, cache, stream)
    }
}
