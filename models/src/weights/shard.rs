//! One safetensors file: mapped for reading, or written.

use std::fmt::Display;
use std::fs::Permissions;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use dflash_kernels::{Dtype, Element};
use half::{bf16, f16};
use memmap2::Mmap;
use safetensors::SafeTensorError;
use safetensors::tensor::{Dtype as Stored, Metadata, TensorInfo, TensorView};

use crate::{Error, Result};

const LARGEST_HEADER: u64 = 100_000_000;

type Converter = fn(&[u8]) -> Vec<f32>;

pub(super) struct Shard {
    pub(super) path: PathBuf,
    map: Mmap,
    data_start: usize,
    metadata: Metadata,
}

impl Shard {
    #[allow(unsafe_code)]
    pub(super) fn open(path: PathBuf) -> Result<Self> {
        let file = std::fs::File::open(&path).map_err(Error::in_file(&path))?;
        // SAFETY: the map is only read, and model files are not rewritten while they load.
        let map = unsafe { Mmap::map(&file) }.map_err(Error::in_file(&path))?;
        let (data_start, metadata) = read_header(&map).map_err(Error::in_file(&path))?;
        Ok(Self { path, map, data_start, metadata })
    }

    pub(super) fn names(&self) -> impl Iterator<Item = String> + use<> {
        self.metadata.tensors().into_keys().collect::<Vec<_>>().into_iter()
    }

    pub(super) fn tensor(self: &Arc<Self>, name: &str) -> Option<StoredTensor> {
        Some(StoredTensor { shard: self.clone(), name: name.into(), info: self.metadata.info(name)?.clone() })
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

/// A tensor in a mapped file.
#[derive(Clone)]
pub(super) struct StoredTensor {
    shard: Arc<Shard>,
    name: String,
    info: TensorInfo,
}

impl StoredTensor {
    pub(super) fn dtype(&self) -> Stored {
        self.info.dtype
    }

    pub(super) fn shape(&self) -> &[usize] {
        &self.info.shape
    }

    /// Its elements, which may lie at any alignment.
    pub(super) fn bytes(&self) -> &[u8] {
        &self.shard.map[self.shard.data_start..][self.info.data_offsets.0..self.info.data_offsets.1]
    }

    /// Those of some rows, which run along the last dimension.
    pub(super) fn row_bytes(&self, rows: std::ops::Range<usize>) -> &[u8] {
        let each = self.bytes().len() / self.shape().iter().rev().skip(1).product::<usize>();
        &self.bytes()[rows.start * each..rows.end * each]
    }

    /// An error that names the tensor and its file.
    pub(super) fn fault(&self, predicate: impl Display) -> Error {
        Error::in_file(&self.shard.path)(format!("the tensor {} {predicate}", self.name))
    }

    /// Refuses any shape but these, of which the first is the usual one.
    pub(super) fn shaped(self, shapes: &[&[usize]]) -> Result<Self> {
        if shapes.contains(&self.shape()) {
            return Ok(self);
        }
        Err(self.fault(format!("has the shape {:?}, but config.json implies {:?}", self.shape(), shapes[0])))
    }

    /// Refuses any other type.
    pub(super) fn typed(self, dtype: Stored) -> Result<Self> {
        if self.dtype() == dtype {
            Ok(self)
        } else {
            Err(self.fault(format!("is {:?}, but must be {dtype:?}", self.dtype())))
        }
    }

    /// What converts its bytes to f32, if they are plain floats.
    pub(super) fn converter(&self) -> Option<Converter> {
        Some(match self.dtype() {
            Stored::BF16 => |bytes| bytes.as_chunks().0.iter().map(|&x| bf16::from_le_bytes(x).to_f32()).collect(),
            Stored::F16 => |bytes| bytes.as_chunks().0.iter().map(|&x| f16::from_le_bytes(x).to_f32()).collect(),
            Stored::F32 => |bytes| bytes.as_chunks().0.iter().map(|&x| f32::from_le_bytes(x)).collect(),
            _ => return None,
        })
    }

    /// All its values, which must be plain floats.
    pub(super) fn floats(&self) -> Result<Vec<f32>> {
        let refusal = || self.fault(format!("is {:?}, but must be bf16, f16 or f32", self.dtype()));
        Ok(self.converter().ok_or_else(refusal)?(self.bytes()))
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
