//! The moving average of the weights, together with held-out rows, checkpoints and every layout.

use super::support::*;
use super::{assert_close, changed};

fn run(project: &Project, output: &str, more: &[&str]) -> Ran {
    let usual = ["drafter.schedule=constant", "drafter.warmup=0", "drafter.lr=0.01", "drafter.average=0.5", "steps=8"];
    project.run(output, &changed(&[&usual[..], &["loader.holdout=4", "loader.eval_every=1"], more].concat()))
}

#[test]
fn it_leaves_training_alone_and_held_out_rows_score_the_export() {
    let project = Project::new(16);
    run(&project, "averaged", &[]).succeeded();
    run(&project, "last", &["drafter.average=0"]).succeeded();
    assert_eq!(project.metric("averaged", "loss"), project.metric("last", "loss"));
    run(&project, "again", &["steps=1", "drafter.lr=0", "drafter.init=averaged/drafter"]).succeeded();
    let [averaged, last, exported] =
        ["averaged", "last", "again"].map(|output| *project.metric(output, "eval_cross_entropy").last().unwrap());
    // The export is rounded to bf16.
    assert!(10.0 * (exported - averaged).abs() < (last - averaged).abs(), "{averaged} {last} {exported}");
}

#[test]
fn it_resumes_on_another_layout_and_cannot_be_changed() {
    let project = Project::new(16);
    run(&project, "unbroken", &[]).succeeded();
    run(&project, "out", &["steps=3"]).succeeded();
    run(&project, "out", &["drafter.average=0"]).failed(1, &["average"]);
    run(&project, "out", &["steps=6", "drafter.offload=true"]).succeeded();
    run(&project, "out", &[]).succeeded();
    assert_eq!(project.metric("out", "eval_loss"), project.metric("unbroken", "eval_loss"));
    assert!(project.weights("out") == project.weights("unbroken"));
}

#[test]
fn replicas_score_the_same_average_whether_they_share_it_out_or_not() {
    let project = Project::new(16);
    run(&project, "one", &[]).succeeded();
    let expected = project.metric("one", "eval_cross_entropy");
    for shard in ["true", "false"] {
        let output = &format!("shard-{shard}");
        run(&project, output, &["drafter.devices=[cpu:0, cpu:1, cpu:2]", &format!("drafter.shard={shard}")])
            .succeeded();
        assert_close(&project, [output, "one"], 1e-2);
        let found = project.metric(output, "eval_cross_entropy");
        assert!(found.len() == 8 && found.iter().zip(&expected).all(|(a, b)| (a / b - 1.0).abs() < 1e-3), "{found:?}");
    }
}
