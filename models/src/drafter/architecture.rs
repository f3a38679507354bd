//! Plain DFlash or DFlash2, and the keys of `config.json` that say which.

use dflash_kernels::ops::{Convolution, TopK};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::Shape;
use crate::shape::required;

/// The kinds of drafter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Architecture {
    /// The paper's.
    Dflash,
    /// With convolutions along the block, and a selector that chooses each token given the one before.
    Dflash2,
}

impl Architecture {
    /// Its name under `architectures`.
    pub(super) fn class(self) -> &'static str {
        match self {
            Self::Dflash => "DFlashDraftModel",
            Self::Dflash2 => "DFlash2DraftModel",
        }
    }

    /// The one that a config names first.
    pub(super) fn of(config: &Value) -> Option<Self> {
        [Self::Dflash, Self::Dflash2].into_iter().find(|known| config["architectures"][0] == known.class())
    }
}

/// The sizes of what DFlash2 adds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dflash2 {
    /// The channels that share a value of a dynamic kernel.
    pub conv_group_size: usize,
    /// The width of the codebooks.
    pub selector_rank: usize,
    /// The candidates of a slot.
    pub selector_top_k: usize,
}

impl Default for Dflash2 {
    fn default() -> Self {
        Self { conv_group_size: 16, selector_rank: 256, selector_top_k: 16 }
    }
}

impl Dflash2 {
    /// Its keys in `dflash_config`.
    pub(super) const KEYS: [&str; 4] = ["conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k"];

    /// As in z-lab's code, a key that `dflash_config` lacks may stand at the top.
    pub(super) fn from_json(config: &Value) -> Result<Self, String> {
        let own = &config["dflash_config"];
        let [taps, conv_group_size, selector_rank, selector_top_k] =
            Self::KEYS.map(|key| required(if own[key].is_null() { config } else { own }, key));
        if taps.clone()? != Convolution::TAPS {
            return Err(format!("only a conv_kernel_size of {} is supported, not {}", Convolution::TAPS, taps?));
        }
        Ok(Self { conv_group_size: conv_group_size?, selector_rank: selector_rank?, selector_top_k: selector_top_k? })
    }

    pub(super) fn write(self, config: &mut Value) {
        let values = [Convolution::TAPS, self.conv_group_size, self.selector_rank, self.selector_top_k];
        Self::KEYS.into_iter().zip(values).for_each(|(key, value)| config["dflash_config"][key] = json!(value));
    }

    pub(super) fn check(self, Shape { hidden, vocabulary, .. }: Shape) -> Result<(), String> {
        let (Self { conv_group_size, selector_top_k, .. }, most) = (self, TopK::MOST.min(vocabulary));
        if !hidden.is_multiple_of(conv_group_size) {
            return Err(format!("DFlash2's conv_group_size {conv_group_size} must divide the hidden size {hidden}"));
        }
        if selector_top_k > most {
            return Err(format!("DFlash2's selector_top_k can be {most} at most, not {selector_top_k}"));
        }
        Ok(())
    }
}
