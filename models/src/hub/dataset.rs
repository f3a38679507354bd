//! The data files of a Hugging Face dataset, by way of the usual cache.

use std::collections::BTreeSet;
use std::path::PathBuf;

use hf_hub::HFClientSync;
use hf_hub::repository::RepoTreeEntry;

use super::source::{Download, is_hub_id, is_offline};
use crate::{Error, Progress, Result};

const SCHEME: &str = "hf://datasets/";
/// Files with a data extension that describe a dataset and hold no rows.
const DESCRIPTIONS: [&str; 4] = ["dataset_infos.json", "dataset_info.json", "state.json", "dataset_dict.json"];

/// A dataset, as `owner/name` or `hf://datasets/owner/name[@revision][/pattern]`.
pub struct Dataset<'a> {
    name: &'a str,
    id: &'a str,
    revision: Option<&'a str>,
    pattern: Option<&'a str>,
}

impl<'a> Dataset<'a> {
    /// `None` if the text has neither form.
    pub fn named(name: &'a str) -> Option<Self> {
        let Some(path) = name.strip_prefix(SCHEME) else {
            return (name.contains('/') && is_hub_id(name)).then_some(Self {
                name,
                id: name,
                revision: None,
                pattern: None,
            });
        };
        let end = path.match_indices('/').nth(1).map_or(path.len(), |(at, _)| at);
        let (id, revision) = path[..end].split_once('@').map_or((&path[..end], None), |(id, at)| (id, Some(at)));
        is_hub_id(id).then_some(Self {
            name,
            id,
            revision,
            pattern: path.get(end + 1..).filter(|rest| !rest.is_empty()),
        })
    }

    fn missing(&self, reason: String) -> Error {
        Error::Missing { model: self.name.into(), reason }
    }

    /// Fetches the files that the pattern names, or else those of the training split, in the order of their names.
    pub fn fetch(&self, is_data: impl Fn(&str) -> bool, progress: &Progress) -> Result<Vec<PathBuf>> {
        let failed = |error: hf_hub::HFError| {
            self.missing(format!(
                "it is no file or folder, and could not be had as a Hugging Face dataset ({error}). Check the name, \
                 set HF_TOKEN for a gated one, or set HF_HUB_OFFLINE=1 to use only the cache"
            ))
        };
        let (owner, name) = hf_hub::split_id(self.id);
        let revision = || self.revision.map(String::from);
        let repository = HFClientSync::new().map_err(failed)?.dataset(owner, name);
        let mut files: Vec<String> = if is_offline() {
            let cached = repository.snapshot_download().maybe_revision(revision()).local_files_only(true).send();
            let cached = cached.map_err(failed)?;
            let paths = walkdir::WalkDir::new(&cached).into_iter().flatten().map(walkdir::DirEntry::into_path);
            paths.filter_map(|path| Some(path.strip_prefix(&cached).ok()?.to_str()?.into())).collect()
        } else {
            let tree = repository.list_tree().maybe_revision(revision()).recursive(true).send().map_err(failed)?;
            let file = |entry| if let RepoTreeEntry::File { path, .. } = entry { Some(path) } else { None };
            tree.into_iter().filter_map(file).collect()
        };
        files.retain(|file| is_data(file) && !DESCRIPTIONS.iter().any(|other| file.ends_with(other)));
        files.sort();
        let download = |file: String| {
            let progress = Download(format!("downloading {file}"), progress.clone());
            let request = repository.download_file().filename(file).maybe_revision(revision());
            request.local_files_only(is_offline()).progress(progress).send().map_err(failed)
        };
        self.choose(files)?.into_iter().map(download).collect()
    }

    fn choose(&self, mut files: Vec<String>) -> Result<Vec<String>> {
        if let Some(text) = self.pattern {
            let pattern = glob::Pattern::new(text).map_err(|error| self.missing(error.to_string()))?;
            files.retain(|file| pattern.matches(file) || file.starts_with(&format!("{}/", text.trim_end_matches('/'))));
        } else if files.iter().any(|file| file.contains("train")) {
            files.retain(|file| file.contains("train"));
        }
        let parts: BTreeSet<_> = files.iter().map(|file| without_shard(file)).collect();
        match parts.first() {
            None => Err(self.missing("the dataset has no JSON or Parquet file there".into())),
            Some(first) if parts.len() > 1 && self.pattern.is_none() => Err(self.missing(format!(
                "the dataset has several parts ({}); name one, as in {SCHEME}{}/{first}*",
                parts.iter().take(12).copied().collect::<Vec<_>>().join(", "),
                self.id
            ))),
            Some(_) => Ok(files),
        }
    }
}

/// The path up to a shard's number, as in `data/train` for `data/train-00001-of-00004-9ab2.parquet`.
fn without_shard(file: &str) -> &str {
    let name = file.rfind('/').map_or(0, |slash| slash + 1);
    let end = file[name..].find(|c: char| c.is_ascii_digit() || c == '.').map_or(file.len(), |at| name + at);
    file[..end].trim_end_matches(['-', '_'])
}
