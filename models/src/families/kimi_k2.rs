//! Kimi K2, and K2.5 with its vision tower: DeepSeek-V3's layers.

use super::{Config, Family, deepseek_v3};
use crate::spec::ModelSpec;

pub(super) const FAMILY: Family = Family { model_types: &["kimi_k2", "kimi_k25"], describe, drafter: |_| {} };

fn describe(config: Config<'_>) -> Result<ModelSpec, String> {
    let mut spec = deepseek_v3::describe(config)?;
    spec.drafter.taps = 6;
    spec.drafter.mask_token = Some(163_838);
    Ok(spec)
}
