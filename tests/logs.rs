//! Logged calls and batch files give the tokens of the chats that they hold.

mod support;

use serde_json::{Value, json};
use support::*;

const TEMPLATE: &str = "{{ reasoning_effort }} {{ opening }} {% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}\
{% for m in messages %}<{{ m.role | replace('tool', 'spare') | replace('system', 'spare') }}>{{ m.reasoning_content }} {{ m.content }} \
{% for call in m.tool_calls %}{{ call.function.name }} {{ call.function.arguments.x }} {% endfor %}<end>{% endfor %}\
{% if add_generation_prompt %}<assistant>{% endif %}";

fn project() -> Project {
    let project = Project::new(0);
    project.write("model/chat_template.jinja", TEMPLATE);
    project
}

fn write(project: &Project, name: &str, rows: &[Value]) {
    std::fs::create_dir_all(project.path(name).parent().unwrap()).unwrap();
    project.write(name, rows.iter().map(|row| format!("{row}\n")).collect::<String>());
}

/// The ids and masks of the usable rows, and all else that is said.
fn read(project: &Project, data: &str) -> (Vec<[Value; 2]>, String) {
    let ran = Ran::of(&mut project.program(&["data", data, "--model", "model", "--json"]));
    let rows = ran.out.lines().map(|line| line.parse::<Value>().unwrap());
    (rows.map(|row| ["input_ids", "loss_mask"].map(|key| row[key].clone())).collect(), ran.err)
}

fn tokens(rows: &[Value]) -> (Vec<[Value; 2]>, String) {
    let project = project();
    write(&project, "logs.jsonl", rows);
    read(&project, "logs.jsonl")
}

fn completion(message: &Value, reason: &str) -> Value {
    json!({"object": "chat.completion", "choices": [{"index": 0, "message": message, "finish_reason": reason}]})
}

#[test]
fn every_form_of_a_call_gives_its_chats_tokens() {
    let function = json!({"name": "w5", "arguments": "{\"x\": \"w6\"}"});
    let past = json!([
        {"role": "system", "content": "w1"}, {"role": "user", "content": "w2"},
        {"role": "assistant", "content": null, "tool_calls": [{"id": "a", "type": "function", "function": function}]},
        {"role": "tool", "tool_call_id": "a", "content": "w7"},
    ]);
    let reply = json!({"role": "assistant", "reasoning": "w8", "content": "w9 w10", "refusal": null, "tool_calls": []});
    let tools = json!([{"type": "function", "function": {"name": "w3"}}]);
    let request = json!({"model": "m", "messages": past, "tools": tools, "reasoning_effort": "w4", "chat_template_kwargs": {"opening": "w0"}});
    let response = completion(&reply, "stop");
    let mut flat = request.clone();
    flat["response"] = response.clone();
    let items = json!([
        {"role": "user", "content": [{"type": "input_text", "text": "w2"}]},
        {"type": "function_call", "call_id": "a", "name": "w5", "arguments": function["arguments"]},
        {"type": "function_call_output", "call_id": "a", "output": "w7"},
    ]);
    let output = json!([
        {"type": "reasoning", "summary": [{"text": "w20"}], "content": [{"type": "reasoning_text", "text": "w8"}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "w9 w10"}]},
    ]);
    let asked = json!({
        "instructions": "w1", "input": items, "tools": [{"type": "function", "name": "w3"}], "reasoning": {"effort": "w4"},
        "extra_body": {"chat_template_kwargs": {"opening": "w0"}},
    });
    let (rows, said) = tokens(&[
        json!({"request": request, "response": response, "latency_ms": 3}),
        json!({"request": request.to_string(), "response": response.to_string()}),
        flat,
        json!({"request": asked, "response": {"object": "response", "output": output, "error": null}}),
    ]);
    let ids = json!([10, 6, 9, 5, 7, 2, 3, 8, 2, 4, 11, 12, 2, 5, 13, 2, 4, 14, 15, 16, 2]);
    let mask = json!([0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 0, 0, 0, 0, 1, 1, 1, 1]);
    assert_eq!(rows, vec![[ids, mask]; 4], "{said}");
}

#[test]
fn a_cut_reply_has_no_end_token_and_a_call_without_a_whole_reply_is_rejected_by_its_cause() {
    let request = json!({"messages": [{"role": "user", "content": "w1"}]});
    let reply = json!({"role": "assistant", "content": "w2 w3"});
    let (rows, said) = tokens(&[
        json!({"request": request, "response": completion(&reply, "length")}),
        json!({"request": request, "response": {"error": {"message": "overloaded"}}}),
        json!({"request": request, "response": [{"choices": [{"delta": {"content": "w2"}}]}]}),
        json!({"request": {"input": "w1", "previous_response_id": "r"}, "response": {"output": []}}),
        json!({"request": request, "response": completion(&reply, "content_filter")}),
    ]);
    assert_eq!(rows, [[json!([3, 7, 2, 4, 8, 9]), json!([0, 0, 0, 0, 1, 1])]]);
    for cause in ["overloaded", "stream", "previous_response_id", "content filter"] {
        assert!(said.contains(cause), "{said}");
    }
}

#[test]
fn a_batchs_files_are_joined_by_their_ids_whatever_their_order() {
    let project = project();
    let input = |id: usize, number: usize| json!({"custom_id": format!("r{id}"), "method": "POST", "body": {"messages": [chat(number)["messages"][0]]}});
    let output = |id: usize, number: usize| {
        let body = completion(&chat(number)["messages"][1], "stop");
        json!({"custom_id": format!("r{id}"), "response": {"status_code": ([json!(200), json!(200.0), json!("200")][number % 3]), "body": body}, "error": null})
    };
    let failed = json!({"custom_id": "r1", "response": null, "error": {"message": "expired"}});
    write(&project, "batches/a/1-results.jsonl", &[output(1, 1), failed, output(0, 0)]);
    write(&project, "batches/a/2-requests.jsonl", &[input(0, 0), input(1, 1)]);
    write(&project, "batches/b/in.jsonl", &[input(0, 2)]);
    write(&project, "batches/b/out.jsonl", &[output(0, 2), output(7, 3)]);
    write(&project, "clean.jsonl", &[0, 1, 2].map(chat));
    let (rows, said) = read(&project, "batches");
    assert_eq!(rows, read(&project, "clean.jsonl").0);
    assert!(
        said.contains("out.jsonl, row 2: it is a batch's output") && said.contains("3 usable, 1 rejected"),
        "{said}"
    );
    write(&project, "batches/a/3-requests.jsonl", &[input(0, 5)]);
    assert!(read(&project, "batches").1.contains("several calls have its custom_id"));
}

#[test]
fn data_and_init_group_the_rejects_and_name_the_flag_that_mends_them() {
    let project = Project::new(0);
    let own = |number| json!({"query": format!("w{number}"), "reply": "w1 w2 w3"});
    write(
        &project,
        "own.jsonl",
        &(0..20).map(own).chain([json!({"messages": [{"role": "client", "content": "w1"}]})]).collect::<Vec<_>>(),
    );
    let run = |arguments: &[&str]| Ran::of(&mut project.program(&[arguments, &["--model", "model"]].concat()));
    let summary = run(&["data", "own.jsonl"]).out;
    let places = ["20 like own.jsonl, row 1,", "try --field", "1 like own.jsonl, row 21,", "try --role"]
        .map(|part| summary.find(part));
    assert!(places[0].is_some() && places.is_sorted(), "{summary}");
    run(&["init", "--data", "own.jsonl"]).failed(1, &["only 0 of the 21 rows", "try --field"]);
    run(&["init", "--data", "absent.jsonl"]).failed(1, &["absent.jsonl"]);
    assert!(!project.path("dflash.yaml").exists());

    let fields =
        ["--field", "prompt=query", "--field", "completion=reply", "--template-option", "enable_thinking=false"];
    run(&[&["init", "--data", "own.jsonl", "--keep-replies"], &fields[..]].concat()).succeeded();
    Ran::of(&mut project.program(&["run", "dflash.yaml", "--set", "steps=2", "--set", "temperature=0.5"])).succeeded();
    let nodes = &project.json("runs/dflash/summary.json")["settings"]["nodes"];
    assert!(nodes["regenerate"].is_null() && nodes["evaluate"]["params"]["temperature"] == 0.5);
    assert_eq!(nodes["held-out"]["params"]["template_options"], json!({"enable_thinking": false}));
    // Each row is a start token, a prompt of three and a reply of five.
    assert_eq!(project.metric("runs/dflash", "tokens")[1], 9.0 * project.metric("runs/dflash", "rows")[1]);
}
