//! How the backward pass shares out its work, and the working memory in which the shares are summed.

use std::cmp::Reverse;
use std::ops::Range;

use super::{FlashAttention, int8};
use crate::Tensor;

/// The keys of a job, and the queries of a tile.
pub(super) const KEYS: usize = 128;
pub(super) const STEP: usize = 64;
/// No job is longer than this share of a key head's work, so that a few keys that every query sees do not leave most of
/// the GPU idle.
const SHARES: usize = 96;
/// Jobs on the same queries drift apart by a share of their length, and L2 has to hold what lies between them.
const LONGEST_CUT: usize = 32;
/// Cuts are longer than that where more tiles of keys than this would need sums.
const MOST_SHARED: usize = 256;
/// The shortest jobs come last, to even out the end: as many as have the work of so many whole cuts.
const LAST_CUTS: usize = 16;
/// Fewer tiles of queries would not pay for a job's start and end.
const SHORTEST_CUT: usize = 8;
const NOT_SHARED: u32 = u32::MAX;

/// Tiles of keys against ranges of tiles of queries, on the device.
#[derive(Clone)]
pub(super) struct Jobs {
    pub(super) all: Tensor,
    /// A job of each tile of keys that several have.
    pub(super) shared: Tensor,
    pub(super) leading: usize,
}

/// The same on the host.
pub(super) struct Layout {
    /// The jobs, then those that stand for the shared tiles.
    pub(super) rows: Vec<[u32; 4]>,
    count: usize,
    /// How many jobs are run for one key head after another, so that neighbouring blocks read the same queries.
    leading: usize,
}

impl Jobs {
    /// From the uploaded rows of a layout.
    pub(super) fn new(table: &Tensor, Layout { count, leading, .. }: Layout) -> Self {
        Self { all: table.slice_rows(0..count), shared: table.slice_rows(count..table.rows()), leading }
    }
}

impl Layout {
    /// The most rows that one has for this many keys.
    pub(super) fn most_rows(keys: usize) -> usize {
        keys.div_ceil(KEYS) + 3 * MOST_SHARED
    }

    /// Given the queries that see each 64 keys.
    pub(super) fn new(seen_by: &[Range<usize>]) -> Self {
        let tiles_of = |groups: &[Range<usize>]| {
            let seen = groups.iter().filter(|queries| !queries.is_empty());
            let tiles = seen.map(|queries| queries.start / STEP..queries.end.div_ceil(STEP));
            tiles.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or_default()
        };
        let ranges: Vec<_> = seen_by.chunks(2).map(tiles_of).collect();
        let work: usize = ranges.iter().map(Range::len).sum();
        let longest = work.div_ceil(SHARES).clamp(SHORTEST_CUT, LONGEST_CUT).max(work.div_ceil(MOST_SHARED));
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
        let length = |&[_, first, end, _]: &[u32; 4]| (end - first) as usize;
        jobs.sort_by_key(|job| Reverse((length(job), job[2])));
        let mut left = work;
        let is_leading = |job: &&[u32; 4]| {
            left -= length(job);
            left >= LAST_CUTS * longest
        };
        let leading = jobs.iter().take_while(is_leading).count();
        jobs[..leading].sort_by_key(|&[_, _, end, _]| Reverse(end));
        Self { count: jobs.len(), leading, rows: [jobs, shared].concat() }
    }
}

/// The lengths of the working memory's parts: the queries' numbers, their sums, and the sums of shared keys. In INT8 the
/// numbers lie with the rounded queries and `d_out`.
pub(super) fn parts(&FlashAttention { q, k, head_dim, is_int8, .. }: &FlashAttention<'_>) -> [usize; 3] {
    let padded = q.rows().next_multiple_of(STEP);
    let of_a_head = if is_int8 { int8::head_bytes(head_dim) / 4 } else { 1 };
    [
        2 * of_a_head * padded * q.cols() / head_dim,
        padded * q.cols(),
        k.rows().div_ceil(KEYS).min(MOST_SHARED) * 2 * KEYS * k.cols(),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn jobs_cover_each_tile_of_keys_once_within_their_bounds() {
        for (groups, queries) in [(1, 5), (15, 8192), (64, 8192), (999, 30_000)] {
            let seen_by: Vec<_> = (0..groups).map(|group| group * queries / groups..queries).collect();
            let Layout { rows, count, leading } = Layout::new(&seen_by);
            assert!(leading < count && rows[..leading].is_sorted_by_key(|job| Reverse(job[2])));
            assert!(rows.len() <= Layout::most_rows(groups * 64) && rows.len() - count <= MOST_SHARED);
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
