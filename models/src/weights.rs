//! Tensors by name from a model's safetensors files, sharded or not.

use std::collections::HashMap;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use dflash_kernels::{Dtype, Stream, Tensor};
use half::{bf16, f16};
use memmap2::Mmap;
use parking_lot::Mutex;
use safetensors::tensor::{Dtype as Stored, Metadata, SafeTensors};
use serde::Deserialize;

use crate::{Error, Result, Source};

const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
/// Tensors of another type than the device's are converted this many elements at a time.
const PIECE: usize = 1 << 22;

struct Shard {
    path: PathBuf,
    map: Mmap,
    data_start: usize,
    metadata: Metadata,
}

impl Shard {
    #[allow(unsafe_code)]
    fn open(path: PathBuf) -> Result<Self> {
        let file = std::fs::File::open(&path).map_err(Error::in_file(&path))?;
        // SAFETY: the map is only read, and model files are not rewritten while they load.
        let map = unsafe { Mmap::map(&file) }.map_err(Error::in_file(&path))?;
        let (header, metadata) = SafeTensors::read_metadata(&map)
            .map_err(|error| format!("not a whole safetensors file ({error}); download it again"))
            .map_err(Error::in_file(&path))?;
        Ok(Self { path, map, data_start: 8 + header, metadata })
    }
}

/// A model's weight files. A shard is fetched and mapped when a tensor of it is first read, so those that hold only
/// layers past the last tap, or a vision tower, never are.
pub struct Checkpoint {
    source: Source,
    /// Each tensor's file.
    files: HashMap<String, String>,
    shards: Mutex<HashMap<String, Arc<Shard>>>,
}

impl Checkpoint {
    /// Reads the list of tensors.
    pub fn open(source: &Source) -> Result<Self> {
        #[derive(Deserialize)]
        struct Index {
            weight_map: HashMap<String, String>,
        }
        let mut checkpoint = Self { source: source.clone(), files: HashMap::new(), shards: Mutex::default() };
        checkpoint.files = if source.find(SINGLE)?.is_some() {
            checkpoint.shard(SINGLE)?.metadata.tensors().into_keys().map(|name| (name, SINGLE.into())).collect()
        } else {
            let reason = format!(
                "it has neither {SINGLE} nor {INDEX}; convert other formats to safetensors, or set `weights: random` to time it"
            );
            source.json::<Index>(INDEX)?.ok_or_else(|| source.missing(reason))?.weight_map
        };
        Ok(checkpoint)
    }

    /// Whether it has a tensor of this name.
    pub fn has(&self, name: &str) -> bool {
        self.files.contains_key(name)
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

    /// Calls `with` on a tensor's type and bytes, once it is known to be floats of the given shape.
    fn visit<T>(&self, name: &str, shape: &[usize], with: impl FnOnce(Stored, &[u8]) -> Result<T>) -> Result<T> {
        let absent = format!("the tensor {name} is missing, although config.json calls for it");
        let shard = self.shard(self.files.get(name).ok_or_else(|| self.source.missing(&absent))?)?;
        let fault = |reason: String| Error::File { path: shard.path.clone(), reason };
        let info = shard.metadata.info(name).ok_or_else(|| fault(absent))?;
        if !matches!(info.dtype, Stored::BF16 | Stored::F16 | Stored::F32) {
            return Err(fault(format!("the tensor {name} is {:?}; use a checkpoint in bf16, f16 or f32", info.dtype)));
        }
        if info.shape != shape {
            return Err(fault(format!(
                "the tensor {name} has the shape {:?}, but config.json implies {shape:?}",
                info.shape
            )));
        }
        with(info.dtype, &shard.map[shard.data_start..][info.data_offsets.0..info.data_offsets.1])
    }

    /// All of a tensor's values.
    pub fn read(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        self.visit(name, shape, |stored, bytes| Ok(widen(stored, bytes)))
    }

    /// Streams some rows of a matrix that has `height` rows into `to`.
    pub fn copy_rows(&self, name: &str, height: usize, rows: Range<usize>, to: &Tensor, stream: &Stream) -> Result<()> {
        self.visit(name, &[height, to.cols()], |stored, bytes| {
            let row_bytes = bytes.len() / height;
            let bytes = &bytes[rows.start * row_bytes..rows.end * row_bytes];
            if matches!((stored, to.dtype()), (Stored::BF16, Dtype::Bf16) | (Stored::F32, Dtype::F32)) {
                stream.write_bytes(to, bytes)?;
                return Ok(stream.pace()?);
            }
            let step = (PIECE / to.cols()).max(1);
            for (first, piece) in (0..).step_by(step).zip(bytes.chunks(step * row_bytes)) {
                stream.write_floats(&to.slice_rows(first..first + piece.len() / row_bytes), &widen(stored, piece))?;
                stream.pace()?;
            }
            Ok(())
        })
    }
}

/// The bytes may lie at any alignment.
fn widen(stored: Stored, bytes: &[u8]) -> Vec<f32> {
    match stored {
        Stored::BF16 => bytes.as_chunks().0.iter().map(|&bytes| bf16::from_le_bytes(bytes).to_f32()).collect(),
        Stored::F16 => bytes.as_chunks().0.iter().map(|&bytes| f16::from_le_bytes(bytes).to_f32()).collect(),
        _ => bytes.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect(),
    }
}
