//! Granite: Llama with multipliers on the embedding, each residual branch, the attention scores and the logits.

use super::{Config, Family, llama};
use crate::keys::optional;
use crate::layers::{FeedForwardSpec, MixerSpec};
use crate::spec::ModelSpec;

/// SGLang's class for it captures no hidden states.
pub(super) const FAMILY: Family =
    Family { model_types: &["granite"], describe, drafter: |defaults| defaults.sglang_serves = false };

fn describe(config: Config<'_>) -> Result<ModelSpec, String> {
    let mut spec = llama::describe(config)?;
    let mut multiplier = |key: &str| {
        let value: f32 = optional(config.text, key)?.unwrap_or(1.0);
        spec.identity.insert(key.into(), value.to_string().into());
        if value > 0.0 && value.is_finite() { Ok(value) } else { Err(format!("{key} is {value}, but must be above 0")) }
    };
    let embedding = multiplier("embedding_multiplier")?;
    let residual = multiplier("residual_multiplier")?;
    let scores = multiplier("attention_multiplier")?;
    let logits = multiplier("logits_scaling")?.recip();
    for layer in &mut spec.layers {
        if let MixerSpec::Attention(attention) = &mut layer.mixer {
            attention.scale = scores;
            attention.output.scale = residual;
        }
        let FeedForwardSpec::Mlp(mlp) = &mut layer.feed_forward;
        mlp.down.scale = residual;
    }
    Ok(ModelSpec { embedding_scale: embedding, logit_scale: logits, ..spec })
}
