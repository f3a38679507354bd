//! Sums of rows: the gradient of a bias, or of a table whose rows were added in turn.

use crate::cuda::{Argument, Module};
use crate::harness::{Case, PRECISE, Suite};
use crate::{Dtype, Op, Operands, Result, Stream, Tensor, cpu};

/// The rows that one thread sums.
const ROWS: usize = 64;

/// `sums[i / each % sums.rows()] += x[i]`.
#[derive(Clone, Copy)]
pub struct SumRows<'a> {
    x: &'a Tensor,
    each: usize,
    sums: &'a Tensor,
}

impl<'a> SumRows<'a> {
    /// Adds runs of `each` rows of `x` to the f32 rows of `sums` in turn.
    pub fn new(x: &'a Tensor, each: usize, sums: &'a Tensor) -> Self {
        Self { x, each: each.max(1), sums }
    }
}

fn module() -> Module {
    Module::new("sum_rows", include_str!("sum_rows.cu")).define("ROWS", ROWS)
}

impl Op for SumRows<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        self.x.expect("the rows summed", self.x.rows(), self.x.cols(), dtype)?;
        self.sums.expect("the rows' sums", self.sums.rows().max(1), self.x.cols(), Dtype::F32)
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default().read("x", self.x).update("sums", self.sums)
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        let Self { x, each, sums } = *self;
        stream.threads(|| {
            cpu::for_rows_of(sums, x.count(), |which, sum: &mut [f32]| {
                let rows = (0..x.rows()).filter(|row| row / each % sums.rows() == which);
                rows.for_each(|row| cpu::add_scaled(sum, 1.0, x.row(row)));
            });
        })
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        let Self { x, each, sums } = *self;
        let period = sums.rows();
        let mut grid = super::by_vectors(x)?;
        grid.blocks[0] = period * (x.rows().div_ceil(each * period) * each).div_ceil(ROWS);
        let args: [&dyn Argument; _] = [x, &x.rows(), &x.cols(), &each, &period, sums];
        // SAFETY: the shapes were validated, and the kernel checks each row.
        unsafe { stream.launch(&module(), "sum_rows", grid, &args) }
    }
}

fn case(rows: usize, each: usize, period: usize) -> Case {
    Case::new(format!("sum_rows {rows} into {period}, by {each}"), PRECISE, move |harness| {
        let sums = harness.random_as(period, 1096, Dtype::F32, 1.0)?;
        harness.measure(SumRows::new(&harness.random(rows, 1096)?, each, &sums)).map(|()| vec![sums])
    })
}

pub(super) fn suite() -> Suite {
    Suite { checks: vec![case(301, 1, 1), case(605, 3, 5)], benches: vec![case(61_440, 1, 1)], modules: vec![module()] }
}
