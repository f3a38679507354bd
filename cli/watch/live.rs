//! A running stage's graph, a line for each node, edge and GPU, and the sentence about what limits it.

use std::collections::BTreeSet;

use dflash_engine::{DeviceName, EdgeReport, Measurements, NodeOutline, Outline};

use crate::draw::{bottlenecks, devices};
use crate::terminal::one_line;

const GAUGE: usize = 10;

fn gauge(share: f64) -> String {
    let filled = ((share * GAUGE as f64).round() as usize).min(GAUGE);
    format!("[{}{}]", "#".repeat(filled), " ".repeat(GAUGE - filled))
}

pub(super) fn lines(outline: &Outline, measured: &Measurements) -> Vec<String> {
    let nodes: Vec<_> = outline.nodes.iter().filter_map(|node| Some((node, measured.nodes.get(&node.name)?))).collect();
    let limiting = bottlenecks(outline, measured);
    let mut rows = Vec::new();
    let mut used = BTreeSet::new();
    for (node, report) in nodes {
        let [busy, starved, blocked] = report.shares();
        let devices = devices(node, Some(measured));
        let mark = if limiting.iter().any(|other| other.name == node.name) { "  <- limits" } else { "" };
        let shares =
            format!("busy {:3.0}%  starved {:3.0}%  blocked {:3.0}%", busy * 100.0, starved * 100.0, blocked * 100.0);
        rows.push((node.name.clone(), format!("{} {shares}{mark}  {}", gauge(busy), devices.join(" "))));
        used.extend(
            devices
                .iter()
                .filter_map(|name| if let Ok(DeviceName::Cuda(gpu)) = name.parse() { Some(gpu) } else { None }),
        );
        for edge in outline.edges.iter().filter(|edge| edge.ends()[0] == node.name) {
            let Some(EdgeReport { waiting, capacity, .. }) = measured.edges.iter().find(|report| report.to == edge.to)
            else {
                continue;
            };
            let fill =
                format!("{} {waiting}/{capacity} {}", gauge(*waiting as f64 / *capacity as f64), one_line(&edge.item));
            rows.push((format!("  -> {}", one_line(&edge.to)), fill));
        }
    }
    let width = rows.iter().map(|(name, _)| name.chars().count()).max().unwrap_or(0);
    let rows = rows.into_iter().map(|(name, rest)| format!("{name:width$} {rest}"));
    rows.chain(used.into_iter().filter_map(super::gpus::line)).collect()
}

/// For each stage of several nodes, the one that limits it and what to change.
pub(crate) fn limits(outline: &Outline, measured: &Measurements) -> Vec<String> {
    let sentence = |node: &NodeOutline| {
        let used = devices(node, Some(measured));
        let shares_card = |other: &&NodeOutline| {
            other.stage == node.stage
                && other.name != node.name
                && devices(other, Some(measured))
                    .iter()
                    .any(|device| device.starts_with("cuda") && used.contains(device))
        };
        let others: Vec<_> = outline.nodes.iter().filter(shares_card).map(|other| other.name.as_str()).collect();
        let shared = if others.is_empty() {
            String::new()
        } else {
            format!(" on a GPU that it shares with {}", others.join(" and "))
        };
        let busy = measured.nodes[&node.name].shares()[0] * 100.0;
        format!(
            "The limiting stage is {}, busy {busy:.0}% of the time{shared}; to go faster, {}.",
            node.name, node.advice
        )
    };
    bottlenecks(outline, measured).into_iter().map(sentence).collect()
}
