//! Which keys each query sees.

use std::ops::Range;

use super::jobs::{Jobs, Layout};
use crate::{Arena, Dtype, Error, Result, Stream, Tensor};

/// Keys per entry of the backward pass's table.
const KEY_GROUP: usize = 64;

/// The keys of one query: two ranges that do not overlap, not both empty. Causal attention uses only the first.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Span {
    /// Tokens of the row.
    pub context: Range<usize>,
    /// Slots of the query's own block.
    pub block: Range<usize>,
}

impl Span {
    /// The spans of causal attention over rows packed one after another, each token seeing at most `window`.
    pub fn causal(lengths: &[usize], window: Option<usize>) -> Vec<Self> {
        let mut spans = Vec::new();
        for &length in lengths {
            let start = spans.len();
            let seen = |position: usize| window.map_or(0, |window| (position + 1).saturating_sub(window))..position + 1;
            spans.extend(
                (0..length).map(seen).map(|seen| Self { context: start + seen.start..start + seen.end, block: 0..0 }),
            );
        }
        spans
    }

    pub(super) fn read(spans: &Tensor, query: usize) -> Self {
        let [a, b, c, d] = [0, 1, 2, 3].map(|i| spans.row::<u32>(query)[i] as usize);
        Self { context: a..b, block: c..d }
    }

    pub(super) fn ranges(&self) -> [Range<usize>; 2] {
        [self.context.clone(), self.block.clone()]
    }
}

/// A micro-batch's [`Span`]s on the device.
#[derive(Clone)]
pub struct Visibility {
    pub(super) spans: Tensor,
    /// Per group of keys, the queries that see some of them and a run that sees all. Only blocks are trained, so only
    /// spans with blocks have it.
    pub(super) reach: Option<Tensor>,
    /// Set where `reach` is.
    pub(super) jobs: Option<Jobs>,
    /// A zero, from which a launch counts its jobs out, and which it leaves as it found it.
    pub(super) counter: Tensor,
    pub(super) keys: usize,
    /// How many pairs of a query and a key see each other.
    pub(super) pairs: usize,
}

impl Visibility {
    /// Checks a span per query against the number of keys, and uploads them.
    pub fn new(stream: &Stream, arena: &Arena, spans: &[Span], keys: usize) -> Result<Self> {
        let fits = |span: &&Span| {
            let ordered = span.ranges().iter().all(|range| range.start <= range.end && range.end <= keys);
            ordered
                && span.context.len() + span.block.len() > 0
                && (span.block.is_empty() || span.context.end <= span.block.start)
        };
        if let Some(span) = spans.iter().find(|span| !fits(span)) {
            return Err(Error::Shape {
                name: "a span",
                expected: format!("some of {keys} keys"),
                found: format!("{span:?}"),
            });
        }
        let row_of = |[a, b]: [Range<usize>; 2]| [a.start, a.end, b.start, b.end].map(|bound| bound as u32);
        let mut rows: Vec<_> = spans.iter().map(Span::ranges).map(row_of).chain([[0; 4]]).collect();
        let mut room = rows.len();
        let mut jobs = None;
        if spans.iter().any(|span| !span.block.is_empty()) {
            let reach = reach(spans, keys);
            let layout = Layout::new(&reach.iter().map(|[some, _]| some.clone()).collect::<Vec<_>>());
            room += reach.len() + Layout::most_rows(keys);
            rows.extend(reach.into_iter().map(row_of));
            let first = rows.len();
            rows.extend(&layout.rows);
            jobs = Some((first, layout));
        }
        let table = arena.take_as(room, 4, Dtype::U32)?.slice_rows(0..rows.len());
        stream.write(&table, rows.as_flattened())?;
        Ok(Self {
            spans: table.slice_rows(0..spans.len()),
            counter: table.slice_rows(spans.len()..spans.len() + 1),
            reach: jobs.as_ref().map(|&(first, _)| table.slice_rows(spans.len() + 1..first)),
            jobs: jobs.map(|(first, layout)| Jobs::new(&table.slice_rows(first..rows.len()), layout)),
            keys,
            pairs: spans.iter().map(|span| span.context.len() + span.block.len()).sum(),
        })
    }
}

fn reach(spans: &[Span], keys: usize) -> Vec<[Range<usize>; 2]> {
    let mut groups = vec![[0..0, 0..0]; keys.div_ceil(KEY_GROUP)];
    let mut first = 0;
    // The slots of a block mostly share their span, so they are entered together.
    for equal in spans.chunk_by(|a, b| a == b) {
        let queries = first..first + equal.len();
        first = queries.end;
        for seen in equal[0].ranges().into_iter().filter(|range| !range.is_empty()) {
            let touched = seen.start / KEY_GROUP..seen.end.div_ceil(KEY_GROUP);
            for (group, [some, all]) in touched.clone().zip(&mut groups[touched]) {
                *some = if some.start == some.end { queries.clone() } else { some.start..queries.end };
                if seen.start <= group * KEY_GROUP && (group + 1) * KEY_GROUP <= seen.end {
                    *all = if all.end == queries.start { all.start..queries.end } else { queries.clone() };
                }
            }
        }
    }
    groups
}
