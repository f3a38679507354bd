//! What is read from a target's config, and what is written into a drafter's.

use dflash_kernels::Dtype;

use crate::Shape;
use crate::drafter::{DrafterOverrides, DrafterSpec, LayerType, Schedule, default_gamma};
use crate::layers::{AttentionSpec, MixerSpec, RopeSpec};
use crate::spec::ModelSpec;
use serde_json::{Value, json};

fn config(changes: Value) -> Result<ModelSpec, String> {
    let mut config = json!({
        "model_type": "llama", "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 32,
        "num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 100, "eos_token_id": [2, 99], "bos_token_id": 1,
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    ModelSpec::from_json(&config)
}

fn attention(spec: &ModelSpec, layer: usize) -> &AttentionSpec {
    let MixerSpec::Attention(attention) = &spec.layers[layer].mixer else { panic!("layer {layer} does not attend") };
    attention
}

#[test]
fn the_rope_base_and_head_size_are_read_and_never_defaulted() {
    let target =
        config(json!({"head_dim": 48, "rope_parameters": {"rope_type": "default", "rope_theta": 5e6}})).unwrap();
    let AttentionSpec { head_dim, rope: RopeSpec { rope, dims, .. }, .. } = attention(&target, 0);
    assert_eq!((*head_dim, *dims, rope.base), (48, 48, 5e6));
    assert!((rope.frequencies(48)[12] - 5e6f32.powf(-0.5)).abs() < 1e-9);
}

#[test]
fn what_cannot_be_run_is_refused_by_name() {
    for (changes, message) in [
        (json!({"model_type": "gemma3"}), "\"gemma3\" is not supported"),
        (json!({"num_experts": 128}), "a mixture of 128 experts, but model_type \"llama\" is dense"),
        (json!({"model_type": "mixtral"}), "\"mixtral\" is not supported"),
        (json!({"model_type": "gpt_oss", "swiglu_limit": 9}), "swiglu_limit 9 is not supported"),
        (json!({"model_type": "gpt_oss", "num_local_experts": 4, "num_experts_per_tok": 5}), "cannot take 5 of 4"),
        (json!({"model_type": "gpt_oss", "num_local_experts": 2048, "num_experts_per_tok": 5}), "limits are 1024"),
        (json!({"model_type": "glm4_moe", "scoring_func": "softmax"}), "scoring_func \"softmax\""),
        (json!({"model_type": "minimax_m2", "qk_norm_type": "per_head"}), "qk_norm_type"),
        (json!({"model_type": "gemma4_text", "use_bidirectional_attention": "all"}), "use_bidirectional_attention"),
        (json!({"model_type": "gemma4_text", "per_layer_config": {"05": {"sliding_window": 3}}}), "per_layer_config"),
        (json!({"model_type": "gemma4_text", "num_kv_shared_layers": 30}), "no earlier one like it"),
        (json!({"quantization_config": {"quant_method": "bitsandbytes"}}), "quantised (bitsandbytes)"),
        (json!({"quantization_config": {"quant_algo": "W4A8_AWQ"}}), "quantised (modelopt, W4A8_AWQ)"),
        (json!({"quantization_config": {"quant_method": "awq", "version": "GEMV"}}), "version \"gemv\""),
        (json!({"quantization_config": {"quant_method": "gptq", "bits": 3}}), "bits 3"),
        (json!({"quantization_config": {"quant_method": "gptq", "checkpoint_format": "marlin"}}), "marlin"),
        (
            json!({"quantization_config": {"quant_method": "fp8", "transform_config": {"config_groups": {}}}}),
            "transform_config",
        ),
        (json!({"rope_scaling": {"rope_type": "longrope"}}), "longrope"),
        (json!({"hidden_act": "gelu"}), "gelu"),
        (json!({"num_key_value_heads": 3}), "4 query heads cannot share 3"),
        (json!({"num_attention_heads": 0}), "num_attention_heads is 0"),
        (json!({"hidden_size": null}), "hidden_size is missing"),
    ] {
        let error = config(changes).unwrap_err();
        assert!(error.contains(message), "{error}");
    }
}

#[test]
fn taps_follow_the_formula_and_never_reach_the_last_layer() {
    let taps = |layers| config(json!({"num_hidden_layers": layers})).unwrap().default_taps();
    let expected: [&[usize]; 7] =
        [&[0], &[1], &[2], &[1, 2], &[1, 8, 14, 20, 27], &[1, 9, 17, 25, 33], &[1, 16, 31, 46, 61]];
    assert_eq!([2, 3, 4, 5, 30, 36, 64].map(taps), expected);
    let target = config(json!({})).unwrap();
    for tap in [31, 33] {
        let error = target.check_taps(&[1, tap]).unwrap_err().to_string();
        assert!(error.contains(&format!("tap {tap}")) && error.contains("32 layers"), "{error}");
    }
    assert!(target.check_taps(&[1, 30]).is_ok() && target.check_taps(&[3, 3]).is_err());
}

#[test]
fn the_mask_token_is_never_an_end_token_or_outside_the_table() {
    let target = config(json!({})).unwrap();
    let chosen = |given| target.mask_token(given, None).map_err(|error| error.to_string());
    assert_eq!((chosen(None), chosen(Some(7))), (Ok(98), Ok(7)));
    assert!(
        chosen(Some(2)).unwrap_err().contains("an end token") && chosen(Some(100)).unwrap_err().contains("outside")
    );
    assert_eq!(
        config(json!({"model_type": "qwen3", "vocab_size": 151_936})).unwrap().mask_token(None, None).unwrap(),
        151_669
    );
}

#[test]
fn an_export_states_every_key_that_readers_would_get_wrong() {
    let scaling = json!({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512});
    let target = config(
        json!({"rope_theta": 9e5, "rope_scaling": scaling, "rms_norm_eps": 1e-5, "max_position_embeddings": 2048}),
    )
    .unwrap();
    let given = DrafterOverrides { layers: Some(2), sliding_window: Some(8), ..DrafterOverrides::default() };
    let drafter = DrafterSpec::for_target(&target, &[1, 5], 4, 7, &given).unwrap();
    let written = drafter.to_json(&target);
    let expected = json!({
        "architectures": ["DFlashDraftModel"], "model_type": "qwen3", "block_size": 4, "num_target_layers": 32,
        "dflash_config": {"target_layer_ids": [1, 5], "mask_token_id": 7},
        "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8, "use_sliding_window": true,
        "head_dim": 16, "rms_norm_eps": 1e-5, "max_position_embeddings": 2048, "rope_theta": 9e5, "rope_scaling": scaling,
        "rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512, "rope_theta": 9e5},
    });
    expected.as_object().unwrap().iter().for_each(|(key, value)| assert_eq!(written[key], *value, "{key}"));
    assert!(written.get("is_causal").is_none());
    assert_eq!(format!("{:?}", DrafterSpec::from_json(&written).unwrap()), format!("{drafter:?}"));
    assert!(
        DrafterSpec::for_target(&target, &[1], 16, 7, &given)
            .unwrap_err()
            .to_string()
            .contains("at least the block size")
    );
}

#[test]
fn gamma_and_the_schedules_have_their_stated_values() {
    assert_eq!([2, 8, 9, 10, 13, 16, 32].map(default_gamma), [1.0, 4.0, 4.5, 5.0, 6.0, 7.0, 14.0]);
    let rates =
        |schedule: Schedule| [1, 2, 3, 8, 12].map(|step| (schedule.factor(step, 12, 1.0 / 6.0) * 1e3).round() / 1e3);
    assert_eq!(rates(Schedule::Cosine), [0.5, 1.0, 1.0, 0.5, 0.024]);
    assert_eq!(rates(Schedule::Linear), [0.5, 1.0, 1.0, 0.5, 0.1]);
    assert_eq!(rates(Schedule::Wsd), [0.5, 1.0, 1.0, 1.0, 0.5]);
    assert_eq!(rates(Schedule::Constant), [0.5, 1.0, 1.0, 1.0, 1.0]);
}

#[test]
#[ignore = "needs the published configs in DFLASH_FLOW_TEST_DATA"]
fn published_configs_give_the_published_drafters() {
    let read = |name: &str| -> Value {
        let path = format!("{}/configs/{name}.config.json", std::env::var("DFLASH_FLOW_TEST_DATA").unwrap());
        serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
    };
    for (target, drafter) in
        [("Qwen3-8B", "specforge-qwen3-8b-dflash"), ("Qwen3.6-27B", "specforge-qwen3.6-27b-dflash")]
    {
        let target = ModelSpec::from_json(&read(target)).unwrap();
        let mask_token = target.mask_token(None, None).unwrap();
        let ours =
            DrafterSpec::for_target(&target, &target.default_taps(), 16, mask_token, &DrafterOverrides::default())
                .unwrap();
        assert_eq!(format!("{ours:?}"), format!("{:?}", DrafterSpec::from_json(&read(drafter)).unwrap()));
        assert_eq!(ours.layer_types[4], LayerType::FullAttention);
    }
    let hybrid = ModelSpec::from_json(&read("Qwen3.5-27B")).unwrap();
    let AttentionSpec { window, rope, .. } = attention(&hybrid, 3);
    assert_eq!((rope.dims, *window, rope.rope.base), (64, None, 1e7));
    assert_eq!(
        ModelSpec::from_json(&read("Qwen3-0.6B")).map(|target| (target.tied, attention(&target, 0).head_dim)),
        Ok((true, 128))
    );
    assert_eq!(ModelSpec::from_json(&read("Qwen3-32B-FP8")).unwrap().quantisation.block, Some([128, 128]));
    for name in ["Qwen3.6-27B-NVFP4", "Qwen3.6-35B-A3B-NVFP4", "Qwen3-235B-A22B-NVFP4", "Gemma-4-31B-IT-NVFP4"] {
        assert_eq!(ModelSpec::from_json(&read(name)).err(), None, "{name}");
    }

    // The figures of z-lab's drafters for these, and of SpecForge's for Kimi.
    let kimi = read("Kimi-K2.5");
    for (config, taps, sizes, window, mask_token) in [
        (read("gemma-4-26B-A4B"), &[1, 6, 11, 17, 22, 27][..], [32, 8, 128, 5632], Some(2048), 4),
        (read("gpt-oss-20b"), &[1, 6, 11, 16, 21], [64, 8, 64, 7680], None, 200_000),
        (kimi.clone(), &[1, 12, 24, 35, 47, 58], [64, 8, 128, 18432], None, 163_838),
    ] {
        let target = ModelSpec::from_json(&config).unwrap();
        let Shape { heads, kv_heads, head_dim, intermediate, .. } = target.drafter.shape;
        assert_eq!((&target.default_taps()[..], [heads, kv_heads, head_dim, intermediate]), (taps, sizes));
        assert_eq!((target.drafter.sliding_window, target.mask_token(None, None).unwrap()), (window, mask_token));
    }
    assert_eq!(
        ModelSpec::from_json(&kimi).unwrap().cache_bytes(0..61, crate::layers::CacheForm::plain(Dtype::Bf16)),
        (61 * (512 + 64) * 2, 0)
    );
    for (name, taps) in [
        ("Qwen3-30B-A3B-FP8", [1, 12, 23, 34, 45]),
        ("Qwen3.5-35B-A3B", [1, 10, 19, 28, 37]),
        ("GLM-5.2", [1, 20, 38, 56, 75]),
    ] {
        assert_eq!(ModelSpec::from_json(&read(name)).unwrap().default_taps(), taps, "{name}");
    }
}

#[test]
fn a_target_that_a_plugin_runs_keeps_the_drafter_of_its_own_sizes() {
    for model_type in ["qwen3_moe", "qwen3_5_moe", "gemma4", "gpt_oss", "kimi_k2"] {
        let sizes = json!({
            "model_type": model_type, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 32,
            "num_attention_heads": 4, "vocab_size": 100,
        });
        let drafter = ModelSpec::from_sizes(&sizes).unwrap().drafter;
        assert_eq!(
            (drafter.shape.heads, drafter.shape.intermediate, drafter.taps, drafter.mask_token),
            (4, 96, 5, None)
        );
    }
}
