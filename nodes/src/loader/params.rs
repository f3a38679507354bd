//! The parameters of `loader`.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::data::Forms;

#[derive(Clone, Deserialize, Serialize, JsonSchema)]
#[serde(untagged, expecting = "must be a path or a list of paths")]
enum Paths {
    One(String),
    Many(Vec<String>),
}

#[derive(Clone, Copy, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(super) enum Split {
    Train,
    Holdout,
}

#[derive(Clone, Deserialize, Serialize, JsonSchema)]
pub struct Params {
    /// The model whose tokenizer and chat template to use: a folder or a Hugging Face id.
    pub(super) model: String,
    /// JSON Lines, a JSON array or Parquet: a file, a folder, a glob, a Hugging Face dataset id, or a list of them.
    data: Option<Paths>,
    /// For a usual field the rows' own name, as in {prompt: query, completion: reply.text}.
    fields: Option<BTreeMap<String, String>>,
    /// For a role of the rows' own the usual one, as in {customer: user}.
    roles: Option<BTreeMap<String, String>>,
    /// In place of data, random rows of this many tokens, all supervised. For timing.
    #[schemars(range(min = 2, max = 1_048_576))]
    pub(super) synthetic: Option<usize>,
    /// A Jinja file in place of the model's chat template.
    pub(super) chat_template: Option<String>,
    /// Variables for the chat template, as in {enable_thinking: false}.
    pub(super) template_options: Option<Map<String, Value>>,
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
    /// This many rows at the end of the data, but no more than a fifth of it, are scored and never learned from.
    pub(super) holdout: Option<usize>,
    /// Steps between those scores. By default a tenth of the run. The last step always has one.
    #[schemars(range(min = 1))]
    pub(super) eval_every: Option<u64>,
    /// With holdout, only the held-out rows are sent, as for an evaluate node. By default train.
    pub(super) split: Option<Split>,
    /// The run stops when rejected rows pass both 10 and this share of those read.
    #[serde(default = "default_max_rejected")]
    #[schemars(range(min = 0, max = 1))]
    pub(super) max_rejected: f64,
}

impl Params {
    pub(super) fn paths(&self) -> &[String] {
        match &self.data {
            Some(Paths::One(path)) => std::slice::from_ref(path),
            Some(Paths::Many(paths)) => paths,
            None => &[],
        }
    }

    pub(super) fn forms(&self) -> Forms {
        Forms { fields: self.fields.clone().unwrap_or_default(), roles: self.roles.clone().unwrap_or_default() }
    }

    pub(super) fn faults(&self) -> Vec<(&'static str, String)> {
        let mut faults = self.forms().faults();
        if self.data.is_none() && self.synthetic.is_none() {
            faults.push(("data", "data is missing: give a file, a folder, a glob or a dataset id".into()));
        }
        if self.split == Some(Split::Holdout) && self.holdout.unwrap_or_default() == 0 {
            faults.push(("split", "no row is held out; set holdout as in the loader that trains".into()));
        }
        faults
    }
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
