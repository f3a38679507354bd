//! DeepSeek-V3: latent attention, and experts under a sigmoid router with a shared one that has no gate.

use serde_json::{Value, json};

use super::{Config, Decoder, Family, mixture};
use crate::Shape;
use crate::keys::{LARGEST_SIZE, flag, only, optional, positive, required, size};
use crate::layers::{LatentAttentionSpec, LinearSpec, MixerSpec, NormSpec, rope_keys};
use crate::spec::ModelSpec;
use crate::weights::Part;

pub(super) const FAMILY: Family = Family { model_types: &["deepseek_v3"], describe, drafter: |_| {} };

/// Of the latents' norms, whatever the config says.
const LATENT_EPS: f32 = 1e-6;

pub(super) fn describe(config: Config<'_>) -> Result<ModelSpec, String> {
    let defaults = json!({"routed_scaling_factor": 2.5, "n_group": 8, "topk_group": 4, "first_k_dense_replace": 3});
    latent(config, defaults, None)
}

/// A model of this kind whose config class has other `defaults`.
pub(super) fn latent(config: Config<'_>, defaults: Value, index_topk: Option<usize>) -> Result<ModelSpec, String> {
    let mut text = config.or_defaults(defaults);
    only(&text, json!({"num_key_value_heads": text["num_attention_heads"], "mlp_bias": false}))?;
    only(&rope_keys(&text).into(), json!({"partial_rotary_factor": 1}))?;
    text["head_dim"] = required(&text, "qk_rope_head_dim")?.into();
    let config = Config { text: &text, ..config };
    let decoder = &Decoder::read_mixture(config, None)?;
    let mixer =
        |layer| Ok(MixerSpec::LatentAttention(LatentAttentionSpec { index_topk, ..attention(decoder, &text, layer)? }));
    let mut spec = decoder.with_mixers((0..decoder.layers).map(mixer).collect::<Result<_, String>>()?);
    spec.identity.insert("rope_interleave".into(), (text["rope_interleave"] != false).into());
    let heads = if spec.hidden > 4096 { 64 } else { 32 };
    spec.drafter.shape = Shape { heads, kv_heads: 8, head_dim: 128, ..spec.drafter.shape };
    with_experts(spec, decoder, &text)
}

fn attention(decoder: &Decoder, config: &Value, layer: usize) -> Result<LatentAttentionSpec, String> {
    let Shape { hidden, heads, head_dim: rotary, .. } = decoder.shape;
    let [plain_dim, value_dim, rank] =
        ["qk_nope_head_dim", "v_head_dim", "kv_lora_rank"].map(|key| required(config, key));
    let [plain_dim, value_dim, rank] = [plain_dim?, value_dim?, rank?];
    let head_dim = plain_dim + rotary;
    if !(heads * head_dim).is_multiple_of(16) || heads * (head_dim + value_dim) > LARGEST_SIZE {
        return Err(format!(
            "{heads} heads of {head_dim} must together be a multiple of 16, and at most {LARGEST_SIZE}"
        ));
    }
    only(config, json!({"attention_bias": false}))?;
    let query_rank = size(config, "q_lora_rank")?;
    let prefix = &format!("layers.{layer}.self_attn.");
    let stored = |module: &str, height| Part::whole(format!("{prefix}{module}.weight"), height);
    let linear = |parts, inputs| LinearSpec { parts, biases: Vec::new(), inputs, scale: 1.0 };
    let norm = |module: &str, width| NormSpec { eps: LATENT_EPS, ..decoder.norm(format!("{prefix}{module}"), width) };
    // Stored, the rotary dimensions come last, and unless the config says otherwise their pairs are neighbours.
    let rotary_first = |matrix: &Part, first: usize, others: usize| {
        let rotated = matrix.rows(first + others..first + others + rotary);
        let halves = if config["rope_interleave"] == false { vec![rotated] } else { rotated.deinterleaved().into() };
        [halves, vec![matrix.rows(first..first + others)]].concat()
    };
    let mut compress = rotary_first(&stored("kv_a_proj_with_mqa", rank + rotary), 0, rank);
    compress.extend(query_rank.map(|rank| stored("q_a_proj", rank)));
    let queries = stored(if query_rank.is_some() { "q_b_proj" } else { "q_proj" }, heads * head_dim);
    let queries = (0..heads).flat_map(|head| rotary_first(&queries, head * head_dim, plain_dim));
    Ok(LatentAttentionSpec {
        heads,
        plain_dim,
        value_dim,
        scale: (head_dim as f32).sqrt().recip() * decoder.rope.rope.score_scale(),
        rope: decoder.rope.clone(),
        compress: linear(compress, hidden),
        latent_norm: norm("kv_a_layernorm", rank),
        query_norm: query_rank.map(|rank| norm("q_a_layernorm", rank)),
        queries: linear(queries.collect(), query_rank.unwrap_or(hidden)),
        expansion: format!("{prefix}kv_b_proj.weight"),
        output: linear(vec![stored("o_proj", hidden)], heads * value_dim),
        index_topk: None,
    })
}

/// Gives all layers experts but the first few, or those that `mlp_layer_types` says.
pub(super) fn with_experts(spec: ModelSpec, decoder: &Decoder, config: &Value) -> Result<ModelSpec, String> {
    only(config, json!({"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}))?;
    let mut rule = mixture::router(config, "n_routed_experts", "num_experts_per_tok")?;
    rule.sigmoid = true;
    rule.normalises = config.get("norm_topk_prob").is_none() || flag(config, "norm_topk_prob")?;
    rule.scale = positive(config, "routed_scaling_factor", 1.0)?;
    rule.groups = size(config, "n_group")?.unwrap_or(1);
    rule.kept_groups = size(config, "topk_group")?.unwrap_or(1);
    let width = required(config, "moe_intermediate_size")?;
    let shared = if config["n_shared_experts"] == 0 { 0 } else { size(config, "n_shared_experts")?.unwrap_or(1) };
    let dense = optional(config, "first_k_dense_replace")?.unwrap_or(1);
    let implied = || (0..decoder.layers).map(|layer| if layer < dense { "dense" } else { "sparse" }).collect();
    let types: Vec<_> = optional(config, "mlp_layer_types")?.unwrap_or_else(implied);
    if types.len() != decoder.layers || types.iter().any(|name| !["dense", "sparse"].contains(name)) {
        return Err(format!("mlp_layer_types must say dense or sparse for each of the {} layers", decoder.layers));
    }
    spec.with_experts(rule, |layer| {
        let prefix = &format!("layers.{layer}.mlp.");
        let mut experts = decoder.experts(prefix, rule, width);
        experts.router.choice_bias = Some(format!("{prefix}gate.e_score_correction_bias"));
        experts.shared = (shared > 0).then(|| decoder.mlp(&format!("{prefix}shared_experts."), shared * width));
        (types[layer] == "sparse").then_some(experts)
    })
}
