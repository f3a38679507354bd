//! Qwen3-Next: Qwen3.5's layers, but the gated delta layers' projections are stored by key head.

use serde_json::json;

use super::{Config, Decoder, Family, qwen2, qwen3_5, qwen3_moe};
use crate::Shape;
use crate::keys::required;
use crate::layers::{DeltaShape, MixerSpec};
use crate::spec::ModelSpec;
use crate::weights::Part;

pub(super) const FAMILY: Family = Family { model_types: &["qwen3_next"], describe, drafter: |_| {} };

fn describe(config: Config<'_>) -> Result<ModelSpec, String> {
    let config = Config { text: &config.or_defaults(json!({"norm_topk_prob": true})), ..config };
    let decoder = &qwen3_5::with_own_norms(Decoder::read_mixture(config, Some(256))?, config)?;
    let shared = required(config.text, "shared_expert_intermediate_size")?;
    let mut spec = qwen3_moe::with_experts(qwen3_5::hybrid(decoder, config)?, decoder, config, Some(shared))?;
    for (number, layer) in spec.layers.iter_mut().enumerate() {
        let MixerSpec::GatedDelta(delta) = &mut layer.mixer else { continue };
        let DeltaShape { key_heads, key_dim, value_heads, value_dim } = delta.shape;
        let group = value_heads / key_heads;
        let stored = |name: &str| format!("layers.{number}.linear_attn.in_proj_{name}.weight");
        delta.input.parts =
            by_kind(stored("qkvz"), key_heads, &[key_dim, key_dim, group * value_dim, group * value_dim]);
        delta.input.parts.extend(by_kind(stored("ba"), key_heads, &[group, group]));
    }
    spec.drafter.shape = Shape { heads: 32, kv_heads: 8, head_dim: 128, ..spec.drafter.shape };
    spec.drafter.mask_token = Some(qwen2::MASK_TOKEN);
    Ok(spec)
}

/// Of a matrix that has rows of each of these kinds for each head: all heads' first kind, then their second, and so on.
fn by_kind(name: String, heads: usize, widths: &[usize]) -> Vec<Part> {
    let each: usize = widths.iter().sum();
    let stored = &Part::whole(name, heads * each);
    let kind = |kind: usize| {
        let starts = (widths[..kind].iter().sum()..heads * each).step_by(each);
        starts.map(move |start| stored.rows(start..start + widths[kind]))
    };
    (0..widths.len()).flat_map(kind).collect()
}
