//! A chat that is answered turn by turn, here or by a server.

use serde_json::{Map, Value};

/// The part of a chat that is settled, and the part that the row has after it.
#[derive(Clone)]
pub(crate) struct Conversation {
    pub(crate) tools: Value,
    pub(crate) variables: Map<String, Value>,
    /// Up to where the target speaks next.
    pub(crate) past: Vec<Value>,
    ahead: Vec<Value>,
    /// The row's own reply to the present turn, if tools' results follow it. They fit no other.
    logged: Vec<Value>,
}

impl Conversation {
    /// At its first turn; `None` if nothing in it asks for a reply.
    pub(super) fn new(ahead: Vec<Value>, tools: Value, variables: Map<String, Value>) -> Option<Self> {
        Self { tools, variables, past: Vec::new(), ahead, logged: Vec::new() }.advanced()
    }

    /// At its next turn, if it has one. `reply` is `None` for one that was cut short before its answer.
    pub(crate) fn after(&self, reply: Option<Value>) -> Option<Self> {
        let mut next = self.clone();
        if next.logged.is_empty() {
            next.past.push(reply?);
        }
        next.past.append(&mut next.logged);
        next.advanced()
    }

    fn advanced(mut self) -> Option<Self> {
        let role = |index: usize| self.ahead.get(index).and_then(|message| message["role"].as_str());
        let last_reply = self.ahead.iter().rposition(|message| message["role"] == "assistant");
        let asks = |index: usize| match [0, 1].map(|later| role(index + later)) {
            [Some("user" | "tool"), Some("assistant")] => true,
            // Where the row has replies of its own, user messages that follow each other are one turn.
            [Some("user"), Some("user")] => last_reply.is_none_or(|reply| reply < index),
            [own, next] => matches!(own, Some("user" | "tool")) && next.is_none(),
        };
        let last = (0..self.ahead.len()).find(|&index| asks(index))?;
        self.past.extend(self.ahead.drain(..=last));
        let replies = self.ahead.iter().take_while(|message| message["role"] == "assistant").count();
        self.logged = self.ahead.drain(..replies).collect();
        if self.ahead.first().is_none_or(|next| next["role"] != "tool") {
            self.logged.clear();
        }
        Some(self)
    }
}
