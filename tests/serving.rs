//! `regenerate` against a mock of an OpenAI-compatible server, which tells no token ids unless it is made to.

mod support;

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};
use support::*;

const KEY: &str = "sk-very-secret";
const TEMPLATE: &str = "{% for m in messages %}<{{ m.role | replace('tool', 'spare') }}>{{ m.reasoning_content }} {{ m.content }} \
{% for call in m.tool_calls %}{{ call.function.name }} {{ call.function.arguments.x }} {% endfor %}<end>{% endfor %}\
{% if add_generation_prompt %}<assistant>{% endif %}";

/// Gives its address, and the requests that it has had. `answer` gets each with its number.
fn server(answer: impl Fn(usize, &Value) -> (u16, Value) + Send + Sync + 'static) -> (String, Arc<Mutex<Vec<Value>>>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/v1", listener.local_addr().unwrap());
    let requests = Arc::<Mutex<Vec<Value>>>::default();
    let shared = Arc::new((answer, requests.clone()));
    let serve = move |mut stream: std::net::TcpStream, shared: &(_, Arc<Mutex<Vec<Value>>>)| {
        let mut reader = BufReader::new(&stream);
        let head: Vec<_> = reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
        let header = |name: &str| head.iter().find_map(|line| line.strip_prefix(name));
        let mut body = vec![0; header("content-length: ").map_or(0, |length| length.parse().unwrap())];
        reader.read_exact(&mut body).unwrap();
        let key = header("authorization: Bearer ").unwrap_or_default();
        let (status, body) = match serde_json::from_slice::<Value>(&body) {
            _ if key != KEY => (401, json!({"error": format!("the key {key} is wrong")})),
            Err(_) => (200, json!({"data": [{"id": "served"}]})),
            Ok(request) => {
                let mut all = shared.1.lock().unwrap();
                all.push(request.clone());
                let number = all.len();
                drop(all);
                let answer: &dyn Fn(usize, &Value) -> (u16, Value) = &shared.0;
                answer(number, &request)
            }
        };
        let body = body.to_string();
        let _ = write!(
            stream,
            "HTTP/1.1 {status} Mock\r\nContent-Length: {}\r\nConnection: close\r\n\r\n{body}",
            body.len()
        );
    };
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let shared = shared.clone();
            std::thread::spawn(move || serve(stream, &shared));
        }
    });
    (url, requests)
}

fn said(message: Value) -> (u16, Value) {
    (200, json!({"choices": [{"message": message, "finish_reason": "stop"}]}))
}

/// The model's folder has no weights.
fn project(rows: usize) -> Project {
    let project = Project::new(rows);
    std::fs::remove_file(project.path("model/model.safetensors")).unwrap();
    project.write("model/chat_template.jinja", TEMPLATE);
    let rest = ["loader", "target", "pack", "drafter", "held-out", "evaluate"].map(|node| format!("{node}: null"));
    let text = format!(
        "extends: {}\nvars: {{model: model, data: rows.jsonl}}\noutput: out\nnodes: {{{}}}",
        shipped("dflash.yaml").display(),
        rest.join(", ")
    );
    project.write("ask.yaml", text);
    project
}

fn ask(project: &Project, url: &str, key: &str, settings: &[&str]) -> Ran {
    let mut command = project.program(&["run", "ask.yaml", "--trace", "trace.json", "--set", &format!("server={url}")]);
    settings.iter().for_each(|setting| _ = command.args(["--set", setting]));
    Ran::of(command.env("OPENAI_API_KEY", key).env("NO_PROXY", "127.0.0.1").env("RUST_LOG", "trace"))
}

#[test]
fn reasoning_and_calls_are_kept_on_a_server_that_refuses_unknown_keys() {
    let project = project(0);
    project.write_rows(&[json!({"turns": ["w1", "w2"], "tools": [{"name": "w5"}]}).to_string()]);
    let call = json!({"id": "a", "type": "function", "function": {"name": "w5", "arguments": "{\"x\":\"w6\"}"}});
    let reply = json!({"role": "assistant", "content": null, "reasoning": "w4", "tool_calls": [call]});
    let (url, requests) =
        server(
            move |_, request| {
                if request["verbose"] == true { (400, json!("unknown key")) } else { said(reply.clone()) }
            },
        );
    ask(&project, &url, KEY, &["thinking=true", "temperature=0.5"]).succeeded();
    let answers = project.lines("out/regenerate/answers.jsonl");
    assert_eq!(answers[0]["input_ids"], json!([3, 7, 2, 4, 10, 11, 12, 2, 3, 8, 2, 4, 10, 11, 12, 2]));
    assert_eq!(answers[0]["loss_mask"], json!([0, 0, 0, 0, 1, 1, 1, 1, 0, 0, 0, 0, 1, 1, 1, 1]));
    let [_, _, last] = &requests.lock().unwrap()[..] else { panic!("the keys were sent again") };
    assert_eq!(
        [&last["messages"][1]["tool_calls"][0], &last["messages"][1]["reasoning_content"]],
        [&call, &json!("w4")]
    );
    assert_eq!(
        [&last["model"], &last["temperature"], &last["chat_template_kwargs"]["enable_thinking"]],
        [&json!("served"), &json!(0.5), &json!(true)]
    );
    assert_eq!(last["tools"][0]["function"]["name"], "w5");
}

#[test]
fn many_requests_are_in_flight_failures_are_retried_and_a_rerun_asks_only_for_the_rest() {
    let project = project(20);
    let waiting = AtomicUsize::new(0);
    let exact =
        json!({"prompt_token_ids": [1, 3, 4], "choices": [{"message": {"content": "w1"}, "token_ids": [20, 21, 2]}]});
    let answer = exact.clone();
    let (url, _) = server(move |number, _| {
        waiting.fetch_add(1, Ordering::SeqCst);
        while waiting.load(Ordering::SeqCst) < 8 {
            std::thread::yield_now();
        }
        match number {
            1..=8 => ([429, 503][number % 2], json!("busy")),
            9..=20 => (200, answer.clone()),
            _ => (500, json!(format!("down, says {KEY}"))),
        }
    });
    let settings = ["nodes.regenerate.params.rows=8", "nodes.regenerate.params.server_timeout=3s"];
    let failed = ask(&project, &url, KEY, &settings);
    failed.failed(1, &["500", "down"]);
    let (url, requests) = server(move |_, _| (200, exact.clone()));
    ask(&project, &url, KEY, &settings).succeeded();
    assert_eq!(requests.lock().unwrap().len(), 8);
    let answers = project.lines("out/regenerate/answers.jsonl");
    assert!(answers.len() == 20 && answers.iter().all(|row| row["input_ids"] == json!([1, 3, 4, 20, 21, 2])));
    assert!(!failed.err.contains(KEY));
}

#[test]
fn a_wrong_key_stops_the_run_and_stands_nowhere() {
    let project = project(20);
    let (url, _) = server(|_, _| (400, json!("too long")));
    let ran = ask(&project, &url, "sk-mistyped", &[]);
    ran.failed(1, &["401", "check OPENAI_API_KEY"]);
    let files = ["out/summary.json", "out/pipeline.yaml", "trace.json"]
        .map(|name| String::from_utf8(project.read(name)).unwrap());
    assert!(files.iter().chain([&ran.err]).all(|text| !text.contains("sk-mistyped")));
    ask(&project, &url, KEY, &[]).failed(1, &["rows got no reply", "too long"]);
    ask(&project, &url.replace("//", "//me:word@"), KEY, &[]).failed(2, &["must hold no password"]);
}
