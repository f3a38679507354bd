//! E2M1 matrices, two codes in a byte. NVFP4 has an E4M3 scale for each 16 values of a row, and one more for the whole;
//! MXFP4 has a power of two for each 32.

use dflash_kernels::ops::{E2M1, FourBit};
use safetensors::Dtype as Stored;

use super::grid::field;
use super::{Format, FourBitRows, StoredMatrix, fp8};
use crate::{Checkpoint, Result};

pub(super) const FORMAT: Format = Format {
    name: "NVFP4 and MXFP4",
    declared_as: &[
        &["mxfp4"],
        &["modelopt", "NVFP4"],
        &["modelopt", "NVFP4_AWQ"],
        &["modelopt", "W4A16_NVFP4"],
        &["modelopt_fp4", "NVFP4"],
        &["compressed-tensors", "nvfp4-pack-quantized"],
        &["compressed-tensors", "mxfp4-pack-quantized"],
    ],
    open,
};

fn open(checkpoint: &Checkpoint, name: &str, shape: &[usize]) -> Result<Option<StoredMatrix>> {
    let tensor = |suffix: &str| checkpoint.tensor(&format!("{name}{suffix}"));
    let whole = |suffix: &str| Ok::<_, crate::Error>(tensor(suffix)?.shaped(&[&[], &[1]])?.floats()?[0]);
    // gpt-oss's, compressed-tensors' and modelopt's.
    let Some(suffix) = ["_blocks", "_packed", ""].into_iter().find(|suffix| checkpoint.has(&format!("{name}{suffix}")))
    else {
        return Ok(None);
    };
    let codes = tensor(suffix)?;
    if codes.dtype() != Stored::U8 {
        return Ok(None);
    }
    let scales = tensor(if suffix == "_blocks" { "_scales" } else { "_scale" })?;
    let (scales, format, factor) = match scales.dtype() {
        Stored::U8 => (scales, FourBit::Mxfp4, 1.0),
        _ if suffix.is_empty() => (scales.typed(Stored::F8_E4M3)?, FourBit::Nvfp4, whole("_scale_2")?),
        _ => (scales.typed(Stored::F8_E4M3)?, FourBit::Nvfp4, whole("_global_scale")?.recip()),
    };
    let scale_of: [f32; 256] = match format {
        FourBit::Nvfp4 => fp8::e4m3().map(|scale| scale * factor),
        _ => std::array::from_fn(|exponent| 2f32.powi(exponent as i32 - 127)),
    };
    let (&width, rows) = shape.split_last().expect("a matrix has two dimensions");
    let block = format.group(width);
    if !width.is_multiple_of(block) {
        return Err(codes.fault(format!("has blocks of {block}, but config.json implies {width} columns")));
    }
    let codes = codes.shaped(&[&[rows, &[width / 2]].concat(), &[rows, &[width / block, block / 2]].concat()])?;
    let scales = scales.shaped(&[&[rows, &[width / block]].concat()])?;
    let stored = [codes.clone(), scales.clone()];
    let pack = move |row: usize, by: f32, _, words: &mut [u32]| {
        let [codes, scales] = &stored;
        FourBit::pack_floats(
            words,
            &codes.bytes()[row * width / 2..][..width / 2],
            scales.row_bytes(row..row + 1),
            factor * by,
        );
    };
    let plain = StoredMatrix::by_rows(move |row| {
        let mut values = Vec::with_capacity(width);
        for (codes, &scale) in codes.bytes()[row * width / 2..].chunks(block / 2).zip(scales.row_bytes(row..row + 1)) {
            values.extend((0..block).map(|at| E2M1[usize::from(field(codes, 4, at))] * scale_of[usize::from(scale)]));
        }
        values
    });
    Ok(Some(StoredMatrix {
        four_bit: Some(FourBitRows { format, group_of: Vec::new(), pack: Box::new(pack) }),
        ..plain
    }))
}
