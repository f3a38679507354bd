//! Holds the user's data against the first pipeline, and writes into that how to read it.

use dflash_models::chat::Tokens;
use dflash_nodes::data::{DataError, Usable};
use rayon::prelude::*;
use serde_json::{Value, json};

use super::{InitCommand, literal};
use crate::Failure;
use crate::data::census::{self, Census};
use crate::terminal::{Terminal, one_line};

/// So many rows from all over the data are read.
const SAMPLED: usize = 2000;
/// As in a run, data is refused when its rejected rows pass both this many and one in so many.
const TOLERATED: usize = 10;
const TOLERATED_ONE_IN: usize = 20;

/// Text in which nothing is a variable.
fn inert(value: Value) -> Value {
    match value {
        Value::String(text) => text.replace("${", "$${").into(),
        Value::Object(map) => map.into_iter().map(|(key, value)| (key, inert(value))).collect(),
        value => value,
    }
}

impl InitCommand {
    /// Gives the flags to the loaders that read the user's rows.
    pub(super) fn pass_on_reading(&self, pipeline: &mut Value) -> Result<(), Failure> {
        let mut options = self.reading.variables();
        options.shift_remove("enable_thinking").into_iter().for_each(|is| pipeline["vars"]["thinking"] = is);
        self.reading.max_length.into_iter().for_each(|length| pipeline["vars"]["max_length"] = length.into());
        let mut given = inert(json!(self.reading.forms()?));
        given["template_options"] = inert(options.into());
        given["template_options"]["enable_thinking"] = "${thinking}".into();
        given["chat_template"] =
            json!(self.reading.chat_template.as_ref().map(|path| literal(&path.to_string_lossy())));
        for loader in if self.keep_replies { &["loader", "held-out"][..] } else { &["prompts"] } {
            let settings =
                given.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null() && **value != json!({}));
            settings.for_each(|(key, value)| pipeline["nodes"][loader]["params"][key] = value.clone());
        }
        Ok(())
    }

    /// Refuses data that the pipeline's run would, and returns the number of its rows.
    pub(super) fn check_data(&self, pipeline: &Value, terminal: &Terminal) -> Result<usize, Failure> {
        let variables = &pipeline["vars"];
        let corpus = crate::with_progress(terminal, |progress| {
            let mut corpus = self.reading.index(&self.data, progress)?;
            let model = self.model.as_deref().or(variables["model"].as_str()).unwrap_or_default();
            match self.reading.tokenise(&mut corpus, model, progress) {
                Err(error) if self.model.is_some() => return Err(error.into()),
                Err(error) => terminal.note(&error.to_string()),
                Ok(()) => {}
            }
            corpus.max_length = variables["max_length"].as_u64().unwrap_or_default() as usize;
            Ok::<_, Failure>(corpus)
        })?;
        let count = corpus.files.count();
        let sampled = (0..count).into_par_iter().step_by(count.div_ceil(SAMPLED));
        let mut census = Census::default();
        for (index, row) in
            sampled.map(|index| (index, census::read(&corpus, index, !self.keep_replies))).collect::<Vec<_>>()
        {
            match row {
                Ok(Ok(usable)) => census.add(&usable),
                Ok(Err(cause)) => census.reject(one_line(&corpus.files.origin(index).to_string()), &cause),
                // Its form is right, and no more can be told.
                Err(DataError::Model(_)) if corpus.chat.is_none() => {
                    census.add(&Usable { tokens: Tokens { ids: vec![], mask: vec![] }, length: 0 })
                }
                Err(error) => return Err(Failure::Other(error.into())),
            }
        }
        let read = census.usable() + census.rejected();
        let found = format!("{} of the {read} rows read are usable", census.usable());
        if census.usable() == 0 || census.rejected() > TOLERATED.max(read / TOLERATED_ONE_IN) {
            return Err(Failure::Other(format!("only {found}, so nothing was written{}", census.causes()).into()));
        }
        let unsure = if corpus.chat.is_none() { ", as far as can be told without a tokenizer" } else { "" };
        terminal.note(&format!("The data has {count} rows; {found}{unsure}{}", census.causes()));
        Ok(count)
    }
}
