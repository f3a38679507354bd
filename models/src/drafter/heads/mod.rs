//! The drafter architectures, a file each: what they add to the backbone, and how they turn it into tokens.

mod kind;

use std::fmt::Debug;
use std::ops::Range;
use std::sync::Arc;

pub(crate) use dflash::Dflash;
use dflash_kernels::Tensor;
use dflash_kernels::ops::Runs;
pub use kind::ArchitectureKind;
use serde_json::{Map, Value};

use super::TokenLoss;
use super::backbone::{Pointwise, Sublayer};
use super::blocks::Pass;
use super::losses::{ChunkLogits, Shortlist};
use super::parameters::{Gradients, ParameterTable, Weights};
use crate::workspace::Workspace;
use crate::{Result, Shape};

register!(ARCHITECTURES: Registration = REGISTRATION in [
    dflash,
    pub(super) dflash2,
    dspark,
    lilicorr,
]);

/// An architecture before it has sizes.
struct Registration {
    /// As `architecture:` gives it.
    name: &'static str,
    /// As `architectures` in a `config.json` gives it.
    class: &'static str,
    /// What other trainers call it.
    other_classes: &'static [&'static str],
    /// The keys that the servers need in `dflash_config`.
    keys: &'static [&'static str],
    /// Those that they need at the top of the config. They then read the taps and the mask token there too.
    top_keys: &'static [&'static str],
    /// The loss that it was published with.
    loss: TokenLoss,
    /// Whether its head needs the teacher logits, whatever the loss.
    needs_teacher: bool,
    /// Whether its head can learn from the logits of a shortlist.
    takes_shortlist: bool,
    /// With its usual sizes for a backbone and a block size. The flag says that the backbone is already trained, so that
    /// each slot must keep its label.
    usual: fn(&Shape, usize, bool) -> Arc<dyn Architecture>,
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

    /// Those at the top of the config.
    fn top_config(&self) -> Map<String, Value> {
        Map::new()
    }

    /// Its sizes and switches as llama.cpp names them.
    fn gguf_keys(&self) -> Map<String, Value> {
        self.config()
    }

    /// Refuses a backbone or a block size that its sizes do not suit.
    fn check(&self, _shape: &Shape, _block_size: usize) -> Result<(), String> {
        Ok(())
    }

    /// Whether each slot, the anchor's too, predicts the token after its position and not the one at it.
    fn drafts_from_anchor(&self) -> bool {
        false
    }

    /// Whether the shapes of its weights follow from the block size.
    fn weights_fix_block_size(&self) -> bool {
        false
    }

    /// Whether its head reads the context, and not only the slots.
    fn reads_context(&self) -> bool {
        false
    }

    /// What the servers call their way of decoding with it.
    fn method(&self) -> &'static str {
        "dflash"
    }

    /// The name that another trainer stores a tensor under, which the servers do not read.
    fn other_name(&self, _tensor: &str) -> Option<String> {
        None
    }

    /// Declares what it puts around a layer's attention or MLP, for a `module` such as `layers.0.mlp`.
    fn sublayer(&self, _table: &mut ParameterTable, _module: &str, _shape: &Shape) -> Box<dyn Sublayer> {
        Box::new(Pointwise)
    }

    /// Declares what follows the backbone.
    fn head(&self, table: &mut ParameterTable, shape: &Shape) -> Box<dyn DraftHead>;
}

/// The entries of a JSON object.
fn entries(object: Value) -> Map<String, Value> {
    object.as_object().cloned().unwrap_or_default()
}

/// The slots after the backbone's final norm.
#[derive(Clone, Copy)]
pub(crate) struct HeadInput<'a> {
    pub(crate) normed: &'a Tensor,
    /// The target's.
    pub(crate) embedding: &'a Tensor,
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
    /// For a head that reads the context, a row for each token of the KV cache.
    pub(crate) context: Option<&'a Tensor>,
    /// Receives a token for each slot.
    pub(crate) out: &'a Tensor,
}

/// A training pass, as a draft head sees it.
#[derive(Clone, Copy)]
pub(crate) struct HeadPass<'a> {
    pub(crate) pass: &'a Pass,
    /// A row for each of its context's tokens.
    pub(crate) context: &'a Tensor,
    /// In learning, a head that reads the context writes its gradient here.
    pub(crate) d_context: Option<&'a Tensor>,
    /// Set if it is learnt from.
    pub(crate) gradients: Option<&'a Gradients>,
}

/// Where a head allows the counted slots of a pass to be cut into chunks.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Chunking {
    /// Anywhere. D-PACE's weights are then final only after the last chunk, and multiply the slots' gradient.
    Slots,
    /// Between blocks, so that a chunk's weights are final before it is scored.
    Blocks,
    /// Nowhere.
    Never,
}

/// Some of the counted slots of a training pass.
pub(crate) struct Chunk<'a> {
    /// Which of them.
    pub(crate) slots: Range<usize>,
    /// The LM head's logits, which scoring replaces by their gradient.
    pub(crate) logits: Tensor,
    /// Set if their columns are not the whole vocabulary.
    pub(crate) shortlist: Option<&'a Shortlist>,
    /// As columns of the logits.
    pub(crate) labels: Tensor,
    pub(crate) weights: Tensor,
    pub(crate) outcomes: Tensor,
    pub(crate) overlaps: Tensor,
    /// Set where the loss or the head needs it.
    pub(crate) teacher: Option<ChunkLogits>,
}

/// All counted slots of a training pass, once they are scored.
#[derive(Clone, Copy)]
pub(crate) struct Scored<'a> {
    pub(crate) weights: &'a Tensor,
    pub(crate) outcomes: &'a Tensor,
    /// Each one's overlap with what its loss aims at. A head that allows [`Chunking::Slots`] cannot count on them.
    pub(crate) overlaps: &'a Tensor,
}

/// Scores a chunk by the run's own loss. It takes the gradient that the head's terms give each slot's logsumexp.
pub(crate) type ScoreTokens<'a> = &'a dyn Fn(Option<&Tensor>) -> Result<()>;

/// What an architecture does with the backbone's slots and their logits.
pub(crate) trait DraftHead: Send + Sync {
    fn chunking(&self) -> Chunking {
        Chunking::Slots
    }

    /// Starts the loss of a pass, whose counted slots are the input.
    fn loss<'a>(&'a self, input: HeadInput<'a>, of: HeadPass<'a>) -> Result<Box<dyn HeadLoss + 'a>>;

    /// Chooses the tokens of a draft.
    fn choose(&self, input: HeadInput<'_>, draft: Draft<'_>) -> Result<()>;
}

/// A draft head's part in the loss of one pass.
pub(crate) trait HeadLoss {
    /// Adds to the LM head's logits of some slots, before anything reads them.
    fn add_bias(&self, _slots: Range<usize>, _logits: &Tensor) -> Result<()> {
        Ok(())
    }

    /// Scores a chunk. The head may act before `token_loss` and after.
    fn score(&self, _chunk: &Chunk<'_>, token_loss: ScoreTokens<'_>) -> Result<()> {
        token_loss(None)
    }

    /// Whether it touches the logits or their gradient, which otherwise need never be stored in full.
    fn uses_logits(&self) -> bool {
        true
    }

    /// Adds its last terms, once the slots' weights are final. In learning it adds to its gradients and to `d_normed`.
    fn finish(&self, _scored: Scored<'_>, _d_normed: Option<&Tensor>) -> Result<()> {
        Ok(())
    }
}
