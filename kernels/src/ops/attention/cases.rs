//! Attention's checks and benchmarks.

use super::cuda::Kernel;
use super::{FlashAttention, FlashAttentionBackward, Span, Visibility, gradient};
use crate::Dtype;
use crate::cuda::Module;
use crate::harness::{Case, ROUNDED, Suite};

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
    Gated,
    Sinks,
    /// With values of this many dimensions.
    Narrow(usize),
    Backward,
    /// Without working memory.
    BackwardAllocating,
}

fn case(
    name: &str,
    (spans, keys): (Vec<Span>, usize),
    (heads, kv_heads, head_dim): (usize, usize, usize),
    pass: Pass,
) -> Case {
    let name = format!("attention {name}, {heads}/{kv_heads} heads of {head_dim}");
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
            .saving(logsumexps);
        let forward = if pass == Pass::Scaled { forward.scaled(1.0 / 64.0) } else { forward };
        if !matches!(pass, Pass::Backward | Pass::BackwardAllocating) {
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
        harness.measure(backward.with_sums((pass == Pass::Backward).then_some(sums)))?;
        Ok([out, d_q, d_k, d_v].map(Clone::clone).into())
    })
}

fn modules((heads, kv_heads, head_dim): (usize, usize, usize)) -> Vec<Module> {
    /// What a Hopper GPU gives a block.
    const MOST_SHARED_MEMORY: usize = 227 * 1024;
    let kernel = Kernel {
        heads,
        kv_heads,
        head_dim,
        value_dim: if head_dim == 192 { 128 } else { head_dim },
        anchored: true,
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
    let checks = vec![
        case("causal, packed rows", causal(&[1, 63, 64, 65, 300], None), small, Pass::Forward),
        case("causal, packed rows", causal(&[517, 2, 130], None), usual, Pass::Forward),
        case("causal, window 100", causal(&[400, 90], Some(100)), usual, Pass::Forward),
        case("causal, scaled", causal(&[150, 33], None), small, Pass::Scaled),
        case("causal, gated", causal(&[200, 71], None), large, Pass::Gated),
        case("causal, window 128, sinks", causal(&[260, 3], Some(128)), (16, 2, 64), Pass::Sinks),
        case("causal, wide", causal(&[170, 1, 40], None), wide, Pass::Forward),
        case("causal, values of 128", causal(&[300, 17], None), latent, Pass::Narrow(128)),
        case("anchored, blocks of 16", anchored(&[(600, 40), (33, 1), (150, 8)], 16, None), usual, Pass::Backward),
        case("anchored, window 200, blocks of 5", anchored(&[(500, 61), (90, 3)], 5, Some(200)), usual, Pass::Backward),
        case("anchored, every token", anchored(&[(150, 150), (40, 30)], 8, None), usual, Pass::Backward),
        case("anchored, many jobs", anchored(&[(900, 70), (1100, 130)], 16, None), (4, 2, 64), Pass::Backward),
        case("causal, many rows", causal(&[37; 120], None), (8, 4, 64), Pass::Forward),
        case("anchored, blocks of 2", anchored(&[(200, 150), (2, 1)], 2, None), small, Pass::Backward),
        case("anchored, window 32, blocks of 32", anchored(&[(140, 9)], 32, Some(32)), small, Pass::BackwardAllocating),
    ];
    let benches = vec![
        case("causal 4096", causal(&[4096], None), (32, 8, 128), Pass::Forward),
        case("causal 4096", causal(&[4096], None), (24, 4, 256), Pass::Forward),
        case("causal 4096", causal(&[4096], None), wide, Pass::Forward),
        case("anchored 4096 with 512 blocks of 16", anchored(&[(4096, 512)], 16, None), (32, 8, 128), Pass::Forward),
        case("anchored backward", anchored(&[(4096, 512)], 16, None), (32, 8, 128), Pass::Backward),
        case("anchored backward, four rows", anchored(&[(4096, 512); 4], 16, None), (32, 8, 128), Pass::Backward),
        case("anchored, short rows", anchored(&[(660, 380), (300, 132)], 16, None), (32, 8, 128), Pass::Forward),
        case(
            "anchored backward, short rows",
            anchored(&[(660, 380), (300, 132)], 16, None),
            (32, 8, 128),
            Pass::Backward,
        ),
    ];
    let forward = [small, usual, large, wide, latent].map(modules).concat();
    let backward = [small, usual].into_iter().flat_map(|(heads, kv_heads, head_dim)| {
        [false, true].map(|is_hopper| gradient::module(is_hopper, head_dim, heads / kv_heads))
    });
    Suite { checks, benches, modules: forward.into_iter().chain(backward).collect() }
}
