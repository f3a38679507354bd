//! Qwen3.5's and Qwen3.6's mixtures of experts: every layer has them, and a gated shared one.

use serde_json::json;

use super::{Config, Decoder, Family, qwen3_5, qwen3_moe};
use crate::keys::{only, required};
use crate::spec::ModelSpec;

pub(super) const FAMILY: Family =
    Family { model_types: &["qwen3_5_moe", "qwen3_5_moe_text"], describe, drafter: |_| {} };

fn describe(config: Config<'_>) -> Result<ModelSpec, String> {
    let fixed = json!({"norm_topk_prob": true, "mlp_only_layers": [], "decoder_sparse_step": 1});
    only(config.text, fixed.clone())?;
    let mut text = config.or_defaults(fixed);
    // No layer has a dense MLP, so this is the width of the drafter's.
    text["intermediate_size"] = (3 * required(&text, "hidden_size")?).into();
    let config = Config { text: &text, ..config };
    let decoder = &qwen3_5::with_own_norms(Decoder::read_mixture(config, Some(256))?, config)?;
    let shared = required(&text, "shared_expert_intermediate_size")?;
    let mut spec = qwen3_moe::with_experts(qwen3_5::hybrid(decoder, config)?, decoder, config, Some(shared))?;
    qwen3_5::drafter(&mut spec.drafter);
    Ok(spec)
}
