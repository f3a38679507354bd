//! The context in training: the packed rows of a pass, projected anew in each layer, with the gradient's way back.
//!
//! Tensors with a row per key hold the context's tokens first and then the slots.

use dflash_kernels::ops::{FlashAttention, FlashAttentionBackward, RotaryBackward, Visibility};
use dflash_kernels::{Dtype, Tensor};

use super::{Backbone, Context, ContextStates, Layer, Mask, Slots};
use crate::drafter::blocks::Pass;
use crate::drafter::parameters::{Gradients, Weights};
use crate::layers::Frequencies;
use crate::workspace::{Output, Workspace};
use crate::{Result, Shape};

pub(crate) struct PackedContext {
    pub(super) states: ContextStates,
    /// A row per key.
    angles: Tensor,
    /// For each mask that a layer has.
    visibility: Vec<(Mask, Visibility)>,
}

/// What attention leaves for its backward pass.
pub(crate) struct Saved {
    /// Queries and keys before their norms and RoPE, and after.
    unrotated: [Output; 2],
    rotated: [Tensor; 2],
    v: Tensor,
    out: Tensor,
    logsumexps: Tensor,
    is_int8: bool,
}

/// One tensor of queries, keys and values with a row per key, in the parts that attention works on.
struct Qkv {
    /// The slots' queries, keys and values.
    of_slots: Tensor,
    /// The context's keys and values. It has no queries.
    of_context: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
}

impl PackedContext {
    /// Computes the context from the taps of the pass's own tokens, and uploads what each slot sees.
    pub(crate) fn new(
        backbone: &Backbone,
        pass: &Pass,
        taps: &Tensor,
        frequencies: &Frequencies,
        weights: &Weights,
        work: Workspace<'_>,
    ) -> Result<Self> {
        let states = backbone.context(taps, weights, work)?;
        let angles = frequencies.angles(&work.column(&pass.positions)?, work)?;
        let mut visibility = Vec::<(Mask, _)>::new();
        for &Layer { mask, .. } in &backbone.layers {
            if visibility.iter().all(|(known, _)| *known != mask) {
                let spans = pass.spans(mask.window, mask.causal);
                visibility.push((mask, Visibility::new(work.stream, work.arena, &spans, angles.rows())?));
            }
        }
        Ok(Self { states, angles, visibility })
    }

    /// A row for each of the context's tokens.
    pub(crate) fn normed(&self) -> &Tensor {
        &self.states.normed
    }

    fn take_qkv(&self, shape: &Shape, work: Workspace<'_>) -> Result<Qkv> {
        let (q_width, kv_width) = shape.attention_widths();
        let all = work.take(self.angles.rows(), q_width + 2 * kv_width)?;
        let tokens = self.states.normed.rows();
        let [q, k, v] = all.split([q_width, kv_width, kv_width]);
        Ok(Qkv {
            of_slots: all.slice_rows(tokens..all.rows()),
            of_context: all.slice_rows(0..tokens).slice_cols(q_width..all.cols()),
            q: q.slice_rows(tokens..all.rows()),
            k,
            v,
        })
    }

    /// The angles for a tensor with a row per key, or per slot.
    fn angles_of(&self, x: &Tensor) -> Tensor {
        self.angles.slice_rows(self.angles.rows() - x.rows()..self.angles.rows())
    }

    fn attention<'t>(&'t self, layer: &Layer, saved: &'t Saved) -> FlashAttention<'t> {
        let Saved { rotated: [q, k], v, out, logsumexps, is_int8, .. } = saved;
        let (_, visibility) =
            self.visibility.iter().find(|(mask, _)| *mask == layer.mask).expect("every layer's mask was uploaded");
        FlashAttention::new([q, k, v], layer.shape.head_dim, visibility, out).saving(logsumexps).in_int8(*is_int8)
    }

    /// From the gradient of attention's result to that of the slots' queries, keys and values. The context's share is
    /// added to `d_context` and to the weights' gradients.
    pub(super) fn attend_backward(
        &self,
        layer: &Layer,
        saved: &Saved,
        d_out: &Tensor,
        d_context: &Tensor,
        Slots { work, weights, .. }: Slots<'_>,
        gradients: &Gradients,
    ) -> Result<Tensor> {
        let d = self.take_qkv(&layer.shape, work)?;
        let offsets = &work.take_like(&saved.logsumexps)?;
        let forward = self.attention(layer, saved);
        let angles = [&d.q, &d.k].map(|gradient| self.angles_of(gradient));
        let rotaries = [(0, layer.q_norm, &d.q), (1, layer.k_norm, &d.k)].map(|(n, norm, gradient)| RotaryBackward {
            x: &saved.unrotated[n].tensor,
            weight: &weights[norm],
            eps: layer.shape.eps,
            angles: &angles[n],
            gradient,
            d_weight: &gradients[norm],
        });
        let attention = FlashAttentionBackward::new(forward, d_out, offsets, [&d.q, &d.k, &d.v]);
        work.attend_and_rotate_backward(attention, rotaries, &saved.unrotated)?;
        let weight = weights[layer.qkv].slice(layer.kv_rows());
        let d_weight = gradients[layer.qkv].slice_rows(layer.kv_rows());
        work.linear_backward(
            &d.of_context,
            self.states.context.input(),
            (&weight, &d_weight),
            Some(d_context),
            d_context,
        )?;
        Ok(d.of_slots)
    }
}

impl Context for PackedContext {
    type Saved = Saved;

    fn attend(
        &self,
        layer: &Layer,
        Slots { work, weights, distinct, .. }: Slots<'_>,
        project: impl FnOnce(&Output) -> Result<()>,
    ) -> Result<(Tensor, Saved)> {
        let Shape { heads, kv_heads, .. } = layer.shape;
        let projected = self.take_qkv(&layer.shape, work)?;
        let of_slots = match distinct {
            Some(_) => (&projected.of_slots).into(),
            None => work.output(projected.of_slots.clone(), weights[layer.qkv].precision())?,
        };
        project(&of_slots)?;
        of_slots.slice_cols(layer.kv_rows()).rescale(work)?;
        let unrotated = [of_slots.slice_cols(0..projected.q.cols()), (&projected.k).into()];
        let of_keys = &weights[layer.qkv].slice(layer.kv_rows());
        work.fused_linear(self.states.context.input(), true, of_keys, None, &projected.of_context)?;
        let rotated = [work.take_like(&projected.q)?, work.take_like(&projected.k)?];
        for ((x, norm), out) in unrotated.iter().zip([layer.q_norm, layer.k_norm]).zip(&rotated) {
            x.read_by(layer.rope(norm, weights, [&x.tensor, &self.angles_of(out), out]), work)?;
        }
        let out = work.take_like(&projected.q)?;
        let logsumexps = work.take_as(kv_heads, out.rows() * heads / kv_heads, Dtype::F32)?;
        let is_int8 = work.attends_in_int8(of_keys.precision());
        let saved = Saved { unrotated, rotated, v: projected.v, out, logsumexps, is_int8 };
        work.attend(self.attention(layer, &saved))?;
        Ok((saved.out.clone(), saved))
    }
}
