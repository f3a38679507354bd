//! Anchors, and the blocks that they start.

use std::ops::Range;

use dflash_kernels::ops::{NO_ROW, Span};
use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;

/// A warp has a lane for each slot of a block.
pub(super) const LARGEST_BLOCK: usize = 32;

/// The positions that can be anchors: those supervised together with the next.
pub fn can_anchor(mask: &[bool]) -> impl Iterator<Item = usize> {
    mask.windows(2).enumerate().filter(|(_, pair)| pair[0] && pair[1]).map(|(position, _)| position)
}

/// Up to `most` anchors in ascending order, drawn from the seed, the epoch and the row's number alone.
pub fn draw_anchors(mask: &[bool], most: usize, [seed, epoch, row]: [u64; 3]) -> Vec<usize> {
    let mut random = ChaCha8Rng::from_seed(bytemuck::cast([seed, epoch, row, 1].map(u64::to_le)));
    let mut possible: Vec<_> = can_anchor(mask).collect();
    let mut anchors = possible.partial_shuffle(&mut random, most).0.to_vec();
    anchors.sort_unstable();
    anchors
}

/// A row with the anchors drawn for it.
pub struct AnchoredRow<'a> {
    /// Its tokens.
    pub ids: &'a [u32],
    /// Which of them are supervised.
    pub mask: &'a [bool],
    /// In ascending order.
    pub anchors: Vec<usize>,
}

#[derive(Clone, Debug)]
struct Block {
    /// Where its row starts in the pass's context.
    row_start: usize,
    anchor: usize,
    token: u32,
    /// The token after its last slot, if that is supervised.
    beyond: Option<u32>,
}

/// The blocks that go through the drafter together.
#[derive(Clone, Debug)]
pub struct Pass {
    /// The rows of the micro-batch's features that they need.
    pub context: Range<usize>,
    /// The slots that count, numbered over all blocks.
    pub counted: Vec<u32>,
    /// The token that each of those should predict.
    pub labels: Vec<u32>,
    /// The token before each of those.
    pub(super) previous: Vec<u32>,
    /// That token's row in the micro-batch's features.
    sources: Vec<u32>,
    /// The rows of data, and their tokens, that this pass answers for in the metrics.
    pub(super) data: (usize, usize),
    pub(super) block_size: usize,
    /// Whether it is [`Pass::shifted`].
    is_shifted: bool,
    /// Of the context's tokens, then of all slots.
    pub(super) positions: Vec<u32>,
    blocks: Vec<Block>,
}

impl Pass {
    /// Cuts a micro-batch's blocks into the fewest equal passes of at most `most_blocks`. So the drafter's memory is
    /// bounded whatever the anchors; a row that is cut has its context projected twice.
    pub fn lay_out(rows: &[AnchoredRow<'_>], block_size: usize, most_blocks: usize) -> Vec<Self> {
        let positions: Vec<u32> = rows.iter().flat_map(|row| 0..row.ids.len() as u32).collect();
        let mut all = Vec::new();
        let mut start = 0;
        for row in rows {
            all.extend(row.anchors.iter().map(|&anchor| (row, start, anchor)));
            start += row.ids.len();
        }
        let size = all.len().div_ceil(all.len().div_ceil(most_blocks).max(1)).max(1);
        let mut data = (rows.len(), positions.len());
        let pass = |blocks: &[(&AnchoredRow<'_>, usize, usize)]| {
            let first = blocks[0];
            let last = blocks[blocks.len() - 1];
            let mut pass = Self::empty(first.1..last.1 + last.2 + 1, block_size);
            pass.data = std::mem::take(&mut data);
            pass.positions = positions[pass.context.clone()].to_vec();
            blocks.iter().for_each(|&(row, start, anchor)| pass.push(row, start - first.1, anchor));
            pass
        };
        all.chunks(size).map(pass).collect()
    }

    /// A pass that takes as much memory as any within these limits, with rows of this `length`.
    pub(super) fn largest(tokens: usize, length: usize, blocks: usize, block_size: usize) -> Self {
        let ids = vec![0; tokens + block_size];
        let mask = vec![true; tokens + block_size];
        let row = AnchoredRow { ids: &ids, mask: &mask, anchors: Vec::new() };
        let mut pass = Self { positions: vec![0; tokens], ..Self::empty(0..tokens, block_size) };
        let anchors = (0..blocks).map(|block| block * tokens / blocks);
        anchors.for_each(|anchor| pass.push(&row, anchor - anchor % length, anchor % length));
        pass
    }

    fn empty(context: Range<usize>, block_size: usize) -> Self {
        Self {
            context,
            counted: vec![],
            labels: vec![],
            previous: vec![],
            sources: vec![],
            data: (0, 0),
            block_size,
            is_shifted: false,
            positions: vec![],
            blocks: vec![],
        }
    }

    fn push(&mut self, row: &AnchoredRow<'_>, row_start: usize, anchor: usize) {
        for slot in (1..self.block_size).filter(|slot| row.mask.get(anchor + slot) == Some(&true)) {
            self.counted.push((self.slots() + slot) as u32);
            self.labels.push(row.ids[anchor + slot]);
            self.previous.push(row.ids[anchor + slot - 1]);
            self.sources.push((self.context.start + row_start + anchor + slot - 1) as u32);
        }
        self.positions.extend((anchor..anchor + self.block_size).map(|position| position as u32));
        let end = anchor + self.block_size;
        let beyond = (row.mask.get(end) == Some(&true)).then(|| row.ids[end]);
        self.blocks.push(Block { row_start, anchor, token: row.ids[anchor], beyond });
    }

    /// The same blocks, in which each slot from the anchor's on predicts the token after its position. A block counts up
    /// to its first label that is not supervised.
    pub(super) fn shifted(&self) -> Self {
        let mut shifted = Self {
            data: self.data,
            is_shifted: true,
            positions: self.positions.clone(),
            blocks: self.blocks.clone(),
            ..Self::empty(self.context.clone(), self.block_size)
        };
        for (number, block) in self.blocks.iter().enumerate() {
            let first = number * self.block_size;
            let own = self.counted_in(number..number + 1);
            let run = own.clone().zip(first + 1..).take_while(|&(at, slot)| self.counted[at] as usize == slot).count();
            let beyond = block.beyond.filter(|_| run + 1 == self.block_size);
            let mut previous = block.token;
            for (slot, label) in self.labels[own][..run].iter().copied().chain(beyond).enumerate() {
                shifted.counted.push((first + slot) as u32);
                shifted.labels.push(label);
                shifted.previous.push(std::mem::replace(&mut previous, label));
                shifted.sources.push((self.context.start + block.row_start + block.anchor + slot) as u32);
            }
        }
        shifted
    }

    /// Which of the counted slots lie in some of the blocks.
    pub(super) fn counted_in(&self, blocks: Range<usize>) -> Range<usize> {
        let before = |block: usize| self.counted.partition_point(|&slot| (slot as usize) < block * self.block_size);
        before(blocks.start)..before(blocks.end)
    }

    pub(super) fn blocks(&self) -> usize {
        self.blocks.len()
    }

    /// The tokens of a block that the target would verify: the anchor, and those drafted.
    pub(super) fn verified(&self) -> usize {
        self.block_size + usize::from(self.is_shifted)
    }

    /// The place among those of a slot's label.
    pub(super) fn place_of_label(&self, slot: u32) -> usize {
        slot as usize % self.block_size + usize::from(self.is_shifted)
    }

    /// For each of those tokens of each block, the counted slot that predicts it, or [`NO_ROW`].
    pub(super) fn rows_of_labels(&self) -> Vec<u32> {
        let mut rows = vec![NO_ROW; self.blocks() * self.verified()];
        for (row, &slot) in (0..).zip(&self.counted) {
            rows[slot as usize / self.block_size * self.verified() + self.place_of_label(slot)] = row;
        }
        rows
    }

    /// For each block, the row of the context that has the token before its anchor, or [`NO_ROW`].
    pub(super) fn rows_before_anchors(&self) -> Vec<u32> {
        let before = |block: &Block| block.anchor.checked_sub(1).map_or(NO_ROW, |at| (block.row_start + at) as u32);
        self.blocks.iter().map(before).collect()
    }

    /// The number of slots.
    pub fn slots(&self) -> usize {
        self.blocks.len() * self.block_size
    }

    /// The memory that the layout takes.
    pub fn bytes(&self) -> usize {
        4 * (self.positions.len() + 4 * self.counted.len()) + size_of_val(&self.blocks[..])
    }

    /// Each block's anchor token and the mask token, and for every slot which of those is its input.
    pub(super) fn tokens(&self, mask_token: u32) -> (Vec<u32>, Vec<u32>) {
        let of_slot = |slot: usize| (slot / self.block_size * 2 + (slot % self.block_size).min(1)) as u32;
        (
            self.blocks.iter().flat_map(|block| [block.token, mask_token]).collect(),
            (0..self.slots()).map(of_slot).collect(),
        )
    }

    /// For some of the counted slots, the distinct rows of the micro-batch's features whose logits predict their labels,
    /// and for each slot which of those is its own.
    pub(super) fn teacher_rows(&self, counted: Range<usize>) -> (Vec<u32>, Vec<u32>) {
        let mut distinct = self.sources[counted.clone()].to_vec();
        distinct.sort_unstable();
        distinct.dedup();
        let of_slots =
            self.sources[counted].iter().map(|source| distinct.partition_point(|row| row < source) as u32).collect();
        (distinct, of_slots)
    }

    /// What each slot sees, among keys that are the context's tokens followed by all slots.
    pub(super) fn spans(&self, window: Option<usize>, causal: bool) -> Vec<Span> {
        let starts = (self.context.len()..).step_by(self.block_size);
        let of_block = |(block, own): (&Block, usize)| {
            let Block { row_start, anchor, .. } = *block;
            (0..self.block_size).map(move |slot| Span {
                context: row_start + window.map_or(0, |window| (anchor + slot + 1).saturating_sub(window))
                    ..row_start + anchor,
                block: own..own + if causal { slot + 1 } else { self.block_size },
            })
        };
        self.blocks.iter().zip(starts).flat_map(of_block).collect()
    }
}
