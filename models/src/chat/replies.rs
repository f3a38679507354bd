//! Finds the text that the model would generate in a rendered chat.
//!
//! Comparing the renderings of ever longer chats does not work, because templates rewrite earlier turns (they drop old
//! reasoning), and it costs the square of the turns. Instead the chat is rendered once more with a flag at each end of
//! every message that is not the assistant's. Between two such messages lies the template's header, then the reply up
//! to the last end-of-turn token. Nothing that a user wrote can pose as either.

use std::collections::HashMap;

use std::ops::Range;

use serde_json::Value;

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

/// Puts flags `2i` and `2i + 1` into message `i`, and returns the text after the second. They go inside white space
/// and inside an enclosing tag, since templates trim messages and test them for `<tool_response>`.
fn flag(message: &mut Value, index: usize) -> String {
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

/// The text without its flags, and where each stood.
fn strip(flagged: &str) -> (String, HashMap<usize, usize>) {
    let mut pieces = flagged.split(OPEN);
    let mut text = pieces.next().unwrap_or_default().to_owned();
    let mut places = HashMap::new();
    for piece in pieces {
        let (number, rest) = piece.split_once(CLOSE).unwrap_or(("", piece));
        places.extend(number.parse().ok().map(|number| (number, text.len())));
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
    let is_blank = |i: usize| messages[i]["content"].as_str().is_none_or(|text| text.trim().is_empty());
    let needs_flags = |i: usize| !is_reply(&messages[i]) && (is_beside_reply(i) || !is_blank(i));
    let mut flagged = messages.to_vec();
    let tails: Vec<_> =
        flagged.iter_mut().enumerate().map(|(i, m)| if needs_flags(i) { flag(m, i) } else { String::new() }).collect();
    let (stripped, places) = strip(&render(&flagged, false)?);
    if stripped != text {
        return Err(lost());
    }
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
        let place =
            |places: &HashMap<_, usize>| before.map_or(Some(0), |i| places.get(&(2 * i + 1)).copied()).ok_or_else(lost);
        // All that the template writes between the message before and a reply. It depends on that message's role.
        let kind = before.map(|i| (messages[i]["role"].as_str(), &tails[i]));
        let header = &match headers.get(&kind) {
            Some(known) => String::clone(known),
            None => {
                let (prompt, places) = strip(&render(&flagged[..first], true)?);
                let header = prompt[place(&places)?..].to_owned();
                // One that quotes the message, as Mistral's quotes a call's id, serves no other.
                let mut quotable = before
                    .into_iter()
                    .flat_map(|i| ["tool_call_id", "name"].map(|key| messages[i][key].as_str()))
                    .flatten();
                if !quotable.any(|text| header.contains(text)) {
                    headers.insert(kind, header.clone());
                }
                header
            }
        };
        let from = place(&places)?;
        let until = (end..messages.len()).find_map(|i| places.get(&(2 * i)).copied().filter(|&place| place > from));
        let mut start = from + shared_tokens(header, &text[from..], vocabulary)?;
        let region = text.get(start..until.unwrap_or(text.len())).ok_or_else(lost)?;
        let ends = vocabulary
            .terminators
            .iter()
            .flat_map(|end| region.match_indices(end).map(|(at, end)| start + at + end.len()));
        let mut ends: Vec<_> = ends.collect();
        ends.sort_unstable();
        let last = ends.pop().unwrap_or(start + region.len());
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
        let counts = |message: &Value| message["weight"].as_f64() != Some(0.0);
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

/// How many bytes of whole tokens of `header` start `text`. A header may go on to open a reasoning block that an
/// earlier turn does not have.
fn shared_tokens(header: &str, text: &str, vocabulary: &Vocabulary<'_>) -> Result<usize> {
    if text.starts_with(header) {
        return Ok(header.len());
    }
    let shared = header.bytes().zip(text.bytes()).take_while(|(a, b)| a == b).count();
    Ok((vocabulary.token_starts)(header)?.into_iter().filter(|&start| start <= shared).max().unwrap_or(0))
}
