//! A pipeline file that has been checked in full.

mod order;
pub(crate) mod outline;
mod references;
mod wiring;

use std::io::Read;
use std::path::Path;

use petgraph::graph::{DiGraph, NodeIndex};
use serde_json::Value;

use crate::file::report::{KeyPath, Report};
use crate::file::spec::{Checkpoint, EdgeSpec, File, NodeSpec};
use crate::file::{schema, variables, yaml};
use crate::registry::{Annotate, Constructor};
use crate::{Artifact, Bounds, Declaration, Error, Fault, Faults, Placement, Registry};

/// The folder of checkpoints within the output, which no node may be named after.
pub(crate) const CHECKPOINTS: &str = "checkpoints";
/// The largest pipeline file, in bytes.
const LARGEST_FILE: u64 = 1 << 20;

pub(crate) struct Vertex {
    pub(crate) name: String,
    pub(crate) spec: NodeSpec,
    pub(crate) declaration: Declaration,
    pub(crate) advice: &'static str,
    pub(crate) annotate: Annotate,
    pub(crate) writes: &'static [Artifact],
    references: Vec<references::Reference>,
    /// `None` only in a graph with faults.
    pub(crate) constructor: Option<Constructor>,
}

impl Vertex {
    pub(crate) fn replicas(&self) -> usize {
        self.spec.devices.all.len()
    }

    fn path(&self) -> KeyPath {
        KeyPath::default().key("nodes").key(&self.name)
    }
}

pub(crate) struct Wire {
    pub(crate) spec: EdgeSpec,
    /// Its place in the file's list.
    number: usize,
    pub(crate) output: usize,
    pub(crate) input: usize,
}

impl Wire {
    pub(crate) fn bounds(&self) -> Bounds {
        Bounds { capacity: self.spec.capacity, bytes: self.spec.bytes }
    }
}

pub(crate) type Graph = DiGraph<Vertex, Wire>;

/// A graph of nodes that is ready to run.
pub struct Pipeline {
    pub(crate) file: File,
    pub(crate) checkpoint: Checkpoint,
    pub(crate) graph: Graph,
    /// The connected parts in the order they run, each with producers before consumers.
    pub(crate) stages: Vec<Vec<NodeIndex>>,
}

impl Pipeline {
    /// Reads and checks a file, after applying `settings` of the form `KEY=VALUE`. Touches no device, model or data.
    pub fn load(path: &Path, settings: &[String], registry: &Registry) -> Result<Self, Error> {
        Self::parse(&Self::read(path)?, path, settings, registry)
    }

    /// The text of a pipeline file.
    pub fn read(path: &Path) -> Result<String, Error> {
        let mut text = String::new();
        let read = std::fs::File::open(path).and_then(|file| file.take(LARGEST_FILE + 1).read_to_string(&mut text));
        match read {
            Ok(length) if length as u64 <= LARGEST_FILE => Ok(text),
            Ok(_) => Err(unreadable(path, None, "it is larger than 1 MiB; is it really a pipeline file?".into())),
            Err(error) => Err(unreadable(path, None, format!("cannot read it: {error}"))),
        }
    }

    /// Like [`Pipeline::load`], for the text of the file at `path`.
    pub fn parse(text: &str, path: &Path, settings: &[String], registry: &Registry) -> Result<Self, Error> {
        let text = text.trim_start_matches('\u{feff}');
        let mut report = Report::default();
        let mut root = yaml::parse(text, &mut report).map_err(|(message, at)| unreadable(path, at, message))?;
        settings.iter().for_each(|setting| variables::set(&mut root, setting, &mut report));
        let here = path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
        variables::expand(&mut root, &here.to_string_lossy(), &mut report);
        let pipeline = schema::parse(&root, &KeyPath::default(), &mut report).map(|file: File| {
            check_top(&file, &mut report);
            let place = KeyPath::default().key("checkpoint");
            let checkpoint = schema::parse(&file.checkpoint, &place, &mut report).unwrap_or_default();
            let graph = wiring::build(&file, registry, &mut report);
            let stages = order::stages(&graph, &mut report);
            references::check_order(&graph, &stages, &mut report);
            Self { stages, graph, file, checkpoint }
        });
        pipeline.filter(|_| report.is_clean()).ok_or_else(|| report.into_error(&path.to_string_lossy(), text))
    }

    /// The folder that the run writes to.
    pub fn output(&self) -> &Path {
        Path::new(&self.file.output)
    }

    /// The folder of a stage's checkpoints, within the output. The stage that trains has the plain name.
    pub(crate) fn checkpoints(&self, stage: usize) -> String {
        let trains = |&node: &NodeIndex| self.graph[node].declaration.placement == Placement::DataParallel;
        if stage == self.stages.iter().position(|nodes| nodes.iter().any(trains)).unwrap_or(0) {
            return CHECKPOINTS.into();
        }
        format!("{CHECKPOINTS}/stage-{}", self.graph[self.stages[stage][0]].name)
    }

    /// The pipeline as a file's tree, with no variables left.
    pub fn settings(&self) -> Value {
        let mut file = self.file.clone();
        file.checkpoint = serde_json::json!(self.checkpoint);
        file.nodes = self.graph.node_weights().map(|node| (node.name.clone(), serde_json::json!(node.spec))).collect();
        file.edges = self.graph.edge_weights().map(|wire| serde_json::json!(wire.spec)).collect();
        serde_json::json!(file)
    }
}

fn unreadable(path: &Path, position: Option<(usize, usize)>, message: String) -> Error {
    Error::Invalid(Faults(vec![Fault { origin: path.display().to_string(), position, path: String::new(), message }]))
}

fn check_top(file: &File, report: &mut Report) {
    let top = KeyPath::default();
    if file.nodes.is_empty() {
        report.add(top.key("nodes"), "a pipeline needs at least one node");
    }
    if file.output.is_empty() {
        report.add(top.key("output"), "must name a folder");
    }
}
