//! A chat template, rendered as transformers renders it.

use std::borrow::Cow;
use std::io;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind};
use serde_json::{Map, Value, json};

use crate::{Error, Result};

/// The most instructions that one rendering may take; chats of thousands of turns stay far below.
const FUEL: u64 = 20_000_000;
/// The most bytes that it may write, and that a template may have.
const LONGEST_TEXT: usize = 64 << 20;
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
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_fuel(Some(FUEL));
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        super::python::install(&mut environment);
        let refuse = |message: String| minijinja::Error::new(ErrorKind::InvalidOperation, message);
        environment.add_function("raise_exception", move |message: String| Err::<(), _>(refuse(message)));

        environment.add_function("strftime_now", move |format: &str| {
            jiff::fmt::strtime::format(format, &now).map_err(|error| refuse(error.to_string()))
        });
        variables.iter().for_each(|(name, value)| environment.add_global(name.clone(), Serde(value)));
        environment.add_template_owned("chat", without_generation_tags(source))?;
        let mut template = Self { environment, quotes_arguments: false, knows_developer: true };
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
        let variables = minijinja::context! {
            messages => Serde(&messages),
            tools => Serde(tools),
            documents => (),
            add_generation_prompt,
            ..minijinja::Value::from(Serde(variables))
        };
        let template = self.environment.get_template("chat");
        let mut text = Bounded(Vec::new());
        let rendered = template.and_then(|template| template.render_captured_to(variables, &mut text).map(drop));
        rendered.map_err(|error| {
            let cause = match error.kind() {
                ErrorKind::OutOfFuel => format!("it takes over {FUEL} instructions"),
                ErrorKind::WriteFailure => "its text would pass 64 MiB".into(),
                _ => error.detail().map_or(error.to_string(), String::from),
            };
            Error::Row(format!("the chat template refuses it: {cause}"))
        })?;
        Ok(String::from_utf8(text.0).expect("a template writes whole strings"))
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

/// `{% generation %}` only marks text for transformers' own masks, so a block that always runs takes its place.
fn without_generation_tags(source: &str) -> String {
    let rewrite = |piece: &str| match piece.split_once("%}").map(|(tag, _)| tag.trim_matches(['-', '+', ' '])) {
        Some("generation") => piece.replacen("generation", "if true", 1),
        Some("endgeneration") => piece.replacen("endgeneration", "endif", 1),
        _ => piece.to_owned(),
    };
    source.split("{%").map(rewrite).collect::<Vec<_>>().join("{%")
}
