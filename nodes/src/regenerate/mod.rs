//! The `regenerate` node.

mod journal;
mod replica;

use std::path::PathBuf;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;

use dflash_engine::{
    Artifact, Context, Declaration, Description, DeviceName, Needs, Node, NodeResult, Placement, Port, Worker,
};
use dflash_kernels::Cost;
use dflash_models::decode::Decoder;
use journal::{ANSWERS, Finished, Journal};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::decoding::{self, Planned, SamplingParams};
use crate::devices::{self, Precision};
use crate::forecast::{Forecast, Typical};
use crate::items::{Rows, content};
use crate::model_on_devices::{ModelOnDevices, Weights};

#[derive(Clone, Deserialize, Serialize, JsonSchema)]
pub struct Params {
    /// The target: a folder or a Hugging Face id.
    model: String,
    /// The most tokens in a reply. Prompt and reply together also stay within the loader's max_length.
    #[serde(default = "default_max_new_tokens")]
    #[schemars(range(min = 1))]
    max_new_tokens: usize,
    #[serde(flatten)]
    sampling: SamplingParams,
    /// The most rows in flight for each device. By default 256 on a GPU and 64 on a CPU; fewer if they do not fit.
    #[schemars(range(min = 1, max = 1024))]
    rows: Option<usize>,
    /// The most tokens in the KV cache of those rows. By default as many as its rows can need and its memory holds.
    cache_tokens: Option<usize>,
    /// auto is f32 on a CPU and bf16 on a GPU. fp8 rounds the matrix products, and halves the weights on a GPU.
    #[serde(default)]
    precision: Precision,
    /// Whether 4-bit weights stay so, and are expanded for each product. By default only where memory needs it.
    keep_4bit: Option<bool>,
    /// With random, only config.json is needed. For timing.
    #[serde(default)]
    weights: Weights,
}

fn default_max_new_tokens() -> usize {
    2048
}

/// The `regenerate` node.
pub struct Regenerate {
    params: Params,
    context: Context,
    folder: PathBuf,
    target: ModelOnDevices,
    upstream: Description,
    planned: Option<Planned>,
    /// The rows that were answered before the run was resumed.
    finished: OnceLock<std::io::Result<Finished>>,
    /// The tokens that all replicas have written.
    tokens: AtomicU64,
}

impl Regenerate {
    fn planned(&self) -> &Planned {
        self.planned.as_ref().expect("the engine plans a node before it warms it up or loads it")
    }
}

impl Node for Regenerate {
    type Params = Params;

    const ADVICE: &'static str = "list more devices for it, raise its rows, or lower its max_new_tokens";

    const WRITES: &'static [Artifact] = &[Artifact::new("answers", content::DATA, ANSWERS)];

    const SPLITS: bool = true;

    fn declare() -> Declaration {
        Declaration {
            kind: "regenerate",
            about: "Has the target answer each row's prompts itself, and writes the tokens to answers.jsonl in the folder of its name in `output`.",
            inputs: vec![Port::of::<Rows>("rows")],
            outputs: vec![],
            placement: Placement::Replicas,
        }
    }

    fn new(mut params: Params, context: Context) -> NodeResult<Self> {
        let target = ModelOnDevices::open(&params.model, params.weights, &mut params.precision, &context)?;
        let folder = context.output().join(&context.name);
        let (upstream, finished, tokens) = Default::default();
        Ok(Self { params, context, folder, target, upstream, planned: None, finished, tokens })
    }

    fn needs(&mut self, needs: &mut Needs) -> NodeResult {
        decoding::ask_for_prompts(&self.target.model, needs)
    }

    fn describe(&mut self, inputs: &[Description]) -> NodeResult<Description> {
        self.upstream = inputs[0].clone();
        Ok(Description::default())
    }

    fn params(&self) -> &Params {
        &self.params
    }

    fn devices(&self) -> Option<Vec<DeviceName>> {
        Some(devices::names(&self.target.devices))
    }

    fn plan(&mut self) -> NodeResult {
        let Params { max_new_tokens, sampling, rows, cache_tokens, keep_4bit, .. } = self.params;
        let rows = rows.unwrap_or(if self.target.devices[0].is_gpu() { 256 } else { 64 });
        let mut setup = decoding::config(&self.target, rows, sampling, keep_4bit, &self.upstream)?;
        setup.cache_tokens = cache_tokens.unwrap_or(usize::MAX);
        let planned = self.planned.insert(Planned::new(setup, &self.target, &self.context)?);
        (self.params.rows, self.params.cache_tokens) =
            (Some(planned.setups[0].rows), Some(planned.setups[0].cache_tokens));
        Forecast::enter(&self.context, &self.target.devices, &self.upstream, |typical, rows| {
            let reply = |prompt: usize| max_new_tokens.min(planned.setups[0].max_length.saturating_sub(prompt));
            let sample = typical.sample.iter().map(|&(prompt, _)| (prompt + reply(prompt), reply(prompt))).collect();
            let written = Typical { rows: typical.rows, sample };
            self.context
                .find::<Forecast>()
                .iter()
                .for_each(|forecast| *forecast.written.lock() = Some(written.clone()));
            Ok((planned.costs(typical, rows, max_new_tokens)?, Cost::default()))
        })
    }

    fn identity(&self) -> NodeResult<serde_json::Value> {
        let target = self.target.identity(usize::MAX, &self.context)?;
        crate::identity(&self.params, &["model", "weights", "rows", "cache_tokens", "keep_4bit"], target)
    }

    fn warm_up(&self, replica: usize) -> NodeResult {
        self.planned().dry_runs[replica].warm_up(&self.context)
    }

    fn worker(&self, replica: usize) -> NodeResult<Box<dyn Worker + '_>> {
        let finished = self.finished.get_or_init(|| Finished::scan(&self.folder)).as_ref();
        let finished = finished.map_err(|error| format!("cannot read {}: {error}", self.folder.display()))?;
        let Planned { setups, dry_runs, .. } = self.planned();
        let stream = self.target.devices[replica].stream()?;
        let decoder = Decoder::load(&setups[replica], dry_runs[replica].arena_bytes, &stream)?;
        let journal = Journal::create(&self.folder)?;
        let started = std::time::Instant::now();
        Ok(Box::new(replica::Replica { node: self, finished, stream, decoder, journal, leads: replica == 0, started }))
    }
}
