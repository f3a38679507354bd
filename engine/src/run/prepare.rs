//! Makes a stage's nodes and lets them agree with each other, before any of them loads.

use std::collections::HashMap;
use std::sync::Arc;

use petgraph::Direction::{Incoming, Outgoing};
use petgraph::graph::NodeIndex;
use petgraph::visit::EdgeRef;

use super::Run;
use super::control::guarded;
use crate::context::Resources;
use crate::graph::Graph;
use crate::registry::AnyNode;
use crate::{Context, Description, Error, Needs, Outlet, Steps};

/// A stage's nodes, described and planned.
pub(super) struct Prepared {
    pub(super) nodes: Vec<(NodeIndex, Box<dyn AnyNode>)>,
    pub(super) steps: Option<u64>,
}

pub(super) fn prepare(graph: &Graph, stage: &[NodeIndex], seed: u64, run: &Arc<Run>) -> Result<Prepared, Error> {
    let (resources, mut nodes) = (Resources::default(), Vec::new());
    for &index in stage {
        let vertex = &graph[index];
        let outlet = |edge: petgraph::graph::EdgeReference<'_, crate::graph::Wire>| Outlet {
            bounds: edge.weight().bounds(),
            producers: vertex.replicas(),
            consumers: graph[edge.target()].replicas(),
        };
        let context = Context {
            name: vertex.name.clone(),
            devices: vertex.spec.devices.clone(),
            outlets: graph.edges(index).map(outlet).collect(),
            seed,
            rank: run.rank,
            run: run.clone(),
            resources: resources.clone(),
        };
        let maker = vertex.maker.as_ref().expect("a pipeline without faults has every node's parameters");
        nodes.push((index, guarded(&vertex.name, || maker(context))?));
    }

    let mut upstream = HashMap::<NodeIndex, Needs>::new();
    for (index, node) in nodes.iter_mut().rev() {
        let mut needs = Needs::default();
        needs.node.clone_from(&graph[*index].name);
        guarded(&graph[*index].name, || {
            graph.neighbors_directed(*index, Outgoing).try_for_each(|consumer| needs.merge(&upstream[&consumer]))?;
            node.needs(&mut needs)
        })?;
        upstream.insert(*index, needs);
    }

    let mut downstream = HashMap::<NodeIndex, Description>::new();
    for (index, node) in &mut nodes {
        let mut edges: Vec<_> = graph.edges_directed(*index, Incoming).collect();
        edges.sort_by_key(|edge| edge.weight().input);
        let inputs: Vec<_> = edges.iter().map(|edge| downstream[&edge.source()].clone()).collect();
        downstream.insert(*index, guarded(&graph[*index].name, || node.describe(&inputs))?);
    }

    nodes.iter_mut().try_for_each(|(index, node)| guarded(&graph[*index].name, || node.plan()))?;
    let steps =
        downstream.values().filter_map(|description| description.get::<Steps>().ok()).map(|steps| steps.0).max();
    Ok(Prepared { nodes, steps })
}
