//! The sizes of a dense decoder, a target's or a drafter's.

use serde_json::Value;

use crate::keys::{LARGEST_SIZE, optional, required, size};

/// The sizes that a target and a drafter both have.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Shape {
    /// The residual stream's width.
    pub hidden: usize,
    /// The MLP's.
    pub intermediate: usize,
    /// Query heads.
    pub heads: usize,
    /// Key and value heads.
    pub kv_heads: usize,
    /// Dimensions in a head.
    pub head_dim: usize,
    /// Rows of the embedding.
    pub vocabulary: usize,
    /// The longest sequence.
    pub max_positions: usize,
    /// The norms' epsilon.
    pub eps: f32,
}

impl Shape {
    /// Reads the sizes. Without `head_dim` the config gets `usual_head_dim`, or else hidden / heads.
    pub(crate) fn from_config(config: &Value, usual_head_dim: Option<usize>) -> Result<Self, String> {
        let hidden = required(config, "hidden_size")?;
        let heads = required(config, "num_attention_heads")?;
        if let Some(activation) = config["hidden_act"].as_str().filter(|name| !["silu", "swish"].contains(name)) {
            return Err(format!("hidden_act {activation:?} is not supported; only silu is"));
        }
        let shape = Self {
            hidden,
            intermediate: required(config, "intermediate_size")?,
            heads,
            kv_heads: size(config, "num_key_value_heads")?.unwrap_or(heads),
            head_dim: size(config, "head_dim")?.or(usual_head_dim).unwrap_or(hidden / heads),
            vocabulary: required(config, "vocab_size")?,
            max_positions: optional(config, "max_position_embeddings")?.unwrap_or(32768),
            eps: optional(config, "rms_norm_eps")?.unwrap_or(1e-6),
        };
        shape.check().map(|()| shape)
    }

    pub(crate) fn check(&self) -> Result<(), String> {
        let Self { heads, kv_heads, head_dim, .. } = *self;
        if !heads.is_multiple_of(kv_heads) {
            return Err(format!("{heads} query heads cannot share {kv_heads} key-value heads evenly"));
        }
        if head_dim == 0 || head_dim % 2 == 1 || heads * head_dim > LARGEST_SIZE {
            return Err(format!(
                "head_dim is {head_dim}, but must be even and make {heads} heads at most {LARGEST_SIZE} wide"
            ));
        }
        Ok(())
    }

    /// The widths of all queries, and of all keys or values.
    pub fn attention_widths(&self) -> (usize, usize) {
        (self.heads * self.head_dim, self.kv_heads * self.head_dim)
    }
}
