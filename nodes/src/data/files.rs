//! JSON Lines files, indexed once so that rows can be read in any order without holding them in memory.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

/// The longest row, in bytes.
const LONGEST_ROW: u64 = 16 << 20;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
const IN_FOLDERS: [&str; 3] = ["jsonl", "json", "ndjson"];
const UNSUPPORTED: [&str; 6] = ["parquet", "gz", "zst", "arrow", "csv", "zip"];

/// Data that cannot be read at all.
#[derive(Debug, thiserror::Error)]
pub(crate) enum DataError {
    #[error(
        "data {0:?} is no file, folder or pattern that matches any JSON Lines file; relative paths start at \
         the working directory"
    )]
    NotFound(String),
    #[error("cannot read {}: {source}", path.display())]
    Read { path: PathBuf, source: io::Error },
    #[error("{} is {what}, and this version reads only JSON Lines; convert it to an object per line", path.display())]
    Form { path: PathBuf, what: String },
    #[error("the data has no rows")]
    Empty,
}

struct Entry {
    offset: u64,
    /// Saturates, which is past the limit anyway.
    length: u32,
    line: u32,
}

/// Where a row stands.
pub(crate) struct Origin<'a> {
    pub(crate) file: &'a Path,
    /// From 1 in its file, blank lines not counted.
    pub(crate) row: u64,
    pub(crate) line: u32,
}

pub(crate) struct Files {
    /// Each with the index of its first row.
    files: Vec<(PathBuf, usize)>,
    entries: Vec<Entry>,
}

impl Files {
    /// Indexes the files that paths, folders and glob patterns name, in the order given and then by name.
    pub(crate) fn index(patterns: &[String]) -> Result<Self, DataError> {
        let mut all = Self { files: Vec::new(), entries: Vec::new() };
        for pattern in patterns {
            for path in expand(pattern).ok_or_else(|| DataError::NotFound(pattern.clone()))? {
                let form = |what: String| DataError::Form { path: path.clone(), what };
                if let Some(extension) = UNSUPPORTED.iter().find(|extension| has_extension(&path, extension)) {
                    return Err(form(format!("a .{extension} file")));
                }
                all.files.push((path.clone(), all.entries.len()));
                if !all.scan(&path).map_err(|source| DataError::Read { path: path.clone(), source })? {
                    return Err(form("a JSON array, or JSON spread over lines".into()));
                }
            }
        }
        if all.entries.is_empty() { Err(DataError::Empty) } else { Ok(all) }
    }

    /// Adds a file's rows. Returns false if it starts like JSON that is not JSON Lines.
    fn scan(&mut self, path: &Path) -> io::Result<bool> {
        let (mut reader, mut text) = (BufReader::with_capacity(1 << 20, File::open(path)?), Vec::new());
        let (mut offset, before) = (0, self.entries.len());
        for line in 1.. {
            text.clear();
            let mut length = reader.by_ref().take(LONGEST_ROW + 1).read_until(b'\n', &mut text)? as u64;
            if length == 0 {
                break;
            }
            if !text.ends_with(b"\n") {
                length += reader.skip_until(b'\n')? as u64;
            }
            let content = without_mark(&text).trim_ascii();
            if self.entries.len() == before && (content.starts_with(b"[") || content == b"{") {
                return Ok(false);
            }
            if !content.is_empty() {
                self.entries.push(Entry { offset, length: length.try_into().unwrap_or(u32::MAX), line });
            }
            offset += length;
        }
        Ok(true)
    }

    pub(crate) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(crate) fn origin(&self, index: usize) -> Origin<'_> {
        let (file, first) = &self.files[self.files.partition_point(|(_, first)| *first <= index) - 1];
        Origin { file, row: (index - first + 1) as u64, line: self.entries[index].line }
    }

    /// A row's bytes; `None` if it is longer than the limit.
    pub(crate) fn read(&self, index: usize) -> Result<Option<Vec<u8>>, DataError> {
        let (Entry { offset, length, .. }, path) = (&self.entries[index], self.origin(index).file);
        if u64::from(*length) > LONGEST_ROW {
            return Ok(None);
        }
        let mut text = vec![0; *length as usize];
        let read = File::open(path)
            .and_then(|mut file| file.seek(SeekFrom::Start(*offset)).and_then(|_| file.read_exact(&mut text)));
        read.map_err(|source| DataError::Read { path: path.into(), source })?;
        Ok(Some(without_mark(&text).trim_ascii().to_vec()))
    }
}

/// Files that were joined end to end have the mark on later lines too.
fn without_mark(line: &[u8]) -> &[u8] {
    line.strip_prefix(BYTE_ORDER_MARK).unwrap_or(line)
}

fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension().is_some_and(|own| own.eq_ignore_ascii_case(extension))
}

fn expand(pattern: &str) -> Option<Vec<PathBuf>> {
    let path = Path::new(pattern);
    let mut paths: Vec<PathBuf> = if path.is_dir() {
        let is_data =
            |path: &PathBuf| IN_FOLDERS.iter().chain(&UNSUPPORTED).any(|extension| has_extension(path, extension));
        let visible =
            path.read_dir().ok()?.flatten().filter(|entry| !entry.file_name().to_string_lossy().starts_with('.'));
        visible.map(|entry| entry.path()).filter(is_data).collect()
    } else if path.exists() {
        vec![path.into()]
    } else {
        glob::glob(pattern).ok()?.flatten().collect()
    };
    paths.retain(|path| path.is_file());
    paths.sort();
    Some(paths).filter(|paths| !paths.is_empty())
}
