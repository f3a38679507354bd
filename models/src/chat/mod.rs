//! A model's own tokenizer and chat template: from messages to token ids and the mask of what is supervised.

mod python;
mod replies;
mod template;
mod tokenizer;

use std::path::Path;

use serde_json::{Map, Value, json};
pub use template::Template;
use tokenizers::{Encoding, Tokenizer};

use crate::shape::token_ids;
use crate::source::read_text;
use crate::{Error, Result, Source};

/// A row's tokens, and which of them the model would generate.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tokens {
    /// The ids.
    pub ids: Vec<u32>,
    /// For each, whether it is supervised.
    pub mask: Vec<bool>,
}

/// Turns chats into tokens.
pub struct Chat {
    source: Source,
    tokenizer: Tokenizer,
    /// With its source.
    template: Option<(Template, String)>,
    /// The texts of the tokens that end a turn.
    terminators: Vec<String>,
    /// Those tokens, with the start and padding tokens.
    structural: Vec<u32>,
    unknown: Option<u32>,
}

impl Chat {
    /// Reads a model's tokenizer, and its template unless `template_file` replaces it. `None` without `tokenizer.json`.
    pub fn load(source: &Source, template_file: Option<&Path>) -> Result<Option<Self>> {
        let Some(path) = source.find("tokenizer.json")? else { return Ok(None) };
        let config: Value = source.json("tokenizer_config.json")?.unwrap_or_default();
        let model: Value = source.json("config.json")?.unwrap_or_default();
        let tokenizer = tokenizer::load(&path, &config, model["model_type"].as_str())?;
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
        let (others, unknown) = ([id("bos_token"), id("pad_token")], id("unk_token"));

        let text = match template_file
            .map(Path::to_owned)
            .map_or_else(|| source.find("chat_template.jinja"), |path| Ok(Some(path)))?
        {
            Some(path) => Some((read_text(&path)?, path)),
            None => {
                embedded_template(&config).map(|text| (text.to_owned(), path.with_file_name("tokenizer_config.json")))
            }
        };
        let compile = |(text, path): (String, _)| {
            Ok::<_, Error>((Template::new(&text, &special).map_err(Error::in_file(path))?, text))
        };
        let template = text.map(compile).transpose()?;
        let mut chat =
            Self { source: source.clone(), tokenizer, template, terminators: vec![], structural: vec![], unknown };
        ends.extend(chat.probe_terminators());
        ends.sort_unstable();
        ends.dedup();
        chat.terminators = ends.iter().filter_map(|&id| chat.tokenizer.id_to_token(id)).collect();
        chat.structural = ends.into_iter().chain(others.into_iter().flatten()).collect();
        Ok(Some(chat))
    }

    /// The tokens that the template closes an earlier reply, a last reply and a tool call with. Configs often name
    /// other end tokens than these.
    fn probe_terminators(&self) -> Vec<u32> {
        let Some((template, _)) = &self.template else { return Vec::new() };
        let added = self.tokenizer.get_added_tokens_decoder();
        let (user, reply) = (json!({"role": "user", "content": "?"}), json!({"role": "assistant", "content": "PROBE"}));
        let call = json!({"role": "assistant", "content": "", "tool_calls": [
            {"id": "call00000", "type": "function", "function": {"name": "f", "arguments": {"x": "PROBE"}}}
        ]});
        let render = |chat: &[Value]| template.render(chat, &Value::Null, false).unwrap_or_default();
        let special = |text: &str| -> Vec<u32> {
            let ids = self.split(text).map(|encoding| encoding.get_ids().to_vec()).unwrap_or_default();
            ids.into_iter().filter(|id| added.get(id).is_some_and(|token| token.special)).collect()
        };
        let (replies, called) = (render(&[user.clone(), reply.clone(), user.clone(), reply]), render(&[user, call]));
        let after_replies = replies.split("PROBE").skip(1).filter_map(|rest| special(rest).first().copied());
        after_replies.chain(called.split_once("PROBE").and_then(|(_, rest)| special(rest).pop())).collect()
    }

    /// The template has written any start token already, so the tokenizer adds none.
    fn split(&self, text: &str) -> Result<Encoding> {
        self.tokenizer.encode(text, false).map_err(|error| Error::Row(format!("the tokenizer refuses it: {error}")))
    }

    /// The ids of a whole chat, masked to each reply from after its header through its end-of-turn token.
    /// [`Error::Row`] means that only this chat is at fault.
    pub fn encode(&self, messages: &[Value], tools: &Value) -> Result<Tokens> {
        let absent = || {
            self.source
                .missing("it has no chat template; use an instruction-tuned model, or set the loader's chat_template")
        };
        let (template, _) = self.template.as_ref().ok_or_else(absent)?;
        let text = template.render(messages, tools, false)?;
        let token_starts = &|text: &str| Ok(self.split(text)?.get_offsets().iter().map(|offsets| offsets.0).collect());
        let vocabulary = replies::Vocabulary { terminators: &self.terminators, token_starts };
        let (replies, encoding) = (replies::find(&text, messages, tools, template, &vocabulary)?, self.split(&text)?);
        let supervised = |&(start, end): &(usize, usize)| {
            replies.get(replies.partition_point(|reply| reply.end <= start)).is_some_and(|reply| end > reply.start)
        };
        Ok(Tokens { ids: encoding.get_ids().into(), mask: encoding.get_offsets().iter().map(supervised).collect() })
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

/// The template in `tokenizer_config.json`: one text, or the default among several.
fn embedded_template(config: &Value) -> Option<&str> {
    let default =
        || config["chat_template"].as_array()?.iter().find(|entry| entry["name"] == "default")?["template"].as_str();
    config["chat_template"].as_str().or_else(default)
}
