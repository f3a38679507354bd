//! When the kernel is used, and its launch.

use crate::cuda::{Argument, Grid, Module, TileMap};
use crate::ops::Factor;
use crate::{Result, Stream, Tensor};

/// The rows of `b` in a tile. A job is two by two tiles, and takes four processors.
const COLS: usize = 256;
/// The ring of factors, the results on their way out, the columns' scales and the barriers.
const SHARED_MEMORY: usize = (224 << 10) + 8 * COLS + 64;
/// cuBLASLt's smaller tiles win where less of the kernel's work than this is useful, or it has fewer waves of jobs.
const LEAST_USEFUL_SHARE: f64 = 0.9;
const LEAST_WAVES: usize = 2;

/// What is computed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Way {
    /// `out = a bᵀ`.
    Store,
    /// `out += a bᵀ`.
    Add,
    /// The SwiGLU of `a bᵀ`, where the rows of `b` are a gate's and then those of `up`.
    SwiGlu,
    /// `out = a b`, in bf16 alone.
    InputGradient,
    /// `out += aᵀ b`, from bf16 to f32.
    WeightGradient,
}

/// A product of factors that are both in bf16, or both in E4M3 and bounded.
#[derive(Clone, Copy)]
pub(crate) struct Kernel<'a> {
    pub(crate) a: Factor<'a>,
    pub(crate) b: Factor<'a>,
    pub(crate) way: Way,
    pub(crate) out: &'a Tensor,
}

/// What differs between the two precisions.
struct Tiling {
    /// The rows of a tile.
    rows: usize,
    /// Those of one bulk copy.
    copied_rows: usize,
    /// The shortest sums that it takes. In FP8 it needs eight steps, and in bf16 it waits while it stores a tile.
    least_depth: usize,
}

const FP8: Tiling = Tiling { rows: 256, copied_rows: 128, least_depth: 1024 };
const BF16: Tiling = Tiling { rows: 192, copied_rows: 64, least_depth: 2048 };

pub(super) fn module(is_fp8: bool, way: Way) -> Module {
    macro_rules! source {
        ($kernel:literal) => {
            concat!(
                include_str!("../../cuda/tiles.cuh"),
                include_str!("../../cuda/ring.cuh"),
                include_str!("jobs.cuh"),
                include_str!("results.cuh"),
                include_str!($kernel)
            )
        };
    }
    Module::new("hopper matmul", if is_fp8 { source!("fp8.cu") } else { source!("bf16.cu") })
        .define("WGMMA", 1)
        .define("FP8", is_fp8.into())
        .define("ADDS", matches!(way, Way::Add | Way::WeightGradient).into())
        .define("GATED", (way == Way::SwiGlu).into())
        .define("A_TRANSPOSED", (way == Way::WeightGradient).into())
        .define("B_TRANSPOSED", matches!(way, Way::InputGradient | Way::WeightGradient).into())
        .define("F32", (way == Way::WeightGradient).into())
}

impl Kernel<'_> {
    fn tiling(&self) -> Tiling {
        if self.a.scales.is_some() { FP8 } else { BF16 }
    }

    fn depth(&self) -> usize {
        if self.way == Way::WeightGradient { self.a.values.rows() } else { self.a.values.cols() }
    }

    /// The processors that would run it, if the GPU can. Bulk copies need rows that start at multiples of 16 bytes.
    fn processors(&self, stream: &Stream) -> Option<usize> {
        let is_aligned = |tensor: &&Tensor| {
            [tensor.address(), tensor.pitch(), tensor.cols() * tensor.dtype().size()]
                .iter()
                .all(|bytes| bytes % 16 == 0)
        };
        let is_taken = [self.a.values, self.b.values, self.out].iter().all(is_aligned)
            && self.depth() >= self.tiling().least_depth;
        stream.device().gpu().filter(|gpu| is_taken && gpu.fits(true, SHARED_MEMORY)).map(|gpu| gpu.processors())
    }

    /// Whether it beats cuBLASLt on so many processors.
    fn is_faster(&self, processors: usize) -> bool {
        let rows = self.out.rows();
        let cols = self.out.cols() * if self.way == Way::SwiGlu { 2 } else { 1 };
        let tile_rows = self.tiling().rows;
        let waves = (4 * rows.div_ceil(2 * tile_rows) * cols.div_ceil(2 * COLS)).div_ceil(processors);
        waves >= LEAST_WAVES
            && (rows * cols) as f64 >= LEAST_USEFUL_SHARE * (waves * processors * tile_rows * COLS) as f64
    }

    /// Returns whether the product is done. `kernels check` takes it at any size. A dry run stands for all smaller sizes,
    /// so it meets both ways.
    pub(crate) fn run_if_faster(&self, stream: &Stream) -> Result<bool> {
        let is_wanted =
            |&processors: &usize| stream.is_dry_run() || stream.forced.lock().is_some() || self.is_faster(processors);
        let Some(processors) = self.processors(stream).filter(is_wanted) else { return Ok(false) };
        let Self { a, b, way, out } = *self;
        let map = |tensor, rows| TileMap::new(tensor, rows, !stream.is_dry_run());
        let args: [&dyn Argument; _] = [
            &map(a.values, self.tiling().copied_rows)?,
            &map(b.values, self.tiling().copied_rows)?,
            &map(out, 16)?,
            &a.scales,
            &b.scales,
            &out.rows(),
            &out.cols(),
            &self.depth(),
        ];
        let grid = Grid { blocks: [processors, 1], threads: 384, shared: SHARED_MEMORY };
        // SAFETY: the operation has validated the shapes, and the bulk copies stop at the matrices' edges.
        unsafe { stream.launch_in_clusters(&module(a.scales.is_some(), way), "multiply_jobs", grid, &args) }?;
        Ok(!stream.is_dry_run())
    }
}
