//! Models and datasets by their ids, from a mock of the Hub that can fail.

mod support;

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use support::*;

const SHARDS: [&str; 3] = ["data/train-0.jsonl", "data/train-1.jsonl", "data/train-2.jsonl"];

#[derive(Clone, Copy)]
enum Fault {
    /// The file's download gets this status, and an error page.
    Status(&'static str, u16),
    /// Its download has the right length, and other bytes, once.
    Garbled(&'static str),
    /// Its download takes longer than hf-hub waits for a lock.
    Slow(&'static str),
    /// Every download of it breaks off after 500 bytes.
    Cut(&'static str),
    /// Every request without this token gets 401.
    Gated(&'static str),
    /// Every request gets 503.
    Down,
}

/// Serves its files as the dataset `some/chats` and as the model `some/model`.
struct Hub {
    address: String,
    files: Vec<(&'static str, String)>,
    fault: Mutex<Option<Fault>>,
}

impl Hub {
    fn start(files: Vec<(&'static str, String)>) -> Arc<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let hub = Arc::new(Self {
            address: format!("http://{}", listener.local_addr().unwrap()),
            files,
            fault: Mutex::default(),
        });
        let server = hub.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let server = server.clone();
                std::thread::spawn(move || server.answer(stream));
            }
        });
        hub
    }

    /// The project's model, and 15 of its rows in three shards.
    fn of(project: &Project) -> Arc<Self> {
        let text = |name| (name, String::from_utf8(project.read(&format!("model/{name}"))).unwrap());
        let shards = SHARDS.into_iter().zip([0, 5, 10]).map(|(name, first)| (name, rows(first..first + 5)));
        Self::start(
            ["config.json", "tokenizer.json", "tokenizer_config.json"].map(text).into_iter().chain(shards).collect(),
        )
    }

    fn fail(&self, fault: Option<Fault>) {
        *self.fault.lock().unwrap() = fault;
    }

    fn answer(&self, mut stream: TcpStream) {
        let head: Vec<_> =
            BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
        let Some([method, path, _]) =
            head.first().and_then(|line| <[_; 3]>::try_from(line.split(' ').collect::<Vec<_>>()).ok())
        else {
            return;
        };
        let entry =
            |(name, text): &(&str, String)| json!({"type": "file", "oid": "0", "size": text.len(), "path": name});
        let tree = path
            .starts_with("/api/datasets/some/chats/tree/")
            .then(|| self.files.iter().map(entry).collect::<Value>().to_string());
        let is_known =
            ["/datasets/some/chats/resolve/", "/some/model/resolve/"].iter().any(|start| path.starts_with(start));
        let is_asked = |name: &str| is_known && path.ends_with(&format!("/{name}"));
        let body = tree.or(self.files.iter().find(|(name, _)| is_asked(name)).map(|(_, text)| text.clone()));
        let mut status = if body.is_some() { 200 } else { 404 };
        let mut body = body.unwrap_or_default();
        let tag = hex::encode(Sha256::digest(&body));
        let fault = *self.fault.lock().unwrap();
        let from = head
            .iter()
            .find_map(|line| line.to_lowercase().strip_prefix("range: bytes=")?.strip_suffix('-')?.parse().ok());
        if let Some(from) = from {
            (status, body) = (206, body.split_off(from));
        }
        let mut sent = usize::MAX;
        match fault {
            Some(Fault::Cut(name)) if is_asked(name) => sent = 500,
            Some(Fault::Gated(token)) if !head.iter().any(|line| line.ends_with(&format!("Bearer {token}"))) => {
                status = 401
            }
            Some(Fault::Down) => status = 503,
            Some(Fault::Status(name, code)) if method == "GET" && is_asked(name) => {
                (status, body) = (code, "Try later".into())
            }
            Some(Fault::Garbled(name)) if method == "GET" && is_asked(name) => {
                body = body.replacen("w5", "w6", 1);
                self.fail(None);
            }
            Some(Fault::Slow(name)) if method == "GET" && is_asked(name) => std::thread::sleep(Duration::from_secs(12)),
            _ => {}
        }
        let (length, commit) = (body.len(), "a".repeat(40));
        let headers =
            format!("Content-Length: {length}\r\nETag: \"{tag}\"\r\nX-Repo-Commit: {commit}\r\nConnection: close");
        let _ = write!(
            stream,
            "HTTP/1.1 {status} Mock\r\n{headers}\r\n\r\n{}",
            if method == "HEAD" { "" } else { &body[..sent.min(length)] }
        );
    }

    fn read(&self, project: &Project, model: &str, data: &str, offline: bool) -> Ran {
        let mut command = project.program(&["data", "--model", model, "--json", data]);
        command.env("HF_ENDPOINT", &self.address).env("HF_HOME", project.path("hf")).env("NO_PROXY", "127.0.0.1");
        command.env_remove("HF_HUB_CACHE").env("HF_TOKEN", "hf_ours");
        Ran::of(command.env("HF_HUB_OFFLINE", if offline { "1" } else { "0" }))
    }
}

fn rows(numbers: std::ops::Range<usize>) -> String {
    numbers.map(|number| format!("{}\n", chat(number))).collect()
}

fn clean(project: &Project) -> String {
    Ran::of(&mut project.program(&["data", "--model", "model", "--json", "rows.jsonl"])).succeeded().out
}

#[test]
fn a_dataset_id_gives_its_training_split() {
    let project = Project::new(5);
    let mut files = vec![
        ("README.md", String::new()),
        ("data/train-00001-of-00002.jsonl", rows(2..5)),
        ("data/train-00000-of-00002.jsonl", rows(0..2)),
        ("data/test-00000-of-00001.jsonl", rows(5..7)),
    ];
    let hub = Hub::start(files.clone());
    let read = |name, offline| hub.read(&project, "model", name, offline);
    assert_eq!(read("some/chats", false).succeeded().out, clean(&project));
    assert_eq!(read("some/chats", true).succeeded().out, clean(&project));
    assert_eq!(read("hf://datasets/some/chats/data/test*", false).succeeded().out.lines().count(), 2);
    read("some/other", false).failed(1, &["some/other: it is no file or folder"]);

    // As another program's unfinished download leaves it.
    let cache = project.path("hf/hub/datasets--some--chats");
    std::fs::remove_file(cache.join("files-main.json")).unwrap();
    std::fs::remove_file(cache.join("snapshots").join("a".repeat(40)).join(files[1].0)).unwrap();
    read("some/chats", true).failed(1, &["only 1 of the 2 shards of data/train"]);

    files.push(("short/train.jsonl", String::new()));
    Hub::start(files)
        .read(&project, "model", "some/chats", false)
        .failed(1, &["several parts (data/train, short/train)"]);
}

#[test]
fn an_error_page_is_never_kept_and_an_unfinished_download_is_never_read() {
    let project = Project::new(15);
    let hub = Hub::of(&project);
    hub.fail(Some(Fault::Status(SHARDS[1], 503)));
    hub.read(&project, "model", "some/chats", false).failed(1, &[SHARDS[1]]);
    hub.read(&project, "model", "some/chats", true).failed(1, &[SHARDS[1], "is not in the Hugging Face cache"]);
    hub.fail(None);
    assert_eq!(hub.read(&project, "model", "some/chats", false).succeeded().out, clean(&project));
}

#[test]
fn wrong_bytes_are_fetched_again_whether_they_arrive_or_lie_in_the_cache() {
    let project = Project::new(15);
    let hub = Hub::of(&project);
    hub.fail(Some(Fault::Garbled(SHARDS[0])));
    assert_eq!(hub.read(&project, "some/model", "some/chats", false).succeeded().out, clean(&project));
    project.write(&format!("hf/hub/models--some--model/snapshots/{}/config.json", "a".repeat(40)), "Too many requests");
    hub.read(&project, "some/model", "some/chats", true).failed(1, &["config.json is damaged"]);
    assert_eq!(hub.read(&project, "some/model", "some/chats", false).succeeded().out, clean(&project));
}

#[test]
fn a_download_that_keeps_breaking_off_goes_on_from_where_it_was() {
    let project = Project::new(15);
    let hub = Hub::of(&project);
    assert!(project.read("model/tokenizer.json").len() > 1000);
    hub.fail(Some(Fault::Cut("tokenizer.json")));
    assert_eq!(hub.read(&project, "some/model", "some/chats", false).succeeded().out, clean(&project));
}

#[test]
fn a_refusal_of_too_many_requests_is_not_kept_as_the_config() {
    let project = Project::new(15);
    let hub = Hub::of(&project);
    hub.fail(Some(Fault::Status("config.json", 429)));
    hub.read(&project, "some/model", "rows.jsonl", false).failed(1, &["config.json"]);
    hub.fail(None);
    assert_eq!(hub.read(&project, "some/model", "rows.jsonl", false).succeeded().out, clean(&project));
}

#[test]
fn the_token_and_the_cache_are_those_of_the_environment() {
    let project = Project::new(15);
    let hub = Hub::of(&project);
    hub.fail(Some(Fault::Gated("hf_other")));
    hub.read(&project, "some/model", "rows.jsonl", false).failed(1, &["HF_TOKEN"]);
    hub.fail(Some(Fault::Gated("hf_ours")));
    hub.read(&project, "some/model", "rows.jsonl", false).succeeded();
    assert!(project.path("hf/hub/models--some--model").is_dir());
}

#[test]
fn the_cache_serves_while_the_hub_is_down() {
    let project = Project::new(15);
    let hub = Hub::of(&project);
    hub.read(&project, "some/model", "some/chats", false).succeeded();
    hub.fail(Some(Fault::Down));
    let ran = hub.read(&project, "some/model", "some/chats", false).succeeded();
    assert!(ran.out == clean(&project) && ran.err.contains("using the cached some/model"), "{}", ran.err);
}

#[test]
fn a_second_process_waits_for_the_first_ones_download() {
    let project = Project::new(15);
    let hub = Hub::of(&project);
    hub.fail(Some(Fault::Slow("tokenizer.json")));
    std::thread::scope(|scope| {
        for reader in [(); 2].map(|()| scope.spawn(|| hub.read(&project, "some/model", "some/chats", false))) {
            assert_eq!(reader.join().unwrap().succeeded().out, clean(&project));
        }
    });
}
