//! GLM-5: DeepSeek-V3's layers, on rows so short that its indexer keeps every key.

use serde_json::json;

use super::{Config, Family, deepseek_v3};
use crate::keys::{only, size};
use crate::spec::ModelSpec;

pub(super) const FAMILY: Family = Family { model_types: &["glm_moe_dsa"], describe, drafter: |_| {} };

fn describe(config: Config<'_>) -> Result<ModelSpec, String> {
    only(config.text, json!({"rope_interleave": true}))?;
    let defaults = json!({"routed_scaling_factor": 2.5, "rms_norm_eps": 1e-5, "first_k_dense_replace": 3});
    let mut spec = deepseek_v3::latent(config, defaults, size(config.text, "index_topk")?.or(Some(2048)))?;
    spec.drafter.mask_token = Some(154_856);
    Ok(spec)
}
