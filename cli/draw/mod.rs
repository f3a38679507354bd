//! `graph`: a pipeline as a picture, in several notations.

mod notations;
mod svg;

use std::collections::BTreeSet;

use bytesize::ByteSize;
use dflash_engine::{EdgeOutline, Measurements, NodeOutline, Outline};
use serde_json::json;

use crate::terminal::one_line;

/// Pale fills, one for each set of devices.
const FILLS: [&str; 6] = ["#dbeafe", "#dcfce7", "#fef3c7", "#f3e8ff", "#cffafe", "#fce7f3"];
const BOTTLENECK: &str = "#dc2626";

#[derive(Clone, Copy, clap::ValueEnum)]
pub(crate) enum Format {
    Dot,
    Mermaid,
    Svg,
    Json,
}

impl Format {
    /// The notation that a file's extension stands for.
    pub(crate) fn of_file(path: &std::path::Path) -> Option<Self> {
        let extension = path.extension()?.to_str()?;
        clap::ValueEnum::from_str(if extension == "mmd" { "mermaid" } else { extension }, true).ok()
    }
}

/// A node as all notations show it. Lines are plain text with no control characters.
struct Shape {
    lines: Vec<String>,
    stage: usize,
    fill: &'static str,
    is_bottleneck: bool,
}

/// An edge, or the wait of one stage for another, between shapes by their place.
struct Arrow {
    ends: [usize; 2],
    lines: Vec<String>,
    is_wait: bool,
}

pub(crate) struct Picture<'a> {
    outline: &'a Outline,
    /// The pipeline as a tree, which alone says how replicas are split.
    settings: &'a serde_json::Value,
    measured: Option<&'a Measurements>,
}

/// A node's devices, as they turned out if it has run.
pub(crate) fn devices(node: &NodeOutline, measured: Option<&Measurements>) -> Vec<String> {
    match measured.and_then(|measured| measured.nodes.get(&node.name)) {
        Some(report) => report.replicas.iter().map(|replica| replica.device.clone()).collect(),
        None => node.devices.iter().map(ToString::to_string).collect(),
    }
}

/// Each stage's bottleneck.
pub(crate) fn bottlenecks<'a>(outline: &'a Outline, measured: &Measurements) -> Vec<&'a NodeOutline> {
    let of_stage = |nodes: &'a [NodeOutline]| {
        let name = measured.bottleneck(nodes.iter().map(|node| node.name.as_str()))?;
        nodes.iter().find(|node| node.name == name)
    };
    outline.stages().filter_map(of_stage).collect()
}

impl<'a> Picture<'a> {
    pub(crate) fn new(
        outline: &'a Outline,
        settings: &'a serde_json::Value,
        measured: Option<&'a Measurements>,
    ) -> Self {
        Self { outline, settings, measured }
    }

    /// Each replica's device, or those that it is split over joined by `+`.
    fn replicas(&self, node: &NodeOutline) -> Vec<String> {
        let mut all = devices(node, self.measured).into_iter();
        let entries = self.settings["nodes"][&node.name]["devices"].as_array().into_iter().flatten();
        let sizes = entries.map(|entry| entry.as_array().map_or(1, Vec::len)).chain(std::iter::repeat(1));
        sizes
            .map(|size| all.by_ref().take(size).collect::<Vec<_>>().join("+"))
            .take_while(|replica| !replica.is_empty())
            .collect()
    }

    pub(crate) fn draw(&self, format: Format) -> String {
        match format {
            Format::Dot => notations::dot(&self.shapes(), &self.arrows()),
            Format::Mermaid => notations::mermaid(&self.shapes(), &self.arrows()),
            Format::Svg => svg::draw(&self.shapes(), &self.arrows()),
            Format::Json => format!("{:#}", self.json()),
        }
    }

    fn is_bottleneck(&self) -> impl Fn(&NodeOutline) -> bool {
        let all = self.measured.map(|measured| bottlenecks(self.outline, measured)).unwrap_or_default();
        move |node| all.iter().any(|other| other.name == node.name)
    }

    fn shares(&self, node: &NodeOutline) -> Option<[f64; 3]> {
        Some(self.measured?.nodes.get(&node.name)?.shares())
    }

    fn fill(&self, edge: &EdgeOutline) -> Option<&dflash_engine::EdgeReport> {
        self.measured?.edges.iter().find(|report| report.to == edge.to)
    }

    fn shapes(&self) -> Vec<Shape> {
        let placed = |node| devices(node, self.measured).into_iter().collect::<BTreeSet<_>>();
        let (sets, is_bottleneck): (BTreeSet<_>, _) =
            (self.outline.nodes.iter().map(placed).collect(), self.is_bottleneck());
        let shape = |node: &'a NodeOutline| {
            let devices = self.replicas(node);
            let replicas = if devices.len() > 1 { format!(", {} replicas", devices.len()) } else { String::new() };
            let mut lines = vec![node.name.clone(), format!("{}{replicas}", node.kind)];
            lines.extend(devices.chunks(4).map(|some| some.join(" ")));
            if let Some([busy, starved, blocked]) = self.shares(node).map(|shares| shares.map(|share| share * 100.0)) {
                lines.extend([format!("busy {busy:.0}%"), format!("starved {starved:.0}%, blocked {blocked:.0}%")]);
            }
            lines.extend(is_bottleneck(node).then(|| "bottleneck".into()));
            Shape {
                lines: lines.iter().map(|line| one_line(line)).collect(),
                stage: node.stage,
                fill: FILLS[sets.range(..placed(node)).count() % FILLS.len()],
                is_bottleneck: is_bottleneck(node),
            }
        };
        self.outline.nodes.iter().map(shape).collect()
    }

    fn arrows(&self) -> Vec<Arrow> {
        let place = |name: &str| self.outline.nodes.iter().position(|node| node.name == name);
        let edges = self.outline.edges.iter().filter_map(|edge| {
            let mut lines = vec![edge.item.clone()];
            let ports = [("from", &edge.from), ("to", &edge.to)]
                .map(|(end, name)| Some(format!("{end} {}", name.split_once('.')?.1)));
            lines.extend(ports.into_iter().flatten());
            let bytes = edge.bounds.bytes.map(|bytes| format!(", {}", ByteSize(bytes))).unwrap_or_default();
            lines.push(format!("up to {}{bytes}", edge.bounds.capacity));
            lines.extend(
                self.fill(edge).map(|fill| format!("fill {:.1}, peak {}", fill.mean_envelopes, fill.peak_envelopes)),
            );
            let [from, to] = edge.ends().map(place);
            Some(Arrow { ends: [from?, to?], lines: lines.iter().map(|line| one_line(line)).collect(), is_wait: false })
        });
        let waits = self.outline.nodes.iter().enumerate().filter_map(|(to, node)| {
            Some(Arrow { ends: [place(node.after.as_ref()?)?, to], lines: vec!["then".into()], is_wait: true })
        });
        edges.chain(waits).collect()
    }

    fn json(&self) -> serde_json::Value {
        let is_bottleneck = self.is_bottleneck();
        let node = |node: &NodeOutline| {
            let NodeOutline { name, kind, stage, after, .. } = node;
            let devices = self.replicas(node);
            let mut entry = json!({"name": name, "kind": kind, "replicas": devices.len(), "devices": devices, "stage": stage, "after": after});
            if let Some([busy, starved, blocked]) = self.shares(node) {
                (entry["busy"], entry["starved"], entry["blocked"]) = (busy.into(), starved.into(), blocked.into());
                entry["bottleneck"] = is_bottleneck(node).into();
            }
            entry
        };
        let edge = |edge: &EdgeOutline| {
            let mut entry = json!(edge);
            if let Some(fill) = self.fill(edge) {
                entry["fill"] =
                    json!({"mean": fill.mean_envelopes, "peak": fill.peak_envelopes, "peak_bytes": fill.peak_bytes});
            }
            entry
        };
        let Outline { nodes, edges } = self.outline;
        json!({"nodes": nodes.iter().map(node).collect::<Vec<_>>(), "edges": edges.iter().map(edge).collect::<Vec<_>>()})
    }
}
