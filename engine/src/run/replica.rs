//! The loop of one replica's thread.

use std::sync::Arc;

use super::edge::{Edge, Stopped};
use super::meter::{Activity, Meter};
use super::progress::Progress;
use crate::message::{Envelope, Message};
use crate::{Mark, MarkKind, NodeResult, Outputs, Port, Work, Worker};

/// The first index from `sent` on that falls to replica `number` of `of`.
fn first_index(sent: u64, number: usize, of: usize) -> u64 {
    sent + (number as u64 + of as u64 - sent % of as u64) % of as u64
}

/// An edge, and the place in the stage of the first replica at its far end.
pub(super) type Link = (Arc<Edge>, usize);

/// One replica's end of an incoming edge.
pub(super) struct Inlet {
    link: Link,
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
    /// `sent` envelopes passed the edge before the run was resumed.
    pub(super) fn new(link: Link, replica: usize, sent: u64) -> Self {
        Self { next: first_index(sent, replica, link.0.consumers), link, state: InletState::Open }
    }

    /// The next envelope of this step. The producer that would send it sends its mark instead when there is none.
    fn read(&mut self, replica: usize, meter: &Meter) -> Result<Option<Envelope>, Stopped> {
        if !matches!(self.state, InletState::Open) {
            return Ok(None);
        }
        let (edge, first) = &self.link;
        let receive = |producer: usize| {
            let _waiting = meter.begin(Activity::Starved(first + producer));
            edge.receive(producer, replica)
        };
        let producer = (self.next % edge.producers as u64) as usize;
        self.state = match receive(producer)? {
            Message::Envelope(envelope) => {
                assert_eq!(envelope.index, self.next, "envelopes arrive in the order of their index");
                self.next += edge.consumers as u64;
                return Ok(Some(envelope));
            }
            Message::Mark(mark) => InletState::AtMark(mark),
            Message::End => InletState::Ended,
        };
        for other in (0..edge.producers).filter(|&other| other != producer) {
            if let (Message::Mark(theirs), InletState::AtMark(mark)) = (receive(other)?, &mut self.state) {
                mark.attached.0.extend(theirs.attached.0);
            }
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
    /// The envelopes that all the node's replicas had answered at the last mark.
    pub(super) sent: u64,
    pub(super) inlets: Vec<Inlet>,
    /// For each output, its edges.
    pub(super) outlets: Vec<(Port, Vec<Link>)>,
    pub(super) meter: Arc<Meter>,
    /// Whether it takes part in checkpoints though it feeds an edge.
    pub(super) learns: bool,
}

impl Replica {
    /// Runs from `step` to the end of the inputs, or of the stage's patience. `place` is its own in the stage.
    pub(super) fn run(
        &mut self,
        worker: &mut dyn Worker,
        mut step: u64,
        progress: &Progress,
        place: usize,
    ) -> NodeResult {
        worker.start();
        let is_source = self.inlets.is_empty();
        let saves = self.learns || self.outlets.iter().all(|(_, links)| links.is_empty());
        let mut patience = if is_source { progress.patience_after(step - 1)? } else { None };
        while patience != Some(0) {
            let mark = if is_source { self.produce(worker, step)? } else { self.consume(worker)? };
            let Some(mut mark) = mark else { break };
            let is_evaluation = mark.kind == MarkKind::Eval && mark.ends_step;
            self.sent += mark.envelopes as u64;
            mark.place.sent.insert(self.node.clone(), self.sent);
            mark.may_be_last |= is_evaluation && patience == Some(1);
            if saves && mark.ends_step {
                let _waiting = self.meter.begin(Activity::Saving);
                mark.save = progress.saves.enter(mark.step, mark.may_be_last)?;
            }
            self.working(tracing::trace_span!("mark", step = mark.step), || worker.mark(&mut mark))?;
            let marked = mark.step;
            let has_saved = mark.save.take().is_some();
            if mark.ends_step {
                progress.passed(place, Some(&mark));
                step += 1;
            }
            // A checkpoint is whole only when the mark has come to every node.
            self.broadcast(&Message::Mark(mark))?;
            if has_saved {
                let _waiting = self.meter.begin(Activity::Saving);
                progress.saves.leave(marked)?;
            }
            if is_evaluation && patience.is_some() {
                let _waiting = self.meter.begin(Activity::Saving);
                patience = progress.patience_after(marked)?;
            }
        }
        self.working(tracing::trace_span!("finish"), || worker.finish())?;
        self.broadcast(&Message::End)?;
        drop(self.meter.begin(Activity::Idle));
        Ok(())
    }

    fn produce(&self, worker: &mut dyn Worker, step: u64) -> NodeResult<Option<Mark>> {
        let Some(yielded) = self.working(tracing::trace_span!("work", step), || worker.next_step())? else {
            return Ok(None);
        };
        let count = yielded.envelopes.len();
        let mut mark = Mark::new(step, &yielded);
        mark.place.counts.insert(self.node.clone(), yielded.counts);
        for (position, outputs) in yielded.envelopes.into_iter().enumerate() {
            self.answer(Envelope { step, kind: mark.kind, index: 0, position, count, items: Vec::new() }, outputs)?;
        }
        Ok(Some(mark))
    }

    /// Works through a step's envelopes, and returns its marks merged; `None` once all inputs have ended.
    fn consume(&mut self, worker: &mut dyn Worker) -> NodeResult<Option<Mark>> {
        loop {
            let read = self.inlets.iter_mut().map(|inlet| inlet.read(self.number, &self.meter));
            let envelopes = read.collect::<Result<Vec<_>, _>>()?;
            let Some(longest) = envelopes.iter().flatten().max_by_key(|envelope| envelope.count) else { break };
            let reply @ Envelope { step, kind, position, count, .. } = Envelope { items: Vec::new(), ..*longest };
            let inputs =
                envelopes.into_iter().map(|envelope| envelope.map(|envelope| envelope.items).unwrap_or_default());
            let work = Work { step, kind, position, is_last: position + self.of >= count, inputs: inputs.collect() };
            let outputs = self.working(tracing::trace_span!("work", step, position), || worker.process(&work))?;
            // The inputs' memory is free before this replica may block on its outputs.
            drop(work);
            self.answer(reply, outputs)?;
        }
        let mut marks: Vec<_> = self.inlets.iter_mut().map(Inlet::take_mark).collect();
        let items = |mark: &mut Option<Mark>| {
            mark.iter_mut().flat_map(|mark| mark.attached.0.drain(..)).map(|(_, item)| item).collect()
        };
        let inputs: Vec<Vec<_>> = marks.iter_mut().map(items).collect();
        let mut merged = marks.into_iter().flatten().map(Ok).reduce(|all, mark| all?.merge(mark?)).transpose()?;
        if let Some(mark) = merged.as_mut().filter(|_| self.number == 0 && inputs.iter().any(|items| !items.is_empty()))
        {
            let work = Work { step: mark.step, kind: mark.kind, position: mark.envelopes, is_last: true, inputs };
            let outputs = self.working(tracing::trace_span!("work", step = mark.step), || worker.process(&work))?;
            mark.attached.0.extend(
                outputs.items.into_iter().flat_map(|(port, items)| items.into_iter().map(move |item| (port, item))),
            );
        }
        Ok(merged)
    }

    /// Sends one envelope on every output.
    fn answer(&self, empty: Envelope, mut outputs: Outputs) -> NodeResult {
        while let Some(make) = outputs.later.take() {
            outputs = self.working(tracing::trace_span!("work", step = empty.step), make)?;
        }
        self.meter.count_envelope();
        let index = self.sent + empty.position as u64;
        if let Some(port) = outputs.items.keys().find(|&&port| port >= self.outlets.len()) {
            return Err(format!("it made an item for output {port}, but declares {}", self.outlets.len()).into());
        }
        for (number, (port, links)) in self.outlets.iter().enumerate() {
            let items = outputs.items.remove(&number).unwrap_or_default();
            if let Some(kind) = items.iter().map(|item| item.kind()).find(|kind| *kind != port.item) {
                return Err(format!("it made {kind} for its output {}, which carries {}", port.name, port.item).into());
            }
            let envelope = Message::Envelope(Envelope { index, items, ..empty });
            for link in links {
                self.send(link, (index % link.0.consumers as u64) as usize, &envelope)?;
            }
        }
        Ok(())
    }

    fn broadcast(&self, message: &Message) -> Result<(), Stopped> {
        for (port, (_, links)) in self.outlets.iter().enumerate() {
            let mut message = message.clone();
            if let Message::Mark(mark) = &mut message {
                mark.attached.0.retain(|(of, _)| *of == port);
            }
            links.iter().try_for_each(|link| {
                (0..link.0.consumers).try_for_each(|consumer| self.send(link, consumer, &message))
            })?;
        }
        Ok(())
    }

    fn send(&self, (edge, first): &Link, consumer: usize, message: &Message) -> Result<(), Stopped> {
        let _waiting = self.meter.begin(Activity::Blocked(first + consumer));
        edge.send(self.number, consumer, message.clone())
    }

    fn working<T>(&self, span: tracing::Span, work: impl FnOnce() -> T) -> T {
        drop(self.meter.begin(Activity::Working));
        span.in_scope(work)
    }
}
