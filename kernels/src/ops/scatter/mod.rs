//! Puts rows in their places in a table: new keys and values in the KV cache.

use super::NO_ROW;
use crate::cuda::{Grid, Module};
use crate::harness::{Case, Suite};
use crate::{Dtype, Op, OpCost, Operands, Result, Stream, Tensor};

/// `table[indices[i]] = x[i]`, but for an index outside the table. No index may occur twice.
#[derive(Clone, Copy)]
pub struct Scatter<'a> {
    /// A row per index.
    pub x: &'a Tensor,
    /// One column of row numbers.
    pub indices: &'a Tensor,
    /// As wide as `x`.
    pub table: &'a Tensor,
}

fn module() -> Module {
    Module::new("scatter", include_str!("scatter.cu"))
}

impl Op for Scatter<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        self.x.expect("the rows scattered", self.x.rows(), self.table.cols(), dtype)?;
        self.indices.expect("the indices", self.x.rows(), 1, Dtype::U32)?;
        self.table.expect("the table", self.table.rows(), self.x.cols(), dtype)
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default().read("x", self.x).read("indices", self.indices).write("table", self.table)
    }

    fn cost(&self) -> OpCost {
        OpCost::moving(2 * self.x.bytes())
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        let Self { x, indices, table } = *self;
        stream.threads(|| {
            let places = (0..x.rows()).map(|row| (row, indices.row::<u32>(row)[0] as usize));
            for (row, index) in places.filter(|&(_, index)| index < table.rows()) {
                // SAFETY: the table is this operation's alone, and `x` is no part of it.
                unsafe { table.row_mut::<f32>(index) }.copy_from_slice(x.row(row));
            }
        })
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        let Self { x, indices, table } = *self;
        super::require_vectors(x.cols())?;
        // SAFETY: the shapes were validated, and the kernel checks each index.
        unsafe {
            stream.launch(
                &module(),
                "scatter",
                Grid::line(x.rows(), 256),
                &[x, indices, table, &table.rows(), &x.cols()],
            )
        }
    }
}

pub(super) fn suite() -> Suite {
    let rows = Case::new("scatter", 0.0, |harness| {
        let x = &harness.random(4, 2096)?;
        let table = harness.random(50, 2096)?;
        harness.stream.run(Scatter { x, indices: &harness.column([49, 0, NO_ROW as usize, 7])?, table: &table })?;
        Ok(vec![table])
    });
    Suite { checks: vec![rows], benches: vec![], modules: vec![module()] }
}
