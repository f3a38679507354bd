//! Tensors by name from a model's safetensors files, sharded or not.

use std::collections::HashMap;
use std::fs::Permissions;
use std::io;
use std::ops::Range;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use dflash_kernels::{Dtype, Element, Stream, Tensor};
use half::{bf16, f16};
use memmap2::Mmap;
use parking_lot::Mutex;
use safetensors::SafeTensorError;
use safetensors::tensor::{Dtype as Stored, Metadata, TensorView};
use serde::Deserialize;

use crate::{Error, Result, Source};

const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
/// Tensors of another type than the device's are converted this many elements at a time.
const PIECE: usize = 1 << 22;
const LARGEST_HEADER: u64 = 100_000_000;
/// A checksum reads this many pieces of each tensor, of this many bytes.
const SAMPLES: (usize, usize) = (4, 64 << 10);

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
        let (data_start, metadata) = read_header(&map).map_err(Error::in_file(&path))?;
        Ok(Self { path, map, data_start, metadata })
    }
}

/// Where a file's data starts, and its tensors. The library's own reader would not say which of them is cut off.
fn read_header(file: &[u8]) -> Result<(usize, Metadata), String> {
    let broken = |reason: &str| format!("not a whole safetensors file ({reason}); download it again");
    let (length, rest) = file.split_first_chunk().ok_or_else(|| broken("it has no header"))?;
    let length = u64::from_le_bytes(*length);
    if length > LARGEST_HEADER {
        return Err(broken("its header would pass 100 MB; is it a Git LFS pointer?"));
    }
    let (header, data) = rest.split_at_checked(length as usize).ok_or_else(|| broken("it ends in its header"))?;
    let metadata: Metadata = serde_json::from_slice(header).map_err(|error| broken(&error.to_string()))?;
    let tensors = metadata.tensors().into_iter();
    match tensors.filter(|(_, info)| info.data_offsets.1 > data.len()).min_by_key(|(_, info)| info.data_offsets.1) {
        Some((name, _)) => Err(broken(&format!("it ends before the tensor {name} does"))),
        None => Ok((file.len() - data.len(), metadata)),
    }
}

/// A tensor to be written.
pub struct View<'a> {
    /// Its name.
    pub name: &'a str,
    /// Its shape.
    pub shape: &'a [usize],
    /// Its type.
    pub dtype: Dtype,
    /// Its elements.
    pub bytes: &'a [u8],
}

impl<'a> View<'a> {
    /// A view of a slice.
    pub fn of<T: Element>(name: &'a str, shape: &'a [usize], values: &'a [T]) -> Self {
        Self { name, shape, dtype: T::DTYPE, bytes: bytemuck::cast_slice(values) }
    }
}

/// Writes a safetensors file, which appears whole or not at all.
pub fn write_tensors(path: &Path, tensors: Vec<View<'_>>) -> io::Result<()> {
    let view = |View { name, shape, dtype, bytes }| {
        let stored = match dtype {
            Dtype::F32 => Stored::F32,
            Dtype::Bf16 => Stored::BF16,
            Dtype::U32 => Stored::U32,
            Dtype::Fp8(_) => Stored::U8,
        };
        Ok((name, TensorView::new(stored, shape.into(), bytes)?))
    };
    let views = tensors.into_iter().map(view).collect::<Result<Vec<_>, SafeTensorError>>().map_err(io::Error::other)?;
    safetensors::serialize_to_file(views, Some([("format".into(), "pt".into())].into()), path)
        .map_err(io::Error::other)?;
    // The library leaves its file readable by its owner alone, and a server may run as someone else.
    let folder = std::fs::metadata(path.parent().unwrap_or(path))?;
    std::fs::set_permissions(path, Permissions::from_mode(folder.permissions().mode() & 0o666))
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

    /// The tensors of one file.
    pub fn of_file(path: &Path) -> Result<Self> {
        let (shard, file) = (Shard::open(path.into())?, path.display().to_string());
        let files = shard.metadata.tensors().into_keys().map(|name| (name, file.clone())).collect();
        let source = Source::unchecked(&file);
        Ok(Self { source, files, shards: Mutex::new([(file, Arc::new(shard))].into()), scale_block: None })
    }

    /// Tells these tensors from another model's, by a few pieces of each. It is the same wherever the files lie.
    pub fn checksum(&self, is_used: impl Fn(&str) -> bool) -> Result<String> {
        let (mut names, mut hash): (Vec<_>, _) =
            (self.names().filter(|name| is_used(name)).collect(), crc32fast::Hasher::new());
        names.sort_unstable();
        for name in &names {
            self.raw(name, |_, _, bytes| {
                let spacing = bytes.len().div_ceil(SAMPLES.0).max(1);
                bytes.chunks(spacing).for_each(|part| hash.update(&part[..part.len().min(SAMPLES.1)]));
            })?;
        }
        Ok(format!("{} tensors with the checksum {:08x}", names.len(), hash.finalize()))
    }

    /// Calls `with` on a tensor's stored type, shape and bytes, whatever they are.
    pub fn raw<T>(&self, name: &str, with: impl FnOnce(Stored, &[usize], &[u8]) -> T) -> Result<T> {
        let absent = format!("the tensor {name} is missing, although config.json calls for it");
        let shard = self.shard(self.files.get(name).ok_or_else(|| self.source.missing(&absent))?)?;
        let info = shard.metadata.info(name).ok_or_else(|| Error::in_file(&shard.path)(absent))?;
        Ok(with(info.dtype, &info.shape, &shard.map[shard.data_start..][info.data_offsets.0..info.data_offsets.1]))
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
        self.raw(name, |stored, shape, bytes| {
            let is_scaled = stored == Stored::F8_E4M3 && self.scales_of(name).is_some();
            let fault = if !is_scaled && !matches!(stored, Stored::BF16 | Stored::F16 | Stored::F32) {
                format!("is {stored:?}; use a checkpoint in bf16, f16, f32, or FP8 with scales")
            } else if !shapes.contains(&shape) {
                format!("has the shape {shape:?}, but config.json implies {:?}", shapes[0])
            } else {
                return with(stored, shape, bytes);
            };
            Err(Error::in_file(&self.shard(&self.files[name])?.path)(format!("the tensor {name} {fault}")))
        })?
    }

    /// Streams a whole f32 tensor into `to`.
    pub(crate) fn copy(&self, name: &str, shape: &[usize], to: &Tensor, stream: &Stream) -> Result<()> {
        self.visit(name, &[shape], |_, _, bytes| Ok(stream.write_bytes(to, bytes).and_then(|()| stream.pace())?))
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
