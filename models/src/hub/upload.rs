//! One commit of files to a model on the Hub. Large files go by way of Git LFS, whole or in parts.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::PathBuf;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use reqwest::blocking::{Body, RequestBuilder, Response};
use reqwest::{Method, StatusCode, header};
use serde_json::{Value, json};
use sha2::Sha256;

use super::http::Hub;
use super::repository::{PAUSES, digest};
use super::source::is_hub_id;
use crate::{Error, Progress, Result};

const LFS: &str = "application/vnd.git-lfs+json";
/// For one request, which may carry gigabytes.
const TIMEOUT: Duration = Duration::from_secs(4 * 3600);
/// The Hub tells text from binary files by this many of their first bytes.
const SAMPLE: u64 = 512;

struct Outgoing<'a> {
    name: &'a str,
    path: &'a PathBuf,
    size: u64,
    sha256: String,
}

impl Outgoing<'_> {
    fn part(&self, start: u64, length: u64) -> io::Result<io::Take<File>> {
        let mut file = File::open(self.path)?;
        file.seek(SeekFrom::Start(start))?;
        Ok(file.take(length))
    }

    fn base64(&self, length: u64) -> io::Result<String> {
        let mut bytes = Vec::new();
        self.part(0, length)?.read_to_end(&mut bytes).map(|_| STANDARD.encode(bytes))
    }
}

/// An answer that is a success, or a conflict. Failures that may pass are tried again.
fn send(request: impl Fn() -> io::Result<RequestBuilder>) -> io::Result<Response> {
    let mut pauses = PAUSES.into_iter();
    loop {
        let (failure, may_pass) = match request()?.send() {
            Ok(answer) if answer.status().is_success() || answer.status() == StatusCode::CONFLICT => return Ok(answer),
            Ok(answer) => {
                let status = answer.status();
                let cure = if [401, 403].contains(&status.as_u16()) {
                    "; set HF_TOKEN to a token that may write there"
                } else {
                    ""
                };
                let text: String = answer.text().unwrap_or_default().chars().take(300).collect();
                (format!("the Hub answers {status}: {text}{cure}"), status.is_server_error() || status.as_u16() == 429)
            }
            // An address in storage holds a signature.
            Err(error) => (format!("the Hub does not answer: {}", error.without_url()), true),
        };
        std::thread::sleep(pauses.next().filter(|_| may_pass).ok_or_else(|| io::Error::other(failure))?);
    }
}

fn text<'a>(value: &'a Value, what: &str) -> io::Result<&'a str> {
    value.as_str().ok_or_else(|| io::Error::other(format!("the Hub's answer has no {what}")))
}

impl Hub {
    fn post(&self, url: &str, kind: &str, body: &str) -> io::Result<Value> {
        let request = || self.request(Method::POST, url).header(header::CONTENT_TYPE, kind).body(body.to_owned());
        let answer = send(|| Ok(if kind == LFS { request().header(header::ACCEPT, LFS) } else { request() }))?;
        Ok(answer.json().unwrap_or_default())
    }

    /// Puts a file into large-file storage, unless it is there.
    fn store(&self, id: &str, file: &Outgoing<'_>, progress: &Progress) -> io::Result<()> {
        let object = json!({"oid": file.sha256, "size": file.size});
        let batch = json!({"operation": "upload", "transfers": ["basic", "multipart"], "objects": [object], "hash_algo": "sha256", "ref": {"name": "main"}});
        let granted =
            self.post(&format!("{}/{id}.git/info/lfs/objects/batch", self.endpoint), LFS, &batch.to_string())?;
        let granted = &granted["objects"][0];
        if granted["error"].is_object() || granted.is_null() {
            return Err(io::Error::other(format!(
                "the Hub does not take {}: {}",
                file.name, granted["error"]["message"]
            )));
        }
        let Some(upload) = granted["actions"].get("upload") else { return Ok(()) };
        let label = format!("uploading {}", file.name);
        let put = |url: &str, start: u64, length: u64| {
            progress(&label, start, file.size);
            send(|| Ok(self.client.put(url).body(Body::sized(file.part(start, length)?, length))))
        };
        let chunk_size = &upload["header"]["chunk_size"];
        if let Some(chunk) =
            chunk_size.as_u64().or_else(|| chunk_size.as_str()?.parse().ok()).filter(|&bytes| bytes > 0)
        {
            let urls = upload["header"].as_object().into_iter().flatten();
            let urls: BTreeMap<u64, _> =
                urls.filter_map(|(number, url)| Some((number.parse().ok()?, url.as_str()?))).collect();
            if urls.len() as u64 != file.size.div_ceil(chunk) {
                return Err(io::Error::other(format!("the Hub names {} parts for {}", urls.len(), file.name)));
            }
            let mut parts = Vec::new();
            for (number, url) in (0..).zip(urls.into_values()) {
                let answer = put(url, number * chunk, chunk.min(file.size - number * chunk))?;
                let etag = answer.headers().get(header::ETAG).and_then(|etag| etag.to_str().ok());
                parts.push(json!({"partNumber": number + 1, "etag": etag}));
            }
            self.post(
                text(&upload["href"], "address")?,
                LFS,
                &json!({"oid": file.sha256, "parts": parts}).to_string(),
            )?;
        } else {
            put(text(&upload["href"], "address")?, 0, file.size)?;
        }
        progress(&label, file.size, file.size);
        let verify = granted["actions"]["verify"]["href"].as_str();
        verify.map_or(Ok(()), |url| self.post(url, "application/json", &object.to_string()).map(drop))
    }

    fn commit(
        &self,
        name: &str,
        private: bool,
        files: &[Outgoing<'_>],
        summary: &str,
        progress: &Progress,
    ) -> io::Result<String> {
        let api = format!("{}/api", self.endpoint);
        let (owner, own) = name.split_once('/').map_or((None, name), |(owner, own)| (Some(owner), own));
        let mut wanted = json!({"name": own, "organization": owner});
        private.then(|| wanted["private"] = true.into());
        let created = self.post(&format!("{api}/repos/create"), "application/json", &wanted.to_string());
        // A token may write to a model that it could not have made.
        let id = match created {
            Ok(created) => created["url"]
                .as_str()
                .and_then(|url| url.split_once("://")?.1.split_once('/'))
                .filter(|_| owner.is_none())
                .map_or(name, |(_, id)| id)
                .to_owned(),
            Err(_) if send(|| Ok(self.request(Method::GET, &format!("{api}/models/{name}")))).is_ok() => name.into(),
            Err(error) => return Err(error),
        };
        if private
            && send(|| Ok(self.request(Method::GET, &format!("{api}/models/{id}"))))?
                .json::<Value>()
                .unwrap_or_default()["private"]
                != true
        {
            return Err(io::Error::other(
                "it exists and is public, so nothing was uploaded; make it private, or choose another name",
            ));
        }
        let sample =
            |file: &Outgoing<'_>| Ok(json!({"path": file.name, "size": file.size, "sample": file.base64(SAMPLE)?}));
        let samples = json!({"files": files.iter().map(sample).collect::<io::Result<Value>>()?});
        let modes =
            self.post(&format!("{api}/models/{id}/preupload/main"), "application/json", &samples.to_string())?;
        let mut lines = vec![json!({"key": "header", "value": {"summary": summary, "description": ""}})];
        for file in files {
            let mode = modes["files"].as_array().into_iter().flatten().find(|mode| mode["path"] == file.name);
            lines.push(match text(&mode.unwrap_or(&Value::Null)["uploadMode"], "mode of upload")? {
                "lfs" => {
                    self.store(&id, file, progress)?;
                    json!({"key": "lfsFile", "value": {"path": file.name, "algo": "sha256", "oid": file.sha256, "size": file.size}})
                }
                _ => json!({"key": "file", "value": {"path": file.name, "encoding": "base64", "content": file.base64(file.size)?}}),
            });
        }
        let body: String = lines.iter().map(|line| format!("{line}\n")).collect();
        let committed = self.post(&format!("{api}/models/{id}/commit/main"), "application/x-ndjson", &body)?;
        text(&committed["commitOid"], "commit").map(|_| format!("{}/{id}", self.endpoint))
    }
}

/// Commits files, as (name there, path here), to the model of this name, which is made if need be. Gives its address.
pub fn upload(
    name: &str,
    private: bool,
    files: &[(String, PathBuf)],
    summary: &str,
    progress: &Progress,
) -> Result<String> {
    let refuse = |reason: &dyn std::fmt::Display| Error::Settings(format!("cannot push to {name}: {reason}"));
    if !is_hub_id(name) {
        return Err(refuse(&"write it as owner/name"));
    }
    let hub = Hub::new(TIMEOUT).map_err(|error| refuse(&error))?;
    if hub.token.is_none() || super::repository::is_set_offline() {
        return Err(refuse(&"that takes a token in HF_TOKEN or from `hf auth login`, and no HF_HUB_OFFLINE"));
    }
    let files = files.iter().map(|(name, path)| {
        Ok(Outgoing { name, path, size: path.metadata()?.len(), sha256: digest::<Sha256>("", path)? })
    });
    let files = files.collect::<io::Result<Vec<_>>>();
    files.and_then(|files| hub.commit(name, private, &files, summary, progress)).map_err(|error| refuse(&error))
}
