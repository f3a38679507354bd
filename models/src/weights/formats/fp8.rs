//! E4M3 matrices with a scale for each block, for each row, or for the whole.

use std::ops::Range;

use float8::F8E4M3;
use safetensors::Dtype as Stored;

use super::{Format, StoredMatrix};
use crate::{Checkpoint, Result};

pub(super) const FORMAT: Format = Format {
    name: "FP8 with scales",
    declared_as: &[&["fp8"], &["fbgemm_fp8"], &["compressed-tensors", "float-quantized"]],
    open,
};

fn open(checkpoint: &Checkpoint, name: &str, shape: &[usize]) -> Result<Option<StoredMatrix>> {
    // Despite its name, `weight_scale_inv` multiplies too.
    let names = ["_scale_inv", "_scale"].map(|suffix| format!("{name}{suffix}"));
    let Some(scales) = names.iter().find(|scales| checkpoint.has(scales) && checkpoint.has(name)) else {
        return Ok(None);
    };
    let codes = checkpoint.tensor(name)?;
    if codes.dtype() != Stored::F8_E4M3 {
        return Ok(None);
    }
    let codes = codes.shaped(&[shape])?;
    let (stack, &[height, width]) = shape.split_last_chunk().expect("a matrix has two dimensions");
    let block = checkpoint.quantisation.block.unwrap_or([1, width]);
    let grid = [stack, &[height.div_ceil(block[0]), width.div_ceil(block[1])]].concat();
    let per_row = [stack, &[height]].concat();
    let scales = checkpoint.tensor(scales)?.shaped(&[&grid, &per_row, &[], &[1], &[1, 1]])?;
    let [block_rows, block_cols] = match scales.shape() {
        shape if shape == grid => block,
        shape if shape == per_row => [1, width],
        _ => [height, width],
    };
    let scales = scales.floats()?;
    let table: [f32; 256] = std::array::from_fn(|code| F8E4M3::from_bits(code as u8).to_f32());
    let dequantise = move |rows: Range<usize>| {
        let mut values: Vec<_> = codes.row_bytes(rows.clone()).iter().map(|&code| table[usize::from(code)]).collect();
        for (row, values) in rows.zip(values.chunks_mut(width)) {
            // A single scale serves a whole stack.
            let band = row / height * height.div_ceil(block_rows) + row % height / block_rows;
            let scales = &scales[band * width.div_ceil(block_cols) % scales.len()..];
            for (values, scale) in values.chunks_mut(block_cols).zip(scales) {
                values.iter_mut().for_each(|value| *value *= scale);
            }
        }
        values
    };
    Ok(Some(StoredMatrix { dequantise: Box::new(dequantise), verbatim: None }))
}
