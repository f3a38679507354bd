//! When the kernel is used, and its launch.

use crate::cuda::{Argument, Grid, Module, TileMap};
use crate::ops::Factor;
use crate::{Result, Stream, Tensor};

/// The rows of `b` in a job.
const COLS: usize = 256;
/// The summed side of a factor is read this many bytes at a time, and the kernel needs eight such steps.
const STEP: usize = 128;
const LEAST_STEPS: usize = 8;
/// The ring of factors, the results on their way out, the columns' scales and the barriers.
const SHARED_MEMORY: usize = (192 << 10) + (32 << 10) + 8 * COLS + 64;
/// cuBLASLt's smaller tiles win where less of the kernel's work than this is useful, or it has fewer waves of jobs.
const LEAST_USEFUL_SHARE: f64 = 0.9;
const LEAST_WAVES: usize = 2;

/// What becomes of the product.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Ending {
    Store,
    Add,
    /// The rows of `b` are a gate's, and then those of `up`.
    SwiGlu,
}

/// `a bᵀ`, of factors that are both in bf16, or both in E4M3 and bounded.
#[derive(Clone, Copy)]
pub(crate) struct Kernel<'a> {
    pub(crate) a: Factor<'a>,
    pub(crate) b: Factor<'a>,
    pub(crate) ending: Ending,
    pub(crate) out: &'a Tensor,
}

pub(super) fn module(is_fp8: bool, ending: Ending) -> Module {
    let source = concat!(
        include_str!("../../cuda/tiles.cuh"),
        include_str!("../../cuda/ring.cuh"),
        include_str!("hopper_matmul.cu")
    );
    Module::new("hopper matmul", source)
        .define("WGMMA", 1)
        .define("FP8", is_fp8.into())
        .define("ADDS", (ending == Ending::Add).into())
        .define("GATED", (ending == Ending::SwiGlu).into())
}

impl Kernel<'_> {
    /// The rows of one block, of which a job has two.
    fn block_rows(&self) -> usize {
        if self.a.scales.is_some() { 256 } else { 128 }
    }

    fn jobs(&self) -> usize {
        self.out.rows().div_ceil(2 * self.block_rows()) * self.b.values.rows().div_ceil(COLS)
    }

    /// The pairs of processors that would run it, if the GPU can.
    fn pairs(&self, stream: &Stream) -> Option<usize> {
        let depth = self.a.values.dtype().bytes(1, self.a.values.cols());
        let gpu = stream.device().gpu().filter(|gpu| gpu.fits(true, SHARED_MEMORY) && depth >= LEAST_STEPS * STEP)?;
        Some(gpu.processors() / 2)
    }

    /// Whether it runs, and beats cuBLASLt. `kernels check` takes it at any size.
    pub(crate) fn is_faster(&self, stream: &Stream) -> bool {
        self.pairs(stream).is_some_and(|pairs| {
            let waves = self.jobs().div_ceil(pairs);
            let useful = self.out.rows() * self.b.values.rows();
            let share = useful as f64 / (waves * pairs * 2 * self.block_rows() * COLS) as f64;
            stream.forced.lock().is_some() || (waves >= LEAST_WAVES && share >= LEAST_USEFUL_SHARE)
        })
    }

    /// Returns whether the product is done. A dry run stands for all smaller sizes, so it meets both ways.
    pub(crate) fn run_if_faster(&self, stream: &Stream) -> Result<bool> {
        let Some(pairs) = self.pairs(stream).filter(|_| stream.is_dry_run() || self.is_faster(stream)) else {
            return Ok(false);
        };
        let Self { a, b, ending, out } = *self;
        let map = |tensor, rows| TileMap::new(tensor, rows, !stream.is_dry_run());
        let args: [&dyn Argument; _] = [
            &map(a.values, self.block_rows())?,
            &map(b.values, COLS / 2)?,
            &map(out, 16)?,
            &a.scales,
            &b.scales,
            &out.rows(),
            &out.cols(),
            &a.values.cols(),
        ];
        let grid = Grid { blocks: [2 * pairs.min(self.jobs()), 1], threads: 384, shared: SHARED_MEMORY };
        // SAFETY: the operation has validated the shapes, and the bulk copies stop at the matrices' edges.
        unsafe { stream.launch(&module(a.scales.is_some(), ending), "multiply_jobs", grid, &args) }?;
        Ok(!stream.is_dry_run())
    }
}
