//! Mistral: Llama with a sliding window, in all layers or in those listed, and no biases.

use super::decoder::sliding_window;
use super::qwen2::{layer_types, slides};
use super::{Config, Decoder, Family};
use crate::layers::MixerSpec;
use crate::spec::ModelSpec;

pub(super) const FAMILY: Family = Family { model_types: &["mistral"], describe, drafter: |_| {} };

fn describe(config: Config<'_>) -> Result<ModelSpec, String> {
    let decoder = Decoder::read(config, None)?;
    let window = sliding_window(config)?;
    let types = layer_types(&decoder, config, |_| Some("sliding_attention"))?;
    let mixer =
        |(layer, name)| Ok(MixerSpec::Attention(decoder.attention(layer, if slides(name)? { window } else { None })));
    Ok(decoder.with_mixers(types.into_iter().enumerate().map(mixer).collect::<Result<_, String>>()?))
}
