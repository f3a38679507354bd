//! Messages and tools as chat templates expect them, from OpenAI's form or ShareGPT's.

use std::collections::VecDeque;

use dflash_models::Result;
use serde_json::{Value, json};

use super::{Forms, reject};

/// A `function_call` is the assistant's, with the call as JSON in its content.
pub(super) const ROLES: [&str; 6] = ["system", "developer", "user", "assistant", "tool", "function_call"];
const OTHER_NAMES: [(&str, &[&str]); 3] = [
    ("user", &["human"]),
    ("assistant", &["gpt", "chatgpt", "bard", "bing", "model"]),
    ("tool", &["observation", "function", "ipython"]),
];

/// A message's field under the name that `fields` gives it, or under OpenAI's or ShareGPT's.
fn field<'a>(message: &'a Value, names: [&str; 2], forms: &Forms) -> &'a Value {
    let names = forms.fields.get(names[0]).map(String::as_str).into_iter().chain(names);
    names.map(|name| &message[name]).find(|value| !value.is_null()).unwrap_or(&Value::Null)
}

/// The usual name of a message's role, if it has one.
pub(super) fn role(message: &Value, forms: &Forms) -> Option<String> {
    let name = text(field(message, ["role", "from"], forms), "").ok()?.trim().to_lowercase();
    let mapped = forms.roles.iter().find(|(own, _)| own.to_lowercase() == name).map(|(_, usual)| usual.as_str());
    let usual = OTHER_NAMES.iter().find(|(_, others)| others.contains(&name.as_str())).map(|(usual, _)| *usual);
    Some(mapped.or(usual).unwrap_or(&name)).filter(|name| ROLES.contains(name)).map(String::from)
}

/// Gives each message a known role, text as content unless it is a tool's object, objects as arguments, and no null fields.
pub(crate) fn normalise(given: &[Value], forms: &Forms) -> Result<Vec<Value>> {
    let mut messages = Vec::new();
    let mut unanswered = VecDeque::new();
    let mut calls = 0;
    for (number, given) in (1..).zip(given) {
        let (Some(role), Some(fields)) = (role(given, forms), given.as_object()) else {
            return reject(format!(
                "message {number} has the unknown role {}; roles are {}, or what `roles` maps to them",
                field(given, ["role", "from"], forms),
                ROLES[..5].join(", ")
            ));
        };
        let content = field(given, ["content", "value"], forms);
        let mut message: Value =
            fields.clone().into_iter().filter(|(_, value)| !value.is_null() && *value != json!([])).collect();
        message["role"] = role.as_str().into();
        if role == "function_call" {
            let listed = match decoded(content) {
                Value::Array(list) => list,
                call => vec![call],
            };
            if !listed.iter().all(|call| call["name"].is_string()) {
                return reject(format!("message {number} is no JSON call with a name and arguments"));
            }
            (message["role"], message["content"], message["tool_calls"]) =
                ("assistant".into(), "".into(), listed.into());
        } else if role == "tool" && content.is_object() {
            message["content"] = if *content == json!({}) { "{}".into() } else { content.clone() };
        } else {
            message["content"] = text(content, &format!("the content of message {number}"))?.into();
        }
        if content.is_null() && message.get("tool_calls").is_none() {
            return reject(format!("message {number} has no content"));
        }
        if message.get("weight").is_some_and(|weight| ![Some(0.0), Some(1.0)].contains(&weight.as_f64())) {
            return reject(format!("the weight of message {number} is neither 0 nor 1"));
        }
        // vLLM and OpenRouter log it under this name.
        if let Some(reasoning) =
            message.get("reasoning").filter(|text| text.is_string() && message.get("reasoning_content").is_none())
        {
            message["reasoning_content"] = reasoning.clone();
        }
        // gpt-oss's template knows reasoning under this name.
        if let Some(reasoning) = message.get("reasoning_content").filter(|_| message.get("thinking").is_none()) {
            message["thinking"] = reasoning.clone();
        }
        if let Some(listed) = message.get_mut("tool_calls") {
            let Value::Array(list) = decoded(listed) else {
                return reject(format!("the tool_calls of message {number} are not a list"));
            };
            *listed = list.iter().map(decoded).map(as_function).collect();
            unanswered.clear();
            for call in listed.as_array_mut().into_iter().flatten() {
                call.pointer_mut("/function/arguments").into_iter().for_each(|arguments| {
                    *arguments = Some(decoded(arguments)).filter(|given| !given.is_null()).unwrap_or(json!({}))
                });
                // ShareGPT has no ids, and Mistral's templates insist on nine letters or digits.
                if role == "function_call" {
                    calls += 1;
                    call["id"] = format!("call{:05}", calls % 100_000).into();
                    unanswered.push_back(call["id"].clone());
                }
            }
        }
        if let Some(id) = unanswered.pop_front_if(|_| role == "tool") {
            message["tool_call_id"] = id;
        }
        messages.push(message);
    }
    Ok(messages)
}

/// A tool or a call in OpenAI's wrapping, which ShareGPT leaves out.
fn as_function(value: Value) -> Value {
    match value {
        Value::Object(mut bare) if bare.contains_key("name") && !bare.contains_key("function") => {
            let id = bare.shift_remove("id").map(|id| ("id".to_owned(), id));
            bare.retain(|key, value| key != "type" || value != "function");
            id.into_iter().chain([("type".into(), "function".into()), ("function".into(), bare.into())]).collect()
        }
        wrapped => wrapped,
    }
}

/// A row's tools, or null if it has none.
pub(super) fn tools(given: &Value) -> Result<Value> {
    match decoded(given) {
        Value::Array(tools) if !tools.is_empty() => Ok(tools.iter().map(decoded).map(as_function).collect()),
        Value::Array(_) | Value::Null => Ok(Value::Null),
        _ => reject("tools is not a list"),
    }
}

/// A text, or text parts joined.
pub(super) fn text(value: &Value, what: &str) -> Result<String> {
    let joined = match value {
        Value::Null => Some(String::new()),
        Value::String(text) => Some(text.clone()),
        Value::Number(number) => Some(number.to_string()),
        Value::Array(parts) => parts.iter().map(|part| part.as_str().or(part["text"].as_str())).collect(),
        _ => None,
    };
    joined.map_or_else(|| reject(format!("{what} is not text or a list of text parts")), Ok)
}

/// A value that may have been stored as a string of JSON.
pub(super) fn decoded(value: &Value) -> Value {
    match value.as_str() {
        Some("") => Value::Null,
        Some(text) => serde_json::from_str(text).unwrap_or_else(|_| value.clone()),
        None => value.clone(),
    }
}
