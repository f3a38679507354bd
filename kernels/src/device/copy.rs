//! A stream's reach beyond its device: copies, host memory, and streams on other devices.

use std::sync::Arc;

use super::{Device, GpuModel, Stream};
use crate::cuda::WORKSPACE_BYTES;
use crate::memory::Block;
use crate::{Dtype, Result, Tensor};

/// What bytes cross on their way to or from a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Interconnect {
    /// PCIe, to host memory.
    Host,
    /// NVLink or PCIe, to another GPU.
    Peer,
}

impl Stream {
    /// Copies a tensor to one of the same shape and type, in the order of this stream. One of them may be in pinned
    /// memory, or if both are contiguous on another GPU. Both must live until the stream has done it.
    pub fn copy(&self, from: &Tensor, to: &Tensor) -> Result<()> {
        to.expect_like("a copy's destination", from)?;
        match &self.queue {
            Some(queue) => queue.copy(from, to),
            None if self.is_dry_run() => Ok(()),
            None if from.overlaps(to) => Err(crate::Error::Unsupported("a copy's tensors overlap".into())),
            None => self.write_bytes(to, &from.to_bytes()),
        }
    }

    /// In a dry run on a GPU, adds the time that so many bytes take to cross.
    pub fn charge_crossing(&self, bytes: usize, over: Interconnect) {
        let Some(dry_run) = self.dry_run.as_ref().filter(|_| self.device().is_gpu()) else { return };
        dry_run.charge_seconds(bytes as f64 / GpuModel::bytes_a_second(self.device().model(), over));
    }

    /// A matrix in host memory, pinned for a GPU. Its contents are unspecified, and it is not in the device's plan.
    pub fn alloc_on_host(&self, rows: usize, cols: usize, dtype: Dtype) -> Result<Tensor> {
        let bytes = dtype.bytes(rows, cols);
        let block = match &self.queue {
            Some(queue) => queue.gpu().alloc_pinned(bytes)?,
            None if self.is_dry_run() => Block::phantom(bytes),
            None => Block::host(bytes)?,
        };
        Ok(Tensor::over(block, 0, rows, cols, dtype))
    }

    /// A stream of the same kind on any device. That of a dry run shares this one's costs and its warm-up.
    pub fn sibling(&self, device: &Device) -> Result<Arc<Self>> {
        let sibling =
            Arc::new(Self::new(device.clone(), self.dry_run.as_ref().map(|dry_run| dry_run.purpose.clone()))?);
        if self.is_decoding() {
            sibling.expect_decoding();
        }
        match &self.dry_run {
            Some(dry_run) => {
                sibling.block(if device.is_gpu() { WORKSPACE_BYTES } else { 0 })?;
                dry_run.adopt(sibling.clone());
            }
            None => self.device().reach(device)?,
        }
        Ok(sibling)
    }
}
