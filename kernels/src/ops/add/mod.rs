//! Adds a vector to each row: a bias, or another replica's gradients.

use crate::cuda::Module;
use crate::harness::{Case, ROUNDED, Suite};
use crate::{Dtype, Op, Operands, Result, Stream, Tensor, cpu};

/// `out[i] += x` for every row `i`.
#[derive(Clone, Copy)]
pub struct Add<'a> {
    /// One f32 row.
    pub x: &'a Tensor,
    /// A float tensor as wide.
    pub out: &'a Tensor,
}

fn module() -> Module {
    Module::new("add", include_str!("add.cu"))
}

impl Op for Add<'_> {
    fn validate(&self, _: Dtype) -> Result<()> {
        self.x.expect("the vector added", 1, self.out.cols(), Dtype::F32)
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default().read("x", self.x).update("out", self.out)
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        stream.threads(|| cpu::for_rows(self.out, |_, out| cpu::add_scaled(out, 1.0, self.x.row(0))))
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        let Self { x, out } = *self;
        if out.is_in_vectors() {
            // SAFETY: the shapes were validated, and the rows are aligned.
            return unsafe { stream.launch(&module(), "add_vectors", super::by_vectors(out)?, &[x, out, &out.cols()]) };
        }
        let is_bf16 = usize::from(out.dtype() == Dtype::Bf16);
        // SAFETY: the shapes were validated.
        unsafe {
            stream.launch(&module(), "add", super::spread(out.count()), &[x, out, &is_bf16, &out.rows(), &out.cols()])
        }
    }
}

pub(super) fn suite() -> Suite {
    let bias = Case::new("add", ROUNDED, |harness| {
        let x = harness.random_as(1, 72, Dtype::F32, 1.0)?;
        let out = harness.random(9, 72)?;
        harness.stream.run(Add { x: &x, out: &out })?;
        harness.stream.run(Add { x: &x.slice_cols(0..5), out: &out.slice_cols(3..8) })?;
        Ok(vec![out])
    });
    Suite { checks: vec![bias], benches: vec![], modules: vec![module()] }
}
