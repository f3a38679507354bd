//! `data`: rows as the trainer sees them.

pub(crate) mod census;
mod reading;

use std::io::{self, BufWriter, Write};

use census::Census;
use clap::Args;
use dflash_engine::NodeResult;
use dflash_models::chat::{Chat, Tokens};
use dflash_nodes::data::{Corpus, Usable};
use rayon::prelude::*;
pub(crate) use reading::Reading;
use serde_json::json;

use crate::Failure;
use crate::terminal::{Terminal, inert, one_line, takes_colour};

/// Rows are tokenised in parallel this many at a time.
const BATCH: usize = 256;

#[derive(Args)]
pub(crate) struct DataCommand {
    /// A file, a folder, a glob or a Hugging Face dataset id
    #[arg(required = true, value_name = "FILE")]
    data: Vec<String>,
    /// The target: a folder or a Hugging Face id
    #[arg(long)]
    model: String,
    #[command(flatten)]
    reading: Reading,
    /// Read the rows as prompts, as regenerate and eval do
    #[arg(long)]
    prompts: bool,
    /// How many rows to show; all are counted
    #[arg(long, default_value_t = 3)]
    show: usize,
    /// Print a line for each usable row instead: {"row", "input_ids", "loss_mask"}
    #[arg(long)]
    json: bool,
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
        let corpus = crate::with_progress(terminal, |progress| self.reading.open(&self.data, &self.model, progress))?;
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
        let mut shown_rows = 0;
        let count = corpus.files.count();
        for start in (0..count).step_by(BATCH) {
            let rows: Vec<_> = (start..count.min(start + BATCH))
                .into_par_iter()
                .map(|index| census::read(corpus, index, self.prompts))
                .collect();
            for (index, row) in (start..).zip(rows) {
                let origin = || one_line(&corpus.files.origin(index).to_string());
                let usable = match row? {
                    Ok(usable) => usable,
                    Err(cause) => {
                        census.reject(origin(), &cause);
                        terminal.note(&format!("rejected {}: {}", origin(), one_line(&cause)));
                        continue;
                    }
                };
                let Usable { tokens, length } = &usable;
                if self.json {
                    let mask: Vec<_> = tokens.mask.iter().map(|&is| u8::from(is)).collect();
                    writeln!(out, "{}", json!({"row": index + 1, "input_ids": tokens.ids, "loss_mask": mask}))?;
                } else if shown_rows < self.show {
                    writeln!(out, "{} ({length} tokens)\n{}\n", origin(), shown(tokens, corpus.chat.as_deref())?)?;
                    shown_rows += 1;
                }
                census.add(&usable);
            }
            out.flush()?;
        }
        Ok(census)
    }
}
