//! What the quantised formats share: a value for each block of a matrix, and small integers packed into words.

use super::super::shard::StoredTensor;
use crate::Result;

/// The side of the blocks that a config need not state.
const USUAL_BLOCK: usize = 128;

/// How a tensor of scales or zero points lies over a matrix.
#[derive(Clone, Copy)]
pub(super) struct Grid {
    height: usize,
    /// The rows and columns that share a value.
    block: [usize; 2],
    across: usize,
    count: usize,
}

impl Grid {
    /// One value for the whole, for each row, for each group of a row's columns, or for each block.
    pub(super) fn of(values: &StoredTensor, shape: &[usize], stated: Option<[usize; 2]>) -> Result<Self> {
        let (stack, &[height, width]) = shape.split_last_chunk().expect("a matrix has two dimensions");
        let count = values.shape().iter().product();
        let square = stated.unwrap_or([USUAL_BLOCK; 2]);
        let blocks = [height.div_ceil(square[0]), width.div_ceil(square[1])];
        let block = match values.shape().strip_prefix(stack).unwrap_or_default() {
            _ if count == 1 => [height, width],
            &[down, across] | &[down, 1, across, 1] if [down, across] == blocks => square,
            &[down] if down == height => [1, width],
            &[down, groups] if down == height && width.is_multiple_of(groups) => [1, width / groups],
            _ => {
                let usual = [stack, &stated.map_or([height, 1], |_| blocks)].concat();
                return Err(
                    values.fault(format!("has the shape {:?}, but config.json implies {usual:?}", values.shape()))
                );
            }
        };
        Ok(Self { height, block, across: width.div_ceil(block[1]), count })
    }

    /// The columns that share a value.
    pub(super) fn group(self) -> usize {
        self.block[1]
    }

    /// The index of a row's first value. A single value serves a whole stack.
    pub(super) fn start(self, row: usize) -> usize {
        let band = row / self.height * self.height.div_ceil(self.block[0]) + row % self.height / self.block[0];
        band * self.across % self.count
    }
}

/// The `index`-th number of `bits` bits, 4 or 8, counted from the low end of little-endian words.
pub(super) fn field(bytes: &[u8], bits: usize, index: usize) -> u8 {
    if bits == 8 { bytes[index] } else { bytes[index / 2] >> (index % 2 * 4) & 15 }
}

/// Each column's group: as a tensor of them says, or else in order.
pub(super) fn groups_of_columns(stated: Option<StoredTensor>, width: usize, groups: usize) -> Result<Vec<usize>> {
    let Some(stated) = stated else { return Ok((0..width).map(|col| col / width.div_ceil(groups)).collect()) };
    let stated = stated.typed(safetensors::Dtype::I32)?.shaped(&[&[width]])?;
    let all: Vec<_> = stated.bytes().as_chunks().0.iter().map(|&word| u32::from_le_bytes(word) as usize).collect();
    match all.iter().all(|&group| group < groups) {
        true => Ok(all),
        false => Err(stated.fault(format!("names a group outside the {groups} that there are scales for"))),
    }
}
