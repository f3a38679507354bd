//! The forms that a row can have, each brought to token ids and a mask.

use dflash_models::chat::{Chat, Tokens};
use dflash_models::{Error, Result};
use serde_json::{Map, Value, json};

const ROLES: [&str; 5] = ["system", "developer", "user", "assistant", "tool"];
const PAIRS: [(&str, &str); 4] =
    [("prompt", "completion"), ("prompt", "response"), ("question", "answer"), ("instruction", "output")];

fn reject<T>(cause: impl Into<String>) -> Result<T> {
    Err(Error::Row(cause.into()))
}

/// Tokenises one line of JSON. [`Error::Row`] says why this row cannot be used; any other error concerns all rows.
pub fn parse_row(text: &[u8], chat: Option<&Chat>) -> Result<Tokens> {
    let row: Value = match std::str::from_utf8(text).map(serde_json::from_str) {
        Ok(Ok(row)) => row,
        Ok(Err(error)) => return reject(format!("it is not JSON: {}", error.to_string().replace("line 1 ", ""))),
        Err(_) => return reject("it is not UTF-8; save the file in that encoding"),
    };
    if !row["input_ids"].is_null() {
        return token_row(&row);
    }
    let messages = match &row["messages"] {
        Value::Array(messages) => (1..).zip(messages).map(message).collect::<Result<Vec<_>>>()?,
        Value::Null => pair(&row)?,
        _ => return reject("messages is not a list"),
    };
    if !messages.iter().any(|message| message["role"] == "assistant") {
        return reject("it has no assistant message to learn from");
    }
    let tools = match decoded(&row["tools"]) {
        Value::Array(tools) if !tools.is_empty() => tools.into(),
        Value::Array(_) | Value::Null => Value::Null,
        _ => return reject("tools is not a list"),
    };
    let absent = || {
        Error::Settings("the model has no tokenizer.json, so its data must be rows of input_ids and loss_mask".into())
    };
    chat.ok_or_else(absent)?.encode(&messages, &tools)
}

fn token_row(row: &Value) -> Result<Tokens> {
    let flag = |value: &Value| value.as_bool().or(value.as_f64().filter(|&n| n == 0.0 || n == 1.0).map(|n| n == 1.0));
    let ids = row["input_ids"]
        .as_array()
        .and_then(|ids| ids.iter().map(|id| id.as_u64()?.try_into().ok()).collect::<Option<Vec<u32>>>());
    let mask = row["loss_mask"].as_array().and_then(|mask| mask.iter().map(flag).collect::<Option<Vec<_>>>());
    match (ids, mask) {
        (Some(ids), Some(mask)) if ids.len() == mask.len() => Ok(Tokens { ids, mask }),
        (Some(ids), Some(mask)) => {
            reject(format!("it has {} input_ids but {} entries in loss_mask", ids.len(), mask.len()))
        }
        (None, _) => reject("input_ids is not a list of token ids"),
        (_, None) => reject("input_ids needs a loss_mask, a list of 0 and 1"),
    }
}

fn pair(row: &Value) -> Result<Vec<Value>> {
    let Some(&(ask, reply)) = PAIRS.iter().find(|(ask, reply)| !row[ask].is_null() && !row[reply].is_null()) else {
        let keys: Vec<_> = row.as_object().into_iter().flat_map(Map::keys).take(8).collect();
        let pairs = PAIRS.map(|(ask, reply)| format!("{ask} and {reply}")).join(", ");
        return reject(format!(
            "its keys are {keys:?}, but a row needs messages, input_ids and loss_mask, or one of: {pairs}"
        ));
    };
    let mut question = text(&row[ask], ask)?;
    if let Some(input) = row["input"].as_str().filter(|input| ask == "instruction" && !input.is_empty()) {
        question = format!("{question}\n\n{input}");
    }
    let system = row["system"].as_str().filter(|system| !system.is_empty()).map(|system| ("system", system.to_owned()));
    let turns = system.into_iter().chain([("user", question), ("assistant", text(&row[reply], reply)?)]);
    Ok(turns.map(|(role, content)| json!({"role": role, "content": content})).collect())
}

/// A message as templates expect it: a known role, text as content, objects as arguments, and no null fields.
fn message((number, given): (usize, &Value)) -> Result<Value> {
    let role =
        given["role"].as_str().map(|role| role.trim().to_lowercase()).filter(|role| ROLES.contains(&role.as_str()));
    let (Some(role), Some(fields)) = (role, given.as_object()) else {
        return reject(format!(
            "message {number} has the unknown role {}; roles are {}",
            given["role"],
            ROLES.join(", ")
        ));
    };
    let mut message: Value =
        fields.clone().into_iter().filter(|(_, value)| !value.is_null() && *value != json!([])).collect();
    message["role"] = role.into();
    message["content"] = text(&given["content"], &format!("the content of message {number}"))?.into();
    if message["content"] == "" && given["content"].is_null() && message.get("tool_calls").is_none() {
        return reject(format!("message {number} has no content"));
    }
    // gpt-oss's template knows reasoning under this name.
    if let Some(reasoning) = message.get("reasoning_content").filter(|_| message.get("thinking").is_none()) {
        message["thinking"] = reasoning.clone();
    }
    for call in message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten() {
        let place = if call["function"].is_object() { "/function/arguments" } else { "/arguments" };
        call.pointer_mut(place).into_iter().for_each(|arguments| *arguments = decoded(arguments));
    }
    Ok(message)
}

/// A text, or text parts joined.
fn text(value: &Value, what: &str) -> Result<String> {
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
fn decoded(value: &Value) -> Value {
    match value.as_str() {
        Some("") => Value::Null,
        Some(text) => serde_json::from_str(text).unwrap_or_else(|_| value.clone()),
        None => value.clone(),
    }
}
