//! The MLP's gated activation, forward and backward.

use crate::cuda::{Grid, Module};
use crate::harness::{Case, ROUNDED, Suite};
use crate::{Dtype, Op, Operands, Result, Stream, Tensor, cpu};

/// `out = silu(gate) * up`.
#[derive(Clone, Copy)]
pub struct SwiGlu<'a> {
    /// Each row's gate, then its up projection.
    pub gate_up: &'a Tensor,
    /// Half as wide.
    pub out: &'a Tensor,
}

/// The gradient of [`SwiGlu`], in place.
#[derive(Clone, Copy)]
pub struct SwiGluBackward<'a> {
    /// The forward pass's input, which becomes its gradient.
    pub gate_up: &'a Tensor,
    /// The gradient of its output.
    pub d_out: &'a Tensor,
}

fn module() -> Module {
    Module::new("swiglu", include_str!("swiglu.cu"))
}

fn launch(stream: &Stream, function: &'static str, gate_up: &Tensor, half: &Tensor) -> Result<()> {
    super::require_vectors(half.cols())?;
    let grid = Grid { blocks: [half.rows(), half.cols().div_ceil(256 * 8)], threads: 256, shared: 0 };
    // SAFETY: both kernels take these arguments, whose shapes were validated.
    unsafe { stream.launch(&module(), function, grid, &[gate_up, half, &half.cols()]) }
}

impl Op for SwiGlu<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        self.gate_up.expect("gate and up", self.out.rows(), 2 * self.out.cols(), dtype)?;
        self.out.expect("the MLP's activation", self.out.rows(), self.out.cols(), dtype)
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default().read("gate_up", self.gate_up).write("out", self.out)
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        stream.threads(|| {
            cpu::for_rows(self.out, |i, out: &mut [f32]| {
                let (gate, up) = self.gate_up.row::<f32>(i).split_at(out.len());
                for (out, (&gate, up)) in out.iter_mut().zip(gate.iter().zip(up)) {
                    *out = gate * cpu::sigmoid(gate) * up;
                }
            });
        })
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        launch(stream, "forward", self.gate_up, self.out)
    }
}

impl Op for SwiGluBackward<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        SwiGlu { gate_up: self.gate_up, out: self.d_out }.validate(dtype)
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default().update("gate_up", self.gate_up).read("d_out", self.d_out)
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        stream.threads(|| {
            cpu::for_rows(self.gate_up, |i, gate_up: &mut [f32]| {
                let (gate, up) = gate_up.split_at_mut(self.d_out.cols());
                for ((gate, up), d) in gate.iter_mut().zip(up).zip(self.d_out.row::<f32>(i)) {
                    let s = cpu::sigmoid(*gate);
                    (*gate, *up) = (d * *up * s * (1.0 + *gate * (1.0 - s)), d * *gate * s);
                }
            });
        })
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        launch(stream, "backward", self.gate_up, self.d_out)
    }
}

fn cases(rows: usize, width: usize) -> Vec<Case> {
    let forward = Case::new(format!("swiglu {rows} x {width}"), ROUNDED, move |harness| {
        let gate_up = harness.random(rows, 2 * width)?;
        let out = harness.output(rows, width)?;
        harness.measure(SwiGlu { gate_up: &gate_up, out: &out })?;
        Ok(vec![out])
    });
    let backward = Case::new(format!("swiglu backward {rows} x {width}"), ROUNDED, move |harness| {
        let gate_up = harness.random(rows, 2 * width)?;
        let d_out = harness.random(rows, width)?;
        harness.measure(SwiGluBackward { gate_up: &gate_up, d_out: &d_out })?;
        Ok(vec![gate_up])
    });
    vec![forward, backward]
}

pub(super) fn suite() -> Suite {
    Suite { checks: cases(33, 2056), benches: cases(8192, 12288), modules: vec![module()] }
}
