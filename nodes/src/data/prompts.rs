//! A row as something for the target to answer, turn by turn.

use std::sync::Arc;

use dflash_models::Result;
use dflash_models::chat::Chat;
use serde_json::{Map, Value};

use super::reject;

/// The part of a chat that is settled, and the part that the row has after it.
#[derive(Clone)]
struct Conversation {
    chat: Arc<Chat>,
    tools: Value,
    variables: Map<String, Value>,
    past: Vec<Value>,
    ahead: Vec<Value>,
    /// The row's own reply to the present turn, if tools' results follow it. They fit no other.
    logged: Vec<Value>,
}

impl Conversation {
    /// Goes on to where the target speaks next.
    fn advance(&mut self) -> bool {
        let role = |index: usize| self.ahead.get(index).and_then(|message| message["role"].as_str());
        let last_reply = self.ahead.iter().rposition(|message| message["role"] == "assistant");
        let asks = |index: usize| match [0, 1].map(|later| role(index + later)) {
            [Some("user" | "tool"), Some("assistant")] => true,
            // Where the row has replies of its own, user messages that follow each other are one turn.
            [Some("user"), Some("user")] => last_reply.is_none_or(|reply| reply < index),
            [own, next] => matches!(own, Some("user" | "tool")) && next.is_none(),
        };
        let Some(last) = (0..self.ahead.len()).find(|&index| asks(index)) else { return false };
        self.past.extend(self.ahead.drain(..=last));
        let replies = self.ahead.iter().take_while(|message| message["role"] == "assistant").count();
        self.logged = self.ahead.drain(..replies).collect();
        if self.ahead.first().is_none_or(|next| next["role"] != "tool") {
            self.logged.clear();
        }
        true
    }
}

/// What the target is to answer next.
#[derive(Clone)]
pub struct Prompt {
    /// All that comes before the reply.
    pub ids: Vec<u32>,
    /// The row's `category`.
    pub category: Option<String>,
    conversation: Option<Conversation>,
}

impl Prompt {
    pub(crate) fn of_tokens(ids: Vec<u32>, category: Option<String>) -> Self {
        Self { ids, category, conversation: None }
    }

    pub(super) fn of_chat(
        ahead: Vec<Value>,
        tools: Value,
        variables: Map<String, Value>,
        category: Option<String>,
        chat: Arc<Chat>,
    ) -> Result<Self> {
        let first = Self::at_next_turn(
            Conversation { chat, tools, variables, past: Vec::new(), ahead, logged: Vec::new() },
            category,
        )?;
        first.map_or_else(|| reject("it has no user message to answer"), Ok)
    }

    fn at_next_turn(mut conversation: Conversation, category: Option<String>) -> Result<Option<Self>> {
        if !conversation.advance() {
            return Ok(None);
        }
        let ids =
            conversation.chat.encode_prompt_with(&conversation.past, &conversation.tools, &conversation.variables)?;
        Ok(Some(Self { ids, category, conversation: Some(conversation) }))
    }

    /// The row's next turn, if it has one, after the target has given this reply. A reply that was cut inside its
    /// reasoning has no answer to go on from.
    pub fn after(&self, reply: &[u32]) -> Result<Option<Self>> {
        let Some(mut conversation) = self.conversation.clone() else { return Ok(None) };
        if !conversation.logged.is_empty() {
            conversation.past.append(&mut conversation.logged);
        } else if conversation.chat.ends_in_reasoning(&self.ids, reply)? {
            return Ok(None);
        } else {
            conversation.past.push(conversation.chat.message(reply)?);
        }
        Self::at_next_turn(conversation, self.category.clone())
    }
}
