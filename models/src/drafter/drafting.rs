//! The drafter at work: it keeps the context's keys and values, and fills one block of each row.

use dflash_kernels::ops::{
    CachedAttention, Gather, Maker, RmsNorm, Rotary, Sample, Sampling, Scatter, Selector, SwiGlu, TopK, Walk,
};
use dflash_kernels::{Arena, Dtype, Stream, Tensor};

use super::sublayer::{Inner, Sublayer};
use super::{Drafter, DrafterConfig, LayerType};
use crate::matrix::Products;
use crate::target::Placed;
use crate::{Result, Shape};

impl DrafterConfig {
    /// The bytes that decoding keeps for each token.
    pub fn cache_bytes(&self, dtype: Dtype) -> usize {
        self.layer_types.len() * dtype.bytes(1, 2 * self.shape.attention_widths().1)
    }
}

/// A drafter with a cache for each layer, in which a token lies where it does in the target's.
pub(crate) struct Drafting {
    drafter: Drafter,
    caches: Vec<Tensor>,
}

impl Drafting {
    pub(crate) fn new(drafter: Drafter, tokens: usize, stream: &Stream) -> Result<Self> {
        let (config, dtype) = (&drafter.config, stream.dtype());
        let caches =
            config.layer_types.iter().map(|_| stream.alloc(tokens, 2 * config.shape.attention_widths().1, dtype));
        Ok(Self { caches: caches.collect::<Result<_, _>>()?, drafter })
    }

    pub(crate) fn config(&self) -> &DrafterConfig {
        &self.drafter.config
    }

    /// Norms and turns a layer's new keys, and caches them with the values beside them.
    fn keep(&self, layer: usize, both: &Tensor, angles: &Tensor, placed: &Placed, stream: &Stream) -> Result<()> {
        let (Shape { head_dim, eps, .. }, k) = (self.config().shape, &both.slice_cols(0..both.cols() / 2));
        let weight = Some(&self.drafter.weights.layers[layer].k_norm);
        stream.run(Rotary { x: k, head_dim, weight, eps, angles, out: k })?;
        Ok(stream.run(Scatter { x: both, indices: &placed.places, table: &self.caches[layer] })?)
    }

    /// Takes the features of a target's pass as context. Those of wrong guesses are overwritten before a slot sees them.
    pub(crate) fn absorb(&self, features: &Tensor, placed: &Placed, stream: &Stream, arena: &Arena) -> Result<()> {
        let (w, shape, products) = (&self.drafter.weights, &self.config().shape, Products { stream, arena });
        let ((wide, narrow), angles) =
            (shape.attention_widths(), &self.drafter.angles.at(&placed.positions, stream, arena)?);
        let (projected, context) =
            (&arena.take(features.rows(), shape.hidden)?, &arena.take(features.rows(), shape.hidden)?);
        products.linear(features, &w.fc, None, projected)?;
        stream.run(RmsNorm { x: projected, weight: &w.hidden_norm, eps: shape.eps, out: context })?;
        let both = &arena.take(features.rows(), 2 * narrow)?;
        for (number, layer) in w.layers.iter().enumerate() {
            products.linear(context, &layer.qkv.slice(wide..wide + 2 * narrow), None, both)?;
            self.keep(number, both, angles, placed, stream)?;
        }
        Ok(())
    }

    /// Writes a token for every slot after an anchor. `slots` has each one's place in its block.
    pub(crate) fn guess(
        &self,
        placed: &Placed,
        [slots, seeds, out]: [&Tensor; 3],
        products: Products<'_>,
    ) -> Result<()> {
        let (Drafter { config, weights, head, .. }, Products { stream, arena }) = (&self.drafter, products);
        let (normed, rows) = (&self.hidden_states(placed, slots, products)?, out.rows());
        let logits = &arena.take(rows, head.outputs())?;
        products.linear(normed, head, None, logits)?;
        let Some((selector, sizes)) = weights.selector.as_ref().zip(config.dflash2) else {
            return Ok(stream.run(Sample { logits, sampling: Sampling::GREEDY, seeds, out })?);
        };
        let [tokens, values] = [Dtype::U32, Dtype::F32].map(|dtype| arena.take_as(rows, sizes.selector_top_k, dtype));
        let (tokens, values, hidden) = (&tokens?, &values?, &arena.take(rows, sizes.selector_rank)?);
        stream.run(TopK { logits, tokens, values })?;
        products.linear(normed, &selector.projection, None, hidden)?;
        let selector = Selector { tokens, values, hidden, codebooks: &selector.codebooks };
        Ok(stream.run(Walk { selector, runs: &placed.runs, ids: &placed.ids, out })?)
    }

    /// The slots after the final norm. A block's own keys go into the cache after its context, until that grows over them.
    fn hidden_states(&self, placed: &Placed, slots: &Tensor, products: Products<'_>) -> Result<Tensor> {
        let (Drafter { config, weights, embedding, angles, .. }, Products { stream, arena }) =
            (&self.drafter, products);
        let (Shape { hidden, intermediate, heads, kv_heads, head_dim, eps, .. }, (wide, narrow)) =
            (config.shape, config.shape.attention_widths());
        let (take, runs) = (|cols| arena.take(placed.ids.rows(), cols), &placed.runs);
        let (x, normed, projected, attended) =
            (&take(hidden)?, &take(hidden)?, &take(wide + 2 * narrow)?, &take(wide)?);
        let (gate_up, activation, angles) =
            (&take(2 * intermediate)?, &take(intermediate)?, &angles.at(&placed.positions, stream, arena)?);
        let partials =
            &arena.take_as(x.rows(), CachedAttention::working_width(runs, heads, kv_heads, head_dim), Dtype::F32)?;
        stream.run(Gather { table: embedding, indices: &placed.ids, out: x })?;
        for (number, w) in weights.layers.iter().enumerate() {
            let [attention, mlp] =
                w.convs.each_ref().map(|convs| Sublayer::new((x.rows(), hidden), convs.as_ref(), slots, products));
            let (attention, mlp) = (attention?, mlp?);
            attention.enter(x, (&w.input_norm, eps), &w.qkv, projected, products)?;
            let ([q, both], [k, v]) = (&projected.split([wide, 2 * narrow]), &self.caches[number].split([narrow; 2]));
            stream.run(Rotary { x: q, head_dim, weight: Some(&w.q_norm), eps, angles, out: q })?;
            self.keep(number, both, angles, placed, stream)?;
            let window = config.sliding_window.filter(|_| config.layer_types[number] == LayerType::SlidingAttention);
            let causal = config.is_causal.unwrap_or(window.is_some());
            stream.run(CachedAttention {
                q,
                k,
                v,
                head_dim,
                runs,
                window,
                causal,
                gate: None,
                partials,
                out: attended,
            })?;
            attention.leave(Inner::Ready(attended), &w.output, x, x, products)?;
            mlp.enter(x, (&w.mlp_norm, eps), &w.gate_up, gate_up, products)?;
            mlp.leave(Inner::ToMake(Maker::SwiGlu(SwiGlu { gate_up, out: activation })), &w.down, x, x, products)?;
        }
        stream.run(RmsNorm { x, weight: &weights.norm, eps, out: normed })?;
        Ok(normed.clone())
    }
}
