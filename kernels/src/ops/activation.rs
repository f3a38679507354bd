//! The activations of gated MLPs.

use crate::cpu::sigmoid;

/// How a gated MLP joins its two projections.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Activation {
    /// `silu(gate) up`.
    SwiGlu,
    /// `gelu(gate) up`, with GELU's tanh approximation.
    GeGlu,
    /// `g sigmoid(1.702 g) (u + 1)`, where `g` is the gate up to this limit and `u` is `up` within it.
    ClampedSwiGlu(f32),
}

impl Activation {
    #[inline(always)]
    pub(super) fn apply(self, gate: f32, up: f32) -> f32 {
        match self {
            Self::SwiGlu => gate * sigmoid(gate) * up,
            Self::GeGlu => gate * sigmoid(1.595_769_2 * gate * (1.0 + 0.044_715 * gate * gate)) * up,
            Self::ClampedSwiGlu(limit) => {
                let gate = gate.min(limit);
                gate * sigmoid(1.702 * gate) * (up.min(limit).max(-limit) + 1.0)
            }
        }
    }

    /// `ACTIVATION` in `activation.cuh`.
    pub(super) fn code(self) -> usize {
        match self {
            Self::SwiGlu => 1,
            Self::GeGlu => 2,
            Self::ClampedSwiGlu(_) => 3,
        }
    }

    pub(super) fn limit(self) -> f32 {
        if let Self::ClampedSwiGlu(limit) = self { limit } else { 0.0 }
    }
}
