//! `init`: a first pipeline file that suits a model and this machine.

mod data;
mod layout;
mod recipe;

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use clap::Args;
use dflash_engine::{Registry, from_yaml, to_yaml};
use dflash_kernels::GpuModel;
use dflash_models::Source;
use dflash_models::target::ModelSpec;
use serde_json::{Value, json};

use crate::Failure;
use crate::data::Reading;
use crate::plan::{PipelineText, Planner};
use crate::terminal::Terminal;

const FIRST_RUN: &str = include_str!("../../pipelines/dflash.yaml");
const SAMPLE: &str = include_str!("../../pipelines/data/sample.jsonl");
const ABOUT_KEPT_REPLIES: &str = "# A drafter learns from the data's own replies, and is measured by real speculative decoding of rows that it never saw.\n";
/// What is planned for, as (prompts, tokens in each): with the samples, and where the data cannot be read.
const SAMPLE_ROWS: (usize, usize) = (40, 48);
const USUAL_ROWS: (usize, usize) = (10_000, 256);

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
    data: Vec<String>,
    /// Train on the replies that the data has, as suits logs of this very target, and write no new ones
    #[arg(long)]
    keep_replies: bool,
    #[command(flatten)]
    reading: Reading,
    /// Suit these GPUs, as in 4xH100, and not this machine's
    #[arg(long, value_name = "NxMODEL", value_parser = crate::plan::parse_gpus)]
    gpus: Option<(usize, GpuModel)>,
}

fn set_variables(pipeline: &mut Value, values: Value) {
    for (name, value) in values.as_object().into_iter().flatten() {
        pipeline["vars"].get_mut(name).into_iter().for_each(|variable| *variable = value.clone());
    }
}

/// Takes out the stage that answers the prompts.
fn keep_replies(pipeline: &mut Value) {
    let remove = |map: &mut Value, keys: &[&str]| {
        map.as_object_mut().map(|map| map.retain(|key, _| !keys.contains(&key.as_str())))
    };
    remove(&mut pipeline["vars"], &["max_new_tokens", "server"]);
    remove(&mut pipeline["nodes"], &["prompts", "regenerate"]);
    remove(&mut pipeline["nodes"]["loader"], &["after"]);
    ["loader", "held-out"]
        .into_iter()
        .for_each(|loader| pipeline["nodes"][loader]["params"]["data"] = "${data}".into());
    pipeline["edges"].as_array_mut().into_iter().for_each(|edges| edges.retain(|edge| edge["to"] != "regenerate"));
}

/// A name that means the same from any working directory, and in which nothing is a variable.
fn literal(name: &str) -> String {
    let is_local = Path::new(name).exists() || name.contains(['*', '?']) && !name.contains("://");
    let path = std::path::absolute(name).ok().filter(|_| is_local);
    path.map_or(name.into(), |path| path.display().to_string()).replace("${", "$${")
}

/// The pipeline as YAML, with the shipped one's comments beside its variables.
fn with_hints(pipeline: &Value) -> String {
    let variable = |(name, value): (&String, &Value)| {
        let shipped = FIRST_RUN.lines().find(|line| line.starts_with(&format!("  {name}: ")));
        let hint = shipped.and_then(|line| line.find(" # ").map(|at| &line[at..]));
        format!("  {name}: {value}{}\n", hint.unwrap_or_default())
    };
    let section = |(key, value): (&String, &Value)| match value.as_object().filter(|_| key == "vars") {
        // JSON is YAML, and keeps each value on its line.
        Some(variables) => format!("vars:\n{}", variables.iter().map(variable).collect::<String>()),
        None => to_yaml(&json!({key: value})),
    };
    pipeline.as_object().into_iter().flatten().map(section).collect()
}

fn create(path: &Path, text: &str) -> Result<(), Failure> {
    let made = path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| File::create_new(path));
    made.and_then(|mut file| file.write_all(text.as_bytes())).map_err(Failure::writing(path))
}

impl InitCommand {
    pub(crate) fn execute(&self, registry: &Registry, terminal: &Terminal) -> Result<(), Failure> {
        let path = self.dir.join("dflash.yaml");
        let sample = self.dir.join("data/sample.jsonl");
        let writes_sample = self.data.is_empty() && fs::read_to_string(&sample).map_or(true, |text| text != SAMPLE);
        if let Some(taken) = [&path].into_iter().chain(writes_sample.then_some(&sample)).find(|path| path.exists()) {
            return Err(Failure::Other(
                format!("{} is there already; move it, or name another folder", taken.display()).into(),
            ));
        }
        let gpus = self.gpus.map_or_else(|| dflash_kernels::cuda::gpu_count().unwrap_or(0), |(count, _)| count);
        let mut pipeline = from_yaml(FIRST_RUN).expect("the first pipeline is YAML");
        let mut width = recipe::TUNED_WIDTH;
        let mut vocabulary = 0;
        if let Some(model) = &self.model {
            let spec = ModelSpec::load(&Source::new(model)?)?;
            width = spec.hidden;
            vocabulary = spec.vocabulary;
            pipeline["vars"]["model"] = literal(model).into();
        }
        if self.keep_replies {
            keep_replies(&mut pipeline);
        }
        if !self.data.is_empty() {
            let names: Vec<_> = self.data.iter().map(|name| literal(name)).collect();
            pipeline["vars"]["data"] = if let [name] = &names[..] { json!(name) } else { json!(names) };
            set_variables(&mut pipeline, recipe::for_own_data());
            if gpus > 0 {
                set_variables(&mut pipeline, recipe::paper_sizes());
            }
        }
        self.pass_on_reading(&mut pipeline)?;
        if !self.data.is_empty() {
            let rows = self.check_data(&pipeline, terminal)?;
            if gpus > 0 {
                set_variables(&mut pipeline, recipe::scaled(width, rows, gpus));
            }
        }
        let mut richer = pipeline.clone();
        if !self.data.is_empty() {
            let [variables, params] = recipe::best(vocabulary);
            set_variables(&mut richer, variables);
            for (name, value) in params.as_object().into_iter().flatten() {
                richer["nodes"]["drafter"]["params"][name] = value.clone();
            }
        }
        let (pipeline, notes) = match self.suit(&richer, registry) {
            Err(Failure::DoesNotFit(_)) if richer != pipeline => {
                let suited = self.suit(&pipeline, registry)?;
                terminal.note("The best recipe does not fit these GPUs, so the drafter trains with AdamW and ce");
                suited
            }
            suited => suited?,
        };
        notes.iter().for_each(|words| terminal.note(words));
        let mut header: Vec<_> = FIRST_RUN.split_inclusive('\n').take_while(|line| line.starts_with('#')).collect();
        let about_sample = header.pop().filter(|_| self.data.is_empty()).unwrap_or_default();
        let about = if self.keep_replies { ABOUT_KEPT_REPLIES } else { &header.concat() };
        let text = [about, about_sample, &with_hints(&pipeline)].concat();
        if writes_sample {
            create(&sample, SAMPLE)?;
        }
        create(&path, &text)?;
        let shown = path.display().to_string();
        let word = shlex::try_quote(shown.trim_start_matches("./")).unwrap_or_default();
        terminal.result(&format!("Wrote {shown}. Next:\n  dflash-flow plan {word}\n  dflash-flow run {word}"));
        Ok(())
    }

    /// The pipeline as it suits a model that was named and the devices, with what to tell the user. Data that cannot be
    /// tokenised yet does not stop that.
    fn suit(&self, pipeline: &Value, registry: &Registry) -> Result<(Value, Vec<String>), Failure> {
        let mut suited = pipeline.clone();
        let mut notes = Vec::new();
        if self.model.is_none() {
            return Ok((suited, notes));
        }
        let text = &to_yaml(pipeline);
        let file = PipelineText { text, path: Path::new(""), settings: &[], registry };
        let mut planner = Planner::new(file, self.gpus, self.data.is_empty().then_some(SAMPLE_ROWS));
        let stages = planner.stages().or_else(|fault| {
            planner = Planner::new(file, self.gpus, Some(USUAL_ROWS));
            let (rows, tokens) = USUAL_ROWS;
            notes.push(format!("{fault}\nPlanning for {rows} prompts of {tokens} tokens instead."));
            planner.stages()
        })?;
        notes.extend(layout::suit(&mut suited, &planner, stages)?);
        Ok((suited, notes))
    }
}
