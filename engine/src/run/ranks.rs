//! The processes of a run on several machines find and watch each other through the shared output folder.
//!
//! Each keeps rewriting one file, which holds a number that it drew at its start and the numbers that it has read from
//! the others. A file is believed only if it holds the reader's own number, so one left by an earlier run never is.

use std::collections::BTreeMap;
use std::fs::{File, Permissions, TryLockError};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::control::Control;
use super::summary::Status;
use crate::Error;

const BEAT: Duration = Duration::from_millis(200);
/// Schedulers start processes at different times, so a first appearance may take this many timeouts.
const PATIENCE_AT_START: u32 = 5;

/// A process's place in a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rank {
    /// Its number, from 0.
    pub index: usize,
    /// How many processes there are.
    pub count: usize,
}

impl Rank {
    /// A run of one process.
    pub const ALONE: Self = Self { index: 0, count: 1 };

    /// The place that torchrun, Open MPI, MPICH or srun gave this process.
    pub fn from_env() -> Result<Self, Error> {
        // Slurm sets SLURM_NTASKS in a batch script too; only srun sets the size of a step.
        const LAUNCHERS: [[&str; 2]; 4] = [
            ["RANK", "WORLD_SIZE"],
            ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"],
            ["PMI_RANK", "PMI_SIZE"],
            ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS"],
        ];
        let set =
            |names: [&'static str; 2]| Some((names, std::env::var(names[0]).ok()?, std::env::var(names[1]).ok()?));
        let Some((names, index, count)) = LAUNCHERS.into_iter().find_map(set) else { return Ok(Self::ALONE) };
        match (index.parse(), count.parse()) {
            (Ok(index), Ok(count)) if index < count => Ok(Self { index, count }),
            _ => Err(Error::Ranks(format!(
                "{}={index:?} and {}={count:?} are not a rank and a count",
                names[0], names[1]
            ))),
        }
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Heartbeat {
    nonce: u64,
    beat: u64,
    /// By rank, the nonces that this process has read.
    seen: BTreeMap<usize, u64>,
    settings: Value,
    published: BTreeMap<String, Value>,
    status: Status,
    error: String,
}

struct Board {
    own: Heartbeat,
    /// The believed heartbeats of the others, each with when it last changed.
    others: BTreeMap<usize, (Heartbeat, Instant)>,
    /// When this process's own file was last written.
    written: Instant,
}

pub(crate) struct Peers {
    rank: Rank,
    folder: PathBuf,
    timeout: Duration,
    started: Instant,
    control: Arc<Control>,
    board: Mutex<Board>,
    changed: Condvar,
    /// Keeps this rank of a second job out.
    lock: Mutex<Option<File>>,
}

impl Peers {
    /// Starts this process's heartbeat, which goes on until [`Peers::leave`].
    pub(super) fn start(
        rank: Rank,
        output: &Path,
        timeout: Duration,
        settings: Value,
        control: Arc<Control>,
    ) -> Result<Arc<Self>, Error> {
        let board = Board {
            own: Heartbeat { nonce: rand::random(), settings, ..Heartbeat::default() },
            others: BTreeMap::new(),
            written: Instant::now(),
        };
        let folder = output.join(".ranks");
        let path = folder.join(format!("{}.lock", rank.index));
        let lock =
            std::fs::create_dir_all(&folder).and_then(|()| File::options().append(true).create(true).open(&path));
        let lock = lock.map_err(Error::writing(path))?;
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            let reason = "is in use by a run that is still going; choose another output".into();
            return Err(Error::Occupied { path: output.into(), reason });
        }
        let started = Instant::now();
        let board = Mutex::new(board);
        let peers = Arc::new(Self {
            rank,
            folder,
            timeout,
            started,
            control,
            board,
            changed: Condvar::new(),
            lock: Mutex::new(Some(lock)),
        });
        let watcher = peers.clone();
        std::thread::spawn(move || {
            while watcher.board.lock().own.status == Status::Running {
                if let Err(error) = watcher.beat() {
                    watcher.control.fail(error);
                }
                watcher.changed.notify_all();
                std::thread::sleep(BEAT);
            }
        });
        Ok(peers)
    }

    fn file(&self, rank: usize) -> PathBuf {
        self.folder.join(format!("{rank}.json"))
    }

    /// Reads the others' files, rewrites this one's, and reports a process that failed or is lost.
    fn beat(&self) -> Result<(), Error> {
        let others = || (0..self.rank.count).filter(|&rank| rank != self.rank.index);
        let board = &mut *self.board.lock();
        for rank in others() {
            let read =
                std::fs::read(self.file(rank)).ok().and_then(|text| serde_json::from_slice::<Heartbeat>(&text).ok());
            let Some(heartbeat) = read else { continue };
            board.own.seen.insert(rank, heartbeat.nonce);
            // A process that was restarted is not the one that this run knows.
            let is_news = board
                .others
                .get(&rank)
                .is_none_or(|(old, _)| old.nonce == heartbeat.nonce && old.beat != heartbeat.beat);
            if is_news && heartbeat.seen.get(&self.rank.index) == Some(&board.own.nonce) {
                board.others.insert(rank, (heartbeat, Instant::now()));
            }
        }
        board.own.beat += 1;
        let path = self.file(self.rank.index);
        let text = serde_json::json!(board.own).to_string();
        let written = std::fs::create_dir_all(&self.folder)
            .and_then(|()| {
                tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(&self.folder)
            })
            // Not synced: behind a checkpoint's writes that could take longer than the timeout.
            .and_then(|mut file| file.write_all(text.as_bytes()).and_then(|()| Ok(file.persist(&path)?)));
        match written {
            Ok(_) => board.written = Instant::now(),
            Err(source) if board.written.elapsed() > self.timeout => return Err(Error::Write { path, source }),
            Err(_) => {}
        }

        let patience = self.timeout.saturating_mul(PATIENCE_AT_START);
        let span = humantime::format_duration;
        let trouble = |rank| match board.others.get(&rank) {
            None if self.started.elapsed() > patience => Some(format!(
                "rank {rank} did not start within {}; every rank must see the same folder {}",
                span(patience),
                self.folder.display()
            )),
            Some((heartbeat, _)) if heartbeat.settings != board.own.settings => {
                Some(format!("rank {rank} runs a different pipeline; give every rank the same file and --set"))
            }
            Some((heartbeat, _)) if heartbeat.status == Status::Failed => {
                Some(format!("rank {rank} failed: {}", heartbeat.error))
            }
            Some((heartbeat, heard)) if heartbeat.status == Status::Running && heard.elapsed() > self.timeout => {
                Some(format!("rank {rank} is lost: it has been silent for {} (rank_timeout)", span(self.timeout)))
            }
            _ => None,
        };
        if board.others.values().any(|(heartbeat, _)| heartbeat.status == Status::Interrupted) {
            return Err(Error::Interrupted { saved: None });
        }
        others().find_map(trouble).map_or(Ok(()), |message| Err(Error::Ranks(message)))
    }

    fn wait_for<T>(&self, ready: impl Fn(&Board) -> Option<T>) -> Result<T, Error> {
        let mut board = self.board.lock();
        while !self.control.is_stopping() {
            if let Some(value) = ready(&board) {
                return Ok(value);
            }
            self.changed.wait_for(&mut board, BEAT);
        }
        Err(Error::Ranks("the run is stopping".into()))
    }

    /// Waits until every other process has appeared.
    pub(super) fn gather(&self) -> Result<(), Error> {
        self.wait_for(|board| (board.others.len() + 1 == self.rank.count).then_some(()))
    }

    pub(crate) fn publish(&self, key: &str, value: &impl Serialize) {
        self.board.lock().own.published.insert(key.into(), serde_json::json!(value));
    }

    pub(crate) fn withdraw(&self, key: &str) {
        self.board.lock().own.published.remove(key);
    }

    /// Waits for what each process has published under `key`.
    pub(crate) fn gather_all<T: DeserializeOwned>(&self, key: &str) -> Result<Vec<T>, Error> {
        self.wait_for(|board| {
            let of = |rank| if rank == self.rank.index { Some(&board.own) } else { Some(&board.others.get(&rank)?.0) };
            (0..self.rank.count).map(|rank| T::deserialize(of(rank)?.published.get(key)?).ok()).collect()
        })
    }

    /// Refuses ranks whose stages differ in what decides the result, such as their data or their model.
    pub(super) fn agree(&self, key: &str, identity: &BTreeMap<String, Value>) -> Result<(), Error> {
        self.publish(key, identity);
        let all: Vec<BTreeMap<String, Value>> = self.gather_all(key)?;
        for (rank, theirs) in all.iter().enumerate() {
            if let Some(key) = theirs.keys().chain(all[0].keys()).find(|key| theirs.get(*key) != all[0].get(*key)) {
                let [first, other] = [&all[0], theirs].map(|of| of.get(key).unwrap_or(&Value::Null));
                return Err(Error::Ranks(format!(
                    "{key} is {first} on rank 0, but {other} on rank {rank}; give every rank the same files"
                )));
            }
        }
        Ok(())
    }

    /// What the processes have published under `key` so far, this one too.
    pub(super) fn published<T: DeserializeOwned>(&self, key: &str) -> Vec<T> {
        let board = self.board.lock();
        let heartbeats = board.others.values().map(|(heartbeat, _)| heartbeat).chain([&board.own]);
        heartbeats.filter_map(|heartbeat| T::deserialize(heartbeat.published.get(key)?).ok()).collect()
    }

    /// Waits for what rank 0 has published under `key`.
    pub(crate) fn receive<T: DeserializeOwned>(&self, key: &str) -> Result<T, Error> {
        self.wait_for(|board| {
            let first = if self.rank.index == 0 { &board.own } else { &board.others.get(&0)?.0 };
            T::deserialize(first.published.get(key)?).ok()
        })
    }

    /// Waits until every process has come at least this far with what `key` counts.
    pub(super) fn reach(&self, key: &str, count: u64) -> Result<(), Error> {
        self.publish(key, &count);
        let has_reached = |heartbeat: &Heartbeat| heartbeat.published.get(key).and_then(Value::as_u64) >= Some(count);
        self.wait_for(|board| board.others.values().all(|(heartbeat, _)| has_reached(heartbeat)).then_some(()))
    }

    /// Tells the others how this process ended.
    pub(super) fn leave(&self, error: Option<&Error>) {
        {
            let own = &mut self.board.lock().own;
            own.status = Status::after(error);
            own.error = error.map(Error::to_string).unwrap_or_default();
        }
        // If even this cannot be written, the others notice the silence.
        let _ = self.beat();
        self.lock.lock().take();
    }
}
