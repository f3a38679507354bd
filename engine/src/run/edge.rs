//! An edge: a channel for each pair of replicas, under one bound of count and bytes.

use std::time::Instant;

use crossbeam::channel::{Receiver, Sender, unbounded};
use parking_lot::{Condvar, Mutex};

use super::summary::EdgeReport;
use crate::Bounds;
use crate::message::Message;

/// The run has failed, so the caller should leave.
#[derive(Debug, thiserror::Error)]
#[error("the run is stopping")]
pub(crate) struct Stopped;

#[derive(Clone, Copy, Default)]
struct Waiting {
    envelopes: usize,
    marks: usize,
}

struct Fill {
    lanes: Vec<Waiting>,
    envelopes: usize,
    bytes: u64,
    stopped: bool,
    changed: Instant,
    /// The sum of envelopes times the seconds that they waited.
    area: f64,
    report: EdgeReport,
}

impl Fill {
    fn account(&mut self) {
        let now = Instant::now();
        self.area += self.envelopes as f64 * (now - self.changed).as_secs_f64();
        self.changed = now;
    }
}

/// `None` in a channel only wakes its reader.
type Lane = (Sender<Option<Message>>, Receiver<Option<Message>>);

pub(crate) struct Edge {
    pub(crate) producers: usize,
    pub(crate) consumers: usize,
    bounds: Bounds,
    lanes: Vec<Lane>,
    fill: Mutex<Fill>,
    room: Condvar,
}

impl Edge {
    pub(crate) fn new(from: &str, to: &str, producers: usize, consumers: usize, bounds: Bounds) -> Self {
        let report = EdgeReport {
            from: from.into(),
            to: to.into(),
            capacity: bounds.capacity,
            bytes: bounds.bytes,
            ..Default::default()
        };
        let lanes = vec![Waiting::default(); producers * consumers];
        let fill = Fill { lanes, envelopes: 0, bytes: 0, stopped: false, changed: Instant::now(), area: 0.0, report };
        let lanes = (0..producers * consumers).map(|_| unbounded()).collect();
        Self { producers, consumers, bounds, lanes, fill: Mutex::new(fill), room: Condvar::new() }
    }

    /// Blocks until there is room. An empty channel always has room, so the envelope that a consumer is waiting for
    /// can never be kept out by later ones.
    pub(crate) fn send(&self, producer: usize, consumer: usize, message: Message) -> Result<(), Stopped> {
        let lane = producer * self.consumers + consumer;
        let bytes = if let Message::Envelope(envelope) = &message { envelope.bytes() } else { 0 };
        let has_room = |fill: &Fill| match &message {
            Message::Envelope(_) => {
                let fits = self.bounds.bytes.is_none_or(|most| fill.bytes + bytes <= most);
                fill.lanes[lane].envelopes == 0 || (fill.envelopes < self.bounds.capacity && fits)
            }
            Message::Mark(_) => fill.lanes[lane].marks < self.bounds.capacity,
            Message::End => true,
        };
        let mut fill = self.fill.lock();
        self.room.wait_while(&mut fill, |fill| !fill.stopped && !has_room(fill));
        if fill.stopped {
            return Err(Stopped);
        }
        match &message {
            Message::Envelope(_) => {
                fill.account();
                fill.lanes[lane].envelopes += 1;
                fill.envelopes += 1;
                fill.bytes += bytes;
                fill.report.envelopes += 1;
                fill.report.peak_envelopes = fill.report.peak_envelopes.max(fill.envelopes);
                fill.report.peak_bytes = fill.report.peak_bytes.max(fill.bytes);
            }
            Message::Mark(_) => fill.lanes[lane].marks += 1,
            Message::End => {}
        }
        drop(fill);
        self.lanes[lane].0.send(Some(message)).map_err(|_| Stopped)
    }

    pub(crate) fn receive(&self, producer: usize, consumer: usize) -> Result<Message, Stopped> {
        let lane = producer * self.consumers + consumer;
        let message = self.lanes[lane].1.recv().ok().flatten().ok_or(Stopped)?;
        let mut fill = self.fill.lock();
        match &message {
            _ if fill.stopped => return Err(Stopped),
            Message::Envelope(envelope) => {
                fill.account();
                fill.lanes[lane].envelopes -= 1;
                fill.envelopes -= 1;
                fill.bytes -= envelope.bytes();
            }
            Message::Mark(_) => fill.lanes[lane].marks -= 1,
            Message::End => {}
        }
        self.room.notify_all();
        Ok(message)
    }

    pub(crate) fn stop(&self) {
        self.fill.lock().stopped = true;
        self.room.notify_all();
        self.lanes.iter().for_each(|(sender, _)| _ = sender.send(None));
    }

    /// The measurements, for a stage in which items flowed for `seconds`.
    pub(crate) fn report(&self, seconds: f64) -> EdgeReport {
        let mut fill = self.fill.lock();
        fill.account();
        EdgeReport { waiting: fill.envelopes, mean_envelopes: fill.area / seconds.max(1e-9), ..fill.report.clone() }
    }
}
