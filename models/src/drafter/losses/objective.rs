//! The choices that define a run's loss.

use dflash_kernels::ops::Blend;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// What a slot should predict.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Loss {
    /// The row's own token, by cross-entropy.
    #[default]
    Ce,
    /// The target's likeliest token there.
    TargetArgmax,
    /// The target's whole distribution there, by KL divergence.
    Kl,
}

impl Loss {
    /// Whether the features must end with the target's final hidden state.
    pub fn distils(self) -> bool {
        self != Self::Ce
    }
}

/// Every loss of a slot's logits, of which [`Loss`] has the first three.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum TokenLoss {
    /// The cross-entropy of the row's own token.
    Ce,
    /// That of the target's likeliest token there.
    TargetArgmax,
    /// The KL divergence from the target's distribution.
    Kl,
    /// The total variation distance to it, which is 1 less the acceptance rate.
    Tv,
    /// KL divergence that gives way to total variation as the acceptance rate grows.
    Lk,
    /// DSpark's: 0.1 of the row's cross-entropy and 0.9 of the L1 distance to the target's distribution.
    CeL1,
}

impl From<Loss> for TokenLoss {
    fn from(loss: Loss) -> Self {
        match loss {
            Loss::Ce => Self::Ce,
            Loss::TargetArgmax => Self::TargetArgmax,
            Loss::Kl => Self::Kl,
        }
    }
}

impl TokenLoss {
    /// Whether it needs the target's final hidden state.
    pub fn distils(self) -> bool {
        self != Self::Ce
    }

    /// Whether the labels are the target's likeliest tokens, and not the row's.
    pub(crate) fn relabels(self) -> bool {
        !matches!(self, Self::Ce | Self::CeL1)
    }

    /// Whether it has a term in the target's whole distribution.
    pub(crate) fn is_soft(self) -> bool {
        !matches!(self, Self::Ce | Self::TargetArgmax)
    }

    pub(crate) fn blend(self) -> Blend {
        match self {
            Self::Ce | Self::TargetArgmax => Blend::new(1.0, 0.0, 0.0),
            Self::Kl => Blend::new(0.0, 1.0, 0.0),
            Self::Tv => Blend::new(0.0, 0.0, 1.0),
            Self::Lk => Blend::lk(3.0),
            // The L1 distance is twice the total variation.
            Self::CeL1 => Blend::new(0.1, 0.0, 1.8),
        }
    }
}

/// What a slot weighs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Weighting {
    /// `exp(-(k - 1) / gamma)` for slot `k`. The loss is a mean over those weights.
    #[default]
    Decay,
    /// D-PACE: what the slot adds to the expected acceptance length. The loss is a mean over rows.
    Dpace,
}

/// All that defines the loss.
#[derive(Clone, Copy, Debug)]
pub struct Objective {
    /// The labels, unless the drafter has a loss [of its own](crate::drafter::Drafter::with_loss).
    pub loss: Loss,
    /// The weights.
    pub weighting: Weighting,
    /// For [`Weighting::Decay`].
    pub gamma: f64,
}

impl Objective {
    /// The weight of a block's slot as it is known before scoring. D-PACE's follow from the scores.
    pub(super) fn prior_weight(&self, slot: usize) -> f32 {
        match self.weighting {
            Weighting::Decay => ((1.0 - slot as f64) / self.gamma).exp() as f32,
            Weighting::Dpace => 1.0,
        }
    }
}

/// The decay of the slots' weights that suits a block size.
pub fn default_gamma(block_size: usize) -> f64 {
    let size = block_size as f64;
    match block_size {
        ..=10 => size / 2.0,
        11..=16 => 5.0 + (size - 10.0) / 3.0,
        _ => 7.0 * size / 16.0,
    }
}
