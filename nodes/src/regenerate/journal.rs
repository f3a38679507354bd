//! Finished rows on disk. Each replica appends to a file of its own, and at the end all are put in order in one.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use dflash_engine::NodeResult;
use dflash_models::chat::Tokens;
use serde::Deserialize;
use serde_json::json;

use crate::data::mix::Label;

pub(super) const ANSWERS: &str = "answers.jsonl";
/// At most this much work is lost with the machine. The end of a process loses none that was finished.
const SYNC_INTERVAL: Duration = Duration::from_secs(10);

pub(super) struct Journal {
    file: File,
    path: PathBuf,
    synced: Instant,
}

impl Journal {
    /// A new file, so that none is ever continued after a torn line.
    pub(super) fn create(folder: &Path) -> NodeResult<Self> {
        let path = folder.join(format!("part-{:016x}.jsonl", rand::random::<u64>()));
        let file = fs::create_dir_all(folder).and_then(|()| File::create_new(&path));
        let file = file.map_err(|error| format!("cannot write {}: {error}", path.display()))?;
        Ok(Self { file, path, synced: Instant::now() })
    }

    /// Adds a row as a line for each of its pieces.
    pub(super) fn append(
        &mut self,
        row: u64,
        category: Option<&str>,
        label: Option<Label>,
        pieces: &[Tokens],
    ) -> NodeResult {
        let line = |Tokens { ids, mask }: &Tokens| {
            let mask: Vec<_> = mask.iter().map(|&is| u8::from(is)).collect();
            let mut line = label.map_or(json!({}), |label| json!({"mix": label}));
            let own =
                json!({"row": row, "pieces": pieces.len(), "category": category, "input_ids": ids, "loss_mask": mask});
            own.as_object().into_iter().flatten().for_each(|(key, value)| line[key] = value.clone());
            format!("{line}\n")
        };
        let mut written = self.file.write_all(pieces.iter().map(line).collect::<String>().as_bytes());
        if self.synced.elapsed() > SYNC_INTERVAL {
            (written, self.synced) = (written.and_then(|()| self.sync()), Instant::now());
        }
        Ok(written.map_err(|error| format!("cannot write {}: {error}", self.path.display()))?)
    }

    pub(super) fn sync(&self) -> io::Result<()> {
        self.file.sync_data()
    }
}

/// The rows that are whole in a folder's files.
#[derive(Default)]
pub(super) struct Finished {
    files: Vec<PathBuf>,
    /// Each row's file, and its bytes there.
    rows: BTreeMap<u64, (usize, std::ops::Range<u64>)>,
}

impl Finished {
    pub(super) fn scan(folder: &Path) -> io::Result<Self> {
        #[derive(Deserialize)]
        struct Piece {
            row: u64,
            pieces: usize,
        }
        let paths = folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
        let files = paths.filter(|path| path.extension().is_some_and(|extension| extension == "jsonl")).collect();
        let mut all = Self { files, ..Self::default() };
        for (number, path) in all.files.iter().enumerate() {
            let mut reader = BufReader::new(File::open(path)?);
            let mut line = Vec::new();
            let mut bytes = 0..0;
            let mut seen = 0;
            while reader.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n") {
                let Ok(Piece { row, pieces }) = serde_json::from_slice(&line) else { break };
                (bytes.end, seen) = (bytes.end + line.len() as u64, seen + 1);
                if seen == pieces {
                    all.rows.insert(row, (number, bytes.clone()));
                    (bytes.start, seen) = (bytes.end, 0);
                }
                line.clear();
            }
        }
        Ok(all)
    }

    pub(super) fn has(&self, row: u64) -> bool {
        self.rows.contains_key(&row)
    }

    pub(super) fn count(&self) -> usize {
        self.rows.len()
    }

    /// Writes all rows to one file, in the order of the data, and deletes the others.
    pub(super) fn merge(&self, path: &Path) -> NodeResult {
        let files = self.files.iter().map(File::open).collect::<io::Result<Vec<_>>>()?;
        crate::write_whole(path, |out| {
            self.rows.values().try_for_each(|(file, bytes)| {
                let mut text = vec![0; (bytes.end - bytes.start) as usize];
                files[*file].read_exact_at(&mut text, bytes.start).and_then(|()| out.write_all(&text))
            })
        })?;
        Ok(self.files.iter().filter(|other| *other != path).try_for_each(fs::remove_file)?)
    }
}
