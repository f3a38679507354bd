//! `check`, on exports broken in different ways.

mod support;

use safetensors::SafeTensors;
use safetensors::tensor::{Dtype, TensorView};
use serde_json::{Value, json};
use support::*;

type Tensors = Vec<(String, Vec<usize>, Vec<u8>)>;

/// Checks a changed copy of the export, with or without the record of its training.
fn check(project: &Project, change: impl FnOnce(&mut Value, &mut Tensors), has_record: bool) -> Ran {
    let mut config = project.json("out/drafter/config.json");
    let file = project.weights("out");
    let own = |(name, view): (String, TensorView<'_>)| (name, view.shape().to_vec(), view.data().to_vec());
    let mut tensors: Tensors = SafeTensors::deserialize(&file).unwrap().tensors().into_iter().map(own).collect();
    tensors.sort();
    change(&mut config, &mut tensors);
    let _ = std::fs::remove_dir_all(project.path("copy"));
    std::fs::create_dir(project.path("copy")).unwrap();
    project.write("copy/config.json", config.to_string());
    let views =
        tensors.iter().map(|(name, shape, bytes)| (name, TensorView::new(Dtype::BF16, shape.clone(), bytes).unwrap()));
    safetensors::serialize_to_file(views, None, &project.path("copy/model.safetensors")).unwrap();
    if has_record {
        project.write("copy/training.json", project.read("out/drafter/training.json"));
    }
    Ran::of(&mut project.program(&["check", "copy", "--model", "model"]))
}

#[test]
fn every_broken_export_is_caught_and_its_fault_named() {
    let project = Project::new(8);
    project.run("out", &["drafter.sliding_window=16", "target.taps=[0, 1]"]).succeeded();
    let said = check(&project, |_, _| {}, false).succeeded().out;
    let [_, vllm, sglang, llama] = said.lines().collect::<Vec<_>>()[..] else { panic!("{said}") };
    assert_eq!(
        [vllm, sglang],
        ["  vLLM: from 0.26.0, only with its V2 model runner, which needs Triton", "  SGLang: from 0.5.14"]
    );
    assert!(llama.contains("but not exactly"));
    let caught =
        |ran: Ran, part: &str| assert!(ran.status == 1 && ran.out.contains(part), "{part}: {}{}", ran.out, ran.err);
    let set = |path: &'static str, value: Value| {
        move |config: &mut Value, _: &mut Tensors| *path.split('.').fold(config, |place, key| &mut place[key]) = value
    };
    for (path, value, part) in [
        ("architectures", json!(["Qwen3ForCausalLM"]), "architectures must be"),
        ("model_type", json!("llama"), "model_type must be"),
        ("num_target_layers", json!(5), "number of target layers is 5, but the target's is 4"),
        ("block_size", json!(null), "block_size is missing"),
        ("dflash_config.block_size", json!(4), "readers take the 4"),
        ("dflash_config.target_layer_ids", json!([1, 3]), "tap 3 is not possible"),
        ("dflash_config.target_layer_ids", json!([1, 0]), "ascending"),
        ("dflash_config.target_layer_ids", json!([1]), "fc.weight has the shape [32, 64]"),
        ("dflash_config.mask_token_id", json!(2), "mask_token_id 2 is an end"),
        ("dflash_config.mask_token_id", json!(30), "outside the embedding"),
        ("dflash_config.causal", json!(true), "vLLM alone"),
        ("use_sliding_window", json!(false), "unwindowed"),
        ("sliding_window", json!(4), "at least the block size"),
        ("head_dim", json!(null), "readers assume 128"),
        ("rope_theta", json!(500.0), "disagree with rope_parameters"),
        ("rope_theta", json!(null), "rope_theta is missing"),
        ("rope_parameters.mrope_section", json!([1, 1]), "mrope_section belongs to the target's"),
        ("vocab_size", json!(31), "vocabulary is 31, but the target's is 30"),
    ] {
        caught(check(&project, set(path, value), false), part);
    }
    caught(check(&project, |_, tensors| drop(tensors.pop()), false), "the tensor norm.weight is missing");
    caught(check(&project, |_, tensors| tensors.push(("d2t".into(), vec![1], vec![1, 1])), false), "d2t is no part");
    caught(check(&project, |_, tensors| tensors[0].1.reverse(), false), "fc.weight has the shape [64, 32]");
    caught(
        check(&project, |_, tensors| tensors[1].2[2..4].fill(0xff), false),
        "hidden_norm.weight holds values that are not finite",
    );
    caught(check(&project, |_, tensors| tensors[0].2.fill(0), false), "fc.weight is all zeros");
    caught(
        check(&project, set("dflash_config.target_layer_ids", json!([1, 2])), true),
        "is [1,2], but it was trained with [0,1]",
    );
    caught(check(&project, set("dflash_config.mask_token_id", json!(0)), true), "is 0, but it was trained with 5");
    let whole = project.weights("out");
    project.write("out/drafter/model.safetensors", &whole[..whole.len() - 9]);
    caught(
        Ran::of(&mut project.program(&["check", "out/drafter", "--model", "model"])),
        "it ends before the tensor norm.weight does",
    );
}

#[test]
fn a_drafter_for_another_target_is_refused_with_both_sizes() {
    let project = Project::new(8);
    project.run("out", &[]).succeeded();
    project.configure(json!({"hidden_size": 64}));
    let arguments = ["eval", "--model", "model", "--drafter", "out/drafter", "--data", "rows.jsonl"];
    Ran::of(&mut project.program(&arguments)).failed(1, &["hidden size is 32, but the target's is 64"]);
}
