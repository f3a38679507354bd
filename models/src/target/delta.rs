//! A gated delta layer of the Qwen3.5 family.

use dflash_kernels::Tensor;
use dflash_kernels::ops::{DeltaConv, GatedDelta, GatedNorm};

use super::linear::Linear;
use super::loader::Loader;
use super::{Batch, DeltaShape};
use crate::{Result, Shape};

pub(super) struct DeltaLayer {
    /// Queries, keys and values, then the output's gate, then b and a.
    input: Linear,
    taps: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    norm: Tensor,
    pub(super) output: Linear,
    heads: DeltaShape,
    eps: f32,
}

impl DeltaShape {
    /// The widths of all queries or keys, and of all values.
    fn widths(&self) -> (usize, usize) {
        (self.key_heads * self.key_dim, self.value_heads * self.value_dim)
    }
}

impl DeltaLayer {
    pub(super) fn load(loader: &Loader<'_>, layer: &str, shape: &Shape, heads: DeltaShape) -> Result<Self> {
        let (prefix, (keys, values), count) = (&format!("{layer}linear_attn."), heads.widths(), heads.value_heads);
        let mixed = 2 * keys + values;
        let outputs = [("in_proj_qkv", mixed), ("in_proj_z", values), ("in_proj_b", count), ("in_proj_a", count)];
        Ok(Self {
            input: Linear::load(loader, prefix, &outputs, shape.hidden, false)?,
            taps: loader.floats(&[(format!("{prefix}conv1d.weight"), vec![mixed, 1, 4])], mixed, 0.0)?,
            a_log: loader.vector(format!("{prefix}A_log"), count)?,
            dt_bias: loader.vector(format!("{prefix}dt_bias"), count)?,
            norm: loader.vector(format!("{prefix}norm.weight"), heads.value_dim)?,
            output: Linear::load(loader, prefix, &[("out_proj", shape.hidden)], values, false)?,
            heads,
            eps: shape.eps,
        })
    }

    /// What goes into the output projection.
    pub(super) fn mix(&self, normed: &Tensor, batch: &Batch<'_>) -> Result<Tensor> {
        let Self { taps, a_log, dt_bias, .. } = self;
        let ((keys, values), DeltaShape { key_heads, key_dim, value_heads, .. }) = (self.heads.widths(), self.heads);
        let [x, gate, b, a] =
            &self.input.project(normed, [2 * keys + values, values, value_heads, value_heads], batch)?;
        let (mixed, out) = (batch.arena.take(x.rows(), x.cols())?, batch.arena.take(x.rows(), values)?);
        batch.stream.run(DeltaConv { x, taps, positions: &batch.positions, key_heads, key_dim, out: &mixed })?;
        let [q, k, v] = &mixed.split([keys, keys, values]);
        let segments = batch.segments.as_ref().expect("a model with gated delta layers lays out segments");
        batch.stream.run(GatedDelta { q, k, v, key_dim, a, b, a_log, dt_bias, segments, out: &out })?;
        batch.stream.run(GatedNorm { x: &out, gate, weight: &self.norm, eps: self.eps })?;
        Ok(out)
    }
}
