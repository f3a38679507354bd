//! How the backward pass shares out its work, and the working memory in which the shares are summed.

use std::cmp::Reverse;
use std::ops::Range;

use super::FlashAttentionBackward;
use crate::cuda::{Argument, Grid, Module};
use crate::ops::Fill;
use crate::{Result, Stream, Tensor};

/// The keys of a job, and the queries of a round.
pub(super) const KEYS: usize = 128;
pub(super) const STEP: usize = 64;
/// No job is longer than this share of a key head's work, so that a few keys that every query sees do not leave most of
/// the GPU idle. It also bounds the tiles of keys that jobs share.
const SHARES: usize = 96;
/// Fewer tiles of queries would not pay for a job's start and end.
const SHORTEST_CUT: usize = 8;
const NOT_SHARED: u32 = u32::MAX;

/// Tiles of keys against ranges of tiles of queries, on the device.
#[derive(Clone)]
pub(super) struct Jobs {
    pub(super) all: Tensor,
    /// A job of each tile of keys that several have.
    shared: Tensor,
}

impl Jobs {
    /// The most rows that [`Jobs::lay_out`] gives for this many keys.
    pub(super) fn most_rows(keys: usize) -> usize {
        keys.div_ceil(KEYS) + 3 * SHARES
    }

    /// The rows of the table, and how many of them are jobs, given the queries that see each 64 keys.
    pub(super) fn lay_out(seen_by: &[Range<usize>]) -> (Vec<[u32; 4]>, usize) {
        let tiles_of = |groups: &[Range<usize>]| {
            let seen = groups.iter().filter(|queries| !queries.is_empty());
            let tiles = seen.map(|queries| queries.start / STEP..queries.end.div_ceil(STEP));
            tiles.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or_default()
        };
        let ranges: Vec<_> = seen_by.chunks(2).map(tiles_of).collect();
        let longest = ranges.iter().map(Range::len).sum::<usize>().div_ceil(SHARES).max(SHORTEST_CUT);
        let mut jobs = Vec::new();
        let mut shared = Vec::new();
        for (keys, queries) in (0..).zip(ranges) {
            if queries.len() <= longest {
                jobs.push([keys, queries.start as u32, queries.end as u32, NOT_SHARED]);
                continue;
            }
            // All are cut at the same places, so that jobs which run together read the same queries.
            let cuts = queries.start / longest..queries.end.div_ceil(longest);
            let bound = |cut: usize| (cut * longest).clamp(queries.start, queries.end) as u32;
            jobs.extend(cuts.map(|cut| [keys, bound(cut), bound(cut + 1), shared.len() as u32]));
            shared.push(jobs[jobs.len() - 1]);
        }
        jobs.sort_by_key(|&[_, first, end, _]| Reverse((end - first, end)));
        let count = jobs.len();
        ([jobs, shared].concat(), count)
    }

    /// From the uploaded rows.
    pub(super) fn new(table: &Tensor, count: usize) -> Self {
        Self { all: table.slice_rows(0..count), shared: table.slice_rows(count..table.rows()) }
    }

    /// Clears the sums of shared keys, lets `launch` do the jobs, and writes those keys' gradients. The module has
    /// `sums.cuh`.
    pub(super) fn run(
        &self,
        op: &FlashAttentionBackward<'_>,
        kv_sums: &Tensor,
        module: &Module,
        stream: &Stream,
        launch: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let FlashAttentionBackward { ref forward, d_k, d_v, .. } = *op;
        let shared = self.shared.rows();
        stream.run(Fill::constant(&kv_sums.slice_cols(0..shared.max(1) * 2 * KEYS * d_k.cols()), 0.0))?;
        launch()?;
        let grid = Grid { blocks: [2 * d_k.cols() / forward.head_dim, shared], threads: 256, shared: 0 };
        let args: [&dyn Argument; _] = [kv_sums, &self.shared, &d_k.rows(), &forward.scale, d_k, d_v];
        // SAFETY: the shapes were validated, and the sums have room for every shared tile.
        unsafe { stream.launch(module, "finish_keys", grid, &args) }
    }
}

/// The lengths of the working memory's parts: the queries' numbers, their sums, and the sums of shared keys.
pub(super) fn parts(q: &Tensor, k: &Tensor, head_dim: usize) -> [usize; 3] {
    let padded = q.rows().next_multiple_of(STEP);
    [2 * padded * q.cols() / head_dim, padded * q.cols(), k.rows().div_ceil(KEYS).min(SHARES) * 2 * KEYS * k.cols()]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn jobs_cover_each_tile_of_keys_once_within_their_bounds() {
        for (groups, queries) in [(1, 5), (15, 8192), (64, 8192), (999, 30_000)] {
            let seen_by: Vec<_> = (0..groups).map(|group| group * queries / groups..queries).collect();
            let (rows, count) = Jobs::lay_out(&seen_by);
            assert!(rows.len() <= Jobs::most_rows(groups * 64) && rows.len() - count <= SHARES);
            for (keys, pair) in (0..).zip(seen_by.chunks(2)) {
                let own: Vec<_> = rows[..count].iter().filter(|job| job[0] == keys).collect();
                let mut tiles: Vec<_> = own.iter().flat_map(|job| job[1] as usize..job[2] as usize).collect();
                tiles.sort_unstable();
                assert_eq!(tiles, (pair[0].start / STEP..queries.div_ceil(STEP)).collect::<Vec<_>>());
                assert!(own.iter().all(|job| match own.len() {
                    1 => job[3] == NOT_SHARED,
                    _ => rows[count + job[3] as usize][0] == keys,
                }));
            }
        }
    }
}
