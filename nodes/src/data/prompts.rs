//! A row as something for the target to answer, turn by turn.

use std::sync::Arc;

use dflash_models::Result;
use dflash_models::chat::Chat;
use serde_json::Value;

use super::Conversation;

/// What the target is to answer next.
#[derive(Clone)]
pub struct Prompt {
    /// All that comes before the reply.
    pub ids: Vec<u32>,
    /// The row's `category`.
    pub category: Option<String>,
    /// With its tokenizer, and the length past which a prompt's ids are of no interest.
    turns: Option<(Conversation, Arc<Chat>, usize)>,
}

impl Prompt {
    pub(crate) fn of_tokens(ids: Vec<u32>, category: Option<String>) -> Self {
        Self { ids, category, turns: None }
    }

    pub(super) fn of_chat(turn: Conversation, category: Option<String>, chat: Arc<Chat>, most: usize) -> Result<Self> {
        let ids = chat.encode_prompt_within(&turn.past, &turn.tools, &turn.variables, most)?;
        Ok(Self { ids, category, turns: Some((turn, chat, most)) })
    }

    /// `None` for a row of text or of tokens.
    pub(crate) fn conversation(&self) -> Option<&Conversation> {
        self.turns.as_ref().map(|(conversation, ..)| conversation)
    }

    /// The row's next turn, if it has one, after the target has given this reply. A reply that was cut inside its
    /// reasoning has no answer to go on from.
    pub fn after(&self, reply: &[u32]) -> Result<Option<Self>> {
        let Some((_, chat, _)) = &self.turns else { return Ok(None) };
        let has_answer = !chat.ends_in_reasoning(&self.ids, reply)?;
        self.after_message(has_answer.then(|| chat.message(reply)).transpose()?)
    }

    /// The same for a reply that is a message already.
    pub(crate) fn after_message(&self, reply: Option<Value>) -> Result<Option<Self>> {
        let Some((turn, chat, most)) = &self.turns else { return Ok(None) };
        turn.after(reply).map(|next| Self::of_chat(next, self.category.clone(), chat.clone(), *most)).transpose()
    }
}
