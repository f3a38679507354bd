//! compressed-tensors' integer matrices: INT8 as it is, or INT4 or INT8 packed along the rows and raised to be unsigned.

use safetensors::Dtype as Stored;

use super::grid::{Grid, field, groups_of_columns};
use super::{Format, StoredMatrix};
use crate::{Checkpoint, Result};

pub(super) const FORMAT: Format = Format {
    name: "compressed-tensors' INT4 and INT8",
    declared_as: &[&["compressed-tensors", "pack-quantized"], &["compressed-tensors", "int-quantized"]],
    open,
};

fn open(checkpoint: &Checkpoint, name: &str, shape: &[usize]) -> Result<Option<StoredMatrix>> {
    let find = |suffix: &str| checkpoint.find(&format!("{name}{suffix}"));
    let &[height, width] = shape else { return Ok(None) };
    let (codes, bits) = match (find("_packed")?, find("")?) {
        (Some(packed), _) if packed.dtype() == Stored::I32 => {
            let packed = packed.shaped(&[&[height, width.div_ceil(8)], &[height, width.div_ceil(4)]])?;
            let bits = if packed.shape()[1] == width.div_ceil(8) { 4 } else { 8 };
            (packed, bits)
        }
        (_, Some(plain)) if plain.dtype() == Stored::I8 => (plain.shaped(&[shape])?, 8),
        _ => return Ok(None),
    };
    let scales = checkpoint.tensor(&format!("{name}_scale"))?;
    let grid = Grid::of(&scales, shape, checkpoint.quantisation.block)?;
    let groups = width.div_ceil(grid.group());
    let in_order = || Ok((0..width).map(|col| col / grid.group()).collect());
    let group_of = find("_g_idx")?.map_or_else(in_order, |stated| groups_of_columns(Some(stated), width, groups))?;
    // Packed zero points are packed down the columns.
    let per_word = 32 / bits;
    let zeros = find("_zero_point")?.map(|zeros| match zeros.dtype() {
        Stored::I32 => zeros.shaped(&[&[height.div_ceil(per_word), groups]]),
        _ => zeros.typed(Stored::I8)?.shaped(&[scales.shape()]),
    });
    let zeros = zeros.transpose()?;
    let scales = scales.floats()?;
    let middle = 1u8 << (bits - 1);
    let unsigned = move |bytes: &[u8], dtype: Stored, index: usize| match dtype {
        Stored::I32 => field(bytes, bits, index),
        _ => bytes[index].wrapping_add(middle),
    };
    Ok(Some(StoredMatrix::of_integers(bits, (group_of, groups), move |row| {
        let first = grid.start(row);
        let zero_of = |group: usize| match &zeros {
            None => middle,
            Some(zeros) if zeros.dtype() == Stored::I8 => unsigned(zeros.bytes(), Stored::I8, first + group),
            Some(zeros) => field(zeros.bytes(), bits, (row / per_word * groups + group) * per_word + row % per_word),
        };
        let bytes = codes.row_bytes(row..row + 1);
        let of_groups = (0..groups).map(|group| (zero_of(group).into(), scales[first + group]));
        ((0..width).map(|col| unsigned(bytes, codes.dtype(), col)).collect(), of_groups.collect())
    })))
}
