//! One layer of the drafter, forward beside backward.
//!
//! Tensors with a row per key hold the context's tokens first and then the slots.

use dflash_kernels::ops::{
    Attention, AttentionBackward, Fold, Gather, Maker, RmsNormBackward, Rotary, RotaryBackward, SwiGlu, SwiGluBackward,
    Visibility,
};
use dflash_kernels::{Arena, Dtype, Stream, Tensor};

use super::parameters::LayerTensors;
use super::sublayer::{Inner, Sublayer};
use crate::matrix::{Matrix, Products};
use crate::{Result, Shape};

/// The slots that count. After the last attention nothing reads the others, so they are dropped there.
pub(super) struct Counted {
    /// Their numbers.
    pub(super) slots: Tensor,
    /// For each slot its place among them, if it has one.
    pub(super) ranks: Tensor,
}

/// The first layer's distinct inputs: of each block the anchor's embedding, and the mask token's that all its other
/// slots have. Only these are normed and projected.
pub(super) struct Distinct {
    /// Two rows per block.
    pub(super) x: Tensor,
    /// Each slot's row among them.
    pub(super) of_slots: Tensor,
}

/// A layer with all that it works on in one pass.
pub(super) struct Layer<'a> {
    pub(super) weights: &'a LayerTensors<Matrix>,
    pub(super) shape: &'a Shape,
    /// `hidden_norm(fc(features))`.
    pub(super) context: &'a Tensor,
    pub(super) angles: &'a Tensor,
    pub(super) visibility: &'a Visibility,
    /// Each slot's place in its block.
    pub(super) slots: &'a Tensor,
    /// Set for the first layer of a plain drafter.
    pub(super) distinct: Option<&'a Distinct>,
    /// Set for its last.
    pub(super) counted: Option<&'a Counted>,
    pub(super) stream: &'a Stream,
    pub(super) arena: &'a Arena,
}

/// What the backward pass needs of the forward pass.
pub(super) struct Saved {
    x: Tensor,
    attention: Sublayer,
    /// Queries, keys and values as projected.
    projected: Tensor,
    /// Queries and keys after their norms and the rotary embedding.
    turned: [Tensor; 2],
    attended: Tensor,
    log_sums: Tensor,
    /// `attended` at the slots that go on.
    kept: Tensor,
    between: Tensor,
    mlp: Sublayer,
    gate_up: Tensor,
    activation: Tensor,
}

/// A tensor of queries, keys and values with a row per key, in the parts that the layer works on.
struct Parts {
    /// The slots' queries, keys and values.
    of_slots: Tensor,
    /// The context's keys and values. It has no queries.
    of_context: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
}

impl Layer<'_> {
    /// Returns the slots after the layer.
    pub(super) fn forward(&self, x: Tensor) -> Result<(Tensor, Saved)> {
        let Self { weights: w, stream, arena, .. } = *self;
        let (Shape { hidden, intermediate, head_dim, heads, kv_heads, eps, .. }, (wide, narrow)) =
            (*self.shape, self.shape.attention_widths());
        let (slots, keys, products) = (x.rows(), self.angles.rows(), Products { stream, arena });

        let input = self.distinct.map_or(&x, |distinct| &distinct.x).clone();
        let sublayer =
            |rows, index: usize| Sublayer::new((rows, hidden), w.convs[index].as_ref(), self.slots, products);
        let (attention, projected) = (sublayer(input.rows(), 0)?, arena.take(keys, wide + 2 * narrow)?);
        let parts = self.parts(&projected);
        let table =
            &self.distinct.map_or(Ok(parts.of_slots.clone()), |_| arena.take(input.rows(), projected.cols()))?;
        attention.enter(&input, (&w.input_norm, eps), &w.qkv, table, products)?;
        if let Some(Distinct { of_slots, .. }) = self.distinct {
            stream.run(Gather { table, indices: of_slots, out: &parts.of_slots })?;
        }
        products.linear(self.context, &w.qkv.slice(self.key_value_rows()), None, &parts.of_context)?;
        let turned = [arena.take(slots, wide)?, arena.take(keys, narrow)?];
        for ((x, weight), out) in [(&parts.q, &w.q_norm), (&parts.k, &w.k_norm)].into_iter().zip(&turned) {
            stream.run(Rotary { x, head_dim, weight: Some(weight), eps, angles: &self.angles_of(x), out })?;
        }
        let (attended, log_sums) =
            (arena.take(slots, wide)?, arena.take_as(kv_heads, slots * heads / kv_heads, Dtype::F32)?);
        stream.run(self.attention(&turned, &parts.v, &attended, &log_sums))?;

        let picks = self.counted.map(|counted| &counted.slots);
        let (kept, residual) = (pick(&attended, picks, stream, arena)?, pick(&x, picks, stream, arena)?);
        let (take, mlp) = (|cols| arena.take(kept.rows(), cols), sublayer(kept.rows(), 1)?);
        let (between, gate_up, activation, out) =
            (take(hidden)?, take(2 * intermediate)?, take(intermediate)?, take(hidden)?);
        attention.leave(Inner::Ready(&kept), &w.output, &residual, &between, products)?;
        mlp.enter(&between, (&w.mlp_norm, eps), &w.gate_up, &gate_up, products)?;
        let swiglu = Maker::SwiGlu(SwiGlu { gate_up: &gate_up, out: &activation });
        mlp.leave(Inner::ToMake(swiglu), &w.down, &between, &out, products)?;
        let saved = Saved {
            x: input,
            attention,
            projected,
            turned,
            attended,
            log_sums,
            kept,
            between,
            mlp,
            gate_up,
            activation,
        };
        Ok((out, saved))
    }

    /// Takes the gradient of the layer's output to that of its input, and adds to the gradients of the weights and of
    /// the context. Saved tensors are overwritten with their own gradients once nothing else needs them.
    pub(super) fn backward(
        &self,
        saved: &Saved,
        d_out: Tensor,
        gradients: &LayerTensors,
        d_context: &Tensor,
    ) -> Result<Tensor> {
        let Self { weights: w, stream, arena, .. } = *self;
        let (Saved { x, attention, projected, turned, attended, log_sums, kept, between, mlp, gate_up, activation }, g) =
            (saved, gradients);
        let (eps, picks) = (self.shape.eps, self.counted.map(|counted| &counted.ranks));
        let products = Products { stream, arena };
        let norm = |x, weight, d_out, d_x, accumulate, d_weight| {
            stream.run(RmsNormBackward { x, weight, eps, d_out, d_x, accumulate, d_weight })
        };

        arena.scope(|| {
            let back = mlp.backward(g.convs[1].as_ref(), products)?;
            back.leave(&d_out, activation, (&w.down, &g.down), activation)?;
            stream.run(SwiGluBackward { gate_up, d_out: activation })?;
            back.enter(gate_up, (&w.gate_up, &g.gate_up))
        })?;
        norm(between, &w.mlp_norm, &mlp.normed, &d_out, true, &g.mlp_norm)?;
        // The embedding is frozen, so the first layer's input needs no gradient, only room for one.
        let d_x =
            if self.distinct.is_some() { arena.take(x.rows(), x.cols())? } else { pick(&d_out, picks, stream, arena)? };

        arena.scope(|| -> Result<()> {
            let d_projected = self.parts(&arena.take(projected.rows(), projected.cols())?);
            let (parts, d_kept) = (self.parts(projected), &arena.take(kept.rows(), kept.cols())?);
            let back = attention.backward(g.convs[0].as_ref(), products)?;
            back.leave(&d_out, kept, (&w.output, &g.output), d_kept)?;
            let Parts { q: d_q, k: d_k, v: d_v, .. } = &d_projected;
            let (forward, d_out) =
                (self.attention(turned, &parts.v, attended, log_sums), &pick(d_kept, picks, stream, arena)?);
            let offsets = &arena.take_as(log_sums.rows(), log_sums.cols(), Dtype::F32)?;
            stream.run(AttentionBackward { forward, d_out, offsets, d_q, d_k, d_v })?;
            for (x, weight, gradient, d_weight) in
                [(&parts.q, &w.q_norm, d_q, &g.q_norm), (&parts.k, &w.k_norm, d_k, &g.k_norm)]
            {
                stream.run(RotaryBackward { x, weight, eps, angles: &self.angles_of(x), gradient, d_weight })?;
            }
            let Parts { of_slots, of_context, .. } = &d_projected;
            let (weight, d_weight) = (w.qkv.slice(self.key_value_rows()), g.qkv.slice_rows(self.key_value_rows()));
            products.backward(of_context, self.context, (&weight, &d_weight), Some(d_context), d_context)?;
            let folded = self.distinct.map(|_| arena.take(x.rows(), of_slots.cols())).transpose()?;
            folded.iter().try_for_each(|out| stream.run(Fold { x: of_slots, out }))?;
            back.enter(folded.as_ref().unwrap_or(of_slots), (&w.qkv, &g.qkv))
        })?;
        norm(x, &w.input_norm, &attention.normed, &d_x, self.distinct.is_none(), &g.input_norm)?;
        Ok(d_x)
    }

    fn parts(&self, all: &Tensor) -> Parts {
        let ((wide, narrow), tokens) = (self.shape.attention_widths(), self.context.rows());
        let [q, k, v] = all.split([wide, narrow, narrow]);
        let (of_slots, of_context) =
            (all.slice_rows(tokens..all.rows()), all.slice_rows(0..tokens).slice_cols(wide..all.cols()));
        Parts { of_slots, of_context, q: q.slice_rows(tokens..all.rows()), k, v }
    }

    fn key_value_rows(&self) -> std::ops::Range<usize> {
        self.shape.attention_widths().0..self.weights.qkv.outputs()
    }

    /// The angles for a tensor with a row per key, or per slot.
    fn angles_of(&self, x: &Tensor) -> Tensor {
        self.angles.slice_rows(self.angles.rows() - x.rows()..self.angles.rows())
    }

    fn attention<'t>(
        &'t self,
        [q, k]: &'t [Tensor; 2],
        v: &'t Tensor,
        out: &'t Tensor,
        log_sums: &'t Tensor,
    ) -> Attention<'t> {
        Attention {
            q,
            k,
            v,
            head_dim: self.shape.head_dim,
            visibility: self.visibility,
            gate: None,
            out,
            log_sums: Some(log_sums),
        }
    }
}

/// The rows at `indices`, or with none all rows as they are.
pub(super) fn pick(table: &Tensor, indices: Option<&Tensor>, stream: &Stream, arena: &Arena) -> Result<Tensor> {
    let Some(indices) = indices else { return Ok(table.clone()) };
    let out = arena.take(indices.rows(), table.cols())?;
    stream.run(Gather { table, indices, out: &out })?;
    Ok(out)
}
