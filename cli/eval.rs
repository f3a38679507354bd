//! `eval` and `check`: a drafter held against its target.

use std::sync::Arc;

use clap::Args;
use dflash_engine::{DeviceName, Event, NodeResult, Outline};
use dflash_kernels::{DeviceOptions, Devices};
use dflash_models::chat::{Chat, ChatOptions};
use dflash_models::decode::DecoderConfig;
use dflash_models::drafter::{DrafterSpec, Findings, Start};
use dflash_models::target::{ModelSpec, TargetModel};
use dflash_models::{Precision, Progress, Source};
use dflash_nodes::SamplingParams;
use dflash_nodes::evaluate::{Examiner, Score, Trials};

use crate::Failure;
use crate::data::Reading;
use crate::terminal::{Terminal, one_line};
use crate::watch::Watch;

fn within(range: std::ops::RangeInclusive<f32>) -> impl Clone + Fn(&str) -> Result<f32, String> {
    move |text| text.parse().ok().filter(|value| range.contains(value)).ok_or(format!("must be a number in {range:?}"))
}

#[derive(Args)]
pub(crate) struct EvalCommand {
    #[command(flatten)]
    reading: Reading,
    /// The drafter, in z-lab's layout or speculators': a folder or a Hugging Face id
    #[arg(long, value_name = "DIR")]
    drafter: String,
    /// The prompts: a file, a folder, a glob or a Hugging Face dataset id
    #[arg(long, value_name = "FILE", required = true)]
    data: Vec<String>,
    /// The most tokens in a reply
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = clap::value_parser!(u32).range(2..))]
    max_new_tokens: u32,
    /// Only the first so many rows
    #[arg(long, value_name = "N")]
    limit: Option<usize>,
    /// auto, cpu or cuda:N; or several, as in cuda:0,cuda:1, to split the target's layers over them
    #[arg(long, value_name = "D", default_value = "auto", value_delimiter = ',')]
    device: Vec<DeviceName>,
    /// Run the target's products in FP8
    #[arg(long)]
    fp8: bool,
    /// Rows in flight. More give the same acceptance sooner, and the speed-up of that batch
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=256))]
    rows: u16,
    /// With 0 the likeliest token is always taken
    #[arg(long, default_value_t = 0.0, value_parser = within(0.0..=100.0))]
    temperature: f32,
    /// Only so many of the likeliest tokens can be drawn
    #[arg(long)]
    top_k: Option<usize>,
    /// And only the fewest whose probabilities come to this
    #[arg(long, default_value_t = 1.0, value_parser = within(0.0..=1.0))]
    top_p: f32,
    /// Decides what is sampled
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Print one JSON object, with every reply and round
    #[arg(long)]
    json: bool,
}

impl EvalCommand {
    pub(crate) fn execute(&self, terminal: &Terminal) -> Result<(), Failure> {
        let watch = Watch::new(terminal, Outline::default());
        let score = self.measure(&watch, terminal);
        watch.clear();
        let score = score?;
        terminal.result(&if self.json { serde_json::json!(score).to_string() } else { score.to_string() });
        Ok(())
    }

    fn measure(&self, watch: &Arc<Watch>, terminal: &Terminal) -> NodeResult<Score> {
        let progress = watch.progress();
        let count = |label, done, total| watch.show(Event::Task { label, done, total, bytes: false });
        let source = |name| Ok::<_, dflash_models::Error>(Source::new(name)?.with_progress(Progress::clone(&progress)));
        let model = Arc::new(TargetModel::open(source(&self.reading.model)?, None)?);
        let drafter = source(&self.drafter)?;
        let config = DrafterSpec::load(&drafter, Some(&model.spec))?;
        let corpus = self.reading.open(&self.data, &progress)?;
        let mut prompts = Vec::new();
        for index in 0..corpus.files.count().min(self.limit.unwrap_or(usize::MAX)) {
            match corpus.prompt(index)? {
                Ok(prompt) => prompts.push((index as u64 + 1, prompt)),
                Err(cause) => terminal.note(&one_line(&format!("rejected {}: {cause}", corpus.files.origin(index)))),
            }
        }
        if prompts.is_empty() {
            return Err("no row is usable".into());
        }
        if drafter
            .json::<serde_json::Value>("config.json")?
            .and_then(|config| config["draft_vocab_size"].as_u64())
            .is_some_and(|size| size < config.shape.vocabulary as u64)
        {
            terminal.note("This drafter was trained with a trimmed vocabulary, and is measured here with the full one; its acceptance length in vLLM may be higher.");
        }
        let end_tokens = model.end_tokens(corpus.chat.as_deref())?;
        let precision = if self.fp8 { Precision::Fp8 } else { Precision::Native };
        let mut setup = DecoderConfig::new(model, precision, corpus.max_length, end_tokens);
        setup.drafter = Some((config, Start::From(drafter)));
        setup.rows = self.rows.into();
        setup.sampling = SamplingParams { temperature: self.temperature, top_k: self.top_k, top_p: self.top_p }.into();
        let devices = Devices::with_options(DeviceOptions::from_env());
        let split = self
            .device
            .iter()
            .map(|&name| devices.open(dflash_nodes::device_id(name)))
            .collect::<Result<Vec<_>, _>>()?;
        let device = &split[0];
        setup.fit(&split, 1, 1)?;
        let dry_run = device.dry_run("the drafter and the KV cache")?;
        let (arena_bytes, _) = setup.dry_run(&dry_run)?;
        device.reserve("activations", arena_bytes);
        setup.layout().iter().for_each(|layout| layout.reserve("activations"));
        devices.check_fit()?;
        dry_run.warm_up(&|done, total| count("tuning", done as u64, total as u64))?;
        let mut examiner =
            Examiner::load(&setup, arena_bytes, device.stream()?, self.max_new_tokens as usize, self.seed)?;
        let mut trials = Trials::default();
        let mut done = 0;
        for some in prompts.chunks(if setup.rows == 1 { 1 } else { 4 * setup.rows }) {
            count("rows", done, prompts.len() as u64);
            examiner.examine(some.to_vec(), &mut trials, &|| Ok(()))?;
            done += some.len() as u64;
        }
        Ok(Score::of(trials, setup.block_size())?)
    }
}

pub(crate) fn check(drafter: &str, model: &str, terminal: &Terminal) -> Result<(), Failure> {
    let (Findings { faults, warnings }, mismatch) = crate::with_progress(terminal, |progress| {
        let [source, target] =
            [drafter, model].map(|name| Source::new(name).map(|source| source.with_progress(progress.clone())));
        let source = source?;
        let target = target?;
        let config = ModelSpec::load_for_drafter(&target)?;
        let chat = Chat::load(&target, &ChatOptions::default())?;
        Ok::<_, Failure>((
            dflash_nodes::check_drafter(&source, &config, chat.as_ref()),
            dflash_nodes::other_target(&source, &target),
        ))
    })?;
    let labelled = faults.iter().map(|text| ("fault", text)).chain(warnings.iter().map(|text| ("warning", text)));
    labelled.for_each(|(label, text)| terminal.result(&format!("{label}: {}", one_line(text))));
    if !faults.is_empty() {
        return Err(Failure::Other(format!("{drafter} would not be served correctly").into()));
    }
    terminal.result(&match mismatch {
        Some(how) => format!(
            "warning: {drafter} has the sizes of {model}, but {}. Measure it with `dflash-flow eval`.",
            one_line(&how)
        ),
        None => format!("{drafter} fits {model}, in the layout that vLLM, SGLang and z-lab's code read."),
    });
    Ok(())
}
