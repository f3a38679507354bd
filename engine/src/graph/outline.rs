//! A pipeline's shape, as plain data for drawing it.

use petgraph::visit::EdgeRef;
use serde::{Deserialize, Serialize};

use crate::{Bounds, DeviceName, Pipeline};

/// A node of an [`Outline`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeOutline {
    /// Its name.
    pub name: String,
    /// Its kind.
    pub kind: String,
    /// A device for each replica, and every device of a split one.
    pub devices: Vec<DeviceName>,
    /// The place of its stage in the order they run, from 0.
    pub stage: usize,
    /// The node whose stage it waits for.
    pub after: Option<String>,
    /// What to change if it limits its stage.
    pub advice: String,
}

/// An edge of an [`Outline`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct EdgeOutline {
    /// The producer, as the file names it: `node` or `node.port`.
    pub from: String,
    /// The consumer, likewise.
    pub to: String,
    /// The type of its items.
    pub item: String,
    /// How much may wait on it.
    #[serde(flatten)]
    pub bounds: Bounds,
}

impl EdgeOutline {
    /// The names of the nodes at its ends.
    pub fn ends(&self) -> [&str; 2] {
        [&self.from, &self.to].map(|end| end.split_once('.').map_or(end.as_str(), |(node, _)| node))
    }
}

/// A pipeline's nodes and edges.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Outline {
    /// Stage after stage, producers before consumers.
    pub nodes: Vec<NodeOutline>,
    /// In the order of the file.
    pub edges: Vec<EdgeOutline>,
}

impl Outline {
    /// The nodes of each stage.
    pub fn stages(&self) -> impl Iterator<Item = &[NodeOutline]> {
        self.nodes.chunk_by(|a, b| a.stage == b.stage)
    }
}

impl Pipeline {
    /// The pipeline's shape.
    pub fn outline(&self) -> Outline {
        let staged = self.stages.iter().enumerate().flat_map(|(stage, nodes)| nodes.iter().map(move |&n| (stage, n)));
        let nodes = staged.map(|(stage, index)| {
            let vertex = &self.graph[index];
            NodeOutline {
                name: vertex.name.clone(),
                kind: vertex.spec.kind.clone(),
                devices: vertex.spec.devices.all.clone(),
                stage,
                after: vertex.spec.after.clone(),
                advice: vertex.advice.into(),
            }
        });
        let edges = self.graph.edge_references().map(|edge| {
            let wire = edge.weight();
            let item = self.graph[edge.source()].declaration.outputs[wire.output].item.clone();
            EdgeOutline { from: wire.spec.from.clone(), to: wire.spec.to.clone(), item, bounds: wire.bounds() }
        });
        Outline { nodes: nodes.collect(), edges: edges.collect() }
    }
}
