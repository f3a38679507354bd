//! Runs one connected part of the graph, a thread per replica.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam::channel::{RecvTimeoutError, unbounded};
use parking_lot::{Condvar, Mutex};
use petgraph::Direction::Incoming;
use petgraph::visit::EdgeRef;

use super::Run;
use super::control::guarded;
use super::edge::{Edge, Stopped};
use super::prepare::Prepared;
use super::replica::{Inlet, Replica};
use super::summary::{NodeReport, ReplicaReport, Summary};
use crate::graph::Graph;
use crate::registry::AnyNode;
use crate::{Counts, Error, Event, Mark};

/// After a failure, a replica that is stuck in a library for this long is left behind.
const GRACE: Duration = Duration::from_secs(20);

/// What the replicas of a stage have all reached.
struct Progress {
    arrivals: usize,
    stopped: bool,
    /// Each replica's last mark.
    steps: Vec<u64>,
    /// The sources' totals at the steps that some replica has yet to finish.
    counts: HashMap<u64, HashMap<String, Counts>>,
    step: u64,
    totals: HashMap<String, Counts>,
    started: Option<Instant>,
    last_step: Option<Instant>,
}

struct Shared {
    run: Arc<Run>,
    replicas: usize,
    total_steps: Option<u64>,
    /// Names the stage's end among the ranks.
    end_key: String,
    progress: Mutex<Progress>,
    arrived: Condvar,
}

impl Shared {
    /// Waits until every replica has come here for the `round`th time. After the second, items flow.
    fn barrier(&self, round: usize) -> Result<(), Stopped> {
        let mut progress = self.progress.lock();
        progress.arrivals += 1;
        if progress.arrivals == 2 * self.replicas {
            progress.started = Some(Instant::now());
            (self.run.observer)(Event::Step { step: 0, total: self.total_steps, counts: Counts::default() });
        }
        self.arrived.notify_all();
        self.arrived
            .wait_while(&mut progress, |progress| !progress.stopped && progress.arrivals < round * self.replicas);
        if progress.stopped { Err(Stopped) } else { Ok(()) }
    }

    /// Notes a replica's mark, or with `None` its end, and announces the steps that all have now finished.
    fn passed(&self, replica: usize, mark: Option<&Mark>) {
        let progress = &mut *self.progress.lock();
        progress.steps[replica] = mark.map_or(u64::MAX, |mark| mark.step);
        if let Some(mark) = mark {
            progress.counts.entry(mark.step).or_default().extend(mark.counts.clone());
        }
        while progress.steps.iter().all(|&step| step > progress.step)
            && let Some(counts) = progress.counts.remove(&(progress.step + 1))
        {
            progress.step += 1;
            progress.totals.extend(counts);
            progress.last_step = Some(Instant::now());
            let counts = progress.totals.values().copied().sum();
            (self.run.observer)(Event::Step { step: progress.step, total: self.total_steps, counts });
        }
    }
}

/// Runs the stage to its end or its first failure, and adds what was measured to the summary either way.
pub(super) fn run(graph: &Graph, prepared: Prepared, run: &Arc<Run>, summary: &mut Summary) -> Result<(), Error> {
    let replicas = prepared.nodes.iter().map(|(index, _)| graph[*index].replicas()).sum();
    let progress = Progress {
        arrivals: 0,
        stopped: false,
        steps: vec![0; replicas],
        counts: HashMap::new(),
        step: 0,
        totals: HashMap::new(),
        started: None,
        last_step: None,
    };
    let shared = Shared {
        run: run.clone(),
        replicas,
        total_steps: prepared.steps,
        end_key: format!("end of {}", graph[prepared.nodes[0].0].name),
        progress: Mutex::new(progress),
        arrived: Condvar::new(),
    };
    let shared = Arc::new(shared);
    let mut edges = std::collections::BTreeMap::new();
    for edge in prepared.nodes.iter().flat_map(|(index, _)| graph.edges(*index)) {
        let (wire, [from, to]) = (edge.weight(), [edge.source(), edge.target()].map(|end| graph[end].replicas()));
        edges.insert(edge.id(), Arc::new(Edge::new(&wire.spec.from, &wire.spec.to, from, to, wire.bounds())));
    }
    let (to_wake, to_stop) = (shared.clone(), edges.clone());
    run.control.on_stop(move || {
        to_wake.progress.lock().stopped = true;
        to_wake.arrived.notify_all();
        to_stop.values().for_each(|edge| edge.stop());
    });

    // Nothing is sent on this channel: it closes when the last thread has ended.
    let (alive, all_ended) = unbounded::<()>();
    let (mut reports, mut ids) = (Vec::new(), 0..);
    for (index, node) in prepared.nodes {
        let (vertex, node) = (&graph[index], Arc::<dyn AnyNode>::from(node));
        let devices = guarded(&vertex.name, || node.settings())?.1.unwrap_or_else(|| vertex.spec.devices.clone());
        let mut incoming: Vec<_> = graph.edges_directed(index, Incoming).collect();
        incoming.sort_by_key(|edge| edge.weight().input);
        let leaving =
            |port| graph.edges(index).filter(|e| e.weight().output == port).map(|e| edges[&e.id()].clone()).collect();
        for ((number, device), id) in devices.iter().enumerate().zip(&mut ids) {
            let report = Arc::new(Mutex::new(ReplicaReport { device: device.to_string(), ..Default::default() }));
            reports.push((vertex, report.clone()));
            let replica = Replica {
                node: vertex.name.clone(),
                number,
                of: devices.len(),
                inlets: incoming.iter().map(|edge| Inlet::new(edges[&edge.id()].clone(), number)).collect(),
                outlets: vertex.declaration.outputs.iter().enumerate().map(|(i, port)| (*port, leaving(i))).collect(),
                report,
            };
            let label = if devices.len() == 1 {
                vertex.name.clone()
            } else {
                format!("{} (replica {number} on {device})", vertex.name)
            };
            let (node, shared, alive, name) = (node.clone(), shared.clone(), alive.clone(), label.clone());
            let thread = std::thread::Builder::new().name(label.clone()).spawn(move || {
                live(&name, &*node, replica, id, &shared);
                drop((node, shared, alive));
            });
            if let Err(error) = thread {
                run.control.fail(Error::Node { node: label, cause: error.into() });
            }
        }
    }
    drop(alive);
    while all_ended.recv_timeout(Duration::from_millis(100)) == Err(RecvTimeoutError::Timeout) {
        if run.control.is_stopping() {
            let _ = all_ended.recv_timeout(GRACE);
            break;
        }
    }

    let progress = shared.progress.lock();
    let seconds = progress.started.zip(progress.last_step).map_or(0.0, |(first, last)| (last - first).as_secs_f64());
    summary.add_stage(progress.step, progress.totals.values().copied().sum(), seconds);
    summary.edges.extend(edges.values().map(|edge| edge.report(seconds)));
    for (vertex, report) in reports {
        let node = NodeReport { kind: vertex.spec.kind.clone(), replicas: Vec::new() };
        summary.nodes.entry(vertex.name.clone()).or_insert(node).replicas.push(report.lock().clone());
    }
    run.control.conclude()
}

/// The whole life of a replica.
fn live(label: &str, node: &dyn AnyNode, mut replica: Replica, id: usize, shared: &Shared) {
    let _span = tracing::debug_span!("replica", node = label).entered();
    // The worker outlives the report of its failure: dropping it may wait for a device that only the stop frees.
    let mut worker = None;
    let result = guarded(label, || {
        node.warm_up(replica.number)?;
        shared.barrier(1)?;
        let worker = worker.insert(node.worker(replica.number)?);
        shared.barrier(2)?;
        replica.run(&mut **worker, &|mark| shared.passed(id, Some(mark)))?;
        shared.passed(id, None);
        // No worker is dropped until all, on every rank, are done: freeing a card's memory, or closing a connection,
        // can hang a reduction that another replica is still in.
        shared.barrier(3)?;
        Ok(shared.run.peers.iter().try_for_each(|peers| peers.meet(&shared.end_key))?)
    });
    if let Err(error) = result {
        shared.run.control.fail(error);
    }
}
