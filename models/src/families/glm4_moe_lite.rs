//! GLM-4.7-Flash: DeepSeek-V3's layers.

use serde_json::json;

use super::{Config, Family, deepseek_v3};
use crate::spec::ModelSpec;

pub(super) const FAMILY: Family = Family { model_types: &["glm4_moe_lite"], describe, drafter: |_| {} };

fn describe(config: Config<'_>) -> Result<ModelSpec, String> {
    deepseek_v3::latent(config, json!({"routed_scaling_factor": 1.8, "rms_norm_eps": 1e-5}), None)
}
