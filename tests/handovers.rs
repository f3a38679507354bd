//! What one stage, rank or run hands to another is checked by its reader.

mod support;

use serde_json::json;
use support::*;

fn whole(project: &Project, output: &str, settings: &[&str]) -> std::process::Command {
    project.pipeline("dflash.yaml", output, &[&["max_new_tokens=12", "eval_tokens=12", "steps=4"], settings].concat())
}

fn zero_middle(project: &Project, name: &str) {
    let mut bytes = project.read(name);
    let length = bytes.len();
    bytes[length / 2..length * 3 / 4].fill(0);
    project.write(name, bytes);
}

#[test]
fn answers_that_have_lost_lines_are_refused() {
    let project = Project::new(24);
    let first_stage = "output: out\nedges: [{from: prompts, to: regenerate}]\nnodes:\n  \
        prompts: {kind: loader, params: {model: model, data: rows.jsonl, max_length: 1024}}\n  \
        regenerate: {kind: regenerate, devices: [cpu], params: {model: model, max_new_tokens: 12}}";
    project.write("first.yaml", first_stage);
    Ran::of(&mut project.program(&["run", "first.yaml"])).succeeded();
    let half: String =
        project.lines("out/regenerate/answers.jsonl")[..12].iter().map(|line| format!("{line}\n")).collect();
    project.write("out/regenerate/answers.jsonl", half);
    Ran::of(&mut whole(&project, "out", &[])).failed(1, &["answers.jsonl", "has changed since its stage wrote it"]);
}

#[test]
fn a_damaged_feature_shard_is_refused() {
    let project = Project::new(16);
    Ran::of(&mut project.pipeline("offline.yaml", "out", &["epochs=1"])).succeeded();
    let shard = "0000002-0-0000-0-train.safetensors";
    zero_middle(&project, &format!("out/features/{shard}"));
    Ran::of(&mut project.pipeline("offline.yaml", "out", &["epochs=2"])).failed(1, &[shard, "checksum"]);
}

#[test]
fn a_fault_in_a_later_stage_is_found_before_any_row_is_answered() {
    let project = Project::new(24);
    for (setting, part) in
        [("target.taps=[99]", "99"), ("drafter.devices=[cuda:63]", "cuda:63"), ("drafter.init=./absent", "absent")]
    {
        let ran = Ran::of(&mut whole(&project, "out", &[setting]));
        assert!(ran.status != 0 && ran.err.contains(part), "{}", ran.err);
        assert!(!project.path("out/regenerate").exists(), "{setting}");
    }
}

#[test]
fn regenerate_counts_the_tokens_that_it_generates() {
    let project = Project::new(24);
    Ran::of(&mut whole(&project, "out", &[])).succeeded();
    let answers = project.lines("out/regenerate/answers.jsonl");
    let generated: u64 =
        answers.iter().flat_map(|row| row["loss_mask"].as_array().unwrap()).map(|is| is.as_u64().unwrap()).sum();
    assert_eq!(project.json("out/summary.json")["stages"][0]["tokens"], generated);
}

#[test]
fn an_export_is_checked_against_its_target_and_for_zeros() {
    let project = Project::new(10);
    project.run("out", &[]).succeeded();
    let check = || Ran::of(&mut project.program(&["check", "out/drafter", "--model", "model"])).succeeded().out;
    let mut config = project.json("out/drafter/config.json");
    config["dflash_config"]["block_size"] = config.as_object_mut().unwrap().remove("block_size").unwrap();
    project.write("out/drafter/config.json", config.to_string());
    assert!(check().contains("fits model"));
    project.configure(json!({"rms_norm_eps": 0.5}));
    assert!(check().contains("trained for another target"), "{}", check());
    zero_middle(&project, "out/drafter/model.safetensors");
    Ran::of(&mut project.program(&[
        "eval",
        "--drafter",
        "out/drafter",
        "--model",
        "model",
        "--data",
        "rows.jsonl",
        "--device",
        "cpu",
    ]))
    .failed(1, &["is all zeros"]);
}

#[test]
fn a_drafters_causal_key_outlives_fine_tuning() {
    let project = Project::new(10);
    project.run("first", &[]).succeeded();
    let mut config = project.json("first/drafter/config.json");
    project.run("plain", &["drafter.init=first/drafter"]).succeeded();
    config["dflash_config"]["causal"] = json!(true);
    project.write("first/drafter/config.json", config.to_string());
    project.run("causal", &["drafter.init=first/drafter"]).succeeded();
    assert_eq!(project.json("causal/drafter/config.json")["is_causal"], true);
    assert_ne!(project.metric("causal", "loss")[0], project.metric("plain", "loss")[0]);
    for (key, value) in
        [("hidden_act", json!("gelu")), ("use_gemma_norm", json!(true)), ("rope_is_neox_style", json!(false))]
    {
        let mut changed = config.clone();
        changed[key] = value;
        project.write("first/drafter/config.json", changed.to_string());
        project.run("refused", &["drafter.init=first/drafter"]).failed(1, &[key]);
    }
}

#[test]
fn a_stored_lm_head_counts_though_the_config_ties_it() {
    let project = Project::new(10);
    project.untie();
    project.run("untied", &[]).succeeded();
    project.configure(json!({}));
    project.run("tied", &[]).succeeded();
    assert_eq!(project.metric("tied", "loss"), project.metric("untied", "loss"));
}

#[test]
fn one_held_out_row_carries_no_verdict() {
    let project = Project::new(24);
    // It learns the rows' own replies well, which this target would never give.
    let settings =
        ["loader.data=rows.jsonl", "nodes.held-out.params.data=rows.jsonl", "holdout=1", "steps=150", "lr=0.01"];
    let ran = Ran::of(&mut whole(&project, "out", &settings)).succeeded();
    let measured = project.json("out/evaluate/eval.json")["acceptance"].as_f64().unwrap();
    assert!(measured - 1.0 < (project.metric("out", "eval_acceptance")[149] - 1.0) / 2.0, "{}", ran.out);
    assert!(!ran.out.contains("Do not serve"), "{}", ran.out);
}
