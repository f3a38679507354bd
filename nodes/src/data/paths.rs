//! From what a user names as data to the files that are meant.

use std::path::{Path, PathBuf};

use dflash_models::{Dataset, Progress};

use super::DataError;

const EXTENSIONS: [&str; 4] = [".jsonl", ".json", ".ndjson", ".parquet"];
const COMPRESSED: [&str; 3] = [".gz", ".zst", ".zstd"];
/// Forms of data that are refused by name, so that a folder of them is not passed over in silence.
pub(super) const UNSUPPORTED: [&str; 7] = [".arrow", ".csv", ".tsv", ".zip", ".xlsx", ".bz2", ".xz"];

fn is_data(name: &str) -> bool {
    let name = name.to_lowercase();
    let plain = COMPRESSED.iter().find_map(|suffix| name.strip_suffix(suffix)).unwrap_or(&name);
    EXTENSIONS.iter().any(|extension| plain.ends_with(extension))
}

pub(super) fn unsupported(path: &Path) -> Option<&'static str> {
    let name = path.to_string_lossy().to_lowercase();
    UNSUPPORTED.into_iter().find(|extension| name.ends_with(extension))
}

/// The files of a path, a folder with those in it, a glob pattern or a Hugging Face dataset, in the order of their names.
pub(super) fn expand(name: &str, progress: &Progress) -> Result<Vec<PathBuf>, DataError> {
    let path = Path::new(name);
    let mut paths: Vec<PathBuf> = if path.is_dir() {
        let is_visible =
            |entry: &walkdir::DirEntry| entry.depth() == 0 || !entry.file_name().as_encoded_bytes().starts_with(b".");
        let entries = walkdir::WalkDir::new(path).follow_links(true).into_iter().filter_entry(is_visible);
        let paths = entries.map(|entry| entry.map(walkdir::DirEntry::into_path)).collect::<Result<Vec<_>, _>>();
        let mut paths = paths.map_err(|error| DataError::Read { path: path.into(), source: error.into() })?;
        paths.retain(|path| is_data(&path.to_string_lossy()) || unsupported(path).is_some());
        paths
    } else if path.exists() {
        return Ok(vec![path.into()]);
    } else {
        glob::glob(name).into_iter().flatten().flatten().collect()
    };
    paths.retain(|path| path.is_file());
    paths.sort();
    // A mistyped path is no reason to ask the Hub.
    let looks_local = !name.contains("://") && (is_data(name) || path.parent().is_some_and(Path::is_dir));
    match Dataset::named(name) {
        _ if !paths.is_empty() => Ok(paths),
        Some(dataset) if !looks_local => Ok(dataset.fetch(is_data, progress)?),
        _ => Err(DataError::NotFound(name.into())),
    }
}
