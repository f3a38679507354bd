//! Replicas, several drafters and several processes.

mod support;

use std::process::Stdio;
use std::time::Duration;

use support::{Project, Ran, shipped};

/// Several micro-batches in a step, but only one in each epoch's last.
const CUT: &str = "loader.micro_batch_tokens=30";

#[test]
fn replicas_capacities_and_threads_do_not_change_one_bit_of_the_export() {
    let project = Project::new(9);
    project.run("one", &[CUT]).succeeded();
    let layouts: [(&str, &[&str]); 3] = [
        ("1", &["target.devices=[cpu:0, cpu:1]", "edges.0.capacity=1", "edges.1.capacity=1", "edges.2.capacity=1"]),
        ("3", &["target.devices=[cpu:0, cpu:1, cpu:2]", "edges.1.capacity=50", "edges.2.bytes=1"]),
        ("4", &["target.devices=[cpu, cpu, cpu]", "pack.devices=[cpu:3, cpu:4]"]),
    ];
    for (threads, settings) in layouts {
        Ran::of(project.command(threads, &[settings, &[CUT]].concat()).env("RAYON_NUM_THREADS", threads)).succeeded();
        assert!(project.weights(threads) == project.weights("one"), "{settings:?}");
    }
}

#[test]
fn data_parallel_drafters_follow_one_even_when_some_get_no_work() {
    let project = Project::new(9);
    project.run("one", &[CUT, "steps=12"]).succeeded();
    assert!(project.metric("one", "rows").contains(&1.0));
    for devices in ["[cpu:0, cpu:1]", "[cpu, cpu, cpu]"] {
        project.run(&devices.len().to_string(), &[CUT, "steps=12", &format!("drafter.devices={devices}")]).succeeded();
        for key in ["loss", "accuracy", "acceptance", "grad_norm", "rows", "tokens"] {
            let found = project.metric(&devices.len().to_string(), key);
            let expected = project.metric("one", key);
            assert!(
                found.len() == 12 && found.iter().zip(&expected).all(|(a, b)| (a - b).abs() <= 1e-4 * b),
                "{key}: {found:?} {expected:?}"
            );
        }
    }
}

#[test]
fn one_target_feeds_drafters_that_each_equal_their_own_run() {
    let project = Project::new(9);
    project.run("first", &[]).succeeded();
    project.run("second", &["pack.block_size=4", "drafter.layers=1"]).succeeded();
    let fork = [
        "nodes.short={kind: pack, params: {block_size: 4, anchors: 32}}",
        "nodes.small={kind: drafter-step, devices: [cpu], params: {layers: 1, lr: 2.0e-3}}",
        "edges=[{from: loader, to: target}, {from: target, to: pack}, {from: pack, to: drafter}, {from: target, to: short}, {from: short, to: small}]",
    ];
    project.run("both", &fork).succeeded();
    assert!(
        project.weights("both") == project.weights("first")
            && project.read("both/small/model.safetensors") == project.weights("second")
    );
    assert_eq!(project.lines("both/metrics.jsonl").iter().filter(|line| line["node"] == "small").count(), 6);
}

#[test]
fn a_lost_rank_ends_the_other_with_a_clear_error() {
    let project = Project::new(9);
    let text = std::fs::read_to_string(shipped("train.yaml")).unwrap();
    // Without a drafter, so that no GPU is needed.
    project.write(
        "ranks.yaml",
        format!("{}rank_timeout: 2s\nedges: [{{from: loader, to: target}}]", &text[..text.find("  pack:").unwrap()]),
    );
    let rank = |variables: [(&str, &str); 2]| {
        let settings = ["model=model", "data=rows.jsonl", "device=cpu", "steps=100000000", "output=out"]
            .map(|setting| ["--set", setting]);
        let mut command = project.program(&[&["run", "ranks.yaml"], settings.as_flattened()].concat());
        command.envs(variables);
        command
    };
    let mut doomed =
        rank([("SLURM_PROCID", "1"), ("SLURM_STEP_NUM_TASKS", "2")]).stderr(Stdio::null()).spawn().unwrap();
    std::thread::scope(|scope| {
        let survivor = scope.spawn(|| Ran::of(&mut rank([("RANK", "0"), ("WORLD_SIZE", "2")])));
        while !project.path("out/pipeline.yaml").exists() && !survivor.is_finished() {
            std::thread::sleep(Duration::from_millis(20));
        }
        doomed.kill().unwrap();
        doomed.wait().unwrap();
        survivor.join().unwrap().failed(1, &["rank 1 is lost", "2s"]);
    });
}
