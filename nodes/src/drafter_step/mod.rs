//! The `drafter-step` node.

mod exporter;
mod params;
mod rate;
mod replica;

use std::path::Path;
use std::sync::Arc;

use dflash_engine::{
    Artifact, Context, Declaration, Description, DeviceName, Needs, Node, NodeResult, Placement, Port, Steps, Worker,
};

use dflash_kernels::{Arena, Device, DeviceCopier, Group, Interconnect, Member, Stream};
use dflash_models::drafter::{
    ArchitectureKind, Drafter, DrafterSpec, Loss, Objective, Recipe, Start, StateLayout, TokenLoss, Trainer, Training,
    default_gamma,
};
use exporter::{BEST, Exporter};
use params::{Fresh, Params};
use replica::{Keeper, Replica};
use serde_json::{Value, json};

use crate::devices::{self, DryRun, HELD_PER_REPLICA};
use crate::forecast::{Assumptions, Forecast};
use crate::items::{AreMetrics, Blocks, BlocksInfo, FeaturesInfo, HasHeldOutRows, Metrics, RowsInfo, content, need};
use crate::model_card::ModelCard;

/// What is settled once the nodes upstream have described themselves.
struct Setup {
    config: DrafterSpec,
    recipe: Recipe,
    card: ModelCard,
    features: FeaturesInfo,
    upstream: Description,
    most_tokens: usize,
    most_blocks: usize,
    steps: u64,
}

/// The `drafter-step` node.
pub struct DrafterStep {
    params: Params,
    context: Context,
    devices: Vec<Device>,
    group: Arc<Group>,
    start: Start,
    loss: TokenLoss,
    /// As far as it is known before the target is.
    architecture: ArchitectureKind,
    /// The config of `init`.
    given: Option<DrafterSpec>,
    setup: Option<Setup>,
    dry_runs: Vec<DryRun>,
}

impl DrafterStep {
    fn setup(&self) -> &Setup {
        self.setup.as_ref().expect("the engine describes a node before it plans or loads it")
    }

    fn trainer(&self, replica: usize, member: Option<Member>, stream: &Stream) -> dflash_models::Result<Trainer> {
        let Setup { config, recipe, features, .. } = self.setup();
        let Params { precision, shard, offload, shortlist, average, start, .. } = self.params;
        let mut training = Training::new(precision.of_products());
        training.shortlist = shortlist;
        training.average = average as f32;
        training.zero_init = start == Fresh::Zero;
        training.layout =
            StateLayout::new(if shard { self.group.place(replica) } else { StateLayout::WHOLE.shard }, offload);
        let drafter = Drafter::load_to_train(config, &self.start, &features.model, training, stream)?;
        Ok(Trainer::new(drafter.with_loss(self.loss), *recipe, member, stream)?.with_muon(self.params.muon()))
    }

    /// The buffers for features that arrive from another memory.
    fn buffers(&self, device: &Device) -> usize {
        let copies = self.setup().features.devices.iter().any(|origin| !origin.shares_memory_with(device));
        if copies { HELD_PER_REPLICA } else { 0 }
    }

    /// The config of `init`, unless a parameter contradicts it.
    fn warm_config(&self, given: DrafterSpec) -> NodeResult<DrafterSpec> {
        let given = given.grown_to(self.params.architecture)?;
        let asked = serde_json::to_value(self.params.overrides())?;
        let has = serde_json::to_value(given.as_overrides())?;
        match asked.as_object().into_iter().flatten().find(|(key, value)| !value.is_null() && has[key] != **value) {
            Some((key, value)) => {
                Err(format!("{key} is {value}, but the drafter in init has {}; leave {key} out", has[key]).into())
            }
            None => Ok(given),
        }
    }
}

impl Node for DrafterStep {
    type Params = Params;

    const ADVICE: &'static str =
        "list more devices for it, use fp8 if it runs in bf16, or lower the anchors of the pack node";

    const WRITES: &'static [Artifact] =
        &[Artifact::new("last", content::DRAFTER, ""), Artifact::new("best", content::DRAFTER, BEST)];

    const READS: &'static [(&'static str, &'static str)] = &[("init", content::DRAFTER)];

    fn declare() -> Declaration {
        Declaration {
            kind: "drafter-step",
            about: "Trains the drafter, with an update at each mark, and exports it. Replicas are data parallel.",
            inputs: vec![Port::of::<Blocks>("blocks")],
            outputs: vec![Port::of::<Metrics>("metrics")],
            placement: Placement::DataParallel,
        }
    }

    fn check(params: &Params) -> Vec<(&'static str, String)> {
        params.faults()
    }

    /// Adds to the model card what real decoding gave.
    fn annotate(export: &Path, note: &Value) -> NodeResult {
        let Some((mut card, decoded)) = ModelCard::read(export).zip(note["decoded"].as_str()) else { return Ok(()) };
        card.decoded = Some(decoded.into());
        card.write(export)
    }

    fn new(mut params: Params, context: Context) -> NodeResult<Self> {
        let devices = devices::open_devices(&context)?;
        params.precision = params.precision.on(&devices)?;
        let group = crate::collectives::group(&devices, &context)?;
        let init = params.init.as_ref().map(|name| devices::source(name, &context)).transpose()?;
        let given = init.as_ref().map(|source| DrafterSpec::load(source, None)).transpose()?;
        let start = match (init, params.start) {
            (Some(source), _) => Start::From(source),
            (None, Fresh::Random | Fresh::Zero) => Start::Random(context.seed),
            (None, Fresh::Echo) => Start::Echo(context.seed),
        };
        let stored = given.as_ref().map(DrafterSpec::architecture);
        let architecture = params.architecture.or(stored).unwrap_or(ArchitectureKind::PLAIN);
        let loss = *params.loss.get_or_insert(architecture.usual_loss());
        Ok(Self { params, context, devices, group, start, loss, architecture, given, setup: None, dry_runs: vec![] })
    }

    fn needs(&mut self, needs: &mut Needs) -> NodeResult {
        if self.loss.distils() || self.architecture.needs_teacher() {
            needs.require(need::FINAL_STATE, true)?;
        }
        let Some(given) = &self.given else { return Ok(()) };
        needs.require(need::BASELINE, true)?;
        needs.require(need::TAPS, &given.taps)?;
        needs.add(need::USUAL_BLOCK_SIZE, (&self.context.name, given.block_size))
    }

    fn describe(&mut self, inputs: &[Description]) -> NodeResult<Description> {
        let rows = inputs[0].get::<RowsInfo>()?;
        let features = inputs[0].get::<FeaturesInfo>()?.clone();
        let &BlocksInfo { block_size, most_blocks, anchors } = inputs[0].get()?;
        let &Steps(steps) = inputs[0].get()?;
        let target = &features.model.spec;
        let overrides = self.params.overrides();
        if self.architecture.needs_teacher() && !features.tapped.final_state {
            return Err(format!("{:?} needs the target's final hidden state, which its features do not have; set final_state on the node that stores or makes them", self.architecture).into());
        }
        if self.loss.distils() && !features.tapped.final_state {
            return Err("its loss needs the target's final hidden state, which its features do not have; set loss to ce, or set final_state on the node that stores or makes them".into());
        }
        if self.params.patience.is_some() && inputs[0].get().is_ok_and(|&HasHeldOutRows(has)| !has) {
            return Err("patience needs held-out rows; set the loader's holdout".into());
        }
        if let Some(source) = self.start.source() {
            self.given = Some(DrafterSpec::load(source, Some(target))?);
        }
        let wanted = self.given.as_ref().map(|given| given.mask_token).or(overrides.mask_token_id).or(rows.mask_token);
        let mask_token = target.mask_token(wanted, rows.chat.as_deref())?;
        let config = match &self.given {
            Some(given) => self.warm_config(given.clone().with_block_size_to_train(block_size)?)?,
            None => DrafterSpec::for_target(target, &features.tapped.taps, block_size, mask_token, &overrides)?,
        };
        if let (Start::From(source), Some(given)) = (&self.start, &self.given)
            && given.architecture() != config.architecture()
        {
            self.start = Start::Extend(source.clone(), self.context.seed);
        }
        self.params.adopt(&config);
        let gamma = *self.params.gamma.get_or_insert(default_gamma(block_size));
        let clip = if self.params.clip > 0.0 { self.params.clip } else { f32::INFINITY };
        let Params { weighting, optimizer, weight_decay, .. } = self.params;
        // The drafter has the loss itself.
        let objective = Objective { loss: Loss::default(), weighting, gamma };
        let recipe = Recipe { objective, optimizer, clip, weight_decay };
        let run = json!({"taps": config.taps, "anchors": anchors, "batch_size": rows.most_rows, "steps": steps, "seed": self.context.seed});
        let mut facts = crate::identity(&self.params, &["max_skipped", "shard", "offload", "patience"], [run])?
            .as_object()
            .cloned()
            .unwrap_or_default();
        facts.retain(|_, value| !value.is_null());
        let card = ModelCard::new(&features.model, &config, facts);
        self.setup = Some(Setup {
            config,
            recipe,
            card,
            features,
            upstream: inputs[0].clone(),
            most_tokens: rows.most_tokens,
            most_blocks,
            steps,
        });
        Ok(Description::default().with(Steps(steps)).with(AreMetrics(true)))
    }

    fn params(&self) -> &Params {
        &self.params
    }

    fn devices(&self) -> Option<Vec<DeviceName>> {
        Some(devices::names(&self.devices))
    }

    fn plan(&mut self) -> NodeResult {
        let Setup { most_tokens, most_blocks, ref features, .. } = *self.setup();
        self.devices
            .iter()
            .for_each(|device| device.reserve("features in flight", self.buffers(device) * features.most_bytes));
        let host = devices::host(&self.context)?;
        // The weights, both moments and the average in f32; or for the export alone the weights in f32 and in bf16.
        let copied = if self.context.rank.index > 0 {
            0
        } else if self.context.saves_regularly() {
            if self.params.average > 0.0 { 16 } else { 12 }
        } else {
            6
        };
        host.reserve(
            &format!("{}'s checkpoint and export", self.context.name),
            copied * self.setup().config.parameter_count(),
        );
        self.dry_runs = DryRun::each(&self.devices, &self.context, "state", |replica, stream| {
            Member::dry_run(stream)?;
            let mut trainer = self.trainer(replica, None, stream)?;
            host.reserve(&format!("{}'s optimizer", self.context.name), trainer.offloaded_bytes());
            Ok(trainer.dry_run_update(stream)?.max(trainer.dry_run_pass(most_tokens, most_blocks, stream)?))
        })?;
        let Setup { upstream, config, .. } = self.setup();
        if let Some(assumed) = self.context.find::<Assumptions>() {
            assumed.drafters.lock().insert(self.context.name.clone(), config.clone());
        }
        Forecast::enter(&self.context, &self.devices, upstream, |typical, rows| {
            let stream = self.devices[0].costing()?;
            let anchors = upstream.get::<BlocksInfo>()?.anchors;
            let tokens = rows * typical.mean(|tokens, _| tokens);
            let blocks = rows * typical.mean(|_, supervised| supervised.min(anchors));
            let passes = (tokens / most_tokens as f64).max(blocks / most_blocks as f64).ceil();
            let mut trainer = self.trainer(0, None, &stream)?;
            stream.take_cost();
            trainer.dry_run_rows(
                (tokens / passes).ceil() as usize,
                typical.length(),
                (blocks / passes).ceil().max(1.0) as usize,
                &stream,
            )?;
            let pass = stream.take_cost();
            // A ring sends all but one part of the f32 gradients, twice.
            let span = self.group.span();
            stream.charge_crossing(
                2 * size_of::<f32>() * config.parameter_count() / span * (span - 1),
                Interconnect::Peer,
            );
            trainer.dry_run_update(&stream)?;
            Ok((vec![(pass, passes)], stream.take_cost()))
        })
    }

    fn identity(&self) -> NodeResult<Value> {
        let init = self.start.source().map(|source| dflash_models::Checkpoint::open(source)?.checksum(|_| true));
        crate::identity(
            &self.params,
            &self.params.free(),
            [json!({"init": init.transpose()?}), self.params.precision.identity()],
        )
    }

    fn advice(&self) -> String {
        devices::advice(&self.devices, self.params.precision, "lower the anchors of the pack node")
    }

    fn has_results(&self) -> bool {
        let export = self.context.output().join(&self.context.name);
        ["model.safetensors", "config.json"].iter().all(|file| export.join(file).is_file())
    }

    fn warm_up(&self, replica: usize) -> NodeResult {
        self.dry_runs[replica].warm_up(&self.context)
    }

    fn worker(&self, replica: usize) -> NodeResult<Box<dyn Worker + '_>> {
        let device = &self.devices[replica];
        let setup = self.setup();
        let stream = device.stream()?;
        let mut copier = DeviceCopier::new(device, &setup.features.devices);
        let trainer = self.trainer(replica, Some(self.group.join(replica, &[])?), &stream)?;
        copier.stock(self.buffers(device), setup.features.most_bytes)?;
        let arena = Arena::new(&stream, self.dry_runs[replica].arena_bytes)?;
        stream.synchronize()?;
        let mut card = setup.card.clone();
        card.target_identity = setup.features.model.identity(0)?;
        let exporter = Arc::new(Exporter::new(self.context.output().join(&self.context.name), card));
        let copies = (replica == 0 && self.context.rank.index == 0).then(|| device.stream()).transpose()?;
        self.params.patience.into_iter().for_each(|evaluations| self.context.set_patience(evaluations));
        if copies.is_some() {
            setup.card.warn_of_servers(&self.context.name);
        }
        let keeper = copies.map(|stream| Keeper { exporter, stream: Arc::new(stream) });
        Ok(Box::new(Replica {
            stream,
            node: self,
            setup,
            trainer,
            arena,
            copier,
            keeper,
            progress: Default::default(),
        }))
    }
}
