//! The learning rate over a run.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The share of the steps after the warm-up over which `wsd` decays.
const WSD_DECAY: f64 = 0.2;

/// What the rate does after its linear warm-up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Schedule {
    /// Half a cosine, down to zero.
    Cosine,
    /// Nothing.
    Constant,
    /// A line down to zero.
    Linear,
    /// Nothing until the last fifth, then a line down to zero.
    Wsd,
}

impl Schedule {
    /// The share of the peak rate at `step` (from 1) of `steps`, of which the share `warmup` rises. Never zero, so
    /// that no step is wasted.
    pub fn factor(self, step: u64, steps: u64, warmup: f64) -> f64 {
        let step = step as f64;
        let rising = (warmup * steps as f64).round();
        if step <= rising {
            return step / rising;
        }
        let done = (step - 1.0 - rising) / (steps as f64 - rising);
        match self {
            Self::Cosine => 0.5 + 0.5 * (std::f64::consts::PI * done).cos(),
            Self::Constant => 1.0,
            Self::Linear => 1.0 - done,
            Self::Wsd => ((1.0 - done) / WSD_DECAY).min(1.0),
        }
    }
}
