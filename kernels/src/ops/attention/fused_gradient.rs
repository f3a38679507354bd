//! The launches of the backward pass on Hopper.

use super::FlashAttentionBackward;
use super::jobs::{Jobs, KEYS, STEP};
use crate::cuda::{Argument, Grid, Module, TileMap};
use crate::{Result, Stream, Tensor};

pub(super) fn module(head_dim: usize, group: usize) -> Module {
    let source = concat!(
        include_str!("../../cuda/tiles.cuh"),
        include_str!("../../cuda/ring.cuh"),
        include_str!("sums.cuh"),
        include_str!("fused_gradient.cu")
    );
    Module::new("attention gradients", source).define("WGMMA", 1).define("HEAD", head_dim).define("GROUP", group)
}

pub(super) fn shared_memory(head_dim: usize) -> usize {
    2 * (2 * KEYS * head_dim + 6 * STEP * head_dim + 3 * KEYS * STEP) + 3 * 24 * STEP + 128
}

pub(super) fn launch(
    op: &FlashAttentionBackward<'_>,
    [numbers, q_sums, kv_sums]: &[Tensor; 3],
    reach: &Tensor,
    jobs: &Jobs,
    stream: &Stream,
) -> Result<()> {
    let FlashAttentionBackward { ref forward, d_out, d_q, d_k, d_v, .. } = *op;
    let head_dim = forward.head_dim;
    let module = &module(head_dim, forward.group());
    let queries = &forward.q.rows();
    let keys = &forward.k.rows();
    let heads = forward.q.cols() / head_dim;
    let kv_heads = forward.k.cols() / head_dim;
    let tiles = queries.div_ceil(STEP);
    let map = |tensor, rows| TileMap::new(tensor, rows, !stream.is_dry_run());
    let args: [&dyn Argument; _] = [
        &map(forward.q, STEP)?,
        &map(forward.k, KEYS)?,
        &map(forward.v, KEYS)?,
        &map(d_out, STEP)?,
        &forward.visibility.spans,
        reach,
        &jobs.all,
        queries,
        keys,
        &forward.scale,
        numbers,
        q_sums,
        kv_sums,
        d_k,
        d_v,
    ];
    let launch = |function, blocks, threads, shared, args: &[&dyn Argument]| {
        // SAFETY: the shapes were validated, and the spans, from which the jobs come, were checked against the keys.
        unsafe { stream.launch(module, function, Grid { blocks, threads, shared }, args) }
    };
    launch("prepare", [heads, tiles], 256, 0, &[forward.out, d_out, &forward.logsumexps, queries, numbers, q_sums])?;
    let blocks = [kv_heads, jobs.all.rows()];
    jobs.run(op, kv_sums, module, stream, || launch("attend", blocks, 384, shared_memory(head_dim), &args))?;
    launch("finish_queries", [d_q.cols() / 64, tiles], 128, 0, &[q_sums, queries, &forward.scale, d_q])
}
