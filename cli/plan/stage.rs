//! One stage's memory and time, from what its nodes forecast.

use std::collections::{BTreeMap, HashMap};
use std::fmt;

use bytesize::ByteSize;
use dflash_kernels::{Device, DeviceId, Rates};
use dflash_nodes::forecast::{Forecast, Workload};
use serde::Serialize;

use crate::Failure;
use crate::watch::rounded;

#[derive(Serialize)]
struct Memory {
    device: String,
    model: String,
    bytes: u64,
    free: u64,
    purposes: BTreeMap<String, u64>,
}

#[derive(Serialize)]
pub(super) struct Work {
    pub(super) node: String,
    /// The work that its replicas share, and what each does besides, in seconds of one device for a step.
    pub(super) shared_seconds: f64,
    own_seconds: f64,
    /// How much of that comes from the kernel cache.
    measured_share: f64,
}

#[derive(Serialize)]
pub(crate) struct Stage {
    pub(super) nodes: Vec<String>,
    memory: Vec<Memory>,
    remarks: Vec<String>,
    pub(crate) steps: u64,
    pub(crate) rows_per_step: usize,
    tokens_per_row: f64,
    pub(super) work: Vec<Work>,
    limiting: Option<String>,
    /// The fastest layout that fits, in words and as settings.
    pub(super) split: Option<String>,
    pub(super) settings: Vec<String>,
    pub(super) seconds_per_step: f64,
    pub(crate) seconds: f64,
    /// Whether all its work is on GPUs.
    #[serde(skip)]
    pub(super) is_on_gpus: bool,
}

/// What a device's work competes for. All CPU devices have one processor.
fn processor(device: &Device) -> DeviceId {
    if device.is_gpu() { device.id() } else { DeviceId::Cpu(0) }
}

fn time(workload: &Workload, rates: &Rates) -> Work {
    let mut shared = [0.0; 2];
    for (cost, times) in &workload.shared {
        shared.iter_mut().zip(cost.seconds(rates)).for_each(|(sum, seconds)| *sum += seconds * times);
    }
    let own = workload.each.seconds(rates);
    let measured_share = (shared[1] + own[1]) / (shared[0] + own[0]).max(1e-12);
    Work { node: workload.node.clone(), shared_seconds: shared[0], own_seconds: own[0], measured_share }
}

/// The share of the shared work that the busiest replica has. Those that end each step together wait for it.
fn largest_share(workload: &Workload, timed: &Work) -> f64 {
    let replicas = workload.devices.len() as f64;
    match workload.shared[..] {
        [(_, passes)] if timed.own_seconds > 0.0 => (passes / replicas).ceil() / passes.max(1.0),
        _ => 1.0 / replicas,
    }
}

impl Stage {
    pub(super) fn new(
        nodes: Vec<String>,
        forecast: &Forecast,
        remarks: Vec<String>,
        rates: &mut HashMap<String, Rates>,
    ) -> Result<Self, Failure> {
        let mut devices = forecast.devices.opened();
        let workloads = forecast.workloads.lock();
        devices.dedup_by(|a, b| a.shares_memory_with(b));
        devices.sort_by_key(|device| !device.is_gpu());
        let memory = |device: &Device| {
            let purposes = device.plan();
            let model = device.model().into();
            Memory {
                device: device.id().to_string(),
                model,
                bytes: purposes.values().sum(),
                free: device.free(),
                purposes,
            }
        };
        let mut work = Vec::new();
        let mut loads = BTreeMap::<DeviceId, BTreeMap<&str, f64>>::new();
        for workload in workloads.iter() {
            for (replica, device) in workload.devices.iter().enumerate() {
                if !rates.contains_key(device.model()) {
                    rates.insert(device.model().into(), device.rates()?);
                }
                let timed = time(workload, &rates[device.model()]);
                *loads.entry(processor(device)).or_default().entry(&workload.node).or_default() +=
                    timed.shared_seconds * largest_share(workload, &timed) + timed.own_seconds;
                work.extend((replica == 0).then_some(timed));
            }
        }
        let total = |load: &BTreeMap<&str, f64>| load.values().sum::<f64>();
        let busiest = loads.into_values().max_by(|a, b| total(a).total_cmp(&total(b))).unwrap_or_default();
        let ((steps, rows_per_step), tokens_per_row) =
            workloads.first().map(|first| (first.steps, first.typical.mean(|tokens, _| tokens))).unwrap_or_default();
        Ok(Self {
            nodes,
            memory: devices.iter().map(memory).filter(|memory| memory.bytes > 0).collect(),
            steps,
            rows_per_step,
            tokens_per_row,
            limiting: busiest.iter().max_by(|a, b| a.1.total_cmp(b.1)).map(|(node, _)| (*node).into()),
            split: None,
            settings: Vec::new(),
            remarks,
            is_on_gpus: workloads.iter().flat_map(|workload| &workload.devices).all(Device::is_gpu),
            work,
            seconds_per_step: total(&busiest),
            seconds: total(&busiest) * steps as f64,
        })
    }

    pub(crate) fn fits(&self) -> bool {
        self.shortfall(0).is_none()
    }

    /// The most bytes that any of its devices lacks if it must leave so many free, and that device.
    pub(super) fn shortfall(&self, headroom: u64) -> Option<(u64, String)> {
        let short = self.memory.iter().filter(|memory| memory.bytes + headroom > memory.free);
        short.map(|memory| (memory.bytes + headroom - memory.free, memory.device.clone())).max()
    }
}

impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.nodes.join(", "))?;
        for Memory { device, model, bytes, free, purposes } in &self.memory {
            let verdict = if bytes > free { ": it DOES NOT FIT" } else { "" };
            writeln!(f, "  {device} ({model}): needs {}, and {} is free{verdict}", ByteSize(*bytes), ByteSize(*free))?;
            purposes
                .iter()
                .try_for_each(|(purpose, bytes)| writeln!(f, "    {:>10}  {purpose}", ByteSize(*bytes).to_string()))?;
        }
        self.remarks.iter().try_for_each(|remark| writeln!(f, "  {remark}"))?;
        let Self { steps, rows_per_step, tokens_per_row, seconds_per_step, .. } = self;
        let Some(limiting) = &self.limiting else { return Ok(()) };
        writeln!(f, "  {steps} steps of {rows_per_step} rows, with {tokens_per_row:.0} tokens in the mean row")?;
        for Work { node, shared_seconds, own_seconds, measured_share } in &self.work {
            let basis = match (100.0 * measured_share).round() {
                0.0 => "estimated from the device's rates".to_owned(),
                share => format!("{share:.0}% of it from tuned kernels' timings, the rest estimated"),
            };
            writeln!(f, "    {:>8.3} s  a step of {node} on one device ({basis})", shared_seconds + own_seconds)?;
        }
        writeln!(
            f,
            "  {seconds_per_step:.2} s a step and {} in all; {limiting} takes the most",
            rounded(self.seconds)
        )?;
        self.split.iter().try_for_each(|split| writeln!(f, "  the fastest layout {split}"))?;
        self.settings
            .iter()
            .try_for_each(|setting| writeln!(f, "    --set {}", shlex::try_quote(setting).unwrap_or_default()))
    }
}
