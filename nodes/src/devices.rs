//! What the kernel nodes have in common: devices, precision, warm-up and the sizes of buffer pools.

use std::sync::Arc;

use dflash_engine::{Context, DeviceName, Event, NodeResult, Outlet};
use dflash_kernels::{Device, DeviceId, DeviceOptions, Devices, Stream};
use dflash_models::{Progress, Source};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::local_rank::first_gpu;

/// The items that a replica may hold: the one it works on, and those that its GPU has yet to finish.
pub(crate) const HELD_PER_REPLICA: usize = 4;

/// The stage's note of the tuner's choices.
pub const KERNELS: &str = "kernels";

/// The devices, and with them the tuner registry, that all nodes of a stage share.
pub fn stage_devices(context: &Context) -> Arc<Devices> {
    let open = || {
        let mut options = DeviceOptions::from_env();
        options.first_gpu = first_gpu(context).unwrap_or(0);
        Devices::with_options(options)
    };
    let own = || context.shared(open);
    context.find::<crate::forecast::Forecast>().map_or_else(own, |forecast| forecast.devices.clone())
}

/// The device that a name in a pipeline file means on this machine.
pub fn device_id(name: DeviceName) -> DeviceId {
    match name {
        DeviceName::Auto => DeviceId::auto(),
        DeviceName::Cpu(number) => DeviceId::Cpu(number),
        DeviceName::Cuda(number) => DeviceId::Cuda(number),
    }
}

/// A device for each of the node's replicas.
pub fn open_devices(context: &Context) -> NodeResult<Vec<Device>> {
    if context.devices.iter().any(|name| !matches!(name, DeviceName::Cpu(_))) {
        first_gpu(context)?;
    }
    let devices = stage_devices(context);
    let id = |&name| if name == DeviceName::Auto { devices.auto() } else { device_id(name) };
    Ok(context.devices.iter().map(|name| devices.open(id(name))).collect::<Result<_, _>>()?)
}

/// The CPU, for features that pass through host memory.
pub(crate) fn host(context: &Context) -> NodeResult<Device> {
    Ok(stage_devices(context).open(DeviceId::Cpu(0))?)
}

pub(crate) fn name(id: DeviceId) -> DeviceName {
    match id {
        DeviceId::Cpu(number) => DeviceName::Cpu(number),
        DeviceId::Cuda(number) => DeviceName::Cuda(number),
    }
}

pub(crate) fn names(devices: &[Device]) -> Vec<DeviceName> {
    devices.iter().map(|device| name(device.id())).collect()
}

/// The number type that a node computes in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Precision {
    #[default]
    Auto,
    F32,
    Bf16,
    Fp8,
}

impl Precision {
    pub(crate) fn of_products(self) -> dflash_models::Precision {
        if self == Self::Fp8 { dflash_models::Precision::Fp8 } else { dflash_models::Precision::Native }
    }

    /// A run may move between the CPU's f32 and a GPU's bf16, but not into or out of FP8.
    pub(crate) fn identity(self) -> serde_json::Value {
        serde_json::json!({"precision": if self == Self::Fp8 { "fp8" } else { "auto" }})
    }

    /// What `auto` means on these devices. Besides fp8 each back end has one precision, and the other is refused.
    pub(crate) fn on(self, devices: &[Device]) -> NodeResult<Self> {
        let native = |device: &Device| if device.is_gpu() { Self::Bf16 } else { Self::F32 };
        match devices.iter().find(|device| self != Self::Auto && native(device) != self) {
            _ if self == Self::Fp8 => Ok(self),
            Some(device) => {
                Err(format!("{} computes in {:?}, not {self:?}; set precision to auto", device.id(), native(device))
                    .to_lowercase()
                    .into())
            }
            None if devices.iter().all(|device| native(device) == native(&devices[0])) => Ok(native(&devices[0])),
            None => Ok(Self::Auto),
        }
    }
}

/// Shows slow work as the run's tasks, and gives it up when the run fails.
pub(crate) fn progress(context: &Context) -> Progress {
    let context = context.clone();
    Arc::new(move |label, done, total| {
        context.notify(Event::Task { label, done, total, bytes: true });
        !context.is_stopping()
    })
}

/// A model whose downloads and loading are shown that way.
pub(crate) fn source(name: &str, context: &Context) -> NodeResult<Source> {
    Ok(Source::new(name)?.with_progress(progress(context)))
}

/// One replica's dry run: the kernels that it met, and the arena that it needs.
pub struct DryRun {
    stream: Stream,
    /// The bytes of working memory.
    pub arena_bytes: usize,
}

impl DryRun {
    /// Makes a dry run of each replica, and enters its memory in its device's plan.
    pub fn all(
        devices: &[Device],
        context: &Context,
        dry_run: impl Fn(&Stream) -> dflash_models::Result<usize>,
    ) -> NodeResult<Vec<Self>> {
        Self::each(devices, context, "state", |_, stream| dry_run(stream))
    }

    /// The same, where each is told its number. The plan calls what stays allocated `lasting`.
    pub(crate) fn each(
        devices: &[Device],
        context: &Context,
        lasting: &str,
        dry_run: impl Fn(usize, &Stream) -> dflash_models::Result<usize>,
    ) -> NodeResult<Vec<Self>> {
        let one = |(replica, device): (usize, &Device)| {
            let stream = device.dry_run(&format!("{}'s {lasting}", context.name))?;
            let arena_bytes = dry_run(replica, &stream)?;
            device.reserve(&format!("{}'s activations", context.name), arena_bytes);
            Ok(Self { stream, arena_bytes })
        };
        devices.iter().enumerate().map(one).collect()
    }

    /// Refuses a stage that does not fit its devices, then connects them, compiles and tunes.
    pub fn warm_up(&self, context: &Context) -> NodeResult {
        let devices = stage_devices(context);
        devices.check_fit()?;
        crate::collectives::connect(context)?;
        // A resumed run keeps its kernels, also on a machine whose cache is empty.
        devices
            .tuner()
            .adopt(context.recall(KERNELS).and_then(|noted| serde_json::from_value(noted).ok()).unwrap_or_default());
        let label = &format!("tuning {} on {}", context.name, self.stream.device().id());
        self.stream.warm_up(&|done, total| {
            context.notify(Event::Task { label, done: done as u64, total: total as u64, bytes: false })
        })?;
        context.note(KERNELS, serde_json::to_value(devices.tuner().choices())?);
        Ok(())
    }
}

/// How many buffers of `bytes` each of `replicas` producers needs, to cover these edges and what their ends hold.
pub(crate) fn buffers_for(outlets: &[Outlet], bytes: usize, replicas: usize) -> usize {
    let on_edge = |outlet: &Outlet| {
        let by_bytes = outlet.bounds.bytes.map_or(usize::MAX, |most| most as usize / bytes.max(1));
        outlet.bounds.capacity.min(by_bytes) + outlet.producers * outlet.consumers + outlet.consumers * HELD_PER_REPLICA
    };
    outlets.iter().map(on_edge).sum::<usize>().div_ceil(replicas).max(HELD_PER_REPLICA)
}

/// What would speed up a node on these devices, with a remedy of its `own` last. FP8 is no gain on a CPU.
pub(crate) fn advice(devices: &[Device], precision: Precision, own: &str) -> String {
    let first = match devices[0].is_gpu() {
        false => "run it on a GPU,",
        true if precision == Precision::Fp8 => "list more devices for it,",
        true => "list more devices for it, set its precision to fp8,",
    };
    format!("{first} or {own}")
}
