//! The `target-forward` node.

use std::sync::Arc;

use dflash_engine::{
    Context, Declaration, Description, DeviceName, Needs, Node, NodeResult, Outlet, Outputs, Placement, Port, Work,
    Worker,
};
use dflash_kernels::{Arena, Device, Pool, Stream, Transfer};
use dflash_models::target::{Layout, PlacedTarget, Tapped, TargetModel};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::devices::{self, DryRun, Precision};
use crate::forecast::Forecast;
use crate::items::{Features, FeaturesInfo, Rows, RowsInfo, need};
use crate::model_on_devices::{ModelOnDevices, Weights, settle};

#[derive(Clone, Deserialize, Serialize, JsonSchema)]
pub struct Params {
    /// The target: a folder or a Hugging Face id.
    model: String,
    /// The layers whose outputs are the features, from 0. By default those of the drafter's init, or up to five or six by the target's family.
    taps: Option<Vec<usize>>,
    /// auto is f32 on a CPU and bf16 on a GPU. fp8 rounds the matrix products, and halves the weights on a GPU.
    #[serde(default)]
    precision: Precision,
    /// Whether 4-bit weights stay so, and are expanded for each product. By default only where memory needs it.
    keep_4bit: Option<bool>,
    /// With random, only config.json is needed. For timing.
    #[serde(default)]
    weights: Weights,
}

/// Settles a target's taps with the nodes after it, and tells those before it what rows it takes.
pub(crate) fn settle_taps(model: &TargetModel, own: Option<&[usize]>, needs: &mut Needs) -> NodeResult<Vec<usize>> {
    own.iter().try_for_each(|taps| needs.require(need::TAPS, taps))?;
    let taps = needs.take(need::TAPS)?.unwrap_or_else(|| model.spec.default_taps());
    model.spec.check_taps(&taps)?;
    needs.require(need::PROMPTS, false)?;
    needs.require(need::VOCABULARY, model.spec.vocabulary).map(|()| taps)
}

/// The `target-forward` node.
pub struct TargetForward {
    params: Params,
    context: Context,
    target: ModelOnDevices,
    tapped: Tapped,
    /// Every edge on which its buffers wait.
    outlets: Vec<Outlet>,
    most_tokens: usize,
    upstream: Description,
    /// For each thread.
    layouts: Vec<Arc<Layout>>,
    dry_runs: Vec<DryRun>,
}

impl TargetForward {
    fn most_bytes(&self, device: &Device) -> usize {
        device.dtype().bytes(self.most_tokens, self.target.model.spec.feature_width(&self.tapped))
    }

    /// The feature buffers that a replica takes at the start. Host memory is quick to get, so it is taken as needed.
    fn buffers(&self, device: &Device) -> usize {
        if device.is_gpu() {
            devices::buffers_for(&self.outlets, self.most_bytes(device), self.target.devices.len())
        } else {
            0
        }
    }
}

impl Node for TargetForward {
    type Params = Params;

    const ADVICE: &'static str =
        "list more devices for it, use fp8 if it runs in bf16, or draw more anchors from each of its passes";

    const SPLITS: bool = true;

    fn declare() -> Declaration {
        Declaration {
            kind: "target-forward",
            about: "Runs the frozen target as far as the drafters need, and adds the features to each micro-batch.",
            inputs: vec![Port::of::<Rows>("rows")],
            outputs: vec![Port::of::<Features>("features")],
            placement: Placement::Replicas,
        }
    }

    fn check(params: &Params) -> Vec<(&'static str, String)> {
        let disordered = params.taps.as_ref().filter(|taps| taps.is_empty() || !taps.is_sorted_by(|a, b| a < b));
        disordered.map(|_| ("taps", "must name at least one layer, in ascending order".into())).into_iter().collect()
    }

    fn new(mut params: Params, context: Context) -> NodeResult<Self> {
        let target = ModelOnDevices::open(&params.model, params.weights, &mut params.precision, &context)?;
        Ok(Self {
            params,
            outlets: context.outlets.clone(),
            context,
            target,
            tapped: Tapped::default(),
            most_tokens: 0,
            upstream: Description::default(),
            layouts: vec![],
            dry_runs: vec![],
        })
    }

    fn needs(&mut self, needs: &mut Needs) -> NodeResult {
        let taps =
            self.params.taps.insert(settle_taps(&self.target.model, self.params.taps.as_deref(), needs)?).clone();
        self.tapped = Tapped { taps, final_state: needs.take(need::FINAL_STATE)?.unwrap_or(false) };
        self.outlets.extend(needs.take_all::<Vec<Outlet>>(need::OUTLETS)?.concat());
        Ok(())
    }

    fn describe(&mut self, inputs: &[Description]) -> NodeResult<Description> {
        let rows = inputs[0].get::<RowsInfo>()?;
        if rows.model != self.params.model {
            tracing::warn!(
                "rows are tokenised for {} but run through {}; the drafter is useless unless both have one tokenizer",
                rows.model,
                self.params.model
            );
        }
        self.target.model.spec.check_length(rows.max_length)?;
        (self.most_tokens, self.upstream) = (rows.most_tokens, inputs[0].clone());
        let most_bytes = self.target.devices.iter().map(|device| self.most_bytes(device)).max().unwrap_or_default();
        Ok(inputs[0].clone().with(FeaturesInfo {
            model: self.target.model.clone(),
            tapped: self.tapped.clone(),
            devices: self.target.devices.clone(),
            most_bytes,
        }))
    }

    fn params(&self) -> &Params {
        &self.params
    }

    fn devices(&self) -> Option<Vec<DeviceName>> {
        Some(devices::names(&self.target.devices))
    }

    fn plan(&mut self) -> NodeResult {
        let Self { params, context, target, tapped, most_tokens, .. } = &*self;
        target
            .devices
            .iter()
            .for_each(|device| device.reserve("features in flight", self.buffers(device) * self.most_bytes(device)));
        let layouts = target.place(context, |devices| {
            let layout = Layout::for_features(
                target.model.clone(),
                tapped,
                target.precision(),
                params.keep_4bit,
                *most_tokens,
                devices,
            );
            Ok(Arc::new(layout?))
        })?;
        let dry_runs = DryRun::each(&target.devices, context, "state", |thread, stream| {
            Ok(layouts[thread].dry_run(*most_tokens, stream)?.0)
        })?;
        settle(&layouts.iter().map(Arc::as_ref).collect::<Vec<_>>(), context);
        Forecast::enter(context, &target.devices, &self.upstream, |typical, rows| {
            let tokens = rows * typical.mean(|tokens, _| tokens);
            let batches = (tokens / *most_tokens as f64).ceil();
            let stream = &target.devices[0].costing()?;
            let (_, cost) = layouts[0].dry_run_rows((tokens / batches).ceil() as usize, typical.length(), stream)?;
            Ok((vec![(cost, batches)], Default::default()))
        })?;
        self.layouts = layouts;
        self.dry_runs = dry_runs;
        Ok(())
    }

    fn identity(&self) -> NodeResult<serde_json::Value> {
        let target = self.target.identity(self.target.model.spec.depth(&self.tapped), &self.context)?;
        crate::identity(&self.params, &["model", "weights", "keep_4bit"], target)
    }

    fn advice(&self) -> String {
        devices::advice(&self.target.devices, self.params.precision, "draw more anchors from each of its passes")
    }

    fn warm_up(&self, replica: usize) -> NodeResult {
        self.dry_runs[replica].warm_up(&self.context)
    }

    fn worker(&self, replica: usize) -> NodeResult<Box<dyn Worker + '_>> {
        let device = &self.target.devices[replica];
        let stream = device.stream()?;
        let pool = device.pool();
        let target = PlacedTarget::load(&self.layouts[replica], &stream)?;
        pool.stock(self.buffers(device), self.most_bytes(device))?;
        let arena = Arena::new(&stream, self.dry_runs[replica].arena_bytes)?;
        stream.synchronize()?;
        Ok(Box::new(Replica { stream, target, arena, pool }))
    }
}

struct Replica {
    stream: Stream,
    target: PlacedTarget,
    arena: Arena,
    pool: Pool,
}

impl Worker for Replica {
    fn process(&mut self, work: &Work) -> NodeResult<Outputs> {
        let stream = &self.stream;
        let mut outputs = Outputs::default();
        for rows in work.items::<Rows>(0) {
            let ids: Vec<_> = rows.0.iter().map(|row| &row.tokens.ids[..]).collect();
            let features = self.pool.take(rows.tokens(), self.target.feature_width(), stream.dtype())?;
            self.target.forward(&ids, &features, stream, &self.arena)?;
            outputs.push(0, Features { rows: rows.clone(), values: Transfer::new(stream, features)? });
            stream.pace()?;
        }
        Ok(outputs)
    }

    fn finish(&mut self) -> NodeResult {
        Ok(self.stream.synchronize()?)
    }
}
