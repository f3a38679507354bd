//! The keys of a pipeline file.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::devices::DeviceList;

pub(crate) const DEFAULT_OUTPUT: &str = "runs/dflash";

#[derive(Clone, Deserialize, Serialize, JsonSchema)]
#[serde(default)]
pub(crate) struct File {
    /// The version of the file format.
    #[schemars(range(min = 1, max = 1))]
    pub(crate) version: u32,
    /// Another pipeline file to start from. Maps merge, lists replace, and null removes a node.
    #[serde(skip_serializing)]
    pub(crate) extends: Option<String>,
    /// Values for `${name}`.
    #[serde(skip_serializing)]
    vars: Map<String, Value>,
    /// The folder that the run writes to.
    pub(crate) output: String,
    /// Decides the order of rows, the anchors and the initial weights.
    pub(crate) seed: u64,
    /// How often to save, and how many saves to keep.
    pub(crate) checkpoint: Value,
    /// How long another process of the run may be silent before it counts as lost.
    #[schemars(with = "String")]
    pub(crate) rank_timeout: Span,
    /// How long nothing may move in the whole graph before the run ends with an error.
    #[schemars(with = "String")]
    pub(crate) stall_timeout: Span,
    /// The nodes, by name.
    pub(crate) nodes: Map<String, Value>,
    /// The edges between them.
    pub(crate) edges: Vec<Value>,
}

impl Default for File {
    fn default() -> Self {
        Self {
            version: 1,
            extends: None,
            vars: Map::new(),
            output: DEFAULT_OUTPUT.into(),
            seed: 0,
            checkpoint: Value::Null,
            rank_timeout: Span(Duration::from_secs(120)),
            stall_timeout: Span(Duration::from_secs(600)),
            nodes: Map::new(),
            edges: Vec::new(),
        }
    }
}

#[derive(Clone, Copy, Deserialize, Serialize, JsonSchema)]
#[serde(default)]
pub(crate) struct Checkpoint {
    /// Steps between saves, a duration such as 20m, or never.
    #[schemars(with = "Value")]
    pub(crate) every: Every,
    /// How many saves to keep.
    #[schemars(range(min = 1))]
    pub(crate) keep: usize,
}

impl Default for Checkpoint {
    fn default() -> Self {
        Self { every: Every::Time(Duration::from_secs(20 * 60)), keep: 2 }
    }
}

#[derive(Clone, Copy, Deserialize, Serialize)]
#[serde(try_from = "Value", into = "Value")]
pub(crate) enum Every {
    Steps(u64),
    Time(Duration),
    /// Only on a signal.
    Never,
}

impl TryFrom<Value> for Every {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        let text = value.as_str().map_or_else(|| value.to_string(), String::from);
        match text.parse::<f64>() {
            _ if text == "never" => Ok(Self::Never),
            Ok(steps) if steps >= 1.0 && steps.fract() == 0.0 => Ok(Self::Steps(steps as u64)),
            _ => Span::try_from(text)
                .map(|span| Self::Time(span.0))
                .map_err(|_| "must be a number of steps, a duration such as 20m, or never"),
        }
    }
}

impl From<Every> for Value {
    fn from(every: Every) -> Self {
        match every {
            Every::Steps(steps) => steps.into(),
            Every::Time(duration) => String::from(Span(duration)).into(),
            Every::Never => "never".into(),
        }
    }
}

#[derive(Clone, Deserialize, Serialize, JsonSchema)]
pub(crate) struct NodeSpec {
    /// The kind of node; `dflash-flow nodes` lists them.
    pub(crate) kind: String,
    /// A device for each replica, or for a target a list of devices to split its layers over.
    #[serde(default)]
    #[schemars(with = "Value")]
    pub(crate) devices: DeviceList,
    /// Holds back this part of the graph until that node's part has finished.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) after: Option<String>,
    /// The kind's parameters.
    #[serde(default)]
    pub(crate) params: Value,
}

#[derive(Clone, Deserialize, Serialize, JsonSchema)]
pub(crate) struct EdgeSpec {
    /// The producer: a node, or node.port.
    pub(crate) from: String,
    /// The consumer: a node, or node.port.
    pub(crate) to: String,
    /// The most envelopes that wait on the edge.
    #[serde(default = "two")]
    #[schemars(range(min = 1, max = 1_000_000))]
    pub(crate) capacity: usize,
    /// The most bytes that wait on it, such as 16GiB.
    #[serde(default, deserialize_with = "size", skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Value")]
    pub(crate) bytes: Option<u64>,
}

fn two() -> usize {
    2
}

fn size<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Option<u64>, D::Error> {
    let value = Value::deserialize(deserializer)?;
    let text = value.as_str().map_or_else(|| value.to_string(), String::from);
    let bytes = text.parse::<bytesize::ByteSize>().ok().map(|size| size.0).filter(|&bytes| bytes > 0);
    bytes
        .map(Some)
        .ok_or_else(|| serde::de::Error::custom(format!("must be a size above zero such as 16GiB, not {value}")))
}

/// How much may wait on an edge. An empty channel admits one envelope whatever its size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bounds {
    /// Envelopes.
    pub capacity: usize,
    /// Bytes of items.
    pub bytes: Option<u64>,
}

/// A duration, written as `90s` or `20m`.
#[derive(Clone, Copy, Deserialize, Serialize)]
#[serde(try_from = "String", into = "String")]
pub struct Span(pub Duration);

impl TryFrom<String> for Span {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let duration = humantime::parse_duration(&text).ok().filter(|duration| !duration.is_zero());
        duration.map(Self).ok_or_else(|| format!("must be a duration such as 90s or 20m, not {text:?}"))
    }
}

impl From<Span> for String {
    fn from(span: Span) -> Self {
        humantime::format_duration(span.0).to_string()
    }
}
