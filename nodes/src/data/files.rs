//! Data files, indexed once so that rows can be read in any order without holding them in memory.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use dflash_models::Progress;

use super::records::{LONGEST_ROW, Record, split};
use super::{DataError, Forms, paths};

/// Progress is reported after this many rows.
const REPORT_EVERY: usize = 1 << 14;
/// This many rows of a file that are each too short to hold a prompt show that it is no data.
const MOST_EMPTY_ROWS: usize = 100_000;
const SHORTEST_ROW: usize = r#"{"a":1}"#.len();

struct Entry {
    offset: u64,
    length: u32,
    /// 0 outside JSON Lines.
    line: u32,
    checksum: u32,
    /// Whether the offset is the spool's, and not the file's.
    is_spooled: bool,
}

/// Where a row stands.
pub struct Origin<'a> {
    /// Its file.
    pub file: &'a Path,
    /// From 1 in that file, blank lines not counted.
    pub row: u64,
    line: u32,
}

impl std::fmt::Display for Origin<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}, row {}", self.file.display(), self.row)?;
        if u64::from(self.line) > self.row { write!(f, " (line {})", self.line) } else { Ok(()) }
    }
}

/// The rows of some files.
pub struct Files {
    /// Each with the index of its first row.
    files: Vec<(PathBuf, usize)>,
    entries: Vec<Entry>,
    /// The rows that cannot be read where they are. The file has no name, so it goes when the process does.
    spool: Option<BufWriter<File>>,
    spooled: u64,
}

impl Files {
    /// Indexes the files that paths, folders, glob patterns and dataset ids name, in the order given and then by name.
    pub fn index(names: &[String], forms: &Forms, progress: &Progress) -> Result<Self, DataError> {
        let mut all = Self { files: Vec::new(), entries: Vec::new(), spool: None, spooled: 0 };
        for path in names.iter().map(|name| paths::expand(name, progress)).collect::<Result<Vec<_>, _>>()?.concat() {
            if let Some(extension) = paths::unsupported(&path) {
                return Err(DataError::Form { path, extension });
            }
            all.files.push((path.clone(), all.entries.len()));
            let mut bytes = 0;
            let mut empty = 0;
            let mut add = |record: Record<'_>| {
                bytes += record.text.len() as u64;
                empty += usize::from(record.text.len() < SHORTEST_ROW);
                if empty > MOST_EMPTY_ROWS {
                    return Err(io::Error::other(format!("over {MOST_EMPTY_ROWS} of its rows are empty")));
                }
                let reports = (all.entries.len() + 1).is_multiple_of(REPORT_EVERY);
                if reports && !progress("indexing the data", bytes, 0) {
                    return Err(io::Error::other("the run is stopping"));
                }
                all.add(&record)
            };
            let read = split(&path, &|column| forms.reads(column), &mut add);
            read.map_err(|source| DataError::Read { path, source })?;
        }
        let flushed = all.spool.iter_mut().try_for_each(Write::flush).map_err(spool_error);
        flushed.map_err(|source| DataError::Read { path: names.join(", ").into(), source })?;
        if all.entries.is_empty() { Err(DataError::Empty) } else { Ok(all) }
    }

    fn add(&mut self, &Record { text, offset, line }: &Record<'_>) -> io::Result<()> {
        let length = text.len().min(LONGEST_ROW + 1) as u32;
        let checksum = crc32fast::hash(text);
        let is_spooled = offset.is_none();
        let line = line.unwrap_or_default();
        self.entries.push(Entry { offset: offset.unwrap_or(self.spooled), length, line, checksum, is_spooled });
        if is_spooled && text.len() <= LONGEST_ROW {
            let spool = match &mut self.spool {
                Some(spool) => spool,
                None => {
                    self.spool.insert(BufWriter::with_capacity(1 << 20, tempfile::tempfile().map_err(spool_error)?))
                }
            };
            spool.write_all(text).map_err(spool_error)?;
            self.spooled += text.len() as u64;
        }
        Ok(())
    }

    /// The number of rows.
    pub fn count(&self) -> usize {
        self.entries.len()
    }

    /// The size of a row's text.
    pub(crate) fn bytes(&self, index: usize) -> usize {
        self.entries[index].length as usize
    }

    /// What tells these rows from others, wherever their files lie.
    pub(crate) fn identity(&self) -> String {
        let mut hash = crc32fast::Hasher::new();
        self.entries.iter().for_each(|entry| hash.update(&entry.checksum.to_le_bytes()));
        format!("{} rows with the checksum {:08x}", self.count(), hash.finalize())
    }

    /// Where the row with this index over all files stands.
    pub fn origin(&self, index: usize) -> Origin<'_> {
        let (file, first) = &self.files[self.files.partition_point(|(_, first)| *first <= index) - 1];
        Origin { file, row: (index - first + 1) as u64, line: self.entries[index].line }
    }

    /// A row's bytes; `None` if it is longer than the limit.
    pub(super) fn read(&self, index: usize) -> Result<Option<Vec<u8>>, DataError> {
        let &Entry { offset, length, checksum, is_spooled, .. } = &self.entries[index];
        let path = self.origin(index).file;
        if length as usize > LONGEST_ROW {
            return Ok(None);
        }
        let mut text = vec![0; length as usize];
        let read = match self.spool.as_ref().filter(|_| is_spooled) {
            Some(spool) => spool.get_ref().read_exact_at(&mut text, offset),
            None => File::open(path).and_then(|file| file.read_exact_at(&mut text, offset)),
        };
        match read {
            Ok(()) if crc32fast::hash(&text) == checksum => Ok(Some(text)),
            Err(source) if source.kind() != io::ErrorKind::UnexpectedEof => {
                Err(DataError::Read { path: path.into(), source })
            }
            _ => Err(DataError::Changed(path.into())),
        }
    }
}

fn spool_error(error: io::Error) -> io::Error {
    let folder = std::env::temp_dir();
    io::Error::other(format!(
        "its rows cannot be unpacked into {} ({error}); set TMPDIR to a disk with room",
        folder.display()
    ))
}
