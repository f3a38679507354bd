//! The dense pre-norm decoder under Llama's config keys and tensor names, which families start from.

use std::num::NonZeroUsize;

use serde_json::{Value, json};

use super::{BY_PLUGIN, Config};
use crate::keys::{MOST_LAYERS, flag, optional, required, token_ids};
use crate::layers::{AttentionSpec, FeedForwardSpec, LayerSpec, LinearSpec, MixerSpec, MlpSpec, NormSpec, RopeSpec};
use crate::spec::{DrafterDefaults, ModelSpec, SpecialTokens};
use crate::weights::{Quantisation, TensorNames, read_quantisation};
use crate::{Rope, Shape};

/// The settings that all layers share. A family changes some, and then asks for the parts.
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
#[derive(Default)]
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

pub(super) fn refuse_experts(config: Config<'_>) -> Result<(), String> {
    let counts = ["num_experts", "num_local_experts", "n_routed_experts"].map(|key| config.text[key].as_u64());
    match counts.into_iter().flatten().find(|&count| count > 0) {
        Some(count) => Err(format!(
            "model_type {} is a mixture of {count} experts, which is not supported; {BY_PLUGIN}",
            config.top["model_type"]
        )),
        None => Ok(()),
    }
}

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
        let Config { top, text } = config;
        refuse_experts(config)?;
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
            rope: RopeSpec { rope: Rope::from_config(text, shape.max_positions)?, dims: shape.head_dim },
            tied: optional(top, "tie_word_embeddings")?.unwrap_or(flag(text, "tie_word_embeddings")?),
            quantisation: read_quantisation(quantisation.unwrap_or(&Value::Null))?,
            tokens: SpecialTokens { start, end, padding },
            biases: Biases::default(),
            qk_norm: false,
            norm_offset: 0.0,
        })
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
            qk_norms: self.qk_norm.then(|| ["q", "k"].map(|of| self.norm(format!("{prefix}{of}_norm"), head_dim))),
            output: LinearSpec::merged(prefix, &[("o_proj", hidden)], q_width, self.biases.output),
        }
    }

    fn layer(&self, layer: usize, mixer: MixerSpec) -> LayerSpec {
        let Shape { hidden, intermediate, .. } = self.shape;
        let prefix = &format!("layers.{layer}.mlp.");
        let gate_up = [("gate_proj", intermediate), ("up_proj", intermediate)];
        LayerSpec {
            mixer_norm: self.norm(format!("layers.{layer}.input_layernorm"), hidden),
            mixer,
            feed_forward_norm: self.norm(format!("layers.{layer}.post_attention_layernorm"), hidden),
            feed_forward: FeedForwardSpec::Mlp(MlpSpec {
                gate_up: LinearSpec::merged(prefix, &gate_up, hidden, self.biases.mlp),
                down: LinearSpec::merged(prefix, &[("down_proj", hidden)], intermediate, self.biases.mlp),
            }),
        }
    }

    /// The model in which every layer attends over this window.
    pub(super) fn with_attention(&self, window: Option<usize>) -> ModelSpec {
        self.with_mixers((0..self.layers).map(|layer| MixerSpec::Attention(self.attention(layer, window))).collect())
    }

    /// The model whose layers have these mixers.
    pub(crate) fn with_mixers(&self, mixers: Vec<MixerSpec>) -> ModelSpec {
        let Self { shape, rope: RopeSpec { rope, dims }, tied, .. } = self;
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
            layers: mixers.into_iter().enumerate().map(|(layer, mixer)| self.layer(layer, mixer)).collect(),
            final_norm: self.norm("norm".into(), hidden),
            tied: *tied,
            logit_scale: 1.0,
            names: TensorNames {
                // Those of multimodal models, bare ones and causal ones.
                prefixes: &["model.language_model.", "language_model.model.", "", "model."],
                embedding: "embed_tokens.weight".into(),
                lm_head: vec!["lm_head.weight".into(), "language_model.lm_head.weight".into()],
                is_unused: |name| name.starts_with("mtp.") || name.contains("visual."),
            },
            quantisation: self.quantisation,
            tokens: self.tokens.clone(),
            drafter: DrafterDefaults {
                shape: *shape,
                rope: rope.for_drafter(),
                sliding_window: None,
                mask_token: None,
                sglang_serves: true,
            },
            identity: identity.into_iter().map(|(key, value)| (key.into(), value)).collect(),
        }
    }
}
