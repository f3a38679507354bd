//! The GPUs' memory and utilisation, from NVML if the machine has it.

use std::sync::LazyLock;

use bytesize::ByteSize;
use nvml_wrapper::Nvml;

static NVML: LazyLock<Option<Nvml>> = LazyLock::new(|| Nvml::init().ok());

/// A line about `cuda:ordinal`. NVML numbers GPUs in its own way, so they are matched by their place on the bus.
pub(super) fn line(ordinal: usize) -> Option<String> {
    let gpu = NVML.as_ref()?.device_by_pci_bus_id(dflash_kernels::cuda::bus_id(ordinal)?).ok()?;
    let memory = gpu.memory_info().ok()?;
    let busy = gpu.utilization_rates().map(|rates| format!("{}% utilised, ", rates.gpu)).unwrap_or_default();
    Some(format!(
        "cuda:{ordinal}  {busy}{} of {} used  {}",
        ByteSize(memory.used),
        ByteSize(memory.total),
        gpu.name().ok()?
    ))
}
