//! Data files, indexed once so that rows can be read in any order without holding them in memory.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use dflash_models::Progress;

use super::batches::{self, Half, Joined};
use super::mix::{Label, Listed, Mix};
use super::records::{LONGEST_ROW, Record, split};
use super::{DataError, Forms, Verdict, paths};

/// Progress is reported after this many rows.
const REPORT_EVERY: usize = 1 << 14;
/// This many rows of a file that are each too short to hold a prompt show that it is no data.
const MOST_EMPTY_ROWS: usize = 100_000;
const SHORTEST_ROW: usize = r#"{"a":1}"#.len();

#[derive(Clone, Copy)]
struct Entry {
    /// Its place among the files, and its row there.
    file: u32,
    row: u32,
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
    /// Each with its place in `listed`.
    files: Vec<(PathBuf, usize)>,
    listed: Vec<Listed>,
    entries: Vec<Entry>,
    /// By the index of a batch's input, its output; `None` if that cannot be told from others.
    outputs: HashMap<usize, Option<Entry>>,
    /// The sources of all rows but those that are listed as held out, which come last.
    pub(crate) mix: Mix,
    /// The rows that cannot be read where they are. The file has no name, so it goes when the process does.
    spool: Option<BufWriter<File>>,
    spooled: u64,
}

impl Files {
    /// Indexes the files that paths, folders, glob patterns and dataset ids name, in the order given and then by name.
    pub fn index(names: &[String], forms: &Forms, progress: &Progress) -> Result<Self, DataError> {
        let listed = names.iter().map(|name| Listed { path: name.clone(), ..Listed::default() });
        Self::index_listed([listed.collect(), Vec::new()], forms, progress)
    }

    /// The same for a loader's `data`, and its `holdout_data`.
    pub(crate) fn index_listed(
        listed: [Vec<Listed>; 2],
        forms: &Forms,
        progress: &Progress,
    ) -> Result<Self, DataError> {
        let trained = listed[0].len();
        let listed = listed.concat();
        let mut files = Vec::new();
        for (number, entry) in listed.iter().enumerate() {
            files.extend(paths::expand(&entry.path, progress)?.into_iter().map(|path| (path, number)));
        }
        let (entries, outputs, mix) = Default::default();
        let mut all =
            Self { files: files.clone(), listed: listed.clone(), entries, outputs, mix, spool: None, spooled: 0 };
        let mut halves = Vec::new();
        let mut labels = Vec::new();
        let mut folders = HashMap::new();
        for (file, (path, number)) in (0..).zip(files) {
            if let Some(extension) = paths::unsupported(&path) {
                return Err(DataError::Form { path, extension });
            }
            let known = folders.len();
            let folder = *folders.entry(path.parent().map(Path::to_owned)).or_insert(known);
            let first = all.entries.len();
            let mut bytes = 0;
            let mut empty = 0;
            let mut add = |record: Record<'_>| {
                let index = all.entries.len();
                bytes += record.text.len() as u64;
                empty += usize::from(record.text.len() < SHORTEST_ROW);
                if empty > MOST_EMPTY_ROWS {
                    return Err(io::Error::other(format!("over {MOST_EMPTY_ROWS} of its rows are empty")));
                }
                if (index + 1).is_multiple_of(REPORT_EVERY) && !progress("indexing the data", bytes, 0) {
                    return Err(io::Error::other("the run is stopping"));
                }
                halves.extend(Half::of(record.text, index, [number, folder]));
                labels.push((number, Label::of(record.text)));
                all.add(&record, file, (index - first + 1) as u32)
            };
            let forms = listed[number].forms.as_ref().unwrap_or(forms);
            let read = split(&path, &|column| forms.reads(column), &mut add);
            read.map_err(|source| DataError::Read { path, source })?;
        }
        let flushed = all.spool.iter_mut().try_for_each(Write::flush).map_err(spool_error);
        flushed.map_err(|source| DataError::Read { path: std::env::temp_dir(), source })?;
        all.join(&batches::join(&halves), &mut labels);
        all.mix = Mix::of(&labels[..labels.partition_point(|(number, _)| *number < trained)], &listed);
        if all.mix.count() == 0 { Err(DataError::Empty) } else { Ok(all) }
    }

    /// Makes each output of a batch a part of its input's row, also in a list that goes `beside` the rows.
    fn join<T>(&mut self, joined: &HashMap<usize, Joined>, beside: &mut Vec<T>) {
        let is_row = |index: &usize| !matches!(joined.get(index), Some(Joined::Taken));
        let mut rows = Vec::new();
        for index in (0..self.entries.len()).filter(is_row) {
            match joined.get(&index) {
                Some(&Joined::With(output)) => self.outputs.insert(rows.len(), Some(self.entries[output])),
                Some(_) => self.outputs.insert(rows.len(), None),
                None => None,
            };
            rows.push(self.entries[index]);
        }
        self.entries = rows;
        let mut indices = 0..;
        beside.retain(|_| indices.next().is_some_and(|index| is_row(&index)));
    }

    fn add(&mut self, &Record { text, offset, line }: &Record<'_>, file: u32, row: u32) -> io::Result<()> {
        let length = text.len().min(LONGEST_ROW + 1) as u32;
        let checksum = crc32fast::hash(text);
        let is_spooled = offset.is_none();
        let line = line.unwrap_or_default();
        self.entries.push(Entry {
            file,
            row,
            offset: offset.unwrap_or(self.spooled),
            length,
            line,
            checksum,
            is_spooled,
        });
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

    fn parts(&self, index: usize) -> impl Iterator<Item = &Entry> {
        [&self.entries[index]].into_iter().chain(self.outputs.get(&index).into_iter().flatten())
    }

    /// The forms of a row's own source, if that has any.
    pub(super) fn forms(&self, index: usize) -> Option<&Forms> {
        self.listed[self.files[self.entries[index].file as usize].1].forms.as_ref()
    }

    /// The size of a row's text.
    pub(crate) fn bytes(&self, index: usize) -> usize {
        self.parts(index).map(|entry| entry.length as usize).sum()
    }

    /// What tells these rows from others, wherever their files lie.
    pub(crate) fn identity(&self) -> String {
        let mut hash = crc32fast::Hasher::new();
        (0..self.count())
            .flat_map(|index| self.parts(index))
            .for_each(|entry| hash.update(&entry.checksum.to_le_bytes()));
        format!("{} rows with the checksum {:08x}", self.count(), hash.finalize())
    }

    /// Where the row with this index over all files stands.
    pub fn origin(&self, index: usize) -> Origin<'_> {
        let Entry { file, row, line, .. } = self.entries[index];
        Origin { file: &self.files[file as usize].0, row: row.into(), line }
    }

    /// A row's bytes, and those of its output if it is a batch's input.
    pub(super) fn read(&self, index: usize) -> Verdict<(Vec<u8>, Option<Vec<u8>>)> {
        if let Some(None) = self.outputs.get(&index) {
            return Ok(Err(
                "several calls have its custom_id; give each batch its own folder or its own entry in data".into(),
            ));
        }
        let texts = self.parts(index).map(|entry| self.text(entry)).collect::<Result<Option<Vec<_>>, _>>()?;
        Ok(texts.map(|mut texts| (texts.remove(0), texts.pop())).ok_or_else(|| "it is longer than 16 MiB".into()))
    }

    /// `None` if it is longer than the limit.
    fn text(
        &self,
        &Entry { file, offset, length, checksum, is_spooled, .. }: &Entry,
    ) -> Result<Option<Vec<u8>>, DataError> {
        let path = &self.files[file as usize].0;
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
