//! The CPU twin. Each sum keeps the order of [`cpu::dot`] and [`cpu::add_scaled`]; speed comes from doing many at once.

use std::ops::Range;

use rayon::prelude::*;

use super::DecodeAttention;
use crate::Tensor;
use crate::cpu::{self, LANES};
use crate::ops::Run;

/// The tokens of a run that share one pass over a head's keys and values.
const TOKENS: usize = 4;
/// The values that all of a task's queries take in turn, while they are in the nearest cache.
const VALUES_AT_ONCE: usize = 64;

/// Of the partial sums of a dot product, so many fit the registers.
const SUMS_AT_ONCE: usize = 4;

/// One head's keys or values for some tokens.
struct Cached<'a> {
    elements: &'a [f32],
    stride: usize,
    dim: usize,
}

impl Cached<'_> {
    #[inline(always)]
    fn token(&self, index: usize) -> &[f32] {
        &self.elements[index * self.stride..][..self.dim]
    }
}

/// One head of one token.
struct Query {
    row: usize,
    head: usize,
    /// Among the keys of its task.
    sees: Range<usize>,
}

/// The dot products of a query with as many keys as there are lanes, which are given by dimension.
#[inline(always)]
fn dots(q: &[f32], keys: &[[f32; LANES]]) -> [f32; LANES] {
    let (q, q_rest) = q.as_chunks::<LANES>();
    let (keys, keys_rest) = keys.as_chunks::<LANES>();
    let mut total = [0.0; LANES];
    for first in (0..LANES).step_by(SUMS_AT_ONCE) {
        let mut sums = [[0.0; LANES]; SUMS_AT_ONCE];
        for (q, keys) in q.iter().zip(keys) {
            (first..).zip(&mut sums).for_each(|(lane, sum)| cpu::add_scaled(sum, q[lane], &keys[lane]));
        }
        sums.iter().for_each(|sum| total.iter_mut().zip(sum).for_each(|(total, sum)| *total += sum));
    }
    q_rest.iter().zip(keys_rest).for_each(|(&q, keys)| cpu::add_scaled(&mut total, q, keys));
    total
}

/// Adds the weighted values from token `first` on to `out`, in stretches of `WIDTH` that stay in registers. Returns the
/// column that it has reached from `start`.
#[inline(always)]
fn add_values<const WIDTH: usize>(
    out: &mut [f32],
    start: usize,
    weights: &[f32],
    first: usize,
    v: &Cached<'_>,
) -> usize {
    let (stretches, _) = out[start..].as_chunks_mut::<WIDTH>();
    for (col, stretch) in (start..).step_by(WIDTH).zip(&mut *stretches) {
        let mut sums = *stretch;
        for (token, &weight) in (first..).zip(weights) {
            cpu::add_scaled(&mut sums, weight, &v.token(token)[col..][..WIDTH]);
        }
        *stretch = sums;
    }
    start + stretches.len() * WIDTH
}

impl DecodeAttention<'_> {
    pub(super) fn run_on_cpu(&self) {
        let runs = (0..self.runs.count()).map(|index| self.runs.read(index));
        let parts =
            |run: Run| (0..run.count).step_by(TOKENS).map(move |first| (run, first..run.count.min(first + TOKENS)));
        let parts: Vec<_> = runs.flat_map(parts).collect();
        (0..parts.len() * self.kv_heads()).into_par_iter().for_each(|task| {
            let (run, tokens) = parts[task % parts.len()].clone();
            cpu::vectorised(
                #[inline(always)]
                || self.attend(run, tokens, task / parts.len()),
            );
        });
    }

    fn cached<'t>(&self, table: &'t Tensor, dim: usize, kv_head: usize, tokens: Range<usize>) -> Cached<'t> {
        let (row, col) = if self.scales.is_some() { (kv_head * self.cached_tokens(), 0) } else { (0, kv_head * dim) };
        assert!(!tokens.is_empty() && row + tokens.end <= table.rows());
        let first = table.row::<f32>(row + tokens.start)[col..].as_ptr();
        // SAFETY: from one of the table's rows to a later one lies only the KV cache, which nothing writes meanwhile.
        let elements = unsafe { std::slice::from_raw_parts(first, (tokens.len() - 1) * table.stride() + dim) };
        Cached { elements, stride: table.stride(), dim }
    }

    /// One key head's group of query heads, for a few tokens of a run.
    #[inline(always)]
    fn attend(&self, run: Run, tokens: Range<usize>, kv_head: usize) {
        let dim = self.head_dim;
        let start_of = |token: usize| self.window.map_or(0, |window| (run.position + token + 1).saturating_sub(window));
        let end_of = |token: usize| run.position + if self.causal { token + 1 } else { run.count };
        let start = start_of(tokens.start);
        let seen = run.base + start..run.base + end_of(tokens.end - 1);
        let heads = kv_head * self.group()..(kv_head + 1) * self.group();
        let query =
            |token, head| Query { row: run.first + token, head, sees: start_of(token) - start..end_of(token) - start };
        let queries: Vec<_> = tokens.flat_map(|token| heads.clone().map(move |head| query(token, head))).collect();
        let scales = self.scales.map(|all| &all.row::<f32>(kv_head).as_chunks::<2>().0[seen.clone()]);

        let width = seen.len().next_multiple_of(LANES);
        let mut weights = vec![0.0; queries.len() * width];
        let k = self.cached(self.k, dim, kv_head, seen.clone());
        let value_dim = self.value_dim();
        let v = self.cached(self.v, value_dim, kv_head, seen.clone());
        let qs: Vec<_> = queries.iter().map(|query| &self.q.row::<f32>(query.row)[query.head * dim..][..dim]).collect();
        let mut by_dimension = vec![[0.0; LANES]; dim];
        for first in (0..width).step_by(LANES) {
            for ahead in first + LANES..seen.len().min(first + 2 * LANES) {
                cpu::prefetch(k.token(ahead));
                cpu::prefetch(v.token(ahead));
            }
            cpu::transpose(std::array::from_fn(|lane| k.token((first + lane).min(seen.len() - 1))), &mut by_dimension);
            for (q, scores) in qs.iter().zip(weights.chunks_exact_mut(width)) {
                scores[first..][..LANES].copy_from_slice(&dots(q, &by_dimension));
            }
        }
        for (query, weights) in queries.iter().zip(weights.chunks_exact_mut(width)) {
            self.softmax(query.head, &mut weights[query.sees.clone()], scales.map(|all| &all[query.sees.clone()]));
        }

        let mut results = vec![0.0; queries.len() * value_dim];
        for block in (0..seen.len()).step_by(VALUES_AT_ONCE) {
            for ((query, weights), out) in queries.iter().zip(weights.chunks(width)).zip(results.chunks_mut(value_dim))
            {
                let first = block.max(query.sees.start);
                let weights = weights.get(first..query.sees.end.min(block + VALUES_AT_ONCE)).unwrap_or_default();
                let done = add_values::<64>(out, 0, weights, first, &v);
                let done = add_values::<8>(out, done, weights, first, &v);
                add_values::<1>(out, done, weights, first, &v);
            }
        }
        for (&Query { row, head, .. }, result) in queries.iter().zip(results.chunks(value_dim)) {
            let dims = head * value_dim..(head + 1) * value_dim;
            let out = self.out.slice_cols(dims.clone());
            // SAFETY: this head of this token belongs to this task alone.
            let out = unsafe { out.row_mut::<f32>(row) };
            out.copy_from_slice(result);
            if let Some(gate) = self.gate {
                out.iter_mut().zip(&gate.row::<f32>(row)[dims]).for_each(|(out, &gate)| *out *= cpu::sigmoid(gate));
            }
        }
    }

    /// Turns a query's dot products into the weights of the values. In FP8 each token has a scale for either side.
    #[inline(always)]
    fn softmax(&self, head: usize, weights: &mut [f32], scales: Option<&[[f32; 2]]>) {
        let rescale = |weights: &mut [f32], side: usize| {
            weights.iter_mut().zip(scales.unwrap_or_default()).for_each(|(weight, scales)| *weight *= scales[side]);
        };
        rescale(weights, 0);
        weights.iter_mut().for_each(|weight| *weight *= self.scale);
        let top = cpu::max(weights);
        let sink = self.sinks.map_or(0.0, |all| cpu::exp(all.row::<f32>(0)[head] - top));
        let sum = cpu::exp_shifted(weights, top) + sink;
        weights.iter_mut().for_each(|weight| *weight /= sum);
        rescale(weights, 1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::{Fill, Runs};
    use crate::{Arena, DeviceId, DeviceOptions, Devices, Dtype};

    #[test]
    fn the_bits_are_those_of_one_query_and_one_key_at_a_time() {
        let stream = &Devices::with_options(DeviceOptions::default()).open(DeviceId::Cpu(0)).unwrap().stream().unwrap();
        let run = Run { first: 0, count: 7, position: 140, base: 3, slot: 0 };
        let runs = &Runs::new(stream, &Arena::new(stream, 4096).unwrap(), &[run]).unwrap();
        for (dim, window) in [(8, 200), (64, 200), (91, 70), (128, 2)] {
            let all = stream.alloc(150, 12 * dim, Dtype::F32).unwrap();
            stream.run(Fill::normal(&all, 1, 1.0)).unwrap();
            let [q, out, k, v] = all.split([4, 4, 2, 2].map(|heads| heads * dim));
            let [q, out] = &[q, out].map(|tensor| tensor.slice_rows(0..run.count));
            let partials = &stream.alloc(7, DecodeAttention::working_width(runs, 4, 2, dim), Dtype::F32).unwrap();
            let op = DecodeAttention::new([q, &k, &v], dim, runs, partials, out).masked(Some(window), true);
            stream.run(op).unwrap();
            for (token, head) in (0..run.count).flat_map(|token| (0..4).map(move |head| (token, head))) {
                let of = |tensor: &Tensor, row, head: usize| tensor.row::<f32>(row)[head * dim..][..dim].to_vec();
                let end = run.position + token + 1;
                let keys = run.base + end.saturating_sub(window)..run.base + end;
                let score = |key| cpu::dot(&of(q, token, head), &of(&k, key, head / 2)) * op.scale;
                let mut weights: Vec<_> = keys.clone().map(score).collect();
                let top = cpu::max(&weights);
                let sum = cpu::exp_shifted(&mut weights, top);
                let mut expected = vec![0.0; dim];
                keys.zip(weights).for_each(|(key, w)| cpu::add_scaled(&mut expected, w / sum, &of(&v, key, head / 2)));
                assert_eq!(of(out, token, head), expected, "{dim} dimensions");
            }
        }
    }
}
