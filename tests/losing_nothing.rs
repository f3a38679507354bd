//! Results survive failed exports, damaged folders, and readers of the log that go away.

mod support;

use std::fs::{self, File};
use std::io::Write;
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use support::runs::*;
use support::*;

const STEADY: [&str; 3] = ["drafter.schedule=constant", "drafter.warmup=0", "checkpoint={every: 2, keep: 3}"];

fn run(project: &Project, output: &str, steps: u32) -> Ran {
    project.run(output, &[&STEADY[..], &[&format!("steps={steps}")]].concat())
}

#[test]
fn a_failed_export_leaves_its_checkpoint() {
    let project = Project::new(10);
    let settings = ["steps=600", "checkpoint.every=never"];
    project.run("unbroken", &settings).succeeded();
    let mut child = start(&project, "out", &settings);
    wait_until(&mut child, || steps_logged(&project, "out") > 3);
    for name in ["out/drafter", "out/drafter.partial"] {
        project.write(name, "in the way");
    }
    kill_process(Pid::from_child(&child), Signal::TERM).unwrap();
    assert_eq!(child.wait().unwrap().code(), Some(1));
    assert_eq!(entries(&project.path("out/checkpoints")), [format!("step-{}", steps_logged(&project, "out"))]);
    fs::remove_file(project.path("out/drafter")).unwrap();
    project.run("out", &settings).failed(0, &["continuing from"]);
    assert_same_run(&project, "out", "unbroken");
}

#[test]
fn a_deleted_export_is_written_again() {
    let project = Project::new(10);
    run(&project, "unbroken", 6).succeeded();
    run(&project, "out", 6).succeeded();
    fs::remove_dir_all(project.path("out/drafter")).unwrap();
    run(&project, "out", 6).succeeded();
    assert_same_run(&project, "out", "unbroken");
}

#[test]
fn a_run_with_only_damaged_checkpoints_is_refused_until_it_is_moved_aside() {
    let project = Project::new(10);
    let settings = ["steps=3000", "checkpoint={every: 2, keep: 3}"];
    let mut child = start(&project, "out", &settings);
    wait_until(&mut child, || steps_logged(&project, "out") > 8);
    kill_process(Pid::from_child(&child), Signal::TERM).unwrap();
    child.wait().unwrap();
    for step in entries(&project.path("out/checkpoints")) {
        project.write(&format!("out/checkpoints/{step}/state.json"), "{");
    }
    let results = |output: &str| (project.weights(output), project.read(&format!("{output}/metrics.jsonl")));
    let before = results("out");
    project.run("out", &settings).failed(1, &["only damaged checkpoints", "--fresh"]);
    assert!(results("out") == before);
    Ran::of(project.command("out", &[]).arg("--fresh")).succeeded();
    let folders = entries(&project.path(""))
        .into_iter()
        .chain(entries(&project.path("out")).into_iter().map(|name| format!("out/{name}")));
    let mut exports = folders.filter(|name| project.path(&format!("{name}/drafter/model.safetensors")).exists());
    assert!(exports.any(|name| results(&name) == before));
}

#[test]
fn an_emptied_summary_is_named_and_the_metrics_stay() {
    let project = Project::new(10);
    run(&project, "out", 6).succeeded();
    let metrics = project.read("out/metrics.jsonl");
    project.write("out/summary.json", "");
    run(&project, "out", 9).failed(1, &["summary.json"]);
    assert_eq!(project.read("out/metrics.jsonl"), metrics);
    fs::remove_file(project.path("out/summary.json")).unwrap();
    run(&project, "out", 9).succeeded();
    assert_eq!(project.metric("out", "step"), (1..=9).map(f64::from).collect::<Vec<_>>());
}

#[test]
fn a_hangup_saves_though_nobody_reads_the_log() {
    let project = Project::new(10);
    let (_reader, mut writer) = std::io::pipe().unwrap();
    let full = writer.try_clone().unwrap();
    std::thread::spawn(move || writer.write_all(&vec![b'x'; 4 << 20]));
    // Whatever the tests were started with, this signal is not ignored.
    let program = project.command("out", &["steps=100000", "checkpoint.every=never"]);
    let mut command = Command::new("env");
    command.arg("--default-signal=HUP").arg(program.get_program()).args(program.get_args());
    command.current_dir(project.path("")).envs(program.get_envs().filter_map(|(name, value)| Some((name, value?))));
    let mut child = command.stdout(Stdio::null()).stderr(full).spawn().unwrap();
    wait_until(&mut child, || steps_logged(&project, "out") > 3);
    kill_process(Pid::from_child(&child), Signal::HUP).unwrap();
    assert_eq!(child.wait().unwrap().code(), Some(129));
    assert_eq!(entries(&project.path("out/checkpoints")), [format!("step-{}", steps_logged(&project, "out"))]);
}

#[test]
fn a_signal_on_a_skipped_step_saves() {
    let project = Project::new(10);
    let settings =
        ["steps=100000", "checkpoint.every=never", "drafter.lr=1e30", "drafter.warmup=0", "drafter.max_skipped=100000"];
    let mut child = project.command("out", &settings).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    wait_until(&mut child, || steps_logged(&project, "out") > 8);
    kill_process(Pid::from_child(&child), Signal::TERM).unwrap();
    assert_eq!(child.wait().unwrap().code(), Some(143));
    assert!(project.metric("out", "grad_norm").last().unwrap().is_nan());
    assert_eq!(entries(&project.path("out/checkpoints")), [format!("step-{}", steps_logged(&project, "out"))]);
}

#[test]
fn a_driver_that_fails_is_no_reason_to_train_on_the_cpu() {
    let project = Project::new(10);
    project.install_driver(
        "int cuInit() { return 999; } int cuGetErrorString() { return 1; } int cuGetErrorName() { return 1; }",
    );
    let mut run = project.command("out", &["device=auto"]);
    Ran::of(run.env("LD_LIBRARY_PATH", project.path(""))).failed(1, &["the NVIDIA driver did not start"]);
}

#[test]
fn a_result_that_cannot_be_written_is_a_failure() {
    let project = Project::new(0);
    let mut graph = project.program(&[
        "graph",
        shipped("train.yaml").to_str().unwrap(),
        "--set",
        "model=model",
        "--set",
        "data=rows.jsonl",
    ]);
    Ran::of(graph.stdout(File::create("/dev/full").unwrap())).failed(1, &["cannot write to standard output"]);
}
