//! A chat template, rendered as transformers renders it.

use std::borrow::Cow;
use std::io;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind};
use serde_json::{Map, Value, json};

use super::growth::{self, LONGEST_TEXT};
use crate::{Error, Result};

/// The most instructions that one rendering may take; chats of thousands of turns stay far below.
const FUEL: u64 = 20_000_000;
/// The most bytes that a template may have.
const LONGEST_SOURCE: usize = 1 << 20;

/// A compiled template with the variables that every rendering gets.
pub struct Template {
    environment: Environment<'static>,
    /// Whether it takes a call's arguments only as JSON text, as DeepSeek's does.
    quotes_arguments: bool,
    /// Whether it has a role `developer`. Otherwise such a message is a system message.
    knows_developer: bool,
}

impl Template {
    /// Compiles `source`. `variables` are the special tokens, such as `bos_token`, and any options.
    /// `now` stands still, so that a row's tokens do not change at midnight.
    pub fn new(
        source: &str,
        variables: &Map<String, Value>,
        now: jiff::ZonedDateTime,
    ) -> Result<Self, minijinja::Error> {
        if source.len() > LONGEST_SOURCE {
            return Err(minijinja::Error::new(ErrorKind::InvalidOperation, "a chat template has at most 1 MiB"));
        }
        let mut environment = Environment::new();
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?;
        environment.set_syntax(syntax.clone());
        growth::install(&mut environment);
        super::markup::install(&mut environment);
        environment.set_fuel(Some(FUEL));
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        super::python::install(&mut environment);
        let refuse = |message: String| minijinja::Error::new(ErrorKind::InvalidOperation, message);
        environment.add_function("raise_exception", move |message: String| Err::<(), _>(refuse(message)));

        environment.add_function("strftime_now", move |format: &str| {
            jiff::fmt::strtime::format(format, &now).map_err(|error| refuse(error.to_string()))
        });
        variables.iter().for_each(|(name, value)| environment.add_global(name.clone(), Serde(value)));
        environment.add_template_owned("chat", super::rewrite::rewritten(source, syntax))?;
        let mut template = Self { environment, quotes_arguments: false, knows_developer: true };
        // Every row would take as long to fail.
        let greeting = template.attempt(&calling()[..1], &Value::Null, true, &Map::new());
        if let Some(limit) = greeting.as_ref().err().and_then(limit_passed) {
            return Err(minijinja::Error::new(ErrorKind::InvalidOperation, limit));
        }
        let refuses_call = |template: &Self| template.render(&calling(), &Value::Null, false).is_err();
        template.quotes_arguments = refuses_call(&template);
        template.quotes_arguments &= !refuses_call(&template);
        let briefed = [json!({"role": "developer", "content": "PROBE"}), json!({"role": "user", "content": "?"})];
        template.knows_developer = source.contains("developer")
            && template.render(&briefed, &Value::Null, true).is_ok_and(|text| text.contains("PROBE"));
        Ok(template)
    }

    /// The chat's text, with the header of a further reply if `add_generation_prompt` is set.
    pub fn render(&self, messages: &[Value], tools: &Value, add_generation_prompt: bool) -> Result<String> {
        self.render_with(messages, tools, add_generation_prompt, &Map::new())
    }

    /// The same with further variables, which go before the template's own.
    pub(super) fn render_with(
        &self,
        messages: &[Value],
        tools: &Value,
        add_generation_prompt: bool,
        variables: &Map<String, Value>,
    ) -> Result<String> {
        let mut messages = Cow::Borrowed(messages);
        for index in (0..messages.len()).filter(|_| !self.knows_developer) {
            if messages[index]["role"] == "developer" {
                messages.to_mut()[index]["role"] = "system".into();
            }
        }
        for message in if self.quotes_arguments { &mut messages.to_mut()[..] } else { &mut [] } {
            let calls = message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten();
            for arguments in
                calls.filter_map(|call| call.pointer_mut("/function/arguments")).filter(|value| !value.is_string())
            {
                *arguments = super::python::dumps(arguments).into();
            }
        }
        let is_object = |message: &Value| message["content"].is_object();
        let mut rendered = self.attempt(&messages, tools, add_generation_prompt, variables);
        // Many templates can take a tool's result only as text.
        if rendered.is_err() && messages.iter().any(is_object) {
            let results = messages.to_mut().iter_mut().filter(|message| is_object(message));
            results.for_each(|message| message["content"] = message["content"].to_string().into());
            rendered = self.attempt(&messages, tools, add_generation_prompt, variables);
        }
        rendered.map_err(|error| {
            let cause = limit_passed(&error).unwrap_or_else(|| error.detail().map_or(error.to_string(), String::from));
            Error::Row(format!("the chat template refuses it: {cause}"))
        })
    }

    fn attempt(
        &self,
        messages: &[Value],
        tools: &Value,
        add_generation_prompt: bool,
        variables: &Map<String, Value>,
    ) -> Result<String, minijinja::Error> {
        let variables = minijinja::context! {
            messages => Serde(messages),
            tools => Serde(tools),
            documents => (),
            add_generation_prompt,
            ..minijinja::Value::from(Serde(variables))
        };
        let mut text = Bounded(Vec::new());
        self.environment.get_template("chat")?.render_captured_to(variables, &mut text)?;
        Ok(String::from_utf8(text.0).expect("a template writes whole strings"))
    }
}

fn limit_passed(error: &minijinja::Error) -> Option<String> {
    match error.kind() {
        ErrorKind::OutOfFuel => Some(format!("it takes over {FUEL} instructions")),
        ErrorKind::WriteFailure => Some("its text would pass 64 MiB, or a list a million entries".into()),
        _ => None,
    }
}

/// A chat that ends in a tool call, whose argument is `PROBE`.
pub(super) fn calling() -> [Value; 2] {
    let call = json!({"id": "call00000", "type": "function", "function": {"name": "f", "arguments": {"x": "PROBE"}}});
    [json!({"role": "user", "content": "?"}), json!({"role": "assistant", "content": "", "tool_calls": [call]})]
}

struct Bounded(Vec<u8>);

impl io::Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > LONGEST_TEXT {
            Err(io::ErrorKind::FileTooLarge.into())
        } else {
            self.0.write(bytes)
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
