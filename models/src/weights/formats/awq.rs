//! AWQ's GEMM layout: INT4, stored (in, out) with eight outputs shuffled in a word.

use safetensors::Dtype as Stored;
use serde_json::{Value, json};

use super::grid::{field, groups_of_columns};
use super::{Format, StoredMatrix, beside};
use crate::keys::only;
use crate::{Checkpoint, Result};

pub(super) const FORMAT: Format = Format { name: "AWQ", declared_as: &[&["awq"]], open };

/// The nibble of each of a word's outputs.
const NIBBLES: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];

/// Refuses the other layouts that a config may name.
pub(super) fn check(keys: &Value) -> Result<(), String> {
    let stated = json!({"bits": keys["bits"], "version": keys["version"].as_str().map(str::to_lowercase), "format": keys["format"]});
    only(&stated, json!({"bits": 4, "version": "gemm", "format": "gemm"})).map_err(|fault| format!("AWQ's {fault}"))
}

fn open(checkpoint: &Checkpoint, name: &str, shape: &[usize]) -> Result<Option<StoredMatrix>> {
    let codes =
        checkpoint.find(&beside(name, "qweight"))?.filter(|_| checkpoint.quantisation.gptq_zero_offset.is_none());
    let (Some(codes), &[height, width]) = (codes, shape) else { return Ok(None) };
    let words = height.div_ceil(8);
    let codes = codes.typed(Stored::I32)?.shaped(&[&[width, words]])?;
    let scales = checkpoint.tensor(&beside(name, "scales"))?;
    let groups = scales.shape().first().copied().filter(|&groups| width.is_multiple_of(groups)).unwrap_or(1);
    let scales = scales.shaped(&[&[groups, height]])?.floats()?;
    let zeros = checkpoint.tensor(&beside(name, "qzeros"))?.typed(Stored::I32)?.shaped(&[&[groups, words]])?;
    Ok(Some(StoredMatrix::of_integers(4, (groups_of_columns(None, width, groups)?, groups), move |row| {
        let at = |bytes, line: usize| field(bytes, 4, (line * words + row / 8) * 8 + NIBBLES[row % 8]);
        let codes = codes.bytes();
        let of_group = |group: usize| (at(zeros.bytes(), group).into(), scales[group * height + row]);
        ((0..width).map(|col| at(codes, col)).collect(), (0..groups).map(of_group).collect())
    })))
}
