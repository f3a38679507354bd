//! The `regenerate` node.

mod answers;
mod journal;
mod remote;
mod replica;

use std::path::PathBuf;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;

use answers::Writer;
use dflash_engine::{
    Artifact, Context, Declaration, Description, DeviceName, Needs, Node, NodeResult, Placement, Port, Span, Steps,
    Worker,
};
use dflash_kernels::Cost;
use dflash_models::decode::Decoder;
use journal::{ANSWERS, Finished, Journal};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::decoding::{self, Planned, SamplingParams};
use crate::devices::{self, Precision};
use crate::forecast::{Forecast, Remarks, Typical};
use crate::items::{Rows, RowsInfo, content, need};
use crate::model_on_devices::{ModelOnDevices, Weights};

#[derive(Clone, Deserialize, Serialize, JsonSchema)]
pub struct Params {
    /// The target: a folder or a Hugging Face id.
    model: String,
    /// An OpenAI-compatible server to ask, as in http://localhost:8000/v1. No weights are loaded. The key comes from OPENAI_API_KEY.
    server: Option<String>,
    /// The model's name there. By default model if the server lists it, or else its only one.
    server_model: Option<String>,
    /// How long a request may take, with all its retries. By default 10m.
    #[schemars(with = "Option<String>")]
    server_timeout: Option<Span>,
    /// The most tokens in a reply. Prompt and reply together also stay within the loader's max_length.
    #[serde(default = "default_max_new_tokens")]
    #[schemars(range(min = 1))]
    max_new_tokens: usize,
    #[serde(flatten)]
    sampling: SamplingParams,
    /// The most rows in flight for each device. By default 512 on a GPU and 64 on a CPU or a server; fewer if they do not fit.
    #[schemars(range(min = 1, max = 1024))]
    rows: Option<usize>,
    /// The most tokens in the KV cache of those rows. By default as many as its rows can need and its memory holds.
    cache_tokens: Option<usize>,
    /// auto is f32 on a CPU and bf16 on a GPU. fp8 rounds the matrix products and the KV cache, and halves both weights and cache on a GPU.
    #[serde(default)]
    precision: Precision,
    /// With false, the KV cache stays unrounded in fp8.
    fp8_kv_cache: Option<bool>,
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
    /// `None` where a server answers.
    target: Option<ModelOnDevices>,
    upstream: Description,
    planned: Option<Planned>,
    /// The rows that were answered before the run was resumed.
    finished: OnceLock<std::io::Result<Finished>>,
    /// The tokens that all replicas have written.
    tokens: AtomicU64,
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

    fn check(params: &Params) -> Vec<(&'static str, String)> {
        let stray =
            (params.server.is_none() && params.server_model.is_some()).then(|| ("server_model", "needs server".into()));
        params
            .server
            .as_deref()
            .and_then(crate::server::fault_of)
            .map(|fault| ("server", fault))
            .into_iter()
            .chain(stray)
            .collect()
    }

    fn new(mut params: Params, context: Context) -> NodeResult<Self> {
        let open = || ModelOnDevices::open(&params.model, params.weights, &mut params.precision, &context);
        let target = params.server.is_none().then(open).transpose()?;
        let folder = context.output().join(&context.name);
        let (upstream, finished, tokens) = Default::default();
        Ok(Self { params, context, folder, target, upstream, planned: None, finished, tokens })
    }

    fn needs(&mut self, needs: &mut Needs) -> NodeResult {
        match &self.target {
            Some(target) => decoding::ask_for_prompts(&target.model, needs),
            None => needs.require(need::PROMPTS, true),
        }
    }

    fn describe(&mut self, inputs: &[Description]) -> NodeResult<Description> {
        self.upstream = inputs[0].clone();
        Ok(Description::default())
    }

    fn params(&self) -> &Params {
        &self.params
    }

    fn devices(&self) -> Option<Vec<DeviceName>> {
        self.target.as_ref().map(|target| devices::names(&target.devices))
    }

    fn plan(&mut self) -> NodeResult {
        let Params { max_new_tokens, sampling, rows, cache_tokens, keep_4bit, fp8_kv_cache, .. } = self.params;
        let is_on_gpu = self.target.as_ref().is_some_and(|target| target.devices[0].is_gpu());
        let rows = *self.params.rows.insert(rows.unwrap_or(if is_on_gpu { 512 } else { 64 }));
        if let Some(forecast) = self.context.find::<Forecast>() {
            let Typical { rows, sample } = Typical::of(&self.upstream)?;
            let max_length = self.upstream.get::<RowsInfo>()?.max_length;
            let reply = |prompt: usize| max_new_tokens.min(max_length.saturating_sub(prompt));
            let sample = sample.iter().map(|&(prompt, _)| (prompt + reply(prompt), reply(prompt))).collect();
            *forecast.written.lock() = Some(Typical { rows, sample });
        }
        let Some(target) = &self.target else {
            let remark =
                || Remarks::add(&self.context, "a server answers, and its time is in none of these figures".into());
            self.context.find::<Remarks>().into_iter().for_each(|_| remark());
            return Ok(());
        };
        let mut setup = decoding::config(target, rows, sampling, keep_4bit, fp8_kv_cache, &self.upstream)?;
        setup.cache_tokens = cache_tokens.unwrap_or(usize::MAX);
        let planned = self.planned.insert(Planned::new(setup, target, &self.context)?);
        self.params.rows = Some(planned.setups[0].rows);
        self.params.cache_tokens = Some(planned.setups[0].cache_tokens);
        Forecast::enter(&self.context, &target.devices, &self.upstream, |typical, rows| {
            // A run may end before its data does.
            let taken = self.upstream.get::<Steps>().map_or(f64::INFINITY, |steps| steps.0 as f64 * rows);
            let typical = &Typical { rows: typical.rows.min(taken as usize), ..typical.clone() };
            Ok((planned.costs(typical, rows, max_new_tokens)?, Cost::default()))
        })
    }

    fn identity(&self) -> NodeResult<serde_json::Value> {
        let mut free = vec!["model", "weights", "rows", "cache_tokens", "keep_4bit", "server", "server_timeout"];
        free.extend((self.params.fp8_kv_cache != Some(false)).then_some("fp8_kv_cache"));
        match &self.target {
            Some(target) => crate::identity(&self.params, &free, target.identity(usize::MAX, &self.context)?),
            None => crate::identity(
                &self.params,
                &[&free[..], &["precision"]].concat(),
                [serde_json::json!({"answers": "a server's"})],
            ),
        }
    }

    fn advice(&self) -> String {
        match &self.target {
            Some(target) => devices::advice(&target.devices, self.params.precision, "lower its max_new_tokens"),
            None => "raise its rows until the server is full, or lower its max_new_tokens".into(),
        }
    }

    fn warm_up(&self, replica: usize) -> NodeResult {
        self.planned.iter().try_for_each(|planned| planned.dry_runs[replica].warm_up(&self.context))
    }

    fn worker(&self, replica: usize) -> NodeResult<Box<dyn Worker + '_>> {
        let finished = self.finished.get_or_init(|| Finished::scan(&self.folder)).as_ref();
        let finished = finished.map_err(|error| format!("cannot read {}: {error}", self.folder.display()))?;
        let writer = || -> NodeResult<_> {
            let journal = Journal::create(&self.folder)?;
            Ok(Writer { node: self, finished, journal, leads: replica == 0, started: std::time::Instant::now() })
        };
        let Some((target, Planned { setups, dry_runs, .. })) = self.target.as_ref().zip(self.planned.as_ref()) else {
            return Ok(Box::new(remote::Remote::new(self, writer)?));
        };
        let stream = target.devices[replica].stream()?;
        let decoder = Decoder::load(&setups[replica], dry_runs[replica].arena_bytes, &stream)?;
        Ok(Box::new(replica::Replica { writer: writer()?, stream, decoder, max_length: setups[replica].max_length }))
    }
}
