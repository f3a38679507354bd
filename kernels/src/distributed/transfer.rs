//! Tensors handed from one stream or device to another, without either waiting.

use std::collections::hash_map::{Entry, HashMap};
use std::sync::Arc;

use crate::cuda::Event;
use crate::ops::Convert;
use crate::{Device, DeviceId, Pool, Result, Stream, Tensor};

/// A tensor with the event that completes it.
#[derive(Clone)]
pub struct Transfer {
    tensor: Tensor,
    device: Device,
    ready: Option<Arc<Event>>,
}

impl Transfer {
    /// Wraps a tensor that the work given to `stream` so far completes.
    pub fn new(stream: &Stream, tensor: Tensor) -> Result<Self> {
        stream.hold(&tensor);
        let ready = stream.queue.as_ref().map(|queue| queue.event().map(Arc::new)).transpose()?;
        Ok(Self { tensor, device: stream.device().clone(), ready })
    }

    /// The size of the tensor.
    pub fn bytes(&self) -> usize {
        self.tensor.bytes()
    }

    /// The tensor, for work given to `stream` from now until its next [`Stream::pace`].
    fn open(&self, stream: &Stream) -> Result<Tensor> {
        match (&self.ready, &stream.queue) {
            (Some(ready), Some(queue)) => queue.wait_for(ready)?,
            (Some(ready), None) => ready.synchronize()?,
            (None, _) => {}
        }
        stream.hold(&self.tensor);
        Ok(self.tensor.clone())
    }
}

/// Copies transfers to one device. Copies run on streams of their own, beside the computing on both ends.
pub struct DeviceCopier {
    destination: Device,
    origins: Vec<Device>,
    pool: Pool,
    /// A copy stream for each GPU that drives a copy.
    streams: HashMap<DeviceId, Stream>,
}

fn copy_stream<'a>(streams: &'a mut HashMap<DeviceId, Stream>, from: &Device, to: &Device) -> Result<&'a Stream> {
    let driver = if to.is_gpu() { to } else { from };
    Ok(match streams.entry(driver.id()) {
        Entry::Occupied(entry) => entry.into_mut(),
        Entry::Vacant(entry) => entry.insert(driver.stream()?),
    })
}

impl DeviceCopier {
    /// A copier for transfers that come from `origins`. Between a GPU and the CPU it uses pinned memory.
    pub fn new(destination: &Device, origins: &[Device]) -> Self {
        let pinned = origins.iter().find_map(Device::gpu).filter(|_| !destination.is_gpu());
        let pool = pinned.map_or_else(|| destination.pool(), |gpu| gpu.pinned_pool());
        Self { destination: destination.clone(), origins: origins.into(), pool, streams: HashMap::new() }
    }

    /// The buffers that arriving transfers are copied into.
    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    /// Takes `count` buffers and all else that copies will need, so that nothing is allocated while items flow.
    pub fn stock(&mut self, count: usize, bytes: usize) -> Result<()> {
        for origin in self.origins.iter().filter(|origin| !origin.shares_memory_with(&self.destination)) {
            self.destination.reach(origin)?;
            copy_stream(&mut self.streams, origin, &self.destination)?;
        }
        self.pool.stock(count, bytes)
    }

    /// The same values on the destination. A transfer that is already there is not copied.
    pub fn copy(&mut self, transfer: &Transfer) -> Result<Transfer> {
        if transfer.device.shares_memory_with(&self.destination) {
            return Ok(transfer.clone());
        }
        let stream = copy_stream(&mut self.streams, &transfer.device, &self.destination)?;
        let _span = tracing::trace_span!("copy", to = %self.destination.id(), bytes = transfer.bytes()).entered();
        let source = transfer.open(stream)?;
        let target = self.pool.take(source.rows(), source.cols(), source.dtype())?;
        stream.gpu()?.copy(&source, &target)?;
        let arrived = Transfer { device: self.destination.clone(), ..Transfer::new(stream, target)? };
        stream.pace()?;
        Ok(arrived)
    }

    /// A transfer's values as they are, complete, for a copier whose destination is a CPU.
    pub fn copy_to_host(&mut self, transfer: &Transfer) -> Result<Tensor> {
        let Transfer { tensor, ready, .. } = self.copy(transfer)?;
        ready.iter().try_for_each(|ready| ready.synchronize())?;
        Ok(tensor)
    }

    /// A transfer's values in the activation type of `stream`, which must be on the destination. The tensor is for work
    /// given to the stream from now until its next [`Stream::pace`].
    pub fn receive(&mut self, transfer: &Transfer, stream: &Stream) -> Result<Tensor> {
        let tensor = self.copy(transfer)?.open(stream)?;
        if tensor.dtype() == stream.dtype() {
            return Ok(tensor);
        }
        let converted = self.pool.take(tensor.rows(), tensor.cols(), stream.dtype())?;
        stream.run(Convert { x: &tensor, out: &converted })?;
        stream.hold(&converted);
        Ok(converted)
    }
}
