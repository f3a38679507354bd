//! The forms that a row can have.

use std::collections::BTreeMap;

use dflash_models::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::messages::{self, ROLES, decoded, text};
use super::{calls, reject};

/// A prompt's key, and those that its reply may have.
const PAIRS: [(&str, &[&str]); 3] = [
    ("prompt", &["completion", "response"]),
    ("question", &["answer", "response"]),
    ("instruction", &["output", "response"]),
];
/// The keys that say which form a row has.
const DECIDING: [&str; 13] = [
    "request",
    "input_ids",
    "messages",
    "conversations",
    "turns",
    "prompt",
    "question",
    "instruction",
    "completion",
    "response",
    "answer",
    "output",
    "text",
];
/// The keys that add to a form.
const ADDING: [&str; 13] = [
    "custom_id",
    "body",
    "error",
    "loss_mask",
    "labels",
    "history",
    "chat_template_kwargs",
    "system",
    "tools",
    "input",
    "category",
    "role",
    "content",
];

/// A row's content.
pub(super) enum Sample {
    Tokens(Vec<u32>, Option<Vec<bool>>),
    Text(String),
    /// The last reply `is_cut` if the model never ended it.
    Chat {
        messages: Vec<Value>,
        tools: Value,
        variables: Map<String, Value>,
        is_cut: bool,
    },
}

/// How rows name their fields and roles, where they do not use the usual names.
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
pub struct Forms {
    /// For a usual field, the row's own name. Dots lead into objects.
    pub fields: BTreeMap<String, String>,
    /// For a row's own role, the usual one.
    pub roles: BTreeMap<String, String>,
}

impl Forms {
    /// What is wrong with them, as (`fields` or `roles`, message).
    pub fn faults(&self) -> Vec<(&'static str, String)> {
        let usual = [&DECIDING[..], &ADDING].concat();
        let fields = self.fields.keys().filter(|name| !usual.contains(&name.as_str()));
        let fields = fields.map(|name| {
            ("fields", format!("{name:?} is no field; write usual: yours, with one of {}", usual.join(", ")))
        });
        let roles = self.roles.values().filter(|role| !ROLES.contains(&role.as_str()));
        let roles = roles.map(|role| {
            ("roles", format!("{role:?} is no role; write yours: usual, with one of {}", ROLES.join(", ")))
        });
        fields.chain(roles).collect()
    }

    /// Whether a key of a row can matter.
    pub(super) fn reads(&self, key: &str) -> bool {
        let is_named = |path: &String| path == key || path.split('.').next() == Some(key);
        DECIDING.contains(&key) || ADDING.contains(&key) || self.fields.values().any(is_named)
    }

    /// The row under the usual names. Fields that were named decide its form, whatever else it has.
    fn renamed(&self, mut row: Map<String, Value>) -> Result<Value> {
        let mut named = Map::new();
        for (usual, own) in self.fields.iter().filter(|(usual, _)| !["role", "content"].contains(&usual.as_str())) {
            let nested = || {
                let (first, rest) = own.split_once('.')?;
                row.get(first)?.pointer(&format!("/{}", rest.replace('.', "/")))
            };
            match row.get(own).or_else(nested).filter(|value| !value.is_null()) {
                Some(value) => _ = named.insert(usual.clone(), value.clone()),
                None if DECIDING.contains(&usual.as_str()) => {
                    return reject(format!("it has no {own}, which fields names"));
                }
                None => {}
            }
        }
        let is_reply = |key: &str| PAIRS.iter().any(|(_, replies)| replies.contains(&key));
        let names = |is: &dyn Fn(&str) -> bool| named.keys().any(|key| DECIDING.contains(&key.as_str()) && is(key));
        let names_reply = names(&is_reply);
        let names_form = names(&|key| !is_reply(key));
        let is_prompt = |key: &str| key == "request" || PAIRS.iter().any(|(prompt, _)| *prompt == key);
        row.retain(|key, _| match key.as_str() {
            key if !DECIDING.contains(&key) => true,
            key if is_reply(key) => !names_reply,
            key => !names_form && (!names_reply || is_prompt(key)),
        });
        row.extend(named);
        Ok(row.into())
    }

    /// Reads one row of JSON, perhaps with the `output` that a batch gave it, and gives its category too.
    /// [`dflash_models::Error::Row`] says why it cannot be used.
    pub(super) fn parse(&self, bytes: &[u8], output: Option<&[u8]>) -> Result<(Sample, Option<String>)> {
        let mut row = object(bytes)?;
        row.extend(output.map(object).transpose()?.into_iter().flatten());
        let row = self.renamed(row)?;
        let category = Some(&row["category"]).and_then(|value| text(value, "").ok()).filter(|name| !name.is_empty());
        let Some(call) = calls::read(&row)? else { return Ok((self.sample(&row)?, category)) };
        let mut sample = self.sample(&call.row)?;
        if let Sample::Chat { is_cut, .. } = &mut sample {
            *is_cut = call.is_cut;
        }
        Ok((sample, category))
    }

    fn sample(&self, row: &Value) -> Result<Sample> {
        // Tables that mix forms leave the other forms' columns empty.
        let has = |key: &str| !row[key].is_null() && row[key] != json!([]) && row[key] != "";
        let list = |key: &str| match decoded(&row[key]) {
            Value::Array(list) => Ok(list),
            _ => reject(format!("{key} is not a list")),
        };
        let mut turns = if has("input_ids") {
            return tokens(row);
        } else if let Some(key) = ["messages", "conversations"].into_iter().find(|key| has(key)) {
            let mut turns: Vec<_> = list(key)?.iter().map(decoded).collect();
            let is_open =
                turns.last().is_some_and(|last| matches!(messages::role(last, self).as_deref(), Some("user" | "tool")));
            let reply = ["response", "completion"].into_iter().find(|reply| is_open && has(reply));
            turns.extend(reply.into_iter().flat_map(|reply| as_messages("assistant", row[reply].clone())));
            turns
        } else if let Some(pair) = self.pair(row, &has)? {
            [if has("history") { history(list("history")?)? } else { Vec::new() }, pair].concat()
        } else if has("turns") {
            list("turns")?.into_iter().map(|turn| as_messages("user", turn)).collect::<Vec<_>>().concat()
        } else if has("text") {
            return Ok(Sample::Text(text(&row["text"], "text")?));
        } else {
            let keys: Vec<_> = row.as_object().into_iter().flat_map(Map::keys).take(8).collect();
            return reject(format!(
                "its keys are {keys:?}, but a row needs messages, conversations, request, text, input_ids, or a pair \
                 such as prompt and completion, and not empty; name other keys in fields"
            ));
        };
        if has("system") && turns.first().is_none_or(|first| messages::role(first, self).as_deref() != Some("system")) {
            turns.insert(0, json!({"role": "system", "content": row["system"]}));
        }
        let variables = match decoded(&row["chat_template_kwargs"]) {
            Value::Object(variables) => variables,
            Value::Null => Map::new(),
            _ => return reject("chat_template_kwargs is not an object"),
        };
        Ok(Sample::Chat {
            messages: messages::normalise(&turns, self)?,
            tools: messages::tools(&row["tools"])?,
            variables,
            is_cut: false,
        })
    }

    /// The messages of a prompt and its reply, or of a prompt alone where the row has nothing else.
    fn pair(&self, row: &Value, has: &dyn Fn(&str) -> bool) -> Result<Option<Vec<Value>>> {
        let named = PAIRS.iter().flat_map(|(_, replies)| *replies).find(|reply| self.fields.contains_key(**reply));
        let prompts = || PAIRS.iter().filter(|(prompt, _)| has(prompt));
        let pairs = prompts().flat_map(|(prompt, replies)| replies.iter().chain(named).map(|reply| (*prompt, *reply)));
        let pairs: Vec<_> = pairs.filter(|(_, reply)| has(reply)).collect();
        if let Some(other) =
            pairs.iter().find(|other| (&row[other.0], &row[other.1]) != (&row[pairs[0].0], &row[pairs[0].1]))
        {
            return reject(format!(
                "it has both {} with {} and {} with {}; name one pair in fields",
                pairs[0].0, pairs[0].1, other.0, other.1
            ));
        }
        let alone = prompts().next().filter(|_| !has("text") && !has("turns")).map(|(prompt, _)| *prompt);
        let Some(key) = pairs.first().map(|(prompt, _)| *prompt).or(alone) else { return Ok(None) };
        let mut prompt = row[key].clone();
        if key == "instruction" && has("input") {
            prompt = format!("{}\n\n{}", text(&prompt, key)?, text(&row["input"], "input")?).into();
        }
        let reply = pairs.first().map(|(_, reply)| as_messages("assistant", row[reply].clone())).unwrap_or_default();
        Ok(Some([as_messages("user", prompt), reply].concat()))
    }
}

fn object(bytes: &[u8]) -> Result<Map<String, Value>> {
    match std::str::from_utf8(bytes).map(serde_json::from_str) {
        Ok(Ok(Value::Object(row))) => Ok(row),
        Ok(Ok(_)) => reject("it is not a JSON object"),
        Ok(Err(error)) => reject(format!("it is not JSON: {}", error.to_string().replace("line 1 ", ""))),
        Err(_) => reject("it is not UTF-8; save the file in that encoding"),
    }
}

/// A list of messages as it is, or one message of this role with the value as its content.
fn as_messages(role: &str, value: Value) -> Vec<Value> {
    match value {
        Value::Array(list) if list.iter().all(|message| !message["role"].is_null()) => list,
        message if !message["role"].is_null() => vec![message],
        content => vec![json!({"role": role, "content": content})],
    }
}

/// Earlier turns, as Alpaca's pairs of a prompt and its reply or as messages.
fn history(entries: Vec<Value>) -> Result<Vec<Value>> {
    let turns = |entry: Value| match entry.as_array().map(Vec::as_slice) {
        Some([prompt, reply]) => {
            Ok([as_messages("user", prompt.clone()), as_messages("assistant", reply.clone())].concat())
        }
        None if entry.is_object() => Ok(vec![entry]),
        _ => reject("history is not a list of pairs of a prompt and its reply"),
    };
    Ok(entries.into_iter().map(turns).collect::<Result<Vec<_>>>()?.concat())
}

/// The mask that transformers' `labels` mean: each is its own token, or -100 for one that is not supervised.
fn mask_of_labels(labels: &Value, ids: &[u32]) -> Result<Vec<bool>> {
    let labels = labels.as_array().filter(|labels| labels.len() == ids.len());
    let counts = |(label, &id): (&Value, &u32)| (*label == id).then_some(true).or((*label == -100).then_some(false));
    let mask = labels.and_then(|labels| labels.iter().zip(ids).map(counts).collect());
    mask.map_or_else(|| reject("labels must have, for each of input_ids, that id or -100"), Ok)
}

fn tokens(row: &Value) -> Result<Sample> {
    let flag = |value: &Value| value.as_bool().or(value.as_f64().filter(|&n| n == 0.0 || n == 1.0).map(|n| n == 1.0));
    let id = |value: &Value| value.as_u64()?.try_into().ok();
    let Some(ids) = row["input_ids"].as_array().and_then(|ids| ids.iter().map(id).collect::<Option<Vec<u32>>>()) else {
        return reject("input_ids is not a list of token ids");
    };
    if row["loss_mask"].is_null() && !row["labels"].is_null() {
        return mask_of_labels(&row["labels"], &ids).map(|mask| Sample::Tokens(ids, Some(mask)));
    }
    match row["loss_mask"].as_array().and_then(|mask| mask.iter().map(flag).collect::<Option<Vec<_>>>()) {
        Some(mask) if mask.len() != ids.len() => {
            reject(format!("it has {} input_ids but {} entries in loss_mask", ids.len(), mask.len()))
        }
        None if !row["loss_mask"].is_null() => reject("loss_mask is not a list of 0 and 1"),
        mask => Ok(Sample::Tokens(ids, mask)),
    }
}
