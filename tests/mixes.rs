//! Several sources of data: their shares of a step, and of the held-out rows.

mod support;

use serde_json::{Value, json};
use support::runs::*;
use support::*;

/// 90 rows of 10 tokens as pairs, and 10 of 20 under other names. So a step's tokens tell its mix.
fn project() -> Project {
    let project = Project::new(0);
    let rows = |count: usize, row: &dyn Fn(usize) -> Value| {
        (0..count).map(|number| format!("{}\n", row(number % WORDS))).collect::<String>()
    };
    project
        .write("many.jsonl", rows(90, &|number| json!({"prompt": format!("w{number}"), "completion": "w1 w2 w3 w4"})));
    project.write(
        "few.jsonl",
        rows(10, &|number| json!({"q": format!("w{number} ") + &"w0 ".repeat(10), "a": "w1 w2 w3 w4"})),
    );
    project
}

fn data(weights: [&str; 2]) -> String {
    format!(
        "data=[{{path: many.jsonl, weight: {}}}, {{path: few.jsonl, weight: {}, fields: {{prompt: q, completion: a}}}}]",
        weights[0], weights[1]
    )
}

fn evaluated(project: &Project, output: &str) -> Vec<Value> {
    let measured = project.json(&format!("{output}/evaluate/eval.json"));
    measured["prompts"].as_array().unwrap().iter().map(|trial| trial["row"].clone()).collect()
}

#[test]
fn every_step_has_the_weights_shares_also_after_a_resume() {
    let project = project();
    let data = data(["1", "3"]);
    let run = |output, steps| {
        project.run(output, &[&data, steps, "drafter.schedule=constant", "drafter.warmup=0"]).succeeded()
    };
    run("whole", "steps=40");
    assert_eq!(project.metric("whole", "tokens"), [70.0; 40]);
    run("parts", "steps=27");
    run("parts", "steps=40");
    assert_same_run(&project, "parts", "whole");
    project.run("parts", &[&self::data(["1", "1"]), "steps=50"]).failed(1, &["loader's shares"]);
    project.run("wrong", &[&self::data(["1", "0"])]).failed(2, &["few.jsonl: its weight"]);
}

#[test]
fn the_sources_outlive_regeneration() {
    let project = project();
    let run = |output, weights| {
        let settings = [&data(weights), "max_new_tokens=4", "eval_tokens=4", "steps=5", "holdout=6"];
        Ran::of(&mut project.pipeline("dflash.yaml", output, &settings)).succeeded()
    };
    run("plain", ["null", "null"]);
    assert_eq!(evaluated(&project, "plain"), [86, 87, 88, 89, 90, 100]);
    run("weighted", ["1", "1"]);
    assert_eq!(project.lines("weighted/regenerate/answers.jsonl").len(), 100);
    assert_eq!(evaluated(&project, "weighted"), [87, 88, 89, 90, 99, 100]);
    // Prompts of 5 and 15 tokens, two of each, with replies of 4.
    assert_eq!(project.metric("weighted", "tokens"), [56.0; 5]);
}

#[test]
fn held_out_rows_may_have_a_file_of_their_own() {
    let project = project();
    let own = "loader.holdout_data={path: few.jsonl, fields: {prompt: q, completion: a}}";
    project.run("out", &["data=many.jsonl", own, "loader.batch_size=90", "steps=1"]).succeeded();
    project.run("plain", &["data=many.jsonl", "loader.batch_size=90", "steps=1"]).succeeded();
    assert!(project.weights("out") == project.weights("plain") && project.metric("out", "eval_loss")[0] > 0.0);
}

#[test]
fn a_run_that_held_out_the_end_of_all_its_data_goes_on_so() {
    let project = Project::new(30);
    let lines: Vec<_> = project.lines("rows.jsonl").iter().map(|row| format!("{row}\n")).collect();
    project.write("a.jsonl", lines[..15].concat());
    project.write("b.jsonl", lines[15..].concat());
    let run = |output, data, steps| {
        project
            .run(output, &[data, steps, "loader.holdout=4", "loader.eval_every=3", "drafter.schedule=constant"])
            .succeeded()
    };
    run("whole", "data=rows.jsonl", "steps=9");
    // One file has the split, and the identity, that any data had before there were mixes.
    run("old", "data=rows.jsonl", "steps=3");
    run("old", "data=[a.jsonl, b.jsonl]", "steps=9");
    assert_same_run(&project, "old", "whole");
    run("new", "data=[a.jsonl, b.jsonl]", "steps=9");
    assert!(project.weights("new") != project.weights("whole"));
}
