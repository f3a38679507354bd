//! How 4-bit matrices lie on a device. A row is whole words: its codes from the low nibble up, its scales, and a last word.

use crate::ops::mix;
use crate::{Dtype, Tensor};

/// The low bits of an integer group's word, which hold its zero point. A bf16 or f16 scale has none of its own there.
pub(super) const ZERO_BITS: u32 = 31;
/// A thread takes this many values, all of one group.
pub(super) const RUN: usize = 16;

/// A kind of 4-bit weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FourBit {
    /// E2M1 codes, with an E4M3 scale for each 16. The last word is an f32 factor.
    Nvfp4,
    /// E2M1 codes, with a power of two for each 32, and the same factor.
    Mxfp4,
    /// Unsigned integers, with a zero point and an f32 scale in one word for each group.
    Int4 {
        /// The columns of a group, or `None` for the whole row.
        group: Option<usize>,
        /// Whether a table gives each column's group. The last word is then the row of that table.
        is_reordered: bool,
    },
}

/// One or more matrices in 4 bits, one below the other.
#[derive(Clone)]
#[non_exhaustive]
pub struct Packed {
    /// Their kind.
    pub format: FourBit,
    /// The values in a row.
    pub cols: usize,
    /// The rows, in u32.
    pub words: Tensor,
    /// For reordered integers, rows that give each column's group.
    pub groups: Option<Tensor>,
}

impl Packed {
    /// `words` must be [`FourBit::words`] wide.
    pub fn new(format: FourBit, cols: usize, words: Tensor, groups: Option<Tensor>) -> Self {
        Self { format, cols, words, groups }
    }

    /// A range of the rows.
    pub fn slice_rows(&self, range: std::ops::Range<usize>) -> Self {
        Self { words: self.words.slice_rows(range), ..self.clone() }
    }
}

impl FourBit {
    /// The columns that share a scale in a row of `cols`.
    pub fn group(self, cols: usize) -> usize {
        match self {
            Self::Nvfp4 => 16,
            Self::Mxfp4 => 32,
            Self::Int4 { group, .. } => group.unwrap_or(cols).min(cols),
        }
    }

    /// Whether it has a table of groups.
    pub fn is_reordered(self) -> bool {
        matches!(self, Self::Int4 { is_reordered: true, .. })
    }

    /// Whether rows of this width can be kept in it.
    pub fn suits(self, cols: usize) -> bool {
        let group = self.group(cols);
        group > 0 && group.is_multiple_of(RUN) && cols.is_multiple_of(group)
    }

    /// The words of a row. They are an even number, since codes are read two words at a time.
    pub fn words(self, cols: usize) -> usize {
        let groups = cols / self.group(cols);
        let scales = if matches!(self, Self::Int4 { .. }) { groups } else { groups.div_ceil(Dtype::U32.size()) };
        (cols / 8 + scales + 1).next_multiple_of(2)
    }

    /// Writes a row of E2M1 codes, two in a byte, with a byte for each scale.
    pub fn pack_floats(row: &mut [u32], codes: &[u8], scales: &[u8], factor: f32) {
        let bytes = bytemuck::cast_slice_mut(row);
        bytes[..codes.len()].copy_from_slice(codes);
        bytes[codes.len()..][..scales.len()].copy_from_slice(scales);
        row[row.len() - 1] = factor.to_bits();
    }

    /// Writes a row of integers, one in a byte, with each group's zero point and scale, and its row in the table of groups.
    pub fn pack_integers(row: &mut [u32], codes: &[u8], groups: impl Iterator<Item = (u16, f32)>, table_row: usize) {
        let (of_codes, of_groups) = row.split_at_mut(codes.len() / 8);
        for (byte, pair) in bytemuck::cast_slice_mut::<_, u8>(of_codes).iter_mut().zip(codes.as_chunks::<2>().0) {
            *byte = pair[0] | pair[1] << 4;
        }
        for (word, (zero, scale)) in of_groups.iter_mut().zip(groups) {
            *word = scale.to_bits().wrapping_add(ZERO_BITS / 2) & !ZERO_BITS | u32::from(zero) & ZERO_BITS;
        }
        row[row.len() - 1] = table_row as u32;
    }

    /// Writes a row of noise with about this deviation. It takes the first row of a table of groups.
    pub fn pack_noise(self, row: &mut [u32], cols: usize, seed: u64, deviation: f32) {
        let key = mix(seed);
        row.iter_mut().zip(0..).for_each(|(word, at)| *word = mix(key.wrapping_add(at)) as u32);
        // Uniform codes have the deviation 2.9 as E2M1, and 4.6 as integers.
        let (kept, set, last) = match self {
            Self::Nvfp4 => (0x0f0f_0f0f, 0x3030_3030, (deviation / 3.4).to_bits()),
            Self::Mxfp4 => (0x0101_0101, 0x7e7e_7e7e, (deviation / 2.3).to_bits()),
            Self::Int4 { .. } => (0x0003_0003, ((deviation / 4.7).to_bits() & 0xfffc_0000) + 6, 0),
        };
        row[cols / 8..].iter_mut().for_each(|word| *word = (*word & kept) + set);
        row[row.len() - 1] = last;
    }
}
