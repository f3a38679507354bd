//! The drafter architectures, a file each: what they add to the backbone, and how they turn it into tokens.

mod kind;

use std::fmt::Debug;
use std::ops::Range;
use std::sync::Arc;

use dflash_kernels::Tensor;
use dflash_kernels::ops::Runs;
pub use kind::ArchitectureKind;
use serde_json::{Map, Value};

use super::backbone::{Pointwise, Sublayer};
use super::blocks::Pass;
use super::parameters::{Gradients, ParameterTable, Weights};
use crate::workspace::Workspace;
use crate::{Result, Shape};

register!(ARCHITECTURES: Registration = REGISTRATION in [
    dflash,
    pub(super) dflash2,
]);

/// An architecture before it has sizes.
struct Registration {
    /// As `architecture:` gives it.
    name: &'static str,
    /// As `architectures` in a `config.json` gives it.
    class: &'static str,
    /// The keys that it adds to `dflash_config`.
    keys: &'static [&'static str],
    /// With its usual sizes.
    usual: fn() -> Arc<dyn Architecture>,
    /// With those of a `config.json`.
    read: fn(&Value) -> Result<Arc<dyn Architecture>, String>,
}

/// A drafter architecture with its sizes.
pub(crate) trait Architecture: Debug + Send + Sync {
    fn kind(&self) -> ArchitectureKind;

    /// Its entries in `dflash_config`.
    fn config(&self) -> Map<String, Value> {
        Map::new()
    }

    /// Refuses a backbone that its sizes do not suit.
    fn check(&self, _shape: &Shape) -> Result<(), String> {
        Ok(())
    }

    /// Declares what it puts around a layer's attention or MLP, for a `module` such as `layers.0.mlp`.
    fn sublayer(&self, _table: &mut ParameterTable, _module: &str, _shape: &Shape) -> Box<dyn Sublayer> {
        Box::new(Pointwise)
    }

    /// Declares what follows the backbone.
    fn head(&self, table: &mut ParameterTable, shape: &Shape) -> Box<dyn DraftHead>;
}

/// The slots after the backbone's final norm.
#[derive(Clone, Copy)]
pub(crate) struct HeadInput<'a> {
    pub(crate) normed: &'a Tensor,
    pub(crate) weights: &'a Weights,
    pub(crate) work: Workspace<'a>,
}

/// The blocks of a decoding pass.
#[derive(Clone, Copy)]
pub(crate) struct Draft<'a> {
    /// The LM head's logits of every slot.
    pub(crate) logits: &'a Tensor,
    pub(crate) runs: &'a Runs,
    /// The slots' input tokens, of which each block's first is its anchor.
    pub(crate) ids: &'a Tensor,
    pub(crate) seeds: &'a Tensor,
    /// Receives a token for each slot.
    pub(crate) out: &'a Tensor,
}

/// Some of the counted slots of a training pass.
#[derive(Clone)]
pub(crate) struct Chunk {
    /// Which of them.
    pub(crate) slots: Range<usize>,
    /// The LM head's logits, which scoring replaces by their gradient.
    pub(crate) logits: Tensor,
    pub(crate) labels: Tensor,
    pub(crate) weights: Tensor,
    pub(crate) outcomes: Tensor,
}

/// What an architecture does with the backbone's slots and their logits.
pub(crate) trait DraftHead: Send + Sync {
    /// Starts the loss of a pass, whose counted slots are the input.
    fn loss<'a>(&'a self, input: HeadInput<'a>, pass: &Pass) -> Result<Box<dyn HeadLoss + 'a>>;

    /// Chooses the tokens of a draft.
    fn choose(&self, input: HeadInput<'_>, draft: Draft<'_>) -> Result<()>;
}

/// A draft head's part in the loss of one pass.
pub(crate) trait HeadLoss {
    /// Scores a chunk. `token_loss` does so by the run's own loss, and the head may act before it and after.
    fn score(&self, _chunk: &Chunk, token_loss: &dyn Fn() -> Result<()>) -> Result<()> {
        token_loss()
    }

    /// Whether [`HeadLoss::score`] adds to the gradient of the logits, which otherwise need never be stored unrounded.
    fn adds_to_gradient(&self) -> bool {
        true
    }

    /// Adds to its own gradients and to `d_normed`, once every chunk is scored and the slots' weights are final.
    fn backward(&self, _slot_weights: &Tensor, _d_normed: &Tensor, _gradients: &Gradients) -> Result<()> {
        Ok(())
    }
}
