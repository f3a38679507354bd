//! Refuses cycles, and puts the graph's connected parts in the order they run.

use std::collections::HashMap;

use petgraph::Direction::Incoming;
use petgraph::algo::{astar, tarjan_scc, toposort};
use petgraph::graph::NodeIndex;
use petgraph::unionfind::UnionFind;
use petgraph::visit::EdgeRef;

use super::Graph;
use crate::file::report::{KeyPath, Report};

pub(super) fn stages(graph: &Graph, report: &mut Report) -> Vec<Vec<NodeIndex>> {
    let Ok(sorted) = toposort(graph, None) else {
        report_cycles(graph, report);
        return Vec::new();
    };
    check_joins(graph, &sorted, report);
    let mut parts = UnionFind::new(graph.node_count());
    graph.edge_references().for_each(|edge| _ = parts.union(edge.source().index(), edge.target().index()));
    let part = |node: NodeIndex| parts.find(node.index());
    let by_name: HashMap<_, _> = graph.node_indices().map(|node| (graph[node].name.as_str(), node)).collect();
    let waits: Vec<(NodeIndex, NodeIndex)> = graph
        .node_indices()
        .filter_map(|node| Some((node, *by_name.get(graph[node].spec.after.as_deref()?)?)))
        .collect();

    // Parts that `after` does not order run in the order of the file.
    let (mut left, mut stages): (Vec<_>, _) = (graph.node_indices().collect(), Vec::new());
    while !left.is_empty() {
        let held: Vec<_> = waits.iter().filter(|(node, after)| left.contains(node) && left.contains(after)).collect();
        let Some(next) = left.iter().map(|&node| part(node)).find(|&p| held.iter().all(|(node, _)| part(*node) != p))
        else {
            for &(node, after) in held {
                let reason =
                    if part(node) == part(after) { "is connected to this node" } else { "never finishes first" };
                report.add(
                    graph[node].path().key("after"),
                    format!("{} {reason}, so this would wait for ever", graph[after].name),
                );
            }
            break;
        };
        left.retain(|&node| part(node) != next);
        stages.push(sorted.iter().copied().filter(|&node| part(node) == next).collect());
    }
    stages
}

fn report_cycles(graph: &Graph, report: &mut Report) {
    for knot in tarjan_scc(graph) {
        let inside =
            graph.edge_references().filter(|edge| knot.contains(&edge.source()) && knot.contains(&edge.target()));
        let Some(closing) = inside.max_by_key(|edge| edge.weight().number) else { continue };
        let (_, chain) =
            astar(graph, closing.target(), |node| node == closing.source(), |_| 1, |_| 0).unwrap_or_default();
        let names: Vec<_> = chain.iter().chain([&closing.target()]).map(|&node| graph[node].name.as_str()).collect();
        let path = KeyPath::default().key("edges").index(closing.weight().number);
        report.add(path, format!("this edge closes a cycle: {}; remove one of its edges", names.join(" -> ")));
    }
}

/// Replicas take envelopes by their running index, so all inputs of a replicated node must share one numbering.
fn check_joins(graph: &Graph, sorted: &[NodeIndex], report: &mut Report) {
    let mut numbering = HashMap::new();
    for &node in sorted {
        let inputs: Vec<NodeIndex> = graph.neighbors_directed(node, Incoming).map(|from| numbering[&from]).collect();
        let shared = inputs.first().copied().filter(|first| inputs.iter().all(|other| other == first));
        if shared.is_none() && !inputs.is_empty() && graph[node].replicas() > 1 {
            report.add(graph[node].path().key("devices"), "a node that joins different sources has one replica");
        }
        numbering.insert(node, shared.unwrap_or(node));
    }
}
