//! Decides at which marks a stage saves, and writes each checkpoint in the background.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::Instant;

use parking_lot::{Condvar, Mutex};

use super::Run;
use super::checkpoint::{CheckpointDir, Saved};
use super::control::guarded;
use super::edge::Stopped;
use crate::file::spec::{Checkpoint, Every};
use crate::{Context, Error, NodeResult};

/// A checkpoint that is being made. A node at the end of the graph finds it on the mark, and may add files.
#[derive(Debug)]
pub struct Save {
    step: u64,
    partial: PathBuf,
    declined: AtomicBool,
    ends_run: bool,
    jobs: Mutex<Vec<JoinHandle<Result<Sequel, Error>>>>,
}

/// What a node does once the checkpoint is safe.
type Sequel = Box<dyn FnOnce() -> Result<(), Error> + Send>;

impl Save {
    /// Calls `write` with an empty folder for the node's files, at once and on a thread of its own. Only on rank 0.
    pub fn write(&self, context: &Context, write: impl FnOnce(&Path) -> NodeResult + Send + 'static) -> NodeResult {
        self.write_then(context, |folder| write(folder).map(|()| || Ok(())))
    }

    /// The same, where `write` returns what is to be done once the checkpoint is whole. If that fails, the run does,
    /// and the checkpoint stays.
    pub fn write_then<F: FnOnce() -> NodeResult + Send + 'static>(
        &self,
        context: &Context,
        write: impl FnOnce(&Path) -> NodeResult<F> + Send + 'static,
    ) -> NodeResult {
        if context.rank.index > 0 {
            return Ok(());
        }
        let folder = self.partial.join(&context.name);
        let node = context.name.clone();
        let thread = std::thread::Builder::new().name(format!("{node}'s checkpoint"));
        let job = thread.spawn(move || {
            let _span = tracing::debug_span!("writing state").entered();
            std::fs::create_dir_all(&folder).map_err(Error::writing(&folder))?;
            let sequel = guarded(&node, || write(&folder))?;
            Ok(Box::new(move || guarded(&node, sequel)) as Sequel)
        });
        self.jobs.lock().push(job?);
        Ok(())
    }

    /// Calls this checkpoint off, because the node's state is not worth going back to. Earlier ones stay.
    pub fn decline(&self) {
        self.declined.store(true, Ordering::Relaxed);
    }

    /// Whether a signal has asked for it, so that the run ends here.
    pub fn ends_run(&self) -> bool {
        self.ends_run
    }

    fn join(&self) -> Result<Vec<Sequel>, Error> {
        let jobs = std::mem::take(&mut *self.jobs.lock());
        let results: Vec<_> = jobs.into_iter().map(|job| job.join().expect("a job catches its panics")).collect();
        results.into_iter().collect()
    }
}

struct Schedule {
    /// The last step whose mark a node at the end of the graph has come to.
    reached: u64,
    /// While the ranks agree on a step, marks from this one on wait.
    held: Option<u64>,
    /// How many agreements there have been.
    round: u64,
    /// The steps chosen by the clock or by an interrupt.
    planned: BTreeSet<u64>,
    stop_at: Option<u64>,
    last_planned: Instant,
    /// There is one at a time, so that their memory and disk space stay bounded.
    current: Option<Arc<Save>>,
    writer: Option<JoinHandle<()>>,
    /// The newest whole checkpoint.
    saved: Option<u64>,
    stopped: bool,
}

pub(super) struct Saves {
    run: Arc<Run>,
    checkpoint_dir: CheckpointDir,
    policy: Checkpoint,
    total: Option<u64>,
    schedule: Mutex<Schedule>,
    changed: Condvar,
}

impl Saves {
    /// For a stage of `total` steps that goes on after `done`.
    pub(super) fn new(
        run: Arc<Run>,
        checkpoint_dir: CheckpointDir,
        policy: Checkpoint,
        done: u64,
        total: Option<u64>,
    ) -> Arc<Self> {
        let schedule = Schedule {
            reached: done,
            held: None,
            round: 0,
            planned: BTreeSet::new(),
            stop_at: None,
            last_planned: Instant::now(),
            current: None,
            writer: None,
            saved: (done > 0).then_some(done),
            stopped: false,
        };
        Arc::new(Self { run, checkpoint_dir, policy, total, schedule: Mutex::new(schedule), changed: Condvar::new() })
    }

    /// Called at the end of the graph before a step's last mark. Gives the checkpoint, if one is due there.
    pub(super) fn enter(&self, step: u64, may_be_last: bool) -> Result<Option<Arc<Save>>, Stopped> {
        let mut schedule = self.schedule.lock();
        self.changed.wait_while(&mut schedule, |s| !s.stopped && s.held.is_some_and(|held| step >= held));
        schedule.reached = schedule.reached.max(step);
        let is_regular = match self.policy.every {
            Every::Never => false,
            Every::Steps(every) if step.is_multiple_of(every) => true,
            _ => may_be_last || Some(step) == self.total,
        };
        if !is_regular && !schedule.planned.contains(&step) {
            return Ok(None);
        }
        self.changed.wait_while(&mut schedule, |s| !s.stopped && s.current.as_ref().is_some_and(|s| s.step != step));
        if schedule.stopped {
            return Err(Stopped);
        }
        let partial = self.checkpoint_dir.partial(step);
        let ends_run = schedule.stop_at == Some(step);
        let new =
            || Arc::new(Save { step, partial, declined: AtomicBool::new(false), ends_run, jobs: Mutex::default() });
        Ok(Some(schedule.current.get_or_insert_with(new).clone()))
    }

    /// Called after a mark with a checkpoint. If the run is to end there, no more work is begun.
    pub(super) fn leave(&self, step: u64) -> Result<(), Stopped> {
        let mut schedule = self.schedule.lock();
        self.changed.wait_while(&mut schedule, |schedule| !schedule.stopped && schedule.stop_at == Some(step));
        if schedule.stopped { Err(Stopped) } else { Ok(()) }
    }

    /// Plans a save when the clock or an interrupt calls for one: for the first mark that no end of the graph has
    /// reached on any rank. Each rank proposes its own and holds that mark back, and the latest wins.
    pub(super) fn poll(&self, stage: &str) {
        let schedule = &mut *self.schedule.lock();
        let run = &self.run;
        let key = format!("save {} of {stage}", schedule.round);
        let proposals = || run.peers.as_ref().map(|peers| peers.published::<(u64, bool)>(&key)).unwrap_or_default();
        let stop = run.control.is_interrupted();
        let is_time = matches!(self.policy.every, Every::Time(every) if schedule.last_planned.elapsed() >= every)
            && run.rank.index == 0
            && schedule.current.is_none()
            && schedule.planned.last().is_none_or(|&step| step <= schedule.reached);
        let is_wanted = is_time || stop && schedule.stop_at.is_none() || !proposals().is_empty();
        if schedule.held.is_none() && is_wanted {
            let proposal = (*schedule.held.insert(schedule.reached + 1), stop);
            run.peers.iter().for_each(|peers| peers.publish(&key, &proposal));
        }
        let Some(held) = schedule.held else { return };
        let all = if run.peers.is_some() { proposals() } else { vec![(held, stop)] };
        if all.len() == run.rank.count {
            let step = all.iter().map(|(step, _)| *step).fold(held, u64::max);
            schedule.planned.insert(step);
            schedule.stop_at = schedule.stop_at.or(all.iter().any(|(_, stop)| *stop).then_some(step));
            (schedule.held, schedule.round, schedule.last_planned) = (None, schedule.round + 1, Instant::now());
            self.changed.notify_all();
        }
    }

    /// Says that every replica has finished a step. If it has a checkpoint, that is completed in the background.
    pub(super) fn completed(self: &Arc<Self>, step: u64, saved: impl FnOnce() -> Saved) {
        let mut schedule = self.schedule.lock();
        let Some(save) = schedule.current.clone().filter(|save| save.step == step) else { return };
        let saves = self.clone();
        let saved = saved();
        let thread = std::thread::Builder::new().name("checkpoint".into()).spawn(move || saves.write(&save, &saved));
        match thread {
            Ok(writer) => schedule.writer = Some(writer),
            Err(source) => self.run.control.fail(Error::Write { path: self.checkpoint_dir.folder(step), source }),
        }
    }

    fn write(&self, save: &Save, saved: &Saved) {
        let Run { folder, control, rank, .. } = &*self.run;
        let step = save.step;
        let is_kept = rank.index == 0 && !save.declined.load(Ordering::Relaxed);
        // Other ranks may have files of their own to write for these steps.
        let everywhere =
            self.run.peers.iter().try_for_each(|peers| peers.reach(&format!("saved {}", saved.stage.name), step));
        let written = save.join().and_then(|sequels| {
            everywhere?;
            let _span = tracing::debug_span!("completing a checkpoint", step).entered();
            // The lines of the steps that it holds must be as safe as the checkpoint itself.
            let commit = || folder.sync_logs().and_then(|()| self.checkpoint_dir.commit(saved, self.policy.keep));
            if is_kept {
                commit().map_err(Error::writing(self.checkpoint_dir.folder(step))).map(|()| sequels)
            } else {
                Ok(Vec::new())
            }
        });
        self.discard(save);
        let written = written.and_then(|sequels| sequels.into_iter().try_for_each(|sequel| sequel()));
        let schedule = &mut *self.schedule.lock();
        schedule.current = None;
        schedule.saved = if is_kept && written.is_ok() { Some(step) } else { schedule.saved };
        match written {
            Err(error) => control.fail(error),
            // The other ranks hear of it from this one.
            Ok(()) if schedule.stop_at == Some(step) && rank.index == 0 => {
                control.fail(Error::Interrupted { saved: schedule.saved });
            }
            Ok(()) => {}
        }
        self.changed.notify_all();
    }

    /// Gives back the disk space of a checkpoint that did not get finished.
    fn discard(&self, save: &Save) {
        if self.run.rank.index == 0 {
            let _ = std::fs::remove_dir_all(&save.partial);
        }
    }

    /// Whether a checkpoint is on its way to the disk, which may take long without anything being stuck.
    pub(super) fn is_writing(&self) -> bool {
        self.schedule.lock().writer.as_ref().is_some_and(|writer| !writer.is_finished())
    }

    pub(super) fn stop(&self) {
        self.schedule.lock().stopped = true;
        self.changed.notify_all();
    }

    /// Lets a checkpoint that all replicas have passed land, also after a failure.
    pub(super) fn drain(&self) {
        let writer = self.schedule.lock().writer.take();
        writer.into_iter().for_each(|writer| drop(writer.join()));
        let unfinished = self.schedule.lock().current.take();
        unfinished.iter().for_each(|save| self.discard(save));
    }
}
