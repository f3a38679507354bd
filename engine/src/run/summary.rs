//! What `summary.json` holds.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::Counts;

/// How far a run has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    /// It is running, or was killed.
    #[default]
    Running,
    /// Every stage ended in good order.
    Finished,
    /// It stopped with an error.
    Failed,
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
    /// Waiting for room on an output.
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
    /// How many were waiting, averaged over time.
    pub mean_envelopes: f64,
    /// The most that waited at once.
    pub peak_envelopes: usize,
    /// The most bytes that waited at once.
    pub peak_bytes: u64,
}

/// The outcome of a run.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Summary {
    /// How far it has come.
    pub status: Status,
    /// Why it failed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// Steps that every node finished.
    pub steps: u64,
    /// The rows and tokens of those steps.
    #[serde(flatten)]
    pub counts: Counts,
    /// Time from the first item to the last step, so without loading and tuning.
    pub seconds: f64,
    /// `tokens / seconds`.
    pub tokens_per_s: f64,
    /// Each node's measurements.
    pub nodes: BTreeMap<String, NodeReport>,
    /// Each edge's.
    pub edges: Vec<EdgeReport>,
    /// The pipeline as it was given, by which a later `run` knows whether this is the same one.
    pub settings: serde_json::Value,
}

impl Summary {
    pub(super) fn add_stage(&mut self, steps: u64, counts: Counts, seconds: f64) {
        self.steps += steps;
        self.counts = [self.counts, counts].into_iter().sum();
        self.seconds += seconds;
        self.tokens_per_s = if self.seconds > 0.0 { self.counts.tokens as f64 / self.seconds } else { 0.0 };
    }
}
