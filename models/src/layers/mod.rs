//! The parts that targets are made of, each with its spec, its weights and its forward pass. None knows of a family.

mod attention;
mod batch;
mod gated_delta;
mod kv_cache;
mod linear;
mod mlp;
mod norm;
mod rope;

pub(crate) use attention::AttentionSpec;
pub(crate) use batch::Batch;
use dflash_kernels::ops::Runs;
use dflash_kernels::{Dtype, Stream, Tensor};
pub use gated_delta::DeltaShape;
pub(crate) use gated_delta::GatedDeltaSpec;
pub(crate) use kv_cache::{CacheSize, DecodeStep, LayerCache, Phase};
pub(crate) use linear::LinearSpec;
pub(crate) use mlp::MlpSpec;
pub(crate) use norm::{Norm, NormSpec};
pub use rope::Rope;
pub(crate) use rope::{Frequencies, RopeSpec, rope_keys};

use crate::Result;
use crate::weights::Loader;
use crate::workspace::Input;

/// A mixer or a feed-forward on a device.
trait Sublayer: Send + Sync {
    /// Adds to the batch what its forward pass will read there.
    fn prepare(&self, _batch: &mut Batch<'_>) -> Result<()> {
        Ok(())
    }

    /// `out = residual + sublayer(normed)`. `out` may be `residual`.
    fn forward(
        &self,
        normed: Input<'_>,
        residual: &Tensor,
        out: &Tensor,
        cache: Option<&LayerCache>,
        batch: &Batch<'_>,
    ) -> Result<()>;

    /// Moves a recurrent state over the `accepted` tokens of the last verifying pass, which had `drafted` in all.
    fn commit(&self, _accepted: &Runs, _drafted: usize, _cache: &LayerCache, _stream: &Stream) -> Result<()> {
        Ok(())
    }
}

/// How a layer mixes its tokens.
#[derive(Clone, Debug)]
pub(crate) enum MixerSpec {
    Attention(AttentionSpec),
    GatedDelta(GatedDeltaSpec),
}

impl MixerSpec {
    /// The bytes that decoding caches for each token, and for each row.
    pub(crate) fn cache_bytes(&self, dtype: Dtype) -> (usize, usize) {
        match self {
            Self::Attention(spec) => (spec.cache_bytes(dtype), 0),
            Self::GatedDelta(spec) => (0, spec.state_bytes()),
        }
    }

    pub(crate) fn cache(&self, size: CacheSize, stream: &Stream) -> Result<LayerCache> {
        match self {
            Self::Attention(spec) => spec.cache(size.tokens, stream),
            Self::GatedDelta(spec) => spec.cache(size.rows, size.drafted, stream),
        }
    }
}

/// What a layer does to each token alone.
#[derive(Clone, Debug)]
pub(crate) enum FeedForwardSpec {
    Mlp(MlpSpec),
}

/// A pre-norm decoder layer.
#[derive(Clone, Debug)]
pub(crate) struct LayerSpec {
    pub(crate) mixer_norm: NormSpec,
    pub(crate) mixer: MixerSpec,
    pub(crate) feed_forward_norm: NormSpec,
    pub(crate) feed_forward: FeedForwardSpec,
}

/// A layer on a device.
pub(crate) struct Layer {
    mixer_norm: Norm,
    mixer: Box<dyn Sublayer>,
    feed_forward_norm: Norm,
    feed_forward: Box<dyn Sublayer>,
}

impl LayerSpec {
    pub(crate) fn load(&self, loader: &Loader<'_>) -> Result<Layer> {
        Ok(Layer {
            mixer_norm: self.mixer_norm.load(loader)?,
            mixer: match &self.mixer {
                MixerSpec::Attention(spec) => spec.load(loader)?,
                MixerSpec::GatedDelta(spec) => spec.load(loader)?,
            },
            feed_forward_norm: self.feed_forward_norm.load(loader)?,
            feed_forward: match &self.feed_forward {
                FeedForwardSpec::Mlp(spec) => spec.load(loader)?,
            },
        })
    }
}

impl Layer {
    pub(crate) fn prepare(&self, batch: &mut Batch<'_>) -> Result<()> {
        self.mixer.prepare(batch)?;
        self.feed_forward.prepare(batch)
    }

    /// Takes the residual stream from `x` by way of `between` to `out`. Any of the three may be the same tensor.
    pub(crate) fn forward(
        &self,
        [x, between, out]: [&Tensor; 3],
        cache: Option<&LayerCache>,
        batch: &Batch<'_>,
    ) -> Result<()> {
        let work = batch.work;
        work.scope(|| {
            let normed = &work.take_like(x)?;
            let input = Input::RmsNorm(self.mixer_norm.op(x, normed));
            work.scope(|| self.mixer.forward(input, x, between, cache, batch))?;
            let input = Input::RmsNorm(self.feed_forward_norm.op(between, normed));
            self.feed_forward.forward(input, between, out, None, batch)
        })
    }

    /// Moves a recurrent state over the `accepted` tokens of the last verifying pass, which had `drafted` in all.
    pub(crate) fn commit(&self, accepted: &Runs, drafted: usize, cache: &LayerCache, stream: &Stream) -> Result<()> {
        self.mixer.commit(accepted, drafted, cache, stream)
    }
}
