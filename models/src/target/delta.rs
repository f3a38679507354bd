//! A gated delta layer of the Qwen3.5 family.

use dflash_kernels::ops::{Convert, DeltaConv, DeltaStep, GatedDelta, GatedNorm, Maker, Runs};
use dflash_kernels::{Stream, Tensor};

use super::linear::Linear;
use super::loader::Loader;
use super::{Batch, DeltaShape, Kept, Phase};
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

    /// The widths of the layer's projections: what is convolved, the output's gate, b and a.
    pub(super) fn input_widths(&self) -> [usize; 4] {
        let (keys, values) = self.widths();
        [2 * keys + values, values, self.value_heads, self.value_heads]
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

    /// Goes on from the kept states over these projections.
    pub(super) fn step(
        &self,
        inputs: &Tensor,
        runs: &Runs,
        states: &Tensor,
        commit: bool,
        out: Option<&Tensor>,
        stream: &Stream,
    ) -> Result<()> {
        let (Self { taps, a_log, dt_bias, .. }, DeltaShape { key_heads, key_dim, .. }) = (self, self.heads);
        let [x, _, b, a] = &inputs.split(self.heads.input_widths());
        Ok(stream.run(DeltaStep { x, taps, key_heads, key_dim, a, b, a_log, dt_bias, runs, states, commit, out })?)
    }

    /// What goes into the output projection.
    pub(super) fn mix(&self, layer: usize, normed: Maker<'_>, batch: &Batch<'_>) -> Result<Tensor> {
        let (Self { taps, a_log, dt_bias, .. }, &Batch { stream, arena, .. }) = (self, batch);
        let ((keys, values), DeltaShape { key_heads, key_dim, .. }) = (self.heads.widths(), self.heads);
        let [inputs] = &self.input.project(normed, [self.heads.input_widths().iter().sum()], batch)?;
        let ([x, gate, b, a], out) = (&inputs.split(self.heads.input_widths()), arena.take(inputs.rows(), values)?);
        if let Some((placed, Kept::States { states, guesses })) = batch.past(layer) {
            if placed.phase == Phase::Guess {
                stream.run(Convert { x: inputs, out: &guesses.slice_rows(0..inputs.rows()) })?;
            }
            self.step(inputs, &placed.runs, states, placed.phase != Phase::Guess, Some(&out), stream)?;
        } else {
            let mixed = arena.take(x.rows(), x.cols())?;
            stream.run(DeltaConv { x, taps, positions: &batch.positions, key_heads, key_dim, out: &mixed })?;
            let [q, k, v] = &mixed.split([keys, keys, values]);
            let segments = batch.segments.as_ref().expect("a model with gated delta layers lays out segments");
            stream.run(GatedDelta { q, k, v, key_dim, a, b, a_log, dt_bias, segments, out: &out })?;
        }
        stream.run(GatedNorm { x: &out, gate, weight: &self.norm, eps: self.eps })?;
        Ok(out)
    }
}
