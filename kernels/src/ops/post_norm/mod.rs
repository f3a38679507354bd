//! The RMS norm of a sublayer's result, fused with the residual connection.

use super::RmsNorm;
use crate::cuda::{Grid, Module};
use crate::harness::{Case, ROUNDED, Suite};
use crate::{Dtype, Op, Operands, Result, Stream, Tensor, cpu};

/// `out = (residual + norm(x)) factor`. `out` may be `residual`; without one it may be `x`.
#[derive(Clone, Copy)]
pub struct PostNorm<'a> {
    norm: RmsNorm<'a>,
    residual: Option<&'a Tensor>,
    factor: Option<&'a Tensor>,
}

impl<'a> PostNorm<'a> {
    /// The `factor` is one f32.
    pub fn new(norm: RmsNorm<'a>, residual: Option<&'a Tensor>, factor: Option<&'a Tensor>) -> Self {
        Self { norm, residual, factor }
    }
}

fn threads(width: usize) -> usize {
    width.div_ceil(16).next_multiple_of(32).min(512)
}

fn module(width: usize) -> Module {
    Module::new("post_norm", concat!(include_str!("../pieces.cuh"), include_str!("post_norm.cu")))
        .define("WIDTH", width)
        .define("THREADS", threads(width))
}

impl Op for PostNorm<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        self.norm.validate(dtype)?;
        self.factor.map_or(Ok(()), |factor| factor.expect("a layer's factor", 1, 1, Dtype::F32))?;
        self.residual.map_or(Ok(()), |residual| residual.expect_like("the residual stream", self.norm.x))
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default()
            .read("x", self.norm.x)
            .read("weight", self.norm.weight)
            .read("residual", self.residual)
            .read("factor", self.factor)
            .write_over("out", self.norm.out, if self.residual.is_some() { "residual" } else { "x" })
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        let Self { norm: RmsNorm { x, weight, eps, out }, residual, factor } = *self;
        stream.threads(|| {
            cpu::for_rows(out, |i, row: &mut [f32]| {
                let mut sums = vec![0.0; row.len()];
                let read =
                    |of: &'_ Tensor| if of.address() == out.address() { row.to_vec() } else { of.row(i).to_vec() };
                super::rms_norm::normalise(&read(x), weight.row(0), eps, &mut sums);
                residual.iter().for_each(|residual| cpu::add_scaled(&mut sums, 1.0, &read(residual)));
                let factor = factor.map_or(1.0, |factor| factor.row(0)[0]);
                row.iter_mut().zip(sums).for_each(|(out, sum)| *out = sum * factor);
            })
        })
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        let Self { norm: RmsNorm { x, weight, eps, out }, residual, factor } = *self;
        super::require_vectors(x.cols())?;
        let grid = Grid::line(x.rows(), threads(x.cols()));
        // SAFETY: the shapes were validated, and the module is compiled for their width.
        unsafe { stream.launch(&module(x.cols()), "post_norm", grid, &[x, weight, &eps, &residual, &factor, out]) }
    }
}

fn case(rows: usize, width: usize, adds: bool) -> Case {
    Case::new(format!("post norm {rows} x {width}{}", if adds { " + residual" } else { "" }), ROUNDED, move |harness| {
        let out = &harness.random(rows, width)?;
        let x = &if adds { harness.random(rows, width)? } else { out.clone() };
        let weight = &harness.random_as(1, width, Dtype::F32, 1.0)?;
        let factor = &harness.stream.tensor(1, 1, &[0.7f32])?;
        harness.measure(PostNorm::new(
            RmsNorm { x, weight, eps: 0.1, out },
            adds.then_some(out),
            adds.then_some(factor),
        ))?;
        Ok(vec![out.clone()])
    })
}

pub(super) fn suite() -> Suite {
    Suite {
        checks: vec![case(19, 2816, true), case(5, 72, false)],
        benches: vec![case(4096, 2816, true)],
        modules: vec![module(2816)],
    }
}
