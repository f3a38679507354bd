//! `init`: a first pipeline file that suits a model and this machine.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use clap::Args;
use dflash_engine::{Pipeline, Registry};
use dflash_kernels::GpuModel;
use dflash_models::Source;
use dflash_models::target::ModelSpec;
use serde_json::{Value, json};

use crate::Failure;
use crate::terminal::Terminal;

const FIRST_RUN: &str = include_str!("../pipelines/dflash.yaml");
const SAMPLE: &str = include_str!("../pipelines/data/sample.jsonl");
/// A GPU gets the paper's sizes, for the user's own data.
const PAPER: [(&str, &str); 10] = [
    ("max_length", "4096"),
    ("max_new_tokens", "2048"),
    ("holdout", "64"),
    ("batch_size", "32"),
    ("layers", "5"),
    ("block_size", "16"),
    ("anchors", "512"),
    ("lr", "6.0e-4"),
    ("eval_tokens", "512"),
    ("steps", "null"),
];

#[derive(Args)]
pub(crate) struct InitCommand {
    /// Where to write dflash.yaml
    #[arg(default_value = ".")]
    dir: PathBuf,
    /// The target: a folder or a Hugging Face id. By default a small one
    #[arg(long)]
    model: Option<String>,
    /// The prompts: a file, a folder, a glob or a Hugging Face dataset id. By default 40 samples, written beside it
    #[arg(long, value_name = "FILE")]
    data: Option<String>,
    /// Suit these cards, as in 4xH100, and not this machine's
    #[arg(long, value_name = "NxMODEL", value_parser = crate::plan::parse_gpus)]
    gpus: Option<(usize, GpuModel)>,
}

/// Gives a variable of the file another value.
fn set(text: &mut String, name: &str, value: &str) {
    let start = text.find(&format!("\n  {name}: ")).expect("the first pipeline has that variable") + name.len() + 5;
    let end = start + text[start..].find(" #").into_iter().chain(text[start..].find('\n')).min().unwrap_or(0);
    text.replace_range(start..end, value);
}

/// A name as YAML that means the same from any working directory, and in which nothing is a variable.
fn quoted(name: &str) -> String {
    let is_local = Path::new(name).exists() || name.contains(['*', '?']) && !name.contains("://");
    let path = std::path::absolute(name).ok().filter(|_| is_local);
    json!(path.map_or(name.into(), |path| path.display().to_string()).replace("${", "$${")).to_string()
}

fn create(path: &Path, text: &str) -> Result<(), Failure> {
    let made = path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| File::create_new(path));
    made.and_then(|mut file| file.write_all(text.as_bytes())).map_err(Failure::writing(path))
}

impl InitCommand {
    pub(crate) fn execute(&self, registry: &Registry, terminal: &Terminal) -> Result<(), Failure> {
        let (path, sample) = (self.dir.join("dflash.yaml"), self.dir.join("data/sample.jsonl"));
        let writes_sample = self.data.is_none() && fs::read_to_string(&sample).map_or(true, |text| text != SAMPLE);
        if let Some(taken) = [&path].into_iter().chain(writes_sample.then_some(&sample)).find(|path| path.exists()) {
            return Err(Failure::Other(
                format!("{} is there already; move it, or name another folder", taken.display()).into(),
            ));
        }
        let cards = self.gpus.map_or_else(|| dflash_kernels::cuda::gpu_count().unwrap_or(0), |(count, _)| count);
        let mut text = FIRST_RUN.to_owned();
        if let Some(model) = &self.model {
            ModelSpec::load(&Source::new(model)?)?;
            set(&mut text, "model", &quoted(model));
        }
        if let Some(data) = &self.data {
            set(&mut text, "data", &quoted(data));
            set(&mut text, "steps", "null");
            set(&mut text, "architecture", "dflash2");
            set(&mut text, "weighting", "dpace");
            text =
                text.lines().filter(|line| !line.starts_with("# The sample")).map(|line| format!("{line}\n")).collect();
            PAPER.iter().filter(|_| cards > 0).for_each(|(name, value)| set(&mut text, name, value));
        }
        let text = self.place(text, cards, registry, terminal)?;
        if writes_sample {
            create(&sample, SAMPLE)?;
        }
        create(&path, &text)?;
        let shown = path.display().to_string();
        let word = shlex::try_quote(shown.trim_start_matches("./")).unwrap_or_default();
        terminal.result(&format!("Wrote {shown}. Next:\n  dflash-flow plan {word}\n  dflash-flow run {word}"));
        Ok(())
    }

    /// Spreads the nodes over the cards: sharing each if they fit, else apart, and in FP8 only if they must be.
    fn place(&self, text: String, cards: usize, registry: &Registry, terminal: &Terminal) -> Result<String, Failure> {
        if cards == 0 || self.model.is_none() {
            return Ok(text);
        }
        let names =
            |cards: std::ops::Range<usize>| Value::from_iter(cards.map(|card| format!("cuda:{card}"))).to_string();
        let splits = [Some((0..cards, 0..cards)), (cards > 1).then_some((0..cards / 2, cards / 2..cards))];
        for (precision, (targets, drafters)) in
            ["auto", "fp8"].into_iter().flat_map(|p| splits.clone().into_iter().flatten().map(move |s| (p, s)))
        {
            let mut placed = text.clone();
            set(&mut placed, "precision", precision);
            // In the order of the file: regenerate, target, drafter. The evaluation stays on one card.
            for cards in [0..cards, targets, drafters].into_iter().filter(|_| cards > 1) {
                placed = placed.replacen("[\"${device}\"]", &names(cards), 1);
            }
            // Memory is planned for the longest rows, so the data need not be read.
            let timing = ["nodes.prompts.params.synthetic=2".into()];
            let pipeline = Pipeline::parse(&placed, Path::new(""), &timing, registry)?;
            if crate::plan::stages(&pipeline, self.gpus).is_ok_and(|stages| stages.iter().all(crate::plan::Stage::fits))
            {
                return Ok(placed);
            }
        }
        terminal
            .note("No arrangement that was tried fits these cards; `dflash-flow plan` shows what takes the memory.");
        Ok(text)
    }
}
