//! What a replica is doing, and where its time has gone.

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tracing::span::EnteredSpan;

use super::summary::ReplicaReport;

/// What a replica does once items flow. Other replicas are named by their place in the stage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Activity {
    /// Loading, or done.
    Idle,
    Working,
    /// Waiting for input from that replica.
    Starved(usize),
    /// Waiting until that replica makes room.
    Blocked(usize),
    /// Waiting for a checkpoint.
    Saving,
}

struct Reading {
    activity: Activity,
    since: Instant,
    report: ReplicaReport,
}

impl Reading {
    fn until(&self, now: Instant) -> ReplicaTime {
        let ReplicaReport { busy_seconds: busy, starved_seconds: starved, blocked_seconds: blocked, .. } = self.report;
        let seconds = (now - self.since).as_secs_f64();
        match self.activity {
            Activity::Idle => (busy, starved, blocked),
            Activity::Working => (busy + seconds, starved, blocked),
            Activity::Starved(_) => (busy, starved + seconds, blocked),
            Activity::Blocked(_) | Activity::Saving => (busy, starved, blocked + seconds),
        }
    }
}

/// Seconds busy, starved and blocked.
type ReplicaTime = (f64, f64, f64);

pub(super) struct Meter {
    /// The node's name, with the replica's if it has several.
    pub(super) label: String,
    reading: Mutex<Reading>,
}

impl Meter {
    pub(super) fn new(label: String, device: String) -> Self {
        let report = ReplicaReport { device, ..ReplicaReport::default() };
        Self { label, reading: Mutex::new(Reading { activity: Activity::Idle, since: Instant::now(), report }) }
    }

    /// Starts an activity, which lasts until the next. The span marks it in a trace.
    pub(super) fn begin(&self, activity: Activity) -> EnteredSpan {
        let now = Instant::now();
        let reading = &mut *self.reading.lock();
        (reading.report.busy_seconds, reading.report.starved_seconds, reading.report.blocked_seconds) =
            reading.until(now);
        (reading.activity, reading.since) = (activity, now);
        match activity {
            Activity::Starved(_) => tracing::trace_span!("starved"),
            Activity::Blocked(_) => tracing::trace_span!("blocked"),
            Activity::Saving => tracing::trace_span!("waiting for a checkpoint"),
            Activity::Idle | Activity::Working => tracing::Span::none(),
        }
        .entered()
    }

    pub(super) fn count_envelope(&self) {
        self.reading.lock().report.envelopes += 1;
    }

    /// What the replica is doing, and for how long it has been.
    pub(super) fn activity(&self) -> (Activity, Duration) {
        let reading = self.reading.lock();
        (reading.activity, reading.since.elapsed())
    }

    pub(super) fn report(&self) -> ReplicaReport {
        let reading = self.reading.lock();
        let (busy_seconds, starved_seconds, blocked_seconds) = reading.until(Instant::now());
        ReplicaReport { busy_seconds, starved_seconds, blocked_seconds, ..reading.report.clone() }
    }
}

/// Who waits on whom, with the replicas that wait on nobody first.
pub(super) fn describe_stall(meters: &[std::sync::Arc<Meter>]) -> String {
    let mut lines: Vec<_> = meters.iter().map(|meter| (meter.activity().0, &meter.label)).collect();
    lines.sort_by_key(|(activity, _)| *activity != Activity::Working);
    let line = |(activity, label)| match activity {
        Activity::Idle => None,
        Activity::Working => Some(format!("{label} is stuck in its own work")),
        Activity::Starved(other) => Some(format!("{label} waits for input from {}", meters[other].label)),
        Activity::Blocked(other) => Some(format!("{label} waits for room at {}", meters[other].label)),
        Activity::Saving => Some(format!("{label} waits for a checkpoint")),
    };
    lines.into_iter().filter_map(line).collect::<Vec<_>>().join("; ")
}
