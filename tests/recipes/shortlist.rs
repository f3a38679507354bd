//! The sampled softmax, against the exact one and together with checkpoints, replicas and FP8.

use serde_json::json;

use super::support::*;
use super::{assert_close, changed};

const SHORTLIST: &str = "drafter.shortlist=256";

/// Its vocabulary is sixteen shortlists.
fn project(rows: usize) -> Project {
    let project = Project::new(rows);
    project.configure(json!({"vocab_size": 4096, "hidden_size": 64}));
    project
}

fn run(project: &Project, output: &str, settings: &[&str]) -> Ran {
    project.run(output, &[&["target.weights=random"], settings].concat())
}

#[test]
fn it_estimates_the_exact_loss_and_leaves_held_out_rows_exact() {
    let project = project(20);
    for loss in ["ce", "ce-l1"] {
        let usual = ["steps=3", "drafter.lr=0", "loader.holdout=4", &format!("drafter.loss={loss}")];
        let outputs = ["exact", "sampled"].map(|name| format!("{name}-{loss}"));
        let [exact, sampled] = outputs.each_ref().map(String::as_str);
        run(&project, exact, &usual).succeeded();
        run(&project, sampled, &[&usual[..], &[SHORTLIST]].concat()).succeeded();
        let [expected, found] = [exact, sampled].map(|output| project.metric(output, "loss"));
        // Without the strata's weights, the cross-entropy would be a third too low.
        assert!(found != expected && found.iter().zip(&expected).all(|(a, b)| (a / b - 1.0).abs() < 0.05), "{found:?}");
        assert_eq!(project.metric(sampled, "eval_loss")[2], project.metric(exact, "eval_loss")[2]);
    }
}

#[test]
fn it_learns_what_the_exact_softmax_does() {
    let project = project(24);
    let usual = changed(&["steps=60", "drafter.loss=ce", "drafter.lr=0.01", "loader.holdout=4"]);
    let held_out = |output, more: &[&str]| {
        run(&project, output, &[&usual, more].concat()).succeeded();
        *project.metric(output, "eval_cross_entropy").last().unwrap()
    };
    let exact = held_out("exact", &[]);
    for sampled in [held_out("sampled", &[SHORTLIST]), held_out("fp8", &[SHORTLIST, "drafter.precision=fp8"])] {
        // It starts at 8.3, and seeds differ by 0.1.
        assert!(exact < 7.5 && (sampled - exact).abs() < 0.2, "{exact} {sampled}");
    }
}

#[test]
fn a_resumed_run_and_replicas_draw_the_same_shortlists() {
    let project = project(10);
    let steady = changed(&["drafter.schedule=constant", "drafter.warmup=0", SHORTLIST]);
    let run = |output, more: &[&str]| run(&project, output, &[&steady, more].concat());
    run("unbroken", &["steps=5"]).succeeded();
    run("out", &["steps=2"]).succeeded();
    run("out", &["steps=5", "drafter.shortlist=512"]).failed(1, &["shortlist"]);
    run("out", &["steps=5"]).failed(0, &["continuing from out/checkpoints/step-2"]);
    assert!(project.weights("out") == project.weights("unbroken"));
    run("three", &["steps=5", "drafter.devices=[cpu:0, cpu:1, cpu:2]"]).succeeded();
    assert_close(&project, ["three", "unbroken"], 1e-3);
}

#[test]
fn one_as_long_as_the_vocabulary_is_exact_and_some_heads_take_no_other() {
    let project = project(4);
    run(&project, "exact", &["steps=2"]).succeeded();
    run(&project, "long", &["steps=2", "drafter.shortlist=4096"]).succeeded();
    assert!(project.weights("long") == project.weights("exact"));
    for head in ["dspark", "lilicorr"] {
        run(&project, head, &[SHORTLIST, &format!("drafter.architecture={head}")]).failed(1, &[head, "shortlist"]);
    }
}
