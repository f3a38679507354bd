//! Whole runs: what they learn and write, and the models that they refuse.

mod support;

use serde_json::json;
use support::{Project, Ran};

#[test]
fn a_run_learns_and_writes_all_that_it_promises() {
    let project = Project::new(40);
    let ran = project.run("it's out", &["steps=400", "drafter.lr=0.005"]).succeeded();
    let loss = project.metric("it's out", "loss");
    let acceptance = project.metric("it's out", "acceptance");
    assert!(loss[399] < loss[0] / 4.0 && acceptance[0] < 1.5 && acceptance[399] > 3.0, "{loss:?} {acceptance:?}");
    assert_eq!(project.metric("it's out", "step"), (1..=400).map(f64::from).collect::<Vec<_>>());
    let first = &project.lines("it's out/metrics.jsonl")[0];
    let keys = [
        "node",
        "step",
        "loss",
        "accuracy",
        "acceptance",
        "lr",
        "grad_norm",
        "rows",
        "tokens",
        "tokens_per_s",
        "seconds",
        "skipped",
        "slot_accuracy",
        "cross_entropy",
        "time",
    ];
    assert_eq!(first.as_object().unwrap().keys().collect::<Vec<_>>(), keys);

    let summary = project.json("it's out/summary.json");
    assert_eq!(
        ["status", "steps", "rows", "rejected"].map(|key| summary[key].clone()),
        [json!("finished"), json!(400), json!(1600), json!(0)]
    );
    assert_eq!(summary["tokens"].as_f64(), Some(project.metric("it's out", "tokens").iter().sum()));
    assert!(
        summary["nodes"]["drafter"]["replicas"][0]["busy_seconds"].as_f64().unwrap() > 0.0
            && summary["edges"][2]["envelopes"] == 400
    );
    assert_eq!(
        project.json("it's out/drafter/config.json")["dflash_config"],
        json!({"target_layer_ids": [2], "mask_token_id": 5})
    );
    assert!(ran.err.contains("step 400/400") && ran.err.contains("left") && !ran.err.contains('\u{1b}'));

    let words = shlex::split(ran.out.lines().find(|line| line.contains("vllm serve")).unwrap()).unwrap();
    let folder = project.path("it's out/drafter").canonicalize().unwrap();
    assert_eq!(
        words[4].parse::<serde_json::Value>().unwrap(),
        json!({"method": "dflash", "model": folder, "num_speculative_tokens": 7})
    );
    assert!(ran.out.contains("--speculative-num-draft-tokens 8"));
}

#[test]
fn the_pipeline_as_run_repeats_the_run_and_a_finished_run_is_left_alone() {
    let project = Project::new(10);
    project.run("first", &[]).succeeded();
    Ran::of(&mut project.program(&["run", "first/pipeline.yaml", "--set", "output=second"])).succeeded();
    assert_eq!(project.weights("first"), project.weights("second"));
    let metrics = project.read("first/metrics.jsonl");
    assert!(project.run("first", &[]).succeeded().out.contains("already finished"));
    project.run("first", &["seed=1"]).failed(1, &["--fresh"]);
    assert_eq!(project.read("first/metrics.jsonl"), metrics);
    Ran::of(project.command("first", &["seed=1"]).arg("--fresh")).succeeded();
    assert_eq!(project.weights("first/previous.1"), project.weights("second"));
    assert_ne!(project.weights("first"), project.weights("second"));
}

#[test]
fn a_warm_start_brings_its_shape_taps_and_block_size() {
    let project = Project::new(10);
    project
        .run(
            "first",
            &["target.taps=[0, 1]", "pack.block_size=5", "drafter.sliding_window=6", "drafter.mask_token_id=0"],
        )
        .succeeded();
    let warm = ["drafter.init=first/drafter", "drafter.lr=0", "drafter.layers=null", "pack.block_size=null"];
    project.run("second", &warm).succeeded();
    assert_eq!(project.weights("first"), project.weights("second"));
    assert_eq!(project.read("first/drafter/config.json"), project.read("second/drafter/config.json"));
    let with = |setting| project.run("third", &[&warm[..], &[setting]].concat());
    with("target.taps=[2]").failed(1, &["drafter needs taps [0,1], but target needs [2]"]);
    with("drafter.layers=3").failed(1, &["layers is 3, but the drafter in init has 2"]);
    project.configure(json!({"hidden_size": 64}));
    with("seed=0").failed(1, &["hidden size is 32, but the target's is 64"]);
}

#[test]
fn a_model_that_cannot_work_is_refused_before_its_weights_are_looked_for() {
    let project = Project::new(4);
    std::fs::remove_file(project.path("model/model.safetensors")).unwrap();
    for (setting, message) in [
        ("target.taps=[1, 3]", "tap 3 is not possible: the model has 4 layers"),
        ("drafter.mask_token_id=2", "mask_token_id 2 is an end"),
        ("drafter.mask_token_id=30", "outside the embedding's 30 rows"),
        ("target.precision=bf16", "computes in f32"),
        ("device=cuda:99", "cuda:99 does not exist"),
        ("model=./nowhere", "not a folder"),
        ("seed=0", "neither model.safetensors nor"),
    ] {
        project.run("out", &[setting]).failed(1, &[message]);
    }
    project.configure(json!({"hidden_size": 1 << 20, "intermediate_size": 1 << 20, "head_dim": 64}));
    project.run("out", &[]).failed(1, &["does not fit on cpu:0", "bytes) are free"]);
    assert_eq!(project.json("out/summary.json")["status"], "failed");
}

#[test]
fn faults_in_the_weights_name_the_file_or_the_tensor() {
    let project = Project::new(4);
    project.configure(json!({"tie_word_embeddings": false}));
    project.run("out", &[]).failed(1, &["lm_head.weight is missing", "tie_word_embeddings"]);
    project.configure(json!({"intermediate_size": 40}));
    project
        .run("out", &[])
        .failed(1, &["model.safetensors", "mlp.gate_proj.weight has the shape [48, 32]", "[40, 32]"]);
    project.configure(json!({}));
    project.write_weights(|name| !name.contains("2.mlp.up"));
    project.run("out", &[]).failed(1, &["model.layers.2.mlp.up_proj.weight is missing"]);
    project.write_weights(|name| !name.contains("layers.3."));
    project.run("past the last tap", &[]).succeeded();
    project.write("model/model.safetensors", &project.read("model/model.safetensors")[..9000]);
    project.run("out", &[]).failed(1, &["model.safetensors", "not a whole safetensors file"]);
}

#[test]
fn a_run_that_diverges_fails_and_exports_nothing() {
    let project = Project::new(8);
    project.run("out", &["drafter.lr=1e37", "steps=20"]).failed(1, &["lower lr"]);
    assert!(!project.path("out/drafter").exists());
}

#[test]
fn fp8_learns_as_f32_does_and_refuses_widths_that_it_cannot_take() {
    let project = Project::new(40);
    let fp8 = ["target.precision=fp8", "drafter.precision=fp8"];
    project.run("out", &fp8).failed(1, &["multiples of 16, not 30"]);
    project.configure(json!({"vocab_size": 32}));
    let [exact, rounded] = [("exact", &[][..]), ("rounded", &fp8)].map(|(output, precision)| {
        project.run(output, &[precision, &["target.weights=random", "steps=60"]].concat()).succeeded();
        project.metric(output, "loss")
    });
    assert!(exact != rounded && rounded[59] < rounded[0]);
    assert!(exact.iter().zip(&rounded).all(|(a, b)| (a / b - 1.0).abs() < 0.02), "{exact:?} {rounded:?}");
}

#[test]
fn timing_needs_only_a_config() {
    let project = Project::new(0);
    ["model.safetensors", "tokenizer.json"]
        .iter()
        .for_each(|file| std::fs::remove_file(project.path(&format!("model/{file}"))).unwrap());
    let ran = project.run("out", &["target.weights=random", "loader.synthetic=50", "steps=2"]).succeeded();
    assert!(project.metric("out", "tokens") == [200.0; 2] && ran.out.contains("of no use for serving"));
}
