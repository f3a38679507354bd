//! How LiLiCorr's candidates are laid out.

use super::{NO_ROW, TopK};
use crate::harness::Harness;
use crate::{Dtype, Error, Result, Tensor};

/// The candidates of some blocks. Their tensors have a row for each rank, in each slot after the anchor, in each block.
#[derive(Clone, Copy)]
pub struct Lattice<'a> {
    pub(super) slot_rows: &'a Tensor,
    /// In a block, without the anchor.
    pub(super) slots: usize,
    /// The candidates of a slot.
    pub(super) ranks: usize,
}

impl<'a> Lattice<'a> {
    /// `slot_rows` has for every slot, the anchors too, its row in the logits. One with [`NO_ROW`] is absent: it has
    /// rows, but nothing attends to them.
    pub fn new(slot_rows: &'a Tensor, block_size: usize, ranks: usize) -> Self {
        Self { slot_rows, slots: block_size.saturating_sub(1), ranks }
    }

    /// The number of blocks.
    pub fn blocks(&self) -> usize {
        self.slot_rows.rows() / (self.slots + 1)
    }

    /// The slots of a block after its anchor.
    pub fn slots(&self) -> usize {
        self.slots
    }

    /// The candidates of a slot.
    pub fn ranks(&self) -> usize {
        self.ranks
    }

    /// The candidates of a block.
    pub fn length(&self) -> usize {
        self.slots * self.ranks
    }

    /// Those of all blocks.
    pub fn candidates(&self) -> usize {
        self.blocks() * self.length()
    }

    pub(super) fn validate(&self) -> Result<()> {
        if !(1..32).contains(&self.slots) || !(1..=TopK::MOST).contains(&self.ranks) {
            let fault =
                format!("a lattice has 1 to 31 slots of 1 to 32 candidates, not {} of {}", self.slots, self.ranks);
            return Err(Error::Unsupported(fault));
        }
        self.slot_rows.expect("the slots' rows", self.blocks() * (self.slots + 1), 1, Dtype::U32)
    }

    /// On the CPU, the row in the logits of a slot, which is numbered over all blocks without their anchors.
    pub(super) fn row_of(&self, slot: usize) -> Option<usize> {
        let row = self.slot_rows.row::<u32>(slot + slot / self.slots + 1)[0];
        (row != NO_ROW).then_some(row as usize)
    }
}

/// For a kernel's cases: the rows of blocks that count from slot 1 up to a length that varies, and how many those are.
pub(super) fn ragged_slots(harness: &Harness, blocks: usize, block_size: usize) -> Result<(Tensor, usize)> {
    let counts = |slot: &usize| (1..block_size - slot / block_size % 4 / 3 * 2).contains(&(slot % block_size));
    let row_of = |slot| if counts(&slot) { (0..slot).filter(counts).count() } else { NO_ROW as usize };
    Ok((harness.column((0..blocks * block_size).map(row_of))?, (0..blocks * block_size).filter(counts).count()))
}
