//! The fused operations. Each has a folder with its arguments, CPU twin, CUDA source, candidates and cases.

mod activation;
mod kv_table;
mod lattice_shape;
mod runs;
mod scored_slots;
mod update;

pub use activation::Activation;
pub use kv_table::KvTable;
pub use lattice_shape::Lattice;
pub use runs::{Run, Runs};
pub use scored_slots::ScoredSlots;
pub use update::Clipping;

#[allow(deprecated)]
pub use crate::compat::ops::*;
use crate::cuda::Grid;
use crate::harness::Suite;
pub use crate::memory::Fp8;
use crate::{Error, Result, Stream, Tensor};

macro_rules! operations {
    ($($name:ident),* $(,)?) => {
        $(mod $name;)*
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
    blended_loss,
    block_conv,
    bound_rows,
    combine,
    confidence,
    convert,
    cross_entropy,
    decode_attention,
    delta_conv,
    delta_decode,
    delta_prefill,
    delta_step,
    dequantise,
    dpace,
    embed,
    equilibrate,
    expert_matmul,
    fill,
    fold,
    fused_quantise,
    gated_delta,
    gated_norm,
    gather,
    glu,
    head_matmul,
    hopper_matmul,
    lattice_attention,
    lattice_chain,
    lattice_features,
    lattice_states,
    lerp,
    markov,
    matmul,
    muon,
    post_norm,
    quantise,
    rms_norm,
    rope,
    route,
    sample,
    scale,
    scaled_matmul,
    scatter,
    selector,
    silu,
    soft_cap,
    store_kv,
    sum_rows,
    sum_squares,
    swiglu,
    tally,
    teacher_logits,
    top_k,
    transpose,
);

/// An index that points at no row.
pub const NO_ROW: u32 = u32::MAX;

/// The grid of a kernel that walks `count` items with `GRID_LOOP`.
fn spread(count: usize) -> Grid {
    Grid::line(count.div_ceil(256).min(1 << 20), 256)
}

/// The grid of a kernel with a thread for each eight columns of each row.
fn by_vectors(out: &Tensor) -> Result<Grid> {
    require_vectors(out.cols())?;
    Ok(Grid { blocks: [out.rows(), out.cols().div_ceil(128 * 8)], threads: 128, shared: 0 })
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
