//! Finds the text that the model would generate in a rendered chat.
//!
//! Comparing the renderings of ever longer chats does not work, because templates rewrite earlier turns (they drop old
//! reasoning), and it costs the square of the turns. Instead the chat is rendered once more with a flag at each end of
//! every message that is not the assistant's. Between two such messages lies the template's header, then the reply up
//! to the last end-of-turn token. Nothing that a user wrote can pose as either.

use std::collections::HashMap;

use std::ops::Range;

use serde_json::{Value, json};

use crate::{Error, Result};

/// Noncharacters, which Unicode keeps for a program's own use. A flag is a number between them.
const OPEN: char = '\u{fdd0}';
const CLOSE: char = '\u{fdd1}';

/// What finding replies takes from the tokenizer.
pub(super) struct Vocabulary<'a> {
    /// The texts of the tokens that end a turn.
    pub(super) terminators: &'a [String],
    /// The bytes of a text at which its tokens start.
    pub(super) token_starts: &'a dyn Fn(&str) -> Result<Vec<usize>>,
}

fn is_reply(message: &Value) -> bool {
    message["role"] == "assistant"
}

fn counts(message: &Value) -> bool {
    message["weight"].as_f64() != Some(0.0)
}

fn content(message: &Value) -> &str {
    message["content"].as_str().unwrap_or_default().trim()
}

/// Where a header holds an earlier reply's text, with its end-of-turn token. It stands last, after the results.
fn moved_text(said: &str, header: &str, vocabulary: &Vocabulary<'_>) -> Option<Range<usize>> {
    let header = header.trim_end();
    let open = vocabulary.terminators.iter().find_map(|end| header.strip_suffix(end)).unwrap_or(header).trim_end();
    let before = open.strip_suffix(said).filter(|before| before.ends_with("<tool_response|>"))?;
    Some(before.len()..header.len())
}

/// Puts flags `2i` and `2i + 1` into message `i`, and returns the text after the second. They go inside white space
/// and inside an enclosing tag, since templates trim messages and test them for `<tool_response>`. In an object
/// both precede every key, which keeps the keys' order, and its rest counts as a part of the next header.
fn flag(message: &mut Value, index: usize) -> String {
    if let Some(object) = message.get_mut("content").filter(|content| content.is_object()) {
        let flags = format!("{OPEN}{}{CLOSE}{OPEN}{}{CLOSE}", 2 * index, 2 * index + 1);
        let whole = object.to_string();
        *object = object
            .as_object()
            .into_iter()
            .flatten()
            .map(|(key, value)| (format!("{flags}{key}"), value.clone()))
            .collect();
        return whole;
    }
    let text = message["content"].as_str().unwrap_or_default().to_owned();
    let mut inner = text.trim();
    if let Some(tagged) = inner.strip_prefix("<tool_response>").and_then(|rest| rest.strip_suffix("</tool_response>")) {
        inner = tagged;
    }
    let start = inner.as_ptr() as usize - text.as_ptr() as usize;
    let before = &text[..start];
    let after = &text[start + inner.len()..];
    message["content"] =
        format!("{before}{OPEN}{}{CLOSE}{inner}{OPEN}{}{CLOSE}{after}", 2 * index, 2 * index + 1).into();
    after.into()
}

/// The text without its flags, and where each stood. An object starts at the bracket before its first key.
fn strip(flagged: &str, messages: &[Value]) -> (String, HashMap<usize, usize>) {
    let mut pieces = flagged.split(OPEN);
    let mut text = pieces.next().unwrap_or_default().to_owned();
    let mut places = HashMap::new();
    for piece in pieces {
        let (number, rest) = piece.split_once(CLOSE).unwrap_or(("", piece));
        let opens_object = |number: usize| {
            number.is_multiple_of(2) && messages.get(number / 2).is_some_and(|m| m["content"].is_object())
        };
        match number.parse() {
            Ok(number) if opens_object(number) => {
                places.entry(number).or_insert(text.trim_end_matches(['{', '"', '\'', ' ', '\n']).len());
            }
            number => places.extend(number.ok().map(|number| (number, text.len()))),
        }
        text += rest;
    }
    (text, places)
}

/// The byte ranges of `text`, the rendering of `messages`, that are supervised.
pub(super) fn find(
    text: &str,
    messages: &[Value],
    render: &dyn Fn(&[Value], bool) -> Result<String>,
    vocabulary: &Vocabulary<'_>,
) -> Result<Vec<Range<usize>>> {
    let lost =
        || Error::Row("its replies cannot be told from the rest of the template's text; is a message empty?".into());
    // Only a message beside a reply bounds it. A flag in another, if that is empty, could change what the template does.
    let is_beside_reply = |i: usize| messages[i.saturating_sub(1)..messages.len().min(i + 2)].iter().any(is_reply);
    let is_blank = |i: usize| content(&messages[i]).is_empty() && !messages[i]["content"].is_object();
    let needs_flags = |i: usize| !is_reply(&messages[i]) && (is_beside_reply(i) || !is_blank(i));
    let mut flagged = messages.to_vec();
    let tails: Vec<_> =
        flagged.iter_mut().enumerate().map(|(i, m)| if needs_flags(i) { flag(m, i) } else { String::new() }).collect();
    let (stripped, places) = strip(&render(&flagged, false)?, messages);
    if stripped != text {
        return Err(lost());
    }
    // What opens a reply to a user, once the user's turn is closed.
    let opening = || {
        let mut probe = [json!({"role": "user", "content": "?"})];
        flag(&mut probe[0], 0);
        let prompt = render(&probe, true)?;
        let added = prompt.strip_prefix(&render(&probe, false)?).filter(|added| !added.trim().is_empty());
        let header = added.or(prompt.rsplit_once(CLOSE).map(|(_, rest)| rest)).ok_or_else(lost)?;
        let closed = vocabulary.terminators.iter().find_map(|end| header.trim_start().strip_prefix(end));
        let closed = closed.filter(|_| added.is_none());
        Ok::<_, Error>(closed.unwrap_or(header).trim_start().to_owned())
    };
    let mut replies = Vec::new();
    let mut headers = HashMap::new();
    let mut next = 0;
    for run in messages.chunk_by(|a, b| is_reply(a) == is_reply(b)) {
        let first = next;
        let end = next + run.len();
        next = end;
        if !is_reply(&run[0]) {
            continue;
        }
        let before = first.checked_sub(1);
        let place = |places: &HashMap<_, usize>| {
            let is_object = before.is_some_and(|i| messages[i]["content"].is_object());
            let cure = if is_object { "; store that result as JSON text" } else { "" };
            let dropped = || Error::Row(format!("the chat template drops message {first}{cure}"));
            before.map_or(Some(0), |i| places.get(&(2 * i + 1)).copied()).ok_or_else(dropped)
        };
        let from = place(&places)?;
        // Gemma 4 puts what was said beside a call after the call's results.
        let beside_call = messages[..first].iter().rfind(|message| message["role"] != "tool");
        let beside_call = beside_call.filter(|message| is_reply(message)).map(content).filter(|said| !said.is_empty());
        // All that the template writes between the message before and a reply. It depends on that message's role.
        let kind = before.map(|i| (messages[i]["role"].as_str(), &tails[i], beside_call.is_some()));
        let header = &match headers.get(&kind) {
            Some(known) => String::clone(known),
            // Some templates open no reply before a user has spoken.
            None => match render(&flagged[..first], true) {
                Err(error) if messages[..first].iter().any(|message| message["role"] == "user") => return Err(error),
                Err(_) => {
                    let opening = opening()?;
                    let at = text[from..].find(opening.lines().next().unwrap_or_default()).ok_or_else(lost)?;
                    format!("{}{opening}", &text[from..from + at])
                }
                Ok(prompt) => {
                    let (prompt, places) = strip(&prompt, messages);
                    let header = prompt[place(&places)?..].to_owned();
                    // One that quotes a message, as Mistral's quotes a call's id, serves no other.
                    let quotable =
                        before.into_iter().flat_map(|i| ["tool_call_id", "name"].map(|key| messages[i][key].as_str()));
                    if !quotable.flatten().chain(beside_call).any(|text| header.contains(text)) {
                        headers.insert(kind, header.clone());
                    }
                    header
                }
            },
        };
        let until = (end..messages.len()).find_map(|i| places.get(&(2 * i)).copied().filter(|&place| place > from));
        let mut start = from + shared_tokens(header, &text[from..], vocabulary)?;
        let moved = beside_call.and_then(|said| moved_text(said, &text[from..start], vocabulary));
        if messages[..first].iter().rfind(|message| is_reply(message)).is_some_and(counts) {
            replies.extend(moved.map(|moved| from + moved.start..from + moved.end));
        }
        let region = text.get(start..until.unwrap_or(text.len())).ok_or_else(lost)?;
        let ends = vocabulary
            .terminators
            .iter()
            .flat_map(|end| region.match_indices(end).map(|(at, end)| start + at + end.len()));
        let mut ends: Vec<_> = ends.collect();
        ends.sort_unstable();
        // A template may leave the chat's last reply open.
        let said = content(&run[run.len() - 1]);
        let is_open = |&last: &usize| {
            ends.len() < run.len() && !said.is_empty() && text[last..start + region.len()].contains(said)
        };
        let last = if ends.last().is_some_and(is_open) { None } else { ends.pop() }.unwrap_or(start + region.len());
        // Replies that follow each other have a separator and a header between them.
        let closed = vocabulary
            .terminators
            .iter()
            .filter_map(|end| header.split_once(end))
            .map(|(_, rest)| rest)
            .max_by_key(|rest| rest.len());
        let mut own = Vec::new();
        for end in ends.into_iter().rev().take(run.len() - 1).rev() {
            own.push(start..end);
            start = end + closed.map_or(Ok(0), |header| shared_tokens(header, &text[end..], vocabulary))?;
        }
        own.push(start..last);
        // Only after a user is a template sure to open a reply as it opens one for generation.
        if run.len() > 1 || before.is_none_or(|i| messages[i]["role"] != "user") {
            own = without_headers(own, run, text, &opening().unwrap_or_default(), vocabulary)?;
        }
        if own.len() == run.len() {
            replies.extend(own.into_iter().zip(run).filter(|(_, message)| counts(message)).map(|(range, _)| range));
        } else if run.iter().all(counts) {
            replies.extend(own);
        } else if run.iter().any(counts) {
            return Err(Error::Row("its template joins replies that differ in weight".into()));
        }
    }
    Ok(replies)
}

/// Takes `opening` off the start of each range, and cuts ranges at it until each reply of the run has its own.
fn without_headers(
    ranges: Vec<Range<usize>>,
    run: &[Value],
    text: &str,
    opening: &str,
    vocabulary: &Vocabulary<'_>,
) -> Result<Vec<Range<usize>>> {
    // The speaker's name, without the reasoning block that only a last reply may have.
    let name = opening.lines().next().unwrap_or_default().split("<think>").next().unwrap_or_default();
    let name = name.split("</think>").next().unwrap_or_default();
    if name.is_empty() || run.iter().any(|message| content(message).contains(name)) {
        return Ok(ranges);
    }
    // Between the parts of one reply, the model writes a header itself.
    let has_parts = |message: &Value| ["tool_calls", "thinking"].iter().any(|key| message.get(key).is_some());
    let mut joined = run.len().saturating_sub(if run.iter().any(has_parts) { ranges.len() } else { 1 });
    let mut cut = Vec::new();
    for Range { mut start, end } in ranges {
        while let Some(at) = text[start..end].find(name).map(|at| start + at) {
            let ahead = text[start..at].trim();
            if !ahead.is_empty() && joined > 0 {
                joined -= 1;
                cut.push(start..at);
            } else if !ahead.is_empty() && !vocabulary.terminators.iter().any(|end| end == ahead) {
                break;
            }
            start = end.min(at + shared_tokens(opening, &text[at..], vocabulary)?.max(name.len()));
        }
        cut.push(start..end);
    }
    Ok(cut)
}

/// How many bytes of whole tokens of `header` start `text`. A header may go on to open a reasoning block that an
/// earlier turn does not have.
fn shared_tokens(header: &str, text: &str, vocabulary: &Vocabulary<'_>) -> Result<usize> {
    if text.starts_with(header) {
        return Ok(header.len());
    }
    let shared = header.bytes().zip(text.bytes()).take_while(|(a, b)| a == b).count();
    Ok((vocabulary.token_starts)(header)?.into_iter().filter(|&start| start <= shared).max().unwrap_or(0))
}
