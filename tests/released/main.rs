//! Rust that was written against the last release goes on compiling, and the deprecated wrappers behave as it did.
#![allow(deprecated)]

mod api;
/// The release's example plugin, unchanged.
#[allow(dead_code, unsafe_code)]
#[path = "plugin/main.rs"]
mod plugin;

use dflash_flow::kernels::ops::*;
use dflash_flow::kernels::{Arena, DeviceId, Devices, Dtype, Options, Stream, Tensor};
use dflash_flow::models::drafter::{Architecture, DrafterConfig, Overrides, choose_mask_token};
use dflash_flow::models::target::{Family, Mixer, Tapped, TargetConfig};
use serde_json::{Value, json};

fn stream() -> Stream {
    Devices::new(Options { threads: 1, ..Options::default() }).open(DeviceId::Cpu(0)).unwrap().stream().unwrap()
}

fn config(changes: Value) -> TargetConfig {
    let mut config = json!({
        "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 8, "num_attention_heads": 4,
        "num_key_value_heads": 2, "vocab_size": 250_000, "eos_token_id": 2, "linear_num_key_heads": 1,
        "linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8,
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    TargetConfig::from_json(&config).unwrap()
}

#[test]
fn a_target_config_has_its_fields() {
    let qwen2 = config(json!({"model_type": "qwen2", "use_sliding_window": true, "max_window_layers": 7}));
    assert_eq!((qwen2.family, qwen2.qkv_bias, qwen2.output_bias, qwen2.mlp_bias), (Family::Qwen2, true, false, false));
    assert_eq!(qwen2.layers[6..], [Mixer::Attention(None), Mixer::Attention(Some(4096))]);
    assert_eq!((qwen2.cache_bytes(Dtype::F32), &qwen2.end_tokens[..]), ((8 * 2 * 32 * 4, 0), &[2][..]));
    let hybrid = config(json!({"model_type": "qwen3_5_text"}));
    assert_eq!((hybrid.shape.heads, hybrid.shape.head_dim, hybrid.rotary_dims), (4, 256, 64));
    assert!(matches!(hybrid.layers[2..4], [Mixer::Delta(_), Mixer::Attention(None)]));
    assert_eq!((Tapped::only(&[1, 3]).width(&hybrid), Tapped::only(&[1, 3]).depth(&hybrid)), (128, 4));
}

#[test]
fn a_drafter_config_takes_its_familys_defaults_and_survives_json() {
    let target = config(json!({"model_type": "qwen3_5_text"}));
    let mask_token = choose_mask_token(None, &target, None).unwrap();
    let given = Overrides { architecture: Some(Architecture::Dflash2), layers: Some(2), ..Overrides::default() };
    let drafter = DrafterConfig::for_target(&target, &target.default_taps(), 16, mask_token, &given).unwrap();
    assert_eq!((mask_token, drafter.shape.heads, drafter.sliding_window), (248_070, 32, Some(2048)));
    assert_eq!((drafter.dflash2.unwrap().selector_rank, drafter.tensors().len()), (256, 3 + 2 * 15 + 3));
    assert_eq!(DrafterConfig::from_json(&drafter.to_json(&target)).unwrap(), drafter);
}

#[test]
fn the_earlier_operations_compute_what_they_did() {
    let stream = &stream();
    let arena = &Arena::new(stream, 1 << 16).unwrap();
    let matrix = |rows, values: &[f32]| stream.tensor(rows, values.len() / rows, values).unwrap();
    let assert_near = |tensor: &Tensor, expected: &[f32]| {
        let found = stream.read(tensor).unwrap();
        assert!(found.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-5), "{found:?}");
    };

    // The second token scores the keys 0 and ln 3.
    let q = &matrix(2, &[1.0; 8]);
    let k = &matrix(2, &[[0.0; 4], [3f32.ln() / 2.0; 4]].concat());
    let v = &matrix(2, &[[4.0; 4], [8.0; 4]].concat());
    let out = &matrix(2, &[0.0; 8]);
    let visibility = &Visibility::new(stream, arena, &Span::causal(&[2], None), 2).unwrap();
    stream.run(Attention { q, k, v, head_dim: 4, visibility, gate: None, out, log_sums: None }).unwrap();
    assert_near(out, &[[4.0; 4], [7.0; 4]].concat());
    assert!(stream.run(Attention { q, k, v, head_dim: 4, visibility, gate: None, out: v, log_sums: None }).is_err());

    let runs = &Runs::new(stream, arena, &[Run { first: 0, count: 2, position: 0, base: 0, slot: 0 }]).unwrap();
    let partials = &stream.alloc(2, CachedAttention::working_width(runs, 1, 1, 4), Dtype::F32).unwrap();
    let both = CachedAttention { q, k, v, head_dim: 4, runs, window: None, causal: false, gate: None, partials, out };
    stream.run(both).unwrap();
    assert_near(out, &[7.0; 8]);

    // Both labels are certain, so the first slot weighs 2 and the second 1.
    let outcomes = &matrix(2, &[3.0, 1.0, 0.0, 0.0, 5.0, 0.0, 0.0, 0.0]);
    let ranks = &stream.tensor(3, 1, &[NO_ROW, 0, 1]).unwrap();
    let weights = &matrix(2, &[0.0; 2]);
    let totals = &matrix(1, &[0.0; Totals::WIDTH]);
    stream.run(Dpace { outcomes, ranks, block_size: 3, weights, gradient: None }).unwrap();
    stream.run(Tally { outcomes, weights, ranks, block_size: 3, rows: 4, tokens: 9, per_row: true, totals }).unwrap();
    assert_near(totals, &[11.0, 4.0, 1.0, 2.0, 1.0, 1.0, 4.0, 9.0]);

    let x = &matrix(1, &[3.0; 16]);
    let normed = &matrix(1, &[0.0; 16]);
    let out =
        &Quantised::room(x, false, Fp8::E4m3, stream, |rows, cols, dtype| stream.alloc(rows, cols, dtype)).unwrap();
    let maker = Maker::Norm(RmsNorm { x, weight: x, eps: 0.0, out: normed });
    stream.run(QuantiseMade { maker, keeps: true, out }).unwrap();
    assert_near(normed, &[3.0; 16]);
    assert_near(&out.values, &[448.0; 16]);
}
