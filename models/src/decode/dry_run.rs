//! The working memory and the cost of decoding, found without running it.

use dflash_kernels::ops::Run;
use dflash_kernels::{Arena, Cost, Stream};

use super::DecoderConfig;
use super::config::PREFILL_TOKENS;
use super::passes::{HostBatch, Passes};
use crate::Result;
use crate::layers::Phase;

/// Rows of `count` tokens each from `position`, of which `picked` get a successor.
fn blank_batch(rows: usize, position: usize, count: usize, picked: usize) -> HostBatch {
    let run = |slot| Run { first: slot * count, count, position, base: 0, slot };
    HostBatch { runs: (0..rows).map(run).collect(), ids: vec![0; rows * count], seeds: vec![0; rows * picked] }
}

impl DecoderConfig {
    /// Goes through the largest passes on a dry-run stream. Returns the bytes of arena that they take, and the cost
    /// of prefilling `max_length` tokens and of one round of all rows at that length.
    pub fn dry_run(&self, stream: &Stream) -> Result<(usize, [Cost; 2])> {
        let mut passes = Passes::new(self, Arena::measuring(stream), stream)?;
        let drafts = self.drafter.is_some();
        let each = PREFILL_TOKENS.div_ceil(self.rows).min(self.max_length);
        passes.target(Phase::Prefill, &blank_batch(self.rows, 0, each, 1), drafts, stream)?;
        // With few rows attention splits its keys, which takes more working memory.
        for rows in (1..=self.rows).filter(|rows| *rows <= 128 && (rows.is_power_of_two() || drafts)) {
            self.dry_round(&mut passes, rows, 0, stream)?;
        }
        stream.take_cost();
        passes.target(Phase::Prefill, &blank_batch(1, 0, self.max_length, 1), drafts, stream)?;
        let prefill = stream.take_cost();
        self.dry_round(&mut passes, self.rows, self.max_length, stream)?;
        // Other numbers of rows align their tensors differently.
        Ok((passes.arena.peak() + (16 << 20), [prefill, stream.take_cost()]))
    }

    /// The cost of one round of so many rows of this length, on a dry-run stream.
    pub fn round_cost(&self, rows: usize, length: usize, stream: &Stream) -> Result<Cost> {
        let mut passes = Passes::new(self, Arena::measuring(stream), stream)?;
        stream.take_cost();
        self.dry_round(&mut passes, rows.clamp(1, self.rows), length, stream).map(|()| stream.take_cost())
    }

    fn dry_round(&self, passes: &mut Passes, rows: usize, length: usize, stream: &Stream) -> Result<()> {
        let block = self.block_size().min(self.max_length);
        let batch = blank_batch(rows, length.clamp(block, self.max_length) - block, block, block);
        if self.drafter.is_none() {
            return passes.target(Phase::Decode, &batch, false, stream).map(drop);
        }
        passes.drafter(&batch, stream)?;
        passes.target(Phase::Verify, &batch, true, stream)?;
        passes.commit(&batch.runs, batch.ids.len(), stream)
    }
}
