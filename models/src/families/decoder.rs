//! The dense pre-norm decoder under Llama's config keys and tensor names, which families start from.

use std::num::NonZeroUsize;

use dflash_kernels::ops::Activation;
use serde_json::{Value, json};

use super::{BY_PLUGIN, Config};
use crate::keys::{MOST_LAYERS, flag, optional, required, token_ids};
use crate::layers::{
    AttentionSpec, FeedForwardSpec, KvSource, LayerSpec, LinearSpec, LogitsSpec, MixerSpec, MlpSpec, NormSpec,
    RopeSpec, rope_keys,
};
use crate::spec::{DrafterDefaults, ModelSpec, SpecialTokens};
use crate::weights::{Quantisation, TensorNames, read_quantisation};
use crate::{Rope, Shape};

/// The settings that all layers share. A family changes some, and then asks for the parts.
#[derive(Clone)]
pub(crate) struct Decoder {
    pub(crate) shape: Shape,
    pub(crate) layers: usize,
    pub(crate) rope: RopeSpec,
    pub(crate) tied: bool,
    pub(crate) quantisation: Quantisation,
    pub(crate) tokens: SpecialTokens,
    pub(crate) biases: Biases,
    /// Whether queries and keys get a norm per head.
    pub(crate) qk_norm: bool,
    /// Added to the stored weights of the norms.
    pub(crate) norm_offset: f32,
}

/// The projections that have a bias.
#[derive(Clone, Default)]
pub(crate) struct Biases {
    pub(crate) qkv: bool,
    pub(crate) output: bool,
    pub(crate) mlp: bool,
}

impl Biases {
    /// Those that `attention_bias` asks for.
    pub(super) fn of_attention(config: Config<'_>) -> Result<Self, String> {
        let is_set = flag(config.text, "attention_bias")?;
        Ok(Self { qkv: is_set, output: is_set, mlp: false })
    }
}

fn refuse_experts(config: Config<'_>) -> Result<(), String> {
    let counts = ["num_experts", "num_local_experts", "n_routed_experts"].map(|key| config.text[key].as_u64());
    match counts.into_iter().flatten().find(|&count| count > 0) {
        Some(count) => Err(format!(
            "it is a mixture of {count} experts, but model_type {} is dense; {BY_PLUGIN}",
            config.top["model_type"]
        )),
        None => Ok(()),
    }
}

/// What the names of tensors hold that are no part of the language model.
const OTHER_PARTS: [&str; 6] =
    ["visual.", "vision_tower.", "audio_tower.", "embed_vision.", "embed_audio.", "mm_projector."];

/// `sliding_window`. Left out is not null: transformers then assumes a window.
pub(super) fn sliding_window(config: Config<'_>) -> Result<Option<usize>, String> {
    match config.text.get("sliding_window") {
        Some(_) => Ok(optional::<NonZeroUsize>(config.text, "sliding_window")?.map(usize::from)),
        None => Ok(Some(4096)),
    }
}

impl Decoder {
    /// Without `head_dim` the config gets `usual_head_dim`, or else hidden / heads.
    pub(super) fn read(config: Config<'_>, usual_head_dim: Option<usize>) -> Result<Self, String> {
        refuse_experts(config)?;
        Self::read_mixture(config, usual_head_dim)
    }

    /// The same for a family that has experts.
    pub(super) fn read_mixture(config: Config<'_>, usual_head_dim: Option<usize>) -> Result<Self, String> {
        let Config { top, text } = config;
        let shape = Shape::from_config(text, usual_head_dim)?;
        let layers = required(text, "num_hidden_layers")?;
        if !(2..=MOST_LAYERS).contains(&layers) {
            return Err(format!("num_hidden_layers is {layers}, outside 2 to {MOST_LAYERS}"));
        }
        let quantisation =
            [top, text].map(|keys| &keys["quantization_config"]).into_iter().find(|keys| !keys.is_null());
        let [start, end, padding] = ["bos_token_id", "eos_token_id", "pad_token_id"].map(|key| token_ids(text, key));
        Ok(Self {
            shape,
            layers,
            rope: RopeSpec::new(Rope::from_config(text, shape.max_positions)?, shape.head_dim),
            tied: optional(top, "tie_word_embeddings")?.unwrap_or(flag(text, "tie_word_embeddings")?),
            quantisation: read_quantisation(quantisation.unwrap_or(&Value::Null))?,
            tokens: SpecialTokens { start, end, padding },
            biases: Biases::default(),
            qk_norm: false,
            norm_offset: 0.0,
        })
    }

    /// Rotates only the share of each head that `partial_rotary_factor` gives, or else `usual`.
    pub(super) fn partly_rotated(mut self, config: Config<'_>, usual: f64) -> Result<Self, String> {
        let head_dim = self.shape.head_dim;
        let share = rope_keys(config.text).get("partial_rotary_factor").map_or(Some(usual), Value::as_f64);
        let dims = share.map(|share| (head_dim as f64 * share) as usize);
        self.rope.dims = (dims.filter(|dims| (2..=head_dim).contains(dims) && dims % 2 == 0))
            .ok_or("partial_rotary_factor must leave an even number of a head's dimensions")?;
        Ok(self)
    }

    pub(super) fn norm(&self, module: String, width: usize) -> NormSpec {
        NormSpec { name: module + ".weight", width, eps: self.shape.eps, offset: self.norm_offset }
    }

    pub(crate) fn attention(&self, layer: usize, window: Option<usize>) -> AttentionSpec {
        let Shape { hidden, heads, kv_heads, head_dim, .. } = self.shape;
        let (q_width, kv_width) = self.shape.attention_widths();
        let prefix = &format!("layers.{layer}.self_attn.");
        let qkv = [("q_proj", q_width), ("k_proj", kv_width), ("v_proj", kv_width)];
        AttentionSpec {
            heads,
            kv_heads,
            head_dim,
            window,
            scale: (head_dim as f32).sqrt().recip(),
            rope: self.rope.clone(),
            qkv: LinearSpec::merged(prefix, &qkv, hidden, self.biases.qkv),
            is_gated: false,
            kv_source: KvSource::Own,
            qk_norms: ["q", "k"].map(|of| self.qk_norm.then(|| self.norm(format!("{prefix}{of}_norm"), head_dim))),
            value_norm: None,
            sinks: None,
            output: LinearSpec::merged(prefix, &[("o_proj", hidden)], q_width, self.biases.output),
        }
    }

    /// The gated MLP of this width whose tensors' names start with `prefix`.
    pub(super) fn mlp(&self, prefix: &str, width: usize) -> MlpSpec {
        let hidden = self.shape.hidden;
        MlpSpec {
            gate_up: LinearSpec::merged(prefix, &[("gate_proj", width), ("up_proj", width)], hidden, self.biases.mlp),
            activation: Activation::SwiGlu,
            down: LinearSpec::merged(prefix, &[("down_proj", hidden)], width, self.biases.mlp),
        }
    }

    fn layer(&self, layer: usize, mixer: MixerSpec) -> LayerSpec {
        let Shape { hidden, intermediate, .. } = self.shape;
        LayerSpec {
            mixer_norm: self.norm(format!("layers.{layer}.input_layernorm"), hidden),
            mixer,
            feed_forward_norm: self.norm(format!("layers.{layer}.post_attention_layernorm"), hidden),
            feed_forward: FeedForwardSpec::Mlp(self.mlp(&format!("layers.{layer}.mlp."), intermediate)),
            post_norms: None,
        }
    }

    /// The model in which every layer attends over this window.
    pub(super) fn with_attention(&self, window: Option<usize>) -> ModelSpec {
        self.with_mixers((0..self.layers).map(|layer| MixerSpec::Attention(self.attention(layer, window))).collect())
    }

    /// The model whose layers have these mixers.
    pub(crate) fn with_mixers(&self, mixers: Vec<MixerSpec>) -> ModelSpec {
        let Self { shape, rope: RopeSpec { rope, dims, .. }, tied, .. } = self;
        let window = |mixer: &MixerSpec| if let MixerSpec::Attention(spec) = mixer { spec.window } else { None };
        let Shape { hidden, intermediate, heads, kv_heads, head_dim, vocabulary, eps, .. } = *shape;
        let identity = [
            ("sizes", json!([hidden, intermediate, heads, kv_heads, head_dim, vocabulary, dims, mixers.len()])),
            ("rms_norm_eps", json!(eps.to_string())),
            ("rope_parameters", json!(rope.to_config()[2].1)),
            ("sliding_window", json!(mixers.iter().filter_map(window).max())),
            ("tie_word_embeddings", json!(tied)),
        ];
        ModelSpec {
            hidden,
            vocabulary,
            model_type: String::new(),
            embedding_scale: 1.0,
            rounds_embedding_scale: false,
            per_layer_embedding: None,
            layers: mixers.into_iter().enumerate().map(|(layer, mixer)| self.layer(layer, mixer)).collect(),
            final_norm: self.norm("norm".into(), hidden),
            tied: *tied,
            logits: LogitsSpec { scale: 1.0, cap: None },
            names: TensorNames {
                // Those of multimodal models, bare ones and causal ones.
                prefixes: &["model.language_model.", "language_model.model.", "", "model."],
                embedding: "embed_tokens.weight".into(),
                lm_head: vec!["lm_head.weight".into(), "language_model.lm_head.weight".into()],
                is_unused: |name| name.starts_with("mtp.") || OTHER_PARTS.iter().any(|part| name.contains(part)),
            },
            quantisation: self.quantisation.clone(),
            tokens: self.tokens.clone(),
            drafter: DrafterDefaults {
                shape: *shape,
                rope: rope.for_drafter(),
                sliding_window: None,
                taps: 5,
                mask_token: None,
                sglang_serves: true,
            },
            identity: identity.into_iter().map(|(key, value)| (key.into(), value)).collect(),
        }
    }
}
