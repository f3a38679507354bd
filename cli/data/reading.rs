//! The flags that decide how rows become tokens, as the loader's parameters do.

use std::path::PathBuf;
use std::sync::Arc;

use clap::Args;
use dflash_engine::NodeResult;
use dflash_models::chat::{Chat, ChatOptions};
use dflash_models::{Progress, Source};
use dflash_nodes::data::{Corpus, Files, Forms};
use serde_json::{Map, Value};

use crate::Failure;

const USUAL_LENGTH: u32 = 4096;

fn pair(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.into(), value.into())).ok_or("write it as KEY=VALUE")
}

#[derive(Args)]
pub(crate) struct Reading {
    /// A Jinja file in place of the model's chat template
    #[arg(long, value_name = "FILE")]
    pub(crate) chat_template: Option<PathBuf>,
    /// A variable for the template, as in enable_thinking=false
    #[arg(long, value_name = "K=V", value_parser = pair)]
    template_option: Vec<(String, String)>,
    /// The rows' own name for a field, as in prompt=query
    #[arg(long, value_name = "USUAL=OWN", value_parser = pair)]
    field: Vec<(String, String)>,
    /// The usual name for a role of the rows' own, as in customer=user
    #[arg(long, value_name = "OWN=USUAL", value_parser = pair)]
    role: Vec<(String, String)>,
    /// Longer rows are cut to this many tokens, and longer prompts rejected. By default 4096, and for init what suits the machine
    #[arg(long, value_parser = clap::value_parser!(u32).range(2..=1 << 20))]
    pub(crate) max_length: Option<u32>,
}

impl Reading {
    pub(crate) fn forms(&self) -> Result<Forms, Failure> {
        let forms = Forms { fields: self.field.iter().cloned().collect(), roles: self.role.iter().cloned().collect() };
        forms.faults().pop().map_or(Ok(forms), |(_, fault)| Err(Failure::Usage(fault)))
    }

    pub(crate) fn variables(&self) -> Map<String, Value> {
        let value = |text: &String| {
            let spelt = text.to_lowercase().parse().ok();
            spelt.filter(|value: &Value| value.is_boolean() || value.is_number()).unwrap_or(text.as_str().into())
        };
        self.template_option.iter().map(|(key, text)| (key.clone(), value(text))).collect()
    }

    /// The rows alone, with no tokenizer.
    pub(crate) fn index(&self, data: &[String], progress: &Progress) -> Result<Corpus, Failure> {
        let forms = self.forms()?;
        let files = Files::index(data, &forms, progress).map_err(|error| Failure::Other(error.into()))?;
        Ok(Corpus {
            files,
            forms,
            chat: None,
            max_length: self.max_length.unwrap_or(USUAL_LENGTH) as usize,
            vocabulary: None,
        })
    }

    /// Gives them a model's.
    pub(crate) fn tokenise(&self, corpus: &mut Corpus, model: &str, progress: &Progress) -> NodeResult {
        let source = Source::new(model)?.with_progress(progress.clone());
        let options = ChatOptions { template: self.chat_template.clone(), variables: self.variables(), now: None };
        corpus.chat = Chat::load(&source, &options)?.map(Arc::new);
        let config: Value = source.json("config.json")?.unwrap_or_default();
        corpus.vocabulary =
            [&config["text_config"], &config].into_iter().find_map(|part| part["vocab_size"].as_u64()?.try_into().ok());
        Ok(())
    }

    pub(crate) fn open(&self, data: &[String], model: &str, progress: &Progress) -> Result<Corpus, Failure> {
        let mut corpus = self.index(data, progress)?;
        self.tokenise(&mut corpus, model, progress)?;
        Ok(corpus)
    }
}
