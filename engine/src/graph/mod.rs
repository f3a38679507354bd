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
use crate::file::{extends, schema, variables};
use crate::registry::{Annotate, Constructor};
use crate::{Artifact, Bounds, Declaration, Error, Placement, Registry};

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
    /// The stage that starts over, whatever the output folder has of it.
    pub(crate) redone: Option<usize>,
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
            Ok(_) => {
                Err(Error::unreadable(path, None, "it is larger than 1 MiB; is it really a pipeline file?".into()))
            }
            Err(error) => Err(Error::unreadable(path, None, format!("cannot read it: {error}"))),
        }
    }

    /// Like [`Pipeline::load`], for the text of the file at `path`.
    pub fn parse(text: &str, path: &Path, settings: &[String], registry: &Registry) -> Result<Self, Error> {
        let mut report = Report::default();
        let layers = extends::chain(text, path, &mut report)?;
        let mut root = extends::flatten(&layers);
        settings.iter().for_each(|setting| variables::set(&mut root, setting, &mut report));
        variables::expand(&mut root, &layers[0].folder().to_string_lossy(), &mut report);
        let pipeline = schema::parse(&root, &KeyPath::default(), &mut report).map(|file: File| {
            check_top(&file, &mut report);
            let place = KeyPath::default().key("checkpoint");
            let checkpoint = schema::parse(&file.checkpoint, &place, &mut report).unwrap_or_default();
            let graph = wiring::build(&file, registry, &mut report);
            let stages = order::stages(&graph, &mut report);
            references::check_order(&graph, &stages, &mut report);
            Self { stages, graph, file, checkpoint, redone: None }
        });
        pipeline.filter(|_| report.is_clean()).ok_or_else(|| report.into_error(&layers))
    }

    /// Makes its run move aside what this node's stage and all later ones have left, and do those again.
    pub fn redo(&mut self, node: &str) -> Result<(), String> {
        let stage = self.stages.iter().position(|nodes| nodes.iter().any(|&index| self.graph[index].name == node));
        self.redone =
            Some(stage.ok_or_else(|| schema::unknown("node", node, self.file.nodes.keys().map(String::as_str)))?);
        Ok(())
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

fn check_top(file: &File, report: &mut Report) {
    let top = KeyPath::default();
    if file.nodes.is_empty() {
        report.add(top.key("nodes"), "a pipeline needs at least one node");
    }
    if file.extends.is_some() {
        report.add(top.key("extends"), "can be given only in a file");
    }
    if file.output.is_empty() {
        report.add(top.key("output"), "must name a folder");
    }
}
