//! `data`: rows as the trainer sees them.

use std::collections::BTreeMap;
use std::io::{self, BufWriter, Write};
use std::path::PathBuf;
use std::sync::Arc;

use clap::Args;
use dflash_engine::NodeResult;
use dflash_models::chat::{Chat, ChatOptions, Tokens};
use dflash_models::{Progress, Source};
use dflash_nodes::data::{Corpus, Files, Forms, Usable};
use rayon::prelude::*;
use serde_json::{Value, json};

use crate::Failure;
use crate::terminal::{Terminal, inert, one_line, takes_colour};

/// Rows are tokenised in parallel this many at a time.
const BATCH: usize = 256;

fn pair(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.into(), value.into())).ok_or("write it as KEY=VALUE")
}

/// The loader's parameters that decide how rows become tokens.
#[derive(Args)]
pub(crate) struct Reading {
    /// The target: a folder or a Hugging Face id
    #[arg(long)]
    pub(crate) model: String,
    /// A Jinja file in place of the model's chat template
    #[arg(long, value_name = "FILE")]
    chat_template: Option<PathBuf>,
    /// A variable for the template, as in enable_thinking=false
    #[arg(long, value_name = "K=V", value_parser = pair)]
    template_option: Vec<(String, String)>,
    /// The rows' own name for a field, as in prompt=query
    #[arg(long, value_name = "USUAL=OWN", value_parser = pair)]
    field: Vec<(String, String)>,
    /// The usual name for a role of the rows' own, as in customer=user
    #[arg(long, value_name = "OWN=USUAL", value_parser = pair)]
    role: Vec<(String, String)>,
    /// Longer rows are cut to this many tokens, and longer prompts rejected
    #[arg(long, default_value_t = 4096, value_parser = clap::value_parser!(u32).range(2..=1 << 20))]
    max_length: u32,
}

impl Reading {
    pub(crate) fn open(&self, data: &[String], progress: &Progress) -> Result<Corpus, Failure> {
        let forms = Forms { fields: self.field.iter().cloned().collect(), roles: self.role.iter().cloned().collect() };
        if let Some((_, fault)) = forms.faults().pop() {
            return Err(Failure::Usage(fault));
        }
        let value = |text: &String| {
            text.to_lowercase()
                .parse()
                .ok()
                .filter(|v: &Value| v.is_boolean() || v.is_number())
                .unwrap_or(text.as_str().into())
        };
        let variables = self.template_option.iter().map(|(key, text)| (key.clone(), value(text))).collect();
        let open = || -> NodeResult<_> {
            let files = Files::index(data, &forms, progress)?;
            let source = Source::new(&self.model)?.with_progress(progress.clone());
            let chat =
                Chat::load(&source, &ChatOptions { template: self.chat_template.clone(), variables, now: None })?;
            let config: Value = source.json("config.json")?.unwrap_or_default();
            let vocabulary = [&config["text_config"], &config]
                .into_iter()
                .find_map(|part| part["vocab_size"].as_u64()?.try_into().ok());
            Ok(Corpus { files, forms, chat: chat.map(Arc::new), max_length: self.max_length as usize, vocabulary })
        };
        Ok(open()?)
    }
}

#[derive(Args)]
pub(crate) struct DataCommand {
    /// A file, a folder, a glob or a Hugging Face dataset id
    #[arg(required = true, value_name = "FILE")]
    data: Vec<String>,
    #[command(flatten)]
    reading: Reading,
    /// How many rows to show; all are counted
    #[arg(long, default_value_t = 3)]
    show: usize,
    /// Print a line for each usable row instead: {"row", "input_ids", "loss_mask"}
    #[arg(long)]
    json: bool,
}

#[derive(Default)]
struct Census {
    /// How many usable rows have each length, before any cut.
    lengths: BTreeMap<usize, usize>,
    tokens: usize,
    supervised: usize,
    rejected: usize,
}

impl Census {
    fn usable(&self) -> usize {
        self.lengths.values().sum()
    }

    fn describe(&self, max_length: usize) -> String {
        let usable = self.usable();
        let cut = self.lengths.range(max_length + 1..).map(|(_, rows)| rows).sum::<usize>();
        let quantile = |percent: usize| {
            let mut seen = self.lengths.iter().scan(0, |sum, (length, rows)| Some((length, *sum += rows, *sum)));
            seen.find(|(.., sum)| sum * 100 >= usable * percent).map_or(0, |(length, ..)| *length)
        };
        format!(
            "{} rows: {usable} usable, {} rejected, {cut} truncated to {max_length} tokens\n{} tokens, of which {} \
             ({:.0}%) are supervised\nlengths: shortest {}, median {}, 90% up to {}, 99% up to {}, longest {}",
            usable + self.rejected,
            self.rejected,
            self.tokens,
            self.supervised,
            100.0 * self.supervised as f64 / self.tokens.max(1) as f64,
            quantile(0),
            quantile(50),
            quantile(90),
            quantile(99),
            quantile(100),
        )
    }
}

/// The row's text, with what is supervised in green, or without colour in ⟦these⟧.
fn shown(Tokens { ids, mask }: &Tokens, chat: Option<&Chat>) -> NodeResult<String> {
    let (open, close) = if takes_colour(&io::stdout()) { ("\x1b[32m", "\x1b[0m") } else { ("⟦", "⟧") };
    let mut text = String::new();
    let mut rest = &ids[..];
    for run in mask.chunk_by(|a, b| a == b) {
        let ids = rest.split_off(..run.len()).unwrap_or_default();
        let piece = inert(&chat.map_or_else(|| Ok(format!("{ids:?}")), |chat| chat.decode(ids))?);
        text += &if run[0] { format!("{open}{piece}{close}") } else { piece };
    }
    Ok(text)
}

impl DataCommand {
    pub(crate) fn execute(&self, terminal: &Terminal) -> Result<(), Failure> {
        let corpus = crate::with_progress(terminal, |progress| self.reading.open(&self.data, progress))?;
        let census = match self.print(&corpus, terminal) {
            // As in `dflash-flow data ... | head`.
            Err(error)
                if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) =>
            {
                return Ok(());
            }
            census => census?,
        };
        let text = census.describe(corpus.max_length);
        if self.json {
            terminal.note(&text)
        } else {
            terminal.result(&text)
        }
        if census.usable() == 0 { Err(Failure::Other("no row is usable".into())) } else { Ok(()) }
    }

    fn print(&self, corpus: &Corpus, terminal: &Terminal) -> NodeResult<Census> {
        let mut out = BufWriter::new(io::stdout());
        let mut census = Census::default();
        let count = corpus.files.count();
        for start in (0..count).step_by(BATCH) {
            let rows: Vec<_> =
                (start..count.min(start + BATCH)).into_par_iter().map(|index| corpus.row(index)).collect();
            for (index, row) in (start..).zip(rows) {
                let origin = || one_line(&corpus.files.origin(index).to_string());
                let Usable { tokens, length } = match row? {
                    Ok(usable) => usable,
                    Err(cause) => {
                        census.rejected += 1;
                        terminal.note(&format!("rejected {}: {}", origin(), one_line(&cause)));
                        continue;
                    }
                };
                if self.json {
                    let mask: Vec<_> = tokens.mask.iter().map(|&is| u8::from(is)).collect();
                    writeln!(out, "{}", json!({"row": index + 1, "input_ids": tokens.ids, "loss_mask": mask}))?;
                } else if index - census.rejected < self.show {
                    writeln!(out, "{} ({length} tokens)\n{}\n", origin(), shown(&tokens, corpus.chat.as_deref())?)?;
                }
                *census.lengths.entry(length).or_default() += 1;
                census.tokens += tokens.ids.len();
                census.supervised += tokens.mask.iter().filter(|&&is| is).count();
            }
            out.flush()?;
        }
        Ok(census)
    }
}
