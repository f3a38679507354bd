//! The launches of the backward pass.

use super::jobs::{self, KEYS, STEP};
use super::{FlashAttention, FlashAttentionBackward, Visibility, int8};
use crate::cuda::{Argument, Grid, Module, TileMap};
use crate::ops::Fill;
use crate::{Dtype, Error, Result, Stream, Tensor};

/// Which kernel runs.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Variant {
    Hopper,
    Portable,
    Int8,
}

pub(super) fn module(variant: Variant, head_dim: usize, group: usize) -> Module {
    macro_rules! source {
        ($($file:literal),+) => {
            concat!(include_str!("../../cuda/tiles.cuh"), $(include_str!($file)),+)
        };
    }
    let source = match variant {
        Variant::Hopper => source!("../../cuda/ring.cuh", "sums.cuh", "hopper_gradient.cu"),
        Variant::Portable => source!("portable.cuh", "sums.cuh", "pairs.cuh", "portable_gradient.cu"),
        Variant::Int8 => source!("portable.cuh", "sums.cuh", "int8.cuh", "pairs.cuh", "int8_gradient.cu"),
    };
    let module = Module::new("attention gradients", source).define("WGMMA", (variant == Variant::Hopper).into());
    module.define("HEAD", head_dim).define("GROUP", group)
}

fn shared_memory(variant: Variant, head_dim: usize) -> usize {
    match variant {
        Variant::Hopper => 2 * (2 * KEYS * head_dim + 6 * STEP * head_dim + 3 * KEYS * STEP) + 3 * 24 * STEP + 128,
        Variant::Portable => 2 * KEYS * head_dim + 5 * STEP * head_dim + 3 * KEYS * STEP + 8 * STEP,
        Variant::Int8 => 2 * KEYS * (head_dim + STEP) + 2 * STEP * (2 * head_dim + int8::head_bytes(head_dim)),
    }
}

pub(super) fn launch(op: &FlashAttentionBackward<'_>, stream: &Stream) -> Result<()> {
    let FlashAttention { q, head_dim, ref scale, .. } = op.forward;
    let grid = Grid { blocks: [q.cols() / 64, q.rows().div_ceil(STEP)], threads: 128, shared: 0 };
    launch_with(op, stream, |sums, variant| {
        let module = &module(variant, head_dim, op.forward.group());
        // SAFETY: the shapes were validated, and the sums have whole tiles.
        unsafe { stream.launch(module, "finish_queries", grid, &[sums, &q.rows(), scale, op.d_q]) }
    })
}

/// Leaves it to `finish` to make the queries' gradient from their sums.
pub(super) fn launch_with(
    op: &FlashAttentionBackward<'_>,
    stream: &Stream,
    finish: impl FnOnce(&Tensor, Variant) -> Result<()>,
) -> Result<()> {
    let FlashAttentionBackward { ref forward, d_out, d_k, d_v, .. } = *op;
    let FlashAttention { q, k, v, head_dim, ref scale, .. } = *forward;
    crate::ops::require_head("the drafter's head_dim", head_dim, &[64, 128])?;
    let Visibility { spans, reach: Some(reach), jobs: Some(jobs), .. } = forward.visibility else {
        return Err(Error::Unsupported("attention without blocks has no backward pass".into()));
    };
    let sums = op.sums.cloned().map_or_else(|| stream.temporary(1, op.sums_length(), Dtype::F32), Ok)?;
    let [numbers, q_sums, kv_sums] = &sums.split(jobs::parts(forward));
    let fits_hopper = stream.device().gpu().is_some_and(|gpu| gpu.fits(true, shared_memory(Variant::Hopper, head_dim)));
    let variant = match (forward.is_int8, fits_hopper) {
        (true, _) => Variant::Int8,
        (false, true) => Variant::Hopper,
        (false, false) => Variant::Portable,
    };
    let is_hopper = variant == Variant::Hopper;
    let module = &module(variant, head_dim, forward.group());
    let launch = |function, blocks, threads, shared, args: &[&dyn Argument]| {
        // SAFETY: the shapes were validated, the spans, from which the jobs come, were checked against the keys, and
        // the sums have room for every shared tile.
        unsafe { stream.launch(module, function, Grid { blocks, threads, shared }, args) }
    };
    let queries = &q.rows();
    let keys = &k.rows();
    let kv_heads = k.cols() / head_dim;
    let tiles = queries.div_ceil(STEP);
    let shared_tiles = jobs.shared.rows();

    let args: [&dyn Argument; _] = [forward.out, d_out, &forward.logsumexps, queries, numbers, q_sums];
    let of_heads = [q.cols() / head_dim, tiles];
    match variant {
        Variant::Int8 => launch("prepare_int8", of_heads, 128, 0, &[&args[..], &[q, scale]].concat()),
        _ => launch("prepare", of_heads, 256, 0, &args),
    }?;
    stream.run(Fill::constant(&kv_sums.slice_cols(0..shared_tiles.max(1) * 2 * KEYS * k.cols()), 0.0))?;
    let map = |tensor, rows| TileMap::new(tensor, rows, is_hopper && !stream.is_dry_run());
    let maps = [map(q, STEP)?, map(k, KEYS)?, map(v, KEYS)?, map(d_out, STEP)?];
    let inputs: [&dyn Argument; _] = if is_hopper { maps.each_ref().map(|map| map as _) } else { [q, k, v, d_out] };
    let rest: [&dyn Argument; _] =
        [spans, reach, &jobs.all, &jobs.leading, queries, keys, scale, numbers, q_sums, kv_sums, d_k, d_v];
    let threads = if is_hopper { 384 } else { 256 };
    let args = &[&inputs[..], &rest].concat();
    launch("attend", [kv_heads, jobs.all.rows()], threads, shared_memory(variant, head_dim), args)?;
    launch("finish_keys", [2 * kv_heads, shared_tiles], 256, 0, &[kv_sums, &jobs.shared, keys, scale, d_k, d_v])?;
    finish(q_sums, variant)
}
