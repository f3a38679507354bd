//! Qwen3.5 and Qwen3.6: gated delta layers, with gated attention in every fourth.

use serde::Deserialize;
use serde_json::Value;

use super::{Config, Decoder, Family, qwen2};
use crate::Shape;
use crate::keys::{flag, size};
use crate::layers::{AttentionSpec, DeltaShape, GatedDeltaSpec, LinearSpec, MixerSpec, NormSpec};
use crate::spec::{DrafterDefaults, ModelSpec};
use crate::weights::Part;

pub(super) const FAMILY: Family = Family { model_types: &["qwen3_5", "qwen3_5_text"], describe, drafter };

fn describe(config: Config<'_>) -> Result<ModelSpec, String> {
    hybrid(&with_own_norms(Decoder::read(config, Some(256))?, config)?, config)
}

/// Norms that multiply by `1 + w`, also on each head, of which a quarter is rotated.
pub(super) fn with_own_norms(decoder: Decoder, config: Config<'_>) -> Result<Decoder, String> {
    Decoder { qk_norm: true, norm_offset: 1.0, ..decoder }.partly_rotated(config, 0.25)
}

/// The model with its two kinds of mixer.
pub(super) fn hybrid(decoder: &Decoder, config: Config<'_>) -> Result<ModelSpec, String> {
    if flag(config.text, "attention_bias")? || config.text["attn_output_gate"] == false {
        return Err("a Qwen3.5 model with attention_bias, or without attn_output_gate, is not supported".into());
    }
    let interval = size(config.text, "full_attention_interval")?.unwrap_or(4);
    let implied = |layer: usize| (!(layer + 1).is_multiple_of(interval)).then_some("linear_attention");
    let mixer = |(layer, name)| match name {
        "linear_attention" => Ok(MixerSpec::GatedDelta(decoder.gated_delta(layer, delta_shape(config.text)?))),
        _ => Ok(MixerSpec::Attention(gated(decoder.attention(layer, qwen2::window_of(name, config)?)))),
    };
    let types = qwen2::layer_types(decoder, config, implied)?;
    Ok(decoder.with_mixers(types.into_iter().enumerate().map(mixer).collect::<Result<_, String>>()?))
}

pub(super) fn drafter(defaults: &mut DrafterDefaults) {
    defaults.shape = Shape { heads: 32, kv_heads: 8, head_dim: 128, ..defaults.shape };
    defaults.sliding_window = Some(2048);
    defaults.mask_token = Some(248_070);
}

/// `q_proj` holds for each head a query and then its gate.
fn gated(mut attention: AttentionSpec) -> AttentionSpec {
    let AttentionSpec { heads, head_dim, .. } = attention;
    let name = attention.qkv.parts.remove(0).name;
    let stored = &Part::whole(name, 2 * heads * head_dim);
    let half = |half: usize| {
        let rows = move |head| (2 * head + half) * head_dim..(2 * head + half + 1) * head_dim;
        (0..heads).map(move |head| stored.rows(rows(head)))
    };
    attention.qkv.parts = half(0).chain(attention.qkv.parts).chain(half(1)).collect();
    AttentionSpec { is_gated: true, ..attention }
}

impl Decoder {
    pub(crate) fn gated_delta(&self, layer: usize, shape: DeltaShape) -> GatedDeltaSpec {
        let prefix = &format!("layers.{layer}.linear_attn.");
        let [qkv, z, b, a] = shape.input_widths();
        let inputs = [("in_proj_qkv", qkv), ("in_proj_z", z), ("in_proj_b", b), ("in_proj_a", a)];
        GatedDeltaSpec {
            shape,
            input: LinearSpec::merged(prefix, &inputs, self.shape.hidden, false),
            convolution: format!("{prefix}conv1d.weight"),
            a_log: format!("{prefix}A_log"),
            dt_bias: format!("{prefix}dt_bias"),
            norm: NormSpec { offset: 0.0, ..self.norm(format!("{prefix}norm"), shape.value_dim) },
            output: LinearSpec::merged(prefix, &[("out_proj", self.shape.hidden)], z, false),
        }
    }
}

fn delta_shape(config: &Value) -> Result<DeltaShape, String> {
    let shape = DeltaShape::deserialize(config).map_err(|error| error.to_string())?;
    let sizes = [shape.key_heads, shape.key_dim, shape.value_heads, shape.value_dim];
    if sizes.iter().any(|size| !(1..=1024).contains(size)) || !shape.value_heads.is_multiple_of(shape.key_heads) {
        return Err(format!("the gated delta layers' heads do not fit together: {shape:?}"));
    }
    match (size(config, "linear_conv_kernel_dim")?, config["output_gate_type"].as_str()) {
        (None | Some(4), None | Some("swish" | "silu")) => Ok(shape),
        _ => Err("only linear_conv_kernel_dim 4 and output_gate_type swish are supported".into()),
    }
}
