//! E4M3 matrices with a scale for each block, for each row, or for the whole.

use float8::F8E4M3;
use safetensors::Dtype as Stored;

use super::grid::Grid;
use super::{Format, StoredMatrix};
use crate::{Checkpoint, Result};

pub(super) const FORMAT: Format = Format {
    name: "FP8",
    declared_as: &[
        &["fp8"],
        &["fbgemm_fp8"],
        &["compressed-tensors", "float-quantized"],
        &["compressed-tensors", "naive-quantized"],
        &["modelopt", "FP8"],
        &["modelopt", "FP8_PB_WO"],
        &["modelopt", "fp8_pb_wo"],
        &["modelopt", "FP8_PER_CHANNEL_PER_TOKEN"],
    ],
    open,
};

/// The value of each code.
pub(super) fn e4m3() -> [f32; 256] {
    std::array::from_fn(|code| F8E4M3::from_bits(code as u8).to_f32())
}

fn open(checkpoint: &Checkpoint, name: &str, shape: &[usize]) -> Result<Option<StoredMatrix>> {
    // Despite its name, `weight_scale_inv` multiplies too.
    let names = ["_scale_inv", "_scale"].map(|suffix| format!("{name}{suffix}"));
    let codes = checkpoint.find(name)?.filter(|codes| codes.dtype() == Stored::F8_E4M3);
    let Some((codes, scales)) = codes.zip(names.iter().find(|scales| checkpoint.has(scales))) else { return Ok(None) };
    let codes = codes.shaped(&[shape])?;
    let scales = checkpoint.tensor(scales)?;
    let grid = Grid::of(&scales, shape, checkpoint.quantisation.block)?;
    let scales = scales.floats()?;
    let table = e4m3();
    Ok(Some(StoredMatrix::by_rows(move |row| {
        let groups = codes.row_bytes(row..row + 1).chunks(grid.group()).zip(&scales[grid.start(row)..]);
        groups.flat_map(|(codes, scale)| codes.iter().map(move |&code| table[usize::from(code)] * scale)).collect()
    })))
}
