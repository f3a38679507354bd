//! Picks rows: embeddings, the slots that count and, with the inverse indices, their gradients' way back.

use super::NO_ROW;
use crate::cuda::{Grid, Module};
use crate::harness::{Case, Suite};
use crate::{Dtype, Op, OpCost, Operands, Result, Stream, Tensor, cpu};

/// `out[i] = table[indices[i]]`, or zeros where the index is [`NO_ROW`].
#[derive(Clone, Copy)]
pub struct Gather<'a> {
    /// The rows to pick from.
    pub table: &'a Tensor,
    /// One column of row numbers.
    pub indices: &'a Tensor,
    /// A row per index.
    pub out: &'a Tensor,
}

fn module() -> Module {
    Module::new("gather", include_str!("gather.cu"))
}

impl Op for Gather<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        self.table.expect("the table", self.table.rows(), self.out.cols(), dtype)?;
        self.indices.expect("the indices", self.out.rows(), 1, Dtype::U32)?;
        self.out.expect("the gathered rows", self.out.rows(), self.out.cols(), dtype)
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default().read("table", self.table).read("indices", self.indices).write("out", self.out)
    }

    fn cost(&self) -> OpCost {
        OpCost::moving(2 * self.out.bytes())
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        stream.threads(|| {
            cpu::for_rows(self.out, |i, out: &mut [f32]| match self.indices.row::<u32>(i)[0] as usize {
                index if index < self.table.rows() => out.copy_from_slice(self.table.row(index)),
                _ => out.fill(0.0),
            });
        })
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        let Self { table, indices, out } = *self;
        super::require_vectors(out.cols())?;
        let grid = Grid::line(out.rows(), 128);
        // SAFETY: the shapes were validated, and the kernel checks each index.
        unsafe { stream.launch(&module(), "gather", grid, &[table, &table.rows(), indices, out, &out.cols()]) }
    }
}

pub(super) fn suite() -> Suite {
    let rows = Case::new("gather", 0.0, |harness| {
        let table = harness.random(50, 1096)?;
        let out = harness.output(5, 1096)?;
        harness.stream.run(Gather {
            table: &table,
            indices: &harness.column([49, 0, NO_ROW as usize, 7, 7])?,
            out: &out,
        })?;
        Ok(vec![out])
    });
    Suite { checks: vec![rows], benches: vec![], modules: vec![module()] }
}
