//! The run's output folder. Nothing that is already there gets overwritten.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use serde_json::Value;

use super::summary::{Status, Summary};
use crate::Error;
use crate::file::{variables, yaml};

pub(crate) const METRICS: &str = "metrics.jsonl";
pub(crate) const REJECTED: &str = "rejected.jsonl";
const SUMMARY: &str = "summary.json";
const PIPELINE: &str = "pipeline.yaml";

pub(crate) struct Folder {
    path: PathBuf,
    /// The lock that makes this process the folder's writer. Ranks other than 0 never have it.
    claim: Mutex<Option<File>>,
}

/// Writes by rename, so that a reader never sees half a file.
pub(super) fn replace(path: &Path, contents: &[u8]) -> io::Result<()> {
    let partial = path.with_extension("partial");
    fs::write(&partial, contents)?;
    fs::rename(partial, path)
}

/// The names that a run with these settings writes.
fn entries(settings: &Value) -> impl Iterator<Item = &str> {
    let nodes = settings["nodes"].as_object().into_iter().flat_map(|nodes| nodes.keys().map(String::as_str));
    nodes.filter(|name| !name.contains(['/', '\\', '.'])).chain([METRICS, REJECTED, PIPELINE, "checkpoints", SUMMARY])
}

impl Folder {
    pub(super) fn new(path: &Path) -> Self {
        Self { path: path.into(), claim: Mutex::default() }
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// Makes the folder this run's. Returns the summary instead if the same run has finished there.
    pub(super) fn claim(&self, settings: &Value, fresh: bool) -> Result<Option<Summary>, Error> {
        let occupied = |reason: String| Error::Occupied { path: self.path.clone(), reason };
        let lock = fs::create_dir_all(&self.path)
            .and_then(|()| File::options().append(true).create(true).open(self.path.join(".lock")));
        let lock = lock.map_err(Error::writing(&self.path))?;
        // A file system without locks gives another error, and then there is nothing more to be done.
        if let Err(fs::TryLockError::WouldBlock) = lock.try_lock() {
            return Err(occupied("is in use by a run that is still going; choose another output".into()));
        }
        let old = fs::read(self.path.join(SUMMARY)).ok().and_then(|text| serde_json::from_slice::<Summary>(&text).ok());
        match old {
            Some(old) if old.status == Status::Finished && !fresh && old.settings == *settings => return Ok(Some(old)),
            Some(old) if old.status == Status::Finished && !fresh => {
                return Err(occupied(
                    "holds a finished run with other settings; choose another output, or pass --fresh".into(),
                ));
            }
            Some(old) => self.move_aside(&old).map_err(Error::writing(&self.path))?,
            None => {}
        }
        if let Some(name) = entries(settings).find(|name| self.path.join(name).symlink_metadata().is_ok()) {
            return Err(occupied(format!("holds {name}, which no run wrote there; move it, or choose another output")));
        }
        *self.claim.lock() = Some(lock);
        self.write_summary(&Summary { settings: settings.clone(), ..Summary::default() })?;
        [METRICS, REJECTED].into_iter().try_for_each(|name| self.write(name, b"")).map(|()| None)
    }

    /// Moves an old run's own entries into `previous.N`. A run that never got to its first step leaves nothing.
    fn move_aside(&self, old: &Summary) -> io::Result<()> {
        let present =
            || entries(&old.settings).map(|name| (name, self.path.join(name))).filter(|(_, path)| path.exists());
        if old.status == Status::Failed && old.steps == 0 && present().all(|(_, path)| path.is_file()) {
            return present().try_for_each(|(_, path)| fs::remove_file(path));
        }
        let mut names = (1..).map(|number| self.path.join(format!("previous.{number}")));
        let aside = names.find(|path| !path.exists()).expect("some number is free");
        fs::create_dir(&aside)?;
        present().try_for_each(|(name, path)| fs::rename(path, aside.join(name)))?;
        tracing::info!("moved the earlier run to {}", aside.display());
        Ok(())
    }

    fn as_writer(&self, name: &str, write: impl FnOnce(&Path) -> io::Result<()>) -> Result<(), Error> {
        let (claim, path) = (self.claim.lock(), self.path.join(name));
        claim.as_ref().map_or(Ok(()), |_| write(&path).map_err(Error::writing(path)))
    }

    fn write(&self, name: &str, contents: &[u8]) -> Result<(), Error> {
        self.as_writer(name, |path| replace(path, contents))
    }

    pub(crate) fn append(&self, name: &str, line: &Value) -> Result<(), Error> {
        self.as_writer(name, |path| {
            File::options().append(true).create(true).open(path)?.write_all(format!("{line}\n").as_bytes())
        })
    }

    pub(super) fn write_summary(&self, summary: &Summary) -> Result<(), Error> {
        self.write(SUMMARY, format!("{:#}\n", serde_json::json!(summary)).as_bytes())
    }

    pub(super) fn write_pipeline(&self, settings: &Value) -> Result<(), Error> {
        let mut settings = settings.clone();
        variables::escape_all(&mut settings);
        self.write(PIPELINE, yaml::to_text(&settings).as_bytes())
    }

    pub(super) fn release(&self) {
        self.claim.lock().take();
    }
}
