//! One step of a moving average.

use crate::cuda::Module;
use crate::harness::{Case, PRECISE, Suite};
use crate::{Dtype, Op, Operands, Result, Stream, Tensor, cpu};

/// `out = (1 - share) * out + share * x`.
#[derive(Clone, Copy)]
pub struct Lerp<'a> {
    x: &'a Tensor,
    share: f32,
    out: &'a Tensor,
}

impl<'a> Lerp<'a> {
    /// Both are one f32 row, whose length is a multiple of 8.
    pub fn new(x: &'a Tensor, share: f32, out: &'a Tensor) -> Self {
        Self { x, share, out }
    }
}

fn module() -> Module {
    Module::new("lerp", include_str!("lerp.cu"))
}

impl Op for Lerp<'_> {
    fn validate(&self, _: Dtype) -> Result<()> {
        self.x.expect("the values averaged", 1, self.x.cols().next_multiple_of(8), Dtype::F32)?;
        self.out.expect_like("their average", self.x)
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default().read("x", self.x).update("out", self.out)
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        let Self { x, share, out } = *self;
        stream.threads(|| {
            cpu::for_rows(out, |_, means: &mut [f32]| {
                means.iter_mut().zip(x.row::<f32>(0)).for_each(|(mean, x)| *mean = (1.0 - share) * *mean + share * x);
            });
        })
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        let Self { x, share, out } = *self;
        // SAFETY: the shapes were validated.
        unsafe { stream.launch(&module(), "lerp", super::spread(x.cols() / 8), &[x, out, &x.cols(), &share]) }
    }
}

fn case(share: f32) -> Case {
    Case::new(format!("lerp by {share}"), PRECISE, move |harness| {
        let out = harness.random_as(1, 5000, Dtype::F32, 1.0)?;
        harness.measure(Lerp::new(&harness.random_as(1, 5000, Dtype::F32, 1.0)?, share, &out)).map(|()| vec![out])
    })
}

pub(super) fn suite() -> Suite {
    Suite { checks: vec![case(0.2), case(1.0)], benches: vec![], modules: vec![module()] }
}
