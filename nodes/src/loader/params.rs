//! The parameters of `loader`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Deserialize, Serialize, JsonSchema)]
#[serde(untagged, expecting = "must be a path or a list of paths")]
pub(super) enum Paths {
    One(String),
    Many(Vec<String>),
}

#[derive(Clone, Deserialize, Serialize, JsonSchema)]
pub(crate) struct Params {
    /// The model whose tokenizer and chat template to use: a folder or a Hugging Face id.
    pub(super) model: String,
    /// JSON Lines: a file, a folder, a glob, or a list of them.
    pub(super) data: Option<Paths>,
    /// In place of data, random rows of this many tokens, all supervised. For timing.
    #[schemars(range(min = 2, max = 1_048_576))]
    pub(super) synthetic: Option<usize>,
    /// A Jinja file in place of the model's chat template.
    pub(super) chat_template: Option<String>,
    /// Rows per optimizer step, over all devices.
    #[serde(default = "default_batch_size")]
    #[schemars(range(min = 1, max = 65_536))]
    pub(super) batch_size: usize,
    /// Longer rows are cut to this many tokens. By default 4096, or the synthetic length.
    #[schemars(range(min = 2, max = 1_048_576))]
    pub(super) max_length: Option<usize>,
    /// A step is cut into micro-batches of at most this many tokens; a longer row goes alone.
    #[serde(default = "default_micro_batch_tokens")]
    #[schemars(range(min = 1, max = 1_048_576))]
    pub(super) micro_batch_tokens: usize,
    /// Passes over the data. By default 6, unless steps is set.
    #[schemars(range(min = 1))]
    pub(super) epochs: Option<u64>,
    /// Optimizer steps, over as many epochs as that takes. With epochs too, the first reached ends the run.
    #[schemars(range(min = 1))]
    pub(super) steps: Option<u64>,
    /// Whether each epoch has its own seeded order, or that of the files.
    #[serde(default = "default_shuffle")]
    pub(super) shuffle: bool,
    /// The run stops when rejected rows pass both 10 and this share of those read.
    #[serde(default = "default_max_rejected")]
    #[schemars(range(min = 0, max = 1))]
    pub(super) max_rejected: f64,
}

fn default_batch_size() -> usize {
    8
}

fn default_micro_batch_tokens() -> usize {
    4096
}

fn default_shuffle() -> bool {
    true
}

fn default_max_rejected() -> f64 {
    0.05
}
