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
    scale_block: Option<[usize; 2]>,
}

impl Checkpoint {
    /// Reads the list of tensors.
    pub fn open(source: &Source) -> Result<Self> {
        #[derive(Deserialize)]
        struct Index {
            weight_map: HashMap<String, String>,
        }
        let mut checkpoint =
            Self { source: source.clone(), files: HashMap::new(), shards: Mutex::default(), scale_block: None };
        checkpoint.files = if source.find(SINGLE)?.is_some() {
            checkpoint.shard(SINGLE)?.metadata.tensors().into_keys().map(|name| (name, SINGLE.into())).collect()
        } else {
            let reason = format!(
                "it has neither {SINGLE} nor {INDEX}; convert other formats to safetensors, or set \
                 `weights: random` to time it"
            );
            source.json::<Index>(INDEX)?.ok_or_else(|| source.missing(reason))?.weight_map
        };
        Ok(checkpoint)
    }

    /// Says how many rows and columns of an FP8 matrix share a scale, where the config states it.
    pub(crate) fn with_scale_block(self, scale_block: Option<[usize; 2]>) -> Self {
        Self { scale_block, ..self }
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

    /// Calls `with` on a tensor's type, shape and bytes, once it is known to be floats in one of `shapes`.
    fn visit<T>(
        &self,
        name: &str,
        shapes: &[&[usize]],
        with: impl FnOnce(Stored, &[usize], &[u8]) -> Result<T>,
    ) -> Result<T> {
        let absent = format!("the tensor {name} is missing, although config.json calls for it");
        let shard = self.shard(self.files.get(name).ok_or_else(|| self.source.missing(&absent))?)?;
        let fault = |reason: String| Error::File { path: shard.path.clone(), reason };
        let info = shard.metadata.info(name).ok_or_else(|| fault(absent))?;
        let is_scaled = info.dtype == Stored::F8_E4M3 && self.scales_of(name).is_some();
        if !is_scaled && !matches!(info.dtype, Stored::BF16 | Stored::F16 | Stored::F32) {
            return Err(fault(format!(
                "the tensor {name} is {:?}; use a checkpoint in bf16, f16, f32, or FP8 with scales",
                info.dtype
            )));
        }
        if !shapes.contains(&&info.shape[..]) {
            return Err(fault(format!(
                "the tensor {name} has the shape {:?}, but config.json implies {:?}",
                info.shape, shapes[0]
            )));
        }
        with(info.dtype, &info.shape, &shard.map[shard.data_start..][info.data_offsets.0..info.data_offsets.1])
    }

    /// All of a tensor's values.
    pub fn read(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        self.visit(name, &[shape], |stored, _, bytes| match stored {
            Stored::F8_E4M3 => {
                Err(self.source.missing(format!("the tensor {name} is FP8, which only a target's matrices may be")))
            }
            _ => Ok(widen(stored, bytes)),
        })
    }

    /// The tensor that multiplies an FP8 matrix. Despite its name, `weight_scale_inv` multiplies too.
    fn scales_of(&self, name: &str) -> Option<String> {
        ["_scale_inv", "_scale"].map(|suffix| format!("{name}{suffix}")).into_iter().find(|name| self.has(name))
    }

    /// An FP8 matrix's scales, and the rows and columns that each covers: a block, a row or the whole.
    fn scales(&self, name: &str, height: usize, width: usize) -> Result<(Vec<f32>, [usize; 2])> {
        let [high, wide] = self.scale_block.unwrap_or([1, width]);
        let shapes: [&[usize]; 5] = [&[height.div_ceil(high), width.div_ceil(wide)], &[height], &[], &[1], &[1, 1]];
        self.visit(&self.scales_of(name).unwrap_or_default(), &shapes, |stored, shape, bytes| {
            let covered =
                if shape == shapes[0] { [high, wide] } else { [if shape == [height] { 1 } else { height }, width] };
            Ok((widen(stored, bytes), covered))
        })
    }

    /// Streams some rows of a matrix that has `height` rows into `to`.
    pub fn copy_rows(&self, name: &str, height: usize, rows: Range<usize>, to: &Tensor, stream: &Stream) -> Result<()> {
        let width = to.cols();
        self.visit(name, &[&[height, width]], |stored, _, bytes| {
            let row_bytes = bytes.len() / height;
            let bytes = &bytes[rows.start * row_bytes..rows.end * row_bytes];
            if matches!((stored, to.dtype()), (Stored::BF16, Dtype::Bf16) | (Stored::F32, Dtype::F32)) {
                stream.write_bytes(to, bytes)?;
                return Ok(stream.pace()?);
            }
            let scales = (stored == Stored::F8_E4M3).then(|| self.scales(name, height, width)).transpose()?;
            let step = (PIECE / width).max(1);
            for (first, piece) in (0..).step_by(step).zip(bytes.chunks(step * row_bytes)) {
                let mut values = widen(stored, piece);
                if let Some((scales, [high, wide])) = &scales {
                    for (row, values) in (rows.start + first..).zip(values.chunks_mut(width)) {
                        let scaled = values.chunks_mut(*wide).zip(&scales[row / high * width.div_ceil(*wide)..]);
                        scaled.for_each(|(values, scale)| values.iter_mut().for_each(|value| *value *= scale));
                    }
                }
                stream.write_floats(&to.slice_rows(first..first + piece.len() / row_bytes), &values)?;
                stream.pace()?;
            }
            Ok(())
        })
    }
}

/// E4M3's bits are those of an f16 with one exponent bit less, so 256 times smaller; all ones is NaN.
fn from_e4m3(byte: u8) -> f32 {
    let bits = u16::from(byte & 0x80) << 8 | u16::from(byte & 0x7f) << 7;
    if byte & 0x7f == 0x7f { f32::NAN } else { f16::from_bits(bits).to_f32() * 256.0 }
}

/// The bytes may lie at any alignment.
fn widen(stored: Stored, bytes: &[u8]) -> Vec<f32> {
    match stored {
        Stored::F8_E4M3 => {
            let table: [f32; 256] = std::array::from_fn(|byte| from_e4m3(byte as u8));
            bytes.iter().map(|&byte| table[usize::from(byte)]).collect()
        }
        Stored::BF16 => bytes.as_chunks().0.iter().map(|&bytes| bf16::from_le_bytes(bytes).to_f32()).collect(),
        Stored::F16 => bytes.as_chunks().0.iter().map(|&bytes| f16::from_le_bytes(bytes).to_f32()).collect(),
        _ => bytes.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect(),
    }
}
