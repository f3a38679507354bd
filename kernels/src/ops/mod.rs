//! The fused operations. Each has a folder with its arguments, CPU twin, CUDA source, candidates and cases.

mod adamw;
mod add;
mod attention;
mod block_conv;
mod cached_attention;
mod convert;
mod cross_entropy;
mod delta_conv;
mod delta_step;
mod dpace;
mod fill;
mod fold;
mod gated_delta;
mod gated_norm;
mod gather;
mod matmul;
mod muon;
mod quantise;
mod quantise_made;
mod rms_norm;
mod rope;
mod runs;
mod sample;
mod scaled_matmul;
mod scatter;
mod selector;
mod sum_squares;
mod swiglu;
mod tally;
mod teacher_logits;
mod top_k;
mod update;

pub use runs::{Run, Runs};
pub use update::Clipping;

#[allow(deprecated)]
pub use crate::compat::ops::*;
use crate::cuda::Grid;
use crate::harness::Suite;
pub use crate::memory::Fp8;
use crate::{Error, Result, Stream};

// The modules are declared above and not here, because rustfmt does not look inside macros.
macro_rules! operations {
    ($($name:ident),* $(,)?) => {
        $(pub use $name::*;)*

        /// Every operation's checks, benchmarks and modules.
        pub fn suites() -> Vec<Suite> {
            vec![$($name::suite()),*]
        }
    };
}

operations!(
    adamw,
    add,
    attention,
    block_conv,
    cached_attention,
    convert,
    cross_entropy,
    delta_conv,
    delta_step,
    dpace,
    fill,
    fold,
    gated_delta,
    gated_norm,
    gather,
    matmul,
    muon,
    quantise,
    quantise_made,
    rms_norm,
    rope,
    sample,
    scaled_matmul,
    scatter,
    selector,
    sum_squares,
    swiglu,
    tally,
    teacher_logits,
    top_k,
);

/// An index that points at no row.
pub const NO_ROW: u32 = u32::MAX;

/// The grid of a kernel that walks `count` items with `GRID_LOOP`.
fn spread(count: usize) -> Grid {
    Grid::line(count.div_ceil(256).min(1 << 20), 256)
}

/// A grid of as many blocks as stay on the GPU at once, for a kernel that keeps sums while it walks `count` rows.
fn resident(stream: &Stream, count: usize, per_processor: usize, threads: usize) -> Grid {
    let processors = stream.device().gpu().map_or(1, |gpu| gpu.processors());
    Grid::line(count.min(processors * per_processor), threads)
}

/// Refuses rows that the CUDA kernels cannot read 16 bytes at a time.
fn require_vectors(width: usize) -> Result<()> {
    if width.is_multiple_of(8) {
        return Ok(());
    }
    Err(Error::Unsupported(format!(
        "on a GPU a model's widths must be multiples of 8, not {width}; use the device cpu"
    )))
}

/// Refuses a head size that the CUDA kernels are not written for.
fn require_head(what: &str, size: usize, supported: &[usize]) -> Result<()> {
    if supported.contains(&size) {
        return Ok(());
    }
    Err(Error::Unsupported(format!("on a GPU {what} must be one of {supported:?}, not {size}; use the device cpu")))
}
