//! What the engine gives a node, and how a run tells its caller what is happening.

use std::any::{Any, TypeId};
use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::registry::Annotate;
use crate::run::Run;
use crate::{Bounds, DeviceName, Measurements, NodeResult, Rank, StageReport};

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
    /// A stage has loaded, and items start to flow.
    Started(&'a StageReport),
    /// All its nodes have finished a step.
    Step(&'a StageReport),
    /// Its nodes and edges as they are now, many times a second.
    Measured(&'a Measurements),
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

/// What the nodes of one stage share.
pub(crate) struct Commons {
    resources: Mutex<HashMap<TypeId, Arc<dyn Any + Send + Sync>>>,
    pub(crate) notes: Mutex<BTreeMap<String, Value>>,
    /// For every node of the pipeline, by its name.
    annotators: HashMap<String, Annotate>,
    /// When a node last said that its long work is getting on.
    pub(crate) advanced: Mutex<Instant>,
    pub(crate) generated: Mutex<Option<u64>>,
    /// For each node that learns. See [`Context::set_patience`].
    pub(crate) patience: Mutex<BTreeMap<String, Option<u64>>>,
}

impl Commons {
    pub(crate) fn new(resources: Vec<Arc<dyn Any + Send + Sync>>, annotators: HashMap<String, Annotate>) -> Arc<Self> {
        let resources = Mutex::new(resources.into_iter().map(|value| ((*value).type_id(), value)).collect());
        Arc::new(Self {
            resources,
            annotators,
            notes: Mutex::default(),
            generated: Mutex::default(),
            patience: Mutex::default(),
            advanced: Mutex::new(Instant::now()),
        })
    }

    /// The evaluations until every node that learns has had enough, if there is such a limit.
    pub(crate) fn patience(&self) -> Option<u64> {
        self.patience.lock().values().copied().collect::<Option<Vec<_>>>()?.into_iter().max()
    }

    pub(crate) fn advance(&self) {
        *self.advanced.lock() = Instant::now();
    }
}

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
    pub(crate) groups: Vec<Range<usize>>,
    pub(crate) gpus_named: usize,
    pub(crate) saves_regularly: bool,
    pub(crate) run: Arc<Run>,
    pub(crate) commons: Arc<Commons>,
}

impl Context {
    /// The run's folder. A node writes only in the folder of its own name there.
    pub fn output(&self) -> &Path {
        self.run.folder.path()
    }

    /// The places among [`Context::devices`] of each entry in the file, of which a list has several.
    pub fn device_groups(&self) -> &[Range<usize>] {
        &self.groups
    }

    /// The GPUs that the whole pipeline counts on: one more than the highest number that it names.
    pub fn gpus_named(&self) -> usize {
        self.gpus_named
    }

    /// Whether checkpoints are made without a signal.
    pub fn saves_regularly(&self) -> bool {
        self.saves_regularly
    }

    /// Counts tokens that the node has generated. They are then its stage's tokens, in place of those that were read.
    pub fn count_generated(&self, tokens: u64) {
        *self.commons.generated.lock().get_or_insert(0) += tokens;
    }

    /// Says how many more evaluations this node goes on for, unless it says otherwise at one of them. The stage ends when
    /// none of its nodes that learn has any left. Every rank must say the same.
    pub fn set_patience(&self, evaluations: u64) {
        self.commons.patience.lock().insert(self.name.clone(), Some(evaluations));
    }

    /// The stages that the output folder held when this run began: as their checkpoints have them, newest first, and
    /// then as the summary has.
    pub fn earlier_stages(&self) -> &[StageReport] {
        self.run.earlier.get().map_or(&[], Vec::as_slice)
    }

    /// How long another process, or another GPU, may take to answer.
    pub fn rank_timeout(&self) -> Duration {
        self.run.timeout
    }

    /// Hands a finding about a path to the kind of node that wrote it, which may record it there. Nothing happens for a
    /// path that no node of this run owns.
    pub fn annotate(&self, artifact: &Path, note: &Value) -> NodeResult {
        let owner = artifact.strip_prefix(self.output()).ok().and_then(|inside| inside.iter().next()?.to_str());
        owner.and_then(|name| self.commons.annotators.get(name)).map_or(Ok(()), |annotate| annotate(artifact, note))
    }

    /// The stage's one value of type `T`, made by the first node that asks and dropped when the stage ends.
    pub fn shared<T: Any + Send + Sync>(&self, make: impl FnOnce() -> T) -> Arc<T> {
        self.commons.resources.lock().entry(TypeId::of::<T>()).or_insert_with(|| Arc::new(make()));
        self.find().expect("resources are kept under their own type")
    }

    /// The stage's value of type `T`, if somebody has made one.
    pub fn find<T: Any + Send + Sync>(&self) -> Option<Arc<T>> {
        self.commons.resources.lock().get(&TypeId::of::<T>())?.clone().downcast().ok()
    }

    /// When the run first started. It is the same after a resume, and on every rank.
    pub fn started(&self) -> SystemTime {
        *self.run.started.lock()
    }

    /// Whether the pipeline is only being planned or tuned, and this is a path that an earlier stage has yet to write.
    pub fn is_to_come(&self, path: &Path) -> bool {
        self.run.is_dry && path.starts_with(self.output()) && !path.exists()
    }

    /// For long work between marks that has nothing to save: an error once the run has failed or is asked to stop.
    /// Otherwise it counts as [`Context::advance`].
    pub fn give_up_if_interrupted(&self) -> NodeResult {
        self.advance();
        if self.run.control.is_interrupted() {
            self.run.control.fail(crate::Error::Interrupted { saved: None });
        }
        if self.is_stopping() { Err("the run is stopping".into()) } else { Ok(()) }
    }

    /// Keeps a small fact about the stage in `summary.json` and in its checkpoints.
    pub fn note(&self, key: &str, value: Value) {
        self.commons.notes.lock().insert(key.into(), value);
    }

    /// What was last noted under a key, perhaps before the run was resumed. It is known from the warm-up on.
    pub fn recall(&self, key: &str) -> Option<Value> {
        self.commons.notes.lock().get(key).cloned()
    }

    /// Tells the run's observer.
    pub fn notify(&self, event: Event<'_>) {
        self.advance();
        (self.run.observer)(event);
    }

    /// Says that long work is getting on, so that it is not taken for a stall.
    pub fn advance(&self) {
        self.commons.advance();
    }

    /// Adds a line to `metrics.jsonl` and to TensorBoard's events: the node, the step and an object's entries.
    pub fn record_metrics(&self, step: u64, figures: &Value) -> NodeResult {
        self.record_line(step, figures).map(drop)
    }

    /// The same, and gives the line.
    pub fn record_line(&self, step: u64, figures: &Value) -> NodeResult<Value> {
        let mut line = json!({"node": self.name, "step": step});
        figures.as_object().into_iter().flatten().for_each(|(key, value)| line[key] = value.clone());
        line["time"] = crate::run::tensorboard::now().into();
        self.notify(Event::Metrics(&line));
        self.run.folder.append_metrics(&line)?;
        Ok(line)
    }

    /// Adds a line to `rejected.jsonl`, for a row that `step` would have had.
    pub fn record_rejected(&self, step: u64, file: &Path, row: u64, cause: &str) -> NodeResult {
        let line = json!({"file": file.to_string_lossy(), "row": row, "cause": cause, "node": self.name, "step": step});
        Ok(self.run.folder.append_rejected(&line)?)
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
        self.run.broadcast(&format!("node {}", self.name), make)
    }

    /// Waits until every rank has given this node a value on `topic`, and returns them in the order of the ranks.
    pub fn all_gather<T: Serialize + DeserializeOwned>(&self, topic: &str, own: T) -> NodeResult<Vec<T>> {
        self.offer(topic, &own);
        self.run.peers.as_ref().map_or(Ok(vec![own]), |peers| Ok(peers.gather_all(&self.key(topic))?))
    }

    /// Gives this rank's value ahead of [`Context::all_gather`], which otherwise takes a heartbeat or two.
    pub fn offer(&self, topic: &str, own: &impl Serialize) {
        self.run.peers.iter().for_each(|peers| peers.publish(&self.key(topic), own));
    }

    /// Forgets a value that every rank has read.
    pub fn withdraw(&self, topic: &str) {
        self.run.peers.iter().for_each(|peers| peers.withdraw(&self.key(topic)));
    }

    fn key(&self, topic: &str) -> String {
        format!("{topic} of node {}", self.name)
    }
}
