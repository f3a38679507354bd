//! MXFP4 as gpt-oss is published: two E2M1 codes in a byte, and a power of two for each 32 values of a row.

use std::ops::Range;

use safetensors::Dtype as Stored;

use super::{Format, StoredMatrix};
use crate::{Checkpoint, Result};

pub(super) const FORMAT: Format = Format { name: "gpt-oss's MXFP4", declared_as: &[&["mxfp4"]], open };

const BLOCK: usize = 32;
/// By a code's low three bits. The fourth is the sign.
const MAGNITUDES: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];

fn open(checkpoint: &Checkpoint, name: &str, shape: &[usize]) -> Result<Option<StoredMatrix>> {
    if !checkpoint.has(&format!("{name}_blocks")) {
        return Ok(None);
    }
    let (&width, rows) = shape.split_last().expect("a matrix has two dimensions");
    let bytes = |suffix: &str, last: &[usize]| {
        let tensor = checkpoint.tensor(&format!("{name}{suffix}"))?.shaped(&[&[rows, last].concat()])?;
        match tensor.dtype() {
            Stored::U8 if width.is_multiple_of(BLOCK) => Ok(tensor),
            other => Err(tensor.fault(format!("is {other:?} for {width} columns; MXFP4 is U8, in blocks of {BLOCK}"))),
        }
    };
    let codes = bytes("_blocks", &[width / BLOCK, BLOCK / 2])?;
    let exponents = bytes("_scales", &[width / BLOCK])?;
    let table: [f32; 16] = std::array::from_fn(|code| if code < 8 { MAGNITUDES[code] } else { -MAGNITUDES[code - 8] });
    let dequantise = move |rows: Range<usize>| {
        let mut values = Vec::with_capacity(rows.len() * width);
        let blocks = codes.bytes()[rows.start * width / 2..rows.end * width / 2].chunks(BLOCK / 2);
        for (block, &exponent) in blocks.zip(exponents.row_bytes(rows)) {
            let scale = 2f32.powi(i32::from(exponent) - 127);
            values.extend(
                block.iter().flat_map(|pair| [pair & 15, pair >> 4].map(|code| table[usize::from(code)] * scale)),
            );
        }
        values
    };
    Ok(Some(StoredMatrix { dequantise: Box::new(dequantise), verbatim: None }))
}
