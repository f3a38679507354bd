//! Each write, sync and rename of a three-stage run fails in turn, and the same command then completes it.

mod support;

use std::path::Path;
use std::process::Command;

use serde_json::Value;
use support::runs::*;
use support::*;

fn command(project: &Project, output: &str) -> Command {
    let settings =
        ["max_new_tokens=8", "eval_tokens=8", "steps=4", "checkpoint={every: 2, keep: 1}", "loader.eval_every=2"];
    let mut command = project.pipeline("dflash.yaml", output, &settings);
    command.env("RAYON_NUM_THREADS", "1");
    command
}

/// All that a run leaves, but for what depends on the clock.
fn results(project: &Project, output: &str) -> (Vec<Vec<u8>>, Vec<Value>, Value) {
    let files = [
        "regenerate/answers.jsonl",
        "drafter/model.safetensors",
        "drafter/config.json",
        "drafter/best/model.safetensors",
    ];
    let measured = project.json(&format!("{output}/evaluate/eval.json"))["acceptance"].clone();
    (files.map(|name| project.read(&format!("{output}/{name}"))).into(), figures(project, output), measured)
}

#[test]
fn no_failed_write_changes_the_result() {
    let project = Project::new(10);
    let library = project.path("failing_write.so");
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/failing_write.rs");
    Ran::of(Command::new("rustc").args(["--edition=2024", "--crate-type=cdylib", "-o"]).arg(&library).arg(source))
        .succeeded();
    Ran::of(&mut command(&project, "unbroken")).succeeded();
    let expected = results(&project, "unbroken");
    let is_reached = |number: usize| {
        let output = format!("out-{number}");
        let report = project.path(&format!("failed-{number}"));
        let mut failing = command(&project, &output);
        failing.env("LD_PRELOAD", &library).env("FAIL_AT", number.to_string()).env("FAIL_REPORT", &report);
        let first = Ran::of(failing.env("FAIL_UNDER", project.path("").canonicalize().unwrap().join(&output)));
        assert!(first.status == 0 || first.err.contains("No space left on device"), "{number}: {}", first.err);
        let second = Ran::of(&mut command(&project, &output));
        assert_eq!(second.status, 0, "{number}: {}\n{}", first.err, second.err);
        assert!(results(&project, &output) == expected, "{number}: {}\n{}", first.err, second.err);
        report.exists()
    };
    let failed: usize = std::thread::scope(|scope| {
        let halves = [0, 1]
            .map(|first| scope.spawn(move || (first..).step_by(2).take_while(|&number| is_reached(number)).count()));
        halves.into_iter().map(|half| half.join().unwrap()).sum()
    });
    println!("{failed} calls failed in turn");
    assert!(failed > 100, "only {failed} calls were intercepted");
}
