//! Column equilibration: scales a matrix's columns to about the same norm.

use super::SumSquares;
use crate::cuda::{Argument, Grid, Module};
use crate::harness::{Case, PRECISE, Suite};
use crate::{Dtype, Op, Operands, Result, Stream, Tensor, cpu};

/// No column grows by more than the inverse of this, so that one which holds only noise stays small.
const FLOOR: f32 = 1.0 / 30.0;
/// The rows that one thread scales.
const ROWS: usize = 64;

/// The Euclidean norm of each column. Equal inputs give equal bits.
#[derive(Clone, Copy)]
pub struct ColumnNorms<'a> {
    x: &'a Tensor,
    norms: &'a Tensor,
}

/// Divides column `c` by `norms[c] / typical + 1/30`, where `typical` is the norms' root mean square. If all are zero, it
/// does nothing.
#[derive(Clone, Copy)]
pub struct Equilibrate<'a> {
    x: &'a Tensor,
    norms: &'a Tensor,
    partials: &'a Tensor,
}

impl<'a> ColumnNorms<'a> {
    /// Of an f32 matrix, into one f32 row.
    pub fn new(x: &'a Tensor, norms: &'a Tensor) -> Self {
        Self { x, norms }
    }
}

impl<'a> Equilibrate<'a> {
    /// Scales an f32 matrix in place. The `norms` may be another matrix's, and `partials` are their [`SumSquares`].
    pub fn new(x: &'a Tensor, norms: &'a Tensor, partials: &'a Tensor) -> Self {
        Self { x, norms, partials }
    }
}

fn module() -> Module {
    super::update::module("equilibrate", include_str!("equilibrate.cu")).define("ROWS", ROWS)
}

impl Op for ColumnNorms<'_> {
    fn validate(&self, _: Dtype) -> Result<()> {
        self.x.expect("the matrix", self.x.rows(), self.x.cols(), Dtype::F32)?;
        self.norms.expect("its columns' norms", 1, self.x.cols(), Dtype::F32)
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default().read("x", self.x).write("norms", self.norms)
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        let Self { x, norms } = *self;
        stream.threads(|| {
            cpu::for_rows(norms, |_, norms: &mut [f32]| {
                norms.fill(0.0);
                for row in 0..x.rows() {
                    norms.iter_mut().zip(x.row::<f32>(row)).for_each(|(sum, value)| *sum += value * value);
                }
                norms.iter_mut().for_each(|norm| *norm = norm.sqrt());
            });
        })
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        let Self { x, norms } = *self;
        let grid = Grid::line(x.cols().div_ceil(32), 1024);
        // SAFETY: the shapes were validated, and the kernel checks each column.
        unsafe { stream.launch(&module(), "column_norms", grid, &[x, &x.rows(), &x.cols(), norms]) }
    }
}

impl Op for Equilibrate<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        ColumnNorms::new(self.x, self.norms).validate(dtype)?;
        self.partials.expect("the partial sums", 1, SumSquares::PARTIALS, Dtype::F32)
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default().update("x", self.x).read("norms", self.norms).read("partials", self.partials)
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        let Self { x, norms, partials } = *self;
        stream.threads(|| {
            let typical = (SumSquares::root(partials.row(0)) / (x.cols() as f64).sqrt()) as f32;
            if typical == 0.0 {
                return;
            }
            let factors: Vec<_> = norms.row::<f32>(0).iter().map(|norm| (norm / typical + FLOOR).recip()).collect();
            cpu::for_rows(x, |_, row: &mut [f32]| {
                row.iter_mut().zip(&factors).for_each(|(value, factor)| *value *= factor);
            });
        })
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        let Self { x, norms, partials } = *self;
        let grid = Grid { blocks: [x.cols().div_ceil(256), x.rows().div_ceil(ROWS)], threads: 256, shared: 0 };
        let args: [&dyn Argument; _] = [x, &x.rows(), &x.cols(), norms, partials, &FLOOR];
        // SAFETY: the shapes were validated, and the kernel checks each row and column.
        unsafe { stream.launch(&module(), "equilibrate", grid, &args) }
    }
}

fn case(rows: usize, cols: usize, deviation: f32) -> Case {
    Case::new(format!("equilibrate {rows} x {cols}, deviation {deviation}"), PRECISE, move |harness| {
        let measured = harness.random_as(rows, cols, Dtype::F32, deviation)?;
        let x = harness.random_as(rows, cols, Dtype::F32, 1.0)?;
        let norms = harness.output_as(1, cols, Dtype::F32)?;
        let partials = &harness.output_as(1, SumSquares::PARTIALS, Dtype::F32)?;
        harness.stream.run(ColumnNorms::new(&measured, &norms))?;
        harness.stream.run(SumSquares { x: &norms, minus: None, partials })?;
        harness.stream.run(Equilibrate::new(&x, &norms, partials))?;
        Ok(vec![x, norms])
    })
}

pub(super) fn suite() -> Suite {
    let checks = vec![case(3, 296, 1.0), case(301, 1096, 1e-6), case(70, 40, 0.0)];
    Suite { checks, benches: vec![], modules: vec![module()] }
}
