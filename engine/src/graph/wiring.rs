//! Builds the graph from the file's nodes and edges, checking each.

use std::collections::{HashMap, HashSet};

use petgraph::graph::NodeIndex;
use serde_json::Value;

use super::{Graph, Vertex, Wire, references};
use crate::file::report::{KeyPath, Report};
use crate::file::schema::{self, nearest, unknown};
use crate::file::spec::{EdgeSpec, File, NodeSpec};
use crate::{DeviceName, Placement, Port, Registry};

const MOST_NODES: usize = 1000;
const MOST_REPLICAS: usize = 64;

/// A node with a fault of its own is left out, and edges that touch it are not blamed for that.
pub(super) fn build(file: &File, registry: &Registry, report: &mut Report) -> Graph {
    let mut graph = Graph::new();
    if file.nodes.len() > MOST_NODES || file.edges.len() > 10 * MOST_NODES {
        report.add(
            KeyPath::default().key("nodes"),
            format!("a pipeline has at most {MOST_NODES} nodes and ten times as many edges"),
        );
        return graph;
    }
    let mut known = HashMap::new();
    for (name, value) in &file.nodes {
        known.insert(name.as_str(), vertex(name, value, file, registry, report).map(|vertex| graph.add_node(vertex)));
    }
    let mut fed = HashSet::new();
    for (number, value) in file.edges.iter().enumerate() {
        let path = KeyPath::default().key("edges").index(number);
        let Some(spec) = schema::parse::<EdgeSpec>(value, &path, report) else { continue };
        let mut end = |key, text| {
            let found = endpoint(&graph, file, &known, text, key == "to");
            found.map_err(|message| report.add(path.key(key), message)).ok().flatten()
        };
        let from = end("from", &spec.from);
        let to = end("to", &spec.to);
        if to.is_some_and(|to| !fed.insert(to)) {
            report.add(path.key("to"), format!("{} is already fed by another edge; an input takes one", spec.to));
        }
        let (Some((from, output)), Some((to, input))) = (from, to) else { continue };
        let gives = &graph[from].declaration.outputs[output].item;
        let takes = &graph[to].declaration.inputs[input].item;
        if gives != takes {
            let converts = |ports: &[Port], item: &str| ports.iter().any(|port| port.item == item);
            let mut kinds = registry.kinds().iter().map(|kind| &kind.declaration);
            let between = kinds.find(|kind| converts(&kind.inputs, gives) && converts(&kind.outputs, takes));
            let cure = between.map(|kind| format!("; put a {} node between them", kind.kind)).unwrap_or_default();
            report.add(path, format!("{} gives {gives}, but {} takes {takes}{cure}", spec.from, spec.to));
        }
        graph.add_edge(from, to, Wire { spec, number, output, input });
    }
    for index in graph.node_indices() {
        let node = &graph[index];
        for (_, port) in node.declaration.inputs.iter().enumerate().filter(|(input, _)| !fed.contains(&(index, *input)))
        {
            let message =
                format!("its input {:?} is not connected; add an edge from a node that gives {}", port.name, port.item);
            report.add(node.path(), message);
        }
    }
    graph
}

fn vertex(name: &str, value: &Value, file: &File, registry: &Registry, report: &mut Report) -> Option<Vertex> {
    let path = KeyPath::default().key("nodes").key(name);
    let plain = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '_';
    if name.is_empty() || name.len() > 100 || !name.chars().all(plain) || name == "checkpoints" {
        report.add(
            path.clone(),
            "a node's name is also a folder's: use up to 100 letters, digits, - and _, and not \"checkpoints\"",
        );
    }
    let mut spec: NodeSpec = schema::parse(value, &path, report)?;
    if let Some(after) = spec.after.as_ref().filter(|after| !file.nodes.contains_key(*after)) {
        report.add(path.key("after"), unknown("node", after, file.nodes.keys().map(String::as_str)));
    }
    let kind = registry.find(&spec.kind).map_err(|message| report.add(path.key("kind"), message)).ok()?;
    let references = references::resolve(&mut spec.params, &path.key("params"), kind, (file, registry), report);
    let mut declaration = kind.declaration.clone();
    let constructor = (kind.parse)(&spec.params, &path.key("params"), report).map(|(constructor, ports)| {
        ports.into_iter().for_each(|ports| [declaration.inputs, declaration.outputs] = ports);
        constructor
    });
    // A kind with no ports of its own takes them from its parameters, which are at fault.
    if constructor.is_none() && declaration.inputs.is_empty() && declaration.outputs.is_empty() {
        return None;
    }
    let single = declaration.placement == Placement::OneCpu;
    let problem = match spec.devices.all[..] {
        [] => Some("must list at least one device".into()),
        [DeviceName::Cuda(_)] | [_, _, ..] if single => Some(format!("a {} runs as one replica on the CPU", spec.kind)),
        [_, _, ..] if declaration.inputs.is_empty() => Some("a node without inputs has one replica".into()),
        _ if spec.devices.is_split() && !kind.splits => {
            Some(format!("a {} cannot be split over devices; list one device for each replica", spec.kind))
        }
        _ if spec.devices.all.len() > MOST_REPLICAS => Some(format!("a node has at most {MOST_REPLICAS} replicas")),
        _ => None,
    };
    problem.into_iter().for_each(|message: String| report.add(path.key("devices"), message));
    Some(Vertex {
        name: name.into(),
        spec,
        declaration,
        advice: kind.advice,
        annotate: kind.annotate,
        writes: kind.writes,
        references,
        constructor,
    })
}

/// The node and port that `node` or `node.port` names; `None` for a node that was left out.
fn endpoint(
    graph: &Graph,
    file: &File,
    known: &HashMap<&str, Option<NodeIndex>>,
    text: &str,
    is_input: bool,
) -> Result<Option<(NodeIndex, usize)>, String> {
    let (name, port) = text.split_once('.').map_or((text, None), |(name, port)| (name, Some(port)));
    let node = known.get(name).ok_or_else(|| unknown("node", name, file.nodes.keys().map(String::as_str)))?;
    let Some(node) = *node else { return Ok(None) };
    let declaration = &graph[node].declaration;
    let (side, ports) = if is_input { ("input", &declaration.inputs) } else { ("output", &declaration.outputs) };
    let names = || ports.iter().map(|port| port.name.as_str());
    let position = match (port, ports.len()) {
        (_, 0) => Err(format!("{name} has no {side}")),
        (Some(port), _) => names().position(|other| other == port).ok_or_else(|| unknown(side, port, names())),
        (None, 1) => Ok(0),
        (None, _) => Err(format!(
            "{name} has several {side}s; name one, as in {name}.{}",
            nearest(name, names()).unwrap_or(&ports[0].name)
        )),
    };
    Ok(Some((node, position?)))
}
