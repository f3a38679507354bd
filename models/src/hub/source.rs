//! Where a model's files come from: a folder, or the Hugging Face Hub by way of its usual cache.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use hf_hub::repository::RepoTypeModel;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::repository::Repository;
use crate::{Error, Result};

/// Receives (what, bytes done, bytes in all) during slow work, and returns whether to go on.
pub type Progress = Arc<dyn Fn(&str, u64, u64) -> bool + Send + Sync>;

pub(crate) const ADAPTER_CONFIG: &str = "adapter_config.json";

/// What the Hub has answered, by model and file. A process asks once, however many nodes and plans read the file.
static ANSWERS: Mutex<BTreeMap<[String; 2], Option<PathBuf>>> = Mutex::new(BTreeMap::new());

/// A model by the name that the user gave.
#[derive(Clone)]
pub struct Source {
    name: String,
    hub: Option<Arc<Repository<RepoTypeModel>>>,
    pub(crate) progress: Progress,
    /// The model that it is an adapter of, once that has been looked for.
    base: Arc<OnceLock<Option<Self>>>,
}

impl Source {
    /// The folder of that name if there is one, else the Hub's model, which may end in `@revision`. Nothing is fetched yet.
    pub fn new(name: &str) -> Result<Self> {
        let mut source = Self::unchecked(name);
        if Path::new(name).is_dir() {
            return Ok(source);
        }
        let (id, revision) = name.split_once('@').unwrap_or((name, "main"));
        let is_revision = revision.split('/').all(is_hub_id);
        if !is_hub_id(id) || !is_revision || Path::new(name).exists() {
            return Err(source.missing(
                "not a folder; give the folder that holds config.json, or a Hugging Face id such as Qwen/Qwen3-8B",
            ));
        }
        source.hub =
            Some(Arc::new(Repository::new(RepoTypeModel, id, Some(revision)).map_err(|error| source.missing(error))?));
        Ok(source)
    }

    pub(crate) fn unchecked(name: &str) -> Self {
        Self { name: name.into(), hub: None, progress: Arc::new(|_, _, _| true), base: Arc::default() }
    }

    /// Reports downloads and the loading of weights to `progress`.
    pub fn with_progress(self, progress: Progress) -> Self {
        Self { progress, ..self }
    }

    /// The name that the user gave.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The name without its revision, and the revision if it is a model on the Hub that has one.
    pub fn id_and_revision(&self) -> (&str, Option<&str>) {
        let split = self.name.split_once('@').filter(|_| self.hub.is_some());
        split.map_or((&self.name, None), |(id, revision)| (id, Some(revision)))
    }

    /// Whether it is a PEFT adapter.
    pub fn is_adapter(&self) -> Result<bool> {
        Ok(self.find_own(ADAPTER_CONFIG)?.is_some())
    }

    pub(crate) fn missing(&self, reason: impl fmt::Display) -> Error {
        Error::Missing { model: self.name.clone(), reason: reason.to_string() }
    }

    /// The path of one of the model's files, fetched if need be; `None` if the model has no such file. An adapter has
    /// those of its base that it lacks.
    pub fn find(&self, file: &str) -> Result<Option<PathBuf>> {
        match self.find_own(file)? {
            None if !file.starts_with("adapter_") => self.base()?.map_or(Ok(None), |base| base.find_own(file)),
            own => Ok(own),
        }
    }

    /// The model that an adapter names, unless its files lie beside the adapter.
    fn base(&self) -> Result<Option<&Self>> {
        if let Some(known) = self.base.get() {
            return Ok(known.as_ref());
        }
        let mut base = None;
        if let Some(path) = self.find_own(ADAPTER_CONFIG)?
            && !self.has_weights()?
        {
            let config: Value = read_json(&path)?;
            let name = config["base_model_name_or_path"].as_str().filter(|name| !name.is_empty());
            let name = name.ok_or_else(|| Error::in_file(&path)("base_model_name_or_path is missing"))?;
            let unusable =
                |error| Error::in_file(&path)(format!("its base_model_name_or_path cannot be used: {error}"));
            let pinned =
                config["revision"].as_str().filter(|_| !Path::new(name).is_dir()).map(|at| format!("{name}@{at}"));
            let named =
                Self::new(pinned.as_deref().unwrap_or(name)).map_err(unusable)?.with_progress(self.progress.clone());
            if named.is_adapter()? {
                return Err(Error::in_file(&path)(format!(
                    "its base {name} is an adapter too; merge that one with PEFT"
                )));
            }
            base = Some(named);
        }
        Ok(self.base.get_or_init(|| base).as_ref())
    }

    pub(crate) fn has_weights(&self) -> Result<bool> {
        Ok(self.find_own("model.safetensors.index.json")?.is_some() || self.find_own("model.safetensors")?.is_some())
    }

    pub(crate) fn find_own(&self, file: &str) -> Result<Option<PathBuf>> {
        let Some(hub) = &self.hub else {
            return Ok(Some(Path::new(&self.name).join(file)).filter(|path| path.is_file()));
        };
        let key = [self.name.clone(), file.into()];
        if let Some(known) = ANSWERS.lock().get(&key).filter(|known| known.as_ref().is_none_or(|path| path.is_file())) {
            return Ok(known.clone());
        }
        let found = hub.fetch(file, &self.progress).map_err(|error| {
            self.missing(format!(
                "it is not a folder, and {file} could not be fetched from the Hugging Face Hub ({error}). Check the \
                 name, set HF_TOKEN for a gated model, or set HF_HUB_OFFLINE=1 to use only the cache"
            ))
        })?;
        ANSWERS.lock().insert(key, found.clone());
        Ok(found)
    }

    /// Like [`Source::find`], for a file that the model must have.
    pub fn require(&self, file: &str) -> Result<PathBuf> {
        self.find(file)?.ok_or_else(|| match &self.hub {
            Some(hub) if hub.is_offline() => self.missing(format!(
                "{file} is not in the Hugging Face cache; unset HF_HUB_OFFLINE, or wait for the Hub, to fetch it"
            )),
            Some(_) => {
                self.missing(format!("it is not a folder, and the Hugging Face Hub has no {file} under that name"))
            }
            None => self.missing(format!("the folder has no {file}")),
        })
    }

    /// The contents of a JSON file that the model may have.
    pub fn json<T: DeserializeOwned>(&self, file: &str) -> Result<Option<T>> {
        self.find(file)?.map(|path| read_json(&path)).transpose()
    }
}

pub(crate) fn is_hub_id(name: &str) -> bool {
    let plain = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    name.split('/').count() <= 2 && name.split('/').all(plain)
}

pub(crate) fn read_text(path: &Path) -> Result<String> {
    Ok(std::fs::read_to_string(path).map_err(Error::in_file(path))?.trim_start_matches('\u{feff}').to_owned())
}

pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(&read_text(path)?))
        .map_err(Error::in_file(path))
}
