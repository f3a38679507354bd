//! What the built-in nodes pass each other, and how they describe it beforehand.

use std::sync::Arc;

use dflash_engine::Item;
use dflash_kernels::{Device, Transfer};
use dflash_models::chat::{Chat, Tokens};
use dflash_models::drafter::Pass;
use dflash_models::target::{Tapped, TargetModel};

use crate::data::Prompt;

/// The names of the needs that travel upstream.
pub mod need {
    /// The target's layers to tap.
    pub const TAPS: &str = "taps";
    /// That the features end with the target's final hidden state.
    pub const FINAL_STATE: &str = "final_state";
    /// Slots in a block.
    pub const BLOCK_SIZE: &str = "block_size";
    /// Slots in a block, unless the node that lays out blocks has its own setting.
    pub(crate) const USUAL_BLOCK_SIZE: &str = "the block_size";
    /// The number of token ids that the target knows.
    pub const VOCABULARY: &str = "vocabulary";
    /// Whether rows are prompts to be answered, and not rows to learn from.
    pub const PROMPTS: &str = "prompts";
    /// That held-out rows are scored before the first step too.
    pub const BASELINE: &str = "baseline";
    /// Further edges on which the target's own feature buffers will wait.
    pub const OUTLETS: &str = "outlets";
}

/// The types of what stages leave for later ones, as [`Artifact`](dflash_engine::Artifact)s.
pub mod content {
    /// A data file that a loader reads.
    pub const DATA: &str = "data";
    /// A drafter's export.
    pub const DRAFTER: &str = "a drafter";
    /// A folder of stored features.
    pub const FEATURES: &str = "stored features";
}

/// One usable row of data.
#[derive(Clone)]
pub struct Row {
    /// The epoch, from 0.
    pub epoch: u64,
    /// Its number over all data files, from 1.
    pub number: u64,
    /// Its ids and mask.
    pub tokens: Tokens,
    /// For a row that is to be answered: those ids, with its category and its later turns.
    pub prompt: Option<Arc<Prompt>>,
}

/// A micro-batch.
#[derive(Clone)]
pub struct Rows(pub Arc<[Row]>);

impl Rows {
    /// The tokens of all rows.
    pub fn tokens(&self) -> usize {
        self.0.iter().map(|row| row.tokens.ids.len()).sum()
    }
}

impl Item for Rows {
    const TYPE: &'static str = "rows";

    fn bytes(&self) -> usize {
        self.tokens() * (size_of::<u32>() + size_of::<bool>())
    }
}

/// Describes [`Rows`].
#[derive(Clone)]
pub struct RowsInfo {
    /// The model whose tokens they are.
    pub model: String,
    /// Its tokenizer, if it has one and the rows are real.
    pub chat: Option<Arc<Chat>>,
    /// The mask token that suited the tokenizer when the rows were stored.
    pub mask_token: Option<u32>,
    /// The most tokens in a row.
    pub max_length: usize,
    /// The most tokens in a micro-batch.
    pub most_tokens: usize,
    /// The most rows in one.
    pub most_rows: usize,
}

/// Whether a loader sends held-out rows between its steps.
#[derive(Clone, Copy)]
pub(crate) struct HasHeldOutRows(pub(crate) bool);

/// Whether items named `metrics` are [`Metrics`]. Between two plugins, that is a name like any other.
#[derive(Clone, Copy)]
pub(crate) struct AreMetrics(pub(crate) bool);

/// A line of `metrics.jsonl`.
#[derive(Clone)]
#[non_exhaustive]
pub struct Metrics {
    /// Its figures, with `node` and `step`.
    pub line: serde_json::Value,
}

impl Item for Metrics {
    const TYPE: &'static str = "metrics";

    fn bytes(&self) -> usize {
        0
    }
}

/// A micro-batch with the target's features.
pub struct Features {
    /// The micro-batch.
    pub rows: Rows,
    /// A row per token: the taps side by side, and then the final hidden state if a node needs it.
    pub values: Transfer,
}

impl Item for Features {
    const TYPE: &'static str = "features";

    fn bytes(&self) -> usize {
        self.rows.bytes() + self.values.bytes()
    }
}

/// Describes [`Features`], also inside [`Blocks`].
#[derive(Clone)]
pub struct FeaturesInfo {
    /// The target.
    pub model: Arc<TargetModel>,
    /// What its features hold.
    pub tapped: Tapped,
    /// The devices that features may lie on.
    pub devices: Vec<Device>,
    /// The most bytes that a micro-batch's features take.
    pub most_bytes: usize,
}

/// Features with the blocks that the drafter learns from.
pub struct Blocks {
    /// As in [`Features`].
    pub features: Transfer,
    /// The blocks, in groups of bounded size.
    pub passes: Vec<Pass>,
}

impl Item for Blocks {
    const TYPE: &'static str = "blocks";

    fn bytes(&self) -> usize {
        self.features.bytes() + self.passes.iter().map(Pass::bytes).sum::<usize>()
    }
}

/// Describes [`Blocks`].
#[derive(Clone, Copy)]
pub struct BlocksInfo {
    /// Slots in a block.
    pub block_size: usize,
    /// The most blocks in a pass.
    pub most_blocks: usize,
    /// The most anchors in a row.
    pub anchors: usize,
}
