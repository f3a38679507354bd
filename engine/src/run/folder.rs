//! The run's output folder. Nothing that a run cannot make again gets overwritten.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::path::{Path, PathBuf};

use atomic_write_file::AtomicWriteFile;
use parking_lot::Mutex;
use serde_json::Value;

use super::checkpoint::CheckpointDir;
use super::summary::Summary;
use super::tensorboard;
use crate::Error;
use crate::file::{variables, yaml};
use crate::graph::CHECKPOINTS;

const METRICS: &str = "metrics.jsonl";
const REJECTED: &str = "rejected.jsonl";
pub(super) const SUMMARY: &str = "summary.json";
const PIPELINE: &str = "pipeline.yaml";
const REPORT: &str = "report.html";

/// The files that grow a line at a time.
struct Logs {
    metrics: File,
    rejected: File,
    events: File,
}

pub(crate) struct Folder {
    path: PathBuf,
    /// Keeps other runs out. Ranks other than 0 never have it.
    lock: Mutex<Option<File>>,
    /// Open once the run is free to write: when it is new, or has been found to continue the one that is there.
    logs: Mutex<Option<Logs>>,
}

/// Writes a file that appears whole or not at all, also across a loss of power.
pub fn write_atomically(path: &Path, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> io::Result<()> {
    let mut file = BufWriter::new(AtomicWriteFile::open(path)?);
    write(&mut file)?;
    file.into_inner()?.commit()
}

/// The first of `path.1`, `path.2` and so on that is free.
pub(super) fn unused_name(path: &Path) -> PathBuf {
    let mut names = (1..).map(|number| path.with_added_extension(number.to_string()));
    names.find(|path| !path.exists()).expect("some number is free")
}

/// The names that a run with these settings writes.
fn entries(settings: &Value) -> Vec<&str> {
    let nodes = settings["nodes"].as_object().into_iter().flat_map(|nodes| nodes.keys().map(String::as_str));
    let nodes = nodes.filter(|name| !name.is_empty() && !name.contains(['/', '\\', '.']));
    nodes.chain([METRICS, REJECTED, PIPELINE, CHECKPOINTS, SUMMARY]).collect()
}

/// The lines of a log that are whole.
fn lines(path: &Path) -> impl Iterator<Item = Value> + use<> {
    let lines = File::open(path).into_iter().flat_map(|file| BufReader::new(file).split(b'\n').map_while(Result::ok));
    lines.filter_map(|line| serde_json::from_slice(&line).ok())
}

/// The lines of a run's `metrics.jsonl`.
pub fn read_metrics(output: &Path) -> impl Iterator<Item = Value> {
    lines(&output.join(METRICS))
}

/// The lines of a run's `rejected.jsonl`.
pub fn read_rejected(output: &Path) -> impl Iterator<Item = Value> {
    lines(&output.join(REJECTED))
}

impl Folder {
    pub(super) fn new(path: &Path) -> Self {
        Self { path: path.into(), lock: Mutex::default(), logs: Mutex::default() }
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn occupied(&self, reason: String) -> Error {
        Error::Occupied { path: self.path.clone(), reason }
    }

    /// Makes the folder this run's, and returns the summary of the run that is there. `fresh` moves that one aside.
    pub(super) fn claim(&self, settings: &Value, fresh: bool) -> Result<Option<Summary>, Error> {
        let lock = fs::create_dir_all(&self.path)
            .and_then(|()| File::options().append(true).create(true).open(self.path.join(".lock")));
        let lock = lock.map_err(Error::writing(&self.path))?;
        // A file system without locks gives another error, and then there is nothing more to be done.
        if let Err(fs::TryLockError::WouldBlock) = lock.try_lock() {
            return Err(self.occupied("is in use by a run that is still going; choose another output".into()));
        }
        *self.lock.lock() = Some(lock);
        // Checkpoints are enough to go on from, so they may come to a new machine alone.
        let bare = || Summary { settings: settings.clone(), ..Summary::default() };
        let has_checkpoints = || !CheckpointDir(self.path.join(CHECKPOINTS)).steps().is_empty();
        let is_ours = || has_checkpoints() || [METRICS, PIPELINE].iter().all(|name| self.path.join(name).exists());
        let mut old = match Summary::read(&self.path) {
            Ok(old) => Some(old),
            Err(error) if !fresh && self.path.join(SUMMARY).exists() && is_ours() => {
                let cures = "Put it back as it was; or delete it, to go on from the checkpoints alone; or pass --fresh";
                return Err(self.occupied(format!("holds a damaged {SUMMARY} ({error}). {cures}")));
            }
            Err(_) => (has_checkpoints() || fresh && is_ours()).then(bare),
        };
        if let Some(old) = old.take_if(|_| fresh) {
            let names = entries(&old.settings).into_iter().chain([REPORT]).map(String::from);
            self.move_aside(names.chain(self.event_files()))?;
        }
        let known = old.as_ref().map(|old| entries(&old.settings)).unwrap_or_default();
        let is_foreign = |name: &&str| !known.contains(name) && self.path.join(name).symlink_metadata().is_ok();
        match entries(settings).into_iter().find(is_foreign) {
            Some(name) => {
                Err(self.occupied(format!("holds {name}, which no run wrote there; move it, or choose another output")))
            }
            None => Ok(old),
        }
    }

    /// Moves those of these entries that exist into a new `previous.N`.
    pub(super) fn move_aside(&self, names: impl Iterator<Item = impl AsRef<Path>>) -> Result<(), Error> {
        let aside = unused_name(&self.path.join("previous"));
        let mut moved = false;
        for name in names.filter(|name| self.path.join(name).exists()) {
            let to = aside.join(&name);
            let made = fs::create_dir_all(to.parent().unwrap_or(&aside));
            made.and_then(|()| fs::rename(self.path.join(name), &to)).map_err(Error::writing(to))?;
            moved = true;
        }
        if moved {
            // The lines of what was moved are about to leave the logs.
            for log in [METRICS, REJECTED].into_iter().filter(|log| self.path.join(log).exists()) {
                fs::copy(self.path.join(log), aside.join(log)).map_err(Error::writing(aside.join(log)))?;
            }
            tracing::info!("moved the earlier results to {}", aside.display());
        }
        Ok(())
    }

    fn event_files(&self) -> Vec<String> {
        let entries = self.path.read_dir().into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().into_string().ok()).filter(|n| tensorboard::is_ours(n)).collect()
    }

    /// Starts to write. The logs keep only the lines of which `keep(node, step)` holds, as the others will come again.
    pub(super) fn open(&self, summary: &Summary, keep: impl Fn(&str, u64) -> bool) -> Result<(), Error> {
        let is_kept = |line: &Value| line["node"].as_str().zip(line["step"].as_u64()).is_some_and(|(n, s)| keep(n, s));
        let trimmed = |name| {
            let path = self.path.join(name);
            write_atomically(&path, |file| lines(&path).filter(is_kept).try_for_each(|line| writeln!(file, "{line}")))?;
            File::options().append(true).open(path)
        };
        let open = || {
            // The summary comes first: it is what makes the other files a run's own.
            self.write_summary_now(summary)?;
            let metrics = trimmed(METRICS)?;
            let rejected = trimmed(REJECTED)?;
            self.event_files().into_iter().try_for_each(|name| fs::remove_file(self.path.join(name)))?;
            let mut events = BufWriter::new(File::create(self.path.join(tensorboard::file_name()))?);
            events.write_all(&tensorboard::header())?;
            read_metrics(&self.path).try_for_each(|line| events.write_all(&tensorboard::scalars(&line)))?;
            Ok(Logs { metrics, rejected, events: events.into_inner()? })
        };
        *self.logs.lock() = Some(open().map_err(Error::writing(&self.path))?);
        Ok(())
    }

    fn as_writer(&self, name: &str, write: impl FnOnce(&mut Logs) -> io::Result<()>) -> Result<(), Error> {
        self.logs.lock().as_mut().map_or(Ok(()), |logs| write(logs).map_err(Error::writing(self.path.join(name))))
    }

    pub(crate) fn append_metrics(&self, line: &Value) -> Result<(), Error> {
        self.as_writer(METRICS, |logs| {
            logs.metrics.write_all(format!("{line}\n").as_bytes())?;
            logs.events.write_all(&tensorboard::scalars(line))
        })
    }

    pub(crate) fn append_rejected(&self, line: &Value) -> Result<(), Error> {
        self.as_writer(REJECTED, |logs| logs.rejected.write_all(format!("{line}\n").as_bytes()))
    }

    pub(super) fn sync_logs(&self) -> io::Result<()> {
        [METRICS, REJECTED].into_iter().try_for_each(|name| File::open(self.path.join(name))?.sync_all())
    }

    fn write_summary_now(&self, summary: &Summary) -> io::Result<()> {
        write_atomically(&self.path.join(SUMMARY), |file| writeln!(file, "{:#}", serde_json::json!(summary)))
    }

    pub(super) fn write_summary(&self, summary: &Summary) -> Result<(), Error> {
        self.as_writer(SUMMARY, |_| self.sync_logs().and_then(|()| self.write_summary_now(summary)))
    }

    pub(super) fn write_pipeline(&self, settings: &Value) -> Result<(), Error> {
        let mut settings = settings.clone();
        variables::escape_all(&mut settings);
        let text = yaml::to_yaml(&settings);
        self.as_writer(PIPELINE, |_| {
            write_atomically(&self.path.join(PIPELINE), |file| file.write_all(text.as_bytes()))
        })
    }

    pub(super) fn release(&self) {
        self.logs.lock().take();
        self.lock.lock().take();
    }
}
