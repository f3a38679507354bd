//! Devices as a pipeline file names them.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// A node's `devices`, in which an entry may be a list.
#[derive(Clone, Deserialize, Serialize)]
#[serde(try_from = "Value", into = "Value")]
pub(crate) struct DeviceList {
    /// Each has a thread.
    pub(crate) all: Vec<DeviceName>,
    /// The places among those of each entry.
    pub(crate) entries: Vec<Range<usize>>,
}

impl DeviceList {
    pub(crate) fn is_split(&self) -> bool {
        self.entries.len() < self.all.len()
    }
}

impl Default for DeviceList {
    fn default() -> Self {
        Self { all: vec![DeviceName::Auto], entries: std::iter::once(0..1).collect() }
    }
}

fn one_or_many(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

impl TryFrom<Value> for DeviceList {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        let mut list = Self { all: Vec::new(), entries: Vec::new() };
        for entry in one_or_many(&value) {
            let names = one_or_many(entry).iter().map(DeviceName::deserialize);
            let names = names.collect::<Result<Vec<_>, _>>().map_err(|error| error.to_string())?;
            if names.is_empty() || names.len() > 1 && names.contains(&DeviceName::Auto) {
                return Err("a list within the list must name its devices, as in [[cuda:0, cuda:1]]".into());
            }
            list.entries.push(list.all.len()..list.all.len() + names.len());
            list.all.extend(names);
        }
        Ok(list)
    }
}

impl From<DeviceList> for Value {
    fn from(DeviceList { all, entries }: DeviceList) -> Self {
        entries
            .into_iter()
            .map(|entry| if entry.len() == 1 { json!(all[entry.start]) } else { json!(all[entry]) })
            .collect()
    }
}

/// A device as a pipeline file names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(try_from = "String", into = "String")]
pub enum DeviceName {
    /// The node chooses.
    Auto,
    /// `cpu:N`; plain `cpu` is `cpu:0`.
    Cpu(usize),
    /// `cuda:N`; plain `cuda` is `cuda:0`.
    Cuda(usize),
}

impl FromStr for DeviceName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (kind, number) = text.split_once(':').unwrap_or((text, "0"));
        match (kind, number.parse()) {
            _ if text == "auto" => Ok(Self::Auto),
            ("cpu", Ok(number)) => Ok(Self::Cpu(number)),
            ("cuda", Ok(number)) => Ok(Self::Cuda(number)),
            _ => Err(format!("unknown device {text:?}; use auto, cpu, cpu:N or cuda:N")),
        }
    }
}

impl TryFrom<String> for DeviceName {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl fmt::Display for DeviceName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.write_str("auto"),
            Self::Cpu(number) => write!(f, "cpu:{number}"),
            Self::Cuda(number) => write!(f, "cuda:{number}"),
        }
    }
}

impl From<DeviceName> for String {
    fn from(name: DeviceName) -> Self {
        name.to_string()
    }
}
