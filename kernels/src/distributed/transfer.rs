//! Tensors handed from one stream or device to another, without either waiting.

use std::collections::hash_map::{Entry, HashMap};
use std::sync::Arc;

use crate::cuda::Event;
use crate::ops::Convert;
use crate::{Device, DeviceId, Pool, Result, Stream, Tensor};

/// A tensor with the event that completes it.
#[derive(Clone)]
pub struct Parcel {
    tensor: Tensor,
    device: Device,
    ready: Option<Arc<Event>>,
}

impl Parcel {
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

/// Brings parcels to one device. Copies run on streams of their own, beside the computing on both ends.
pub struct Courier {
    destination: Device,
    pool: Pool,
    /// A copy stream for each GPU that drives a copy.
    streams: HashMap<DeviceId, Stream>,
}

impl Courier {
    /// A courier for parcels that come from `origins`. Between a GPU and the CPU it uses pinned memory.
    pub fn new(destination: &Device, origins: &[Device]) -> Self {
        let pinned = origins.iter().find_map(Device::card).filter(|_| !destination.is_gpu());
        let pool = pinned.map_or_else(|| destination.pool(), |card| card.pinned_pool());
        Self { destination: destination.clone(), pool, streams: HashMap::new() }
    }

    /// The buffers that arriving parcels are copied into.
    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    /// The same values on the destination. A parcel that is already there is not copied.
    pub fn bring(&mut self, parcel: &Parcel) -> Result<Parcel> {
        if parcel.device.shares_memory_with(&self.destination) {
            return Ok(parcel.clone());
        }
        let driver = if self.destination.is_gpu() { &self.destination } else { &parcel.device };
        let stream = match self.streams.entry(driver.id()) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(driver.stream()?),
        };
        let _span = tracing::trace_span!("copy", to = %self.destination.id(), bytes = parcel.bytes()).entered();
        let source = parcel.open(stream)?;
        let target = self.pool.take(source.rows(), source.cols(), source.dtype())?;
        stream.gpu()?.copy(&source, &target)?;
        let arrived = Parcel { device: self.destination.clone(), ..Parcel::new(stream, target)? };
        stream.pace()?;
        Ok(arrived)
    }

    /// A parcel's values as they are, complete, for a courier whose destination is a CPU.
    pub fn fetch(&mut self, parcel: &Parcel) -> Result<Tensor> {
        let Parcel { tensor, ready, .. } = self.bring(parcel)?;
        ready.iter().try_for_each(|ready| ready.synchronize())?;
        Ok(tensor)
    }

    /// A parcel's values in the activation type of `stream`, which must be on the destination. The tensor is for work
    /// given to the stream from now until its next [`Stream::pace`].
    pub fn deliver(&mut self, parcel: &Parcel, stream: &Stream) -> Result<Tensor> {
        let tensor = self.bring(parcel)?.open(stream)?;
        if tensor.dtype() == stream.dtype() {
            return Ok(tensor);
        }
        let converted = self.pool.take(tensor.rows(), tensor.cols(), stream.dtype())?;
        stream.run(Convert { x: &tensor, out: &converted })?;
        stream.hold(&converted);
        Ok(converted)
    }
}
