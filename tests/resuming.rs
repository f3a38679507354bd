//! Checkpoints: runs that are killed, signalled, damaged, changed or made longer.

mod support;

use std::fs;
use std::path::Path;
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;
use support::runs::*;
use support::*;

#[test]
fn fifty_kills_change_nothing() {
    let project = Project::new(0);
    let rows: Vec<_> = (0..110).map(|i| if i % 30 == 7 { "{".into() } else { chat(i).to_string() }).collect();
    project.write_rows(&rows);
    // An epoch has 25 steps, so some saves fall on its last. The queues are full, since the drafter is the slowest.
    let settings = [
        "steps=900",
        "checkpoint={every: 5, keep: 2}",
        "loader.holdout=11",
        "loader.eval_every=7",
        "loader.micro_batch_tokens=40",
        "target.devices=[cpu:0, cpu:1]",
        "drafter.devices=[cpu:0, cpu:1]",
        "edges.2.capacity=16",
    ];
    project.run("unbroken", &settings).succeeded();
    let random = &mut StdRng::seed_from_u64(0);
    let checkpoints = project.path("killed/checkpoints");
    let mut in_a_write = 0;
    let is_writing = || entries(&checkpoints).iter().any(|name| name.ends_with(".partial"));
    for kill in 0..50 {
        let logged = steps_logged(&project, "killed");
        let mut child = start(&project, "killed", &settings);
        let ahead = random.random_range(1..8);
        match kill % 3 {
            0 => std::thread::sleep(Duration::from_micros(random.random_range(0..40_000))),
            1 => wait_until(&mut child, || steps_logged(&project, "killed") >= logged + ahead),
            _ => wait_until(&mut child, || steps_logged(&project, "killed") > logged && is_writing()),
        }
        std::thread::sleep(Duration::from_micros(random.random_range(0..1500)));
        child.kill().unwrap();
        let ended = child.wait_with_output().unwrap();
        let said = String::from_utf8(ended.stderr).unwrap();
        assert!(ended.status.code().is_none() && !said.contains("damaged"), "{said}");
        in_a_write += usize::from(is_writing());
        if project.path("killed/drafter").exists() {
            assert!(safetensors::SafeTensors::deserialize(&project.weights("killed")).is_ok());
            assert_eq!(project.json("killed/drafter/config.json"), project.json("unbroken/drafter/config.json"));
        }
    }
    assert!(in_a_write >= 3, "only {in_a_write} kills fell in a write");
    assert!(project.run("killed", &settings).succeeded().err.contains("continuing from"));
    assert_same_run(&project, "killed", "unbroken");
    assert!(
        project.read("killed/drafter/best/model.safetensors")
            == project.read("unbroken/drafter/best/model.safetensors")
    );
    assert_eq!(entries(&checkpoints), ["step-895", "step-900"]);
}

#[test]
fn a_signal_saves_at_the_next_step_and_the_run_goes_on_from_there() {
    let project = Project::new(30);
    let settings = ["steps=1500", "checkpoint.every=never"];
    project.run("unbroken", &settings).succeeded();
    assert!(!project.path("unbroken/checkpoints").exists());
    for (signal, status) in [(Signal::INT, 130), (Signal::TERM, 143), (Signal::USR1, 138)] {
        let logged = steps_logged(&project, "out");
        let mut child = start(&project, "out", &settings);
        wait_until(&mut child, || steps_logged(&project, "out") > logged + 3);
        project.run("out", &settings).failed(1, &["is in use by a run that is still going"]);
        kill_process(Pid::from_child(&child), signal).unwrap();
        assert_eq!(child.wait().unwrap().code(), Some(status));
        assert!(project.path(&format!("out/checkpoints/step-{}", steps_logged(&project, "out"))).exists());
        assert_eq!(project.json("out/summary.json")["status"], "interrupted");
    }
    project.run("out", &settings).succeeded();
    assert_same_run(&project, "out", "unbroken");
}

const STEADY: [&str; 3] = ["drafter.schedule=constant", "drafter.warmup=0", "checkpoint={every: 2, keep: 3}"];

fn steady<'a>(more: &[&'a str]) -> Vec<&'a str> {
    [&STEADY, more].concat()
}

#[test]
fn a_damaged_checkpoint_is_passed_over_and_kept_and_a_longer_run_is_allowed() {
    let project = Project::new(10);
    project.run("unbroken", &steady(&["steps=9"])).succeeded();
    project.run("out", &steady(&[])).succeeded();
    let mut flipped = project.read("out/checkpoints/step-6/drafter/mean.safetensors");
    *flipped.last_mut().unwrap() ^= 1;
    project.write("out/checkpoints/step-6/drafter/mean.safetensors", flipped);
    project.write("out/checkpoints/step-4/state.json", "{");
    let ran = project.run("out", &steady(&["steps=9"])).succeeded();
    ran.failed(
        0,
        &["step-6 is damaged (drafter/mean.safetensors", "step-4 is damaged", "continuing from out/checkpoints/step-2"],
    );
    assert_same_run(&project, "out", "unbroken");
    assert_eq!(
        entries(&project.path("out/checkpoints")),
        ["step-4.damaged.1", "step-6", "step-6.damaged.1", "step-8", "step-9"]
    );
}

#[test]
fn a_run_moves_to_other_replicas_and_paths_with_its_checkpoint_alone() {
    let project = Project::new(10);
    project.run("unbroken", &steady(&["steps=9"])).succeeded();
    project.run("first", &steady(&[])).succeeded();
    fs::create_dir(project.path("out")).unwrap();
    [("first/checkpoints", "out/checkpoints"), ("model", "moved"), ("rows.jsonl", "moved.jsonl")]
        .into_iter()
        .for_each(|(from, to)| fs::rename(project.path(from), project.path(to)).unwrap());
    let elsewhere = [
        "steps=9",
        "model=moved",
        "data=moved.jsonl",
        "drafter.devices=[cpu:0, cpu:1]",
        "loader.micro_batch_tokens=20",
    ];
    project.run("out", &steady(&elsewhere)).succeeded();
    assert_eq!(project.metric("out", "step"), [7.0, 8.0, 9.0]);
    for (found, expected) in project.metric("out", "loss").into_iter().zip(&project.metric("unbroken", "loss")[6..]) {
        assert!((found - expected).abs() < 1e-4, "{found} {expected}");
    }
}

#[test]
fn a_change_that_would_alter_the_result_is_refused_by_name_and_nothing_is_touched() {
    let project = Project::new(10);
    project.run("out", &[]).succeeded();
    let files = ["summary.json", "metrics.jsonl", "pipeline.yaml", "drafter/model.safetensors"];
    let contents = || (files.map(|name| project.read(&format!("out/{name}"))), entries(&project.path("out")));
    let before = contents();
    let refused = |settings: &[&str], part: &str| {
        project.run("out", &[&["steps=8"], settings].concat()).failed(1, &[part, "--fresh"])
    };
    refused(&["drafter.lr=0.5"], "drafter's lr was 0.002 and is now 0.5");
    refused(&["seed=1"], "seed was 0 and is now 1");
    refused(&["loader.batch_size=2"], "loader's batch_size was 4 and is now 2");
    refused(&["target.precision=fp8"], "target's precision was auto and is now fp8");
    refused(&["steps=5"], "has done 6 steps, and this one has 5");
    project.write("other.jsonl", String::from_utf8(project.read("rows.jsonl")).unwrap().replacen("w5", "w6", 1));
    refused(&["data=other.jsonl"], "loader's data was 10 rows with the checksum");
    assert!(project.run("out", &["edges.0.capacity=9"]).succeeded().out.contains("has already finished"));
    let mut weights = project.read("model/model.safetensors");
    let at = 9 + usize::from_le_bytes(weights[..8].try_into().unwrap());
    weights[at] ^= 1;
    project.write("model/model.safetensors", weights);
    refused(&[], "target's model's weights was");
    fs::remove_dir_all(project.path("model")).unwrap();
    assert!(project.run("out", &[]).succeeded().out.contains("has already finished"));
    assert!(contents() == before);
}

/// Puts a NaN in the embedding of `<unk>`, and gives the chosen rows that token.
fn poison(project: &Project, rows: &[usize]) {
    let mut file = project.read("model/model.safetensors");
    let (header, tensors) = safetensors::SafeTensors::read_metadata(&file).unwrap();

    let embedding = 8 + header + tensors.info("model.embed_tokens.weight").unwrap().data_offsets.0;

    file[embedding..embedding + 4].copy_from_slice(&f32::NAN.to_le_bytes());
    project.write("model/model.safetensors", file);
    let row = |i| chat(i).to_string().replacen(" w", if rows.contains(&i) { " what w" } else { " w" }, 1);
    project.write_rows(&(0..16).map(row).collect::<Vec<_>>());
}

#[test]
fn a_step_that_is_not_finite_is_skipped_and_several_in_a_row_stop_the_run() {
    let project = Project::new(0);
    project.untie();
    poison(&project, &[4, 10, 13, 15]);
    let settings = [
        "loader.batch_size=2",
        "loader.shuffle=false",
        "loader.micro_batch_tokens=8",
        "drafter.devices=[cpu:0, cpu:1]",
        "drafter.max_skipped=3",
        "checkpoint={every: 1, keep: 1}",
        "drafter.schedule=constant",
    ];
    let ran = project.run("out", &[&settings[..], &["steps=5"]].concat()).succeeded();
    assert!(ran.err.contains("step 3 is skipped") && ran.out.contains("1 steps were skipped"), "{}", ran.err);
    assert_eq!(project.metric("out", "skipped"), [0.0, 0.0, 1.0, 1.0, 1.0]);
    assert_eq!(
        project.metric("out", "loss").iter().map(|loss| loss.is_finite()).collect::<Vec<_>>(),
        [true, true, false, true, true]
    );
    let good = project.weights("out");
    project
        .run("out", &[&settings[..], &["steps=20"]].concat())
        .failed(1, &["not finite in 3 steps in a row, up to step 8"]);
    assert_eq!(entries(&project.path("out/checkpoints")), ["step-5"]);
    assert!(project.weights("out") == good);
}

#[test]
fn a_write_that_fails_damages_nothing() {
    let project = Project::new(10);
    project.run("unbroken", &steady(&["drafter.layers=12", "steps=9"])).succeeded();
    project.run("out", &steady(&["drafter.layers=12"])).succeeded();
    let good = project.weights("out");
    let command = project.command("out", &steady(&["drafter.layers=12", "steps=9"]));
    // No file may pass 128 KiB, which the logs stay under and the weights do not.
    let mut limited = std::process::Command::new("sh");
    limited.args(["-c", "ulimit -f 256; exec \"$@\"", "sh"]).arg(command.get_program()).args(command.get_args());
    limited.current_dir(project.path("")).envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    Ran::of(&mut limited).failed(1, &["step-8.partial/drafter/weights.safetensors", "File too large"]);
    assert_eq!(entries(&project.path("out/checkpoints")), ["step-2", "step-4", "step-6"]);
    assert!(project.weights("out") == good);
    project.run("out", &steady(&["drafter.layers=12", "steps=9"])).succeeded();
    assert_same_run(&project, "out", "unbroken");
}

/// `tests/fixtures/format-1` was written by the first release. It must never be made anew.
#[test]
fn what_format_1_stored_still_resumes() {
    let project = Project::new(0);
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/format-1/.");
    assert!(std::process::Command::new("cp").arg("-r").arg(fixture).arg(project.path("")).status().unwrap().success());
    Ran::of(&mut project.program(&["run", "offline.yaml"])).succeeded();
    Ran::of(&mut project.program(&["run", "online.yaml", "--set", "steps=6"]))
        .failed(0, &["continuing from run/checkpoints/step-3"]);
    let expected: Vec<f64> = serde_json::from_value(project.json("losses.json")).unwrap();
    for (output, steps) in [("run", 6), ("from-features", 3)] {
        let losses = project.metric(output, "loss");
        assert!(losses.len() == steps && losses.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-4), "{losses:?}");
    }
    let mut state = project.json("run/checkpoints/step-6/state.json");
    state["format"] = json!(2);
    let text = state.to_string();
    let mut checksums = project.json("run/checkpoints/step-6/checksums.json");
    checksums["state.json"] = json!([text.len(), crc32fast::hash(text.as_bytes())]);
    project.write("run/checkpoints/step-6/state.json", text);
    project.write("run/checkpoints/step-6/checksums.json", checksums.to_string());
    Ran::of(&mut project.program(&["run", "online.yaml", "--set", "steps=7"])).failed(1, &["has the format 2"]);
}
