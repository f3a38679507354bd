//! Runs one connected part of the graph, a thread per replica, and watches it.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use crossbeam::channel::{Receiver, RecvTimeoutError, unbounded};
use petgraph::Direction::Incoming;
use petgraph::graph::{EdgeIndex, NodeIndex};
use petgraph::visit::EdgeRef;

use super::Run;
use super::checkpoint::{CheckpointDir, Saved};
use super::control::guarded;
use super::edge::Edge;
use super::meter::{Meter, describe_stall};
use super::prepare::Prepared;
use super::progress::Progress;
use super::replica::{Inlet, Replica};
use super::saves::Saves;
use super::summary::{Measurements, NodeReport, StageReport};
use crate::context::Commons;
use crate::graph::Graph;
use crate::registry::AnyNode;
use crate::{Error, Event, Pipeline, Placement, Resume};

/// After a failure, a replica that is stuck in a library for this long is left behind.
const GRACE: Duration = Duration::from_secs(20);
const TICK: Duration = Duration::from_millis(50);
/// A stall is warned of this many times sooner than it ends the run.
const WARNING_FACTOR: u32 = 5;

/// A stage's edges and its replicas' meters.
struct Wiring<'a> {
    graph: &'a Graph,
    edges: BTreeMap<EdgeIndex, Arc<Edge>>,
    /// Each node's first place among the meters.
    places: HashMap<NodeIndex, usize>,
    meters: Vec<Arc<Meter>>,
}

impl<'a> Wiring<'a> {
    fn new(graph: &'a Graph, prepared: &Prepared) -> Result<Self, Error> {
        let mut wiring = Self { graph, edges: BTreeMap::new(), places: HashMap::new(), meters: Vec::new() };
        for (index, node) in &prepared.nodes {
            let name = &graph[*index].name;
            let spec = &graph[*index].spec;
            let devices = guarded(name, || node.settings())?.1.unwrap_or_else(|| spec.devices.all.clone());
            wiring.places.insert(*index, wiring.meters.len());
            for (number, device) in devices.iter().enumerate() {
                let label =
                    if devices.len() == 1 { name.clone() } else { format!("{name} (replica {number} on {device})") };
                wiring.meters.push(Arc::new(Meter::new(label, device.to_string())));
            }
            for edge in graph.edges(*index) {
                let wire = edge.weight();
                let [from, to] = [*index, edge.target()].map(|end| graph[end].replicas());
                let new = Edge::new(&wire.spec.from, &wire.spec.to, from, to, wire.bounds());
                wiring.edges.insert(edge.id(), Arc::new(new));
            }
        }
        Ok(wiring)
    }

    fn replica(&self, index: NodeIndex, number: usize, saved: &Saved) -> Replica {
        let graph = self.graph;
        let vertex = &self.graph[index];
        let sent = |node: NodeIndex| saved.place.sent.get(&graph[node].name).copied().unwrap_or_default();
        let link = |edge, far| (self.edges[&edge].clone(), self.places[&far]);
        let mut incoming: Vec<_> = graph.edges_directed(index, Incoming).collect();
        incoming.sort_by_key(|edge| edge.weight().input);
        let inlets = incoming.iter().map(|e| Inlet::new(link(e.id(), e.source()), number, sent(e.source())));
        let leaving =
            |port| graph.edges(index).filter(|e| e.weight().output == port).map(|e| link(e.id(), e.target())).collect();
        Replica {
            node: vertex.name.clone(),
            number,
            of: vertex.replicas(),
            sent: sent(index),
            inlets: inlets.collect(),
            outlets: vertex.declaration.outputs.iter().zip(0..).map(|(port, i)| (port.clone(), leaving(i))).collect(),
            meter: self.meters[self.places[&index] + number].clone(),
            learns: vertex.declaration.placement == Placement::DataParallel,
        }
    }

    fn measure(&self, progress: &Progress) -> Measurements {
        let seconds = progress.flowing_since().map_or(0.0, |start| start.elapsed().as_secs_f64());
        let node = |(&index, &first): (&NodeIndex, &usize)| {
            let vertex = &self.graph[index];
            let replicas = self.meters[first..][..vertex.replicas()].iter().map(|meter| meter.report()).collect();
            (vertex.name.clone(), NodeReport { kind: vertex.spec.kind.clone(), replicas })
        };
        let edges = self.edges.values().map(|edge| edge.report(seconds)).collect();
        Measurements { nodes: self.places.iter().map(node).collect(), edges }
    }

    /// Until all threads have ended: shows the measurements, plans saves and looks out for a stall.
    fn watch(&self, all_ended: &Receiver<()>, progress: &Progress, commons: &Commons, name: &str, limit: Duration) {
        let run = &progress.run;
        let mut has_warned = false;
        while all_ended.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout) {
            if run.control.is_stopping() {
                let _ = all_ended.recv_timeout(GRACE);
                return;
            }
            let Some(start) = progress.flowing_since() else { continue };
            progress.saves.poll(name);
            (run.observer)(Event::Measured(&self.measure(progress)));
            if progress.saves.is_writing() {
                commons.advance();
            }
            let since_change = self.meters.iter().map(|meter| meter.activity().1);
            let quiet = since_change.fold(start.elapsed().min(commons.advanced.lock().elapsed()), Duration::min);
            let stall = |span| {
                format!("nothing has moved for {}: {}", humantime::format_duration(span), describe_stall(&self.meters))
            };
            if quiet >= limit {
                run.control.fail(Error::Stalled(stall(limit)));
            } else if quiet >= limit / WARNING_FACTOR && !has_warned {
                tracing::warn!("{}", stall(limit / WARNING_FACTOR));
            }
            has_warned = quiet >= limit / WARNING_FACTOR;
        }
    }
}

/// Runs the stage from `saved` to its end or its first failure, which [`Control::conclude`] then gives.
///
/// [`Control::conclude`]: super::control::Control::conclude
pub(super) fn run(
    pipeline: &Pipeline,
    prepared: Prepared,
    checkpoint_dir: CheckpointDir,
    saved: Saved,
    run: &Arc<Run>,
) -> Result<(StageReport, Measurements), Error> {
    let graph = &pipeline.graph;
    let StageReport { name, steps: done, total, .. } = &saved.stage;
    let wiring = Wiring::new(graph, &prepared)?;
    let commons = prepared.commons;
    commons.notes.lock().clone_from(&saved.stage.notes);
    let saves = Saves::new(run.clone(), checkpoint_dir.clone(), pipeline.checkpoint, *done, *total);
    let progress = Arc::new(Progress::new(run.clone(), saves, commons.clone(), wiring.meters.len(), saved.clone()));
    let to_wake = progress.clone();
    let to_stop = wiring.edges.clone();
    run.control.on_stop(move || {
        to_wake.stop();
        to_stop.values().for_each(|edge| edge.stop());
    });

    // Nothing is sent on this channel: it closes when the last thread has ended.
    let (alive, all_ended) = unbounded::<()>();
    for (index, node) in prepared.nodes {
        let vertex = &graph[index];
        let node = Arc::<dyn AnyNode>::from(node);
        for number in 0..vertex.replicas() {
            let life = Life {
                node: node.clone(),
                replica: wiring.replica(index, number, &saved),
                place: wiring.places[&index] + number,
                resume: Resume {
                    step: *done,
                    state: saved.state.get(&vertex.name).cloned().unwrap_or_default(),
                    folder: checkpoint_dir.folder(*done).join(&vertex.name),
                },
                end: format!("end of {name}"),
                progress: progress.clone(),
            };
            let label = life.replica.meter.label.clone();
            let alive = alive.clone();
            let thread = std::thread::Builder::new().name(label.clone()).spawn(move || {
                life.live();
                drop(alive);
            });
            if let Err(error) = thread {
                run.control.fail(Error::Node { node: label, cause: error.into() });
            }
        }
    }
    drop(alive);
    wiring.watch(&all_ended, &progress, &commons, name, pipeline.file.stall_timeout.0);
    let measurements = wiring.measure(&progress);
    progress.saves.drain();
    Ok((progress.report(), measurements))
}

/// All that a replica's thread has.
struct Life {
    node: Arc<dyn AnyNode>,
    replica: Replica,
    /// Its place in the stage.
    place: usize,
    resume: Resume,
    /// Names the stage's end among the ranks.
    end: String,
    progress: Arc<Progress>,
}

impl Life {
    fn live(self) {
        let Self { node, mut replica, place, resume, end, progress } = self;
        let label = replica.meter.label.clone();
        let number = replica.number;
        // The worker outlives the report of its failure: dropping it may wait for a device that only the stop frees.
        let mut worker = None;
        let result = guarded(&label, || {
            tracing::debug_span!("warm-up", node = label).in_scope(|| node.warm_up(number))?;
            progress.barrier(1)?;
            let loading = tracing::debug_span!("loading", node = label).entered();
            let worker = worker.insert(node.worker(number)?);
            if resume.step > 0 {
                worker.resume(&resume)?;
            }
            drop(loading);
            progress.barrier(2)?;
            replica.run(&mut **worker, resume.step + 1, &progress, place)?;
            progress.passed(place, None);
            // No worker is dropped until all, on every rank, are done: freeing a GPU's memory, or closing a
            // connection, can hang an all-reduce that another replica is still in.
            progress.barrier(3)?;
            progress.run.peers.iter().try_for_each(|peers| peers.reach(&end, 1))?;
            worker.conclude()
        });
        if let Err(error) = result {
            progress.run.control.fail(error);
        }
    }
}
