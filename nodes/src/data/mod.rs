//! Data: files, the rows in them, and the steps that rows are dealt into.

mod batches;
pub(crate) mod calls;
mod conversation;
mod files;
mod forms;
pub(crate) mod messages;
pub(crate) mod mix;
mod paths;
mod prompts;
mod records;
pub(crate) mod steps;

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

pub(crate) use conversation::Conversation;
use dflash_models::chat::{Chat, Tokens};
use dflash_models::drafter::can_anchor;
use dflash_models::{Error, Result};
pub use files::{Files, Origin};
pub use forms::Forms;
use forms::Sample;
pub use prompts::Prompt;

/// Data that cannot be read at all.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum DataError {
    #[error(
        "data {0:?} is no file, folder or pattern that matches any JSON or Parquet file; relative paths start at \
         the working directory"
    )]
    NotFound(String),
    #[error("cannot read {}: {source}", path.display())]
    Read { path: PathBuf, source: io::Error },
    #[error("{} is a {extension} file; convert it to JSON Lines or Parquet", path.display())]
    Form { path: PathBuf, extension: &'static str },
    #[error("{} has changed since the run began; put it back as it was, and run again", .0.display())]
    Changed(PathBuf),
    #[error("the data has no rows")]
    Empty,
    #[error(transparent)]
    Model(#[from] Error),
}

fn reject<T>(cause: impl Into<String>) -> Result<T> {
    Err(Error::Row(cause.into()))
}

fn first_turn(sample: Sample) -> Result<Conversation> {
    let Sample::Chat { messages, tools, variables, .. } = sample else { return reject("it is no chat") };
    Conversation::new(messages, tools, variables).map_or_else(|| reject("it has no user message to answer"), Ok)
}

/// Takes off the end that the template has given to a last reply which the model never ended.
pub(crate) fn leave_open(Tokens { ids, mask }: &mut Tokens, chat: &Chat) {
    if let Some(last) = mask.iter().rposition(|&is| is).filter(|&last| chat.end_tokens().contains(&ids[last])) {
        ids.truncate(last);
        mask.truncate(last);
    }
}

/// A row made ready, or the cause of its rejection. The outer error concerns all rows.
pub type Verdict<T> = Result<Result<T, String>, DataError>;

/// A row as the trainer sees it.
pub struct Usable {
    /// Its ids and mask.
    pub tokens: Tokens,
    /// How many tokens it had before it was cut.
    pub length: usize,
}

/// Rows of files, and how to make tokens of them.
pub struct Corpus {
    /// The rows.
    pub files: Files,
    /// How they name their fields and roles.
    pub forms: Forms,
    /// The model's tokenizer and template, if it has them.
    pub chat: Option<Arc<Chat>>,
    /// Longer rows are cut, and longer prompts rejected.
    pub max_length: usize,
    /// The number of token ids that the target knows, if that is known.
    pub vocabulary: Option<u32>,
}

impl Corpus {
    fn with_row<T>(&self, index: usize, make: impl FnOnce(Sample, Option<String>) -> Result<T>) -> Verdict<T> {
        let (text, output) = match self.files.read(index)? {
            Ok(texts) => texts,
            Err(cause) => return Ok(Err(cause)),
        };
        let forms = self.files.forms(index).unwrap_or(&self.forms);
        match forms.parse(&text, output.as_deref()).and_then(|(sample, category)| make(sample, category)) {
            Err(Error::Row(cause)) => Ok(Err(cause)),
            made => Ok(Ok(made?)),
        }
    }

    fn chat(&self) -> Result<&Arc<Chat>> {
        let reason = "the model has no tokenizer.json, so its data must be rows of input_ids and loss_mask";
        self.chat.as_ref().ok_or_else(|| Error::Settings(reason.into()))
    }

    fn check_ids(&self, ids: &[u32]) -> Result<()> {
        let vocabulary = self.vocabulary.unwrap_or(u32::MAX);
        match ids.iter().find(|&&id| id >= vocabulary) {
            Some(id) => reject(format!("its token {id} is outside the target's vocabulary of {vocabulary}")),
            None => Ok(()),
        }
    }

    /// The row with this index, to learn from.
    pub fn row(&self, index: usize) -> Verdict<Usable> {
        self.with_row(index, |sample, _| {
            let most = self.max_length;
            let (mut tokens, length) = match sample {
                Sample::Tokens(ids, Some(mask)) => {
                    let length = ids.len();
                    (Tokens { ids, mask }, length)
                }
                Sample::Tokens(_, None) => return reject("input_ids needs a loss_mask, a list of 0 and 1"),
                Sample::Text(text) => {
                    let (ids, length) = self.chat()?.encode_text_within(&text, most)?;
                    (Tokens { mask: vec![true; ids.len()], ids }, length)
                }
                Sample::Chat { messages, .. } if !messages.iter().any(|message| message["role"] == "assistant") => {
                    return reject("it has no assistant message to learn from; a regenerate node can write one");
                }
                Sample::Chat { messages, tools, variables, is_cut } => {
                    let (mut tokens, length) = self.chat()?.encode_within(&messages, &tools, &variables, most)?;
                    if is_cut && length == tokens.ids.len() {
                        leave_open(&mut tokens, self.chat()?);
                    }
                    (tokens, length)
                }
            };
            tokens.ids.truncate(most);
            tokens.mask.truncate(most);
            self.check_ids(&tokens.ids)?;
            match can_anchor(&tokens.mask).count() {
                0 if length > most => reject(format!("its first {most} tokens hold no reply; raise max_length")),
                0 => reject("it has no two supervised tokens in a row"),
                _ => Ok(Usable { tokens, length }),
            }
        })
    }

    /// The row with this index for a server to answer, with its category. That takes no tokenizer.
    pub(crate) fn conversation(&self, index: usize) -> Verdict<(Conversation, Option<String>)> {
        self.with_row(index, |sample, category| Ok((first_turn(sample)?, category)))
    }

    /// The row with this index, to be answered.
    pub fn prompt(&self, index: usize) -> Verdict<Prompt> {
        self.with_row(index, |sample, category| {
            let prompt = match sample {
                Sample::Tokens(mut ids, mask) => {
                    // Of a row that is supervised throughout, the first token has to do.
                    let reply = mask.and_then(|mask| mask.iter().position(|&is_supervised| is_supervised));
                    ids.truncate(reply.map_or(usize::MAX, |start| start.max(1)));
                    Prompt::of_tokens(ids, category)
                }
                Sample::Text(text) => {
                    Prompt::of_tokens(self.chat()?.encode_text_within(&text, self.max_length)?.0, category)
                }
                chat => Prompt::of_chat(first_turn(chat)?, category, self.chat()?.clone(), self.max_length)?,
            };
            self.check_ids(&prompt.ids)?;
            match prompt.ids.len() {
                0 => reject("its prompt is empty"),
                length if length >= self.max_length => reject(format!(
                    "its prompt has {length} tokens or more, which leaves no room for a reply within max_length {}",
                    self.max_length
                )),
                _ => Ok(prompt),
            }
        })
    }
}
