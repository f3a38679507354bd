//! A bias followed by SiLU, forward and backward.

use crate::cuda::{Argument, Module};
use crate::harness::{Case, ROUNDED, Suite};
use crate::{Dtype, Op, Operands, Result, Stream, Tensor, cpu};

/// `out = silu(x + bias)`, or its gradient.
#[derive(Clone, Copy)]
pub struct BiasSilu<'a> {
    x: &'a Tensor,
    bias: &'a Tensor,
    out: &'a Tensor,
    is_backward: bool,
}

impl<'a> BiasSilu<'a> {
    /// `bias` is one f32 row.
    pub fn forward(x: &'a Tensor, bias: &'a Tensor, out: &'a Tensor) -> Self {
        Self { x, bias, out, is_backward: false }
    }

    /// Turns the gradient of the output into that of `x`.
    pub fn backward(x: &'a Tensor, bias: &'a Tensor, gradient: &'a Tensor) -> Self {
        Self { x, bias, out: gradient, is_backward: true }
    }
}

fn module() -> Module {
    Module::new("silu", include_str!("silu.cu"))
}

#[inline(always)]
pub(super) fn slope_of_silu(x: f32) -> f32 {
    let gate = cpu::sigmoid(x);
    gate * (1.0 + x * (1.0 - gate))
}

impl Op for BiasSilu<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        self.x.expect("SiLU's input", self.x.rows(), self.x.cols(), dtype)?;
        self.bias.expect("the bias before SiLU", 1, self.x.cols(), Dtype::F32)?;
        self.out.expect_like("SiLU's output", self.x)
    }

    fn operands(&self) -> Operands<'_> {
        let inputs = Operands::default().read("x", self.x).read("bias", self.bias);
        if self.is_backward { inputs.update("gradient", self.out) } else { inputs.write("out", self.out) }
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        stream.threads(|| {
            cpu::for_rows(self.out, |row, out: &mut [f32]| {
                let inputs = self.x.row::<f32>(row).iter().zip(self.bias.row::<f32>(0)).map(|(x, bias)| x + bias);
                match self.is_backward {
                    true => out.iter_mut().zip(inputs).for_each(|(out, x)| *out *= slope_of_silu(x)),
                    false => out.iter_mut().zip(inputs).for_each(|(out, x)| *out = x * cpu::sigmoid(x)),
                }
            });
        })
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        let Self { x, bias, out, is_backward } = *self;
        let args: [&dyn Argument; _] = [x, bias, out, &x.cols(), &usize::from(is_backward)];
        // SAFETY: the shapes were validated.
        unsafe { stream.launch(&module(), "silu", super::by_vectors(out)?, &args) }
    }
}

pub(super) fn suite() -> Suite {
    let case = Case::new("bias and silu", ROUNDED, |harness| {
        let x = &harness.random(9, 1096)?;
        let bias = &harness.random_as(1, 1096, Dtype::F32, 1.0)?;
        let out = harness.output(9, 1096)?;
        let gradient = harness.random(9, 1096)?;
        harness.stream.run(BiasSilu::forward(x, bias, &out))?;
        harness.stream.run(BiasSilu::backward(x, bias, &gradient)).map(|()| vec![out, gradient])
    });
    Suite { checks: vec![case], benches: vec![], modules: vec![module()] }
}
