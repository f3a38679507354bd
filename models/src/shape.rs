//! The sizes in any `config.json`, a target's or a drafter's, and the checked reading of its keys.

use serde::Deserialize;
use serde_json::Value;

/// No size in a config may pass this, so that products of two or three cannot overflow.
const LARGEST_SIZE: usize = 1 << 20;
pub(crate) const MOST_LAYERS: usize = 1024;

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
        let (hidden, heads) = (required(config, "hidden_size")?, required(config, "num_attention_heads")?);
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

pub(crate) fn optional<'a, T: Deserialize<'a>>(config: &'a Value, key: &str) -> Result<Option<T>, String> {
    Option::deserialize(&config[key]).map_err(|error| format!("{key}: {error}"))
}

pub(crate) fn size(config: &Value, key: &str) -> Result<Option<usize>, String> {
    match optional(config, key)? {
        Some(size) if !(1..=LARGEST_SIZE).contains(&size) => {
            Err(format!("{key} is {size}, outside 1 to {LARGEST_SIZE}"))
        }
        size => Ok(size),
    }
}

pub(crate) fn required(config: &Value, key: &str) -> Result<usize, String> {
    size(config, key)?.ok_or_else(|| format!("{key} is missing"))
}

/// The token ids under a key that holds one, a list or none.
pub(crate) fn token_ids(config: &Value, key: &str) -> Vec<u32> {
    let values = config[key].as_array().map_or(std::slice::from_ref(&config[key]), Vec::as_slice);
    values.iter().filter_map(|id| id.as_u64()?.try_into().ok()).collect()
}
