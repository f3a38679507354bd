//! Attention's checks and benchmarks.

use super::cuda::Kernel;
use super::gradient::{self, Variant};
use super::{
    AttentionIntoRotaryBackward, FlashAttention, FlashAttentionBackward, RotaryIntoAttention, Span, Visibility, int8,
    into_rotary,
};
use crate::cuda::Module;
use crate::harness::{Case, Harness, ROUNDED, Suite};
use crate::ops::rope::far_angles;
use crate::ops::{Rotary, RotaryBackward, Scale, WithScales};
use crate::{Dtype, Result, Tensor};

/// The spans, and the number of keys, of blocks at evenly spread anchors in rows of (tokens, anchors).
pub(super) fn anchored(rows: &[(usize, usize)], block: usize, window: Option<usize>) -> (Vec<Span>, usize) {
    let tokens: usize = rows.iter().map(|row| row.0).sum();
    let mut spans = Vec::new();
    let mut start = 0;
    for &(length, anchors) in rows {
        for anchor in (0..anchors).map(|i| i * length / anchors) {
            let own = tokens + spans.len();
            spans.extend((0..block).map(|slot| match window {
                Some(window) => Span {
                    context: start + (anchor + slot + 1).saturating_sub(window)..start + anchor,
                    block: own..own + slot + 1,
                },
                None => Span { context: start..start + anchor, block: own..own + block },
            }));
        }
        start += length;
    }
    let keys = tokens + spans.len();
    (spans, keys)
}

#[derive(Clone, Copy, PartialEq)]
enum Pass {
    Forward,
    Scaled,
    /// With later keys whose scores would overflow a running maximum that stayed behind.
    Growing,
    /// Fused with RoPE, and in INT8 alone. With a norm, its inputs also lack their scales.
    Rotated {
        has_norm: bool,
    },
    Gated,
    Sinks,
    /// With values of this many dimensions.
    Narrow(usize),
    Backward,
    /// Without working memory.
    BackwardAllocating,
    /// Fused with that of RoPE. In INT8 the queries also lack their scales.
    BackwardRotated,
}

type Heads = (usize, usize, usize);

/// In bf16, and in INT8 where that fits.
fn both(name: &str, visible: (Vec<Span>, usize), heads: Heads, pass: Pass) -> Vec<Case> {
    let precisions = [false].into_iter().chain(int8::HEADS.contains(&heads.2).then_some(true));
    precisions.map(|is_int8| case(name, visible.clone(), heads, pass, is_int8)).collect()
}

fn case(name: &str, (spans, keys): (Vec<Span>, usize), heads: Heads, pass: Pass, is_int8: bool) -> Case {
    let (heads, kv_heads, head_dim) = heads;
    let name =
        format!("attention {name}, {heads}/{kv_heads} heads of {head_dim}{}", if is_int8 { ", INT8" } else { "" });
    Case::new(name, ROUNDED, move |harness| {
        let queries = spans.len();
        let q_width = heads * head_dim;
        let kv_width = kv_heads * head_dim;
        let visibility = &Visibility::new(&harness.stream, &harness.arena, &spans, keys)?;
        let q = &harness.random(queries, q_width)?;
        let k = &harness.random(keys, kv_width)?;
        let value_dim = if let Pass::Narrow(dims) = pass { dims } else { head_dim };
        let v = &harness.random(keys, kv_heads * value_dim)?;
        let other = &harness.random(queries, q_width)?;
        let out = &harness.output(queries, heads * value_dim)?;
        let sinks = (pass == Pass::Sinks).then(|| harness.random_as(1, heads, Dtype::F32, 3.0)).transpose()?;
        let numbers = || harness.output_as(kv_heads, queries * heads / kv_heads, Dtype::F32);
        let logsumexps = &numbers()?;
        let gate = (pass == Pass::Gated).then_some(other);
        let forward = FlashAttention::new([q, k, v], head_dim, visibility, out)
            .gated(gate)
            .with_sinks(sinks.as_ref())
            .saving(logsumexps)
            .in_int8(is_int8);
        let packed = &harness.output_as(1, forward.packed_length(), Dtype::F32)?;
        let forward = forward.with_packed((pass != Pass::BackwardAllocating).then_some(packed));
        if pass == Pass::Growing {
            harness.stream.run(Scale::new(&k.slice_rows(keys / 2..keys / 2 + int8::KEY_GROUP), 64.0))?;
        }
        let forward = if pass == Pass::Scaled { forward.scaled(1.0 / 64.0) } else { forward };
        if let Pass::Rotated { has_norm } = pass {
            return rotated(FlashAttention { logsumexps: None, ..forward }, has_norm, harness)
                .map(|()| vec![out.clone()]);
        }
        if !matches!(pass, Pass::Backward | Pass::BackwardAllocating | Pass::BackwardRotated) {
            harness.measure(forward)?;
            return Ok(vec![out.clone(), logsumexps.clone()]);
        }
        harness.stream.run(forward)?;
        let d_q = &harness.output(queries, q_width)?;
        let d_k = &harness.output(keys, kv_width)?;
        let d_v = &harness.output(keys, kv_width)?;
        let offsets = &numbers()?;
        let backward = FlashAttentionBackward::new(forward, other, offsets, [d_q, d_k, d_v]);
        let sums = &harness.output_as(1, backward.sums_length(), Dtype::F32)?;
        if pass == Pass::BackwardRotated {
            let d_weight = rotated_backward(backward.with_sums(Some(sums)), harness)?;
            return Ok(vec![d_q.clone(), d_k.clone(), d_v.clone(), d_weight]);
        }
        harness.measure(backward.with_sums((pass == Pass::Backward).then_some(sums)))?;
        Ok([out, d_q, d_k, d_v].map(Clone::clone).into())
    })
}

fn rotated(next: FlashAttention<'_>, has_norm: bool, harness: &Harness) -> Result<()> {
    let FlashAttention { q, k, v, head_dim, .. } = next;
    let angles = &far_angles(harness, q.rows(), head_dim)?;
    let weight = || harness.random_as(1, head_dim, Dtype::F32, 1.0);
    let weights = [weight()?, weight()?];
    let rotaries = [(q, &weights[0], 0.1), (k, &weights[1], 0.4)].map(|(x, weight, eps)| Rotary {
        x,
        head_dim,
        weight: has_norm.then_some(weight),
        eps,
        angles,
        out: x,
    });
    let op = RotaryIntoAttention::new(rotaries, next).expect("whole heads are rotated in place");
    let scales = [&harness.product_scales(q)?, &harness.product_scales(k)?, &harness.product_scales(v)?];
    if has_norm { harness.measure(WithScales::new(op, scales)) } else { harness.measure(op) }
}

/// Returns the gradient of the norm's weight.
fn rotated_backward(attention: FlashAttentionBackward<'_>, harness: &Harness) -> Result<Tensor> {
    let FlashAttention { q, head_dim, is_int8, .. } = attention.forward;
    let x = &harness.random(q.rows(), q.cols())?;
    let weight = &harness.random_as(1, head_dim, Dtype::F32, 1.0)?;
    let d_weight = &harness.random_as(1, head_dim, Dtype::F32, 1.0)?;
    let angles = &far_angles(harness, q.rows(), head_dim)?;
    let next = RotaryBackward { x, weight, eps: 0.1, angles, gradient: attention.d_q, d_weight };
    let op = AttentionIntoRotaryBackward::new(attention, next).expect("whole heads are rotated");
    let scales = &harness.product_scales(x)?;
    if is_int8 { harness.measure(WithScales::new(op, [scales])) } else { harness.measure(op) }?;
    Ok(d_weight.clone())
}

fn modules((heads, kv_heads, head_dim): Heads, is_int8: bool) -> Vec<Module> {
    /// What a Hopper GPU gives a block.
    const MOST_SHARED_MEMORY: usize = 227 * 1024;
    let kernel = Kernel {
        heads,
        kv_heads,
        head_dim,
        value_dim: if head_dim == 192 { 128 } else { head_dim },
        anchored: true,
        is_int8,
        queries: 0,
    };
    let tilings = kernel.tilings().filter(|tiling| kernel.shared_memory(tiling) <= MOST_SHARED_MEMORY);
    tilings.map(|tiling| kernel.module_of(&tiling)).collect()
}

pub(crate) fn suite() -> Suite {
    let causal = |lengths: &[usize], window| (Span::causal(lengths, window), lengths.iter().sum());
    let small = (9, 3, 64);
    let usual = (8, 2, 128);
    let large = (6, 1, 256);
    let wide = (16, 2, 512);
    let latent = (3, 3, 192);
    let checks = [
        both("causal, packed rows", causal(&[1, 63, 64, 65, 300], None), small, Pass::Forward),
        both("causal, packed rows", causal(&[517, 2, 130], None), usual, Pass::Forward),
        both("causal, window 100", causal(&[400, 90], Some(100)), usual, Pass::Forward),
        both("causal, scaled", causal(&[150, 33], None), small, Pass::Scaled),
        both("causal, growing scores", causal(&[512], None), usual, Pass::Growing),
        vec![
            case("causal, RoPE", causal(&[333, 70], None), small, Pass::Rotated { has_norm: false }, true),
            case("causal, norms and RoPE", causal(&[333, 70], None), usual, Pass::Rotated { has_norm: true }, true),
            case("causal, norms and RoPE", causal(&[90], None), large, Pass::Rotated { has_norm: true }, true),
        ],
        both("causal, window 300", causal(&[45, 700], Some(300)), small, Pass::Forward),
        both("causal, gated", causal(&[200, 71], None), large, Pass::Gated),
        both("causal, window 128, sinks", causal(&[260, 3], Some(128)), (16, 2, 64), Pass::Sinks),
        both("causal, wide", causal(&[170, 1, 40], None), wide, Pass::Forward),
        both("causal, values of 128", causal(&[300, 17], None), latent, Pass::Narrow(128)),
        both("anchored, blocks of 16", anchored(&[(600, 40), (33, 1), (150, 8)], 16, None), usual, Pass::Backward),
        both("anchored, window 200, blocks of 5", anchored(&[(500, 61), (90, 3)], 5, Some(200)), usual, Pass::Backward),
        both("anchored, every token", anchored(&[(150, 150), (40, 30)], 8, None), usual, Pass::Backward),
        both("anchored, many jobs", anchored(&[(900, 70), (1100, 130)], 16, None), (4, 2, 64), Pass::Backward),
        both("causal, many rows", causal(&[37; 120], None), (8, 4, 64), Pass::Forward),
        both("anchored, blocks of 2", anchored(&[(200, 150), (2, 1)], 2, None), small, Pass::Backward),
        both("anchored, into RoPE", anchored(&[(600, 41), (90, 3)], 15, None), usual, Pass::BackwardRotated),
        both("anchored, into RoPE", anchored(&[(300, 290)], 8, None), small, Pass::BackwardRotated),
        both("anchored, window 32, blocks of 32", anchored(&[(140, 9)], 32, Some(32)), small, Pass::BackwardAllocating),
    ];
    let benches = [
        both("causal 4096", causal(&[4096], None), (32, 8, 128), Pass::Forward),
        vec![case(
            "causal 4096, norms and RoPE",
            causal(&[4096], None),
            (32, 8, 128),
            Pass::Rotated { has_norm: true },
            true,
        )],
        both("causal 4096", causal(&[4096], None), (24, 4, 256), Pass::Forward),
        both("causal 4096", causal(&[4096], None), wide, Pass::Forward),
        both("anchored 4096 with 512 blocks of 16", anchored(&[(4096, 512)], 16, None), (32, 8, 128), Pass::Forward),
        both("anchored backward", anchored(&[(4096, 512)], 16, None), (32, 8, 128), Pass::Backward),
        both("anchored backward, four rows", anchored(&[(4096, 512); 4], 16, None), (32, 8, 128), Pass::Backward),
        both("anchored, short rows", anchored(&[(660, 380), (300, 132)], 16, None), (32, 8, 128), Pass::Forward),
        both(
            "anchored backward, short rows",
            anchored(&[(660, 380), (300, 132)], 16, None),
            (32, 8, 128),
            Pass::Backward,
        ),
    ];
    let in_bf16 = [small, usual, large, wide, latent].into_iter().flat_map(|heads| modules(heads, false));
    let in_int8 = [small, usual, large].into_iter().flat_map(|heads| modules(heads, true));
    let backward = [small, usual].into_iter().flat_map(|(heads, kv_heads, head_dim)| {
        let variants = [Variant::Hopper, Variant::Portable, Variant::Int8];
        variants.map(|variant| gradient::module(variant, head_dim, heads / kv_heads))
    });
    let into_rotary = [
        into_rotary::module(64, false, true),
        into_rotary::module(128, false, true),
        into_rotary::module(128, true, false),
    ];
    Suite {
        checks: checks.into_iter().flatten().collect(),
        benches: benches.into_iter().flatten().collect(),
        modules: in_bf16.chain(in_int8).chain(backward).chain(into_rotary).collect(),
    }
}
