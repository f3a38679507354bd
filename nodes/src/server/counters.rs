//! What a server's Prometheus counters say of speculative decoding.

use super::{Refusal, Server};

/// Totals since the server started.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Counters {
    /// Rounds with a draft.
    pub(crate) drafts: u64,
    /// The drafted tokens that were accepted. SGLang does not count them.
    pub(crate) accepted: Option<u64>,
}

impl Counters {
    /// `None` if the text has no such counter.
    fn read(text: &str) -> Option<Self> {
        let total = |ending: &str| {
            let samples = text.lines().filter_map(|line| {
                let (name, rest) = line.split_once(['{', ' ']).filter(|_| !line.starts_with('#'))?;
                let value = rest.rsplit('}').next()?.split_whitespace().next()?;
                name.ends_with(ending).then(|| value.parse::<f64>().ok())?
            });
            samples.reduce(|sum, value| sum + value).map(|sum| sum as u64)
        };
        let drafts = total(":spec_decode_num_drafts_total").or_else(|| total(":spec_verify_calls_total"))?;
        Some(Self { drafts, accepted: total(":spec_decode_num_accepted_tokens_total") })
    }

    /// What was added after `earlier`; `None` if the server has started again.
    pub(crate) fn since(self, earlier: Self) -> Option<Self> {
        let accepted = self.accepted.map(|all| all.saturating_sub(earlier.accepted.unwrap_or_default()));
        Some(Self { drafts: self.drafts.checked_sub(earlier.drafts)?, accepted })
    }
}

impl Server {
    /// They stand at 0 where the server has yet to show them.
    pub(crate) fn counters(&self) -> Result<Counters, Refusal> {
        let url = format!("{}/metrics", self.url.trim_end_matches("/v1"));
        match self.send(self.timeout, |client| client.get(&url)) {
            Ok(text) => Ok(Counters::read(&text).unwrap_or_default()),
            Err(error @ Refusal::Server(_)) => Err(error),
            Err(_) => Err(Refusal::Server(format!(
                "{url} is not served; start llama-server with --metrics, and SGLang with --enable-metrics"
            ))),
        }
    }
}
