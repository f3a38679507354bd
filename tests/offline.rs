//! Features stored by one stage and trained on by the next.

mod support;

use support::*;

fn offline(project: &Project, output: &str, settings: &[&str]) -> Ran {
    Ran::of(&mut project.pipeline("offline.yaml", output, settings))
}

#[test]
fn stored_features_give_the_online_export_bit_for_bit() {
    let project = Project::new(23);
    let loader = ["epochs=2", "micro_batch_tokens=30", "holdout=3", "eval_every=4"]
        .map(|setting| format!("nodes.loader.params.{setting}"));
    let loader: Vec<_> = loader.iter().map(String::as_str).collect();
    project.run("online", &[&loader[..], &["steps=null"]].concat()).succeeded();
    offline(&project, "out", &[&loader[..], &["epochs=1", "nodes.features.devices=[cpu, cpu]"]].concat()).succeeded();
    assert!(project.weights("out") == project.weights("online"));
    assert_eq!(project.metric("out", "loss"), project.metric("online", "loss"));
    assert_eq!(project.metric("out", "eval_loss")[3], project.metric("online", "eval_loss")[3]);
}

#[test]
fn later_passes_see_every_row_again_and_features_must_fit_their_model() {
    let project = Project::new(16);
    offline(&project, "out", &["epochs=2"]).succeeded();
    let ran = offline(&project, "out", &["epochs=3"]).succeeded();
    assert!(!ran.out.contains("The features of"), "the first stage ran again");
    let tokens = project.metric("out", "tokens");
    let passes: Vec<f64> = tokens.chunks(4).map(|pass| pass.iter().sum()).collect();
    assert!(passes == [passes[0]; 3] && tokens[..4] != tokens[4..8], "{tokens:?}");

    let other = Project::new(0);
    other.configure(serde_json::json!({"rope_theta": 500.0}));
    let moved = format!("nodes.reader.params.model={}", other.path("model").display());
    offline(&project, "out", &["epochs=4", &moved]).failed(1, &["is not the model that made the features"]);
    std::fs::remove_file(project.path("out/features/0000002-0-0000-0-train.safetensors")).unwrap();
    offline(&project, "out", &["epochs=4"]).failed(1, &["has 3 shards, but 4 were written"]);
}
