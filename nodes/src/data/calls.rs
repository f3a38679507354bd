//! Logged calls of Chat Completions and of the Responses API, rewritten as rows of messages.

use dflash_models::Result;
use serde_json::{Map, Value, json};

use super::messages::{decoded, text};
use super::reject;

/// Keys of a request with which the model saw something that the log does not hold.
const UNSEEN: [&str; 5] =
    ["previous_response_id", "conversation", "continue_final_message", "chat_template", "documents"];

/// A call as a row.
pub(super) struct Call {
    /// `messages`, `tools` and `chat_template_kwargs`.
    pub(super) row: Value,
    /// Whether the reply ran into its limit, so that the model never ended it.
    pub(super) is_cut: bool,
}

/// `None` for a row of another form.
pub(super) fn read(row: &Value) -> Result<Option<Call>> {
    let is_request = |value: &Value| !value["messages"].is_null() || !value["input"].is_null();
    let is_batch = !row["custom_id"].is_null();
    let response = decoded(&row["response"]);
    let is_completion = |value: &Value| value["choices"][0].is_object() || value["object"] == "response";
    let given = [Some(&row["request"]), is_batch.then_some(&row["body"])].into_iter().flatten().map(decoded);
    let request = match given.into_iter().find(is_request) {
        Some(request) => request,
        None if is_request(row) && (is_completion(&response) || is_completion(&response[0])) => row.clone(),
        None if is_batch && !response["status_code"].is_null() => {
            return reject("it is a batch's output, and no input has its custom_id; name the input file as data too");
        }
        None => return Ok(None),
    };
    if let Some(key) = UNSEEN.iter().find(|&key| !request[key].is_null() && request[key] != false) {
        return reject(format!("its request has {key}, so the log does not hold the prompt as the model saw it"));
    }
    let mut messages = match (decoded(&request["messages"]), &request["input"]) {
        (Value::Array(messages), _) => messages.iter().map(decoded).map(modernised).collect(),
        (Value::Null, Value::Array(items)) => of_items(items)?,
        (Value::Null, input) => vec![json!({"role": "user", "content": input})],
        _ => return reject("the messages of its request are not a list"),
    };
    if request["instructions"].is_string() {
        messages.insert(0, json!({"role": "system", "content": request["instructions"]}));
    }
    let (reply, is_cut) = reply(&response, &row["error"])?;
    messages.extend(reply);
    let tools = if request["tools"].is_null() { &request["functions"] } else { &request["tools"] };
    let row = json!({"messages": messages, "tools": tools, "chat_template_kwargs": variables(&request)});
    Ok(Some(Call { row, is_cut }))
}

/// What a server passes to the chat template.
fn variables(request: &Value) -> Map<String, Value> {
    let effort = [&request["reasoning_effort"], &request["reasoning"]["effort"]].into_iter().find(|v| v.is_string());
    let given = [request, &request["extra_body"]].map(|part| decoded(&part["chat_template_kwargs"]));
    let given = given.iter().filter_map(Value::as_object).flat_map(Map::clone);
    effort.map(|effort| ("reasoning_effort".to_owned(), effort.clone())).into_iter().chain(given).collect()
}

/// The HTTP status beside a response's body. Tables write it as a float or as text.
pub(super) fn status(code: &Value) -> Option<f64> {
    code.as_f64().or_else(|| code.as_str()?.parse().ok())
}

/// The messages that a response adds, and whether they were cut short.
fn reply(response: &Value, error: &Value) -> Result<(Vec<Value>, bool)> {
    let status = status(&response["status_code"]);
    let body = if status.is_some() { decoded(&response["body"]) } else { response.clone() };
    let failure = [error, &body["error"]].into_iter().find(|error| !error.is_null() && *error != "" && *error != false);
    if failure.is_some() || status.is_some_and(|status| status != 200.0) {
        let what = failure.map(|error| error.get("message").unwrap_or(error).to_string());
        return reject(format!("its call failed: {}", what.unwrap_or(format!("status {}", response["status_code"]))));
    }
    let choice = &body["choices"][0];
    let reason = [&choice["finish_reason"], &body["incomplete_details"]["reason"]].into_iter().find_map(Value::as_str);
    if reason == Some("content_filter") {
        return reject("a content filter has cut its reply");
    }
    let messages = match &body {
        Value::Null => Vec::new(),
        Value::String(text) if !text.starts_with("data: {") => vec![json!({"role": "assistant", "content": text})],
        _ if choice["message"].is_object() => vec![assistant(&choice["message"])],
        _ if body["role"] == "assistant" => vec![assistant(&body)],
        _ if let Some(items) = body["output"].as_array() => of_items(items)?,
        _ => {
            return reject(
                "its response is no whole one of Chat Completions or the Responses API; join a stream's chunks first",
            );
        }
    };
    Ok((messages, matches!(reason, Some("length" | "max_output_tokens"))))
}

/// The message in a choice of Chat Completions.
pub(crate) fn assistant(message: &Value) -> Value {
    let mut message = modernised(message.as_object().cloned().unwrap_or_default().into());
    message["role"] = "assistant".into();
    if message["content"].is_null() {
        message["content"] = message["refusal"].as_str().unwrap_or_default().into();
    }
    message
}

/// With `tool_calls` in place of the older `function_call`.
fn modernised(mut message: Value) -> Value {
    if message["function_call"].is_object() && message["tool_calls"].as_array().is_none_or(Vec::is_empty) {
        message["tool_calls"] = json!([message["function_call"].take()]);
    }
    message
}

/// The Responses API's items as messages. Reasoning, text and calls that follow each other are one reply.
fn of_items(items: &[Value]) -> Result<Vec<Value>> {
    let mut messages: Vec<Value> = Vec::new();
    for item in items {
        let (key, value) = match item["type"].as_str().unwrap_or("message") {
            "message" if item["role"] == "assistant" => match &item["content"][0]["refusal"] {
                Value::Null => ("content", text(&item["content"], "a reply")?.into()),
                refusal => ("content", refusal.clone()),
            },
            // A summary is not what the model wrote.
            "reasoning" => ("reasoning_content", text(&item["content"], "its reasoning")?.into()),
            "function_call" => {
                let function = json!({"name": item["name"], "arguments": item["arguments"]});
                ("tool_calls", json!({"id": item["call_id"], "type": "function", "function": function}))
            }
            "message" => {
                messages.push(json!({"role": item["role"], "content": item["content"]}));
                continue;
            }
            "function_call_output" => {
                messages.push(json!({"role": "tool", "tool_call_id": item["call_id"], "content": item["output"]}));
                continue;
            }
            other => return reject(format!("it has an item of the type {other:?}, which no chat template writes")),
        };
        if value == "" {
            continue;
        }
        let goes_on = |last: &mut Value| last["role"] == "assistant" && (key == "tool_calls" || last["content"] == "");
        let mut reply =
            messages.pop_if(goes_on).unwrap_or(json!({"role": "assistant", "content": "", "tool_calls": []}));
        match (&mut reply[key], value) {
            (Value::Array(calls), call) => calls.push(call),
            (Value::String(before), Value::String(more)) => *before += &more,
            (place, value) => *place = value,
        }
        messages.push(reply);
    }
    Ok(messages)
}
