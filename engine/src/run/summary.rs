//! What `summary.json` holds.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Counts, Error, Outline};

/// How far a run has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    /// It is running, or was killed.
    #[default]
    Running,
    /// Every stage ended in good order.
    Finished,
    /// It was asked to stop, and did.
    Interrupted,
    /// It stopped with an error.
    Failed,
}

impl Status {
    pub(super) fn after(error: Option<&Error>) -> Self {
        match error {
            None => Self::Finished,
            Some(Error::Interrupted { .. }) => Self::Interrupted,
            Some(_) => Self::Failed,
        }
    }
}

/// Where one replica's time went while items flowed.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ReplicaReport {
    /// Its device.
    pub device: String,
    /// The envelopes that it answered.
    pub envelopes: u64,
    /// Working, or waiting for its own device.
    pub busy_seconds: f64,
    /// Waiting for input.
    pub starved_seconds: f64,
    /// Waiting for room on an output, or for the checkpoint before to be written.
    pub blocked_seconds: f64,
}

/// A node's measurements.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeReport {
    /// Its kind.
    pub kind: String,
    /// Its replicas.
    pub replicas: Vec<ReplicaReport>,
}

impl NodeReport {
    /// The seconds that its mean replica was busy, starved and blocked.
    pub fn seconds(&self) -> [f64; 3] {
        let mean =
            |of: fn(&ReplicaReport) -> f64| self.replicas.iter().map(of).sum::<f64>() / self.replicas.len() as f64;
        [mean(|r| r.busy_seconds), mean(|r| r.starved_seconds), mean(|r| r.blocked_seconds)]
    }

    /// The same as shares of their sum.
    pub fn shares(&self) -> [f64; 3] {
        let seconds = self.seconds();
        seconds.map(|part| part / seconds.iter().sum::<f64>().max(1e-9))
    }
}

/// An edge's bounds and how full it was.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct EdgeReport {
    /// The producer.
    pub from: String,
    /// The consumer.
    pub to: String,
    /// The bound on envelopes.
    pub capacity: usize,
    /// The bound on bytes.
    pub bytes: Option<u64>,
    /// The envelopes that passed.
    pub envelopes: u64,
    /// How many were waiting when this was measured.
    pub waiting: usize,
    /// How many were waiting, averaged over time.
    pub mean_envelopes: f64,
    /// The most that waited at once.
    pub peak_envelopes: usize,
    /// The most bytes that waited at once.
    pub peak_bytes: u64,
}

/// What was measured since a stage last started or was resumed.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Measurements {
    /// Each node's.
    pub nodes: BTreeMap<String, NodeReport>,
    /// Each edge's.
    pub edges: Vec<EdgeReport>,
}

impl Measurements {
    pub(super) fn extend(&mut self, newer: Self) {
        self.edges.retain(|old| newer.edges.iter().all(|edge| edge.to != old.to));
        self.edges.extend(newer.edges);
        self.nodes.extend(newer.nodes);
    }

    /// Of these nodes, the one that the others wait for: it has worked longest.
    pub fn bottleneck<'a>(&self, nodes: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
        let busy = nodes.into_iter().filter_map(|name| Some((self.nodes.get(name)?.seconds()[0], name)));
        busy.filter(|(seconds, _)| *seconds > 0.0).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, name)| name)
    }
}

/// A stage: what it is, and how far it has come over all resumes.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct StageReport {
    /// The name of its first node.
    pub name: String,
    /// Its nodes, producers first.
    pub nodes: Vec<String>,
    /// The folder of its checkpoints, within the run's.
    pub checkpoints: String,
    /// All that decides its result, by which a later run knows whether it continues this one.
    pub identity: BTreeMap<String, Value>,
    /// How many steps it has, if its sources say.
    pub total: Option<u64>,
    /// Steps that every node finished.
    pub steps: u64,
    /// The rows and tokens of those steps.
    #[serde(flatten)]
    pub counts: Counts,
    /// Their time, so without loading and tuning.
    pub seconds: f64,
    /// Whether it ended in good order.
    pub finished: bool,
    /// What its nodes have noted with [`Context::note`](crate::Context::note).
    pub notes: BTreeMap<String, Value>,
}

impl StageReport {
    /// This stage, as far on as `saved`.
    pub(super) fn continuing(&self, saved: &Self) -> Self {
        let Self { steps, counts, seconds, notes, .. } = saved.clone();
        Self { steps, counts, seconds, notes, ..self.clone() }
    }
}

/// The outcome of a run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Summary {
    /// How far it has come.
    pub status: Status,
    /// Why it stopped early.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// Steps that every node finished: in the stage that trains, or in a pipeline without one in the first.
    pub steps: u64,
    /// The rows and tokens of those steps.
    #[serde(flatten)]
    pub counts: Counts,
    /// Their time, so without loading and tuning.
    pub seconds: f64,
    /// `tokens / seconds`.
    pub tokens_per_s: f64,
    /// The measurements of all nodes and edges.
    #[serde(flatten)]
    pub measurements: Measurements,
    /// When the run first started.
    #[serde(default = "SystemTime::now")]
    pub started: SystemTime,
    /// The stages that have begun.
    #[serde(default)]
    pub stages: Vec<StageReport>,
    /// The graph, so that it can be drawn without the pipeline's plugins.
    #[serde(default)]
    pub graph: Outline,
    /// The pipeline as it was given.
    pub settings: Value,
}

impl Default for Summary {
    fn default() -> Self {
        Self {
            status: Status::Running,
            error: None,
            steps: 0,
            counts: Counts::default(),
            seconds: 0.0,
            tokens_per_s: 0.0,
            measurements: Measurements::default(),
            started: SystemTime::now(),
            stages: Vec::new(),
            graph: Outline::default(),
            settings: Value::Null,
        }
    }
}

impl Summary {
    /// Reads the summary in a run's folder.
    pub fn read(output: &Path) -> Result<Self, Error> {
        let path = output.join(super::folder::SUMMARY);
        let read = std::fs::read(&path).and_then(|text| Ok(serde_json::from_slice(&text)?));
        read.map_err(|source| Error::NoRun { path, source })
    }

    /// Adds the next stage.
    pub(super) fn record(&mut self, stage: StageReport) {
        if stage.checkpoints == crate::graph::CHECKPOINTS {
            (self.steps, self.counts, self.seconds) = (stage.steps, stage.counts, stage.seconds);
            self.tokens_per_s = if self.seconds > 0.0 { self.counts.tokens as f64 / self.seconds } else { 0.0 };
        }
        self.stages.push(stage);
    }
}
