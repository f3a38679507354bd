//! Qwen3's mixtures of experts.

use std::num::NonZeroUsize;

use super::decoder::sliding_window;
use super::{Biases, Config, Decoder, Family, mixture, qwen2};
use crate::keys::{flag, optional, required};
use crate::layers::ExpertsSpec;
use crate::spec::ModelSpec;

pub(super) const FAMILY: Family = Family { model_types: &["qwen3_moe"], describe, drafter: |_| {} };

fn describe(config: Config<'_>) -> Result<ModelSpec, String> {
    let decoder =
        Decoder { biases: Biases::of_attention(config)?, qk_norm: true, ..Decoder::read_mixture(config, None)? };
    let window = if flag(config.text, "use_sliding_window")? { sliding_window(config)? } else { None };
    let mut spec = with_experts(decoder.with_attention(window), &decoder, config, None)?;
    spec.drafter.mask_token = Some(qwen2::MASK_TOKEN);
    Ok(spec)
}

/// Gives the layers experts as the config says, perhaps with a gated shared one of this width.
pub(super) fn with_experts(
    spec: ModelSpec,
    decoder: &Decoder,
    config: Config<'_>,
    shared_width: Option<usize>,
) -> Result<ModelSpec, String> {
    let mut rule = mixture::router(config.text, "num_experts", "num_experts_per_tok")?;
    rule.normalises = flag(config.text, "norm_topk_prob")?;
    let width = required(config.text, "moe_intermediate_size")?;
    let dense: Vec<usize> = optional(config.text, "mlp_only_layers")?.unwrap_or_default();
    let step = optional::<NonZeroUsize>(config.text, "decoder_sparse_step")?.map_or(1, usize::from);
    spec.with_experts(rule, |layer| {
        let prefix = &format!("layers.{layer}.mlp.");
        (!dense.contains(&layer) && (layer + 1).is_multiple_of(step)).then(|| ExpertsSpec {
            shared: shared_width.map(|width| decoder.mlp(&format!("{prefix}shared_expert."), width)),
            shared_gate: shared_width.map(|_| format!("{prefix}shared_expert_gate.weight")),
            ..decoder.experts(prefix, rule, width)
        })
    })
}
