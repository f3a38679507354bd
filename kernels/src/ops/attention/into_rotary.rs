//! Attention's backward pass, fused with that of its queries' RoPE and norm.

use super::{FlashAttentionBackward, gradient};
use crate::cuda::{Argument, Module};
use crate::ops::scaled_matmul::TakesScales;
use crate::ops::{ProductScales, RotaryBackward};
use crate::{Dtype, Op, OpCost, Operands, Result, Stream, Tensor};

/// A [`FlashAttentionBackward`], then the [`RotaryBackward`] of its queries' gradient, which a GPU takes straight from
/// its f32 sums.
#[derive(Clone, Copy)]
pub struct AttentionIntoRotaryBackward<'a> {
    attention: FlashAttentionBackward<'a>,
    next: RotaryBackward<'a>,
}

/// Sums lie in another order if Hopper's kernel has made them.
pub(super) fn module(head_dim: usize, is_hopper: bool, has_scales: bool) -> Module {
    let source =
        concat!(include_str!("../../cuda/tiles.cuh"), include_str!("sums.cuh"), include_str!("into_rotary.cu"));
    let module = Module::new("attention gradients into RoPE", source).define("WGMMA", is_hopper.into());
    module.define("HEAD", head_dim).define("GROUP", 1).define("SCALED", has_scales.into())
}

impl<'a> AttentionIntoRotaryBackward<'a> {
    /// There is one if `next` takes the queries' gradient, and rotates whole heads.
    pub fn new(attention: FlashAttentionBackward<'a>, next: RotaryBackward<'a>) -> Option<Self> {
        let is_whole = [next.weight.cols(), next.angles.cols()] == [attention.forward.head_dim; 2];
        (is_whole && next.gradient.is_same_view(attention.d_q)).then_some(Self { attention, next })
    }

    fn launch(&self, scales: Option<&ProductScales>, stream: &Stream) -> Result<()> {
        let RotaryBackward { x, weight, ref eps, angles, gradient, d_weight } = self.next;
        let forward = &self.attention.forward;
        let heads = x.cols() / forward.head_dim;
        let [of_rows, of_cols] = &ProductScales::arguments(scales);
        let grid = crate::ops::resident(stream, heads * x.rows().div_ceil(super::jobs::STEP), 2, 128);
        gradient::launch_with(&self.attention, stream, |sums, variant| {
            let args: [&dyn Argument; _] =
                [sums, &x.rows(), &heads, &forward.scale, x, of_rows, of_cols, weight, angles, eps, gradient, d_weight];
            let module = &module(forward.head_dim, variant == gradient::Variant::Hopper, scales.is_some());
            // SAFETY: the shapes were validated, and the sums have whole tiles.
            unsafe { stream.launch(module, "finish_rotated_queries", grid, &args) }
        })
    }
}

impl Op for AttentionIntoRotaryBackward<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        self.attention.validate(dtype)?;
        self.next.validate(dtype)
    }

    fn operands(&self) -> Operands<'_> {
        let RotaryBackward { x, weight, angles, d_weight, .. } = self.next;
        let operands = self.attention.operands().read("x", x).read("weight", weight).read("angles", angles);
        operands.update("d_weight", d_weight)
    }

    fn cost(&self) -> OpCost {
        self.attention.cost()
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        self.attention.cpu(stream)?;
        self.next.cpu(stream)
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        self.launch(None, stream)
    }
}

impl TakesScales<1> for AttentionIntoRotaryBackward<'_> {
    fn products(&self) -> [&Tensor; 1] {
        [self.next.x]
    }

    fn launch_with(&self, [scales]: [&ProductScales; 1], stream: &Stream) -> Result<()> {
        self.launch(Some(scales), stream)
    }
}
