//! Large products on Hopper in a kernel of our own, with larger tiles than cuBLASLt's and a fused SwiGLU.
//!
//! Such products hold the GPU at its power limit, and the more of a result a cluster of blocks computes at once, the less
//! energy goes on fetching factors. In FP8 the sums are in FP16, which takes half the registers. The tuner's short bursts
//! would not show the gain, so sizes alone decide.

mod cases;
mod kernel;

pub(super) use cases::suite;
pub(super) use kernel::{Kernel, Way};

use super::{Fp8, Matmul, ScaledMatmul, SwiGlu};
use crate::{Dtype, Error, Op, OpCost, Operands, Result, Stream, Tensor};

/// A [`ScaledMatmul`] of factors whose rows are bounded, as [`BoundRows`](super::BoundRows) leaves them. A GPU may keep
/// its sums in FP16, which other factors could overflow.
#[derive(Clone, Copy)]
pub struct BoundedMatmul<'a>(ScaledMatmul<'a>);

/// A linear layer without a bias, then the [`SwiGlu`] of that. The layer's own result is unspecified.
#[derive(Clone, Copy)]
pub struct MatmulIntoSwiGlu<'a> {
    x: &'a Tensor,
    weight: &'a Tensor,
    next: SwiGlu<'a>,
}

impl<'a> BoundedMatmul<'a> {
    /// Both factors are in E4M3, and the result is in the activations' type.
    pub fn new(product: ScaledMatmul<'a>) -> Self {
        Self(product)
    }

    /// The kernel adds a term only where it lies.
    fn kernel(&self) -> Option<Kernel<'a>> {
        let ScaledMatmul { a, b, add, out, .. } = self.0;
        let way = add.map_or(Some(Way::Store), |(term, _)| term.is_same_view(out).then_some(Way::Add))?;
        Some(Kernel { a: a.into(), b: b.into(), way, out })
    }
}

impl Op for BoundedMatmul<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        if self.0.a.format != Fp8::E4m3 || self.0.out.dtype() != dtype {
            return Err(Error::Unsupported("a bounded product takes E4M3 to the activations' type".into()));
        }
        self.0.validate(dtype)
    }

    fn operands(&self) -> Operands<'_> {
        self.0.operands()
    }

    fn cost(&self) -> OpCost {
        self.0.cost()
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        // The sums here are in f32, so a factor that could overflow a GPU's would go unnoticed.
        let mut is_bounded = true;
        stream.threads(|| is_bounded = [self.0.a, self.0.b].into_iter().all(super::bound_rows::is_bounded))?;
        if !is_bounded {
            return Err(Error::Unsupported(
                "a factor's rows are too long for sums in FP16; run BoundRows on it".into(),
            ));
        }
        self.0.cpu(stream)
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        let has_run = self.kernel().map_or(Ok(false), |kernel| kernel.run_if_faster(stream))?;
        if has_run { Ok(()) } else { self.0.cuda(stream) }
    }
}

impl<'a> MatmulIntoSwiGlu<'a> {
    /// The input of `next` is room for `x weightᵀ`.
    pub fn new(x: &'a Tensor, weight: &'a Tensor, next: SwiGlu<'a>) -> Self {
        Self { x, weight, next }
    }

    fn product(&self) -> Matmul<'a> {
        Matmul::linear(self.x, self.weight, self.next.gate_up)
    }
}

impl Op for MatmulIntoSwiGlu<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        self.product().validate(dtype)?;
        self.next.validate(dtype)
    }

    fn operands(&self) -> Operands<'_> {
        let SwiGlu { gate_up, out } = self.next;
        Operands::default().read("x", self.x).read("weight", self.weight).write("gate_up", gate_up).write("out", out)
    }

    fn cost(&self) -> OpCost {
        self.product().cost()
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        self.product().cpu(stream)?;
        self.next.cpu(stream)
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        let kernel = Kernel { a: self.x.into(), b: self.weight.into(), way: Way::SwiGlu, out: self.next.out };
        if kernel.run_if_faster(stream)? {
            return Ok(());
        }
        self.product().cuda(stream)?;
        self.next.cuda(stream)
    }
}
