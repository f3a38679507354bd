//! A drafter's `config.json` in z-lab's layout.

use serde_json::{Value, json};

use super::speculators;
use crate::drafter::{ArchitectureKind, DrafterSpec, LayerType};
use crate::hub::read_json;
use crate::keys::{MOST_LAYERS, only, optional, required};
use crate::spec::ModelSpec;
use crate::{Error, Result, Rope, Shape, Source};

/// Keys by which vLLM, SGLang or llama.cpp would compute something else, unless they are null, false or 1.
const UNSUPPORTED: [&str; 22] = [
    "add_swa_attention_sink_bias",
    "attention_bias",
    "attention_sink_bias",
    "attention_value_scale",
    "clip_attn_output",
    "clip_mlp_output",
    "conditional_head",
    "final_logit_softcapping",
    "gating",
    "has_own_lm_head",
    "input_embedding_scale",
    "mtp_t1_residual",
    "output_multiplier",
    "projector_type",
    "kv_lora_rank",
    "sample_from_anchor",
    "shift_label",
    "swa_window_size",
    "use_attn_output_gate",
    "use_gemma_norm",
    "use_hc",
    "use_swa",
];

/// What an architecture with keys at the top of its config has there too.
pub(super) const REPEATED: [&str; 2] = ["target_layer_ids", "mask_token_id"];

/// The classes that a config may name, for a message.
pub(super) fn known_classes() -> String {
    ArchitectureKind::all().map(ArchitectureKind::class).collect::<Vec<_>>().join(" or ")
}

impl DrafterSpec {
    /// Reads the config of a drafter in z-lab's layout or in speculators'. Without a target to hold it against, it is
    /// good only for its taps and its block size.
    pub fn load(source: &Source, target: Option<&ModelSpec>) -> Result<Self> {
        let path = source.require("config.json")?;
        let config = read_json(&path)?;
        let translated = speculators::translate(&config, target.map_or(MOST_LAYERS, ModelSpec::layer_count));
        let drafter = translated
            .and_then(|translated| Self::from_json(&translated.unwrap_or(config)))
            .map_err(Error::in_file(path))?;
        target
            .map_or(Ok(()), |target| drafter.check_fits(target).and_then(|()| target.check_taps(&drafter.taps)))
            .map(|()| drafter)
    }

    /// Reads a config in z-lab's layout.
    pub fn from_json(config: &Value) -> Result<Self, String> {
        let own = &config["dflash_config"];
        let Some(architecture) =
            ArchitectureKind::of(config).filter(|kind| own.is_object() || !kind.top_keys().is_empty())
        else {
            return Err(format!(
                "it is no {} with a dflash_config; its architectures are {}",
                known_classes(),
                config["architectures"]
            ));
        };
        let is_neutral = |value: &Value| value.is_null() || *value == false || value.as_f64() == Some(1.0);
        let may_shift = architecture.top_keys().contains(&"sample_from_anchor");
        let is_obeyed = |key: &str, value: &Value| match key {
            "projector_type" => *value == architecture.name(),
            "sample_from_anchor" | "shift_label" => may_shift,
            _ => false,
        };
        let is_refused =
            |key: &&&str| [own, config].iter().any(|keys| !is_neutral(&keys[**key]) && !is_obeyed(key, &keys[**key]));
        if let Some(key) = UNSUPPORTED.iter().find(is_refused) {
            return Err(format!("{key} is not supported"));
        }
        let usual = json!({
            "use_aux_hidden_state": true, "is_neox_style": true, "rope_is_neox_style": true,
            "pure_draft_prefix_len": 0, "target_hidden_size": config["hidden_size"],
        });
        [own, config].into_iter().try_for_each(|keys| only(keys, usual.clone()))?;
        only(config, json!({"hidden_act": "silu"}))?;
        let shape = Shape::from_config(config, Some(128))?;
        let layers = required(config, "num_hidden_layers")?;
        let layer_types = optional(config, "layer_types")?.unwrap_or(vec![LayerType::FullAttention; layers]);
        let slides = layer_types.contains(&LayerType::SlidingAttention);
        if layer_types.len() != layers || (slides && config["use_sliding_window"] != true) {
            return Err(format!("layer_types must have {layers} entries, and sliding layers need use_sliding_window"));
        }
        let holder = |key: &str| if own[key].is_null() && !architecture.top_keys().is_empty() { config } else { own };
        let drafter = Self {
            shape,
            layer_types,
            sliding_window: slides.then(|| required(config, "sliding_window")).transpose()?,
            // vLLM's own key, which it reads first.
            is_causal: optional(own, "causal")?.or(optional(config, "is_causal")?),
            block_size: required(own, "block_size").or_else(|_| required(config, "block_size"))?,
            taps: optional(holder("target_layer_ids"), "target_layer_ids")?
                .ok_or("dflash_config.target_layer_ids is missing")?,
            target_layers: required(config, "num_target_layers")?,
            mask_token: optional(holder("mask_token_id"), "mask_token_id")?
                .ok_or("dflash_config.mask_token_id is missing")?,
            rope: Rope::from_config(config, shape.max_positions)?,
            architecture: architecture.with_sizes_of(config)?,
        };
        drafter.check().map(|()| drafter)
    }

    /// The `config.json` that vLLM, SGLang and z-lab's code all read alike. Keys are written even where readers have
    /// a default, since theirs are not the target's.
    pub fn to_json(&self, target: &ModelSpec) -> Value {
        let Shape { hidden, intermediate, heads, kv_heads, head_dim, vocabulary, max_positions, eps } = self.shape;
        let mut config = json!({
            "architectures": [self.architecture().class()],
            "model_type": "qwen3",
            "block_size": self.block_size,
            "num_target_layers": self.target_layers,
            "dflash_config": {"target_layer_ids": self.taps, "mask_token_id": self.mask_token},
            "num_hidden_layers": self.layer_types.len(),
            "layer_types": self.layer_types,
            "sliding_window": self.sliding_window,
            "use_sliding_window": self.sliding_window.is_some(),
            "max_window_layers": self.layer_types.len(),
            "hidden_size": hidden,
            "intermediate_size": intermediate,
            "num_attention_heads": heads,
            "num_key_value_heads": kv_heads,
            "head_dim": head_dim,
            "vocab_size": vocabulary,
            "max_position_embeddings": max_positions,
            // By way of text, so that 1e-6 does not become 9.99999997e-7.
            "rms_norm_eps": eps.to_string().parse::<f64>().ok(),
            "hidden_act": "silu",
            "attention_bias": false,
            "attention_dropout": 0.0,
            "tie_word_embeddings": false,
            "dtype": "bfloat16",
            "torch_dtype": "bfloat16",
            "bos_token_id": target.tokens.start.first(),
            "eos_token_id": target.tokens.end.first(),
        });
        for (key, value) in
            self.rope.to_config().into_iter().chain(self.is_causal.map(|causal| ("is_causal", causal.into())))
        {
            config[key] = value;
        }
        self.architecture.config().into_iter().for_each(|(key, value)| config["dflash_config"][key] = value);
        self.architecture.top_config().into_iter().for_each(|(key, value)| config[key] = value);
        for key in REPEATED.into_iter().filter(|_| !self.architecture().top_keys().is_empty()) {
            config[key] = config["dflash_config"][key].clone();
        }
        config
    }
}
