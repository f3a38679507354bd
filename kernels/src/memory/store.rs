//! What the nodes on one physical memory share: frozen tensors, and the plan of who holds how much.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use bytesize::ByteSize;
use parking_lot::Mutex;
use sysinfo::{Pid, Process, ProcessRefreshKind, ProcessesToUpdate, System};

use crate::{Error, Result, Tensor};

pub(crate) struct Store {
    /// Bytes that were free when the device was opened.
    pub(crate) free: u64,
    frozen: Mutex<HashMap<String, Arc<Mutex<Option<Tensor>>>>>,
    planned_frozen: Mutex<HashSet<String>>,
    plan: Mutex<BTreeMap<String, u64>>,
}

impl Store {
    pub(crate) fn new(free: u64) -> Arc<Self> {
        Arc::new(Self { free, frozen: Mutex::default(), planned_frozen: Mutex::default(), plan: Mutex::default() })
    }

    /// The tensor under `key`, made by the first caller while others wait for it.
    pub(crate) fn frozen<E>(&self, key: String, make: impl FnOnce() -> Result<Tensor, E>) -> Result<Tensor, E> {
        let entry = self.frozen.lock().entry(key).or_default().clone();
        let mut entry = entry.lock();
        Ok(match &*entry {
            Some(tensor) => tensor.clone(),
            None => entry.insert(make()?).clone(),
        })
    }

    pub(crate) fn reserve(&self, purpose: &str, bytes: usize) {
        if bytes > 0 && !purpose.is_empty() {
            *self.plan.lock().entry(purpose.to_owned()).or_default() += bytes as u64;
        }
    }

    /// Reserves a frozen tensor once, however many nodes borrow it.
    pub(crate) fn reserve_frozen(&self, key: String, bytes: usize) {
        if self.planned_frozen.lock().insert(key) {
            self.reserve("frozen weights", bytes);
        }
    }

    pub(crate) fn has_planned(&self, key: &str) -> bool {
        self.planned_frozen.lock().contains(key)
    }

    pub(crate) fn plan(&self) -> BTreeMap<String, u64> {
        self.plan.lock().clone()
    }

    pub(crate) fn check_fit(&self, device: String) -> Result<()> {
        let plan = self.plan();
        let needed = plan.values().sum();
        if needed <= self.free {
            return Ok(());
        }
        let purposes: Vec<_> = plan.iter().map(|(purpose, &bytes)| format!("{purpose}: {}", ByteSize(bytes))).collect();
        Err(Error::DoesNotFit { device, needed, free: self.free, purposes: purposes.join(", ") })
    }
}

/// Host memory that can be had without swapping, and within the limit of a container or a Slurm job.
pub(crate) fn free_host_memory() -> u64 {
    let own = Pid::from_u32(std::process::id());
    let mut system = System::new();
    system.refresh_memory();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[own]), false, ProcessRefreshKind::nothing());
    let cgroups = [system.cgroup_limits(), system.process(own).and_then(Process::cgroup_limits)];
    // Their `free_memory` counts the page cache as used, which after a download is all of the limit.
    let within_limits = cgroups.into_iter().flatten().map(|limits| limits.total_memory.saturating_sub(limits.rss));
    within_limits.fold(system.available_memory(), u64::min)
}

#[cfg(test)]
mod tests {
    use crate::{DeviceId, DeviceOptions, Devices, GpuModel};

    #[test]
    fn a_gpu_that_is_too_small_is_named_before_the_host() {
        let devices =
            Devices::with_options(DeviceOptions { simulated: Some((1, GpuModel::ALL[0])), ..Default::default() });
        for id in [DeviceId::Cpu(0), DeviceId::Cuda(0)] {
            devices.open(id).unwrap().reserve("too much", 1 << 50);
        }
        assert!(devices.check_fit().unwrap_err().to_string().contains("does not fit on cuda:0"));
    }
}
