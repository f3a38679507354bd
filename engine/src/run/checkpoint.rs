//! Checkpoints on disk. Each is a folder `step-N` that appears whole or not at all.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::folder::unused_name;
use super::summary::StageReport;
use crate::Error;
use crate::message::Place;

/// The version of the layout, which the nodes' files are part of.
const FORMAT: u64 = 1;
const STATE: &str = "state.json";
const CHECKSUMS: &str = "checksums.json";

/// All that the engine itself needs to go on after a step.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Saved {
    /// When the run first started.
    pub(super) started: SystemTime,
    pub(super) stage: StageReport,
    /// Each node's small state.
    pub(super) state: BTreeMap<String, Value>,
    #[serde(flatten)]
    pub(super) place: Place,
}

/// By path within the checkpoint, each file's bytes and CRC-32.
type Checksums = BTreeMap<String, (u64, u32)>;

pub(super) fn checksum(path: &Path) -> io::Result<(u64, u32)> {
    let mut reader = BufReader::with_capacity(1 << 20, File::open(path)?);
    let mut hash = crc32fast::Hasher::new();
    let mut bytes = 0;
    while let piece @ [_, ..] = reader.fill_buf()? {
        let length = piece.len();
        hash.update(piece);
        reader.consume(length);
        bytes += length as u64;
    }
    Ok((bytes, hash.finalize()))
}

fn read_json<T: serde::de::DeserializeOwned>(folder: &Path, name: &str) -> Result<T, String> {
    let text = fs::read(folder.join(name)).map_err(|error| format!("{name}: {error}"))?;
    serde_json::from_slice(&text).map_err(|error| format!("{name}: {error}"))
}

/// The checkpoints of one stage.
#[derive(Clone)]
pub(super) struct CheckpointDir(pub(super) PathBuf);

impl CheckpointDir {
    pub(super) fn folder(&self, step: u64) -> PathBuf {
        self.0.join(format!("step-{step}"))
    }

    /// Where a checkpoint is until it is whole, and again while it is being deleted.
    pub(super) fn partial(&self, step: u64) -> PathBuf {
        self.folder(step).with_extension("partial")
    }

    /// The steps of the folders whose names end in `suffix`, newest first.
    fn listed(&self, suffix: &str) -> Vec<u64> {
        let names = self.0.read_dir().into_iter().flatten().flatten().map(|entry| entry.file_name());
        let step = |name: std::ffi::OsString| name.to_str()?.strip_prefix("step-")?.strip_suffix(suffix)?.parse().ok();
        let mut steps: Vec<u64> = names.filter_map(step).collect();
        steps.sort_unstable_by(|a, b| b.cmp(a));
        steps
    }

    pub(super) fn steps(&self) -> Vec<u64> {
        self.listed("")
    }

    /// The newest checkpoint that is whole. Each newer one gets a warning.
    pub(super) fn newest(&self) -> Result<Option<Saved>, Error> {
        for step in self.steps() {
            let folder = self.folder(step);
            let format = verify(&folder).and_then(|()| read_json::<Value>(&folder, STATE));
            if let Ok(state) = &format
                && state["format"] != FORMAT
            {
                let reason =
                    format!("has the format {}, and this version reads {FORMAT}; use a newer one", state["format"]);
                return Err(Error::Occupied { path: folder, reason });
            }
            match format.and_then(|_| self.read(step)) {
                Ok(saved) => return Ok(Some(saved)),
                Err(reason) => tracing::warn!(
                    "{} is damaged ({reason}); it is left in place, and an earlier checkpoint is used if there is one",
                    folder.display()
                ),
            }
        }
        Ok(None)
    }

    /// A checkpoint's state, unchecked.
    pub(super) fn read(&self, step: u64) -> Result<Saved, String> {
        let saved: Saved = read_json(&self.folder(step), STATE)?;
        if saved.stage.steps == step { Ok(saved) } else { Err(format!("it holds step {}", saved.stage.steps)) }
    }

    /// Clears the way for a run that goes on after `step`: damaged checkpoints get other names, unfinished ones go.
    pub(super) fn rewind(&self, step: u64) -> io::Result<()> {
        for damaged in self.steps().into_iter().filter(|&later| later > step) {
            fs::rename(self.folder(damaged), unused_name(&self.folder(damaged).with_extension("damaged")))?;
        }
        self.listed(".partial").into_iter().try_for_each(|step| fs::remove_dir_all(self.partial(step)))
    }

    /// Completes the partial checkpoint that holds the nodes' files, then deletes all but the newest `keep`.
    pub(super) fn commit(&self, saved: &Saved, keep: usize) -> io::Result<()> {
        let step = saved.stage.steps;
        let mut state = json!({"format": FORMAT});
        let mut checksums = Checksums::new();
        let partial = self.partial(step);
        json!(saved).as_object().into_iter().flatten().for_each(|(key, value)| state[key] = value.clone());
        fs::create_dir_all(&partial)?;
        fs::write(partial.join(STATE), format!("{state:#}\n"))?;
        for entry in walkdir::WalkDir::new(&partial) {
            let entry = entry?;
            if let (true, Ok(name)) = (entry.file_type().is_file(), entry.path().strip_prefix(&partial)) {
                checksums.insert(name.to_string_lossy().into_owned(), checksum(entry.path())?);
            }
        }
        fs::write(partial.join(CHECKSUMS), format!("{}\n", json!(checksums)))?;
        for entry in walkdir::WalkDir::new(&partial).contents_first(true) {
            File::open(entry?.path())?.sync_all()?;
        }
        fs::rename(&partial, self.folder(step))?;
        File::open(&self.0)?.sync_all()?;
        for old in self.steps().into_iter().skip(keep) {
            fs::rename(self.folder(old), self.partial(old))?;
            fs::remove_dir_all(self.partial(old))?;
        }
        Ok(())
    }
}

fn verify(folder: &Path) -> Result<(), String> {
    let checksums: Checksums = read_json(folder, CHECKSUMS)?;
    if !checksums.contains_key(STATE) {
        return Err(format!("{CHECKSUMS} does not list {STATE}"));
    }
    checksums.into_iter().try_for_each(|(name, written)| match checksum(&folder.join(&name)) {
        Ok(found) if found == written => Ok(()),
        Ok((bytes, _)) if bytes != written.0 => Err(format!("{name} has {bytes} bytes of {}", written.0)),
        Ok(_) => Err(format!("{name} does not match its checksum")),
        Err(error) => Err(format!("{name}: {error}")),
    })
}
