//! The loop of one replica's thread.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

use super::edge::{Edge, Stopped};
use super::summary::ReplicaReport;
use crate::message::{Envelope, Message};
use crate::{Mark, NodeResult, Outputs, Port, Work, Worker};

/// One replica's end of an incoming edge.
pub(super) struct Inlet {
    edge: Arc<Edge>,
    /// The running index that this replica reads next.
    next: u64,
    state: InletState,
}

enum InletState {
    Open,
    AtMark(Mark),
    Ended,
}

impl Inlet {
    pub(super) fn new(edge: Arc<Edge>, replica: usize) -> Self {
        Self { edge, next: replica as u64, state: InletState::Open }
    }

    /// The next envelope of this step. The producer that would send it sends its mark instead when there is none.
    fn read(&mut self, replica: usize) -> Result<Option<Envelope>, Stopped> {
        if !matches!(self.state, InletState::Open) {
            return Ok(None);
        }
        let producer = (self.next % self.edge.producers as u64) as usize;
        self.state = match self.edge.receive(producer, replica)? {
            Message::Envelope(envelope) => {
                assert_eq!(envelope.index, self.next, "envelopes arrive in the order of their index");
                self.next += self.edge.consumers as u64;
                return Ok(Some(envelope));
            }
            Message::Mark(mark) => InletState::AtMark(mark),
            Message::End => InletState::Ended,
        };
        for other in (0..self.edge.producers).filter(|&other| other != producer) {
            self.edge.receive(other, replica)?;
        }
        Ok(None)
    }

    fn take_mark(&mut self) -> Option<Mark> {
        let InletState::AtMark(mark) = &self.state else { return None };
        let mark = mark.clone();
        self.state = InletState::Open;
        Some(mark)
    }
}

pub(super) struct Replica {
    pub(super) node: String,
    pub(super) number: usize,
    pub(super) of: usize,
    pub(super) inlets: Vec<Inlet>,
    /// For each output, its edges.
    pub(super) outlets: Vec<(Port, Vec<Arc<Edge>>)>,
    pub(super) report: Arc<Mutex<ReplicaReport>>,
}

impl Replica {
    /// Runs to the end of the inputs, calling `passed` with each mark.
    pub(super) fn run(&mut self, worker: &mut dyn Worker, passed: &dyn Fn(&Mark)) -> NodeResult {
        worker.start();
        for step in 1.. {
            let mark = if self.inlets.is_empty() { self.produce(worker, step)? } else { self.consume(worker)? };
            let Some(mut mark) = mark else { break };
            self.timed(|report| &mut report.busy_seconds, || worker.mark(&mut mark))?;
            passed(&mark);
            self.broadcast(&Message::Mark(mark))?;
        }
        worker.finish()?;
        Ok(self.broadcast(&Message::End)?)
    }

    fn produce(&self, worker: &mut dyn Worker, step: u64) -> NodeResult<Option<Mark>> {
        let Some(yielded) = self.timed(|report| &mut report.busy_seconds, || worker.next_step())? else {
            return Ok(None);
        };
        let count = yielded.envelopes.len();
        for (position, outputs) in yielded.envelopes.into_iter().enumerate() {
            self.answer(step, position, count, outputs)?;
        }
        let counts = BTreeMap::from([(self.node.clone(), yielded.counts)]);
        Ok(Some(Mark { step, kind: yielded.kind, state: BTreeMap::new(), counts }))
    }

    /// Works through a step's envelopes, and returns its marks merged; `None` once all inputs have ended.
    fn consume(&mut self, worker: &mut dyn Worker) -> NodeResult<Option<Mark>> {
        loop {
            let start = Instant::now();
            let envelopes = self.inlets.iter_mut().map(|inlet| inlet.read(self.number)).collect::<Result<Vec<_>, _>>();
            self.report.lock().starved_seconds += start.elapsed().as_secs_f64();
            let envelopes = envelopes?;
            let longest = envelopes.iter().flatten().max_by_key(|envelope| envelope.count);
            let Some(&Envelope { step, position, count, .. }) = longest else { break };
            let inputs =
                envelopes.into_iter().map(|envelope| envelope.map(|envelope| envelope.items).unwrap_or_default());
            let work = Work { step, is_last: position + self.of >= count, inputs: inputs.collect() };
            let outputs = self.timed(|report| &mut report.busy_seconds, || worker.process(&work))?;
            // The inputs' memory is free before this replica may block on its outputs.
            drop(work);
            self.answer(step, position, count, outputs)?;
        }
        Ok(self.inlets.iter_mut().filter_map(Inlet::take_mark).reduce(|mut all, mark| {
            all.state.extend(mark.state);
            all.counts.extend(mark.counts);
            all
        }))
    }

    /// Sends one envelope on every output.
    fn answer(&self, step: u64, position: usize, count: usize, mut outputs: Outputs) -> NodeResult {
        let index = {
            let mut report = self.report.lock();
            report.envelopes += 1;
            (report.envelopes - 1) * self.of as u64 + self.number as u64
        };
        if let Some(port) = outputs.0.keys().find(|&&port| port >= self.outlets.len()) {
            return Err(format!("it made an item for output {port}, but declares {}", self.outlets.len()).into());
        }
        for (number, (port, edges)) in self.outlets.iter().enumerate() {
            let items = outputs.0.remove(&number).unwrap_or_default();
            if let Some(item) = items.iter().find(|item| item.kind != port.item) {
                return Err(
                    format!("it made {} for its output {}, which carries {}", item.kind, port.name, port.item).into()
                );
            }
            let envelope = Message::Envelope(Envelope { step, index, position, count, items });
            for edge in edges {
                self.send(edge, (index % edge.consumers as u64) as usize, &envelope)?;
            }
        }
        Ok(())
    }

    fn broadcast(&self, message: &Message) -> Result<(), Stopped> {
        let mut edges = self.outlets.iter().flat_map(|(_, edges)| edges);
        edges.try_for_each(|edge| (0..edge.consumers).try_for_each(|consumer| self.send(edge, consumer, message)))
    }

    fn send(&self, edge: &Edge, consumer: usize, message: &Message) -> Result<(), Stopped> {
        self.timed(|report| &mut report.blocked_seconds, || edge.send(self.number, consumer, message.clone()))
    }

    fn timed<T>(&self, account: fn(&mut ReplicaReport) -> &mut f64, work: impl FnOnce() -> T) -> T {
        let start = Instant::now();
        let result = work();
        *account(&mut self.report.lock()) += start.elapsed().as_secs_f64();
        result
    }
}
