//! What a layer remembers of the rows that are being decoded, and where one pass's tokens lie in that.

use dflash_kernels::Tensor;
use dflash_kernels::ops::{Run, Runs};

use crate::Result;
use crate::workspace::Workspace;

/// One layer's part of the KV cache.
#[derive(Clone)]
pub(crate) enum LayerCache {
    /// A row per cached token: its keys and then its values, or its rotary key and then its latent.
    Kv(Tensor),
    /// The recurrent states, and the layer's inputs for the last drafts, of which the accepted ones are committed.
    Recurrent { states: Tensor, pending: Tensor },
}

/// What a KV cache has room for.
#[derive(Clone, Copy)]
pub(crate) struct CacheSize {
    pub(crate) tokens: usize,
    pub(crate) rows: usize,
    /// The tokens of one verifying pass.
    pub(crate) drafted: usize,
}

/// What a decoding pass is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Phase {
    /// Whole prompts.
    Prefill,
    /// One more token of each row.
    Decode,
    /// A drafted block of each row, of which only a part may be accepted.
    Verify,
}

/// The tokens of a decoding pass on the device, with their places in the KV cache.
pub(crate) struct DecodeStep {
    pub(crate) phase: Phase,
    pub(crate) runs: Runs,
    pub(crate) ids: Tensor,
    pub(crate) positions: Tensor,
    /// Each token's row in the KV cache.
    pub(crate) cache_rows: Tensor,
}

impl DecodeStep {
    pub(crate) fn new(phase: Phase, runs: &[Run], ids: &[u32], work: Workspace<'_>) -> Result<Self> {
        let numbered = |first: fn(&Run) -> usize| {
            let numbers = runs.iter().flat_map(|run| first(run) as u32..(first(run) + run.count) as u32);
            work.column(&numbers.collect::<Vec<_>>())
        };
        Ok(Self {
            phase,
            runs: Runs::new(work.stream, work.arena, runs)?,
            ids: work.column(ids)?,
            positions: numbered(|run| run.position)?,
            cache_rows: numbered(|run| run.base + run.position)?,
        })
    }
}
