//! Input that would cost without bound is cut or refused.

mod support;

use serde_json::{Value, json};
use support::*;

fn data(project: &Project) -> Ran {
    Ran::of(&mut project.program(&["data", "rows.jsonl", "--model", "model", "--json", "--max-length", "64"]))
}

#[test]
fn of_a_long_row_only_the_start_is_tokenised() {
    let project = Project::new(0);
    // This tokenizer fails on a word that it does not know.
    let mut tokenizer = project.json("model/tokenizer.json");
    tokenizer["model"]["unk_token"] = "absent".into();
    project.write("model/tokenizer.json", tokenizer.to_string());
    let long = "w1 w2 w3 ".repeat(1_500_000) + "unknown";
    project.write_rows(&[json!({"prompt": "w4", "completion": long}).to_string(), json!({"text": long}).to_string()]);
    let ran = data(&project).succeeded();
    let rows: Vec<Value> = ran.out.lines().map(|line| line.parse().unwrap()).collect();
    let expected = |start: &[u32]| json!(start.iter().chain([7, 8, 9].iter().cycle()).take(64).collect::<Vec<_>>());
    assert_eq!([&rows[0]["input_ids"], &rows[1]["input_ids"]], [&expected(&[1, 3, 10, 2, 4]), &expected(&[1])]);
    assert!(ran.err.contains("2 truncated") && ran.err.contains("longest 4500"), "{}", ran.err);
}

#[test]
fn a_template_that_loops_or_grows_without_end_is_refused_before_any_row() {
    let project = Project::new(50);
    let doubled =
        |step: &str| format!("{{% set n = namespace(s='ab', l=[1]) %}}{{% for i in range(60) %}}{step}{{% endfor %}}");
    for (template, limit) in [
        ("{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}".into(), "instructions"),
        (doubled("{% set n.s = n.s ~ n.s %}"), "64 MiB"),
        (doubled("{%- set n.s = [n.s, n.s] | join -%}"), "64 MiB"),
        (doubled("{% set n.l = n.l + n.l %}"), "a million"),
        (doubled("{% set t %}{{ n.s }}{{ n.s }}{% endset %}{% set n.s = t %}"), "64 MiB"),
        ("{% macro f(s, n=0) -%}{{ f(s + s, n + 1) if n < 60 }}{% endmacro %}{{ f('ab') }}".into(), "64 MiB"),
    ] {
        project.write("model/chat_template.jinja", template);
        let ran = data(&project);
        ran.failed(1, &["chat_template.jinja", limit]);
        assert!(!ran.err.contains("rejected"), "{}", ran.err);
    }
}
