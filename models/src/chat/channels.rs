//! Replies that consist of several messages, each in a channel: reasoning first, and then the answer.

use serde_json::{Value, json};

use super::Template;

/// How a template writes such a reply.
pub(super) struct Channels {
    /// The text from the reasoning's end to the answer's start.
    between: String,
    /// What opens the answer.
    answer_header: String,
}

impl Channels {
    /// `None` unless the template closes reasoning with one of the `terminators`, as it does a turn.
    pub(super) fn probe(template: &Template, terminators: &[String]) -> Option<Self> {
        let render = |chat: &[Value], is_prompt| template.render(chat, &Value::Null, is_prompt).ok();
        let user = json!({"role": "user", "content": "?"});
        let reasoned =
            render(&[user.clone(), json!({"role": "assistant", "thinking": "PROBE", "content": "ANSWER"})], false)?;
        let between = reasoned.split_once("PROBE")?.1.split_once("ANSWER")?.0.to_owned();
        let direct = render(&[user.clone(), json!({"role": "assistant", "content": "ANSWER"})], false)?;
        let answer_header = direct.strip_prefix(&render(&[user], true)?)?.split_once("ANSWER")?.0.to_owned();
        terminators.iter().any(|end| between.contains(end)).then_some(Self { between, answer_header })
    }

    /// Whether a reply goes on after this token.
    pub(super) fn go_on_after(&self, token: &str) -> bool {
        self.between.contains(token)
    }

    /// The answer in a reply. One that was cut short in its reasoning has none.
    pub(super) fn answer<'a>(&self, reply: &'a str) -> &'a str {
        reply.rsplit_once(&self.answer_header).map_or("", |(_, answer)| answer)
    }
}
