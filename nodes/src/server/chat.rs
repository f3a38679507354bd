//! One turn, as a request of Chat Completions and its reply.

use std::sync::atomic::Ordering;

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{Refusal, Server};
use crate::SamplingParams;
use crate::data::{Conversation, Forms, calls, messages};

/// The keys of a message that servers know.
const SENT: [&str; 6] = ["role", "content", "name", "tool_call_id", "tool_calls", "reasoning_content"];

/// What the model is to go on from.
#[derive(Clone, Copy)]
pub(crate) enum Question<'a> {
    /// With the variables for the template that the row's own go before.
    Chat(&'a Conversation, &'a Map<String, Value>),
    Tokens(&'a [u32]),
}

/// How it is to answer.
#[derive(Clone, Copy)]
pub(crate) struct Ask {
    pub(crate) most: usize,
    pub(crate) sampling: SamplingParams,
    pub(crate) seed: u64,
}

pub(crate) struct Reply {
    /// As chat templates take it.
    pub(crate) message: Value,
    /// Whether it ran into its limit.
    pub(crate) is_cut: bool,
    /// The ids of the prompt and of the reply, where the server tells them.
    pub(crate) prompt_ids: Option<Vec<u32>>,
    pub(crate) ids: Option<Vec<u32>>,
    /// The tokens in each, likewise.
    pub(crate) lengths: [Option<usize>; 2],
}

impl Reply {
    /// The message for later turns. One that was cut inside its reasoning has none.
    pub(crate) fn answer(&self) -> Option<Value> {
        (!self.is_cut || self.message["content"] != "").then(|| self.message.clone())
    }
}

/// Back in OpenAI's form, where a call's arguments and a tool's result are text.
fn sent(message: &Value) -> Value {
    let as_text = |value: &mut Value| *value = value.as_str().map_or(value.to_string(), String::from).into();
    let mut sent: Value = SENT.iter().filter_map(|&key| Some((key, message.get(key)?.clone()))).collect();
    as_text(&mut sent["content"]);
    let calls = sent.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten();
    calls.filter_map(|call| call.pointer_mut("/function/arguments")).for_each(as_text);
    // vLLM's name for it.
    if let Some(reasoning) = message.get("reasoning_content") {
        sent["reasoning"] = reasoning.clone();
    }
    sent
}

impl Server {
    pub(crate) fn ask(&self, question: Question<'_>, Ask { most, sampling, seed }: Ask) -> Result<Reply, Refusal> {
        let SamplingParams { temperature, top_k, top_p } = sampling;
        // Every server takes a seed of 31 bits.
        let mut body = json!({"model": self.model, "max_tokens": most, "temperature": temperature, "top_p": top_p, "seed": seed >> 33});
        top_k.into_iter().filter(|&k| k > 0).for_each(|k| body["top_k"] = k.into());
        let path = match question {
            Question::Tokens(ids) => {
                body["prompt"] = ids.into();
                "completions"
            }
            Question::Chat(Conversation { past, tools, variables, .. }, usual) => {
                let variables: Map<_, _> = usual.clone().into_iter().chain(variables.clone()).collect();
                body["messages"] = past.iter().map(sent).collect();
                (!tools.is_null()).then(|| body["tools"] = tools.clone());
                (!variables.is_empty()).then(|| body["chat_template_kwargs"] = variables.into());
                "chat/completions"
            }
        };
        let post =
            |body: &Value| self.send(self.timeout, |client| client.post(format!("{}/{path}", self.url)).json(body));
        let mut extended = body.clone();
        // The first is vLLM's and SGLang's, and the others are llama-server's.
        ["return_token_ids", "return_tokens", "verbose"].into_iter().for_each(|key| extended[key] = true.into());
        let text = match self.takes_extensions.load(Ordering::Relaxed).then(|| post(&extended)) {
            None | Some(Err(Refusal::Request(_))) => {
                post(&body).inspect(|_| self.takes_extensions.store(false, Ordering::Relaxed))
            }
            Some(answer) => answer,
        }?;
        self.has_warned.store(false, Ordering::Relaxed);
        read(&text.parse().unwrap_or_default())
            .ok_or_else(|| Refusal::Request(self.describe(&format!("gives no completion, but {text}"))))
    }
}

fn read(answer: &Value) -> Option<Reply> {
    let choice = &answer["choices"][0];
    let message = match &choice["message"] {
        message @ Value::Object(_) => calls::assistant(message),
        _ => json!({"role": "assistant", "content": choice["text"].as_str()?}),
    };
    let lengths =
        ["prompt_tokens", "completion_tokens"].map(|key| answer["usage"][key].as_u64().map(|count| count as usize));
    let ids = |places: &[&Value], length: Option<usize>| {
        let is_whole = |ids: &Vec<u32>| !ids.is_empty() && length.is_none_or(|length| length == ids.len());
        places.iter().filter_map(|&place| Vec::deserialize(place).ok()).find(is_whole)
    };
    Some(Reply {
        message: messages::normalise(&[message], &Forms::default()).ok()?.pop()?,
        is_cut: choice["finish_reason"] == "length",
        prompt_ids: ids(&[&answer["prompt_token_ids"], &choice["prompt_token_ids"]], lengths[0]),
        ids: ids(&[&choice["token_ids"], &choice["response_token_ids"], &answer["__verbose"]["tokens"]], lengths[1]),
        lengths,
    })
}
