//! Runs a pipeline: its folder, its processes, and its stages one after another.

mod artifacts;
mod checkpoint;
pub(crate) mod control;
mod edge;
pub(crate) mod folder;
mod meter;
mod prepare;
mod progress;
pub(crate) mod ranks;
mod replica;
mod resume;
pub(crate) mod saves;
mod stage;
pub(crate) mod summary;
pub(crate) mod tensorboard;

use std::any::Any;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use checkpoint::{CheckpointDir, Saved};
use control::{Control, guarded};
use folder::Folder;
use parking_lot::Mutex;
use ranks::Peers;
use resume::{Course, Redo};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::{Error, Interrupt, Observer, Pipeline, Rank, StageReport, Status, Summary};

/// How to run a pipeline.
pub struct RunOptions {
    /// Move the run in the output folder aside, and start again.
    pub fresh: bool,
    /// This process's place in the run.
    pub rank: Rank,
    /// Receives the run's events.
    pub observer: Observer,
    /// Stops the run from outside. It serves one run.
    pub interrupt: Interrupt,
}

impl Default for RunOptions {
    fn default() -> Self {
        Self { fresh: false, rank: Rank::ALONE, observer: Arc::new(|_| {}), interrupt: Interrupt::default() }
    }
}

/// How a run ended without an error.
#[derive(Debug)]
pub enum Outcome {
    /// It ran to its end.
    Finished(Box<Summary>),
    /// The output folder holds this very run, finished. Nothing was changed.
    AlreadyFinished,
}

/// What all nodes of a run share.
pub(crate) struct Run {
    pub(crate) folder: Folder,
    pub(crate) control: Arc<Control>,
    pub(crate) observer: Observer,
    pub(crate) rank: Rank,
    pub(crate) peers: Option<Arc<Peers>>,
    pub(crate) timeout: Duration,
    pub(crate) started: Mutex<SystemTime>,
    /// See [`Context::earlier_stages`](crate::Context::earlier_stages).
    pub(crate) earlier: OnceLock<Vec<StageReport>>,
    /// No items will flow.
    pub(crate) is_dry: bool,
}

impl Run {
    /// What `make` returns on rank 0, on every rank.
    pub(crate) fn broadcast<T: Serialize + DeserializeOwned, E: From<Error>>(
        &self,
        key: &str,
        make: impl FnOnce() -> Result<T, E>,
    ) -> Result<T, E> {
        let Some(peers) = &self.peers else { return make() };
        if self.rank.index == 0 {
            peers.publish(key, &make()?);
        }
        Ok(peers.receive(key)?)
    }
}

impl Pipeline {
    /// Runs every stage, from the newest whole checkpoint in the output folder. The first failure of any node, or of
    /// any other rank, stops all and is returned.
    pub fn run(&self, options: RunOptions) -> Result<Outcome, Error> {
        let RunOptions { fresh, rank, observer, interrupt } = options;
        let control = interrupt.0;
        let folder = Folder::new(self.output());
        let timeout = self.file.rank_timeout.0;
        let peers = (rank.count > 1)
            .then(|| Peers::start(rank, self.output(), timeout, self.settings(), control.clone()))
            .transpose()?;
        let started = Mutex::new(SystemTime::now());
        let run = Arc::new(Run {
            folder,
            control,
            observer,
            rank,
            peers,
            timeout,
            started,
            earlier: OnceLock::new(),
            is_dry: false,
        });
        let mut summary = Summary { settings: self.settings(), ..Summary::default() };
        // A wait that was cut short reports what cut it.
        let ran = self.run_stages(&run, fresh, &mut summary).or_else(|error| run.control.conclude().and(Err(error)));
        summary.status = Status::after(ran.as_ref().err());
        summary.error = ran.as_ref().err().map(Error::to_string);
        let written = run.folder.write_summary(&summary);
        run.folder.release();
        let ran = ran.and_then(|ran| written.map(|()| ran));
        run.peers.iter().for_each(|peers| peers.leave(ran.as_ref().err()));
        Ok(if ran? { Outcome::Finished(summary.into()) } else { Outcome::AlreadyFinished })
    }

    /// Takes every node through its plan and its warm-up, and stops before any loads. Writes no output.
    pub fn warm_up(&self, observer: Observer) -> Result<(), Error> {
        let run = self.dry_run(observer);
        for stage in &self.stages {
            for (index, node) in prepare::prepare(self, stage, &run, Vec::new())?.nodes {
                let vertex = &self.graph[index];
                guarded(&vertex.name, || (0..vertex.replicas()).try_for_each(|replica| node.warm_up(replica)))?;
            }
            run.control.conclude()?;
        }
        Ok(())
    }

    /// Takes every node through its plan, without any device's memory or any weights. Each stage's nodes find what
    /// `shared` makes in [`Context::shared`](crate::Context::shared), and it is returned with what they left in it.
    pub fn plan<T: Send + Sync + 'static>(&self, shared: impl Fn() -> T) -> Result<Vec<Arc<T>>, Error> {
        let plan = |stage| {
            let value = Arc::new(shared());
            self.plan_stage(stage, vec![value.clone()]).map(|()| value)
        };
        (0..self.stages.len()).map(plan).collect()
    }

    /// The same for the stage of this number, whose nodes find these values.
    pub fn plan_stage(&self, stage: usize, shared: Vec<Arc<dyn Any + Send + Sync>>) -> Result<(), Error> {
        let run = self.dry_run(Arc::new(|_| {}));
        prepare::prepare(self, &self.stages[stage], &run, shared)?;
        run.control.conclude()
    }

    fn dry_run(&self, observer: Observer) -> Arc<Run> {
        let folder = Folder::new(self.output());
        let control = Arc::default();
        let started = Mutex::new(SystemTime::now());
        Arc::new(Run {
            folder,
            control,
            observer,
            rank: Rank::ALONE,
            peers: None,
            timeout: self.file.rank_timeout.0,
            started,
            earlier: OnceLock::new(),
            is_dry: true,
        })
    }

    fn earlier_stages(&self, summary: &Summary) -> Vec<StageReport> {
        let folders = (0..self.stages.len()).map(|number| CheckpointDir(self.output().join(self.checkpoints(number))));
        let saved =
            folders.flat_map(|folder| folder.steps().into_iter().filter_map(move |step| folder.read(step).ok()));
        saved.map(|saved| saved.stage).chain(summary.stages.iter().cloned()).collect()
    }

    /// Returns whether there was anything left to run.
    fn run_stages(&self, run: &Arc<Run>, fresh: bool, summary: &mut Summary) -> Result<bool, Error> {
        let settings = self.settings();
        let mut as_run = self.settings();
        let mut ran = false;
        run.peers.iter().try_for_each(|peers| peers.gather())?;
        let was_finished = run.broadcast("claim", || {
            match run.folder.claim(&settings, fresh)? {
                Some(old) if !old.stages.is_empty() || old.status == Status::Running => *summary = old,
                _ => run.folder.open(summary, |_, _| false)?,
            }
            Ok::<_, Error>(summary.status == Status::Finished && summary.settings == settings && self.redone.is_none())
        })?;
        let earlier = run.broadcast("earlier stages", || Ok::<_, Error>(self.earlier_stages(summary)))?;
        run.earlier.get_or_init(|| earlier);
        let given_before = summary.settings.clone();
        summary.graph = self.outline();
        for (number, nodes) in self.stages.iter().enumerate() {
            // Rank 0 comes here only when the stage before has left all its files.
            let checkpoint_dir = CheckpointDir(self.output().join(self.checkpoints(number)));
            // A checkpoint may have come without the summary.
            let first_start =
                || checkpoint_dir.steps().into_iter().find_map(|step| Some(checkpoint_dir.read(step).ok()?.started));
            let started = || Ok::<_, Error>(first_start().unwrap_or(summary.started));
            *run.started.lock() = run.broadcast(&format!("date of {number}"), started)?;
            let prepared = prepare::prepare(self, nodes, run, Vec::new())
                .and_then(|prepared| Ok((prepared.report(self, number)?, prepared)));
            let (stage, prepared) = match prepared {
                // Its data, its model or its devices may be long gone.
                Err(_) if was_finished && !ran => return Ok(false),
                prepared => prepared?,
            };
            for (index, node) in &prepared.nodes {
                let name = &self.graph[*index].name;
                summary
                    .graph
                    .nodes
                    .iter_mut()
                    .filter(|own| own.name == *name)
                    .for_each(|own| own.advice = node.advice());
                let (mut params, devices) = guarded(name, || node.settings())?;
                params.as_object_mut().into_iter().for_each(|params| params.retain(|_, value| *value != Value::Null));
                as_run["nodes"][name]["params"] = params;
                devices
                    .into_iter()
                    .filter(|_| !self.graph[*index].spec.devices.is_split())
                    .for_each(|devices| as_run["nodes"][name]["devices"] = json!(devices));
            }
            run.peers.iter().try_for_each(|peers| peers.agree(&format!("identity of {number}"), &stage.identity))?;
            let settle = || {
                let has_results = prepared.nodes.iter().all(|(_, node)| node.has_results());
                if !(was_finished && has_results && !ran) {
                    artifacts::verify(self, &summary.stages[..number.min(summary.stages.len())])?;
                }
                let is_edited =
                    |name: &String| given_before["nodes"][name]["params"] != settings["nodes"][name]["params"];
                let redo = match self.redone {
                    Some(redone) if redone == number => Redo::Always,
                    _ if number > 0 && stage.nodes.iter().any(is_edited) => Redo::IfChanged,
                    _ => Redo::Never,
                };
                resume::settle(&run.folder, summary, (number, &stage), &settings, has_results, redo)
            };
            let Course::After(step) = run.broadcast(&format!("course of {number}"), settle)? else {
                run.control.conclude()?;
                continue;
            };
            let saved = if step == 0 {
                Saved::at_start(stage, *run.started.lock())
            } else {
                let saved = checkpoint_dir
                    .read(step)
                    .map_err(|reason| Error::Occupied { path: checkpoint_dir.folder(step), reason })?;
                Saved { stage: stage.continuing(&saved.stage), ..saved }
            };
            run.folder.write_pipeline(&as_run)?;
            let (mut report, measurements) = stage::run(self, prepared, checkpoint_dir, saved, run)?;
            let mut concluded = run.control.conclude();
            if concluded.is_ok() && run.rank.index == 0 {
                concluded = artifacts::record(self, nodes, &mut report);
            }
            (report.finished, ran) = (concluded.is_ok(), true);
            summary.stages.truncate(number);
            summary.record(report);
            summary.measurements.extend(measurements);
            concluded?;
            run.folder.write_summary(summary)?;
            if run.control.is_interrupted() && number + 1 < self.stages.len() {
                return Err(Error::Interrupted { saved: None });
            }
        }
        // A run that was killed between its last stage and its last summary.
        if !ran && run.rank.index == 0 && summary.status != Status::Finished {
            run.folder.open(summary, |_, _| true)?;
        }
        Ok(ran)
    }
}
