//! Runs that are watched as they go, and compared afterwards.

use std::fs;
use std::path::Path;
use std::process::{Child, Stdio};
use std::time::Duration;

use serde_json::Value;

use super::Project;

pub fn start(project: &Project, output: &str, settings: &[&str]) -> Child {
    project.command(output, settings).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap()
}

pub fn entries(folder: &Path) -> Vec<String> {
    let names = folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.file_name().into_string().unwrap());
    let mut names: Vec<_> = names.collect();
    names.sort();
    names
}

pub fn steps_logged(project: &Project, output: &str) -> usize {
    fs::read(project.path(&format!("{output}/metrics.jsonl"))).unwrap_or_default().split(|&byte| byte == b'\n').count()
        - 1
}

/// Waits for something that the running program does.
pub fn wait_until(child: &mut Child, is_done: impl Fn() -> bool) {
    while !is_done() {
        assert_eq!(child.try_wait().unwrap(), None, "the run ended too soon");
        std::thread::sleep(Duration::from_micros(200));
    }
}

/// The lines of metrics, less what depends on the clock.
pub fn figures(project: &Project, output: &str) -> Vec<Value> {
    let mut lines = project.lines(&format!("{output}/metrics.jsonl"));
    lines.iter_mut().for_each(|line| {
        line.as_object_mut().unwrap().retain(|key, _| !["seconds", "tokens_per_s", "time"].contains(&key.as_str()))
    });
    lines
}

#[track_caller]
pub fn assert_same_run(project: &Project, output: &str, unbroken: &str) {
    assert_eq!(figures(project, output), figures(project, unbroken));
    assert!(project.weights(output) == project.weights(unbroken), "the exports differ");
    let [ours, theirs] = [output, unbroken].map(|output| project.json(&format!("{output}/summary.json")));
    ["status", "steps", "rows", "tokens", "rejected"]
        .into_iter()
        .for_each(|key| assert_eq!(ours[key], theirs[key], "{key}"));
    assert_eq!(project.read(&format!("{output}/rejected.jsonl")), project.read(&format!("{unbroken}/rejected.jsonl")));
}
