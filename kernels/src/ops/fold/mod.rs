//! The gradient's way back from a block's slots to its two distinct inputs: the anchor and the mask token.

use crate::cuda::{Grid, Module};
use crate::harness::{Case, ROUNDED, Suite};
use crate::{Dtype, Op, Operands, Result, Stream, Tensor, cpu};

/// For each block, its first row and then the sum of its others.
#[derive(Clone, Copy)]
pub struct Fold<'a> {
    /// A row per slot.
    pub x: &'a Tensor,
    /// Two rows per block.
    pub out: &'a Tensor,
}

fn module() -> Module {
    Module::new("fold", include_str!("fold.cu"))
}

impl Fold<'_> {
    fn block_size(&self) -> usize {
        self.x.rows() / (self.out.rows() / 2).max(1)
    }
}

impl Op for Fold<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        let blocks = self.out.rows() / 2;
        self.x.expect("the slots folded", blocks * self.block_size().max(1), self.out.cols(), dtype)?;
        self.out.expect("the folded blocks", 2 * blocks, self.x.cols(), dtype)
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default().read("x", self.x).write("out", self.out)
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        let size = self.block_size();
        stream.threads(|| {
            cpu::for_rows(self.out, |row, out: &mut [f32]| {
                out.fill(0.0);
                let slots = if row % 2 == 0 { 0..1 } else { 1..size };
                slots.for_each(|slot| cpu::add_scaled(out, 1.0, self.x.row(row / 2 * size + slot)));
            });
        })
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        let Self { x, out } = *self;
        super::require_vectors(x.cols())?;
        let grid = Grid { blocks: [out.rows() / 2, x.cols().div_ceil(128 * 8)], threads: 128, shared: 0 };
        // SAFETY: the shapes were validated.
        unsafe { stream.launch(&module(), "fold", grid, &[x, &self.block_size(), out, &x.cols()]) }
    }
}

pub(super) fn suite() -> Suite {
    let blocks = Case::new("fold", ROUNDED, |harness| {
        let out = harness.output(6, 1096)?;
        harness.stream.run(Fold { x: &harness.random(33, 1096)?, out: &out })?;
        Ok(vec![out])
    });
    Suite { checks: vec![blocks], benches: vec![], modules: vec![module()] }
}
