//! Requests to the Hub that hf-hub cannot make: a part of a file, and an upload without Xet.

use std::time::Duration;

use reqwest::Method;
use reqwest::blocking::{Client, RequestBuilder};

/// The Hub, and the token that Hugging Face's own tools would send it.
pub(super) struct Hub {
    pub(super) client: Client,
    pub(super) endpoint: String,
    pub(super) token: Option<String>,
}

impl Hub {
    /// A request fails after `timeout`, and so does each read of its answer.
    pub(super) fn new(timeout: Duration) -> reqwest::Result<Self> {
        let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let file = variable("HF_TOKEN_PATH").map_or_else(|| hf_hub::hf_home().join("token"), Into::into);
        let token = variable("HF_TOKEN").or_else(|| std::fs::read_to_string(file).ok());
        Ok(Self {
            client: Client::builder().timeout(timeout).connect_timeout(Duration::from_secs(30)).build()?,
            endpoint: variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into()).trim_end_matches('/').into(),
            token: token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty()),
        })
    }

    /// With the token if the address is the Hub's own. Storage has its signature in the address.
    pub(super) fn request(&self, method: Method, url: &str) -> RequestBuilder {
        let is_own = url.strip_prefix(&self.endpoint).is_some_and(|path| path.starts_with('/'));
        self.token.iter().filter(|_| is_own).fold(self.client.request(method, url), RequestBuilder::bearer_auth)
    }
}
