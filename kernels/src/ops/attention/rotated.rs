//! Attention in INT8, fused with the norms and RoPE of its queries and keys.

use super::{FlashAttention, cuda};
use crate::ops::scaled_matmul::TakesScales;
use crate::ops::{ProductScales, Rotary};
use crate::{Dtype, Error, Op, OpCost, Operands, Result, Stream, Tensor};

/// The [`Rotary`] of the queries and that of the keys, each in place, then the [`FlashAttention`] that reads them. A GPU
/// rotates heads as it rounds them, so what queries and keys hold afterwards is unspecified.
#[derive(Clone, Copy)]
pub struct RotaryIntoAttention<'a> {
    rotaries: [Rotary<'a>; 2],
    next: FlashAttention<'a>,
}

/// What the kernels in INT8 are to do to their inputs first.
#[derive(Clone, Copy, Default)]
pub(super) struct Unready<'a> {
    /// Of queries and keys.
    pub(super) rotaries: Option<&'a [Rotary<'a>; 2]>,
    /// Those that queries, keys and values lack.
    pub(super) scales: Option<[&'a ProductScales; 3]>,
}

impl<'a> RotaryIntoAttention<'a> {
    /// There is one if attention is in INT8, and whole heads of its own queries and keys are rotated.
    pub fn new(rotaries: [Rotary<'a>; 2], next: FlashAttention<'a>) -> Option<Self> {
        let fits = |(rotary, x): (&Rotary<'_>, &Tensor)| {
            [rotary.head_dim, rotary.angles.cols()] == [next.head_dim; 2]
                && [rotary.x, rotary.out].iter().all(|own| own.is_same_view(x))
        };
        (next.is_int8 && rotaries.iter().zip([next.q, next.k]).all(fits)).then_some(Self { rotaries, next })
    }
}

impl Op for RotaryIntoAttention<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        if self.next.logsumexps.is_some() {
            return Err(Error::Unsupported("attention that is fused with RoPE has no backward pass".into()));
        }
        self.rotaries.iter().try_for_each(|rotary| rotary.validate(dtype))?;
        self.next.validate(dtype)
    }

    fn operands(&self) -> Operands<'_> {
        let inputs = Operands::default().update("q", self.next.q).update("k", self.next.k);
        self.rotaries.iter().fold(self.next.other_operands(inputs), |operands, rotary| {
            operands.read("weight", rotary.weight).read("angles", rotary.angles)
        })
    }

    fn cost(&self) -> OpCost {
        self.next.cost()
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        self.rotaries.iter().try_for_each(|rotary| rotary.cpu(stream))?;
        self.next.cpu(stream)
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        cuda::forward(&self.next, Unready { rotaries: Some(&self.rotaries), scales: None }, stream)
    }
}

impl TakesScales<3> for RotaryIntoAttention<'_> {
    fn products(&self) -> [&Tensor; 3] {
        [self.next.q, self.next.k, self.next.v]
    }

    fn launch_with(&self, scales: [&ProductScales; 3], stream: &Stream) -> Result<()> {
        cuda::forward(&self.next, Unready { rotaries: Some(&self.rotaries), scales: Some(scales) }, stream)
    }
}
