//! The traits that a kind of node implements, built in or not.

use std::path::{Path, PathBuf};

use schemars::JsonSchema;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::{Context, Description, DeviceName, Item, Mark, Needs, NodeResult, Outputs, Step, Work};

/// An input or an output.
#[derive(Clone, Debug)]
pub struct Port {
    /// Its name, as in `node.port`.
    pub name: String,
    /// The type of its items.
    pub item: String,
}

impl Port {
    /// A port for items of type `T`.
    pub fn of<T: Item>(name: &str) -> Self {
        Self { name: name.into(), item: T::TYPE.into() }
    }
}

/// A file or folder that a node leaves in its own folder, for later stages to name as `{from: node}`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Artifact {
    /// Its name, as in `{from: node.name}`.
    pub name: &'static str,
    /// What it holds. A parameter takes only artifacts of its own type.
    pub content: &'static str,
    /// Its path within the node's folder; empty for the folder itself.
    pub path: &'static str,
}

impl Artifact {
    /// An artifact of that name, type and path.
    pub const fn new(name: &'static str, content: &'static str, path: &'static str) -> Self {
        Self { name, content, path }
    }
}

/// Where a node can run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    /// One replica on the CPU, as suits a node with state.
    OneCpu,
    /// A replica on each device listed.
    Replicas,
    /// The same, for replicas that learn together. Their stage is the run's main one.
    DataParallel,
}

/// What is known of a kind without making a node of it.
#[derive(Clone, Debug)]
pub struct Declaration {
    /// The name that `kind:` gives.
    pub kind: &'static str,
    /// One sentence.
    pub about: &'static str,
    /// A node without inputs is a source.
    pub inputs: Vec<Port>,
    /// A node without outputs is a sink.
    pub outputs: Vec<Port>,
    /// Where it can run.
    pub placement: Placement,
}

/// A node of a pipeline. The engine calls its methods in the order they stand here, each for all the nodes of a stage
/// before the next, so that cheap refusals come before costly work.
pub trait Node: Sized + Send + Sync + 'static {
    /// The node's `params`. Their schema gives the keys, types, ranges, defaults and help texts.
    type Params: Clone + DeserializeOwned + Serialize + JsonSchema + Send + Sync;

    /// What to change if a node of this kind limits its stage.
    const ADVICE: &'static str = "list more devices for it, or give it less to do";

    /// What it leaves for later stages. `{from: node}` means the first of the type that is wanted.
    const WRITES: &'static [Artifact] = &[];

    /// The parameters that take a path and may name an [`Artifact`] in its place, as (key, type of content).
    const READS: &'static [(&'static str, &'static str)] = &[];

    /// Whether an entry of its `devices` may be a list. Every device of such a list has a thread, which the engine treats
    /// as a replica of its own. See [`Context::device_groups`].
    const SPLITS: bool = false;

    /// The kind's name and ports.
    fn declare() -> Declaration;

    /// The inputs and the outputs, for a kind whose parameters name them.
    fn ports(_params: &Self::Params) -> Option<[Vec<Port>; 2]> {
        None
    }

    /// Faults that the schema cannot express, as (key, message). Must not touch files, devices or the network.
    fn check(_params: &Self::Params) -> Vec<(&'static str, String)> {
        Vec::new()
    }

    /// Takes what a later stage has found out about one of its artifacts. See [`Context::annotate`].
    fn annotate(_artifact: &Path, _note: &Value) -> NodeResult {
        Ok(())
    }

    /// Makes the node. It may read small files, such as configs.
    fn new(params: Self::Params, context: Context) -> NodeResult<Self>;

    /// Meets what it can of the needs from downstream, and adds its own.
    fn needs(&mut self, _needs: &mut Needs) -> NodeResult {
        Ok(())
    }

    /// Applies its defaults, and describes its outputs from its inputs.
    fn describe(&mut self, inputs: &[Description]) -> NodeResult<Description> {
        Ok(inputs.first().cloned().unwrap_or_default())
    }

    /// The parameters with every default filled in.
    fn params(&self) -> &Self::Params;

    /// The devices that `auto` turned out to mean, if the node has chosen.
    fn devices(&self) -> Option<Vec<DeviceName>> {
        None
    }

    /// Works out the memory that it will need, without taking any. Consumers plan before their producers.
    fn plan(&mut self) -> NodeResult {
        Ok(())
    }

    /// All that decides what the node makes, as a JSON object: a run is continued only if it is the same. A key that
    /// is absent counts as null. By default, the parameters.
    fn identity(&self) -> NodeResult<Value> {
        to_json(self.params())
    }

    /// Whether it changes nothing that the run makes, so that a run goes on with it or without.
    fn only_watches(&self) -> bool {
        false
    }

    /// What to change if it limits its stage, where that depends on its settings.
    fn advice(&self) -> String {
        Self::ADVICE.into()
    }

    /// Whether what it left when its stage finished is still there. If not, the stage goes on from its last checkpoint.
    fn has_results(&self) -> bool {
        true
    }

    /// Compiles and tunes for one replica, on that replica's thread.
    fn warm_up(&self, _replica: usize) -> NodeResult {
        Ok(())
    }

    /// Loads one replica, on its thread.
    fn worker(&self, replica: usize) -> NodeResult<Box<dyn Worker + '_>>;
}

/// The parameters of a kind that has none.
#[derive(Clone, Copy, Debug, serde::Deserialize, Serialize, JsonSchema)]
pub struct NoParams {}

/// Parameters as JSON. It goes by way of text, so that an f32 keeps its short form.
pub fn to_json(params: &impl Serialize) -> NodeResult<Value> {
    Ok(serde_json::to_string(params)?.parse()?)
}

/// What a node left in the checkpoint that the run goes on from.
#[derive(Clone, Debug)]
pub struct Resume {
    /// The last step that the checkpoint holds.
    pub step: u64,
    /// What the node put on that step's mark, or null.
    pub state: Value,
    /// Where the files are that it gave to [`Save::write`](crate::Save::write).
    pub folder: PathBuf,
}

/// A running replica.
pub trait Worker {
    /// Goes back to a checkpoint, before any other call.
    fn resume(&mut self, _from: &Resume) -> NodeResult {
        Ok(())
    }

    /// Called when every replica of the stage has loaded, just before items flow.
    fn start(&mut self) {}

    /// A source's next step, or `None` at its end.
    fn next_step(&mut self) -> NodeResult<Option<Step>> {
        Err("a node without inputs must implement next_step".into())
    }

    /// Answers an envelope from each input with one for each output.
    fn process(&mut self, _work: &Work) -> NodeResult<Outputs> {
        Err("a node with inputs must implement process".into())
    }

    /// Ends a step, or a part of one. A node with state puts it in [`Mark::state`] under its own name, and has one
    /// replica unless all have the same.
    fn mark(&mut self, _mark: &mut Mark) -> NodeResult {
        Ok(())
    }

    /// Ends a run in which all before this node went well.
    fn finish(&mut self) -> NodeResult {
        Ok(())
    }

    /// Called when every replica of the stage, on every rank, has finished: the time to put their results together.
    fn conclude(&mut self) -> NodeResult {
        Ok(())
    }
}
