//! The squared length of a tensor, or of the difference between two.

use rayon::prelude::*;

use crate::cuda::{Grid, Module};
use crate::harness::{Case, PRECISE, Suite};
use crate::{Dtype, Op, Operands, Result, Stream, Tensor, cpu};

/// Writes partial sums that add up to `sum((x - minus)²)`. Equal inputs give equal bits.
#[derive(Clone, Copy)]
pub struct SumSquares<'a> {
    /// A float tensor.
    pub x: &'a Tensor,
    /// Like `x`; zeros if left out.
    pub minus: Option<&'a Tensor>,
    /// One f32 row of [`SumSquares::PARTIALS`].
    pub partials: &'a Tensor,
}

impl SumSquares<'_> {
    /// The number of partial sums.
    pub const PARTIALS: usize = 1024;

    /// The length, from the partial sums.
    pub fn root(partials: &[f32]) -> f64 {
        partials.iter().map(|&partial| f64::from(partial)).sum::<f64>().sqrt()
    }

    /// The sum over a range of the elements, counted row after row.
    fn over(&self, elements: std::ops::Range<usize>) -> f32 {
        let cols = self.x.cols();
        let mut sum = 0.0;
        let mut at = elements.start;
        while at < elements.end {
            // Short runs, so that f32 lanes never hold a long sum.
            let row = at / cols;
            let start = at % cols;
            let run = start..cols.min(start + (elements.end - at).min(4096));
            at += run.len();
            let x = &self.x.row::<f32>(row)[run.clone()];
            sum += match self.minus {
                Some(minus) => x.iter().zip(&minus.row::<f32>(row)[run]).map(|(a, b)| f64::from(a - b).powi(2)).sum(),
                None => f64::from(cpu::dot(x, x)),
            };
        }
        sum as f32
    }
}

fn module() -> Module {
    Module::new("sum_squares", include_str!("sum_squares.cu"))
}

impl Op for SumSquares<'_> {
    fn validate(&self, _: Dtype) -> Result<()> {
        self.minus.map_or(Ok(()), |minus| minus.expect_like("the tensor subtracted", self.x))?;
        self.partials.expect("the partial sums", 1, Self::PARTIALS, Dtype::F32)
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default().read("x", self.x).read("minus", self.minus).write("partials", self.partials)
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        let count = self.x.count();
        let share = self.x.count().div_ceil(Self::PARTIALS);
        stream.threads(|| {
            cpu::for_rows(self.partials, |_, partials: &mut [f32]| {
                partials
                    .par_iter_mut()
                    .enumerate()
                    .for_each(|(i, sum)| *sum = self.over(i * share..count.min((i + 1) * share)));
            });
        })
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        let Self { x, minus, partials } = *self;
        let is_bf16 = usize::from(x.dtype() == Dtype::Bf16);
        let grid = Grid::line(Self::PARTIALS, 256);
        // SAFETY: the shapes were validated, and there is a block per partial sum.
        unsafe { stream.launch(&module(), "sum_squares", grid, &[x, &minus, &is_bf16, &x.rows(), &x.cols(), partials]) }
    }
}

fn case(rows: usize, cols: usize) -> Case {
    Case::new(format!("sum_squares {rows} x {cols}"), PRECISE, move |harness| {
        let minus = (rows > 1).then(|| harness.random(rows, cols)).transpose()?;
        let x = harness.random_as(rows, cols, minus.as_ref().map_or(Dtype::F32, Tensor::dtype), 1.0)?;
        let partials = harness.output_as(1, SumSquares::PARTIALS, Dtype::F32)?;
        harness.measure(SumSquares { x: &x, minus: minus.as_ref(), partials: &partials })?;
        Ok(vec![harness.stream.tensor(1, 1, &[SumSquares::root(&harness.stream.read(&partials)?) as f32])?])
    })
}

pub(super) fn suite() -> Suite {
    Suite { checks: vec![case(1, 2_000_000), case(77, 101)], benches: vec![case(1, 1 << 28)], modules: vec![module()] }
}
