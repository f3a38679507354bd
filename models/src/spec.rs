//! A target as data: its layers, and what is done to its embedding and its logits. `families/` makes these.

use std::ops::Range;

use dflash_kernels::Stream;
use serde_json::{Map, Value};

use crate::layers::{
    CacheForm, CacheSize, KvSource, LayerCache, LayerSpec, LogitsSpec, MixerSpec, NormSpec, PerLayerEmbeddingSpec,
};
use crate::weights::{Quantisation, TensorNames};
use crate::{Error, Result, Rope, Shape};

/// All that running a target, and making a drafter for it, takes from its config.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ModelSpec {
    /// The residual stream's width.
    pub hidden: usize,
    /// Rows of the embedding.
    pub vocabulary: usize,
    /// For messages alone.
    pub(crate) model_type: String,
    /// What multiplies the embedding. The drafter takes it without, as the servers give it.
    pub(crate) embedding_scale: f32,
    /// Whether that factor is first rounded to the activations' type.
    pub(crate) rounds_embedding_scale: bool,
    pub(crate) per_layer_embedding: Option<PerLayerEmbeddingSpec>,
    pub(crate) layers: Vec<LayerSpec>,
    pub(crate) final_norm: NormSpec,
    /// Whether the LM head is the embedding.
    pub(crate) tied: bool,
    pub(crate) logits: LogitsSpec,
    pub(crate) names: TensorNames,
    pub(crate) quantisation: Quantisation,
    pub(crate) tokens: SpecialTokens,
    pub(crate) drafter: DrafterDefaults,
    /// The settings by which a resumed run tells it from another model. Checkpoints hold them, so a family's keys stay.
    pub(crate) identity: Map<String, Value>,
}

/// The tokens that a config names.
#[derive(Clone, Debug)]
pub(crate) struct SpecialTokens {
    pub(crate) start: Vec<u32>,
    pub(crate) end: Vec<u32>,
    pub(crate) padding: Vec<u32>,
}

/// The drafter that a target gets unless the user says otherwise.
#[derive(Clone, Debug)]
pub(crate) struct DrafterDefaults {
    pub(crate) shape: Shape,
    pub(crate) rope: Rope,
    /// The window of all its layers but the last, if they slide.
    pub(crate) sliding_window: Option<usize>,
    /// The most layers that it taps.
    pub(crate) taps: usize,
    /// That of published drafters.
    pub(crate) mask_token: Option<u32>,
    /// Whether SGLang can take the taps of this target.
    pub(crate) sglang_serves: bool,
}

/// What a token's features hold.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tapped {
    /// The layers whose outputs come first, side by side.
    pub taps: Vec<usize>,
    /// Whether the hidden state after the final norm follows them, for distillation.
    pub final_state: bool,
}

impl Tapped {
    /// The taps alone.
    pub fn only(taps: &[usize]) -> Self {
        Self { taps: taps.into(), final_state: false }
    }
}

impl ModelSpec {
    /// The number of its layers.
    pub fn layer_count(&self) -> usize {
        self.layers.len()
    }

    /// Whether SGLang serves it with a DFlash drafter.
    pub fn sglang_serves(&self) -> bool {
        self.drafter.sglang_serves
    }

    /// The taps to use when none are given: five or six by the family, spread from layer 1 to the third last.
    pub fn default_taps(&self) -> Vec<usize> {
        let layers = self.layers.len();
        match layers.saturating_sub(3).min(self.drafter.taps) {
            0 | 1 => vec![(layers / 2).min(layers.saturating_sub(2))],
            count => (0..count)
                .map(|j| (1.0 + (j * (layers - 4)) as f64 / (count - 1) as f64).round_ties_even() as usize)
                .collect(),
        }
    }

    /// Refuses taps that do not ascend, or that reach the last layer.
    pub fn check_taps(&self, taps: &[usize]) -> Result<()> {
        let layers = self.layers.len();
        if taps.is_empty() || !taps.is_sorted_by(|a, b| a < b) {
            return Err(Error::Settings(format!("taps {taps:?} must name at least one layer, in ascending order")));
        }
        match taps.iter().find(|&&tap| tap >= layers - 1) {
            Some(tap) => Err(Error::Settings(format!(
                "tap {tap} is not possible: the model has {layers} layers, counted from 0, and the last is never \
                 tapped. Its default taps are {:?}",
                self.default_taps()
            ))),
            None => Ok(()),
        }
    }

    /// Refuses rows so long that the model would do what is not implemented.
    pub fn check_length(&self, tokens: usize) -> Result<()> {
        self.layers.iter().try_for_each(|layer| match &layer.mixer {
            MixerSpec::LatentAttention(attention) => attention.check_length(tokens),
            _ => Ok(()),
        })
    }

    /// Whether its layers hand each other nothing but the residual stream.
    pub(crate) fn can_be_split(&self) -> bool {
        let lends =
            |layer: &LayerSpec| matches!(&layer.mixer, MixerSpec::Attention(spec) if spec.kv_source != KvSource::Own);
        self.per_layer_embedding.is_none() && !self.layers.iter().any(lends)
    }

    /// The width of a token's features.
    pub fn feature_width(&self, tapped: &Tapped) -> usize {
        (tapped.taps.len() + usize::from(tapped.final_state)) * self.hidden
    }

    /// How many layers must run to give those features.
    pub fn depth(&self, tapped: &Tapped) -> usize {
        tapped.taps.last().filter(|_| !tapped.final_state).map_or(self.layers.len(), |last| last + 1)
    }

    /// A KV cache, with an entry for each of these layers.
    pub(crate) fn kv_cache(&self, layers: Range<usize>, size: CacheSize, stream: &Stream) -> Result<Vec<LayerCache>> {
        let mut caches = Vec::new();
        for layer in &self.layers[layers] {
            caches.push(layer.mixer.cache(size, &caches, stream)?);
        }
        Ok(caches)
    }

    /// The bytes that decoding caches in these layers for each token, and for each row.
    pub(crate) fn cache_bytes(&self, layers: Range<usize>, form: CacheForm) -> (usize, usize) {
        let each = self.layers[layers].iter().map(|layer| layer.mixer.cache_bytes(form));
        each.fold((0, 0), |all, one| (all.0 + one.0, all.1 + one.1))
    }
}
