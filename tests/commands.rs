//! `validate`, `nodes` and `kernels`, and the shipped pipelines.

mod support;

use support::{Project, Ran, shipped};

#[test]
fn every_shipped_pipeline_is_valid_without_a_model_data_or_gpu() {
    let project = Project::new(0);
    let files = shipped("").read_dir().unwrap().map(|entry| entry.unwrap().path());
    let pipelines: Vec<_> =
        files.filter(|path| path.extension().is_some_and(|extension| extension == "yaml")).collect();
    assert!(pipelines.len() >= 8);
    for path in pipelines {
        assert!(
            Ran::of(&mut project.program(&["validate", path.to_str().unwrap()])).succeeded().out.contains("is valid")
        );
    }
}

#[test]
fn a_wrong_call_or_an_invalid_pipeline_exits_with_two_and_writes_nothing() {
    let project = Project::new(0);
    let wrong = [
        "drafter.schedule=cosin",
        "pack.block_size=33",
        "loader.data=null",
        "drafter.gamma=0",
        "edges.2.from=target",
        "drafter.\u{1b}[2J=1",
    ];
    let ran = project.run("out", &wrong);
    ran.failed(
        2,
        &[
            "6 faults",
            "did you mean \"cosine\"",
            "at most 32",
            "data is missing",
            "above 0",
            "put a pack node between them",
        ],
    );
    assert!(!project.path("out").exists() && !ran.err.contains('\u{1b}'));
    Ran::of(&mut project.program(&["validate", "missing.yaml"])).failed(2, &["missing.yaml"]);
    Ran::of(&mut project.program(&["nodes", "loder"])).failed(2, &["did you mean \"loader\""]);
    Ran::of(&mut project.program(&["runn"])).failed(2, &["run"]);
}

#[test]
fn nodes_shows_ports_parameters_and_defaults() {
    let out = Ran::of(&mut Project::new(0).program(&["nodes"])).succeeded().out;
    for part in [
        "inputs: features (features)",
        "model (string, required)",
        "lr (number, default 0.0006)",
        "cosine | constant | linear | wsd",
    ] {
        assert!(out.contains(part), "{part} in {out}");
    }
}

#[test]
fn tuning_ahead_leaves_a_run_nothing_to_tune() {
    let project = Project::new(8);
    let pipeline = shipped("train.yaml");
    let list = || Ran::of(&mut project.program(&["kernels", "list"])).succeeded().out;
    let settings = ["--set=model=model", "--set=data=rows.jsonl", "--set=device=cpu"];
    Ran::of(project.program(&["kernels", "tune", pipeline.to_str().unwrap()]).args(settings)).succeeded();
    let tuned = list();
    assert!(tuned.contains("| matmul | Forward 256 x 32 -> 64") && !project.path("runs").exists(), "{tuned}");
    project.run("out", &[]).succeeded();
    assert_eq!(list(), tuned);
    assert!(
        Ran::of(&mut project.program(&["kernels", "check", "--device", "cpu", "rotary"]))
            .succeeded()
            .out
            .contains("6 passed, 0 failed")
    );
}

#[test]
fn a_reference_to_another_stage_is_checked_before_anything_runs() {
    let project = Project::new(0);
    let validate = |settings: &[&str]| {
        let settings = settings.iter().map(|setting| format!("--set=nodes.{setting}"));
        Ran::of(project.program(&["validate", shipped("dflash.yaml").to_str().unwrap()]).args(settings))
    };
    validate(&["evaluate.params.baseline={from: drafter.best}", "loader.params.data=[a.jsonl, {from: regenerate}]"])
        .succeeded();
    for (setting, message) in [
        ("loader.params.data={from: regenrate}", "did you mean \"regenerate\""),
        (
            "loader.params.data=[a.jsonl, {from: drafter}]",
            "data.1: this takes data, which drafter (a drafter-step) does not",
        ),
        ("evaluate.params.drafter={from: drafter.bets}", "did you mean \"best\""),
        ("evaluate.params.drafter={from: drafter, to: 1}", "write it as {from: node}"),
        ("drafter.params.init={from: drafter}", "drafter runs in the same stage"),
        ("prompts.params.data={from: regenerate}", "regenerate runs in the same stage"),
        ("prompts.after=evaluate", "would wait for ever"),
    ] {
        validate(&[setting]).failed(2, &[message]);
    }
    validate(&["loader.after=null", "prompts.after=drafter"])
        .failed(2, &["1 fault", "give this node `after: regenerate`"]);
}
