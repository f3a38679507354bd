//! GLM-4.5 to 4.7: DeepSeek-V3's experts, and ordinary attention with half of each head rotated.

use serde_json::json;

use super::{Biases, Config, Decoder, Family, deepseek_v3};
use crate::keys::flag;
use crate::spec::ModelSpec;

/// SGLang's class for it captures no hidden states.
pub(super) const FAMILY: Family =
    Family { model_types: &["glm4_moe"], describe, drafter: |defaults| defaults.sglang_serves = false };

fn describe(config: Config<'_>) -> Result<ModelSpec, String> {
    let config = Config { text: &config.or_defaults(json!({"rms_norm_eps": 1e-5})), ..config };
    let decoder = Decoder {
        biases: Biases { qkv: flag(config.text, "attention_bias")?, ..Biases::default() },
        qk_norm: flag(config.text, "use_qk_norm")?,
        ..Decoder::read_mixture(config, None)?.partly_rotated(config, 0.5)?
    };
    deepseek_v3::with_experts(decoder.with_attention(None), &decoder, config.text)
}
