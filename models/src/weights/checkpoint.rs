//! Tensors by name from a model's safetensors files, sharded or not.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use dflash_kernels::{Stream, Tensor};
use parking_lot::Mutex;
use safetensors::tensor::Dtype as Stored;
use serde::Deserialize;

use super::adapter::Adapter;
use super::declared::Declared;
use super::shard::{Shard, StoredTensor};
use crate::{Error, Result, Source};

const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
/// A checksum reads this many pieces of each tensor, of this many bytes.
const SAMPLES: (usize, usize) = (4, 64 << 10);

/// What a config says of its checkpoint's formats, beyond what the tensors show.
#[derive(Clone, Debug, Default)]
pub(crate) struct Quantisation {
    /// The rows and columns that share a scale.
    pub(crate) block: Option<[usize; 2]>,
    /// Set for GPTQ, to what its stored zero points are too low by.
    pub(crate) gptq_zero_offset: Option<u8>,
    /// Set if some matrices are in 4 bits.
    pub(crate) four_bit: Option<Arc<Declared>>,
}

/// A model's weight files. A shard is fetched and mapped when a tensor of it is first read, so those that hold only
/// layers past the last tap, or a vision tower, never are.
pub struct Checkpoint {
    source: Source,
    /// Each tensor's file.
    files: HashMap<String, String>,
    shards: Mutex<HashMap<String, Arc<Shard>>>,
    pub(super) quantisation: Quantisation,
    /// Merged into each tensor as it is read.
    pub(super) adapter: Option<Adapter>,
}

impl Checkpoint {
    /// Reads the list of tensors.
    pub fn open(source: &Source) -> Result<Self> {
        #[derive(Deserialize)]
        struct Index {
            weight_map: HashMap<String, String>,
        }
        let mut checkpoint = Self {
            source: source.clone(),
            files: HashMap::new(),
            shards: Mutex::default(),
            quantisation: Quantisation::default(),
            adapter: None,
        };
        checkpoint.files = if source.find(SINGLE)?.is_some() {
            checkpoint.shard(SINGLE)?.names().map(|name| (name, SINGLE.into())).collect()
        } else {
            let reason = format!(
                "it has neither {SINGLE} nor {INDEX}; convert other formats to safetensors, or set \
                 `weights: random` to time it"
            );
            source.json::<Index>(INDEX)?.ok_or_else(|| source.missing(reason))?.weight_map
        };
        Ok(checkpoint)
    }

    /// The tensors of one file.
    pub fn of_file(path: &Path) -> Result<Self> {
        let shard = Shard::open(path.into())?;
        let file = path.display().to_string();
        let files = shard.names().map(|name| (name, file.clone())).collect();
        let source = Source::unchecked(&file);
        Ok(Self {
            source,
            files,
            shards: Mutex::new([(file, Arc::new(shard))].into()),
            quantisation: Quantisation::default(),
            adapter: None,
        })
    }

    /// Tells these tensors from another model's, by a few pieces of each. It is the same wherever the files lie.
    pub fn checksum(&self, is_used: impl Fn(&str) -> bool) -> Result<String> {
        let mut names: Vec<_> = self.names().filter(|name| is_used(name)).collect();
        let mut hash = crc32fast::Hasher::new();
        names.sort_unstable();
        for name in &names {
            self.raw(name, |_, _, bytes| {
                let spacing = bytes.len().div_ceil(SAMPLES.0).max(1);
                bytes.chunks(spacing).for_each(|part| hash.update(&part[..part.len().min(SAMPLES.1)]));
            })?;
        }
        let adapted = self.adapter.as_ref().map(|adapter| format!(", and an adapter of {}", adapter.identity));
        Ok(format!("{} tensors with the checksum {:08x}{}", names.len(), hash.finalize(), adapted.unwrap_or_default()))
    }

    /// Calls `with` on a tensor's stored type, shape and bytes, whatever they are.
    pub fn raw<T>(&self, name: &str, with: impl FnOnce(Stored, &[usize], &[u8]) -> T) -> Result<T> {
        self.tensor(name).map(|tensor| with(tensor.dtype(), tensor.shape(), tensor.bytes()))
    }

    pub(super) fn find(&self, name: &str) -> Result<Option<StoredTensor>> {
        self.has(name).then(|| self.tensor(name)).transpose()
    }

    pub(super) fn tensor(&self, name: &str) -> Result<StoredTensor> {
        if let Some(tensor) = self.adapter.as_ref().and_then(|adapter| adapter.replacement(name)) {
            return Ok(tensor.clone());
        }
        let absent = format!("the tensor {name} is missing, although config.json calls for it");
        let shard = self.shard(self.files.get(name).ok_or_else(|| self.source.missing(&absent))?)?;
        shard.tensor(name).ok_or_else(|| Error::in_file(&shard.path)(absent))
    }

    /// Whether it has a tensor of this name.
    pub fn has(&self, name: &str) -> bool {
        self.files.contains_key(name)
            || self.adapter.as_ref().is_some_and(|adapter| adapter.replacement(name).is_some())
    }

    /// The names of all its tensors.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.files.keys().map(String::as_str)
    }

    fn shard(&self, file: &str) -> Result<Arc<Shard>> {
        let mut shards = self.shards.lock();
        if !shards.contains_key(file) {
            shards.insert(file.into(), Arc::new(Shard::open(self.source.require(file)?)?));
        }
        Ok(shards[file].clone())
    }

    /// Streams a whole f32 tensor into `to`.
    pub(crate) fn copy(&self, name: &str, shape: &[usize], to: &Tensor, stream: &Stream) -> Result<()> {
        stream.write_bytes(to, self.tensor(name)?.shaped(&[shape])?.bytes())?;
        Ok(stream.pace()?)
    }

    /// All of a tensor's values.
    pub fn read(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        self.tensor(name)?.shaped(&[shape])?.floats()
    }
}
