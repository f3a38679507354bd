//! `plan`: a pipeline's memory and time, from its configs alone.

use std::collections::{BTreeMap, HashMap};

use bytesize::ByteSize;
use dflash_engine::Pipeline;
use dflash_kernels::{Device, DeviceId, DeviceOptions, GpuModel, Rates};
use dflash_nodes::forecast::{Forecast, Workload};
use serde::Serialize;

use crate::Failure;
use crate::watch::rounded;

/// Reads `4xH100`.
pub(crate) fn parse_gpus(text: &str) -> Result<(usize, GpuModel), String> {
    let counted = text.split_once(['x', 'X']).and_then(|(count, name)| Some((count.trim().parse().ok()?, name)));
    let (count, name) = counted.unwrap_or((1, text));
    let known = || format!("write it as 4xH100, with one of {}", GpuModel::ALL.map(|model| model.name).join(", "));
    GpuModel::named(name).filter(|_| (1..=1024).contains(&count)).map(|model| (count, model)).ok_or_else(known)
}

#[derive(Serialize)]
pub(crate) struct Memory {
    device: String,
    model: String,
    bytes: u64,
    free: u64,
    purposes: BTreeMap<String, u64>,
}

#[derive(Serialize)]
struct Work {
    node: String,
    /// The work that its replicas share, and what each does besides, in seconds of one device for a step.
    shared_seconds: f64,
    own_seconds: f64,
    /// How much of that comes from the kernel cache.
    measured_share: f64,
}

#[derive(Serialize)]
pub(crate) struct Stage {
    nodes: Vec<String>,
    memory: Vec<Memory>,
    steps: u64,
    rows_per_step: usize,
    tokens_per_row: f64,
    work: Vec<Work>,
    limiting: Option<String>,
    split: Option<String>,
    seconds_per_step: f64,
    seconds: f64,
}

impl Stage {
    pub(crate) fn fits(&self) -> bool {
        self.shortfall() == 0
    }

    /// The most bytes that any of its devices lacks.
    pub(crate) fn shortfall(&self) -> u64 {
        self.memory.iter().map(|memory| memory.bytes.saturating_sub(memory.free)).max().unwrap_or(0)
    }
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

/// The fastest layout to put two nodes on so many GPUs: all GPUs shared if both fit on one, or the best split.
fn best_split(workloads: &[Workload], work: &[Work], gpu_count: usize) -> Option<String> {
    let ([first, second], [a, b]) = (workloads, work) else { return None };
    let [one, other] = [first, second].map(|workload| &workload.devices[0]);
    let planned = |device: &Device| device.plan().values().sum::<u64>();
    let together = planned(one) + if one.shares_memory_with(other) { 0 } else { planned(other) };
    let on = |work: &Work, gpu_count: usize| work.shared_seconds / gpu_count as f64 + work.own_seconds;
    let split = (1..gpu_count).map(|some| {
        (
            on(a, some).max(on(b, gpu_count - some)),
            format!("{} on {some} of them and {} on {}", a.node, b.node, gpu_count - some),
        )
    });
    let shared = (together <= one.free())
        .then(|| (on(a, gpu_count) + on(b, gpu_count), format!("{} and {} together on each", a.node, b.node)));
    let (seconds, layout) =
        split.chain(shared).min_by(|x, y| x.0.total_cmp(&y.0)).filter(|_| one.is_gpu() && other.is_gpu())?;
    Some(format!("of {gpu_count} GPU(s), {layout}: {seconds:.2} s a step"))
}

fn stage(
    nodes: Vec<String>,
    forecast: &Forecast,
    gpu_count: usize,
    rates: &mut HashMap<String, Rates>,
) -> Result<Stage, Failure> {
    let mut devices = forecast.devices.opened();
    let workloads = forecast.workloads.lock();
    devices.dedup_by(|a, b| a.shares_memory_with(b));
    let memory = |device: &Device| {
        let purposes = device.plan();
        let model = device.model().into();
        Memory { device: device.id().to_string(), model, bytes: purposes.values().sum(), free: device.free(), purposes }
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
                timed.shared_seconds / workload.devices.len() as f64 + timed.own_seconds;
            work.extend((replica == 0).then_some(timed));
        }
    }
    let total = |load: &BTreeMap<&str, f64>| load.values().sum::<f64>();
    let busiest = loads.into_values().max_by(|a, b| total(a).total_cmp(&total(b))).unwrap_or_default();
    let ((steps, rows_per_step), tokens_per_row) =
        workloads.first().map(|first| (first.steps, first.typical.mean(|tokens, _| tokens))).unwrap_or_default();
    Ok(Stage {
        nodes,
        memory: devices.iter().map(memory).filter(|memory| memory.bytes > 0).collect(),
        steps,
        rows_per_step,
        tokens_per_row,
        limiting: busiest.iter().max_by(|a, b| a.1.total_cmp(b.1)).map(|(node, _)| (*node).into()),
        split: best_split(&workloads, &work, gpu_count),
        work,
        seconds_per_step: total(&busiest),
        seconds: total(&busiest) * steps as f64,
    })
}

/// Plans each stage, for these GPUs or else for this machine.
pub(crate) fn stages(pipeline: &Pipeline, gpus: Option<(usize, GpuModel)>) -> Result<Vec<Stage>, Failure> {
    let mut options = DeviceOptions::from_env();
    options.simulated = gpus;
    let forecasts = pipeline.plan(Forecast::per_stage(options))?;
    let gpu_count = gpus.map_or_else(|| dflash_kernels::cuda::gpu_count().unwrap_or(0), |(count, _)| count);
    let outline = pipeline.outline();
    let names = outline.stages().map(|nodes| nodes.iter().map(|node| node.name.clone()).collect());
    let mut rates = HashMap::new();
    names.zip(forecasts).map(|(nodes, forecast)| stage(nodes, &forecast, gpu_count, &mut rates)).collect()
}

pub(crate) fn describe(stages: &[Stage]) -> String {
    let mut lines = Vec::new();
    for (number, stage) in (1..).zip(stages) {
        lines.push(format!("Stage {number}: {}", stage.nodes.join(", ")));
        for Memory { device, model, bytes, free, purposes } in &stage.memory {
            let verdict = if bytes > free { ": it DOES NOT FIT" } else { "" };
            lines.push(format!(
                "  {device} ({model}): needs {}, and {} is free{verdict}",
                ByteSize(*bytes),
                ByteSize(*free)
            ));
            lines.extend(
                purposes.iter().map(|(purpose, bytes)| format!("    {:>10}  {purpose}", ByteSize(*bytes).to_string())),
            );
        }
        let Stage { steps, rows_per_step, tokens_per_row, seconds_per_step, .. } = stage;
        let Some(limiting) = &stage.limiting else { continue };
        lines.push(format!("  {steps} steps of {rows_per_step} rows, with {tokens_per_row:.0} tokens in the mean row"));
        lines.extend(stage.work.iter().map(|Work { node, shared_seconds, own_seconds, measured_share }| {
            let basis = match (100.0 * measured_share).round() {
                0.0 => "estimated from the device's rates".to_owned(),
                share => format!("{share:.0}% of it from tuned kernels' timings, the rest estimated"),
            };
            format!("    {:>8.3} s  a step of {node} on one device ({basis})", shared_seconds + own_seconds)
        }));
        lines.push(format!(
            "  {seconds_per_step:.2} s a step and {} in all; {limiting} takes the most",
            rounded(stage.seconds)
        ));
        lines.extend(stage.split.iter().map(|split| format!("  the fastest layout {split}")));
    }
    let seconds = stages.iter().map(|stage| stage.seconds).sum();
    lines.push(format!("Time to finish: about {}, besides downloading, loading and tuning", rounded(seconds)));
    lines.join("\n")
}
