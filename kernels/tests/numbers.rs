//! The CPU twins against values worked out in another way.

use dflash_kernels::ops::*;
use dflash_kernels::{Arena, DeviceId, DeviceOptions, Devices, Dtype, Stream, Tensor};

fn stream_with(threads: usize) -> Stream {
    let mut options = DeviceOptions::default();
    options.threads = threads;
    Devices::with_options(options).open(DeviceId::Cpu(0)).unwrap().stream().unwrap()
}

fn noise(stream: &Stream, rows: usize, cols: usize, seed: u64) -> Tensor {
    let tensor = stream.alloc(rows, cols, Dtype::F32).unwrap();
    stream.run(Fill::normal(&tensor, seed, 0.3)).unwrap();
    tensor
}

#[test]
fn every_case_and_candidate_gives_the_same_bits_on_any_number_of_threads() {
    let one = stream_with(1);
    let several = stream_with(5);
    for case in suites().into_iter().flat_map(|suite| suite.checks) {
        assert!(case.check(several.device(), one.device()).unwrap().iter().all(|&error| error == 0.0), "{}", case.name);
    }
}

#[test]
fn products_give_the_same_bits_on_any_number_of_threads() {
    let streams = [1, 2, 7].map(stream_with);
    for (tokens, inputs, outputs) in
        [(1, 700, 900), (2, 64, 3000), (17, 1500, 16), (300, 576, 1536), (1100, 40, 9), (65, 3000, 130)]
    {
        let [first, rest @ ..] = streams.each_ref().map(|stream| {
            let x = noise(stream, tokens, inputs, 1);
            let weight = noise(stream, outputs, inputs, 2);
            let y = noise(stream, tokens, outputs, 3);
            stream.run(Matmul::linear(&x, &weight, &y).plus(&y)).unwrap();
            stream.run(Matmul::input_gradient(&y, &weight, &x)).unwrap();
            stream.run(Matmul::weight_gradient(&y, &x, &weight)).unwrap();
            stream.read(&weight).unwrap()
        });
        assert!(rest.iter().all(|other| *other == first), "{tokens} x {inputs} -> {outputs}");
    }
}

/// Each update is far below bf16's spacing at 1, so only f32 master weights move at all.
#[test]
fn a_hundred_small_steps_add_up_in_bf16_across_a_reload() {
    let mut state = [[1f32; 4], [0.0; 4], [0.0; 4]].map(Vec::from);
    let mut rounded_weight = 1.0;
    for updates in [1..=50, 51..=100] {
        let stream = &stream_with(1);
        let [weights, mean, square] = &state.each_ref().map(|values| stream.tensor(1, 4, values).unwrap());
        let gradients = &stream.alloc(1, 4, Dtype::F32).unwrap();
        let rounded = stream.alloc(1, 4, Dtype::Bf16).unwrap();
        let partials = &stream.alloc(1, SumSquares::PARTIALS, Dtype::F32).unwrap();
        let divisor = &stream.tensor(1, 1, &[2f32]).unwrap();
        for update in updates {
            stream.run(Fill::constant(gradients, 0.3)).unwrap();
            stream.run(SumSquares { x: gradients, minus: None, partials }).unwrap();
            let rounded = Some(&rounded);
            let lr = 1e-4;
            stream
                .run(AdamW {
                    weights,
                    gradients,
                    mean,
                    square,
                    rounded,
                    clipping: Clipping { partials, divisor, clip: 1.0 },
                    lr,
                    weight_decay: 0.0,
                    update,
                })
                .unwrap();
        }
        state = [weights, mean, square].map(|tensor| stream.read(tensor).unwrap());
        rounded_weight = stream.read(&rounded).unwrap()[0];
    }
    assert!((state[0][0] - 0.99).abs() < 1e-5, "{}", state[0][0]);
    assert_eq!(rounded_weight, half::bf16::from_f32(0.99).to_f32());
}

#[test]
fn fp8_rounds_to_the_nearest_even_value_and_saturates() {
    let least = 2f32.powi(-9);
    let e4m3 = [17.0, 19.0, -0.3, 447.0, 1e9, least * 0.5, least * 1.5, least * 0.51];
    assert_eq!(e4m3.map(|value| Fp8::E4m3.round(value)), [16.0, 20.0, -0.3125, 448.0, 448.0, 0.0, least * 2.0, least]);
    // E5M2 is the upper byte of an f16.
    for bits in (0..0x7b00).step_by(0x100) {
        let [value, just_above, next] =
            [bits, bits + 0x7f, bits + 0x100].map(|bits| half::f16::from_bits(bits).to_f32());
        assert_eq!([value, just_above, next * 0.99].map(|value| Fp8::E5m2.round(value)), [value, value, next]);
    }
}

#[test]
fn bounded_rows_are_short_and_keep_their_values_and_others_are_refused() {
    let stream = &stream_with(2);
    let noise = stream.read(&noise(stream, 1, 4096, 1)).unwrap();
    let with_outlier: Vec<_> = [900.0].iter().chain(&noise[1..]).copied().collect();
    let tiny: Vec<_> = noise.iter().map(|value| value * 1e-25).collect();
    let rows = [noise, with_outlier, tiny, vec![-7.0; 4096], vec![0.0; 4096]];
    let x = &stream.tensor(rows.len(), 4096, &rows.concat()).unwrap();
    let room = || Quantised::room(x, false, Fp8::E4m3, stream, |rows, cols, dtype| stream.alloc(rows, cols, dtype));
    let [full, at_once, afterwards] = &[(); 3].map(|()| room().unwrap());
    for out in [full, afterwards] {
        stream.run(Quantise { x, transpose: false, out }).unwrap();
    }
    stream.run(BoundRows::new(afterwards)).unwrap();
    stream.run(QuantiseBounded::new(x, at_once)).unwrap();

    let row = |of: &Quantised, i: usize| {
        (stream.read(&of.values.slice_rows(i..i + 1)).unwrap(), stream.read(&of.scales).unwrap()[i])
    };
    for (bounded, i) in [at_once, afterwards].into_iter().flat_map(|rows| (0..5).map(move |i| (rows, i))) {
        let (values, scale) = row(bounded, i);
        let (expected, full_scale) = row(full, i);
        assert!(values.iter().map(|value| value * value).sum::<f32>().sqrt() <= 255.0, "row {i}");
        for (value, expected) in values.iter().zip(expected.iter().map(|value| value * (full_scale / scale))) {
            let subnormal_step = if expected.abs() <= 1.0 / 64.0 { 1.0 / 512.0 } else { 0.0 };
            assert!((value - expected).abs() <= subnormal_step, "row {i}: {value}, not {expected}");
        }
    }
    let out = &stream.alloc(5, 16, Dtype::F32).unwrap();
    let b = &Quantised {
        values: stream.alloc(16, 4096, Dtype::F32).unwrap(),
        scales: stream.alloc(1, 16, Dtype::F32).unwrap(),
        format: Fp8::E4m3,
    };
    let multiply = |a| stream.run(BoundedMatmul::new(ScaledMatmul { a, b, fast: true, add: None, out }));
    multiply(at_once).unwrap();
    assert!(multiply(full).unwrap_err().to_string().contains("too long for sums in FP16"));
}

#[test]
fn rotary_angles_at_position_32000_are_f32() {
    let stream = stream_with(1);
    let positions = &stream.tensor(2, 1, &[32_000u32, 32_001]).unwrap();
    let frequencies = &stream.tensor(1, 1, &[1f32]).unwrap();
    let out = &stream.alloc(2, 2, Dtype::F32).unwrap();
    stream.run(RotaryTable { positions, frequencies, scale: 1.0, out }).unwrap();
    let expected = [32_000f64.cos(), 32_000f64.sin(), 32_001f64.cos(), 32_001f64.sin()];
    assert!(
        stream
            .read(out)
            .unwrap()
            .iter()
            .zip(expected)
            .all(|(&found, expected)| (f64::from(found) - expected).abs() < 1e-6)
    );
    assert!(
        stream
            .run(RotaryTable { positions, frequencies, scale: 1.0, out: &stream.alloc(2, 2, Dtype::Bf16).unwrap() })
            .is_err()
    );
}

/// Only the first columns are scored, so that few of the pages are ever touched.
#[test]
fn the_last_row_past_two_to_the_31_elements_is_right() {
    let stream = stream_with(2);
    let rows = 8650;
    let logits = &stream.alloc(rows, 248_320, Dtype::F32).unwrap().slice_cols(0..2);
    stream.write(&logits.slice_rows(rows - 1..rows), &[0.0, 3f32.ln()]).unwrap();
    let labels = &stream.tensor(rows, 1, &vec![1u32; rows]).unwrap();
    let weights = &stream.tensor(rows, 1, &vec![2f32; rows]).unwrap();
    let outcomes = &stream.alloc(rows, Outcome::WIDTH, Dtype::F32).unwrap();
    stream.run(CrossEntropy { logits, labels, teacher: None, weights, outcomes }).unwrap();
    let found = [logits, &outcomes.slice_cols(0..2)]
        .map(|tensor| stream.read(&tensor.slice_rows(rows - 2..rows)).unwrap())
        .concat();
    let expected = [1.0, -1.0, 0.5, -0.5, 2f32.ln(), 0.0, -0.75f32.ln(), 1.0];
    assert!(found.iter().zip(expected).all(|(found, expected)| (found - expected).abs() < 1e-6), "{found:?}");
}

#[test]
fn acceptance_ends_at_a_wrong_slot_and_at_one_that_does_not_count() {
    let stream = stream_with(1);
    // Three blocks of four: all right; right, wrong, right; right, not counted, right.
    let right = [1, 1, 1, 1, 0, 1, 1, 1].map(|right| [1.5, right as f32, 0.0, 0.0]);
    let slot_rows = &stream.tensor(12, 1, &[NO_ROW, 0, 1, 2, NO_ROW, 3, 4, 5, NO_ROW, 6, NO_ROW, 7]).unwrap();
    let outcomes = &stream.tensor(8, Outcome::WIDTH, right.as_flattened()).unwrap();
    let weights = &stream.tensor(8, 1, &[0.5f32; 8]).unwrap();
    let totals = &stream.alloc(1, Totals::WIDTH, Dtype::F32).unwrap();
    stream.run(TallyMetrics::new(ScoredSlots::new(outcomes, weights, slot_rows, 4), (2, 9), false, totals)).unwrap();
    let by_slot = |first: [f32; 4]| std::array::from_fn(|slot| first.get(slot).copied().unwrap_or(0.0));
    let expected = Totals {
        counted_by_slot: by_slot([0.0, 3.0, 2.0, 3.0]),
        correct_by_slot: by_slot([0.0, 3.0, 1.0, 3.0]),
        loss: 6.0,
        weight: 4.0,
        correct: 7.0,
        counted: 8.0,
        accepted: 5.0,
        blocks: 3.0,
        rows: 2.0,
        tokens: 9.0,
    };
    assert_eq!(bytemuck::cast_slice::<_, Totals>(&stream.read(totals).unwrap()), [expected]);
}

#[test]
fn a_slowly_decaying_state_and_the_convolution_restart_at_each_row() {
    let stream = &stream_with(2);
    let arena = Arena::new(stream, 1 << 20).unwrap();
    let inputs = noise(stream, 100, 26, 1);
    let taps = &noise(stream, 24, 4, 2);
    let slow = &stream.tensor(1, 1, &[-7f32]).unwrap();
    let last_row = |lengths: &[usize]| {
        let positions: Vec<u32> = lengths.iter().flat_map(|&length| 0..length as u32).collect();
        let tokens = positions.len();
        let segments = &Segments::new(stream, &arena, lengths, 1).unwrap();
        let [x, a, b] = &inputs.slice_rows(100 - tokens..100).split([24, 1, 1]);
        let mixed = &arena.take(tokens, 24).unwrap();
        let out = &arena.take(tokens, 8).unwrap();
        stream
            .run(DeltaConv {
                x,
                taps,
                positions: &stream.tensor(tokens, 1, &positions).unwrap(),
                key_heads: 1,
                key_dim: 8,
                out: mixed,
            })
            .unwrap();
        let [q, k, v] = &mixed.split([8; 3]);
        stream.run(GatedDelta { q, k, v, key_dim: 8, a, b, a_log: slow, dt_bias: slow, segments, out }).unwrap();
        stream.read(&out.slice_rows(tokens - 30..tokens)).unwrap()
    };
    assert_eq!(last_row(&[70, 30]), last_row(&[30]));
    assert_ne!(last_row(&[100])[8 * 29..], last_row(&[30])[8 * 29..]);
}

#[test]
fn attention_over_an_fp8_kv_cache_is_off_by_its_rounding_alone() {
    let stream = &stream_with(1);
    let arena = Arena::new(stream, 1 << 16).unwrap();
    let runs = &Runs::new(stream, &arena, &[Run { first: 0, count: 9, position: 91, base: 0, slot: 0 }]).unwrap();
    let indices = &stream.tensor(100, 1, &(0..100).collect::<Vec<u32>>()).unwrap();
    let attend = |is_fp8| {
        let [x, v] = &noise(stream, 100, 256, 1).split([128; 2]);
        // Each head has its own scales, so one that is far smaller than the other keeps its precision.
        stream.run(Scale::new(x, 4.0)).unwrap();
        stream.run(Scale::new(&v.slice_cols(0..64), 1e-6)).unwrap();
        let table = &KvTable::new(100, 2, 64, is_fp8, stream).unwrap();
        let k = Rotary { x, head_dim: 64, weight: None, eps: 0.0, angles: &v.slice_cols(0..0), out: x };
        stream.run(StoreKv::new(None, k, v, indices, table)).unwrap();
        let partials = &stream.alloc(9, DecodeAttention::working_width(runs, 4, 2, 64), Dtype::F32).unwrap();
        let out = noise(stream, 9, 256, 2);
        stream.run(DecodeAttention::over(&noise(stream, 9, 256, 3), table, runs, partials, &out)).unwrap();
        stream.read(&out).unwrap()
    };
    let [exact, rounded] = [false, true].map(attend);
    for (exact, rounded) in exact.chunks(64).zip(rounded.chunks(64)) {
        let error: f32 = exact.iter().zip(rounded).map(|(a, b)| (a - b).powi(2)).sum();
        let distance = (error / exact.iter().map(|a| a * a).sum::<f32>()).sqrt();
        assert!((0.005..0.05).contains(&distance), "{distance}");
    }
}

/// The result, then the gradients of queries, keys and values, for one head of 128.
fn attention_with_gradients(stream: &Stream, [q, k, v, d_out]: &[Tensor; 4], is_int8: bool) -> [Vec<f32>; 4] {
    let tokens = k.rows() - q.rows();
    let spans: Vec<_> = (0..q.rows()).map(|i| Span { context: 0..i + 9, block: tokens + i..tokens + i + 1 }).collect();
    let visibility = &Visibility::new(stream, &Arena::new(stream, 1 << 16).unwrap(), &spans, k.rows()).unwrap();
    let [out, d_q, d_k, d_v] = &[q, q, k, k].map(|like| noise(stream, like.rows(), like.cols(), 0));
    let [logsumexps, offsets] = &[0, 0].map(|seed| noise(stream, 1, q.rows(), seed));
    let forward = FlashAttention::new([q, k, v], 128, visibility, out).scaled(1.0).saving(logsumexps).in_int8(is_int8);
    stream.run(forward).unwrap();
    stream.run(FlashAttentionBackward::new(forward, d_out, offsets, [d_q, d_k, d_v])).unwrap();
    [out, d_q, d_k, d_v].map(|tensor| stream.read(tensor).unwrap())
}

/// The expected errors are those of the same rounding of these inputs in PyTorch. Without the Hadamard transform, a
/// channel 40 times as large as the others gives 0.077 to 0.087. With it, the queries' gradient still gets that channel
/// times what the values' rounding leaves of a sum that should be zero.
#[test]
fn attention_in_int8_is_close_to_exact_also_with_an_outlying_channel() {
    let stream = &stream_with(1);
    for (outlier, expected) in
        [(0.0, [0.01056, 0.01702, 0.01671, 0.01005]), (12.0, [0.02019, 0.04048, 0.02104, 0.01857])]
    {
        let inputs = [(70, 1), (170, 2), (170, 3), (70, 4)].map(|(rows, seed)| noise(stream, rows, 128, seed));
        let [q, k, ..] = &inputs;
        stream.run(Fill::constant(&k.slice_cols(0..1), outlier)).unwrap();
        stream.run(Fill::constant(&q.slice_cols(0..1), 0.1)).unwrap();
        let [exact, rounded] = [false, true].map(|is_int8| attention_with_gradients(stream, &inputs, is_int8));
        for ((exact, rounded), expected) in exact.iter().zip(&rounded).zip(expected) {
            let missed: f32 = exact.iter().zip(rounded).map(|(a, b)| (a - b).powi(2)).sum();
            let error = (missed / exact.iter().map(|a| a * a).sum::<f32>()).sqrt();
            assert!((error / expected - 1.0).abs() < 0.01, "{error} for {expected} with an outlier of {outlier}");
        }
    }
}
