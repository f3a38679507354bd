//! One layer of the drafter, forward beside backward. The forward pass serves training and decoding alike.

use std::ops::Range;

use dflash_kernels::Tensor;
use dflash_kernels::ops::{Fold, Gather, Quantised, RmsNorm, RmsNormBackward, Rotary};

use super::sublayer::{Projections, SublayerPass};
use super::{Context, PackedContext, Slots, Sublayer, packed};
use crate::drafter::parameters::{Gradients, Init, MatrixId, ParameterTable, PlainId, Weights};
use crate::workspace::{Computed, Input, Output};
use crate::{Result, Shape};

/// What a layer's slots see.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Mask {
    /// How far back in the context.
    pub(crate) window: Option<usize>,
    /// Whether only earlier slots of the block.
    pub(crate) causal: bool,
}

/// The slots that count. After the last attention nothing reads the others, so they are dropped there.
pub(crate) struct Counted {
    /// Their numbers.
    pub(crate) slots: Tensor,
    /// For each slot its row among them, if it has one.
    pub(crate) slot_rows: Tensor,
}

/// The first layer's distinct inputs: of each block the anchor's embedding, and the mask token's that all its other
/// slots have. Only these are normed and projected.
pub(crate) struct Distinct {
    /// Two rows per block.
    pub(crate) x: Tensor,
    /// Each slot's row among them.
    pub(crate) slot_rows: Tensor,
}

pub(crate) struct Layer {
    pub(super) number: usize,
    /// Where its parameters start in the flat row.
    pub(super) start: usize,
    pub(super) shape: Shape,
    pub(super) mask: Mask,
    input_norm: PlainId,
    pub(crate) qkv: MatrixId,
    pub(crate) q_norm: PlainId,
    pub(crate) k_norm: PlainId,
    pub(crate) output: MatrixId,
    mlp_norm: PlainId,
    gate_up: MatrixId,
    pub(crate) down: MatrixId,
    attention: Box<dyn Sublayer>,
    mlp: Box<dyn Sublayer>,
}

/// What the backward pass needs of the forward pass.
pub(super) struct Saved<'a, S> {
    input: Tensor,
    attention: Box<dyn SublayerPass + 'a>,
    of_context: S,
    /// Attention's result at the slots that go on.
    attended: Tensor,
    between: Tensor,
    mlp: Box<dyn SublayerPass + 'a>,
    gate_up: Output,
    activation: Computed,
}

impl Layer {
    pub(super) fn declare(
        table: &mut ParameterTable,
        number: usize,
        shape: Shape,
        mask: Mask,
        sublayer: impl Fn(&mut ParameterTable, &str) -> Box<dyn Sublayer>,
    ) -> Self {
        let Shape { hidden, intermediate, head_dim, .. } = shape;
        let (q_width, kv_width) = shape.attention_widths();
        let [layer, attention, mlp] = &["", "self_attn.", "mlp."].map(|module| format!("layers.{number}.{module}"));
        let qkv = [("q_proj", q_width), ("k_proj", kv_width), ("v_proj", kv_width)];
        Self {
            number,
            start: table.length(),
            shape,
            mask,
            input_norm: table.norm(layer, "input_layernorm", hidden),
            qkv: table.linear(attention, &qkv, hidden, Init::Normal),
            q_norm: table.norm(attention, "q_norm", head_dim),
            k_norm: table.norm(attention, "k_norm", head_dim),
            output: table.linear(attention, &[("o_proj", hidden)], q_width, Init::Normal),
            mlp_norm: table.norm(layer, "post_attention_layernorm", hidden),
            gate_up: table.linear(mlp, &[("gate_proj", intermediate), ("up_proj", intermediate)], hidden, Init::Normal),
            down: table.linear(mlp, &[("down_proj", hidden)], intermediate, Init::Normal),
            attention: sublayer(table, &format!("{layer}attention")),
            mlp: sublayer(table, &format!("{layer}mlp")),
        }
    }

    pub(super) fn is_pointwise(&self) -> bool {
        self.attention.is_pointwise() && self.mlp.is_pointwise()
    }

    /// The rows of `qkv` that make keys and values, which are all that the context takes.
    pub(super) fn kv_rows(&self) -> Range<usize> {
        let (q_width, kv_width) = self.shape.attention_widths();
        q_width..q_width + 2 * kv_width
    }

    /// A norm of each head, then RoPE.
    pub(super) fn rope<'t>(
        &self,
        norm: PlainId,
        weights: &'t Weights,
        [x, angles, out]: [&'t Tensor; 3],
    ) -> Rotary<'t> {
        Rotary { x, head_dim: self.shape.head_dim, weight: Some(&weights[norm]), eps: self.shape.eps, angles, out }
    }

    /// Takes the slots `x` to `out`, which may be `x` if there will be no backward pass.
    pub(super) fn forward<'a, C: Context>(
        &'a self,
        x: &Tensor,
        out: &Tensor,
        context: &C,
        slots: Slots<'a>,
    ) -> Result<Saved<'a, C::Saved>> {
        let Slots { work, weights, distinct, counted, .. } = slots;
        let Shape { intermediate, eps, .. } = self.shape;

        let input = distinct.map_or(x, |distinct| &distinct.x);
        let projections = Projections { input: self.qkv, output: self.output };
        let attention = self.attention.begin(projections, work.take_like(input)?, slots)?;
        let norm = RmsNorm { x: input, weight: &weights[self.input_norm], eps, out: attention.normed() };
        let (attended, of_context) = context.attend(self, slots, |qkv| {
            let Some(Distinct { slot_rows, .. }) = distinct else { return attention.enter(norm, qkv) };
            let table = &work.take(input.rows(), qkv.tensor.cols())?;
            attention.enter(norm, &table.into())?;
            work.run(Gather { table, indices: slot_rows, out: &qkv.tensor })
        })?;
        let wanted = counted.map(|counted| &counted.slots);
        let attended = work.gather(&attended, wanted)?;
        let between = work.take_like(out)?;
        attention.leave(Input::Ready(&attended), &work.gather(x, wanted)?, &between)?;

        let mlp =
            self.mlp.begin(Projections { input: self.gate_up, output: self.down }, work.take_like(out)?, slots)?;
        let precision = weights[self.gate_up].precision();
        let gate_up = work.output(work.take(out.rows(), 2 * intermediate)?, precision)?;
        mlp.enter(RmsNorm { x: &between, weight: &weights[self.mlp_norm], eps, out: mlp.normed() }, &gate_up)?;
        let activation = work.swiglu(&gate_up, precision)?;
        mlp.leave(activation.input(), &between, out)?;
        Ok(Saved { input: input.clone(), attention, of_context, attended, between, mlp, gate_up, activation })
    }

    /// Takes the gradient of the layer's output to that of its input, and adds to the gradients of the weights and of
    /// the context. Saved tensors are overwritten with their own gradients once nothing else needs them. If there is
    /// room for it to be `rounded`, the first rows of that have the gradient too, before and after.
    pub(super) fn backward(
        &self,
        saved: &Saved<'_, packed::Saved>,
        (d_out, rounded): (Tensor, Option<&Quantised>),
        context: &PackedContext,
        d_context: &Tensor,
        slots: Slots<'_>,
        gradients: &Gradients,
    ) -> Result<Tensor> {
        let Saved { input, attention, of_context, attended, between, mlp, gate_up, activation } = saved;
        let Slots { work, weights, distinct, counted, .. } = slots;
        let slot_rows = counted.map(|counted| &counted.slot_rows);
        let norm_backward = |x, id: PlainId, d_normed: Output, d_x, accumulate| {
            let weight = &weights[id];
            let d_weight = &gradients[id];
            let d_out = &d_normed.tensor;
            let op = RmsNormBackward { x, weight, eps: self.shape.eps, d_out, d_x, accumulate, d_weight };
            // What is not added to the residual stream's gradient goes no further.
            work.norm_backward(op, &d_normed, rounded.filter(|_| accumulate))
        };
        let of_d_out = rounded.map(|rounded| rounded.slice_rows(0..d_out.rows()));
        let d_residual = Input::computed(&d_out, of_d_out.as_ref());

        work.scope(|| {
            let precision = weights[self.gate_up].precision();
            let room = match activation {
                Computed::Native(activation) => activation.clone(),
                Computed::Fp8(_) => work.take(d_out.rows(), self.shape.intermediate)?,
            };
            let d_activation = &work.output(room, precision)?;
            let inside = || work.swiglu_backward(gate_up, d_activation, precision);
            let d_normed = mlp.backward(d_residual, (activation.input(), d_activation), &inside, gradients)?;
            norm_backward(between, self.mlp_norm, d_normed, &d_out, true)
        })?;

        // The embedding is frozen, so the first layer's input needs no gradient, only room for one.
        let d_x = if distinct.is_some() { work.take_like(input)? } else { work.gather(&d_out, slot_rows)? };
        work.scope(|| {
            let d_attended = &work.take_like(attended)?;
            let inside = || {
                let d_attended = &work.gather(d_attended, slot_rows)?;
                let d_qkv = context.attend_backward(self, of_context, d_attended, d_context, slots, gradients)?;
                if distinct.is_none() {
                    return Ok(Computed::Native(d_qkv));
                }
                let folded = work.take(input.rows(), d_qkv.cols())?;
                work.run(Fold { x: &d_qkv, out: &folded }).map(|()| Computed::Native(folded))
            };
            let d_normed = attention.backward(d_residual, (attended.into(), &d_attended.into()), &inside, gradients)?;
            norm_backward(input, self.input_norm, d_normed, &d_x, distinct.is_none())
        })?;
        Ok(d_x)
    }
}
