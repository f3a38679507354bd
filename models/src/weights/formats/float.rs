//! Matrices of plain floats.

use dflash_kernels::Dtype;
use safetensors::Dtype as Stored;

use super::{Format, StoredMatrix};
use crate::{Checkpoint, Result};

pub(super) const FORMAT: Format = Format { name: "bf16, f16 and f32", declared_as: &[], open };

fn open(checkpoint: &Checkpoint, name: &str, shape: &[usize]) -> Result<Option<StoredMatrix>> {
    let Some(tensor) = checkpoint.find(name)? else { return Ok(None) };
    let Some(convert) = tensor.converter() else { return Ok(None) };
    let tensor = tensor.shaped(&[shape])?;
    let verbatim = match tensor.dtype() {
        Stored::BF16 => Some((Dtype::Bf16, tensor.clone())),
        Stored::F32 => Some((Dtype::F32, tensor.clone())),
        _ => None,
    };
    Ok(Some(StoredMatrix {
        dequantise: Box::new(move |rows| convert(tensor.row_bytes(rows))),
        verbatim,
        four_bit: None,
    }))
}
