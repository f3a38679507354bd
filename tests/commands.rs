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
    let (pipeline, list) =
        (shipped("train.yaml"), || Ran::of(&mut project.program(&["kernels", "list"])).succeeded().out);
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
