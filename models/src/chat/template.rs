//! A chat template, rendered as transformers renders it.

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind};
use serde_json::{Map, Value};

use crate::{Error, Result};

/// The most instructions that one rendering may take; chats of thousands of turns stay far below.
const FUEL: u64 = 20_000_000;

/// A compiled template with the variables that every rendering gets.
pub struct Template {
    environment: Environment<'static>,
}

impl Template {
    /// Compiles `source`. `variables` are the special tokens, such as `bos_token`, and any options.
    pub fn new(source: &str, variables: &Map<String, Value>) -> Result<Self, minijinja::Error> {
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_fuel(Some(FUEL));
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", super::python::tojson);
        let refuse = |message: String| minijinja::Error::new(ErrorKind::InvalidOperation, message);
        environment.add_function("raise_exception", move |message: String| Err::<(), _>(refuse(message)));
        // One date for the whole run, so that a row's tokens do not change at midnight.
        let now = jiff::ZonedDateTime::now();
        environment.add_function("strftime_now", move |format: &str| {
            jiff::fmt::strtime::format(format, &now).map_err(|error| refuse(error.to_string()))
        });
        variables.iter().for_each(|(name, value)| environment.add_global(name.clone(), Serde(value)));
        environment.add_template_owned("chat", without_generation_tags(source))?;
        Ok(Self { environment })
    }

    /// The chat's text, with the header of a further reply if `add_generation_prompt` is set.
    pub fn render(&self, messages: &[Value], tools: &Value, add_generation_prompt: bool) -> Result<String> {
        let variables = minijinja::context! {
            messages => Serde(messages),
            tools => Serde(tools),
            documents => (),
            add_generation_prompt,
        };
        let text = self.environment.get_template("chat").and_then(|template| template.render(variables));
        text.map_err(|error| {
            Error::Row(format!(
                "the chat template refuses it: {}",
                error.detail().map_or(error.to_string(), String::from)
            ))
        })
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
