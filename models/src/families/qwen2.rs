//! Qwen2 and Qwen2.5: biases on queries, keys and values, and later layers that may slide.

use super::decoder::{Biases, sliding_window};
use super::{Config, Decoder, Family};
use crate::keys::optional;
use crate::layers::MixerSpec;
use crate::spec::{DrafterDefaults, ModelSpec};

pub(super) const FAMILY: Family = Family { model_types: &["qwen2"], describe, drafter };

/// The first row of the embedding that the tokenizer does not have.
pub(super) const MASK_TOKEN: u32 = 151_669;

fn describe(config: Config<'_>) -> Result<ModelSpec, String> {
    let decoder = Decoder { biases: Biases { qkv: true, ..Biases::default() }, ..Decoder::read(config, None)? };
    with_layer_types(&decoder, config)
}

fn drafter(defaults: &mut DrafterDefaults) {
    defaults.mask_token = Some(MASK_TOKEN);
    defaults.sglang_serves = false;
}

/// The model whose layers slide as the config says.
pub(super) fn with_layer_types(decoder: &Decoder, config: Config<'_>) -> Result<ModelSpec, String> {
    let types = layer_types(decoder, config, |_| None)?;
    let mixer = |(layer, name)| Ok(MixerSpec::Attention(decoder.attention(layer, window_of(name, config)?)));
    Ok(decoder.with_mixers(types.into_iter().enumerate().map(mixer).collect::<Result<_, String>>()?))
}

/// `layer_types`, or else for each layer what `implied` or `max_window_layers` makes it.
pub(super) fn layer_types<'a>(
    decoder: &Decoder,
    config: Config<'a>,
    implied: impl Fn(usize) -> Option<&'a str>,
) -> Result<Vec<&'a str>, String> {
    let first_sliding = optional(config.text, "max_window_layers")?.unwrap_or(28);
    let usual = |layer| if layer >= first_sliding { "sliding_attention" } else { "full_attention" };
    let all_implied = || (0..decoder.layers).map(|layer| implied(layer).unwrap_or(usual(layer))).collect();
    let types: Vec<_> = optional(config.text, "layer_types")?.unwrap_or_else(all_implied);
    if types.len() != decoder.layers {
        return Err(format!("layer_types has {} entries for {} layers", types.len(), decoder.layers));
    }
    Ok(types)
}

/// The window of an attention layer of this type. None slides without `use_sliding_window`.
pub(super) fn window_of(layer_type: &str, config: Config<'_>) -> Result<Option<usize>, String> {
    if slides(layer_type)? && config.text["use_sliding_window"] == true { sliding_window(config) } else { Ok(None) }
}

/// Whether an attention layer of this type has a window.
pub(super) fn slides(layer_type: &str) -> Result<bool, String> {
    match layer_type {
        "sliding_attention" => Ok(true),
        "full_attention" => Ok(false),
        other => Err(format!("the layer type {other:?} is not supported")),
    }
}
