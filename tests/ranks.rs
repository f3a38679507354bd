//! Several processes on one folder, in stages that need no collective.

mod support;

use std::fs;
use std::process::Command;
use std::time::Duration;

use support::runs::*;
use support::*;

/// A loader of prompts that feeds one node.
fn command(project: &Project, output: &str, kind: &str, params: &str) -> Command {
    let text = format!(
        "output: {output}\nrank_timeout: 20s\nnodes:\n  prompts: {{kind: loader, params: {{model: model, data: rows.jsonl}}}}\n  \
         last: {{kind: {kind}, devices: [cpu], params: {{model: model, {params}}}}}\nedges: [{{from: prompts, to: last}}]"
    );
    let name = format!("{:?}.yaml", std::thread::current().id());
    project.write(&name, text);
    project.program(&["run", &name])
}

/// Answers many rows one at a time, and does `meanwhile` once it has begun.
fn disturbed(meanwhile: impl FnOnce(&Project, &dyn Fn() -> Ran)) {
    let project = Project::new(1500);
    let job = || Project::as_ranks(2, || command(&project, "out", "regenerate", "rows: 1, max_new_tokens: 32"));
    std::thread::scope(|scope| {
        let first = scope.spawn(job);
        while entries(&project.path("out/last")).len() < 2 && !first.is_finished() {
            std::thread::sleep(Duration::from_millis(1));
        }
        meanwhile(&project, &job);
        first.join().unwrap().succeeded();
    });
    assert_eq!(project.lines("out/last/answers.jsonl").len(), 1500);
}

#[test]
fn two_ranks_evaluate_every_row() {
    let project = Project::new(40);
    project.run("first", &[]).succeeded();
    Project::as_ranks(2, || command(&project, "out", "evaluate", "drafter: first/drafter, max_new_tokens: 6"))
        .succeeded();
    assert_eq!(project.json("out/last/eval.json")["rows"], 40);
}

#[test]
fn ranks_with_other_rows_at_one_path_are_refused() {
    let projects = [Project::new(20), Project::new(0)];
    projects[1].write_rows(&(0..20).rev().map(|number| chat(number).to_string()).collect::<Vec<_>>());
    let output = projects[0].path("out");
    let ranks = [0, 1].map(|rank| {
        let mut command = command(&projects[rank], output.to_str().unwrap(), "regenerate", "max_new_tokens: 4");
        command.env("RANK", rank.to_string()).env("WORLD_SIZE", "2");
        std::thread::spawn(move || Ran::of(&mut command))
    });
    ranks.into_iter().for_each(|rank| rank.join().unwrap().failed(1, &["data", "give every rank the same files"]));
}

#[test]
fn a_second_job_on_the_folder_leaves_the_first_alone() {
    disturbed(|_, job| job().failed(1, &["is in use by a run that is still going"]));
}

#[test]
fn heartbeats_that_cannot_be_written_for_half_a_second_end_nothing() {
    disturbed(|project, _| {
        let [folder, aside] = ["out/.ranks", "out/.aside"].map(|name| project.path(name));
        project.write("out/.aside", "");
        let swap = || {
            rustix::fs::renameat_with(
                rustix::fs::CWD,
                &folder,
                rustix::fs::CWD,
                &aside,
                rustix::fs::RenameFlags::EXCHANGE,
            )
        };
        swap().unwrap();
        std::thread::sleep(Duration::from_millis(500));
        swap().unwrap();
        fs::remove_file(aside).unwrap();
    });
}

#[test]
fn a_rank_opens_the_gpu_of_its_local_rank() {
    // Four GPUs that are too old, so that the refusal names the one that rank 0 opens. The others wait for it.
    const DRIVER: &str = r#"
        #include <stdio.h>
        int cuInit() { return 0; }
        int cuDriverGetVersion(int* version) { *version = 13000; return 0; }
        int cuDeviceGetCount(int* count) { *count = 4; return 0; }
        int cuDeviceGet(int* device, int ordinal) { *device = ordinal; return 0; }
        int cuDeviceGetAttribute(int* value) { *value = 1; return 0; }
        int cuDeviceGetName(char* name, int size, int device) { snprintf(name, size, "Mock %d", device); return 0; }"#;
    let project = &Project::new(10);
    project.install_driver(DRIVER);
    let rank = |rank: usize| {
        let place = [("RANK", rank), ("WORLD_SIZE", 4), ("LOCAL_RANK", 3 - rank), ("LOCAL_WORLD_SIZE", 4)];
        let mut run = project.command("out", &["device=cuda:0", "rank_timeout=20s"]);
        run.env("LD_LIBRARY_PATH", project.path("")).envs(place.map(|(name, value)| (name, value.to_string())));
        Ran::of(&mut run).failed(1, &["(Mock 3)"]);
    };
    std::thread::scope(|scope| (0..4).for_each(|number| drop(scope.spawn(move || rank(number)))));
}
