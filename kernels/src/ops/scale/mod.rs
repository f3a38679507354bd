//! Multiplies by a constant: an embedding, or the hidden state before the LM head.

use crate::cuda::Module;
use crate::harness::{Case, ROUNDED, Suite};
use crate::{Dtype, Op, Operands, Result, Stream, Tensor, cpu};

/// `x *= factor`.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Scale<'a> {
    /// In f32, or in the activations' type.
    pub x: &'a Tensor,
    /// The constant.
    pub factor: f32,
}

impl<'a> Scale<'a> {
    /// Scales `x` in place.
    pub fn new(x: &'a Tensor, factor: f32) -> Self {
        Self { x, factor }
    }
}

fn module() -> Module {
    Module::new("scale", include_str!("scale.cu"))
}

impl Op for Scale<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        let dtype = if self.x.dtype() == Dtype::F32 { Dtype::F32 } else { dtype };
        self.x.expect("the tensor scaled", self.x.rows(), self.x.cols(), dtype)
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default().update("x", self.x)
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        stream.threads(|| cpu::for_rows(self.x, |_, row: &mut [f32]| row.iter_mut().for_each(|x| *x *= self.factor)))
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        let Self { x, factor } = *self;
        let is_bf16 = usize::from(x.dtype() == Dtype::Bf16);
        let grid = super::spread(x.count());
        // SAFETY: the kernel stays within `rows` x `cols` elements of the stated type.
        unsafe { stream.launch(&module(), "scale", grid, &[x, &is_bf16, &x.rows(), &x.cols(), &factor]) }
    }
}

pub(super) fn suite() -> Suite {
    let both_types = Case::new("scale", ROUNDED, |harness| {
        let tensors = vec![harness.random(9, 72)?, harness.random_as(1, 1001, Dtype::F32, 1.0)?];
        tensors.iter().try_for_each(|x| harness.stream.run(Scale::new(x, 0.22)))?;
        Ok(tensors)
    });
    Suite { checks: vec![both_types], benches: vec![], modules: vec![module()] }
}
