//! Logit soft-capping.

use crate::cuda::Module;
use crate::harness::{Case, ROUNDED, Suite};
use crate::{Dtype, Op, Operands, Result, Stream, Tensor, cpu};

/// `x = cap tanh(x / cap)`.
#[derive(Clone, Copy)]
pub struct SoftCap<'a> {
    x: &'a Tensor,
    cap: f32,
}

impl<'a> SoftCap<'a> {
    /// Caps `x` in place.
    pub fn new(x: &'a Tensor, cap: f32) -> Self {
        Self { x, cap }
    }
}

fn module() -> Module {
    Module::new("soft_cap", include_str!("soft_cap.cu"))
}

impl Op for SoftCap<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        self.x.expect("the logits capped", self.x.rows(), self.x.cols(), dtype)
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default().update("x", self.x)
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        let Self { x, cap } = *self;
        stream.threads(|| {
            cpu::for_rows(x, |_, row: &mut [f32]| row.iter_mut().for_each(|x| *x = cap * (*x / cap).tanh()))
        })
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        let Self { x, cap } = *self;
        // SAFETY: the shape was validated.
        unsafe { stream.launch(&module(), "soft_cap", super::by_vectors(x)?, &[x, &x.cols(), &cap]) }
    }
}

pub(super) fn suite() -> Suite {
    let case = Case::new("soft cap", ROUNDED, |harness| {
        let x = harness.random(9, 3000)?;
        harness.measure(SoftCap::new(&x, 0.8)).map(|()| vec![x.clone()])
    });
    Suite { checks: vec![case], benches: vec![], modules: vec![module()] }
}
