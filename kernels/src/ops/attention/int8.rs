//! Attention's rounding to INT8: its sizes, and the CPU's imitation, which keeps the rounded values in f32.

use rayon::prelude::*;

use crate::ops::quantise::{LEAST_SCALE, peak};
use crate::{Result, Stream, Tensor, cpu};

/// How many neighbouring keys, or values, share a scale.
pub(super) const KEY_GROUP: usize = 32;
/// The widths that a Hadamard transform fits, and whose sums stay below 2^22.
pub(super) const HEADS: [usize; 3] = [64, 128, 256];
/// How far past the last key the kernel's fetches reach.
const KEYS_PAST_THE_END: usize = 128;

/// The bytes of a rounded head with its scale.
pub(super) fn head_bytes(head_dim: usize) -> usize {
    head_dim + 16
}

/// Those of a rounded key with its value.
pub(super) fn packed_bytes(head_dim: usize) -> usize {
    head_bytes(head_dim) + 2 * head_dim
}

/// The length of the f32 row that has room for these keys with their values.
pub(super) fn packed_length(k: &Tensor, head_dim: usize) -> usize {
    (k.cols() / head_dim * k.rows().next_multiple_of(KEY_GROUP) + KEYS_PAST_THE_END) * packed_bytes(head_dim) / 4
}

/// Twice over, it multiplies by the length.
fn hadamard(head: &mut [f32]) {
    for half in (0..head.len().ilog2()).map(|stage| 1 << stage) {
        for pair in head.chunks_mut(2 * half) {
            let (low, high) = pair.split_at_mut(half);
            low.iter_mut().zip(high).for_each(|(low, high)| (*low, *high) = (*low + *high, *low - *high));
        }
    }
}

/// What is left of heads that are transformed, rounded with a scale for each `group` of rows, and transformed back.
pub(super) fn rounded(x: &Tensor, head_dim: usize, group: usize, stream: &Stream) -> Result<Tensor> {
    let out = stream.temporary(x.rows(), x.cols(), x.dtype())?;
    stream.threads(|| {
        cpu::for_rows(&out, |i, row: &mut [f32]| {
            row.copy_from_slice(x.row(i));
            row.chunks_mut(head_dim).for_each(hadamard);
        });
        let peaks_from = |first: usize| -> Vec<f32> {
            let rows = || (first..x.rows().min(first + group)).map(|i| out.row::<f32>(i));
            let of_head = |col| rows().map(|row| peak(&row[col..col + head_dim])).fold(LEAST_SCALE, f32::max);
            (0..x.cols()).step_by(head_dim).map(of_head).collect()
        };
        let peaks: Vec<_> = (0..x.rows()).into_par_iter().step_by(group).map(peaks_from).collect();
        cpu::for_rows(&out, |i, row: &mut [f32]| {
            for (head, peak) in row.chunks_mut(head_dim).zip(&peaks[i / group]) {
                let scale = peak / 127.0 / head_dim as f32;
                head.iter_mut().for_each(|value| *value = (*value * (127.0 / peak)).round_ties_even() * scale);
                hadamard(head);
            }
        });
    })?;
    Ok(out)
}
