//! What all drafter architectures share: the context from the target's features, and the layers over a block's slots.

mod block_conv;
mod cached;
mod layer;
mod packed;
mod sublayer;

pub(crate) use block_conv::BlockConvolutions;
pub(crate) use cached::CachedContext;
use dflash_kernels::Tensor;
use dflash_kernels::ops::{Fill, Fp8, RmsNorm, RmsNormBackward};
pub(crate) use layer::{Counted, Distinct, Mask};
use layer::{Layer, Saved};
pub(crate) use packed::PackedContext;
pub(crate) use sublayer::{Pointwise, Sublayer};

use super::parameters::{Gradients, Init, MatrixId, ParameterTable, PlainId, Weights};
use crate::workspace::{Computed, Input, Output, Workspace};
use crate::{Precision, Result, Shape};

/// The context's keys and values, as a pass has them: computed from its rows, or in a KV cache.
pub(crate) trait Context {
    /// What attention leaves for the backward pass.
    type Saved;

    /// The slots' attention over the context and their own blocks. `project` writes their queries, keys and values.
    /// Where inputs repeat it gathers them, and cannot leave out their scales.
    fn attend(
        &self,
        layer: &Layer,
        slots: Slots<'_>,
        project: impl FnOnce(&Output) -> Result<()>,
    ) -> Result<(Tensor, Self::Saved)>;
}

/// The slots of one pass, with what they are computed by.
#[derive(Clone, Copy)]
pub(crate) struct Slots<'a> {
    pub(crate) work: Workspace<'a>,
    pub(crate) weights: &'a Weights,
    /// Each slot's place in its block.
    pub(crate) places: &'a Tensor,
    /// Set where the first layer's inputs are known to repeat.
    pub(crate) distinct: Option<&'a Distinct>,
    /// Set where only some slots are wanted in the end.
    pub(crate) counted: Option<&'a Counted>,
}

pub(crate) struct Backbone {
    shape: Shape,
    pub(super) fc: MatrixId,
    hidden_norm: PlainId,
    pub(super) layers: Vec<Layer>,
    pub(super) norm: PlainId,
}

/// A forward pass's result.
pub(crate) struct Forward<'a, S> {
    /// The wanted slots after the final norm.
    pub(crate) normed: Tensor,
    before_norm: Tensor,
    layers: Vec<Saved<'a, S>>,
}

/// The context `hidden_norm(fc(features))`, with what its backward pass needs.
pub(crate) struct ContextStates {
    features: Computed,
    projected: Tensor,
    normed: Tensor,
    /// The same as the layers' projections take it.
    context: Computed,
}

impl Backbone {
    /// The one parameter whose input is not normed.
    pub(crate) const FC: &str = "fc.weight";

    /// Declares a layer for each mask. `sublayer` declares what an architecture puts around the module of a name.
    pub(crate) fn declare(
        table: &mut ParameterTable,
        shape: Shape,
        taps: usize,
        masks: impl Iterator<Item = Mask>,
        sublayer: impl Fn(&mut ParameterTable, &str) -> Box<dyn Sublayer>,
    ) -> Self {
        let hidden = shape.hidden;
        Self {
            shape,
            fc: table.matrix(Self::FC.into(), [hidden, taps * hidden], Init::Normal),
            hidden_norm: table.norm("", "hidden_norm", hidden),
            layers: masks.enumerate().map(|(n, mask)| Layer::declare(table, n, shape, mask, &sublayer)).collect(),
            norm: table.norm("", "norm", hidden),
        }
    }

    /// Where each layer starts in the flat row.
    pub(crate) fn layer_starts(&self) -> impl Iterator<Item = usize> {
        self.layers.iter().map(|layer| layer.start)
    }

    /// The context of tokens with these taps.
    fn context(&self, features: &Tensor, weights: &Weights, work: Workspace<'_>) -> Result<ContextStates> {
        let projected = work.take(features.rows(), self.shape.hidden)?;
        let normed = work.take_like(&projected)?;
        let precision = weights[self.fc].precision();
        let features = work.keep(features.into(), precision)?;
        work.fused_linear(features.input(), true, &weights[self.fc], None, &projected)?;
        let norm = RmsNorm { x: &projected, weight: &weights[self.hidden_norm], eps: self.shape.eps, out: &normed };
        let context = work.compute_for(Input::RmsNorm(norm), precision)?;
        let context = context.map_or_else(|| Computed::Native(normed.clone()), Computed::Fp8);
        Ok(ContextStates { features, projected, normed, context })
    }

    /// Takes the slots' embeddings `x` through the layers. Unless it `saves` for a backward pass, `x` is overwritten.
    pub(crate) fn forward<'a, C: Context>(
        &'a self,
        mut x: Tensor,
        context: &C,
        slots: Slots<'a>,
        saves: bool,
    ) -> Result<Forward<'a, C::Saved>> {
        let Slots { work, weights, .. } = slots;
        let mut layers = Vec::new();
        for layer in &self.layers {
            let own = self.slots_of(layer, slots);
            let rows = own.counted.map_or(x.rows(), |counted| counted.slots.rows());
            let out = if saves || own.counted.is_some() { work.take(rows, x.cols())? } else { x.clone() };
            let forward = || layer.forward(&x, &out, context, own);
            if saves {
                layers.push(forward()?);
            } else {
                work.scope(forward)?;
            }
            x = out;
        }
        let before_norm = work.gather(&x, self.counted_at_end(slots).map(|counted| &counted.slots))?;
        let normed = work.take_like(&before_norm)?;
        work.run(RmsNorm { x: &before_norm, weight: &weights[self.norm], eps: self.shape.eps, out: &normed })?;
        Ok(Forward { normed, before_norm, layers })
    }

    /// Adds to the gradients, given that of the normed slots and perhaps a first one of the context. `layer_done` is
    /// called with each layer's number, from the last, when its gradients have all that this pass adds.
    pub(crate) fn backward(
        &self,
        forward: &Forward<'_, packed::Saved>,
        (d_normed, d_context): (&Tensor, Option<Tensor>),
        context: &PackedContext,
        slots: Slots<'_>,
        gradients: &Gradients,
        layer_done: &mut dyn FnMut(usize) -> Result<()>,
    ) -> Result<()> {
        let Slots { work, weights, .. } = slots;
        let norm_backward = |x, id: PlainId, d_out, d_x, rounded| {
            let weight = &weights[id];
            let d_weight = &gradients[id];
            let op = RmsNormBackward { x, weight, eps: self.shape.eps, d_out, d_x, accumulate: false, d_weight };
            work.norm_backward(op, &d_out.into(), rounded)
        };
        // Where products take the residual stream's gradient as it is, the norms that make it round it too.
        let rounds = weights[self.fc].precision() == Precision::Fp8 && self.layers.iter().all(Layer::is_pointwise);
        let of_slots = &Tensor::phantom(slots.places.rows(), self.shape.hidden, d_normed.dtype());
        let rounded = rounds.then(|| work.fp8_room(of_slots, false, Fp8::E4m3)).transpose()?;
        // The normed slots have served, and make room for the gradient before their norm.
        norm_backward(&forward.before_norm, self.norm, d_normed, &forward.normed, rounded.as_ref())?;
        let ContextStates { features, projected, normed, .. } = &context.states;
        let zeros = || work.take_like(normed).and_then(|zeros| work.run(Fill::constant(&zeros, 0.0)).map(|()| zeros));
        let d_context = d_context.map_or_else(zeros, Ok)?;
        let mut d_x = work.gather(&forward.normed, self.counted_at_end(slots).map(|counted| &counted.slot_rows))?;
        for (layer, saved) in self.layers.iter().zip(&forward.layers).rev() {
            d_x = layer.backward(
                saved,
                (d_x, rounded.as_ref()),
                context,
                &d_context,
                self.slots_of(layer, slots),
                gradients,
            )?;
            layer_done(layer.number)?;
        }
        // The context has served, and makes room for the gradient of `fc`'s output.
        norm_backward(projected, self.hidden_norm, &d_context, normed, None)?;
        work.weight_gradient(normed, features.input(), &weights[self.fc], &gradients[self.fc])
    }

    /// The short cuts that a layer can take. One that mixes neighbouring slots needs them all, each on its own.
    fn slots_of<'a>(&self, layer: &Layer, slots: Slots<'a>) -> Slots<'a> {
        Slots {
            distinct: slots.distinct.filter(|_| layer.is_pointwise() && layer.number == 0),
            counted: slots.counted.filter(|_| layer.is_pointwise() && layer.number + 1 == self.layers.len()),
            ..slots
        }
    }

    /// The wanted slots, if the last layer has left the others in.
    fn counted_at_end<'a>(&self, slots: Slots<'a>) -> Option<&'a Counted> {
        slots.counted.filter(|_| self.layers.last().is_none_or(|last| !last.is_pointwise()))
    }
}
