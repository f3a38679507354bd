//! The checks and benchmarks of attention in decoding.

use super::{DecodeAttention, FusedDecodeAttention, fp8_module, fused, module};
use crate::harness::{Case, Harness, ROUNDED, Suite};
use crate::ops::fused_quantise::ROUNDED_APART;
use crate::ops::rope::far_angles;
use crate::ops::{Fp8, KvTable, Rotary, Run, Runs, Scale, ScaledMatmul, StoreKv};
use crate::{Dtype, Result};

/// Random keys and values in FP8. The first tokens' values are far smaller, as those of attention sinks are.
fn fp8_table(harness: &Harness, tokens: usize, heads: usize, head_dim: usize) -> Result<KvTable> {
    let table = KvTable::new(tokens, heads, head_dim, true, &harness.stream)?;
    let [x, v] = &harness.random(tokens, 2 * heads * head_dim)?.split([heads * head_dim; 2]);
    harness.stream.run(Scale::new(&v.slice_rows(0..20), 1.0 / 1024.0))?;
    let k = Rotary { x, head_dim, weight: None, eps: 0.0, angles: &far_angles(harness, tokens, head_dim)?, out: x };
    harness.stream.run(StoreKv::new(None, k, v, &harness.column(0..tokens)?, &table)).map(|()| table)
}

/// Rows of (position, count), with heads of (query, key, dimensions).
fn case(
    rows: Vec<(usize, usize)>,
    (heads, kv_heads, head_dim): (usize, usize, usize),
    window: Option<usize>,
    causal: bool,
    is_fp8: bool,
) -> Case {
    let name = format!(
        "cached attention (decode) {} x {:?}, {heads}/{kv_heads} of {head_dim}, window {window:?}, causal {causal}{}",
        rows.len(),
        rows[0],
        if is_fp8 { ", fp8" } else { "" }
    );
    Case::new(name, ROUNDED, move |harness| {
        let mut runs = Vec::new();
        let mut tokens = 0;
        let mut keys = 3;
        for &(position, count) in &rows {
            runs.push(Run { first: tokens, count, position, base: keys, slot: 0 });
            (tokens, keys) = (tokens + count, keys + position + count);
        }
        let runs = &Runs::new(&harness.stream, &harness.arena, &runs)?;
        let q_width = heads * head_dim;
        let table = &if is_fp8 {
            fp8_table(harness, keys, kv_heads, head_dim)?
        } else {
            let [k, v] = harness.random(keys, 2 * kv_heads * head_dim)?.split([kv_heads * head_dim; 2]);
            // Latent attention's values are a part of its keys.
            KvTable { v: if head_dim == 576 { k.slice_cols(64..576) } else { v }, k, scales: None, head_dim }
        };
        let value_dim = head_dim.min(512);
        let q = &harness.random(tokens, q_width)?;
        let out = &harness.output(tokens, heads * value_dim)?;
        let sinks = (heads == 16).then(|| harness.random_as(1, heads, Dtype::F32, 3.0)).transpose()?;
        let partials =
            &harness.output_as(tokens, DecodeAttention::working_width(runs, heads, kv_heads, value_dim), Dtype::F32)?;
        let gate = (head_dim == 256).then(|| harness.random(tokens, q_width)).transpose()?;
        let op = DecodeAttention::over(q, table, runs, partials, out).masked(window, causal).gated(gate.as_ref());
        let op = if head_dim == 64 { op.scaled(1.0 / 64.0) } else { op };
        harness.measure(op.with_sinks(sinks.as_ref()))?;
        Ok(vec![out.clone()])
    })
}

/// Rows with a new token each, after `lengths` others. The rounded result is checked through a product that takes it, and
/// what was stored through a later attention.
fn fused_case(lengths: Vec<usize>, [heads, kv_heads, head_dim, rotary]: [usize; 4], window: Option<usize>) -> Case {
    let rows = lengths.len();
    let name =
        format!("cached attention (decode), fused, {rows} x {}, {heads}/{kv_heads} of {head_dim}", lengths[rows - 1]);
    Case::new(name, ROUNDED_APART, move |harness| {
        let stream = &harness.stream;
        let apart = lengths[rows - 1] + 1;
        let run = |(first, &position)| Run { first, count: 1, position, base: first * apart, slot: 0 };
        let runs: Vec<_> = lengths.iter().enumerate().map(run).collect();
        let indices = &harness.column(runs.iter().map(|run| run.base + run.position))?;
        let runs = &Runs::new(stream, &harness.arena, &runs)?;
        let table = &fp8_table(harness, rows * apart, kv_heads, head_dim)?;
        let widths = [heads, kv_heads, kv_heads, heads, heads].map(|count| count * head_dim);
        let [q, k, v, gate, later] = &harness.random(rows, widths.iter().sum())?.split(widths);
        let angles = &far_angles(harness, rows, rotary)?;
        let weights = harness.random_as(2, head_dim, Dtype::F32, 0.7)?;
        let [of_q, of_k] = &[0, 1].map(|row| weights.slice_rows(row..row + 1));
        let rotary = |x, weight, eps| Rotary { x, head_dim, weight: Some(weight), eps, angles, out: x };
        let store = StoreKv::new(Some(rotary(q, of_q, 0.1)), rotary(k, of_k, 0.3), v, indices, table);

        let width = DecodeAttention::working_width(runs, heads, kv_heads, head_dim);
        let partials = &harness.output_as(rows, width, Dtype::F32)?;
        let out = &harness.output(rows, q.cols())?;
        let sinks = (head_dim == 64).then(|| harness.random_as(1, heads, Dtype::F32, 3.0)).transpose()?;
        let attention = DecodeAttention::over(q, table, runs, partials, out).masked(window, true);
        let attention = attention.gated((head_dim == 256).then_some(gate)).with_sinks(sinks.as_ref());
        let a = &harness.fp8_room(out, false, Fp8::E4m3)?;
        harness.measure(FusedDecodeAttention::new(store, attention, a))?;

        let b = &harness.quantised(&harness.random(256, out.cols())?, false, Fp8::E4m3, false)?;
        let product = harness.output(rows, 256)?;
        stream.run(ScaledMatmul { a, b, fast: false, add: None, out: &product })?;
        stream.run(DecodeAttention::over(later, table, runs, partials, out))?;
        Ok(vec![product, out.clone()])
    })
}

pub(in crate::ops) fn suite() -> Suite {
    let many = |rows: usize| (0..rows).map(|row| (row * 450 / rows, 1)).collect();
    let checks = |is_fp8| {
        [
            case(vec![(1500, 16), (0, 1), (31, 3)], (8, 2, 128), None, true, is_fp8),
            case(vec![(300, 8), (2, 8)], (9, 3, 64), Some(40), true, is_fp8),
            case(vec![(77, 32), (5, 2)], (6, 1, 256), None, false, is_fp8),
            case(vec![(200, 8), (0, 2)], (16, 2, 64), Some(128), true, is_fp8),
            // So many rows that their keys are not split.
            case(many(150), (8, 8, 128), Some(200), false, is_fp8),
            case(vec![(20, 2); 130], (16, 4, 256), None, true, is_fp8),
        ]
    };
    let wide = [
        case(vec![(700, 5), (9, 1)], (8, 2, 512), None, true, false),
        case(vec![(333, 4), (0, 1)], (20, 1, 576), None, true, false),
    ];
    let benches = |is_fp8| {
        [
            case(vec![(400, 1); 256], (32, 8, 128), None, true, is_fp8),
            case(vec![(256, 1); 256], (24, 4, 256), None, true, is_fp8),
            case(vec![(600, 1)], (32, 8, 128), None, true, is_fp8),
        ]
    };
    let fused_checks = [
        fused_case((0..70).collect(), [16, 8, 128, 128], None),
        fused_case((0..130).map(|row| row / 4).collect(), [12, 4, 256, 64], None),
        fused_case((0..180).map(|row| row / 4).collect(), [24, 3, 64, 64], Some(9)),
        fused_case(vec![0, 40], [4, 2, 128, 128], None),
    ];
    let fused_benches =
        [fused_case(vec![400; 256], [32, 8, 128, 128], None), fused_case(vec![256; 256], [24, 4, 256, 64], None)];
    let native = [module(128, 128, 4), module(256, 256, 6), module(576, 512, 20)];
    let in_fp8 = [fp8_module(128, 4), fused::module([8, 4], 128, 128), fused::module([4, 6], 256, 64)];
    Suite {
        checks: [false, true].into_iter().flat_map(checks).chain(wide).chain(fused_checks).collect(),
        benches: [false, true].into_iter().flat_map(benches).chain(fused_benches).collect(),
        modules: [native, in_fp8].concat(),
    }
}
