//! A target's attention layer.

use dflash_kernels::ops::{Attention, CachedAttention, Maker, Rotary, Scatter};
use dflash_kernels::{Dtype, Tensor};

use super::linear::Linear;
use super::loader::{Loader, Part};
use super::{Batch, Family, Kept, Phase, TargetConfig};
use crate::{Result, Shape};

pub(super) struct AttentionLayer {
    /// Queries, keys, values and, in the Qwen3.5 family, the output's gate.
    input: Linear,
    gated: bool,
    /// For queries and for keys.
    norms: [Option<Tensor>; 2],
    pub(super) output: Linear,
    window: Option<usize>,
    shape: Shape,
}

impl AttentionLayer {
    pub(super) fn load(loader: &Loader<'_>, layer: &str, config: &TargetConfig, window: Option<usize>) -> Result<Self> {
        let (prefix, shape) = (&format!("{layer}self_attn."), config.shape);
        let ((wide, narrow), dim) = (shape.attention_widths(), shape.head_dim);
        let gated = config.family == Family::Qwen35;
        let input = if gated {
            // Stored per head as a query and then its gate.
            let half = |half: usize| {
                let rows = move |head| (2 * head + half) * dim..(2 * head + half + 1) * dim;
                (0..shape.heads).map(move |head| Part {
                    name: format!("{prefix}q_proj.weight"),
                    height: 2 * wide,
                    rows: rows(head),
                })
            };
            let keys_and_values = ["k", "v"].map(|name| Part::whole(format!("{prefix}{name}_proj.weight"), narrow));
            let parts: Vec<_> = half(0).chain(keys_and_values).chain(half(1)).collect();
            Linear::without_bias(loader.matrix(&parts, shape.hidden, false)?)
        } else {
            let outputs = [("q_proj", wide), ("k_proj", narrow), ("v_proj", narrow)];
            Linear::load(loader, prefix, &outputs, shape.hidden, config.qkv_bias)?
        };
        let normed = matches!(config.family, Family::Qwen3 | Family::Qwen35);
        let norm = |name| normed.then(|| loader.norm(format!("{prefix}{name}_norm.weight"), dim)).transpose();
        let output = Linear::load(loader, prefix, &[("o_proj", shape.hidden)], wide, config.output_bias)?;
        Ok(Self { input, gated, norms: [norm("q")?, norm("k")?], output, window, shape })
    }

    /// What goes into the output projection.
    pub(super) fn mix(&self, layer: usize, normed: Maker<'_>, batch: &Batch<'_>) -> Result<Tensor> {
        let ((wide, narrow), Shape { head_dim, eps, .. }) = (self.shape.attention_widths(), self.shape);
        let [q, both, gate] =
            &self.input.project(normed, [wide, 2 * narrow, if self.gated { wide } else { 0 }], batch)?;
        let [k, v] = &both.split([narrow; 2]);
        for (x, weight) in [q, k].into_iter().zip(&self.norms) {
            batch.stream.run(Rotary { x, head_dim, weight: weight.as_ref(), eps, angles: &batch.angles, out: x })?;
        }
        let (out, gate) = (batch.arena.take(q.rows(), wide)?, self.gated.then_some(gate));
        if let Some((placed, Kept::Keys(table))) = batch.past(layer) {
            batch.stream.run(Scatter { x: both, indices: &placed.places, table })?;
            if placed.phase != Phase::Prefill {
                let ([k, v], runs, window) = (&table.split([narrow; 2]), &placed.runs, self.window);
                let width = CachedAttention::working_width(runs, self.shape.heads, self.shape.kv_heads, head_dim);
                let partials = &batch.arena.take_as(q.rows(), width, Dtype::F32)?;
                batch.stream.run(CachedAttention {
                    q,
                    k,
                    v,
                    head_dim,
                    runs,
                    window,
                    causal: true,
                    gate,
                    partials,
                    out: &out,
                })?;
                return Ok(out);
            }
        }
        let visibility = &batch.visibility[&self.window];
        batch.stream.run(Attention { q, k, v, head_dim, visibility, gate, out: &out, log_sums: None })?;
        Ok(out)
    }
}
