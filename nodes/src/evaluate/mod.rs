//! The `evaluate` node, and the measuring that it shares with the `eval` command.

mod score;
mod served;
mod trial;

use std::path::Path;

use dflash_engine::{
    Context, Declaration, Description, DeviceName, Event, Mark, Needs, Node, NodeResult, Outputs, Placement, Port,
    Work, Worker,
};
use dflash_kernels::Cost;
use dflash_models::drafter::{DrafterSpec, Start};
use dflash_models::{Checkpoint, Source};
use parking_lot::Mutex;
use schemars::JsonSchema;
pub use score::{Acceptance, Score};
use serde::{Deserialize, Serialize};
use serde_json::json;
pub use served::{ServerScore, ServerTest};
pub use trial::{Examiner, Trial, Trials};

use crate::decoding::{self, Planned, SamplingParams};
use crate::devices::{self, Precision};
use crate::forecast::{Assumptions, Forecast};
use crate::items::{Rows, RowsInfo, content};
use crate::model_card::{ModelCard, check_drafter};
use crate::model_on_devices::{ModelOnDevices, Weights};

/// The parameters of `evaluate`.
#[derive(Clone, Deserialize, Serialize, JsonSchema)]
pub struct Params {
    /// The target: a folder or a Hugging Face id.
    model: String,
    /// The drafter, likewise.
    drafter: String,
    /// Another drafter to measure on the same prompts, such as the one that training started from.
    baseline: Option<String>,
    /// Slots in a block, for both drafters. By default each one's own.
    #[schemars(range(min = 2, max = 32))]
    block_size: Option<usize>,
    /// The most tokens in a reply.
    #[serde(default = "default_max_new_tokens")]
    #[schemars(range(min = 2))]
    max_new_tokens: usize,
    #[serde(flatten)]
    sampling: SamplingParams,
    /// Rows in flight, from one micro-batch. More give the same acceptance sooner, and the speed-up of that batch. By default 1.
    #[schemars(range(min = 1, max = 256))]
    rows: Option<usize>,
    /// The target's. auto is f32 on a CPU and bf16 on a GPU.
    #[serde(default)]
    precision: Precision,
    /// With false, the KV cache stays unrounded in fp8.
    fp8_kv_cache: Option<bool>,
    /// Whether 4-bit weights stay so, and are expanded for each product. By default only where memory needs it.
    keep_4bit: Option<bool>,
    /// With random, only the target's config.json is needed. For timing.
    #[serde(default)]
    weights: Weights,
}

fn default_max_new_tokens() -> usize {
    256
}

/// A drafter under test.
struct Entrant {
    source: Source,
    planned: Planned,
    /// Those of all replicas.
    trials: Mutex<Trials>,
}

/// The `evaluate` node.
pub struct Evaluate {
    params: Params,
    context: Context,
    target: ModelOnDevices,
    upstream: Description,
    /// The drafter, then the baseline.
    entrants: Vec<Entrant>,
}

impl Node for Evaluate {
    type Params = Params;

    const ADVICE: &'static str = "raise its rows, lower its max_new_tokens, or hold out fewer rows";

    const READS: &'static [(&'static str, &'static str)] =
        &[("drafter", content::DRAFTER), ("baseline", content::DRAFTER)];

    const SPLITS: bool = true;

    fn declare() -> Declaration {
        Declaration {
            kind: "evaluate",
            about: "Loads an export from disk, checks it, and measures it by speculative decoding of each row's prompts.",
            inputs: vec![Port::of::<Rows>("rows")],
            outputs: vec![],
            placement: Placement::Replicas,
        }
    }

    fn new(mut params: Params, context: Context) -> NodeResult<Self> {
        let target = ModelOnDevices::open(&params.model, params.weights, &mut params.precision, &context)?;
        Ok(Self { params, context, target, upstream: Description::default(), entrants: Vec::new() })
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
        let Params { max_new_tokens, sampling, rows, keep_4bit, fp8_kv_cache, .. } = self.params;
        let target = &self.target.model.spec;
        for name in [&self.params.drafter].into_iter().chain(&self.params.baseline) {
            let (config, source) = if self.context.is_to_come(name.as_ref()) {
                // An earlier stage has yet to train it. If that has not said what, it is planned as the default drafter.
                let node = Path::new(name)
                    .strip_prefix(self.context.output())
                    .ok()
                    .and_then(|inside| inside.iter().next()?.to_str());
                let known =
                    self.context.find::<Assumptions>().and_then(|assumed| assumed.drafters.lock().get(node?).cloned());
                let usual = || DrafterSpec::for_target(target, &target.default_taps(), 16, 0, &Default::default());
                let config = known.map_or_else(usual, Ok)?;
                (config, devices::source(&self.params.model, &self.context)?)
            } else {
                let source = devices::source(name, &self.context)?;
                (DrafterSpec::load(&source, Some(target))?, source)
            };
            let block_size = self.params.block_size.unwrap_or(config.block_size);
            let config = config.with_block_size(block_size)?;
            let mut setup =
                decoding::config(&self.target, rows.unwrap_or(1), sampling, keep_4bit, fp8_kv_cache, &self.upstream)?;
            setup.drafter = Some((config, Start::From(source.clone())));
            self.entrants.push(Entrant {
                source,
                planned: Planned::new(setup, &self.target, &self.context)?,
                trials: Mutex::default(),
            });
        }
        Forecast::enter(&self.context, &self.target.devices, &self.upstream, |typical, rows| {
            // At worst a round gives one token, and plain decoding takes as long again.
            let costs = self.entrants.iter().map(|entrant| entrant.planned.costs(typical, 2.0 * rows, max_new_tokens));
            Ok((costs.collect::<NodeResult<Vec<_>>>()?.concat(), Cost::default()))
        })
    }

    fn identity(&self) -> NodeResult<serde_json::Value> {
        let target = self.target.identity(usize::MAX, &self.context)?;
        let checksum = |entrant: &Entrant| Checkpoint::open(&entrant.source)?.checksum(|_| true);
        let drafters = json!({"drafters": self.entrants.iter().map(checksum).collect::<Result<Vec<_>, _>>()?});
        let mut free = vec!["model", "drafter", "baseline", "weights", "keep_4bit"];
        free.extend((self.params.fp8_kv_cache != Some(false)).then_some("fp8_kv_cache"));
        crate::identity(&self.params, &free, target.into_iter().chain([drafters]))
    }

    fn warm_up(&self, replica: usize) -> NodeResult {
        self.entrants.iter().try_for_each(|entrant| entrant.planned.dry_runs[replica].warm_up(&self.context))
    }

    fn worker(&self, replica: usize) -> NodeResult<Box<dyn Worker + '_>> {
        let drafter = &self.entrants[0].source;
        if replica == 0 && !self.target.model.is_random() && ModelCard::read(drafter.name().as_ref()).is_some() {
            let faults =
                check_drafter(drafter, &self.target.model.spec, self.upstream.get::<RowsInfo>()?.chat.as_deref())
                    .faults;
            if !faults.is_empty() {
                return Err(format!("{} would not be served correctly: {}", drafter.name(), faults.join("; ")).into());
            }
        }
        let examiner = |Entrant { planned: Planned { setups, dry_runs, .. }, .. }: &Entrant| {
            let stream = self.target.devices[replica].stream()?;
            Examiner::load(
                &setups[replica],
                dry_runs[replica].arena_bytes,
                stream,
                self.params.max_new_tokens,
                self.context.seed,
            )
        };
        Ok(Box::new(Replica {
            node: self,
            examiners: self.entrants.iter().map(examiner).collect::<NodeResult<_>>()?,
            leads: replica == 0,
        }))
    }
}

/// A warning, if decoding gains less than half of what the held-out rows of training promised, beyond doubt.
fn disagreement(decoded: &Acceptance, promised: f64) -> Option<String> {
    let [_, highest] = decoded.interval?;
    (decoded.acceptance - 1.0 < (promised - 1.0) / 2.0 && highest < promised - 0.1).then(|| {
        format!(
            "WARNING: DECODING DISAGREES WITH TRAINING. The export reaches {:.2}, but training measured {promised:.2} on \
             held-out rows. Do not serve it yet. The usual causes are training on replies that this target did not \
             write, and another target, chat template or temperature here than there",
            decoded.acceptance
        )
    })
}

struct Replica<'a> {
    node: &'a Evaluate,
    examiners: Vec<Examiner>,
    leads: bool,
}

impl Worker for Replica<'_> {
    fn process(&mut self, work: &Work) -> NodeResult<Outputs> {
        let rows = work.items::<Rows>(0).flat_map(|rows| rows.0.iter());
        let prompts: Vec<_> = rows.map(|row| (row.number, row.as_prompt())).collect();
        for (examiner, entrant) in self.examiners.iter_mut().zip(&self.node.entrants) {
            let mut trials = Trials::default();
            examiner.examine(prompts.clone(), &mut trials, &|| self.node.context.give_up_if_interrupted())?;
            entrant.trials.lock().extend(trials);
        }
        Ok(Outputs::default())
    }

    /// It is short, and starts over.
    fn mark(&mut self, mark: &mut Mark) -> NodeResult {
        mark.save.iter().for_each(|save| save.decline());
        Ok(())
    }

    fn conclude(&mut self) -> NodeResult {
        let Evaluate { params, context, entrants, target, .. } = self.node;
        if !self.leads {
            return Ok(());
        }
        let own: Vec<_> = entrants.iter().map(|entrant| entrant.trials.lock().clone()).collect();
        let of_ranks = context.all_gather("the trials", own)?;
        if context.rank.index > 0 {
            return Ok(());
        }
        let score = |(number, entrant): (usize, &Entrant)| {
            let mut all = Trials::default();
            of_ranks.iter().filter_map(|trials| trials.get(number).cloned()).for_each(|trials| all.extend(trials));
            Score::of(all, entrant.planned.setups[0].block_size())
        };
        let scores = entrants.iter().enumerate().map(score).collect::<Result<Vec<_>, _>>()?;
        let folder = context.output().join(&context.name);
        std::fs::create_dir_all(&folder)?;
        for (score, name) in scores.iter().zip(["eval.json", "baseline.json"]) {
            crate::write_whole(&folder.join(name), |file| Ok(serde_json::to_writer(file, score)?))?;
        }
        let Score { overall, speedup, .. } = &scores[0];
        let export = Path::new(&params.drafter);
        let mut lines = vec![format!("{}: {}", context.name, scores[0])];
        let mut verdict = format!(
            "{overall} in real decoding at temperature {}, with a speed-up of {speedup:.2} on {}",
            params.sampling.temperature,
            target.devices[0].model()
        );
        if let Some(before) = scores.get(1) {
            lines.push(format!(
                "  before {:.2}, after {:.2}; the baseline has {}",
                before.overall.acceptance, overall.acceptance, before.overall
            ));
            verdict += &format!("; the baseline has {:.2}", before.overall.acceptance);
        }
        let held_out = ModelCard::read(export).and_then(|card| card.held_out);
        if let Some(warning) = held_out.and_then(|(_, promised)| disagreement(overall, promised)) {
            tracing::warn!("{warning}");
            verdict += &format!(". {warning}");
            lines.push(warning);
        }
        context.annotate(export, &json!({"decoded": format!("{verdict}.")}))?;
        context.note(&context.name, verdict.into());
        context.notify(Event::Result(&lines.join("\n")));
        Ok(())
    }
}
