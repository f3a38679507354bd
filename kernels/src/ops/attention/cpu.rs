//! The CPU twin: a tile of queries at a time, by small matrix products.

use std::ops::Range;

use rayon::prelude::*;

use super::int8::{KEY_GROUP, rounded};
use super::{FlashAttention, FlashAttentionBackward, Span};
use crate::cpu::{self, Strided};
use crate::{Result, Stream, Tensor};

const TILE: usize = 64;

/// `out += a b` on the calling thread.
///
/// # Safety
/// As for [`cpu::multiply`].
unsafe fn add_product(out: Strided, a: Strided, b: Strided) {
    // SAFETY: passed on to the caller.
    unsafe { cpu::multiply(out, true, a, b, gemm::Parallelism::None) }
}

/// The columns of one of a tensor's `heads`.
fn dims(tensor: &Tensor, head: usize, heads: usize) -> Range<usize> {
    let width = tensor.cols() / heads;
    head * width..(head + 1) * width
}

/// Some neighbouring queries, and the keys that any of them sees. A score matrix has those keys side by side.
struct Tile {
    queries: Range<usize>,
    spans: Vec<Span>,
    /// For contexts and for blocks: the keys, and their columns in a score matrix.
    parts: [(Range<usize>, Range<usize>); 2],
    /// The numbers of query heads and of key heads.
    heads: [usize; 2],
}

impl Tile {
    fn all(op: &FlashAttention<'_>) -> Vec<Self> {
        let tile = |first: usize| {
            let queries = first..op.q.rows().min(first + TILE);
            let spans: Vec<_> = queries.clone().map(|query| Span::read(&op.visibility.spans, query)).collect();
            let mut width = 0;
            let parts = [0, 1].map(|part| {
                let seen = spans.iter().map(|span| span.ranges()[part].clone()).filter(|range| !range.is_empty());
                let keys = seen.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or(0..0);
                width += keys.len();
                (keys.clone(), width - keys.len()..width)
            });
            Self { queries, spans, parts, heads: [op.q, op.k].map(|of| of.cols() / op.head_dim) }
        };
        (0..op.q.rows()).step_by(TILE).map(tile).collect()
    }

    fn width(&self) -> usize {
        self.parts[1].1.end
    }

    /// The tile's rows of one head of a tensor with a row per query.
    fn of_queries(&self, tensor: &Tensor, head: usize) -> Strided {
        Strided::of(tensor).part(self.queries.clone(), dims(tensor, head, self.heads[0]))
    }

    /// Each part of a score matrix, with the matching rows of one head of a tensor with a row per key.
    fn with_keys(&self, scores: &mut [f32], tensor: &Tensor, head: usize) -> Vec<(Strided, Strided)> {
        let scores = Strided::of_slice(scores, self.width());
        let pair = |(keys, cols): &(Range<usize>, Range<usize>)| {
            (
                scores.part(0..self.queries.len(), cols.clone()),
                Strided::of(tensor).part(keys.clone(), dims(tensor, head, self.heads[1])),
            )
        };
        self.parts.iter().filter(|(keys, _)| !keys.is_empty()).map(pair).collect()
    }

    /// Each query's dot product with each key's row of `tensor`.
    fn dots(&self, queries: Strided, tensor: &Tensor, head: usize) -> Vec<f32> {
        let mut scores = vec![0.0; self.queries.len() * self.width()];
        for (scores, keys) in self.with_keys(&mut scores, tensor, head) {
            // SAFETY: the scores are this call's own.
            unsafe { add_product(scores, queries, keys.transposed()) };
        }
        scores
    }

    /// The softmax of a head's scores, with each row's log sum in units of log 2.
    fn probabilities(&self, op: &FlashAttention<'_>, head: usize) -> (Vec<f32>, Vec<f32>) {
        let mut scores = self.dots(self.of_queries(op.q, head), op.k, head / op.group());
        let softmax = |(row, span): (&mut [f32], &Span)| {
            for ((keys, cols), seen) in self.parts.iter().zip(span.ranges()) {
                let seen = if seen.is_empty() { 0..0 } else { seen.start - keys.start..seen.end - keys.start };
                row[cols.clone()][..seen.start].fill(f32::NEG_INFINITY);
                row[cols.clone()][seen.end..].fill(f32::NEG_INFINITY);
            }
            let scale = op.scale;
            cpu::vectorised(|| {
                row.iter_mut().for_each(|score| *score *= scale);
                let top = cpu::max(row);
                let sum =
                    cpu::exp_shifted(row, top) + op.sinks.map_or(0.0, |all| cpu::exp(all.row::<f32>(0)[head] - top));
                row.iter_mut().for_each(|score| *score /= sum);
                (top + sum.ln()) * std::f32::consts::LOG2_E
            })
        };
        let logsumexps = scores.chunks_mut(self.width()).zip(&self.spans).map(softmax).collect();
        (scores, logsumexps)
    }
}

fn clear(tensor: &Tensor) {
    cpu::for_rows(tensor, |_, row: &mut [f32]| row.fill(0.0));
}

/// Runs `work` with the queries and keys from which the scores come.
pub(super) fn with_rounded(
    op: &FlashAttention<'_>,
    stream: &Stream,
    work: impl FnOnce(&FlashAttention<'_>) -> Result<()>,
) -> Result<()> {
    if !op.is_int8 {
        return work(op);
    }
    let q = &rounded(op.q, op.head_dim, 1, stream)?;
    let k = &rounded(op.k, op.head_dim, KEY_GROUP, stream)?;
    work(&FlashAttention { q, k, ..*op })
}

pub(super) fn forward(op: &FlashAttention<'_>) {
    clear(op.out);
    let tiles = Tile::all(op);
    let group = op.group();
    let heads = (0..op.q.cols() / op.head_dim).into_par_iter();
    heads.flat_map(|head| tiles.par_iter().map(move |tile| (head, tile))).for_each(|(head, tile)| {
        let (mut probabilities, logsumexps) = tile.probabilities(op, head);
        for (probabilities, values) in tile.with_keys(&mut probabilities, op.v, head / group) {
            // SAFETY: these queries of this head belong to this task alone.
            unsafe { add_product(tile.of_queries(op.out, head), probabilities, values) };
        }
        let Some(all) = op.logsumexps else { return };
        for (query, logsumexp) in tile.queries.clone().zip(logsumexps) {
            let at = head / group * all.stride() + query * group + head % group;
            // SAFETY: the element is inside the validated tensor, and belongs to this task alone.
            unsafe { all.host::<f32>().add(at).write(logsumexp) };
        }
    });
    if let Some(gate) = op.gate {
        cpu::for_rows(op.out, |i, out: &mut [f32]| {
            out.iter_mut().zip(gate.row::<f32>(i)).for_each(|(out, &gate)| *out *= cpu::sigmoid(gate));
        });
    }
}

pub(super) fn backward(op: &FlashAttentionBackward<'_>, stream: &Stream) -> Result<()> {
    let FlashAttention { v, head_dim, is_int8, .. } = op.forward;
    let factor = |x: &Tensor, group| if is_int8 { rounded(x, head_dim, group, stream) } else { Ok(x.clone()) };
    let factors = [&factor(op.d_out, 1)?, &factor(v, KEY_GROUP)?];
    with_rounded(&op.forward, stream, |scored| stream.threads(|| gradients(op, scored, factors)))
}

/// The probabilities come from `scored`, and their gradient from these forms of `d_out` and the values.
fn gradients(op: &FlashAttentionBackward<'_>, scored: &FlashAttention<'_>, [d_rounded, values]: [&Tensor; 2]) {
    let forward = &op.forward;
    [op.d_q, op.d_k, op.d_v].into_iter().for_each(clear);
    let tiles = Tile::all(forward);
    let group = forward.group();
    (0..forward.k.cols() / forward.head_dim).into_par_iter().for_each(|key_head| {
        for (head, tile) in (key_head * group..(key_head + 1) * group).flat_map(|h| tiles.iter().map(move |t| (h, t))) {
            let (mut probabilities, _) = tile.probabilities(scored, head);
            let d_out = tile.of_queries(op.d_out, head);
            let mut d_scores = tile.dots(tile.of_queries(d_rounded, head), values, key_head);
            let rows = d_scores.chunks_mut(tile.width()).zip(probabilities.chunks(tile.width()));
            for (query, (d_scores, probabilities)) in tile.queries.clone().zip(rows) {
                let own = || dims(d_rounded, head, tile.heads[0]);
                // The two differ only by the rounding of the values.
                let offset = match forward.is_int8 {
                    true => cpu::dot(&d_rounded.row(query)[own()], &forward.out.row(query)[own()]),
                    false => cpu::dot(d_scores, probabilities),
                };
                let scale = forward.scale;
                d_scores.iter_mut().zip(probabilities).for_each(|(d, p)| *d = p * (*d - offset) * scale);
            }
            // SAFETY: the columns of this key head and of its query heads belong to this task alone.
            unsafe {
                for (probabilities, d_v) in tile.with_keys(&mut probabilities, op.d_v, key_head) {
                    add_product(d_v, probabilities.transposed(), d_out);
                }
                for (d_scores, d_k) in tile.with_keys(&mut d_scores, op.d_k, key_head) {
                    add_product(d_k, d_scores.transposed(), tile.of_queries(forward.q, head));
                }
                for (d_scores, keys) in tile.with_keys(&mut d_scores, forward.k, key_head) {
                    add_product(tile.of_queries(op.d_q, head), d_scores, keys);
                }
            }
        }
    });
}
