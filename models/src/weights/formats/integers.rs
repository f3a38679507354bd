//! What the integer formats share: a code less its group's zero point, times its group's scale.

use std::sync::Arc;

use dflash_kernels::ops::FourBit;

use super::{FourBitRows, StoredMatrix};

/// A row's unsigned codes, and each group's zero point and scale.
pub(super) type IntegerRow = (Vec<u8>, Vec<(u16, f32)>);

impl StoredMatrix {
    /// The matrix of such rows, where `group_of` has each column's group, of which there are `groups`.
    pub(super) fn of_integers(
        bits: usize,
        (group_of, groups): (Vec<usize>, usize),
        row: impl Fn(usize) -> IntegerRow + Send + Sync + 'static,
    ) -> Self {
        let row = Arc::new(row);
        let size = group_of.len().div_ceil(groups);
        let is_reordered = group_of.iter().enumerate().any(|(col, &group)| group != col / size);
        let to_pack = row.clone();
        let four_bit = (bits == 4).then(|| FourBitRows {
            format: FourBit::Int4 { group: Some(size), is_reordered },
            group_of: group_of.iter().map(|&group| group as u32).collect(),
            pack: Box::new(move |index, factor, table_row, words| {
                let (codes, of_groups) = to_pack(index);
                FourBit::pack_integers(
                    words,
                    &codes,
                    of_groups.iter().map(|&(zero, scale)| (zero, scale * factor)),
                    table_row,
                );
            }),
        });
        let plain = Self::by_rows(move |index| {
            let (codes, of_groups) = row(index);
            let value = |(&code, &group): (&u8, &usize)| {
                let (zero, scale) = of_groups[group];
                (f32::from(code) - f32::from(zero)) * scale
            };
            codes.iter().zip(&group_of).map(value).collect()
        });
        Self { four_bit, ..plain }
    }
}
