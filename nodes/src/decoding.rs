//! What the nodes that decode have in common.

use dflash_engine::{Context, Description, Needs, NodeResult};
use dflash_kernels::ops::{Sampling, mix};
use dflash_kernels::{Cost, Device};
use dflash_models::decode::DecoderConfig;
use dflash_models::target::TargetModel;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::data::Prompt;
use crate::devices::DryRun;
use crate::forecast::Typical;
use crate::items::{Row, RowsInfo, need};
use crate::model_on_devices::{ModelOnDevices, settle};

/// How tokens are picked, by a node's parameters or a command's flags.
#[derive(Clone, Copy, Deserialize, Serialize, JsonSchema)]
#[serde(default)]
pub struct SamplingParams {
    /// With 0 the likeliest token is always taken. Use what the target will be served with.
    #[schemars(range(min = 0))]
    pub temperature: f32,
    /// Only so many of the likeliest tokens can be drawn.
    pub top_k: Option<usize>,
    /// And only the fewest whose probabilities come to this.
    #[schemars(range(min = 0, max = 1))]
    pub top_p: f32,
}

impl Default for SamplingParams {
    fn default() -> Self {
        Self { temperature: 0.0, top_k: None, top_p: 1.0 }
    }
}

impl From<SamplingParams> for Sampling {
    fn from(SamplingParams { temperature, top_k, top_p }: SamplingParams) -> Self {
        Self { temperature, top_k: top_k.filter(|&k| k > 0).unwrap_or(usize::MAX), top_p }
    }
}

/// The seed of one turn of one row.
pub(crate) fn seed(run: u64, row: u64, turn: usize) -> u64 {
    mix(mix(mix(run).wrapping_add(row)).wrapping_add(turn as u64))
}

pub(crate) fn ask_for_prompts(model: &TargetModel, needs: &mut Needs) -> NodeResult {
    needs.require(need::PROMPTS, true)?;
    needs.require(need::VOCABULARY, model.spec.vocabulary)
}

impl Row {
    pub(crate) fn as_prompt(&self) -> Prompt {
        self.prompt.as_deref().cloned().unwrap_or_else(|| Prompt::of_tokens(self.tokens.ids.clone(), None))
    }
}

/// A decoder of the rows upstream, before it has been fitted to a device.
pub(crate) fn config(
    target: &ModelOnDevices,
    rows: usize,
    sampling: SamplingParams,
    keep_4bit: Option<bool>,
    fp8_kv_cache: Option<bool>,
    upstream: &Description,
) -> NodeResult<DecoderConfig> {
    let RowsInfo { chat, max_length, .. } = upstream.get()?;
    target.model.spec.check_length(*max_length)?;
    let end_tokens = target.model.end_tokens(chat.as_deref())?;
    let mut config = DecoderConfig::new(target.model.clone(), target.precision(), *max_length, end_tokens);
    config.rows = rows;
    config.keep_4bit = keep_4bit;
    config.fp8_kv_cache = fp8_kv_cache.unwrap_or(config.fp8_kv_cache);
    config.sampling = sampling.into();
    Ok(config)
}

/// A decoder that fits its devices, with a dry run on each.
pub(crate) struct Planned {
    /// For each thread. They differ only in where the target lies.
    pub(crate) setups: Vec<DecoderConfig>,
    pub(crate) dry_runs: Vec<DryRun>,
    /// The cost of prefilling `max_length` tokens.
    prefill: Cost,
    /// The first of its devices.
    device: Device,
}

impl Planned {
    pub(crate) fn new(mut setup: DecoderConfig, target: &ModelOnDevices, context: &Context) -> NodeResult<Self> {
        let replicas_on = |device: &Device| {
            let groups = context.device_groups().iter().map(|group| &target.devices[group.clone()]);
            groups.filter(|devices| devices.iter().any(|other| other.shares_memory_with(device))).count()
        };
        let mut setups = target.place(context, |devices| {
            setup.fit(devices, devices.len(), devices.iter().map(replicas_on).max().unwrap_or(1))?;
            Ok(setup.clone())
        })?;
        for own in &mut setups {
            own.rows = setup.rows;
            own.cache_tokens = setup.cache_tokens;
        }
        let prefill = std::cell::OnceCell::new();
        let lasting = if setup.drafter.is_some() { "KV cache and drafter" } else { "KV cache" };
        let dry_runs = DryRun::each(&target.devices, context, lasting, |thread, stream| {
            let (arena_bytes, [cost, _]) = setups[thread].dry_run(stream)?;
            prefill.get_or_init(|| cost);
            Ok(arena_bytes)
        })?;
        settle(&setups.iter().filter_map(DecoderConfig::layout).collect::<Vec<_>>(), context);
        Ok(Self {
            setups,
            dry_runs,
            prefill: prefill.into_inner().unwrap_or_default(),
            device: target.devices[0].clone(),
        })
    }

    /// The costs of answering so many such prompts, if every reply has `most` tokens.
    pub(crate) fn costs(&self, typical: &Typical, rows: f64, most: usize) -> NodeResult<Vec<(Cost, f64)>> {
        let DecoderConfig { max_length, cache_tokens, .. } = &self.setups[0];
        let prompt = typical.mean(|tokens, _| tokens);
        let whole = typical.mean(|tokens, _| (tokens + most).min(*max_length));
        let own = typical.rows.div_ceil(self.setups.len()).max(1);
        let in_flight = self.setups[0].rows.min(own).min((*cache_tokens as f64 / whole) as usize).max(1);
        let mut costs = vec![(self.prefill.clone(), rows * prompt / *max_length as f64)];
        // The rows that are left over after the full waves take as many rounds as a full wave does.
        for (count, waves) in [(in_flight, own / in_flight), (own % in_flight, 1)] {
            if count > 0 {
                let round =
                    self.setups[0].round_cost(count, prompt.midpoint(whole) as usize, &self.device.costing()?)?;
                costs.push((round, rows / own as f64 * waves as f64 * (whole - prompt)));
            }
        }
        Ok(costs)
    }
}
