//! Plans a pipeline's stages one at a time, as they stand or with changes.

use std::collections::HashMap;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use dflash_engine::{Pipeline, Registry};
use dflash_kernels::{DeviceOptions, GpuModel, Rates};
use dflash_nodes::forecast::{Assumptions, Forecast, Remarks, Typical};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::Stage;
use crate::Failure;

/// A new value for a node's `devices`, or for one of its parameters.
#[derive(Clone)]
pub(crate) struct Change {
    pub(crate) node: String,
    pub(crate) key: &'static str,
    pub(crate) value: Value,
}

impl Change {
    pub(crate) fn new(node: &str, key: &'static str, value: impl Into<Value>) -> Self {
        Self { node: node.into(), key, value: value.into() }
    }

    /// Its place in a pipeline's tree.
    pub(crate) fn slot<'a>(&self, pipeline: &'a mut Value) -> &'a mut Value {
        let node = &mut pipeline["nodes"][&self.node];
        if self.key == "devices" { &mut node[self.key] } else { &mut node["params"][self.key] }
    }

    /// Whether it differs from what the pipeline says, or means by saying nothing.
    pub(crate) fn is_news_to(&self, pipeline: &Value) -> bool {
        let usual = json!({"precision": "auto", "shard": true, "offload": false, "devices": ["cuda:0"]});
        let node = &pipeline["nodes"][&self.node];
        let stated = if self.key == "devices" { &node[self.key] } else { &node["params"][self.key] };
        let is_usual = stated.is_null() || *stated == json!(["auto"]) || stated == "bf16";
        self.value != *if is_usual { &usual[self.key] } else { stated }
    }
}

/// As `--set` takes it.
impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let within = if self.key == "devices" { "" } else { "params." };
        write!(f, "nodes.{}.{within}{}={}", self.node, self.key, self.value.to_string().replace('"', ""))
    }
}

/// A pipeline as its user gave it.
#[derive(Clone, Copy)]
pub(crate) struct PipelineText<'a> {
    pub(crate) text: &'a str,
    pub(crate) path: &'a Path,
    pub(crate) settings: &'a [String],
    pub(crate) registry: &'a Registry,
}

#[derive(Clone)]
pub(crate) struct Planner<'a> {
    file: PipelineText<'a>,
    /// The GPUs that stand in for this machine's.
    pub(super) gpus: Option<(usize, GpuModel)>,
    assumptions: Arc<Assumptions>,
    /// For each stage that has been reached, the rows that the earlier ones will have written.
    written: Arc<Mutex<Vec<Option<Typical>>>>,
    rates: Arc<Mutex<HashMap<String, Rates>>>,
}

impl<'a> Planner<'a> {
    /// `rows`, as (count, tokens in each), stand in for the data.
    pub(crate) fn new(file: PipelineText<'a>, gpus: Option<(usize, GpuModel)>, rows: Option<(usize, usize)>) -> Self {
        let assumptions = Arc::new(Assumptions::new(rows));
        Self { file, gpus, assumptions, written: Arc::new(Mutex::new(vec![None])), rates: Arc::default() }
    }

    pub(crate) fn gpu_count(&self) -> usize {
        self.gpus.map_or_else(|| dflash_kernels::cuda::gpu_count().unwrap_or(0), |(count, _)| count)
    }

    /// The model of this machine's GPUs, if it is a known one.
    pub(super) fn own_model(&self) -> Option<GpuModel> {
        self.rates.lock().keys().find_map(|name| GpuModel::named(name))
    }

    pub(crate) fn parse(&self, changes: &[Change]) -> Result<Pipeline, Failure> {
        let PipelineText { text, path, settings, registry } = self.file;
        let settings: Vec<_> = settings.iter().cloned().chain(changes.iter().map(Change::to_string)).collect();
        Ok(Pipeline::parse(text, path, &settings, registry)?)
    }

    /// Every stage as it stands. This comes before any other plan.
    pub(crate) fn stages(&self) -> Result<Vec<Stage>, Failure> {
        (0..self.parse(&[])?.outline().stages().count()).map(|number| self.stage(number, &[])).collect()
    }

    pub(crate) fn stage(&self, number: usize, changes: &[Change]) -> Result<Stage, Failure> {
        let pipeline = self.parse(changes)?;
        let mut options = DeviceOptions::from_env();
        options.simulated = self.gpus;
        let forecast = Arc::new(Forecast::per_stage(options)());
        *forecast.written.lock() = self.written.lock()[number].clone();
        let remarks = Arc::new(Remarks::default());
        pipeline.plan_stage(number, vec![forecast.clone(), self.assumptions.clone(), remarks.clone()])?;
        let mut written = self.written.lock();
        if written.len() == number + 1 {
            written.push(forecast.written.lock().clone());
        }
        let nodes = pipeline.outline().nodes.into_iter().filter(|node| node.stage == number).map(|node| node.name);
        Stage::new(nodes.collect(), &forecast, remarks.take(), &mut self.rates.lock())
    }
}
