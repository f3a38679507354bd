//! The `process` node: a program in any language that speaks the protocol of `docs/plugins.md`.

mod child;
mod params;
mod replay;
mod replica;
mod sink;
mod wire;

use std::path::Path;
use std::sync::Arc;

use child::Child;
use dflash_engine::{
    Context, Declaration, Description, DeviceName, Item, Needs, Node, NodeResult, Outlet, Placement, Port, Steps,
    Worker,
};
use dflash_kernels::{Device, Dtype};
use dflash_models::chat::{Chat, ChatOptions};
use dflash_models::target::{Foreign, Tapped, TargetModel};
use params::Params;
use parking_lot::Mutex;
pub use replay::replay_answer;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use wire::{Limits, Memory, Wire};

use crate::forecast::Remarks;
use crate::items::{AreMetrics, Features, FeaturesInfo, Metrics, Rows, RowsInfo, need};
use crate::{devices, identity};

const PROTOCOL: u64 = 1;

/// What a plugin says of its outputs, where they are not like its first input.
#[derive(Default, Deserialize)]
struct Described {
    steps: Option<u64>,
    rows: Option<DescribedRows>,
    features: Option<DescribedFeatures>,
    /// Whatever besides its parameters decides what it makes.
    identity: Option<Value>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct DescribedRows {
    model: String,
    most_tokens: u32,
    most_rows: u32,
}

#[derive(Deserialize)]
struct DescribedFeatures {
    model: String,
    taps: Option<Vec<usize>>,
    /// Whether it can end them with the hidden state after the final norm.
    #[serde(default)]
    final_state: bool,
    /// For timing: noise stands in for the embedding and the LM head.
    #[serde(default)]
    random: bool,
    /// For a target whose config this program cannot read itself.
    #[serde(flatten)]
    foreign: Option<Foreign>,
}

/// The `process` node.
pub struct Process {
    params: Params,
    context: Context,
    ports: [Vec<Port>; 2],
    devices: Vec<DeviceName>,
    /// The process that described the node, until it becomes the first replica.
    first: Mutex<Option<(Child, Memory)>>,
    described: Described,
    /// The target that it runs, with what its features hold.
    target: Option<(Arc<TargetModel>, Tapped)>,
    vocabulary: Option<u32>,
    /// Where its inputs' features lie.
    origins: Vec<Device>,
    /// For each input, whether it has a drafter's metrics.
    takes_metrics: Vec<bool>,
    output: Description,
}

impl Process {
    fn start(&self, replica: usize) -> NodeResult<(Child, Memory)> {
        #[derive(Deserialize)]
        struct Hello {
            protocol: u64,
        }
        let Self { params, context, .. } = self;
        let memory = Memory::new()?;
        let mut child = Child::start(&params.command, params.timeout.0, context)?;
        let [inputs, outputs] = self
            .ports
            .each_ref()
            .map(|ports| ports.iter().map(|port| json!({"name": port.name, "type": port.item})).collect::<Value>());
        let hello = json!({
            "protocol": PROTOCOL, "name": context.name, "params": params.params, "device": self.devices[replica],
            "replica": replica, "replicas": self.devices.len(), "rank": context.rank.index, "ranks": context.rank.count,
            "seed": context.seed, "folder": context.output().join(&context.name), "inputs": inputs, "outputs": outputs,
            "memory": memory.paths(),
        });
        match child.call("hello", hello)? {
            Hello { protocol: PROTOCOL } => Ok((child, memory)),
            Hello { protocol } => {
                Err(child.fail(&format!("speaks version {protocol} of the protocol, not {PROTOCOL}")))
            }
        }
    }

    fn ask_for_description(&mut self) -> NodeResult {
        let (mut child, memory) = self.start(0)?;
        self.described = child.call("describe", json!({}))?;
        *self.first.get_mut() = Some((child, memory));
        Ok(())
    }

    /// As far as its ports tell.
    fn may_be_sink(&self) -> bool {
        self.ports[1].is_empty() && self.ports[0].iter().all(|port| port.item == Metrics::TYPE)
    }

    fn carries(&self, side: usize, kind: &str) -> bool {
        self.ports[side].iter().any(|port| port.item == kind)
    }
}

impl Node for Process {
    type Params = Params;

    const ADVICE: &'static str = "list more devices for it, each of which is another process, or speed its program up";

    fn declare() -> Declaration {
        Declaration {
            kind: "process",
            about: "Runs a program of your own as a node, with the ports that its parameters declare.",
            inputs: vec![],
            outputs: vec![],
            placement: Placement::Replicas,
        }
    }

    fn ports(params: &Params) -> Option<[Vec<Port>; 2]> {
        Some(params.ports())
    }

    fn check(params: &Params) -> Vec<(&'static str, String)> {
        params.faults()
    }

    fn new(params: Params, context: Context) -> NodeResult<Self> {
        Ok(Self {
            ports: params.ports(),
            devices: context.devices.iter().map(|&name| devices::name(devices::device_id(name))).collect(),
            params,
            context,
            first: Mutex::default(),
            described: Described::default(),
            target: None,
            vocabulary: None,
            origins: Vec::new(),
            takes_metrics: Vec::new(),
            output: Description::default(),
        })
    }

    fn needs(&mut self, needs: &mut Needs) -> NodeResult {
        if self.may_be_sink() {
            return Ok(());
        }
        self.ask_for_description()?;
        // Its features are copies, so the target's own buffers wait on no edge after it.
        needs.take_all::<Vec<Outlet>>(need::OUTLETS)?;
        if let Some(DescribedFeatures { model, taps, final_state, random, foreign }) = self.described.features.take() {
            let source = devices::source(&model, &self.context)?;
            let model = foreign.map_or_else(
                || TargetModel::open(source.clone(), random.then_some(self.context.seed)),
                |f| TargetModel::foreign(source.clone(), f),
            )?;
            let taps = crate::target_forward::settle_taps(&model, taps.as_deref(), needs)?;
            let final_state = needs.take(need::FINAL_STATE)?.unwrap_or(false) && final_state;
            self.target = Some((Arc::new(model), Tapped { taps, final_state }));
        }
        self.vocabulary = needs.get(need::VOCABULARY)?;
        Ok(())
    }

    fn plan(&mut self) -> NodeResult {
        if self.context.find::<Remarks>().is_some() && !self.only_watches() {
            Remarks::add(
                &self.context,
                "a plugin's memory and time are unknown, and are in none of these figures".into(),
            );
        }
        Ok(())
    }

    fn describe(&mut self, inputs: &[Description]) -> NodeResult<Description> {
        self.takes_metrics = inputs.iter().map(|input| input.get().is_ok_and(|&AreMetrics(are)| are)).collect();
        if self.may_be_sink() && !self.only_watches() {
            self.ask_for_description()?;
        }
        let with_features = inputs.iter().filter(|input| input.get::<FeaturesInfo>().is_ok());
        self.origins = with_features
            .clone()
            .flat_map(|input| input.get::<FeaturesInfo>().ok())
            .flat_map(|info| info.devices.clone())
            .collect();
        let mut output = with_features.chain(inputs).next().cloned().unwrap_or_default().with(AreMetrics(false));
        if let Some(steps) = self.described.steps {
            output = output.with(Steps(steps));
        }
        if let Some(DescribedRows { model, most_tokens, most_rows }) = self.described.rows.take() {
            let chat = Chat::load(&devices::source(&model, &self.context)?, &ChatOptions::default())?.map(Arc::new);
            let most_tokens = most_tokens.max(1) as usize;
            let most_rows = most_rows.max(1) as usize;
            output = output.with(RowsInfo {
                model,
                chat,
                mask_token: None,
                max_length: most_tokens,
                most_tokens,
                most_rows,
            });
        }
        let makes_features = self.carries(1, Features::TYPE);
        if makes_features || self.carries(1, Rows::TYPE) {
            let rows = output
                .get::<RowsInfo>()
                .map_err(|_| "a plugin that makes rows must give `rows` and `steps` in describe")?;
            let passed = output.get::<FeaturesInfo>().ok().map(|info| (info.model.clone(), info.tapped.clone()));
            match self.target.clone().or(passed) {
                Some((model, tapped)) => {
                    let most_bytes = Dtype::F32.bytes(rows.most_tokens, model.spec.feature_width(&tapped));
                    output = output.with(FeaturesInfo {
                        model,
                        tapped,
                        devices: vec![devices::host(&self.context)?],
                        most_bytes,
                    });
                }
                None if makes_features => {
                    return Err("a plugin that makes features must give `features` in describe".into());
                }
                None => {}
            }
        }
        self.output = output.clone();
        Ok(output)
    }

    fn params(&self) -> &Params {
        &self.params
    }

    fn devices(&self) -> Option<Vec<DeviceName>> {
        Some(self.devices.clone())
    }

    fn identity(&self) -> NodeResult<Value> {
        // Folders differ from machine to machine.
        let word =
            |word: &String| Path::new(word).file_name().map_or(word.clone(), |name| name.to_string_lossy().into());
        let arguments: Vec<_> = self.params.command[1..].iter().map(word).collect();
        let of_target =
            self.target.as_ref().map(|(model, tapped)| model.identity(model.spec.depth(tapped))).transpose()?;
        let own = json!({"arguments": arguments, "identity": self.described.identity, "taps": self.target.as_ref().map(|(_, tapped)| &tapped.taps)});
        identity(&self.params, &["command", "timeout"], [own, of_target.unwrap_or_default()])
    }

    fn only_watches(&self) -> bool {
        self.may_be_sink() && self.takes_metrics.iter().all(|&is| is)
    }

    fn worker(&self, replica: usize) -> NodeResult<Box<dyn Worker + '_>> {
        if self.only_watches() {
            return Ok(Box::new(sink::Sink::start(&self.context, self.ports[0].len(), || self.replica(replica))));
        }
        self.replica(replica)
    }
}

impl Process {
    fn replica(&self, replica: usize) -> NodeResult<Box<dyn Worker + '_>> {
        let first = self.first.lock().take_if(|_| replica == 0);
        let (mut child, memory) = first.map_or_else(|| self.start(replica), Ok)?;
        let rows = self.output.get::<RowsInfo>().ok();
        let features = self.output.get::<FeaturesInfo>().ok();
        let start = json!({
            "steps": self.output.get::<Steps>().ok().map(|steps| steps.0),
            "rows": rows.map(|rows| json!({"model": rows.model, "most_tokens": rows.most_tokens, "most_rows": rows.most_rows})),
            "features": features.map(|FeaturesInfo { model, tapped, .. }| json!({"model": model.source.name(), "taps": tapped.taps, "final_state": tapped.final_state, "hidden_size": model.spec.hidden})),
        });
        child.call::<IgnoredAny>("start", start)?;
        let vocabulary = self.vocabulary.or(features.map(|info| info.model.spec.vocabulary as u32));
        let limits = Limits { rows, features, vocabulary };
        let wire = Wire::new(memory, limits, &devices::host(&self.context)?, &self.origins)?;
        Ok(Box::new(replica::Replica::new(self, child, wire, replica)))
    }
}
