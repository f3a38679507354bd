//! The CPU twins of the lattice's attention.

use super::{LatticeAttention, LatticeAttentionBackward, thirds};
use crate::{Tensor, cpu};

/// A row of the scores.
struct Query {
    head: usize,
    /// Its block's first candidate.
    first: usize,
    /// Its place in the block.
    place: usize,
}

impl LatticeAttention<'_> {
    fn query(&self, row: usize) -> Query {
        let length = self.lattice.length();
        Query { head: row / length % self.heads(), first: row / length / self.heads() * length, place: row % length }
    }

    fn head_of<'t>(&self, x: &'t Tensor, candidate: usize, head: usize) -> &'t [f32] {
        &x.row(candidate)[head * self.head_dim()..][..self.head_dim()]
    }

    /// `out = probabilities x`, perhaps with their transpose.
    fn mix_rows(&self, is_transposed: bool, x: &Tensor, out: &Tensor) {
        let length = self.lattice.length();
        cpu::for_rows(out, |candidate, out: &mut [f32]| {
            let place = candidate % length;
            let first = candidate - place;
            out.fill(0.0);
            for (head, out) in out.chunks_mut(self.head_dim()).enumerate() {
                let square = first * self.heads() + head * length;
                for other in 0..length {
                    let (row, col) = if is_transposed { (other, place) } else { (place, other) };
                    let factor = self.probabilities.row::<f32>(square + row)[col];
                    cpu::add_scaled(out, factor, self.head_of(x, first + other, head));
                }
            }
        });
    }
}

pub(super) fn forward(op: &LatticeAttention<'_>) {
    let LatticeAttention { lattice, biases: [relative, same], .. } = *op;
    let [q, k, v] = &thirds(op.qkv);
    cpu::for_rows_of(op.probabilities, lattice.length() * op.head_dim(), |row, scores: &mut [f32]| {
        let Query { head, first, place } = op.query(row);
        let scores = &mut scores[..lattice.length()];
        let query = op.head_of(q, first + place, head);
        let slot = place / lattice.ranks;
        for (other, scores) in scores.chunks_mut(lattice.ranks).enumerate() {
            let mut bias = relative.row::<f32>(head)[op.centre() + slot - other];
            if other == slot {
                bias += same.row::<f32>(0)[head];
            } else if lattice.row_of(first / lattice.ranks + other).is_none() {
                bias = f32::NEG_INFINITY;
            }
            for (key, score) in (first + other * lattice.ranks..).zip(scores) {
                *score = op.scale() * cpu::dot(query, op.head_of(k, key, head)) + bias;
            }
        }
        let sum = cpu::exp_shifted(scores, cpu::max(scores));
        scores.iter_mut().for_each(|score| *score /= sum);
    });
    op.mix_rows(false, v, op.out);
}

pub(super) fn backward(
    &LatticeAttentionBackward { of: ref op, d_qkv, d_biases: [d_relative, d_same] }: &LatticeAttentionBackward<'_>,
) {
    let lattice = op.lattice;
    let [q, k, v] = &thirds(op.qkv);
    let [d_q, d_k, d_v] = &thirds(d_qkv);
    op.mix_rows(true, op.out, d_v);
    cpu::for_rows_of(op.probabilities, lattice.length() * op.head_dim(), |row, probabilities: &mut [f32]| {
        let Query { head, first, place } = op.query(row);
        let d_out = op.head_of(op.out, first + place, head);
        let keys = first..first + lattice.length();
        let gradient: Vec<_> = keys.map(|key| cpu::dot(d_out, op.head_of(v, key, head))).collect();
        let mean = cpu::dot(&probabilities[..gradient.len()], &gradient);
        probabilities.iter_mut().zip(gradient).for_each(|(p, d)| *p *= op.scale() * (d - mean));
    });
    cpu::for_rows_of(d_relative, op.probabilities.count(), |head, d_relative: &mut [f32]| {
        let mut within = 0.0;
        for row in (0..op.probabilities.rows()).filter(|&row| op.query(row).head == head) {
            let slot = op.query(row).place / lattice.ranks;
            let d_scores = op.probabilities.row::<f32>(row)[..lattice.length()].chunks(lattice.ranks);
            for (other, sum) in d_scores.map(|of_slot| of_slot.iter().sum::<f32>() / op.scale()).enumerate() {
                d_relative[op.centre() + slot - other] += sum;
                within += if other == slot { sum } else { 0.0 };
            }
        }
        // SAFETY: each head has its own element.
        unsafe { d_same.slice_cols(head..head + 1).row_mut::<f32>(0)[0] += within };
    });
    op.mix_rows(false, k, d_q);
    op.mix_rows(true, q, d_k);
}
