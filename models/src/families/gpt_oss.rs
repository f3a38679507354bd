//! gpt-oss: attention with sinks, a window in every other layer, and experts with biases and a clamped activation.

use dflash_kernels::ops::Activation;
use serde_json::json;

use super::decoder::sliding_window;
use super::{Biases, Config, Decoder, Family, mixture, qwen2};
use crate::keys::only;
use crate::layers::{AttentionSpec, ExpertLayout, MixerSpec, rope_keys};
use crate::spec::ModelSpec;

pub(super) const FAMILY: Family = Family { model_types: &["gpt_oss"], describe, drafter: |_| {} };

const LIMIT: f32 = 7.0;

fn describe(config: Config<'_>) -> Result<ModelSpec, String> {
    only(config.text, json!({"swiglu_limit": LIMIT}))?;
    let mut text = config.or_defaults(json!({"attention_bias": true, "sliding_window": 128, "rms_norm_eps": 1e-5}));
    if !rope_keys(&text).contains_key("rope_theta") {
        text["rope_theta"] = 150_000.into();
    }
    if text["rope_scaling"].is_null() && text["rope_parameters"].is_null() {
        text["rope_scaling"] =
            json!({"rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096});
    }
    let config = Config { text: &text, ..config };
    let decoder = Decoder { biases: Biases::of_attention(config)?, ..Decoder::read_mixture(config, Some(64))? };
    let types = qwen2::layer_types(&decoder, config, |layer| Some(["sliding_attention", "full_attention"][layer % 2]))?;
    let mixer = |(layer, name)| {
        let window = if qwen2::slides(name)? { sliding_window(config)? } else { None };
        let sinks = Some(format!("layers.{layer}.self_attn.sinks"));
        Ok(MixerSpec::Attention(AttentionSpec { sinks, ..decoder.attention(layer, window) }))
    };
    let spec = decoder.with_mixers(types.into_iter().enumerate().map(mixer).collect::<Result<_, String>>()?);
    let rule = mixture::router(&text, "num_local_experts", "num_experts_per_tok")?;
    let mut spec = spec.with_experts(rule, |layer| {
        let prefix = &format!("layers.{layer}.mlp.");
        let mut experts = decoder.experts(prefix, rule, decoder.shape.intermediate);
        experts.router.weight = format!("{prefix}router.weight");
        experts.router.bias = Some(format!("{prefix}router.bias"));
        experts.layout = ExpertLayout::Interleaved;
        experts.activation = Activation::ClampedSwiGlu(LIMIT);
        Some(experts)
    })?;
    spec.drafter.shape.intermediate = (8 * spec.hidden / 3).next_multiple_of(16);
    spec.drafter.mask_token = Some(200_000);
    Ok(spec)
}
