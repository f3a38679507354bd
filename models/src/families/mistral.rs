//! Mistral: Llama with a sliding window and no biases.

use super::decoder::sliding_window;
use super::{Config, Decoder, Family};
use crate::spec::ModelSpec;

pub(super) const FAMILY: Family = Family { model_types: &["mistral"], describe, drafter: |_| {} };

fn describe(config: Config<'_>) -> Result<ModelSpec, String> {
    Ok(Decoder::read(config, None)?.with_attention(sliding_window(config)?))
}
