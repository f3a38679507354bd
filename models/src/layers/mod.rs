//! The parts that targets are made of, each with its spec, its weights and its forward pass. None knows of a family.

mod attention;
mod batch;
mod decoder_layer;
mod experts;
mod gated_delta;
mod kv_cache;
mod latent_attention;
mod linear;
mod logits;
mod mlp;
mod norm;
mod parallel;
mod per_layer_embedding;
mod rope;

pub(crate) use attention::{AttentionSpec, KvSource};
pub(crate) use batch::Batch;
pub(crate) use decoder_layer::{FeedForwardSpec, Layer, LayerSpec, MixerSpec, PostNormsSpec};
use dflash_kernels::ops::{RmsNormQuantise, Runs};
use dflash_kernels::{Stream, Tensor};
pub(crate) use experts::{ExpertLayout, ExpertsSpec, RouterSpec};
pub use gated_delta::DeltaShape;
pub(crate) use gated_delta::GatedDeltaSpec;
pub(crate) use kv_cache::{CacheForm, CacheSize, DecodeStep, LayerCache, Phase};
pub(crate) use latent_attention::LatentAttentionSpec;
pub(crate) use linear::LinearSpec;
pub(crate) use logits::LogitsSpec;
pub(crate) use mlp::MlpSpec;
pub(crate) use norm::{Norm, NormSpec};
pub(crate) use parallel::ParallelSpec;
pub(crate) use per_layer_embedding::{PerLayerEmbedding, PerLayerEmbeddingSpec, PerLayerGateSpec};
pub use rope::Rope;
pub(crate) use rope::{Frequencies, RopeSpec, rope_keys};

use crate::Result;
use crate::workspace::Input;

/// A mixer or a feed-forward on a device.
trait Sublayer: Send + Sync {
    /// Adds to the batch what its forward pass will read there.
    fn prepare(&self, _batch: &mut Batch<'_>) -> Result<()> {
        Ok(())
    }

    /// Whether it never reads its input unrounded.
    fn takes_fp8_alone(&self) -> bool {
        false
    }

    /// `out = residual + sublayer(x)`. `out` may be `residual`.
    fn forward(
        &self,
        x: Input<'_>,
        residual: Option<&Tensor>,
        out: &Tensor,
        cache: Option<&LayerCache>,
        batch: &Batch<'_>,
    ) -> Result<()>;

    /// The same into the input of `next`, which then runs. One that ends with a product lets the two share a kernel.
    fn forward_into_norm(
        &self,
        x: Input<'_>,
        residual: &Tensor,
        next: RmsNormQuantise<'_>,
        cache: Option<&LayerCache>,
        batch: &Batch<'_>,
    ) -> Result<()> {
        self.forward(x, Some(residual), next.op.x, cache, batch)?;
        batch.work.run(next)
    }

    /// Moves a recurrent state over the `accepted` tokens of the last verifying pass, which had `drafted` in all.
    fn commit(&self, _accepted: &Runs, _drafted: usize, _cache: &LayerCache, _stream: &Stream) -> Result<()> {
        Ok(())
    }
}
