//! `eval`: real speculative decoding, here or by a server.

use std::sync::Arc;

use clap::Args;
use dflash_engine::{DeviceName, Event, NodeResult, Outline};
use dflash_kernels::{DeviceOptions, Devices};
use dflash_models::decode::DecoderConfig;
use dflash_models::drafter::{DrafterSpec, Start};
use dflash_models::target::TargetModel;
use dflash_models::{Precision, Progress, Source};
use dflash_nodes::SamplingParams;
use dflash_nodes::evaluate::{Examiner, Score, ServerScore, ServerTest, Trials};
use serde_json::json;

use crate::Failure;
use crate::data::Reading;
use crate::terminal::{Terminal, one_line};
use crate::watch::Watch;

/// A server whose acceptance is further than this from ours may be set up wrongly.
const WIDEST_GAP: f64 = 0.05;

fn within(range: std::ops::RangeInclusive<f32>) -> impl Clone + Fn(&str) -> Result<f32, String> {
    move |text| text.parse().ok().filter(|value| range.contains(value)).ok_or(format!("must be a number in {range:?}"))
}

#[derive(Args)]
pub(crate) struct EvalCommand {
    /// The target: a folder or a Hugging Face id
    #[arg(long, required_unless_present = "server")]
    model: Option<String>,
    #[command(flatten)]
    reading: Reading,
    /// The drafter, in z-lab's layout or speculators': a folder or a Hugging Face id
    #[arg(long, value_name = "DIR", required_unless_present = "server", requires = "model")]
    drafter: Option<String>,
    /// Measure a running vLLM, SGLang or llama-server, as in http://localhost:8000/v1. The key comes from OPENAI_API_KEY
    #[arg(long, value_name = "URL")]
    server: Option<String>,
    /// The model's name there, if it has several
    #[arg(long, value_name = "NAME", requires = "server")]
    server_model: Option<String>,
    /// Draft blocks of this size, and not of the drafter's own
    #[arg(long, value_name = "N", requires = "drafter", value_parser = clap::value_parser!(u8).range(2..=32))]
    block_size: Option<u8>,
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
    /// Run the target's products, and keep its KV cache, in FP8
    #[arg(long)]
    fp8: bool,
    /// With --fp8, leave the KV cache unrounded
    #[arg(long, requires = "fp8")]
    no_fp8_kv_cache: bool,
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
        let served = self.server.as_ref().map(|url| self.measure_server(url, &watch, terminal)).transpose();
        let pair = self.model.as_deref().zip(self.drafter.as_deref()).filter(|_| served.is_ok());
        let own = pair.map(|pair| self.measure(pair, &watch, terminal)).transpose();
        watch.clear();
        terminal.result(&match (own?, served?) {
            (Some(own), Some(served)) if self.json => {
                let mut both = json!(own);
                both["server"] = json!(served);
                both.to_string()
            }
            (Some(own), Some(served)) => {
                let gap = served.overall.acceptance / own.overall.acceptance - 1.0;
                let doubt = if gap.abs() > WIDEST_GAP {
                    "; check its drafter, its block size and its chat template"
                } else {
                    ""
                };
                format!("{own}\n{served}\n  {:+.1}% against the acceptance here{doubt}", 100.0 * gap)
            }
            (own, served) if self.json => own.map_or(json!(served), |own| json!(own)).to_string(),
            (own, served) => {
                own.map(|own| own.to_string()).or(served.map(|served| served.to_string())).unwrap_or_default()
            }
        });
        Ok(())
    }

    fn sampling(&self) -> SamplingParams {
        SamplingParams { temperature: self.temperature, top_k: self.top_k, top_p: self.top_p }
    }

    fn measure_server(&self, url: &str, watch: &Arc<Watch>, terminal: &Terminal) -> Result<ServerScore, Failure> {
        let corpus = self.reading.index(&self.data, &watch.progress())?;
        let rows = corpus.files.count().min(self.limit.unwrap_or(usize::MAX));
        let mut test = ServerTest::default();
        test.url = url.into();
        test.names = [self.server_model.clone(), self.model.clone()];
        test.max_new_tokens = self.max_new_tokens as usize;
        test.sampling = self.sampling();
        test.seed = self.seed;
        test.variables = self.reading.variables();
        Ok(test.measure(&corpus, rows, &|index, cause| match cause {
            Some(cause) => terminal.note(&one_line(&format!("rejected {}: {cause}", corpus.files.origin(index)))),
            None => watch.show(Event::Task {
                label: "rows on the server",
                done: index as u64,
                total: rows as u64,
                bytes: false,
            }),
        })?)
    }

    fn measure(&self, (model, drafter): (&str, &str), watch: &Arc<Watch>, terminal: &Terminal) -> NodeResult<Score> {
        let progress = watch.progress();
        let count = |label, done, total| watch.show(Event::Task { label, done, total, bytes: false });
        let source = |name| Ok::<_, dflash_models::Error>(Source::new(name)?.with_progress(Progress::clone(&progress)));
        let model = Arc::new(TargetModel::open(source(model)?, None)?);
        let drafter = source(drafter)?;
        let config = DrafterSpec::load(&drafter, Some(&model.spec))?;
        let block_size = self.block_size.map_or(config.block_size, usize::from);
        let config = config.with_block_size(block_size)?;
        let corpus = self.reading.open(&self.data, model.source.name(), &progress)?;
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
        setup.fp8_kv_cache = !self.no_fp8_kv_cache;
        setup.rows = self.rows.into();
        setup.sampling = self.sampling().into();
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
