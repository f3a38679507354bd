//! What a layer remembers of the rows that are being decoded, and where one pass's tokens lie in that.

use dflash_kernels::ops::{KvTable, Run, Runs};
use dflash_kernels::{Dtype, Tensor};

use crate::Result;
use crate::workspace::Workspace;

/// One layer's part of the KV cache.
#[derive(Clone)]
pub(crate) enum LayerCache {
    Kv(KvTable),
    /// A row per cached token: its rotary key and then its latent.
    Latent(Tensor),
    Recurrent {
        states: Tensor,
        /// The layer's inputs for the last drafts, of which the accepted ones are committed.
        pending: Tensor,
        /// The updates that the states have yet to take.
        backlogs: Option<Tensor>,
    },
}

impl LayerCache {
    pub(super) fn table(&self) -> Option<&KvTable> {
        if let Self::Kv(table) = self { Some(table) } else { None }
    }
}

/// How a KV cache holds what it does.
#[derive(Clone, Copy)]
pub(crate) struct CacheForm {
    /// The device's activation type.
    pub(crate) dtype: Dtype,
    /// Whether keys and values are in FP8, in the layers that allow it.
    pub(crate) is_fp8: bool,
    /// Whether recurrent states have backlogs. Then each pass after a prefill must take one token of a row.
    pub(crate) has_backlogs: bool,
}

impl CacheForm {
    pub(crate) fn plain(dtype: Dtype) -> Self {
        Self { dtype, is_fp8: false, has_backlogs: false }
    }
}

/// What a KV cache has room for.
#[derive(Clone, Copy)]
pub(crate) struct CacheSize {
    pub(crate) tokens: usize,
    pub(crate) rows: usize,
    /// The tokens of one verifying pass.
    pub(crate) drafted: usize,
    pub(crate) form: CacheForm,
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
            runs.iter().flat_map(move |run| first(run) as u32..(first(run) + run.count) as u32)
        };
        // One upload, since at one row each costs as much as a kernel.
        let numbers = numbered(|run| run.position).chain(numbered(|run| run.base + run.position));
        let columns = work.column(&ids.iter().copied().chain(numbers).collect::<Vec<_>>())?;
        let [ids, positions, cache_rows] = [0, 1, 2].map(|at| columns.slice_rows(at * ids.len()..(at + 1) * ids.len()));
        Ok(Self { phase, runs: Runs::new(work.stream, work.arena, runs)?, ids, positions, cache_rows })
    }
}
