//! An OpenAI-compatible server: requests with retries, and a key that no message repeats.

mod chat;
mod counters;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

pub(crate) use chat::{Ask, Question, Reply};
pub(crate) use counters::Counters;
use dflash_engine::NodeResult;
use reqwest::blocking::{Client, RequestBuilder};
use reqwest::{Url, header};
use serde_json::Value;

const KEY: &str = "OPENAI_API_KEY";
/// The pause after a failure doubles from the first of these to the second.
const PAUSES: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(15)];
/// A server that has never answered is given this long.
const FIRST_CONTACT: Duration = Duration::from_secs(10);
/// An error's text is cut to this many characters.
const LONGEST_MESSAGE: usize = 400;

/// Why a request got no answer.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Refusal {
    /// The server takes this request to be at fault, as one that is too long.
    #[error("{0}")]
    Request(String),
    /// It has no such path or model.
    #[error("{0}")]
    NotFound(String),
    /// No other request would fare better.
    #[error("{0}")]
    Server(String),
}

pub(crate) struct Server {
    client: Client,
    /// With no slash at its end.
    url: String,
    key: Option<String>,
    model: String,
    timeout: Duration,
    is_stopping: Arc<dyn Fn() -> bool + Send + Sync>,
    /// Cleared when it turns out to refuse the keys that ask for token ids.
    takes_extensions: AtomicBool,
    has_warned: AtomicBool,
}

/// What is wrong with a server's address, in words that do not repeat it.
pub(crate) fn fault_of(url: &str) -> Option<String> {
    match Url::parse(url).ok().filter(|url| ["http", "https"].contains(&url.scheme())) {
        None => Some("must be an address such as http://localhost:8000/v1".into()),
        Some(url) if !url.username().is_empty() || url.password().is_some() || url.query().is_some() => {
            Some(format!("must hold no password or query, since it is written to files; put the key in {KEY}"))
        }
        Some(_) => None,
    }
}

impl Server {
    /// Makes first contact. The model is the one that is `named`; else the `usual` name if the server lists it, or its only one.
    pub(crate) fn connect(
        url: &str,
        [named, usual]: [Option<&str>; 2],
        timeout: Duration,
        is_stopping: Arc<dyn Fn() -> bool + Send + Sync>,
    ) -> NodeResult<Self> {
        fault_of(url).map_or(Ok(()), |fault| Err(format!("the server {fault}")))?;
        let mut server = Self {
            client: Client::builder().connect_timeout(FIRST_CONTACT).build()?,
            url: url.trim_end_matches('/').into(),
            key: std::env::var(KEY).ok().map(|key| key.trim().to_owned()).filter(|key| !key.is_empty()),
            model: String::new(),
            timeout,
            is_stopping,
            takes_extensions: true.into(),
            has_warned: false.into(),
        };
        let list =
            |url: &str| match server.send(timeout.min(FIRST_CONTACT), |client| client.get(format!("{url}/models"))) {
                Err(error @ Refusal::Server(_)) => Err(error),
                listing => Ok(listing.ok().and_then(|text| text.parse::<Value>().ok())),
            };
        let mut listing = list(&server.url)?;
        if listing.is_none() && !server.url.ends_with("/v1") {
            listing = list(&format!("{}/v1", server.url))?;
            server.url += if listing.is_some() { "/v1" } else { "" };
        }
        let listing = listing.unwrap_or_default();
        let listed: Vec<_> =
            listing["data"].as_array().into_iter().flatten().filter_map(|model| model["id"].as_str()).collect();
        server.model = match (named, usual, &listed[..]) {
            (Some(name), ..) | (None, Some(name), []) => name,
            (None, Some(name), _) if listed.contains(&name) => name,
            (None, None, []) => "default",
            (None, _, [only]) => {
                tracing::info!("the server's model is {only}");
                only
            }
            _ => return Err(format!("the server has the models {listed:?}; name one as server_model").into()),
        }
        .into();
        Ok(server)
    }

    /// The text of the answer. Failures that may pass are tried again until `timeout` is over.
    fn send(&self, timeout: Duration, request: impl Fn(&Client) -> RequestBuilder) -> Result<String, Refusal> {
        let start = Instant::now();
        let mut pause = PAUSES[0];
        loop {
            let request = self.key.iter().fold(request(&self.client), RequestBuilder::bearer_auth);
            let answer =
                request.timeout(timeout.saturating_sub(start.elapsed()).max(PAUSES[0])).send().and_then(|answer| {
                    let wait =
                        answer.headers().get(header::RETRY_AFTER).and_then(|wait| wait.to_str().ok()?.parse().ok());
                    Ok((answer.status(), wait.map(Duration::from_secs), answer.text()?))
                });
            let (failure, wait) = match answer {
                Ok((status, _, text)) if status.is_success() => return Ok(text),
                Ok((status, wait, text)) => {
                    let failure = self.describe(&format!("answers {status}: {text}"));
                    match status.as_u16() {
                        408 | 409 | 429 | 500 | 502.. => (failure, wait),
                        400 | 413 | 422 => return Err(Refusal::Request(failure)),
                        401 | 403 => return Err(Refusal::Server(format!("{failure}; check {KEY}"))),
                        _ => {
                            return Err(Refusal::NotFound(format!(
                                "{failure}; check server_model, and that the address ends in /v1"
                            )));
                        }
                    }
                }
                Err(error) if error.is_builder() => {
                    return Err(Refusal::Server(format!("{KEY} cannot be sent in a header")));
                }
                Err(error) => {
                    let cause =
                        std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source()).last();
                    (self.describe(&format!("does not answer: {}", cause.unwrap_or(&error))), None)
                }
            };
            // Requests that failed together must not come back together.
            let wait = wait.unwrap_or(pause.mul_f64(0.5 + rand::random::<f64>() / 2.0));
            if start.elapsed().saturating_add(wait) >= timeout || (self.is_stopping)() {
                return Err(Refusal::Server(failure));
            }
            if pause > 2 * PAUSES[0] && !self.has_warned.swap(true, Ordering::Relaxed) {
                tracing::warn!("{failure}; trying again for up to {}", humantime::format_duration(timeout));
            }
            std::thread::sleep(wait);
            pause = (2 * pause).min(PAUSES[1]);
        }
    }

    /// Servers quote the key that they refuse.
    fn describe(&self, failure: &str) -> String {
        let hidden = self.key.as_ref().map_or(failure.into(), |key| failure.replace(key, &format!("[{KEY}]")));
        format!("{} {}", self.url, hidden.trim_end().chars().take(LONGEST_MESSAGE).collect::<String>())
    }
}
