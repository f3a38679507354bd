//! Rows as people save them, and rows that cannot be used.

mod support;

use serde_json::{Value, json};
use support::{Project, chat};

const IN_ORDER: [&str; 3] = ["loader.shuffle=false", "steps=null", "loader.epochs=1"];

#[test]
fn ten_rows_in_batches_of_four_make_three_steps_with_every_capacity_one() {
    let project = Project::new(10);
    project
        .run(
            "out",
            &[
                &IN_ORDER[..],
                &["edges.0.capacity=1", "edges.1.capacity=1", "edges.2.capacity=1", "loader.micro_batch_tokens=1"],
            ]
            .concat(),
        )
        .succeeded();
    assert_eq!(project.metric("out", "rows"), [4.0, 4.0, 2.0]);
}

#[test]
fn every_form_and_way_of_saving_gives_the_clean_files_drafter() {
    let project = Project::new(5);
    project.run("clean", &IN_ORDER).succeeded();
    let text = |number: usize, turn: usize| chat(number)["messages"][turn]["content"].clone();
    let ids = |text: Value| {
        text.as_str().unwrap().split(' ').map(|word| word[1..].parse::<u32>().unwrap() + 6).collect::<Vec<_>>()
    };
    // One start token, though template and tokenizer would each add one; the reply and its end token are supervised.
    let prompt = [vec![1, 3], ids(text(2, 0)), vec![2, 4]].concat();
    let reply = [ids(text(2, 1)), vec![2]].concat();
    let rows = [
        json!({"question": text(0, 0), "answer": text(0, 1), "messages": null, "id": 7}),
        json!({"instruction": "w1 w2", "input": "w3", "output": text(1, 1)}),
        json!({"input_ids": ([&prompt[..], &reply].concat()), "loss_mask": ([vec![0; prompt.len()], vec![1; reply.len()]].concat())}),
        json!({"messages": [{"role": "User", "content": [{"type": "text", "text": text(3, 0)}]}, {"role": "ASSISTANT", "content": text(3, 1), "tool_calls": null}]}),
        json!({"prompt": text(4, 0), "completion": text(4, 1)}),
    ]
    .map(|row| row.to_string());
    project.write("rows.jsonl", format!("\u{feff}{}", rows.join("\r\n \r\n")));
    project.run("forms", &IN_ORDER).succeeded();
    assert_eq!(project.weights("forms"), project.weights("clean"));

    std::fs::create_dir(project.path("parts [1]")).unwrap();
    project.write("parts [1]/a.jsonl", rows[..2].join("\n"));
    project.write("parts [1]/b.jsonl", rows[2..].join("\n"));
    for (output, data) in [
        ("folder", "data=parts [1]"),
        ("glob", "data=parts*/*.jsonl"),
        ("list", "data=['parts [1]/a.jsonl', 'parts [1]/b.jsonl']"),
    ] {
        project.run(output, &[&IN_ORDER[..], &[data]].concat()).succeeded();
        assert_eq!(project.weights(output), project.weights("clean"), "{output}");
    }
}

#[test]
fn a_bad_row_is_rejected_once_by_number_and_cause_and_the_rest_train() {
    let project = Project::new(0);
    let mut rows: Vec<_> = (0..100).map(|number| chat(number).to_string()).collect();
    let turns = |role| {
        json!({"messages": [{"role": role, "content": "w1"}, {"role": "assistant", "content": "w1 w2"}]}).to_string()
    };
    let bad = [
        (1, turns("robot"), "unknown role \"robot\""),
        (2, turns("system"), "no system turns"),
        (3, json!({"input_ids": [1, 30], "loss_mask": [1, 1]}).to_string(), "token 30 is outside"),
        (4, json!({"input_ids": [1, 2, 3], "loss_mask": [1, 0, 1]}).to_string(), "no two supervised"),
        (9, json!({"body": "w1"}).to_string(), "its keys are [\"body\"]"),
        (10, json!({"prompt": "w1 ".repeat(1100), "completion": "w1 w2"}).to_string(), "raise max_length"),
        (11, "x".repeat(17 << 20), "longer than 16 MiB"),
        (40, "{\"messages\": [".into(), "not JSON"),
    ];
    bad.iter().for_each(|(row, text, _)| rows[row - 1].clone_from(text));
    project.write_rows(&rows);
    project.run("out", &["loader.shuffle=false", "steps=50"]).succeeded();
    let rejected = project.lines("out/rejected.jsonl");
    assert_eq!(rejected.len(), bad.len());
    for (line, (row, _, cause)) in rejected.iter().zip(&bad) {
        assert!(
            line["file"] == "rows.jsonl" && line["row"] == *row && line["cause"].as_str().unwrap().contains(cause),
            "{line}"
        );
    }
    assert_eq!(project.metric("out", "rows").iter().sum::<f64>(), 2.0 * 92.0);
    assert!(
        project.metric("out", "loss")[0].is_nan() && project.metric("out", "loss")[1].is_finite(),
        "a step with no rows has no loss"
    );
}

#[test]
fn data_that_is_mostly_or_wholly_unusable_stops_the_run() {
    let project = Project::new(0);
    for (text, message) in [
        ("{}\n".repeat(30).into_bytes(), "12 of the 12 rows read were rejected"),
        ("{}\n".into(), "no row is usable"),
        (b"{\"prompt\": \"caf\xe9\"}".into(), "not UTF-8"),
        ("\n\n".into(), "no rows"),
        (format!("[{}", chat(0)).into(), "cannot read rows.jsonl: it breaks off"),
    ] {
        project.write("rows.jsonl", text);
        project.run("out", &[]).failed(1, &[message]);
        assert!(!project.path("out/drafter").exists());
    }
    project.run("out", &["data=missing.jsonl"]).failed(1, &["missing.jsonl"]);
}

#[test]
fn a_row_far_over_an_edges_bytes_passes_alone() {
    let project = Project::new(0);
    let row = |length: usize| json!({"input_ids": vec![7; length], "loss_mask": vec![1; length]}).to_string();
    project.write_rows(&[10, 10, 30_000, 10, 10, 10].map(row));
    let settings = [
        "loader.max_length=30000",
        "loader.micro_batch_tokens=10",
        "edges.1.bytes=4KiB",
        "edges.1.capacity=50",
        "target.taps=[0]",
    ];
    project.run("out", &[&IN_ORDER[..], &settings].concat()).succeeded();
    assert_eq!(project.json("out/summary.json")["edges"][1]["peak_bytes"], 30_000 * (32 * 4 + 5));
}
