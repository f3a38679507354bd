//! The data files of a Hugging Face dataset, by way of the usual cache.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use hf_hub::repository::RepoTypeDataset;

use super::repository::Repository;
use super::source::is_hub_id;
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
        let repository = Repository::new(RepoTypeDataset, self.id, self.revision).map_err(failed)?;
        let mut files = repository.files().map_err(failed)?;
        files.retain(|file| is_data(file) && !DESCRIPTIONS.iter().any(|other| file.ends_with(other)));
        files.sort();
        let files = self.choose(files)?;
        let unfinished = |what: String| self.missing(format!("{what}; finish its download with the Hub in reach"));
        if let Some(what) = missing_shard(&files).filter(|_| repository.is_offline() && self.pattern.is_none()) {
            return Err(unfinished(what));
        }
        let fetch = |file: &String| {
            let found = repository.fetch(file, progress).map_err(failed)?;
            found.ok_or_else(|| unfinished(format!("{file} is not in the Hugging Face cache")))
        };
        files.iter().map(fetch).collect()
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

/// Says so if there are fewer shards than names such as `train-00001-of-00003` promise.
fn missing_shard(files: &[String]) -> Option<String> {
    let numbered = regex::Regex::new(r"^(.*)-\d{5}-of-(\d{5})").expect("the pattern is valid");
    let mut counts = BTreeMap::<_, usize>::new();
    for parts in files.iter().filter_map(|file| numbered.captures(file)) {
        *counts.entry((parts[1].to_owned(), parts[2].parse::<usize>().ok()?)).or_default() += 1;
    }
    let ((part, whole), found) = counts.into_iter().find(|((_, whole), found)| found < whole)?;
    Some(format!("only {found} of the {whole} shards of {part} are in the Hugging Face cache"))
}

/// The path up to a shard's number, as in `data/train` for `data/train-00001-of-00004-9ab2.parquet`.
fn without_shard(file: &str) -> &str {
    let name = file.rfind('/').map_or(0, |slash| slash + 1);
    let end = file[name..].find(|c: char| c.is_ascii_digit() || c == '.').map_or(file.len(), |at| name + at);
    file[..end].trim_end_matches(['-', '_'])
}
