//! What follows the gated delta rule: a norm per head, times the SiLU of a gate.

use crate::cuda::{Grid, Module};
use crate::harness::{Case, ROUNDED, Suite};
use crate::{Dtype, Op, Operands, Result, Stream, Tensor, cpu};

/// `x = rmsnorm(x) * weight * silu(gate)` per head, in place.
#[derive(Clone, Copy)]
pub struct GatedNorm<'a> {
    /// Heads side by side.
    pub x: &'a Tensor,
    /// Like `x`.
    pub gate: &'a Tensor,
    /// One f32 row as wide as a head.
    pub weight: &'a Tensor,
    /// The norm's `eps`.
    pub eps: f32,
}

fn module(head: usize) -> Module {
    Module::new("gated_norm", include_str!("gated_norm.cu")).define("HEAD", head)
}

impl Op for GatedNorm<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        self.weight.expect("the gated norm's weight", 1, self.weight.cols(), Dtype::F32)?;
        self.x.expect("the heads normed", self.x.rows(), self.x.cols().next_multiple_of(self.weight.cols()), dtype)?;
        self.gate.expect_like("the norm's gate", self.x)
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default().update("x", self.x).read("gate", self.gate).read("weight", self.weight)
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        let Self { x, gate, weight, eps } = *self;
        stream.threads(|| {
            cpu::for_rows(x, |i, x: &mut [f32]| {
                for (head, gate) in x.chunks_mut(weight.cols()).zip(gate.row::<f32>(i).chunks(weight.cols())) {
                    let scale = cpu::inverse_rms(head, eps);
                    for (x, (weight, &gate)) in head.iter_mut().zip(weight.row::<f32>(0).iter().zip(gate)) {
                        *x *= scale * weight * gate * cpu::sigmoid(gate);
                    }
                }
            });
        })
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        let Self { x, gate, weight, eps } = *self;
        super::require_head("linear_value_head_dim", weight.cols(), &[64, 128, 256])?;
        let grid = Grid { blocks: [x.rows(), x.cols().div_ceil(256 * 8)], threads: 256, shared: 0 };
        // SAFETY: the shapes were validated, and the module is compiled for them.
        unsafe { stream.launch(&module(weight.cols()), "gated_norm", grid, &[x, gate, weight, &x.cols(), &eps]) }
    }
}

fn case(rows: usize, heads: usize) -> Case {
    Case::new(format!("gated_norm {rows} x {heads} heads of 128"), ROUNDED, move |harness| {
        let x = &harness.random(rows, heads * 128)?;
        let gate = &harness.random(rows, heads * 128)?;
        let weight = &harness.random_as(1, 128, Dtype::F32, 2.0)?;
        harness.measure(GatedNorm { x, gate, weight, eps: 0.1 })?;
        Ok(vec![x.clone()])
    })
}

pub(super) fn suite() -> Suite {
    Suite { checks: vec![case(9, 19)], benches: vec![case(4096, 48)], modules: vec![module(128)] }
}
