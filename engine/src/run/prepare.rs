//! Makes a stage's nodes and lets them agree with each other, before any of them loads.

use std::any::Any;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use petgraph::Direction::{Incoming, Outgoing};
use petgraph::graph::NodeIndex;
use petgraph::visit::EdgeRef;
use serde_json::json;

use super::Run;
use super::control::guarded;
use super::summary::StageReport;
use crate::context::Commons;
use crate::file::spec::Every;
use crate::registry::AnyNode;
use crate::{Context, Description, DeviceName, Error, Needs, Outlet, Pipeline, Placement, Steps};

/// A stage's nodes, described and planned.
pub(super) struct Prepared {
    pub(super) nodes: Vec<(NodeIndex, Box<dyn AnyNode>)>,
    pub(super) commons: Arc<Commons>,
    steps: Option<u64>,
}

impl Prepared {
    /// Stage `number` of the pipeline, before its first step.
    pub(super) fn report(&self, pipeline: &Pipeline, number: usize) -> Result<StageReport, Error> {
        let graph = &pipeline.graph;
        let mut identity = BTreeMap::from([("seed".into(), json!(pipeline.file.seed))]);
        for (index, node) in self.nodes.iter().filter(|(_, node)| !node.only_watches()) {
            let name = &graph[*index].name;
            let own = guarded(&graph[*index].name, || node.identity())?;
            let mut inputs: Vec<_> = graph.edges_directed(*index, Incoming).map(|edge| edge.weight()).collect();
            inputs.sort_by_key(|wire| wire.input);
            let inputs: String = inputs.iter().map(|wire| format!(", fed by {}", wire.spec.from)).collect();
            identity.insert(format!("the node {name}"), format!("a {}{inputs}", graph[*index].spec.kind).into());
            let entries = own.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
            identity.extend(entries.map(|(key, value)| (format!("{name}'s {key}"), value.clone())));
        }
        let nodes: Vec<_> = self.nodes.iter().map(|(index, _)| graph[*index].name.clone()).collect();
        let name = nodes[0].clone();
        let checkpoints = pipeline.checkpoints(number);
        Ok(StageReport { name, nodes, checkpoints, identity, total: self.steps, ..StageReport::default() })
    }
}

/// The nodes find `resources` among what they share.
pub(super) fn prepare(
    pipeline: &Pipeline,
    stage: &[NodeIndex],
    run: &Arc<Run>,
    resources: Vec<Arc<dyn Any + Send + Sync>>,
) -> Result<Prepared, Error> {
    let graph = &pipeline.graph;
    let commons =
        Commons::new(resources, graph.node_weights().map(|node| (node.name.clone(), node.annotate)).collect());
    let count = |name: &DeviceName| if let DeviceName::Cuda(number) = name { number.saturating_add(1) } else { 1 };
    let gpus_named = graph.node_weights().flat_map(|node| &node.spec.devices.all).map(count).max().unwrap_or(1);
    let learners = stage.iter().filter(|&&index| graph[index].declaration.placement == Placement::DataParallel);
    commons.patience.lock().extend(learners.map(|&index| (graph[index].name.clone(), None)));
    let mut nodes = Vec::new();
    for &index in stage {
        let vertex = &graph[index];
        let outlet = |edge: petgraph::graph::EdgeReference<'_, crate::graph::Wire>| Outlet {
            bounds: edge.weight().bounds(),
            producers: vertex.replicas(),
            consumers: graph[edge.target()].replicas(),
        };
        let context = Context {
            name: vertex.name.clone(),
            devices: vertex.spec.devices.all.clone(),
            groups: vertex.spec.devices.entries.clone(),
            gpus_named,
            saves_regularly: !matches!(pipeline.checkpoint.every, Every::Never),
            outlets: graph.edges(index).map(outlet).collect(),
            seed: pipeline.file.seed,
            rank: run.rank,
            run: run.clone(),
            commons: commons.clone(),
        };
        let constructor = vertex.constructor.as_ref().expect("a pipeline without faults has every node's parameters");
        nodes.push((index, guarded(&vertex.name, || constructor(context))?));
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

    nodes.iter_mut().rev().try_for_each(|(index, node)| guarded(&graph[*index].name, || node.plan()))?;
    let steps =
        downstream.values().filter_map(|description| description.get::<Steps>().ok()).map(|steps| steps.0).max();
    Ok(Prepared { nodes, commons, steps })
}
