//! GPTQ: INT4 or INT8, stored (in, out) with neighbouring inputs in a word.

use safetensors::Dtype as Stored;
use serde_json::Value;

use super::grid::{field, groups_of_columns};
use super::{Format, StoredMatrix, beside};
use crate::{Checkpoint, Result};

pub(super) const FORMAT: Format = Format { name: "GPTQ", declared_as: &[&["gptq"]], open };

/// What the stored zero points are too low by. Nothing in the tensors shows it.
pub(super) fn zero_offset(keys: &Value) -> Result<u8, String> {
    if !matches!(keys["bits"].as_u64(), None | Some(4 | 8)) {
        return Err(format!("GPTQ's bits {} is not supported; only 4 and 8 are", keys["bits"]));
    }
    match keys["checkpoint_format"].as_str().or(keys["format"].as_str()) {
        None | Some("gptq") => Ok(1),
        Some("gptq_v2") => Ok(0),
        Some(other) => Err(format!("GPTQ's checkpoint_format {other:?} is not supported; only gptq and gptq_v2 are")),
    }
}

fn open(checkpoint: &Checkpoint, name: &str, shape: &[usize]) -> Result<Option<StoredMatrix>> {
    let codes = checkpoint.find(&beside(name, "qweight"))?.zip(checkpoint.quantisation.gptq_zero_offset);
    let (Some((codes, offset)), &[height, width]) = (codes, shape) else { return Ok(None) };
    let codes = codes.typed(Stored::I32)?.shaped(&[&[width.div_ceil(8), height], &[width.div_ceil(4), height]])?;
    let per_word = if codes.shape()[0] == width.div_ceil(8) { 8 } else { 4 };
    let words = height.div_ceil(per_word);
    let scales = checkpoint.tensor(&beside(name, "scales"))?;
    let groups = scales.shape().first().map_or(1, |&groups| groups.max(1));
    let stated = checkpoint.find(&beside(name, "g_idx"))?;
    if stated.is_none() && !width.is_multiple_of(groups) {
        return Err(scales.fault(format!("has {groups} groups, which do not divide {width} columns, and no g_idx")));
    }
    let group_of = groups_of_columns(stated, width, groups)?;
    let scales = scales.shaped(&[&[groups, height]])?.floats()?;
    let zeros = checkpoint.tensor(&beside(name, "qzeros"))?.typed(Stored::I32)?.shaped(&[&[groups, words]])?;
    let bits = 32 / per_word;
    Ok(Some(StoredMatrix::of_integers(bits, (group_of, groups), move |row| {
        let zero = |group| u16::from(field(zeros.bytes(), bits, group * words * per_word + row)) + u16::from(offset);
        let codes = codes.bytes();
        let code = |col: usize| field(codes, bits, (col / per_word * height + row) * per_word + col % per_word);
        ((0..width).map(code).collect(), (0..groups).map(|group| (zero(group), scales[group * height + row])).collect())
    })))
}
