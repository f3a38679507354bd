//! What the engine gives a node, and how a run tells its caller what is happening.

use std::any::{Any, TypeId};
use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::Serialize;
use serde_json::Value;

use crate::run::Run;
use crate::{Bounds, Counts, DeviceName, NodeResult, Rank};

/// News from a run. Libraries never print; whoever started the run shows these.
#[derive(Debug)]
pub enum Event<'a> {
    /// Progress of slow work before the first step, such as a download.
    Task {
        /// What is being done.
        label: &'a str,
        /// How much is done.
        done: u64,
        /// How much there is.
        total: u64,
        /// Whether those are bytes.
        bytes: bool,
    },
    /// All nodes of a stage have finished a step. Step 0 says that items start to flow.
    Step {
        /// The step.
        step: u64,
        /// How many the stage has, if its sources say.
        total: Option<u64>,
        /// What the stage has been through.
        counts: Counts,
    },
    /// A line of `metrics.jsonl`.
    Metrics(&'a Value),
    /// Something that the run made, described for the user.
    Result(&'a str),
}

/// Receives a run's events, from any of its threads.
pub type Observer = Arc<dyn Fn(Event<'_>) + Send + Sync>;

/// An edge that leaves a node, for sizing buffer pools.
#[derive(Clone, Copy, Debug, Serialize, serde::Deserialize)]
pub struct Outlet {
    /// The edge's bounds.
    pub bounds: Bounds,
    /// The replicas at its start.
    pub producers: usize,
    /// The replicas at its end.
    pub consumers: usize,
}

/// What the nodes of one stage share, by type.
pub(crate) type Resources = Arc<Mutex<HashMap<TypeId, Arc<dyn Any + Send + Sync>>>>;

/// A node's view of the run.
#[derive(Clone)]
pub struct Context {
    /// The node's name. It is safe as a file name.
    pub name: String,
    /// A device for each replica.
    pub devices: Vec<DeviceName>,
    /// The edges that leave the node.
    pub outlets: Vec<Outlet>,
    /// The pipeline's seed.
    pub seed: u64,
    /// This process's place in the run.
    pub rank: Rank,
    pub(crate) run: Arc<Run>,
    pub(crate) resources: Resources,
}

impl Context {
    /// The run's folder. Only rank 0 writes there.
    pub fn output(&self) -> &Path {
        self.run.folder.path()
    }

    /// The stage's one value of type `T`, made by the first node that asks and dropped when the stage ends.
    pub fn shared<T: Any + Send + Sync>(&self, make: impl FnOnce() -> T) -> Arc<T> {
        let any = self.resources.lock().entry(TypeId::of::<T>()).or_insert_with(|| Arc::new(make())).clone();
        any.downcast().expect("resources are kept under their own type")
    }

    /// Tells the run's observer.
    pub fn notify(&self, event: Event<'_>) {
        (self.run.observer)(event);
    }

    /// Adds a line to `metrics.jsonl`.
    pub fn record_metrics(&self, line: &Value) -> NodeResult {
        self.notify(Event::Metrics(line));
        Ok(self.run.folder.append(crate::run::folder::METRICS, line)?)
    }

    /// Adds a line to `rejected.jsonl`.
    pub fn record_rejected(&self, file: &Path, row: u64, cause: &str) -> NodeResult {
        let line = serde_json::json!({"file": file.to_string_lossy(), "row": row, "cause": cause});
        Ok(self.run.folder.append(crate::run::folder::REJECTED, &line)?)
    }

    /// Whether the run has failed, so that long work can give up.
    pub fn is_stopping(&self) -> bool {
        self.run.control.is_stopping()
    }

    /// Calls `wake` if the stage fails. A node that waits on anything but its edges must be woken this way.
    pub fn on_stop(&self, wake: impl FnOnce() + Send + 'static) {
        self.run.control.on_stop(wake);
    }

    /// The bytes that `make` returns on rank 0, on every rank. Never those of an earlier run.
    pub fn broadcast(&self, make: impl FnOnce() -> NodeResult<Vec<u8>>) -> NodeResult<Vec<u8>> {
        let Some(peers) = &self.run.peers else { return make() };
        let key = format!("node {}", self.name);
        if self.rank.index == 0 {
            peers.publish(&key, make()?);
        }
        Ok(peers.receive(&key)?)
    }
}
