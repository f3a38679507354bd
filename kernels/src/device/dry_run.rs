//! A stream that runs nothing, and notes the modules, tunings and costs that real work would meet.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use parking_lot::Mutex;
use rayon::prelude::*;

use super::cost::Charge;
use super::{Cost, Device, OpCost, Stream};
use crate::cuda::{Argument, Module};
use crate::tuner::Tunable;
use crate::{Result, Tensor};

type Tuning = Box<dyn Fn(&Stream) -> Result<()> + Send>;

#[derive(Default)]
struct Notes {
    modules: HashSet<Module>,
    keys: HashSet<(&'static str, String)>,
    tunings: Vec<Tuning>,
    /// What the kernel cache has said of each key's time.
    seconds: HashMap<(&'static str, String), Option<f64>>,
    cost: Cost,
    /// Set inside an operation that has stated its cost, which covers all that it launches.
    is_charged: bool,
    siblings: Vec<Arc<Stream>>,
    /// Without a purpose: the frozen tensors that the plan lacks, and the bytes that it would grow by.
    frozen: HashSet<String>,
    unplanned: usize,
}

pub(super) struct DryRun {
    /// What its allocations are entered under in the memory plan.
    pub(super) purpose: String,
    notes: Mutex<Notes>,
}

impl DryRun {
    pub(super) fn new(purpose: String) -> Self {
        Self { purpose, notes: Mutex::default() }
    }

    /// Enters an allocation, or the frozen tensor of that key, in the device's plan or in its own count.
    pub(super) fn reserve(&self, key: Option<String>, bytes: usize, device: &Device) {
        let store = &device.0.store;
        match key {
            key if self.purpose.is_empty() => {
                let mut notes = self.notes.lock();
                if key.is_none_or(|key| !store.has_planned(&key) && notes.frozen.insert(key)) {
                    notes.unplanned += bytes;
                }
            }
            Some(key) => store.reserve_frozen(key, bytes),
            None => store.reserve(&self.purpose, bytes),
        }
    }

    pub(super) fn adopt(&self, sibling: Arc<Stream>) {
        self.notes.lock().siblings.push(sibling);
    }

    pub(super) fn charge_seconds(&self, seconds: f64) {
        self.notes.lock().cost.0.push(Charge { cost: OpCost { seconds, ..OpCost::moving(0) }, measured: None });
    }

    /// Notes the cost of the operation that `run` goes through.
    pub(super) fn charge(&self, cost: OpCost, run: impl FnOnce() -> Result<()>) -> Result<()> {
        let mut notes = self.notes.lock();
        if notes.is_charged || cost == OpCost::moving(0) {
            drop(notes);
            return run();
        }
        notes.cost.0.push(Charge { cost, measured: None });
        notes.is_charged = true;
        drop(notes);
        let result = run();
        self.notes.lock().is_charged = false;
        result
    }

    /// A launch whose cost nobody has stated counts as one pass over its tensors.
    pub(super) fn note_launch(&self, module: &Module, args: &[&dyn Argument]) {
        let mut notes = self.notes.lock();
        notes.modules.insert(module.clone());
        if !notes.is_charged {
            let bytes = args.iter().filter_map(|arg| arg.tensor()).map(Tensor::bytes).sum();
            notes.cost.0.push(Charge { cost: OpCost::moving(bytes), measured: None });
        }
    }

    /// Notes a kernel to tune, at its own size and every smaller one.
    pub(super) fn note_tuning<T: Tunable>(&self, kernel: T, device: &Device) {
        let mut notes = self.notes.lock();
        for kernel in std::iter::successors(Some(kernel), T::smaller).take_while(|_| !device.is_simulated()) {
            if notes.keys.insert((T::KERNEL, kernel.key())) {
                notes.modules.extend(device.0.tuner.modules(&kernel, device));
                notes.tunings.push(Box::new(move |stream| stream.device().0.tuner.choose(&kernel, stream).map(drop)));
            }
        }
    }
}

impl Stream {
    /// In a dry run, gives the running operation the cached time of a tuned kernel, of whose key it has this `share`.
    pub(crate) fn charge_tuned_time<T: Tunable>(&self, kernel: &T, share: f64) {
        let device = self.device();
        let Some(dry_run) = self.dry_run.as_ref().filter(|_| !device.is_simulated()) else { return };
        let mut notes = dry_run.notes.lock();
        let seconds =
            *notes.seconds.entry((T::KERNEL, kernel.key())).or_insert_with(|| device.0.tuner.seconds(kernel, device));
        // Far below a bucket's size, time is not in proportion.
        let measured = seconds.map(|seconds| seconds * share.max(0.5));
        if let Some(charge) = notes.cost.0.last_mut() {
            charge.measured = measured;
        }
    }

    /// The operations that this dry run has met since the last call.
    pub fn take_cost(&self) -> Cost {
        let Some(dry_run) = &self.dry_run else { return Cost::default() };
        let mut notes = dry_run.notes.lock();
        let mut cost = std::mem::take(&mut notes.cost);
        cost.0.extend(notes.siblings.iter().flat_map(|sibling| sibling.take_cost().0));
        cost
    }

    /// The bytes that what a [`Device::costing`] stream has allocated and borrowed would add to its device's plan.
    pub fn unplanned_bytes(&self) -> usize {
        self.dry_run.as_ref().map_or(0, |dry_run| dry_run.notes.lock().unplanned)
    }

    /// Loads every module and tunes every kernel that this dry run met, reporting (done, total) as it goes.
    pub fn warm_up(&self, progress: &dyn Fn(usize, usize)) -> Result<()> {
        let Some(dry_run) = &self.dry_run else { return Ok(()) };
        let Notes { modules, tunings, siblings, .. } = std::mem::take(&mut *dry_run.notes.lock());
        siblings.iter().try_for_each(|sibling| sibling.warm_up(progress))?;
        let device = self.device();
        if let Some(gpu) = device.gpu() {
            modules.par_iter().try_for_each(|module| gpu.load(module, device.0.tuner.cache()).map(drop))?;
        }
        let stream = device.stream()?;
        for (done, tuning) in tunings.iter().enumerate() {
            tuning(&stream)?;
            progress(done + 1, tunings.len());
        }
        stream.synchronize()
    }
}
