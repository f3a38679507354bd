//! The choices that define a run's loss.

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
    /// The labels.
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
