//! The recipes beyond plain DFlash, together with checkpoints, replicas, FP8, stored features, `check` and `eval`.

#[path = "recipes/average.rs"]
mod average;
#[path = "recipes/heads.rs"]
mod heads;
#[path = "recipes/shortlist.rs"]
mod shortlist;
mod support;

use safetensors::SafeTensors;
use serde_json::Value;
use support::*;

const ALL_CHANGES: [&str; 5] = [
    "drafter.architecture=dflash2",
    "drafter.loss=kl",
    "drafter.weighting=dpace",
    "drafter.optimizer=muon",
    "loader.micro_batch_tokens=30",
];

fn changed<'a>(more: &[&'a str]) -> Vec<&'a str> {
    [&ALL_CHANGES, more].concat()
}

#[track_caller]
fn assert_close(project: &Project, [output, other]: [&str; 2], tolerance: f64) {
    for key in ["loss", "grad_norm"] {
        let found = project.metric(output, key);
        let expected = project.metric(other, key);
        let is_close = found.iter().zip(&expected).all(|(a, b)| (a - b).abs() <= tolerance * b);
        assert!(is_close && found.len() == expected.len(), "{key}: {found:?} {expected:?}");
    }
}

#[test]
fn a_resumed_run_equals_an_unbroken_one_and_keeps_its_recipe() {
    let project = Project::new(10);
    let steady = changed(&["drafter.schedule=constant", "drafter.warmup=0"]);
    let run = |output, more: &[&str]| project.run(output, &[&steady, more].concat());
    run("unbroken", &["steps=9"]).succeeded();
    run("out", &["steps=4"]).succeeded();
    for (key, paper) in [("optimizer", "adamw"), ("loss", "ce"), ("weighting", "decay"), ("architecture", "dflash")] {
        run("out", &["steps=9", &format!("drafter.{key}={paper}")]).failed(1, &[key]);
    }
    run("out", &["steps=9", "drafter.momentum=0.85"]).failed(1, &["momentum"]);
    run("out", &["steps=9", "drafter.equilibrate=true"]).failed(1, &["equilibrate"]);
    run("out", &["steps=9"]).failed(0, &["continuing from out/checkpoints/step-4"]);
    assert_eq!(project.metric("out", "loss"), project.metric("unbroken", "loss"));
    assert!(project.weights("out") == project.weights("unbroken"));
}

#[test]
fn equilibrated_muon_is_the_same_on_every_layout() {
    let project = Project::new(9);
    let run = |output, more: &[&str]| project.run(output, &changed(&[&["drafter.equilibrate=true"], more].concat()));
    run("one", &[]).succeeded();
    run("sharded", &["drafter.devices=[cpu:0, cpu:1, cpu:2]"]).succeeded();
    run("offloaded", &["drafter.offload=true"]).succeeded();
    project.run("plain", &changed(&[])).succeeded();
    assert_close(&project, ["sharded", "one"], 1e-3);
    assert_close(&project, ["offloaded", "one"], 1e-3);
    assert!(project.weights("plain") != project.weights("one"));
}

#[test]
fn replicas_and_passes_follow_one_even_when_some_get_no_work() {
    let project = Project::new(9);
    project.run("one", &changed(&[])).succeeded();
    project.run("three", &changed(&["drafter.devices=[cpu:0, cpu:1, cpu:2]"])).succeeded();
    project.run("passes", &changed(&["pack.pass_slots=32"])).succeeded();
    assert!(project.metric("one", "rows").contains(&1.0));
    assert_close(&project, ["three", "one"], 1e-3);
    assert_close(&project, ["passes", "one"], 1e-3);
}

#[test]
fn fp8_learns_as_f32_does() {
    let project = Project::new(20);
    project.configure(serde_json::json!({"vocab_size": 32, "hidden_size": 64}));
    let [exact, rounded] = ["auto", "fp8"].map(|precision| {
        let [target, drafter] = ["target", "drafter"].map(|node| format!("{node}.precision={precision}"));
        let settings = ["target.weights=random", "steps=60", "drafter.loss=ce", "drafter.lr=0.01", &target, &drafter];
        project.run(precision, &changed(&settings)).succeeded();
        project.metric(precision, "accuracy")[50..].iter().sum::<f64>() / 10.0
    });
    assert!(exact > 0.7 && rounded > 0.95 * exact, "{exact} {rounded}");
}

#[test]
fn a_dflash2_export_is_checked_and_decodes() {
    let project = Project::new(20);
    project.run("out", &changed(&[])).succeeded();
    let check = || Ran::of(&mut project.program(&["check", "out/drafter", "--model", "model"]));
    check().succeeded();
    let eval = ["eval", "--model", "model", "--drafter", "out/drafter", "--data", "rows.jsonl", "--json"];
    let ran = Ran::of(project.program(&eval).args(["--max-new-tokens", "12"])).succeeded();
    let trials: Value = serde_json::from_str(&ran.out).unwrap();
    assert!(trials["prompts"].as_array().unwrap().iter().all(|trial| trial["identical"] == true));

    let config = project.json("out/drafter/config.json");
    std::fs::remove_file(project.path("out/drafter/training.json")).unwrap();
    for (path, value, part) in [
        ("/architectures/0", "DFlashDraftModel".into(), "candidate_selector"),
        ("/dflash_config/selector_rank", 8.into(), "has the shape"),
        ("/dflash_config/selector_top_k", Value::Null, "selector_top_k"),
        ("/dflash_config/conv_group_size", 5.into(), "must divide"),
    ] {
        let mut broken = config.clone();
        *broken.pointer_mut(path).unwrap() = value;
        project.write("out/drafter/config.json", broken.to_string());
        let ran = check();
        assert!(ran.status == 1 && ran.out.contains(part), "{part}: {}{}", ran.out, ran.err);
    }
}

#[test]
fn stored_features_distil_only_with_the_final_state() {
    let project = Project::new(12);
    let offline = |output, more: &[&str]| {
        let settings = [&["epochs=1", "drafter.loss=kl"], more].concat();
        Ran::of(&mut project.pipeline("offline.yaml", output, &settings))
    };
    offline("without", &[]).failed(1, &["final hidden state", "final_state"]);
    offline("with", &["nodes.features.params.final_state=true"]).succeeded();
    project.run("online", &["steps=3", "drafter.loss=kl"]).succeeded();
    assert!(project.weights("with") == project.weights("online"));
}

#[test]
fn the_echo_start_carries_the_last_tap_to_the_head_and_gives_way_to_init() {
    let project = Project::new(4);
    let shape = ["target.taps=[0, 2]", "drafter.heads=4", "drafter.kv_heads=2", "drafter.head_dim=8"];
    project.run("out", &[&shape[..], &["drafter.start=echo", "drafter.lr=0", "steps=1"]].concat()).succeeded();
    let file = project.weights("out");
    let target = project.read("model/model.safetensors");
    let export = SafeTensors::deserialize(&file).unwrap();
    let target = SafeTensors::deserialize(&target).unwrap();
    let read = |name: &str| {
        let halves: Vec<u16> = bytemuck::pod_collect_to_vec(export.tensor(&format!("{name}.weight")).unwrap().data());
        halves.into_iter().map(|bits| f32::from_bits(u32::from(bits) << 16)).collect::<Vec<_>>()
    };
    let fc = read("fc");
    let values = read("layers.1.self_attn.v_proj");
    let output = read("layers.1.self_attn.o_proj");
    assert!(fc.iter().enumerate().all(|(at, &value)| (value > 0.0) == (at % 64 == 32 + at / 64)));
    // The third query head is the first that reads the second key head.
    assert!((0..32).all(|channel| output[channel * 32 + 2 * 8 + 3] == values[(8 + 3) * 32 + channel]));
    let norm: Vec<f32> = bytemuck::pod_collect_to_vec(target.tensor("model.norm.weight").unwrap().data());
    assert!(read("norm").iter().zip(norm).all(|(ours, theirs)| (ours - 0.3 * theirs).abs() < 1e-3));

    project.run("plain", &["steps=1"]).succeeded();
    project.run("warm", &["steps=1", "drafter.lr=0", "drafter.start=echo", "drafter.init=plain/drafter"]).succeeded();
    assert!(project.weights("warm") == project.weights("plain"));
}

#[test]
fn a_sweep_trains_each_recipe_as_its_own_run_would_and_the_report_ranks_them() {
    let project = Project::new(20);
    Ran::of(&mut project.pipeline("sweep.yaml", "out", &[])).succeeded();
    project.run("alone", &["steps=30", "loader.holdout=4", "pack.block_size=4", "drafter.layers=1"]).succeeded();
    assert!(project.read("out/plain/model.safetensors") == project.weights("alone"));
    Ran::of(&mut project.program(&["report", "out"])).succeeded();
    let page = String::from_utf8(project.read("out/report.html")).unwrap();
    let table = page.split("Differs by").nth(1).unwrap().split("</table>").next().unwrap();
    let rows: Vec<Vec<_>> = table.split("<tr><td>").skip(1).map(|row| row.split("</td><td>").collect()).collect();
    assert!(rows.len() == 4 && rows.is_sorted_by(|a, b| a[1] >= b[1]), "{rows:?}");
    let differences = rows.iter().find(|row| row[0] == "distilled").unwrap()[9];
    assert!(differences.contains("loss: kl") && !differences.contains("layers"), "{differences}");
}

#[test]
fn the_best_recipe_answers_only_the_prompts_that_it_needs() {
    let project = Project::new(40);
    let ran = Ran::of(&mut project.pipeline("best.yaml", "out", &["steps=6", "max_new_tokens=24"])).succeeded();
    assert!(ran.out.contains("12 rows answered") && project.path("out/evaluate/eval.json").exists(), "{}", ran.out);
    assert_eq!(project.json("out/drafter/config.json")["architectures"][0], "DFlash2DraftModel");
}
