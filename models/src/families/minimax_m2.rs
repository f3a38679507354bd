//! MiniMax-M2: norms over all heads of the queries and of the keys, and experts under a sigmoid router.

use serde_json::json;

use super::{Config, Decoder, Family, mixture};
use crate::keys::{only, size};
use crate::layers::{ExpertLayout, MixerSpec, rope_keys};
use crate::spec::ModelSpec;

/// SGLang's class for it captures no hidden states for DFlash.
pub(super) const FAMILY: Family =
    Family { model_types: &["minimax_m2"], describe, drafter: |defaults| defaults.sglang_serves = false };

fn describe(config: Config<'_>) -> Result<ModelSpec, String> {
    let mut text = config.text.clone();
    if !rope_keys(&text).contains_key("rope_theta") {
        text["rope_theta"] = 5_000_000.into();
    }
    let config = Config { text: &text, ..config };
    let decoder = Decoder::read_mixture(config, Some(128))?;
    let implemented = json!({
        "scoring_func": "sigmoid", "use_routing_bias": true, "use_qk_norm": true, "qk_norm_type": "per_layer",
        "shared_intermediate_size": 0, "sliding_window": null, "attn_type_list": vec![1; decoder.layers],
    });
    only(&text, implemented)?;
    let rotated = size(&text, "rotary_dim")?.map_or(1.0, |dims| dims as f64 / decoder.shape.head_dim as f64);
    let decoder = decoder.partly_rotated(config, rotated)?;
    let (q_width, k_width) = decoder.shape.attention_widths();
    let mixer = |layer| {
        let mut attention = decoder.attention(layer, None);
        let norm = |(of, width)| Some(decoder.norm(format!("layers.{layer}.self_attn.{of}_norm"), width));
        attention.qk_norms = [("q", q_width), ("k", k_width)].map(norm);
        MixerSpec::Attention(attention)
    };
    let mut rule = mixture::router(&text, "num_local_experts", "num_experts_per_tok")?;
    rule.sigmoid = true;
    let mut spec = decoder.with_mixers((0..decoder.layers).map(mixer).collect()).with_experts(rule, |layer| {
        let prefix = &format!("layers.{layer}.block_sparse_moe.");
        let mut experts = decoder.experts(prefix, rule, decoder.shape.intermediate);
        experts.router.choice_bias = Some(format!("{prefix}e_score_correction_bias"));
        experts.layout = ExpertLayout::Plain(["w1", "w3", "w2"]);
        Some(experts)
    })?;
    spec.drafter.shape.intermediate = 3 * spec.hidden;
    Ok(spec)
}
