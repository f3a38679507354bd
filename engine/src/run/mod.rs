//! Runs a pipeline: its folder, its processes, and its stages one after another.

mod control;
mod edge;
pub(crate) mod folder;
mod prepare;
pub(crate) mod ranks;
mod replica;
mod stage;
pub(crate) mod summary;

use std::sync::Arc;

use control::{Control, guarded};
use folder::Folder;
use ranks::Peers;
use serde_json::{Value, json};

use crate::{Error, Observer, Pipeline, Rank, Status, Summary};

/// How to run a pipeline.
pub struct RunOptions {
    /// Move a finished run in the output folder aside, and start again.
    pub fresh: bool,
    /// This process's place in the run.
    pub rank: Rank,
    /// Receives the run's events.
    pub observer: Observer,
}

impl Default for RunOptions {
    fn default() -> Self {
        Self { fresh: false, rank: Rank::ALONE, observer: Arc::new(|_| {}) }
    }
}

/// How a run ended without an error.
#[derive(Debug)]
pub enum Outcome {
    /// It ran to its end.
    Finished(Summary),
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
}

impl Pipeline {
    /// Runs every stage. The first failure of any node, or of any other rank, stops all and is returned.
    pub fn run(&self, options: RunOptions) -> Result<Outcome, Error> {
        let RunOptions { fresh, rank, observer } = options;
        let (control, timeout) = (Arc::<Control>::default(), self.file.rank_timeout.0);
        let peers =
            (rank.count > 1).then(|| Peers::start(rank, self.output(), timeout, self.settings(), control.clone()));
        let run = Arc::new(Run { folder: Folder::new(self.output()), control, observer, rank, peers });
        let mut summary = Summary { settings: self.settings(), ..Summary::default() };
        // A wait that was cut short reports what cut it.
        let ran = self.run_stages(&run, fresh, &mut summary).or_else(|error| run.control.conclude().and(Err(error)));
        summary.status = if ran.is_ok() { Status::Finished } else { Status::Failed };
        summary.error = ran.as_ref().err().map(Error::to_string);
        let written = run.folder.write_summary(&summary);
        run.folder.release();
        let ran = ran.and_then(|ran| written.map(|()| ran));
        run.peers.iter().for_each(|peers| peers.leave(ran.as_ref().err()));
        Ok(if ran? { Outcome::Finished(summary) } else { Outcome::AlreadyFinished })
    }

    /// Takes every node through its plan and its warm-up, and stops before any loads. Writes no output.
    pub fn warm_up(&self, observer: Observer) -> Result<(), Error> {
        let run = Arc::new(Run {
            folder: Folder::new(self.output()),
            control: Arc::default(),
            observer,
            rank: Rank::ALONE,
            peers: None,
        });
        for stage in &self.stages {
            for (index, node) in prepare::prepare(&self.graph, stage, self.file.seed, &run)?.nodes {
                let vertex = &self.graph[index];
                guarded(&vertex.name, || (0..vertex.replicas()).try_for_each(|replica| node.warm_up(replica)))?;
            }
            run.control.conclude()?;
        }
        Ok(())
    }

    /// Returns whether there was anything left to run.
    fn run_stages(&self, run: &Arc<Run>, fresh: bool, summary: &mut Summary) -> Result<bool, Error> {
        run.peers.iter().try_for_each(|peers| peers.gather())?;
        let mut wanted = run.rank.index == 0 && run.folder.claim(&summary.settings, fresh)?.is_none();
        if let Some(peers) = &run.peers {
            peers.publish("start", vec![wanted.into()]);
            wanted = peers.receive("start")? == [1];
        }
        if !wanted {
            return Ok(false);
        }
        if !self.file.checkpoint.is_null() {
            tracing::warn!(
                "this version writes no checkpoints, so `checkpoint` has no effect: a stopped run starts over"
            );
        }
        let mut as_run = self.settings();
        for stage in &self.stages {
            let prepared = prepare::prepare(&self.graph, stage, self.file.seed, run)?;
            for (index, node) in &prepared.nodes {
                let name = &self.graph[*index].name;
                let (mut params, devices) = guarded(name, || node.settings())?;
                params.as_object_mut().into_iter().for_each(|params| params.retain(|_, value| *value != Value::Null));
                as_run["nodes"][name]["params"] = params;
                devices.into_iter().for_each(|devices| as_run["nodes"][name]["devices"] = json!(devices));
            }
            run.folder.write_pipeline(&as_run)?;
            stage::run(&self.graph, prepared, run, summary)?;
        }
        Ok(true)
    }
}
