//! From prompts to a measured drafter: regenerate, evaluate, adapt and init.

mod support;

use std::process::{Command, Stdio};

use serde_json::{Value, json};
use support::*;

fn command(project: &Project, file: &str, output: &str, settings: &[&str]) -> Command {
    project.pipeline(file, output, &[&["max_new_tokens=24", "eval_tokens=24"], settings].concat())
}

fn run(project: &Project, output: &str, settings: &[&str]) -> Ran {
    Ran::of(&mut command(project, "dflash.yaml", output, settings))
}

fn ids(value: &Value) -> Vec<u64> {
    value.as_array().unwrap().iter().map(|id| id.as_u64().unwrap()).collect()
}

#[test]
fn one_run_answers_trains_and_measures_and_another_adapts_its_drafter() {
    let project = Project::new(24);
    let ran = run(&project, "out", &["steps=150"]).succeeded();
    let answers = project.lines("out/regenerate/answers.jsonl");
    let measured = project.json("out/evaluate/eval.json");
    assert_eq!(
        answers.iter().map(|line| line["row"].as_u64().unwrap()).collect::<Vec<_>>(),
        (1..=24).collect::<Vec<_>>()
    );
    for (answer, trial) in answers[20..].iter().zip(measured["prompts"].as_array().unwrap()) {
        assert_eq!(ids(&answer["input_ids"])[7..], ids(&trial["output_ids"]));
        assert_eq!(ids(&answer["loss_mask"]).iter().position(|&is| is == 1), Some(7));
    }
    let acceptance = measured["acceptance"].as_f64().unwrap();
    assert!(acceptance > 1.5 && ran.out.contains(&format!("acceptance length {acceptance:.2} (95%")), "{}", ran.out);
    assert!(ran.out.contains("all 4 replies are the target's own") && !ran.err.contains("WARN"), "{}", ran.err);
    let card = String::from_utf8(project.read("out/drafter/README.md")).unwrap();
    for part in [
        &format!("{acceptance:.2} (95%"),
        "on held-out rows",
        "vllm serve",
        "sglang.launch_server",
        "anchors: 32",
        "/model",
    ] {
        assert!(card.contains(part), "{part} in {card}");
    }
    Ran::of(&mut project.program(&["check", "out/drafter/best", "--model", "model"])).succeeded();
    assert!(run(&project, "out", &["steps=150"]).succeeded().out.contains("has already finished"));
    let longer = run(&project, "out", &["steps=160"]).succeeded();
    assert!(!longer.out.contains("rows answered") && longer.out.contains("acceptance length"), "{}", longer.out);

    project.configure(json!({"rope_theta": 3.0, "rms_norm_eps": 30.0}));
    let adapted =
        Ran::of(&mut command(&project, "adapt.yaml", "adapted", &["init=out/drafter", "steps=100", "lr=2e-3"]))
            .succeeded();
    let [before, after] = ["baseline", "eval"]
        .map(|name| project.json(&format!("adapted/evaluate/{name}.json"))["acceptance"].as_f64().unwrap());
    assert!(
        after > before && adapted.out.contains(&format!("before {before:.2}, after {after:.2}")),
        "{}",
        adapted.out
    );
    assert!(adapted.out.contains("held-out acceptance") && project.metric("adapted", "initial_acceptance")[0] >= 1.0);
}

#[test]
fn a_drafter_that_learned_replies_which_the_target_would_not_give_is_warned_of() {
    let ran =
        run(&Project::new(120), "out", &["steps=300", "holdout=12", "nodes.loader.params.data=rows.jsonl"]).succeeded();
    assert!([&ran.out, &ran.err].iter().all(|text| text.contains("DECODING DISAGREES WITH TRAINING")), "{}", ran.out);
}

#[test]
fn turns_are_answered_one_by_one_and_a_prompt_too_long_is_rejected() {
    let project = Project::new(0);
    let rows = [
        json!({"turns": ["w1 w2", "w3"], "category": "two"}),
        json!({"prompt": "w1 ".repeat(99)}),
        json!({"question": "w1 w2"}),
    ];
    project.write_rows(&rows.map(|row| row.to_string()));
    let settings = [
        "max_length=60",
        "steps=2",
        "holdout=0",
        "nodes.held-out.params.split=train",
        "nodes.held-out.params.data=rows.jsonl",
    ];
    run(&project, "out", &settings).succeeded();
    assert!(project.lines("out/rejected.jsonl")[0]["cause"].as_str().unwrap().contains("its prompt has 103 tokens"));
    let answers = project.lines("out/regenerate/answers.jsonl");
    let both = ids(&answers[0]["input_ids"]);
    let first = ids(&answers[1]["input_ids"]);
    assert!(answers.len() == 2 && both.starts_with(&first) && both.len() > first.len() + 4, "{answers:?}");
    assert_eq!(
        ids(&answers[0]["loss_mask"]).chunk_by(|a, b| a == b).map(|run| run[0]).collect::<Vec<_>>(),
        [0, 1, 0, 1]
    );
    let measured = project.json("out/evaluate/eval.json");
    assert_eq!((measured["prompts"].as_array().unwrap().len(), &measured["categories"]["two"]["rows"]), (3, &json!(1)));
    assert!(both.ends_with(&ids(&measured["prompts"][1]["output_ids"])));
}

#[test]
fn answers_depend_on_the_seed_and_not_on_batching_replicas_or_kills() {
    let project = Project::new(400);
    let sampled = |more: &[&'static str]| [&["steps=2", "nodes.regenerate.params.temperature=1.5"], more].concat();
    let answers = |output: &str| project.read(&format!("{output}/regenerate/answers.jsonl"));
    run(&project, "plain", &sampled(&[])).succeeded();
    run(&project, "other", &sampled(&["seed=1"])).succeeded();
    assert!(answers("plain") != answers("other"));
    let cramped = sampled(&["nodes.regenerate.devices=[cpu:0, cpu:1]", "nodes.regenerate.params.rows=3"]);
    let written = || {
        project
            .path("killed/regenerate")
            .read_dir()
            .into_iter()
            .flatten()
            .map(|file| file.unwrap().metadata().unwrap().len())
            .sum::<u64>()
    };
    for kill in 1..4 {
        let mut child = command(&project, "dflash.yaml", "killed", &cramped).stderr(Stdio::null()).spawn().unwrap();
        while written() < kill * 9000 {
            assert_eq!(child.try_wait().unwrap(), None);
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        child.kill().and_then(|()| child.wait()).unwrap();
    }
    project.write("killed/regenerate/part-torn.jsonl", "{\"row\":1,\"pieces\":2,\"input_ids\":[1]}\n{\"row\":1,\"pie");
    run(&project, "killed", &[&cramped[..], &["max_new_tokens=9"]].concat())
        .failed(1, &["regenerate's max_new_tokens was 24"]);
    assert!(run(&project, "killed", &cramped).succeeded().out.contains("of them before this run"));
    assert!(answers("killed") == answers("plain") && project.weights("killed") == project.weights("plain"));
}

#[test]
fn init_writes_a_pipeline_that_runs_from_anywhere_and_overwrites_nothing() {
    let project = Project::new(12);
    Ran::of(&mut project.program(&["init", "plain"])).succeeded();
    assert_eq!(project.lines("plain/data/sample.jsonl").len(), 40);
    Ran::of(&mut project.program(&["validate", "plain/dflash.yaml"])).succeeded();
    Ran::of(&mut project.program(&["init", "plain"])).failed(1, &["plain/dflash.yaml is there already"]);
    std::fs::rename(project.path("rows.jsonl"), project.path("a \"${b}\" #c.jsonl")).unwrap();
    Ran::of(&mut project.program(&["init", "own", "--model", "model", "--data", "a \"${b}\" #c.jsonl"])).succeeded();
    let settings = ["--set", "device=cpu", "--set", "max_new_tokens=8"];
    Ran::of(project.program(&["run", "dflash.yaml"]).args(settings).current_dir(project.path("own"))).succeeded();
    assert!(project.path("own/runs/dflash/evaluate/eval.json").exists() && !project.path("own/data").exists());
    let recipe = String::from_utf8(project.read("own/runs/dflash/pipeline.yaml")).unwrap();
    assert!(recipe.contains("architecture: dflash2") && recipe.contains("weighting: dpace"), "{recipe}");
}
