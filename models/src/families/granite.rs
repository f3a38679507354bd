//! Granite: Llama with multipliers on the embedding, each residual branch, the attention scores and the logits.

use super::{Config, Family, llama};
use crate::keys::positive;
use crate::layers::{FeedForwardSpec, MixerSpec};
use crate::spec::ModelSpec;

/// SGLang's class for it captures no hidden states.
pub(super) const FAMILY: Family =
    Family { model_types: &["granite"], describe, drafter: |defaults| defaults.sglang_serves = false };

fn describe(config: Config<'_>) -> Result<ModelSpec, String> {
    let mut spec = llama::describe(config)?;
    let mut multiplier = |key: &str| {
        positive(config.text, key, 1.0).inspect(|value| _ = spec.identity.insert(key.into(), value.to_string().into()))
    };
    let embedding = multiplier("embedding_multiplier")?;
    let residual = multiplier("residual_multiplier")?;
    let scores = multiplier("attention_multiplier")?;
    spec.logits.scale = multiplier("logits_scaling")?.recip();
    for layer in &mut spec.layers {
        if let MixerSpec::Attention(attention) = &mut layer.mixer {
            attention.scale = scores;
            attention.output.scale = residual;
        }
        if let FeedForwardSpec::Mlp(mlp) = &mut layer.feed_forward {
            mlp.down.scale = residual;
        }
    }
    Ok(ModelSpec { embedding_scale: embedding, ..spec })
}
