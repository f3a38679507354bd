//! Split targets, sharded and offloaded optimizers and several ranks, each against the run on one device.

mod support;

use serde_json::{Value, json};
use support::*;

/// Several micro-batches in a step, and held-out rows between steps.
const BASE: [&str; 5] = [
    "target.taps=[0, 2]",
    "loader.micro_batch_tokens=30",
    "loader.holdout=3",
    "loader.eval_every=2",
    "drafter.schedule=constant",
];

/// Each as (ranks, settings). With ranks, even one, every CPU device stands for a GPU of its own.
const LAYOUTS: [(usize, &[&str]); 8] = [
    (0, &["target.devices=[[cpu:0, cpu:1]]"]),
    (0, &["target.devices=[[cpu:0, cpu:1, cpu:2], cpu:3]", "drafter.devices=[cpu:0, cpu:1, cpu:2]"]),
    (0, &["drafter.offload=true"]),
    (0, &["drafter.devices=[cpu:0, cpu:1]", "drafter.shard=false", "drafter.offload=true"]),
    (1, &["drafter.devices=[cpu:0, cpu:1, cpu:0]"]),
    (2, &[]),
    (2, &["drafter.shard=false"]),
    (2, &["target.devices=[[cpu, cpu]]", "drafter.devices=[cpu:0, cpu:1, cpu:1]", "drafter.offload=true"]),
];

/// 20 rows, of which two are rejected.
fn project() -> Project {
    let project = Project::new(0);
    project
        .write_rows(&(0..20).map(|i| if i % 13 == 5 { "{".into() } else { chat(i).to_string() }).collect::<Vec<_>>());
    project
}

fn run(project: &Project, output: &str, (ranks, layout): (usize, &[&str]), more: &[&str]) -> Ran {
    let command = || project.command(output, &[&BASE, layout, more].concat());
    if ranks == 0 { Ran::of(&mut command()) } else { Project::as_ranks(ranks, command) }.succeeded()
}

fn floats(file: &[u8]) -> Vec<f32> {
    let mut tensors = safetensors::SafeTensors::deserialize(file).unwrap().tensors();
    tensors.sort_by(|a, b| a.0.cmp(&b.0));
    let bytes: Vec<u8> = tensors.iter().flat_map(|(_, tensor)| tensor.data()).copied().collect();
    bytes.as_chunks().0.iter().map(|&[low, high]| f32::from_le_bytes([0, 0, low, high])).collect()
}

#[track_caller]
fn assert_follows(project: &Project, output: &str, expected: &str, tolerance: f64) {
    for key in ["loss", "eval_loss", "rows", "tokens"] {
        let [found, expected] = [output, expected].map(|output| project.metric(output, key));
        let is_close = |(a, b): (&f64, &f64)| (a - b).abs() <= tolerance * b || a.is_nan() && b.is_nan();
        assert!(
            found.len() == expected.len() && found.iter().zip(&expected).all(is_close),
            "{output}'s {key}: {found:?} {expected:?}"
        );
    }
    for export in ["drafter", "drafter/best"] {
        let [found, expected] =
            [output, expected].map(|output| floats(&project.read(&format!("{output}/{export}/model.safetensors"))));
        let squares = |values: &mut dyn Iterator<Item = f32>| values.map(|value| f64::from(value).powi(2)).sum::<f64>();
        let apart =
            squares(&mut found.iter().zip(&expected).map(|(a, b)| a - b)) / squares(&mut expected.iter().copied());
        assert!(apart.sqrt() < 100.0 * tolerance, "{output}/{export}: {}", apart.sqrt());
    }
    let [found, expected] = [output, expected].map(|output| {
        let summary = project.json(&format!("{output}/summary.json"));
        (
            ["rows", "tokens", "rejected"].map(|key| summary[key].clone()),
            project.lines(&format!("{output}/rejected.jsonl")),
        )
    });
    assert_eq!(found, expected, "{output}");
}

#[test]
fn every_layout_follows_one_device() {
    let project = project();
    run(&project, "one", (0, &[]), &["steps=10"]);
    assert_eq!(project.json("one/summary.json")["rejected"], 2);
    for (number, layout) in LAYOUTS.into_iter().enumerate() {
        run(&project, &number.to_string(), layout, &["steps=10"]);
        assert_follows(&project, &number.to_string(), "one", 1e-5);
    }
}

#[test]
fn a_run_goes_on_from_each_layout_to_the_next() {
    let project = project();
    let settings = ["drafter.warmup=0", "checkpoint={every: 2}"];
    run(&project, "one", (0, &[]), &[&settings[..], &["steps=18"]].concat());
    for (layout, steps) in LAYOUTS.into_iter().chain([(0, &[][..])]).zip((2..).step_by(2)) {
        run(&project, "moved", layout, &[&settings[..], &[&format!("steps={steps}")]].concat());
    }
    assert_follows(&project, "moved", "one", 1e-5);
}

#[test]
fn shards_change_no_bit_of_any_recipe() {
    let project = project();
    project.configure(json!({"vocab_size": 32}));
    let recipes = [
        ["drafter.optimizer=muon", "drafter.architecture=dflash2"],
        ["drafter.precision=fp8", "drafter.weight_decay=0.1"],
    ];
    for (number, recipe) in recipes.iter().enumerate() {
        let layouts =
            [["drafter.shard=false", "drafter.offload=false"], ["drafter.shard=true", "drafter.offload=true"]];
        let [whole, sharded] = layouts.map(|layout| {
            let output = format!("{number} {}", layout[0]);
            run(
                &project,
                &output,
                (1, &["drafter.devices=[cpu:0, cpu:1]", "target.weights=random"]),
                &[&recipe[..], &layout].concat(),
            );
            project.weights(&output)
        });
        assert!(whole == sharded, "{recipe:?}");
    }
}

#[test]
fn drafters_that_share_devices_and_ranks_each_follow_their_own_run() {
    let project = project();
    let fork = [
        "nodes.short={kind: pack, params: {block_size: 4}}",
        "nodes.small={kind: drafter-step, devices: [cpu:0, cpu:1], params: {layers: 1, optimizer: muon, shard: false}}",
        "edges=[{from: loader, to: target}, {from: target, to: pack}, {from: pack, to: drafter}, {from: target, to: short}, {from: short, to: small}]",
        "checkpoint={every: 3}",
    ];
    run(&project, "one", (0, &[]), &[]);
    run(&project, "both", (2, &["drafter.devices=[cpu:1, cpu:0]"]), &fork);
    let lines = project.lines("both/metrics.jsonl");
    let losses = |node: &str| {
        lines.iter().filter(|line| line["node"] == node).map(|line| line["loss"].as_f64().unwrap()).collect::<Vec<_>>()
    };
    assert!(losses("drafter").iter().zip(project.metric("one", "loss")).all(|(a, b)| (a / b - 1.0).abs() < 1e-5));
    assert_eq!([losses("drafter").len(), losses("small").len()], [6, 6]);
}

#[test]
fn a_split_target_decodes_as_a_whole_one() {
    let project = Project::new(24);
    let run = |output, layout: &[&str]| {
        let settings = [&["max_new_tokens=24", "eval_tokens=24", "nodes.evaluate.params.rows=2"], layout].concat();
        Ran::of(&mut project.pipeline("dflash.yaml", output, &settings)).succeeded()
    };
    run("whole", &[]);
    let ran = run(
        "split",
        &[
            "nodes.regenerate.devices=[[cpu:0, cpu:1], [cpu:2, cpu:2, cpu:3]]",
            "nodes.evaluate.devices=[[cpu:0, cpu:1, cpu:2]]",
        ],
    );
    assert!(ran.err.contains("regenerate: layers 0 to 1 on cpu:0, layers 2 to 3 on cpu:1"), "{}", ran.err);
    assert!(project.read("split/regenerate/answers.jsonl") == project.read("whole/regenerate/answers.jsonl"));
    assert_eq!(
        project.json("split/evaluate/eval.json")["prompts"],
        project.json("whole/evaluate/eval.json")["prompts"]
    );
    let [whole, split] = ["cpu", "cpu:0,cpu:1"].map(|device| {
        let arguments = [
            "eval",
            "--model",
            "model",
            "--drafter",
            "whole/drafter",
            "--data",
            "rows.jsonl",
            "--limit",
            "3",
            "--json",
        ];
        let ran = Ran::of(project.program(&arguments).args(["--max-new-tokens", "24", "--device", device])).succeeded();
        serde_json::from_str::<Value>(&ran.out).unwrap()["prompts"].take()
    });
    assert!(whole == split && whole.as_array().unwrap().len() == 3);
    // The pipeline as it ran, and its picture, keep the split.
    let drawn = Ran::of(&mut project.program(&["graph", "split/pipeline.yaml", "--format", "json"])).succeeded().out;
    let node = &serde_json::from_str::<Value>(&drawn).unwrap()["nodes"][1];
    assert_eq!((&node["replicas"], &node["devices"][0]), (&json!(2), &json!("cpu:0+cpu:1")));
}

#[test]
fn what_cannot_be_split_is_refused() {
    let project = project();
    project.run("out", &["drafter.devices=[[cpu:0, cpu:1]]"]).failed(2, &["a drafter-step cannot be split"]);
    project.run("out", &["target.devices=[[auto, cpu]]"]).failed(2, &["must name its devices"]);
    project.run("out", &["target.devices=[[]]"]).failed(2, &["must name its devices"]);
    project.run("out", &["target.devices=[[cpu, cpu, cpu, cpu]]"]).failed(1, &["cannot be split over 4 devices"]);
    project.run("out", &["target.keep_4bit=true"]).failed(1, &["declares no 4-bit weights"]);
}

#[test]
fn fifty_short_runs_with_two_targets_two_drafters_and_a_host_queue_all_end() {
    let project = project();
    let layout = [
        "target.devices=[[cpu:0, cpu:1], cpu:2]",
        "pack.devices=[cpu:3]",
        "drafter.devices=[cpu:0, cpu:1]",
        "stall_timeout=20s",
    ];
    for number in 0..50 {
        if number % 5 == 0 {
            let _ = std::fs::remove_dir_all(project.path("cache"));
        }
        run(&project, &number.to_string(), (number % 2, &layout), &["checkpoint={every: 2}"]);
        assert!(project.weights(&number.to_string()) == project.weights("0"));
    }
}
