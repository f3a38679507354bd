//! Which experts the tokens of a micro-batch go to, as tables on the device.

use crate::{Arena, Dtype, Operands, Result, Tensor};

/// The most slots that one block of a grouped product takes.
pub(in crate::ops) const TILE: usize = 128;

/// What [`Route`](super::Route) decides. Each choice of a token has a slot, and an expert's slots are consecutive. Its
/// memory depends on the sizes alone, so recorded work can be replayed on other tokens.
pub struct Routing {
    /// Each token's experts, the best first.
    pub(super) chosen: Tensor,
    /// Their weights and their slots, in the same shape.
    pub(in crate::ops) weights: Tensor,
    pub(in crate::ops) slots: Tensor,
    /// Each slot's token.
    pub(in crate::ops) tokens: Tensor,
    /// Each expert's number of tokens, as working memory.
    pub(super) counts: Tensor,
    /// Rows of (expert, first slot, slots, 0), followed by rows of zeros.
    pub(in crate::ops) tiles: Tensor,
}

impl Routing {
    /// Room for `tokens` that each choose `top_k` of `experts`.
    pub fn room(arena: &Arena, tokens: usize, experts: usize, top_k: usize) -> Result<Self> {
        let slots = tokens * top_k;
        Ok(Self {
            chosen: arena.take_as(tokens, top_k, Dtype::U32)?,
            weights: arena.take_as(tokens, top_k, Dtype::F32)?,
            slots: arena.take_as(tokens, top_k, Dtype::U32)?,
            tokens: arena.take_as(slots, 1, Dtype::U32)?,
            counts: arena.take_as(1, experts, Dtype::F32)?,
            tiles: arena.take_as(experts.min(slots) + slots / TILE, 4, Dtype::U32)?,
        })
    }

    /// The choices of all tokens together.
    pub fn slot_count(&self) -> usize {
        self.tokens.rows()
    }

    pub(in crate::ops) fn experts(&self) -> usize {
        self.counts.cols()
    }

    /// The tokens, and the experts that each chooses.
    pub(in crate::ops) fn shape(&self) -> (usize, usize) {
        (self.chosen.rows(), self.chosen.cols())
    }

    /// The share of the experts that some token chooses, if all choose at random.
    pub(in crate::ops) fn chosen_share(&self) -> f64 {
        let (tokens, top_k) = self.shape();
        1.0 - (1.0 - top_k as f64 / self.experts() as f64).powf(tokens as f64)
    }

    pub(super) fn written<'a>(&'a self, operands: Operands<'a>) -> Operands<'a> {
        operands
            .write("chosen", &self.chosen)
            .write("weights", &self.weights)
            .write("slots", &self.slots)
            .write("tokens", &self.tokens)
            .write("counts", &self.counts)
            .write("tiles", &self.tiles)
    }

    /// Fills the other tables from `chosen`, on the CPU.
    pub(super) fn sort(&self) {
        let (tokens, top_k) = self.shape();
        let expert_of = |choice: usize| self.chosen.row::<u32>(choice / top_k)[choice % top_k] as usize;
        let mut choices: Vec<_> = (0..tokens * top_k).collect();
        choices.sort_by_key(|&choice| expert_of(choice));
        let mut counts = vec![0; self.experts()];
        for (slot, choice) in choices.into_iter().enumerate() {
            counts[expert_of(choice)] += 1;
            // SAFETY: the tables are this operation's alone, and each row is borrowed for one write.
            unsafe {
                self.slots.row_mut(choice / top_k)[choice % top_k] = slot as u32;
                self.tokens.row_mut(slot)[0] = (choice / top_k) as u32;
            }
        }
        let tiles = tiles_of(&counts);
        crate::cpu::for_rows(&self.tiles, |index, row| row.copy_from_slice(tiles.get(index).unwrap_or(&[0; 4])));
    }
}

/// The tiles of experts that have these numbers of slots.
pub(in crate::ops) fn tiles_of(counts: &[usize]) -> Vec<[u32; 4]> {
    let mut tiles = Vec::new();
    let mut first = 0;
    for (expert, &count) in counts.iter().enumerate() {
        let tile = |at: usize| [expert, first + at, TILE.min(count - at), 0].map(|field| field as u32);
        tiles.extend((0..count).step_by(TILE).map(tile));
        first += count;
    }
    tiles
}
