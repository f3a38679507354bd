//! Any gated activation of two tensors, forward only.

use super::Activation;
use crate::cuda::Module;
use crate::harness::{Case, ROUNDED, Suite};
use crate::{Dtype, Op, Operands, Result, Stream, Tensor, cpu};

/// `out = activation(gate, up)`.
#[derive(Clone, Copy)]
pub struct Glu<'a> {
    activation: Activation,
    gate: &'a Tensor,
    up: &'a Tensor,
    out: &'a Tensor,
}

impl<'a> Glu<'a> {
    /// The three tensors are alike.
    pub fn new(activation: Activation, gate: &'a Tensor, up: &'a Tensor, out: &'a Tensor) -> Self {
        Self { activation, gate, up, out }
    }
}

fn module(activation: Activation) -> Module {
    let source = concat!(include_str!("../activation.cuh"), include_str!("glu.cu"));
    Module::new("glu", source).define("ACTIVATION", activation.code())
}

impl Op for Glu<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        let Self { gate, up, out, .. } = *self;
        [gate, up, out].iter().try_for_each(|x| x.expect("an activation's tensors", out.rows(), out.cols(), dtype))
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default().read("gate", self.gate).read("up", self.up).write("out", self.out)
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        let Self { activation, gate, up, out } = *self;
        stream.threads(|| {
            cpu::for_rows(out, |i, out: &mut [f32]| {
                let inputs = gate.row(i).iter().zip(up.row(i));
                out.iter_mut().zip(inputs).for_each(|(out, (&gate, &up))| *out = activation.apply(gate, up));
            })
        })
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        let Self { activation, gate, up, out } = *self;
        let grid = super::by_vectors(out)?;
        // SAFETY: the shapes were validated.
        unsafe { stream.launch(&module(activation), "glu", grid, &[gate, up, &activation.limit(), out, &out.cols()]) }
    }
}

pub(super) fn suite() -> Suite {
    let gelu = Case::new("glu with GELU", ROUNDED, |harness| {
        let out = harness.output(9, 2112)?;
        let [gate, up] = &harness.random(9, 2 * 2112)?.split([2112; 2]);
        harness.measure(Glu::new(Activation::GeGlu, gate, up, &out)).map(|()| vec![out.clone()])
    });
    Suite { checks: vec![gelu], benches: vec![], modules: vec![module(Activation::GeGlu)] }
}
