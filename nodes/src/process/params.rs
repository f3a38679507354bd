//! The parameters of `process`.

use std::time::Duration;

use dflash_engine::{Item, Port, Span};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::items::Blocks;

#[derive(Clone, Deserialize, Serialize, JsonSchema)]
pub struct Params {
    /// The program and its arguments, as a list. No shell reads them.
    #[serde(deserialize_with = "arguments")]
    #[schemars(with = "Vec<Value>")]
    pub(super) command: Vec<String>,
    /// Each input's name and item type: rows, features, metrics, or any other name for items that only plugins read.
    #[serde(default)]
    inputs: Map<String, Value>,
    /// The same for the outputs.
    #[serde(default)]
    outputs: Map<String, Value>,
    /// The plugin's own parameters, which it gets as they are.
    #[serde(default)]
    pub(super) params: Map<String, Value>,
    /// How long one call may take, loading included.
    #[serde(default = "default_timeout")]
    #[schemars(with = "String")]
    pub(super) timeout: Span,
}

fn default_timeout() -> Span {
    Span(Duration::from_secs(300))
}

fn arguments<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    let word = |value: &Value| match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        _ => None,
    };
    let words =
        Value::deserialize(deserializer)?.as_array().and_then(|list| list.iter().map(word).collect::<Option<Vec<_>>>());
    let fault = || serde::de::Error::custom("must be a list of words such as [python3, plugin.py]; no shell splits it");
    words.filter(|words| !words.is_empty()).ok_or_else(fault)
}

impl Params {
    /// The inputs and the outputs.
    pub(super) fn ports(&self) -> [Vec<Port>; 2] {
        let port = |(name, item): (&String, &Value)| Port {
            name: name.clone(),
            item: item.as_str().unwrap_or_default().into(),
        };
        [&self.inputs, &self.outputs].map(|ports| ports.iter().map(port).collect())
    }

    pub(super) fn faults(&self) -> Vec<(&'static str, String)> {
        let mut faults = Vec::new();
        for (key, ports) in ["inputs", "outputs"].into_iter().zip(self.ports()) {
            for Port { name, item } in ports {
                if name.is_empty() || item.is_empty() {
                    faults
                        .push((key, format!("the port {name:?} needs a name and an item type, as in {{rows: rows}}")));
                } else if item == Blocks::TYPE {
                    faults.push((key, "a process cannot take or give blocks; put it before the pack node".into()));
                }
            }
        }
        if self.inputs.is_empty() && self.outputs.is_empty() {
            faults.push(("inputs", "declare an input or an output, as in inputs: {rows: rows}".into()));
        }
        faults
    }
}
