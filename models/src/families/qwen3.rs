//! Qwen3: a norm on each head of the queries and keys.

use super::{Biases, Config, Decoder, Family, qwen2};
use crate::spec::ModelSpec;

pub(super) const FAMILY: Family =
    Family { model_types: &["qwen3"], describe, drafter: |defaults| defaults.mask_token = Some(qwen2::MASK_TOKEN) };

fn describe(config: Config<'_>) -> Result<ModelSpec, String> {
    let decoder = Decoder::read(config, Some(128))?;
    qwen2::with_layer_types(&Decoder { biases: Biases::of_attention(config)?, qk_norm: true, ..decoder }, config)
}
