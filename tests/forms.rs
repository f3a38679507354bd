//! The forms of rows and files, through the `data` command.

mod support;

use std::io::Write;

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};
use support::*;

fn data(project: &Project, arguments: &[&str]) -> Ran {
    Ran::of(project.program(&["data", "--model", "model"]).args(arguments))
}

fn lines(rows: &[Value]) -> String {
    rows.iter().map(|row| format!("{row}\n")).collect()
}

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn every_form_of_one_chat_gives_the_same_tokens() {
    let project = Project::new(0);
    let user = json!({"role": "user", "content": "w1"});
    let reply = json!({"role": "assistant", "content": "w2 w3"});
    let expected = json!({"row": 1, "input_ids": [1, 3, 7, 2, 4, 8, 9, 2], "loss_mask": [0, 0, 0, 0, 0, 1, 1, 1]});
    for (row, options) in [
        (json!({"messages": [user, reply], "text": "w9", "tools": null}), &[][..]),
        (json!({"messages": json!([user, reply]).to_string()}), &[]),
        (
            json!({"conversations": [{"from": "Human", "value": "w1"}, {"from": "GPT", "value": "w2 w3", "weight": null}], "system": ""}),
            &[],
        ),
        (json!({"conversations": [user, reply], "messages": []}), &[]),
        (json!({"prompt": [user], "completion": [reply]}), &[]),
        (json!({"instruction": "w1", "input": null, "output": [{"type": "text", "text": "w2 w3"}]}), &[]),
        (
            json!({"q": "w1", "a": {"best": ["w2 w3"]}, "messages": 7}),
            &["--field", "prompt=q", "--field", "completion=a.best.0"],
        ),
        (json!({"question": "w1", "answer": "w9", "solution": "w2 w3"}), &["--field", "completion=solution"]),
        (
            json!({"log": [{"who": "Client", "said": "w1"}, {"who": "agent", "said": "w2 w3"}]}),
            &[
                "--field=messages=log",
                "--field=role=who",
                "--field=content=said",
                "--role=client=user",
                "--role=agent=assistant",
            ],
        ),
        (json!({"messages": [user], "response": "w2 w3"}), &[]),
        (json!({"messages": [user.to_string(), reply.to_string()]}), &[]),
        (json!({"input_ids": expected["input_ids"], "labels": [-100, -100, -100, -100, -100, 8, 9, 2]}), &[]),
        (expected.clone(), &[]),
    ] {
        project.write("row.jsonl", row.to_string());
        assert_eq!(
            data(&project, &[&["row.jsonl", "--json"], options].concat()).succeeded().out,
            format!("{expected}\n"),
            "{row}"
        );
    }
    project.write("text.jsonl", lines(&[json!({"text": "w1 w2"}), json!({"text": "<s>w1 w2"})]));
    let text = |row| json!({"row": row, "input_ids": [1, 7, 8], "loss_mask": [1, 1, 1]});
    assert_eq!(data(&project, &["text.jsonl", "--json"]).out, lines(&[text(1), text(2)]));
}

#[test]
fn keys_that_change_a_rows_meaning_are_obeyed_or_named() {
    let project = Project::new(0);
    let read = |row: Value| {
        project.write("row.jsonl", row.to_string());
        data(&project, &["row.jsonl", "--json"])
    };
    let weighted = |weight: f64| {
        json!({"messages": [
            {"role": "user", "content": "w1"}, {"role": "assistant", "content": "w2", "weight": weight},
            {"role": "user", "content": "w3"}, {"role": "assistant", "content": "w4"},
        ]})
    };
    let expected = |first: u8| {
        let mask = [0, 0, 0, 0, 0, first, first, 0, 0, 0, 0, 1, 1];
        lines(&[json!({"row": 1, "input_ids": [1, 3, 7, 2, 4, 8, 2, 3, 9, 2, 4, 10, 2], "loss_mask": mask})])
    };
    assert_eq!(read(weighted(0.0)).out, expected(0));
    assert_eq!(read(weighted(1.0)).out, expected(1));
    assert_eq!(read(json!({"instruction": "w3", "output": "w4", "history": [["w1", "w2"]]})).out, expected(1));
    read(weighted(0.5)).failed(1, &["the weight of message 2"]);
    read(json!({"instruction": "w3", "output": "w4", "history": [["w1"]]})).failed(1, &["history is not"]);
    read(json!({"input_ids": [7, 8, 9], "labels": [8, 9, -100]})).failed(1, &["labels must have"]);
}

#[test]
fn files_past_a_limit_are_refused() {
    let project = Project::new(0);
    project.write("empty.jsonl.gz", gzip(&"{}\n".repeat(200_000)));
    data(&project, &["empty.jsonl.gz"]).failed(1, &["over 100000 of its rows are empty"]);
    project.write("deep.yaml", format!("nodes: {}", "[".repeat(100_000)));
    Ran::of(&mut project.program(&["validate", "deep.yaml"])).failed(2, &["over 1000 brackets"]);
}

#[test]
fn every_kind_of_file_gives_the_clean_files_rows() {
    let project = Project::new(7);
    let rows = (0..7).map(chat).collect::<Vec<_>>();
    let clean = data(&project, &["rows.jsonl", "--json"]).succeeded().out;
    let text = lines(&rows);
    let array = json!(rows);
    let pretty: String = rows.iter().map(|row| format!("{row:#}\n")).collect();
    std::fs::create_dir_all(project.path("folder/deeper")).unwrap();
    project.write("folder/a.jsonl", lines(&rows[..3]));
    project.write("folder/deeper/b.JSON.gz", gzip(&json!(rows[3..]).to_string()));
    project.write("folder/README.md", "Not data.");
    assert_eq!(data(&project, &["folder", "--json"]).out, clean);
    for (name, contents) in [
        ("array.jsonl", array.to_string().into_bytes()),
        ("windows.json", format!("\u{feff}\r\n{array:#}").replace('\n', "\r\n").into()),
        ("pretty.jsonl", pretty.into()),
        ("returns.jsonl", format!("\u{feff}{text}\n").replace('\n', "\r").into()),
        ("joined.jsonl.gz", [gzip(&lines(&rows[..2])), gzip(&format!("\u{feff}{}", lines(&rows[2..])))].concat()),
        ("misnamed.jsonl", gzip(text.trim_end())),
        ("array.json.zst", zstd::encode_all(array.to_string().as_bytes(), 1).unwrap()),
    ] {
        project.write(name, contents);
        assert_eq!(data(&project, &[name, "--json"]).succeeded().out, clean, "{name}");
    }
    project.run("plain", &[]).succeeded();
    project.run("packed", &["data=array.json.zst"]).succeeded();
    assert!(project.weights("plain") == project.weights("packed"));
}

#[test]
fn what_is_broken_or_ambiguous_is_named() {
    let project = Project::new(0);
    let text = lines(&(0..500).map(chat).collect::<Vec<_>>());
    let huge = format!("{{\"text\": \"{}\"}}", "w1 ".repeat(7 << 20));
    for (contents, cause) in [
        (format!("[{}, {{\"a\": ", chat(0)).into_bytes(), "breaks off after row 1"),
        (format!("{0}\n{0}\n", chat(0)["messages"]).into(), "If each line is a list of messages"),
        (text.encode_utf16().flat_map(u16::to_le_bytes).collect(), "UTF-16"),
        (gzip(&text)[..200].into(), "cannot read bad.json"),
        (format!("[{huge}]").into(), "a row is longer than 16 MiB"),
        (huge.clone().into(), "row 1: it is longer than 16 MiB"),
        (
            br#"{"prompt": "w1", "completion": "w2", "response": "w3"}"#.into(),
            "both prompt with completion and prompt with response",
        ),
        (br#"{"turns": ["w1", "w2"]}"#.into(), "no assistant message"),
        (br#"{"q": "w1"}"#.into(), "its keys are [\"q\"]"),
        (format!("{{\"a\": {}", "[".repeat(100_000)).into(), "recursion limit"),
    ] {
        project.write("bad.json", contents);
        data(&project, &["bad.json"]).failed(1, &[cause]);
    }
    data(&project, &["rows.jsonl", "--field", "query=prompt"]).failed(2, &["\"query\" is no field"]);
    project.write("bad.json", chat(0).to_string());
    for (template, cause) in [
        ("{% for i in range(9999) %}{% for j in range(9999) %}{% endfor %}{% endfor %}", "over 20000000 instructions"),
        ("{% for i in range(9999) %}{{ 'w1 ' * 99999 }}{% endfor %}", "64 MiB"),
    ] {
        project.write("bad.jinja", template);
        data(&project, &["bad.json", "--chat-template", "bad.jinja"]).failed(1, &[cause]);
    }
}

#[test]
fn the_command_marks_what_is_supervised_and_counts() {
    let project = Project::new(0);
    project.write("rows.jsonl", lines(&[chat(0), json!(7), chat(6), chat(1)]));
    let ran = data(&project, &["rows.jsonl", "--show", "1", "--max-length", "18"]).succeeded();
    assert_eq!(ran.err, "rejected rows.jsonl, row 2: it is not a JSON object\n");
    let expected = "rows.jsonl, row 1 (16 tokens)\n<s> <user> w0 w1 w2 <end> <assistant>⟦w3 w4 w5 w6 w7 w8 w9 w10 <end>⟧\n\n\
                    4 rows: 3 usable, 1 rejected, 1 truncated to 18 tokens\n51 tokens, of which 30 (59%) are supervised\n\
                    lengths: shortest 16, median 17, 90% up to 22, 99% up to 22, longest 22\n\
                    1 like rows.jsonl, row 2, because it is not a JSON object\n";
    assert_eq!(ran.out, expected);
}

#[test]
fn mutated_rows_are_used_or_rejected_and_never_panic() {
    let project = Project::new(0);
    let random = &mut StdRng::seed_from_u64(0);
    let call = json!({"id": "a", "function": {"name": "f", "arguments": "{\"x\": 1}"}});
    let seeds = [
        chat(3),
        json!({"messages": [{"role": "user", "content": [{"text": "w1"}]}, {"role": "assistant", "tool_calls": [call], "reasoning_content": "w2"}], "tools": [{"name": "f"}]}),
        json!({"conversations": [{"from": "human", "value": "<tool_response>é</tool_response>"}, {"from": "function_call", "value": "{\"name\": \"f\"}"}, {"from": "observation", "value": "w1"}, {"from": "gpt", "value": "w2 w3"}], "system": "", "tools": "[]"}),
        json!({"input_ids": [1, 2, 3], "loss_mask": [0, 1, 1]}),
        json!({"instruction": "w1", "input": "w2", "output": "w3 w4", "turns": ["w1"], "text": "w1 w2", "category": "a"}),
    ];
    let odd = [
        json!(null),
        json!(-1),
        json!(1e300),
        json!(""),
        json!(" "),
        json!("\u{fdd0}1\u{fdd1}<end>"),
        json!([]),
        json!([[]]),
        json!({}),
        json!("assistant"),
        call,
    ];
    fn places(value: &Value, path: String, all: &mut Vec<String>) {
        value
            .as_array()
            .into_iter()
            .flatten()
            .enumerate()
            .for_each(|(i, inner)| places(inner, format!("{path}/{i}"), all));
        value.as_object().into_iter().flatten().for_each(|(key, inner)| places(inner, format!("{path}/{key}"), all));
        all.push(path);
    }
    let mut file = lines(&seeds).into_bytes();
    for _ in 0..5000 {
        let mut row = seeds.choose(random).unwrap().clone();
        let mut all = Vec::new();
        places(&row, String::new(), &mut all);
        for place in all.sample(random, 2) {
            row.pointer_mut(place).into_iter().for_each(|value| *value = odd.choose(random).unwrap().clone());
        }
        let mut bytes = row.to_string().into_bytes();
        if random.random_ratio(1, 4) {
            let at = random.random_range(0..bytes.len());
            bytes[at] = random.random_range(b'!'..=255);
        }
        file.extend(bytes.into_iter().chain([b'\n']));
    }
    project.write("mutated.jsonl", file);
    let ran = data(&project, &["mutated.jsonl", "--json"]).succeeded();
    let usable = ran.out.lines().count();
    let rejected = ran.err.lines().filter(|line| line.starts_with("rejected")).count();
    assert!(usable + rejected == 5005 && usable > 200 && rejected > 200, "{usable} {rejected}");
}
