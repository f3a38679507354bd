//! A model's own tokenizer and chat template: from messages to token ids and the mask of what is supervised.

mod channels;
mod growth;
mod markup;
mod python;
mod replies;
mod rewrite;
mod template;
mod tiktoken;
mod tokenizer;

use std::path::PathBuf;
use std::time::SystemTime;

use channels::Channels;
use serde_json::{Map, Value, json};
pub use template::Template;
use tokenizers::{Encoding, Tokenizer};

use crate::hub::read_text;
use crate::keys::token_ids;
use crate::{Error, Result, Source};

const TEMPLATE: &str = "chat_template.jinja";
const TOOL_TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";
/// What opens and closes reasoning: for most models, for Mistral's and for Gemma 4.
const REASONING: [[&str; 2]; 3] = [["<think>", "</think>"], ["[THINK]", "[/THINK]"], ["<|channel>", "<channel|>"]];
/// A header opens reasoning within this many tokens of its end.
const HEADER_TOKENS: usize = 8;
/// Of a text that will be cut, at least so many bytes are tokenised, and so many tokens past the cut.
const LEAST_BYTES: usize = 256 << 10;
const MARGIN_TOKENS: usize = 256;
const TIKTOKEN: &str = "tiktoken.model";

/// A row's tokens, and which of them the model would generate.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tokens {
    /// The ids.
    pub ids: Vec<u32>,
    /// For each, whether it is supervised.
    pub mask: Vec<bool>,
}

/// How chats are written out, where the model's own way is not wanted.
#[derive(Clone, Debug, Default)]
pub struct ChatOptions {
    /// A Jinja file in place of the model's template.
    pub template: Option<PathBuf>,
    /// Further variables for the template, such as `enable_thinking`.
    pub variables: Map<String, Value>,
    /// The time that the template sees; by default the present.
    pub now: Option<SystemTime>,
}

/// Turns chats into tokens.
pub struct Chat {
    source: Source,
    tokenizer: Tokenizer,
    /// With its source.
    template: Option<(Template, String)>,
    /// The one named `tool_use`, for chats with tools.
    tool_template: Option<Template>,
    /// The texts of the tokens that end a turn.
    terminators: Vec<String>,
    channels: Option<Channels>,
    /// The ids of those that end a whole reply.
    ends: Vec<u32>,
    /// All their ids, with the start and padding tokens.
    structural: Vec<u32>,
    unknown: Option<u32>,
    variables: Map<String, Value>,
    identity: Value,
}

impl Chat {
    /// Reads a model's tokenizer, and its template unless the options replace it. `None` if it has no tokenizer.
    pub fn load(source: &Source, options: &ChatOptions) -> Result<Option<Self>> {
        let Some(path) = source.find("tokenizer.json")?.map_or_else(|| source.find(TIKTOKEN), |path| Ok(Some(path)))?
        else {
            return Ok(None);
        };
        let config: Value = source.json("tokenizer_config.json")?.unwrap_or_default();
        let model: Value = source.json("config.json")?.unwrap_or_default();
        let tokenizer = match path.ends_with(TIKTOKEN) {
            true => tiktoken::load(&path, &config)?,
            false => tokenizer::load(&path, &config, model["model_type"].as_str())?,
        };
        let older: Value = source.json("special_tokens_map.json")?.unwrap_or_default();
        let mut special = Map::new();
        for name in ["bos_token", "eos_token", "pad_token", "unk_token"] {
            let spellings = [&config[name], &config[name]["content"], &older[name], &older[name]["content"]];
            special.extend(
                spellings.into_iter().find(|text| text.is_string()).map(|text| (name.to_owned(), text.clone())),
            );
        }
        let id = |name: &str| tokenizer.token_to_id(special.get(name)?.as_str()?);
        let mut ends = token_ids(&source.json("generation_config.json")?.unwrap_or_default(), "eos_token_id");
        ends.extend(id("eos_token"));
        let others = [id("bos_token"), id("pad_token")];
        let unknown = id("unk_token");

        // A template that an adapter embeds goes before its base's file.
        let is_embedded = embedded_template(&config).is_some() && source.find_own("tokenizer_config.json")?.is_some();
        let file = || if is_embedded { source.find_own(TEMPLATE) } else { source.find(TEMPLATE) };
        let text = match options.template.clone().map_or_else(file, |path| Ok(Some(path)))? {
            Some(path) => Some((read_text(&path)?, path)),
            None => {
                embedded_template(&config).map(|text| (text.to_owned(), path.with_file_name("tokenizer_config.json")))
            }
        };
        special.extend(options.variables.clone());
        let now = jiff::ZonedDateTime::try_from(options.now.unwrap_or_else(SystemTime::now));
        let now = now.map_err(|error| Error::Settings(error.to_string()))?;
        let checksum = |text: &str| format!("checksum {:08x}", crc32fast::hash(text.as_bytes()));
        let tells_time = text.as_ref().is_some_and(|(text, _)| text.contains("strftime_now"));
        let identity = json!({
            "tokenizer": checksum(&read_text(&path)?),
            "chat_template": text.as_ref().map(|(text, _)| checksum(text)),
            "date in the template (by TZ)": tells_time.then(|| now.date().to_string()),
        });
        let compile = |(text, path): (String, _)| {
            Ok::<_, Error>((Template::new(&text, &special, now.clone()).map_err(Error::in_file(path))?, text))
        };
        let template = text.map(compile).transpose()?;
        let for_tools = match source.find(TOOL_TEMPLATE)? {
            _ if options.template.is_some() => None,
            Some(path) => Some((read_text(&path)?, path)),
            None => named_template(&config, "tool_use")
                .map(|text| (text.into(), path.with_file_name("tokenizer_config.json"))),
        };
        let mut chat = Self {
            source: source.clone(),
            tokenizer,
            template,
            tool_template: for_tools.map(compile).transpose()?.map(|(template, _)| template),
            terminators: vec![],
            channels: None,
            ends: vec![],
            structural: vec![],
            unknown,
            variables: options.variables.clone(),
            identity,
        };
        ends.extend(chat.probe_terminators());
        ends.sort_unstable();
        ends.dedup();
        chat.terminators = ends.iter().filter_map(|&id| chat.tokenizer.id_to_token(id)).collect();
        chat.structural = ends.iter().copied().chain(others.into_iter().flatten()).collect();
        chat.channels = chat.template.as_ref().and_then(|(template, _)| Channels::probe(template, &chat.terminators));
        if let Some(channels) = &chat.channels {
            ends.retain(|&id| !chat.tokenizer.id_to_token(id).is_some_and(|token| channels.go_on_after(&token)));
        }
        chat.ends = ends;
        Ok(Some(chat))
    }

    /// The tokens that the template closes an earlier reply, a last reply and a tool call with. Configs often name
    /// other end tokens than these.
    fn probe_terminators(&self) -> Vec<u32> {
        let Some((template, _)) = &self.template else { return Vec::new() };
        let added = self.tokenizer.get_added_tokens_decoder();
        let user = json!({"role": "user", "content": "?"});
        let reply = json!({"role": "assistant", "content": "PROBE"});

        let render = |chat: &[Value]| template.render(chat, &Value::Null, false).unwrap_or_default();
        let special = |text: &str| -> Vec<u32> {
            let ids = self.split(text).map(|encoding| encoding.get_ids().to_vec()).unwrap_or_default();
            ids.into_iter().filter(|id| added.get(id).is_some_and(|token| token.special)).collect()
        };
        let replies = render(&[user.clone(), reply.clone(), user, reply]);
        let called = render(&template::calling());
        let after_replies = replies.split("PROBE").skip(1).filter_map(|rest| special(rest).first().copied());
        after_replies.chain(called.split_once("PROBE").and_then(|(_, rest)| special(rest).pop())).collect()
    }

    /// The template has written any start token already, so the tokenizer adds none.
    fn split(&self, text: &str) -> Result<Encoding> {
        self.tokenizer.encode(text, false).map_err(refused)
    }

    /// Tokenises no more of a long text than its first `most` tokens need. With them comes the length of the whole,
    /// which is then an estimate.
    fn split_start(&self, text: &str, most: usize, adds_tokens: bool) -> Result<(Encoding, usize)> {
        let mut bytes = most.saturating_mul(8).max(LEAST_BYTES);
        loop {
            let start = &text[..text.floor_char_boundary(bytes)];
            let start = start
                .rsplit_once(' ')
                .filter(|(words, _)| start.len() < text.len() && words.len() > bytes / 2)
                .map_or(start, |(words, _)| words);
            let encoding = self.tokenizer.encode(start, adds_tokens).map_err(refused)?;
            if start.len() == text.len() || encoding.len() >= most.saturating_add(MARGIN_TOKENS) {
                let length = encoding.len() * text.len().max(1) / start.len().max(1);
                return Ok((encoding, length));
            }
            bytes *= 2;
        }
    }

    /// The ids of a whole chat, masked to each reply from after its header through its end-of-turn token.
    /// [`Error::Row`] means that only this chat is at fault.
    pub fn encode(&self, messages: &[Value], tools: &Value) -> Result<Tokens> {
        self.encode_with(messages, tools, &Map::new())
    }

    /// The same with variables for the template, such as a row's `chat_template_kwargs`.
    pub fn encode_with(&self, messages: &[Value], tools: &Value, variables: &Map<String, Value>) -> Result<Tokens> {
        Ok(self.encode_within(messages, tools, variables, usize::MAX)?.0)
    }

    /// The same, where only the first `most` tokens count, with the length of all. That of a very long chat is estimated.
    pub fn encode_within(
        &self,
        messages: &[Value],
        tools: &Value,
        variables: &Map<String, Value>,
        most: usize,
    ) -> Result<(Tokens, usize)> {
        let template = self.template(tools)?;
        let render = &|messages: &[Value], opens_reply| template.render_with(messages, tools, opens_reply, variables);
        let text = render(messages, false)?;
        let token_starts = &|text: &str| Ok(self.split(text)?.get_offsets().iter().map(|offsets| offsets.0).collect());
        let vocabulary = replies::Vocabulary { terminators: &self.terminators, token_starts };
        let replies = replies::find(&text, messages, render, &vocabulary)?;
        let (encoding, length) = self.split_start(&text, most, false)?;
        let supervised = |&(start, end): &(usize, usize)| {
            replies.get(replies.partition_point(|reply| reply.end <= start)).is_some_and(|reply| end > reply.start)
        };
        let mask: Vec<_> = encoding.get_offsets().iter().map(supervised).collect();
        let calls = |message: &Value| message.get("tool_calls").is_some() && message["weight"] != 0;
        if length <= most && messages.iter().any(calls) && !mask.windows(2).any(|pair| pair == [true; 2]) {
            return Err(Error::Row("the chat template drops its tool calls, and it has no other reply".into()));
        }
        Ok((Tokens { ids: encoding.get_ids().into(), mask }, length))
    }

    fn template(&self, tools: &Value) -> Result<&Template> {
        if let Some(template) = self.tool_template.as_ref().filter(|_| !tools.is_null()) {
            return Ok(template);
        }
        let reason = "it has no chat template; use an instruction-tuned model, or set the loader's chat_template";
        self.template.as_ref().map(|(template, _)| template).ok_or_else(|| self.source.missing(reason))
    }

    /// The ids of a chat and of the header of the reply to come.
    pub fn encode_prompt(&self, messages: &[Value], tools: &Value) -> Result<Vec<u32>> {
        self.encode_prompt_with(messages, tools, &Map::new())
    }

    /// The same with variables for the template.
    pub fn encode_prompt_with(
        &self,
        messages: &[Value],
        tools: &Value,
        variables: &Map<String, Value>,
    ) -> Result<Vec<u32>> {
        self.encode_prompt_within(messages, tools, variables, usize::MAX)
    }

    /// The same, where a prompt of over `most` tokens may lack its end.
    pub fn encode_prompt_within(
        &self,
        messages: &[Value],
        tools: &Value,
        variables: &Map<String, Value>,
        most: usize,
    ) -> Result<Vec<u32>> {
        let text = self.template(tools)?.render_with(messages, tools, true, variables)?;
        Ok(self.split_start(&text, most, false)?.0.get_ids().into())
    }

    /// The ids of a plain text, with what the tokenizer puts around one. A start token in the text is not doubled.
    pub fn encode_text(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.encode_text_within(text, usize::MAX)?.0)
    }

    /// The same as [`Chat::encode_within`] is for a chat.
    pub fn encode_text_within(&self, text: &str, most: usize) -> Result<(Vec<u32>, usize)> {
        let (encoding, length) = self.split_start(text, most, true)?;
        let ids = encoding.get_ids();
        let added = encoding.get_special_tokens_mask();
        let is_doubled = added.first() == Some(&1) && ids.get(1) == ids.first();
        Ok((ids[usize::from(is_doubled)..].into(), length - usize::from(is_doubled)))
    }

    /// The ids of a text alone.
    pub fn encode_plain(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.split(text)?.get_ids().into())
    }

    /// A token as the vocabulary spells it.
    pub(crate) fn token(&self, id: u32) -> Option<String> {
        self.tokenizer.id_to_token(id)
    }

    /// The text of some ids, special tokens included.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.tokenizer.decode(ids, false).map_err(refused)
    }

    /// The message that a generated reply is in later prompts.
    pub fn message(&self, reply: &[u32]) -> Result<Value> {
        let is_closed = reply.last().is_some_and(|last| self.ends.contains(last));
        let text = self.decode(&reply[..reply.len() - usize::from(is_closed)])?;
        Ok(
            json!({"role": "assistant", "content": self.channels.as_ref().map_or(&*text, |channels| channels.answer(&text))}),
        )
    }

    /// Whether a reply was cut short inside its reasoning, which the end of its prompt may have opened.
    pub fn ends_in_reasoning(&self, prompt: &[u32], reply: &[u32]) -> Result<bool> {
        if reply.last().is_some_and(|last| self.ends.contains(last)) {
            return Ok(false);
        }
        let header = prompt.rsplit(|token| self.ends.contains(token)).next().unwrap_or_default();
        let text = self.decode(&[&header[header.len().saturating_sub(HEADER_TOKENS)..], reply].concat())?;
        Ok(match &self.channels {
            Some(channels) => channels.answer(&text).is_empty(),
            None => REASONING.iter().any(|[open, close]| text.rfind(open) > text.rfind(close)),
        })
    }

    /// The variables that its options gave the template.
    pub fn variables(&self) -> &Map<String, Value> {
        &self.variables
    }

    /// The tokens that end a reply.
    pub fn end_tokens(&self) -> &[u32] {
        &self.ends
    }

    /// What tells this way of writing and splitting chats from another, wherever its files lie.
    pub fn identity(&self) -> &Value {
        &self.identity
    }

    /// Whether a token ends a turn, or is the start or padding token.
    pub(crate) fn is_structural(&self, token: u32) -> bool {
        self.structural.contains(&token)
    }

    /// Rows of an embedding that chats never produce, best first: special tokens that the template does not use, rows
    /// that the tokenizer has no token for, and the unknown token.
    pub(crate) fn spare_tokens(&self, rows: u32) -> Vec<u32> {
        let template = self.template.as_ref().map_or("", |(_, text)| text);
        let added = self.tokenizer.get_added_tokens_decoder().into_iter();
        let unused = added
            .filter(|(id, token)| token.special && !template.contains(&token.content) && Some(*id) != self.unknown);
        let mut spare: Vec<_> = unused.map(|(id, _)| id).collect();
        spare.sort_unstable_by(|a, b| b.cmp(a));
        spare.extend(
            (0..rows).rev().take_while(|&id| self.tokenizer.id_to_token(id).is_none()).take(64).chain(self.unknown),
        );
        spare
    }
}

fn refused(error: tokenizers::Error) -> Error {
    Error::Row(format!("the tokenizer refuses it: {error}"))
}

/// The template in `tokenizer_config.json`: one text, or the default among several.
fn embedded_template(config: &Value) -> Option<&str> {
    config["chat_template"].as_str().or_else(|| named_template(config, "default"))
}

fn named_template<'a>(config: &'a Value, name: &str) -> Option<&'a str> {
    config["chat_template"].as_array()?.iter().find(|entry| entry["name"] == name)?["template"].as_str()
}
