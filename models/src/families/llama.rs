//! Llama, and the many models that keep its `model_type`.

use super::{Biases, Config, Decoder, Family};
use crate::keys::flag;
use crate::spec::ModelSpec;

pub(super) const FAMILY: Family = Family { model_types: &["llama"], describe, drafter: |_| {} };

pub(super) fn describe(config: Config<'_>) -> Result<ModelSpec, String> {
    let decoder = Decoder::read(config, None)?;
    let biases = Biases { mlp: flag(config.text, "mlp_bias")?, ..Biases::of_attention(config)? };
    Ok(Decoder { biases, ..decoder }.with_attention(None))
}
