//! The parameters of `loader`.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::data::Forms;
use crate::data::mix::Listed;

#[derive(Clone, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Detailed {
    path: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    weight: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    fields: Option<BTreeMap<String, String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    roles: Option<BTreeMap<String, String>>,
}

#[derive(Clone, Deserialize, Serialize, JsonSchema)]
#[serde(untagged)]
enum Entry {
    Path(String),
    Detailed(Detailed),
}

#[derive(Clone, Deserialize, Serialize, JsonSchema)]
#[serde(untagged, expecting = "must be a path, a map of path, weight, fields and roles, or a list of those")]
enum Paths {
    // Before the other, since serde would take a list for a struct too.
    Many(Vec<Entry>),
    One(Entry),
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
    /// JSON Lines, a JSON array or Parquet: a file, a folder, a glob, a Hugging Face dataset id, or a list of them. An entry may be {path, weight, fields, roles}.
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
    /// This many rows from the ends of the data's entries, but no more than a fifth, are scored and never learned from.
    pub(super) holdout: Option<usize>,
    /// Held-out rows of their own, given like data. holdout then takes only so many of their first.
    holdout_data: Option<Paths>,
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
    /// The entries of `data`, and of `holdout_data`.
    pub(super) fn listed(&self) -> [Vec<Listed>; 2] {
        let listed = |entry: &Entry| match entry.clone() {
            Entry::Path(path) => Listed { path, ..Listed::default() },
            Entry::Detailed(Detailed { path, weight, fields, roles }) => {
                let has_own = fields.is_some() || roles.is_some();
                let usual = self.forms();
                let forms = Forms { fields: fields.unwrap_or(usual.fields), roles: roles.unwrap_or(usual.roles) };
                Listed { path, weight, forms: has_own.then_some(forms) }
            }
        };
        [&self.data, &self.holdout_data].map(|paths| match paths {
            Some(Paths::One(entry)) => vec![listed(entry)],
            Some(Paths::Many(entries)) => entries.iter().map(listed).collect(),
            None => Vec::new(),
        })
    }

    pub(super) fn forms(&self) -> Forms {
        Forms { fields: self.fields.clone().unwrap_or_default(), roles: self.roles.clone().unwrap_or_default() }
    }

    pub(super) fn faults(&self) -> Vec<(&'static str, String)> {
        let mut faults = self.forms().faults();
        if self.data.is_none() && self.synthetic.is_none() {
            faults.push(("data", "data is missing: give a file, a folder, a glob or a dataset id".into()));
        }
        for (key, entries) in ["data", "holdout_data"].into_iter().zip(self.listed()) {
            for Listed { path, weight, forms } in entries {
                let light = weight
                    .filter(|weight| !(1e-9..=1e9).contains(weight))
                    .map(|_| "its weight must lie between 1e-9 and 1e9".into());
                let own = forms.iter().flat_map(Forms::faults).map(|(_, fault)| fault).chain(light);
                faults.extend(own.map(|fault| (key, format!("{path}: {fault}"))));
            }
        }
        if self.split == Some(Split::Holdout) && self.holdout.unwrap_or_default() == 0 && self.holdout_data.is_none() {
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
