//! What the replicas of a stage have all reached.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use parking_lot::{Condvar, Mutex};

use super::Run;
use super::checkpoint::Saved;
use super::edge::Stopped;
use super::saves::Saves;
use super::summary::StageReport;
use crate::context::Commons;
use crate::{Event, Mark};

struct Reached {
    arrivals: usize,
    stopped: bool,
    /// Each replica's last mark.
    steps: Vec<u64>,
    /// The marks of the steps that some replica has yet to finish, merged.
    marks: HashMap<u64, Mark>,
    /// The stage after the last step that all have finished.
    saved: Saved,
    /// When items began to flow, and when that step was finished.
    clock: Option<(Instant, Instant)>,
}

pub(super) struct Progress {
    pub(super) run: Arc<Run>,
    pub(super) saves: Arc<Saves>,
    commons: Arc<Commons>,
    replicas: usize,
    reached: Mutex<Reached>,
    arrived: Condvar,
}

impl Saved {
    /// A stage before its first step.
    pub(super) fn at_start(stage: StageReport, started: SystemTime) -> Self {
        Self { started, stage, state: BTreeMap::new(), place: Default::default() }
    }
}

impl Progress {
    pub(super) fn new(run: Arc<Run>, saves: Arc<Saves>, commons: Arc<Commons>, replicas: usize, saved: Saved) -> Self {
        let steps = vec![saved.stage.steps; replicas];
        let marks = HashMap::new();
        let reached = Reached { arrivals: 0, stopped: false, steps, marks, saved, clock: None };
        Self { run, saves, commons, replicas, reached: Mutex::new(reached), arrived: Condvar::new() }
    }

    /// Waits until every replica has come here for the `round`th time. After the second, items flow.
    pub(super) fn barrier(&self, round: usize) -> Result<(), Stopped> {
        let mut reached = self.reached.lock();
        reached.arrivals += 1;
        if reached.arrivals == 2 * self.replicas {
            reached.clock = Some((Instant::now(), Instant::now()));
            self.run.control.start_flowing();
            (self.run.observer)(Event::Started(&reached.saved.stage));
        }
        self.arrived.notify_all();
        self.arrived.wait_while(&mut reached, |reached| !reached.stopped && reached.arrivals < round * self.replicas);
        if reached.stopped { Err(Stopped) } else { Ok(()) }
    }

    /// Notes a replica's mark, or with `None` its end, and announces the steps that all have now finished.
    pub(super) fn passed(&self, replica: usize, mark: Option<&Mark>) {
        let Reached { steps, marks, saved, clock, .. } = &mut *self.reached.lock();
        steps[replica] = mark.map_or(u64::MAX, |mark| mark.step);
        if let Some(mark) = mark {
            marks.entry(mark.step).and_modify(|all| all.absorb(mark)).or_insert_with(|| mark.clone());
        }
        while steps.iter().all(|&step| step > saved.stage.steps)
            && let (Some(mark), Some((_, last))) = (marks.remove(&(saved.stage.steps + 1)), &mut *clock)
        {
            saved.state.extend(mark.state);
            saved.place.extend(&mark.place);
            saved.stage.steps = mark.step;
            saved.stage.counts = saved.place.counts.values().copied().sum();
            saved.stage.counts.tokens = self.commons.generated.lock().unwrap_or(saved.stage.counts.tokens);
            saved.stage.seconds += std::mem::replace(last, Instant::now()).elapsed().as_secs_f64();
            (self.run.observer)(Event::Step(&saved.stage));
            self.saves.completed(mark.step, || Saved { stage: self.with_notes(&saved.stage), ..saved.clone() });
            self.arrived.notify_all();
        }
    }

    /// The evaluations that the stage has left after this step, if they are limited. Then it waits for the step's end,
    /// so that where a stage ends does not depend on how far its sources have run ahead.
    pub(super) fn patience_after(&self, step: u64) -> Result<Option<u64>, Stopped> {
        if self.commons.patience().is_none() {
            return Ok(None);
        }
        let mut reached = self.reached.lock();
        self.arrived.wait_while(&mut reached, |reached| !reached.stopped && reached.saved.stage.steps < step);
        if reached.stopped { Err(Stopped) } else { Ok(self.commons.patience()) }
    }

    fn with_notes(&self, stage: &StageReport) -> StageReport {
        StageReport { notes: self.commons.notes.lock().clone(), ..stage.clone() }
    }

    pub(super) fn report(&self) -> StageReport {
        let reached = self.reached.lock();
        let mut report = self.with_notes(&reached.saved.stage);
        // Rows are still being answered after their step.
        if let Some((tokens, (_, last))) = self.commons.generated.lock().zip(reached.clock) {
            report.counts.tokens = tokens;
            report.seconds += last.elapsed().as_secs_f64();
        }
        report
    }

    /// When items began to flow, once they have.
    pub(super) fn flowing_since(&self) -> Option<Instant> {
        self.reached.lock().clock.map(|(first, _)| first)
    }

    pub(super) fn stop(&self) {
        self.reached.lock().stopped = true;
        self.arrived.notify_all();
        self.saves.stop();
    }
}
