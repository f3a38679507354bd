//! A CUDA stream, with the tensors that its pending work still uses.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::result::{self, stream::StreamKind};
use cudarc::driver::sys::{self, CUevent_flags as EventFlags};
use parking_lot::Mutex;

use super::gpu::{OnDrop, out_of_memory};
use super::staging::Staging;
use super::{Argument, Gpu, Grid, Handle};
use crate::memory::{Block, Place};
use crate::{Error, Result, Tensor};

/// How many batches of work may wait on the GPU before the host is held back.
const BATCHES_AHEAD: usize = 2;

/// A point in a queue's work.
pub(crate) struct Event {
    raw: Handle<sys::CUevent>,
    gpu: Arc<Gpu>,
}

impl Event {
    pub(crate) fn synchronize(&self) -> Result<()> {
        self.gpu.bind()?;
        // SAFETY: the event lives as long as `self`.
        Ok(unsafe { result::event::synchronize(self.raw.0) }?)
    }

    fn is_done(&self) -> bool {
        // SAFETY: the event lives as long as `self`.
        unsafe { result::event::query(self.raw.0) }.is_ok()
    }

    /// Waits for this timestamp, and returns the time since an earlier one.
    pub(crate) fn since(&self, start: &Self) -> Result<Duration> {
        self.synchronize()?;
        // SAFETY: both events are alive and complete.
        let milliseconds = unsafe { result::event::elapsed(start.raw.0, self.raw.0) }?;
        Ok(Duration::from_secs_f32(milliseconds.max(1e-6) / 1e3))
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: destroyed once; the driver defers it while the event is pending.
        let _ = self.gpu.bind().map(|()| unsafe { result::event::destroy(self.raw.0) });
    }
}

/// Shared with the blocks that are freed in this stream's order.
struct RawStream {
    handle: Handle<sys::CUstream>,
    gpu: Arc<Gpu>,
}

impl RawStream {
    fn bound(&self) -> Result<sys::CUstream> {
        self.gpu.bind()?;
        Ok(self.handle.0)
    }
}

impl Drop for RawStream {
    fn drop(&mut self) {
        // SAFETY: destroyed once; the driver defers it while work is pending.
        let _ = self.bound().map(|stream| unsafe { result::stream::destroy(stream) });
    }
}

#[derive(Default)]
struct Held {
    current: Vec<Tensor>,
    batches: VecDeque<(Event, Vec<Tensor>)>,
}

pub(crate) struct Queue {
    stream: Arc<RawStream>,
    held: Mutex<Held>,
    /// While launches are recorded, the tensors that they are given.
    noted: Mutex<Option<Vec<Tensor>>>,
    staging: Mutex<Staging>,
    workspace: Arc<Block>,
}

impl Queue {
    pub(crate) fn new(gpu: &Arc<Gpu>) -> Result<Self> {
        gpu.bind()?;
        let handle = Handle(result::stream::create(StreamKind::NonBlocking)?);
        Ok(Self {
            stream: Arc::new(RawStream { handle, gpu: gpu.clone() }),
            held: Mutex::default(),
            noted: Mutex::default(),
            staging: Mutex::new(Staging::new(gpu)?),
            workspace: gpu.alloc(super::blas::WORKSPACE_BYTES)?,
        })
    }

    pub(crate) fn gpu(&self) -> &Arc<Gpu> {
        &self.stream.gpu
    }

    /// The stream's handle, with its GPU made the calling thread's.
    pub(crate) fn bound(&self) -> Result<sys::CUstream> {
        self.stream.bound()
    }

    /// Calls `copy` with pinned memory for a tensor like this one, of at most [`STAGING_BYTES`](super::STAGING_BYTES).
    pub(crate) fn staged(&self, like: &Tensor, copy: impl FnOnce(&Tensor) -> Result<()>) -> Result<()> {
        let mut staging = self.staging.lock();
        copy(&staging.take(like, self)?)
    }

    pub(super) fn workspace(&self) -> &Arc<Block> {
        &self.workspace
    }

    /// Zeroed device memory. With `ordered`, it is taken and freed in stream order and no other stream may use it.
    pub(crate) fn zeros(&self, bytes: usize, ordered: bool) -> Result<Arc<Block>> {
        let stream = self.bound()?;
        let place = Place::Gpu(self.gpu().ordinal());
        let block = if ordered {
            // SAFETY: the stream is alive.
            let address = unsafe { result::malloc_async(stream, bytes.max(1)) }.map_err(out_of_memory(place, bytes))?;
            let owner = self.stream.clone();
            // SAFETY: the free follows, in the stream, all work that uses the memory.
            let free = OnDrop(move || drop(owner.bound().map(|stream| unsafe { result::free_async(address, stream) })));
            Block::new(address as usize, bytes, place, free)
        } else {
            self.gpu().alloc(bytes)?
        };
        // SAFETY: the block has `bytes` bytes.
        unsafe { result::memset_d8_async(block.address as u64, 0, bytes, stream) }?;
        Ok(block)
    }

    /// Runs `work`, and returns the tensors that its kernels were given too.
    pub(crate) fn noting_tensors<T>(&self, work: impl FnOnce() -> T) -> (T, Vec<Tensor>) {
        *self.noted.lock() = Some(Vec::new());
        (work(), self.noted.lock().take().unwrap_or_default())
    }

    /// Admits a kernel's argument, or refuses a tensor that this GPU's kernels cannot reach.
    pub(crate) fn expect_here(&self, tensor: &Tensor) -> Result<()> {
        let here = Place::Gpu(self.gpu().ordinal());
        if tensor.place() == here {
            self.noted.lock().iter_mut().for_each(|noted| noted.push(tensor.clone()));
            return Ok(());
        }
        Err(Error::Shape { name: "a kernel's argument", expected: format!("in {here}"), found: format!("{tensor:?}") })
    }

    /// # Safety
    /// As for [`Stream::launch`](crate::Stream::launch).
    pub(crate) unsafe fn launch(&self, function: sys::CUfunction, grid: Grid, args: &[&dyn Argument]) -> Result<()> {
        if grid.blocks.contains(&0) {
            return Ok(());
        }
        let blocks = (grid.blocks[0] as u32, grid.blocks[1] as u32, 1);
        let threads = (grid.threads as u32, 1, 1);
        let stream = self.bound()?;
        // SAFETY: the driver copies the parameters before it returns; the caller vouches for the rest.
        self.with_parameters(args, |all| unsafe {
            result::launch_kernel(function, blocks, threads, grid.shared as u32, stream, all)
        })
    }

    /// Calls `launch` with a pointer to each argument's bytes.
    pub(super) fn with_parameters(
        &self,
        args: &[&dyn Argument],
        launch: impl FnOnce(&mut [*mut std::ffi::c_void]) -> Result<(), cudarc::driver::DriverError>,
    ) -> Result<()> {
        args.iter().filter_map(|arg| arg.tensor()).try_for_each(|tensor| self.expect_here(tensor))?;
        let words: Vec<_> = args.iter().map(|arg| arg.words()).collect();
        let bytes = args.iter().zip(&words).map(|(arg, words)| arg.long().unwrap_or(words));
        Ok(launch(&mut bytes.map(|bytes| bytes.as_ptr().cast_mut().cast()).collect::<Vec<_>>())?)
    }

    /// Copies between any two places on the copy engines. Both tensors must be held until it is done.
    pub(crate) fn copy(&self, from: &Tensor, to: &Tensor) -> Result<()> {
        to.expect_like("a copy's destination", from)?;
        let stream = self.bound()?;
        let size = from.dtype().size();
        if from.is_contiguous() && to.is_contiguous() {
            // SAFETY: both tensors have that many bytes.
            return Ok(unsafe { sys::cuMemcpyAsync(to.address() as u64, from.address() as u64, from.bytes(), stream) }
                .result()?);
        }
        let kind = |tensor: &Tensor| match tensor.place().is_host() {
            true => sys::CUmemorytype::CU_MEMORYTYPE_HOST,
            false => sys::CUmemorytype::CU_MEMORYTYPE_DEVICE,
        };
        let copy = sys::CUDA_MEMCPY2D {
            srcXInBytes: 0,
            srcY: 0,
            srcMemoryType: kind(from),
            srcHost: from.address() as *const _,
            srcDevice: from.address() as u64,
            srcArray: std::ptr::null_mut(),
            srcPitch: from.pitch(),
            dstXInBytes: 0,
            dstY: 0,
            dstMemoryType: kind(to),
            dstHost: to.address() as *mut _,
            dstDevice: to.address() as u64,
            dstArray: std::ptr::null_mut(),
            dstPitch: to.pitch(),
            WidthInBytes: from.cols() * size,
            Height: from.rows(),
        };
        // SAFETY: the description covers exactly the two tensors.
        Ok(unsafe { sys::cuMemcpy2DAsync_v2(&copy, stream) }.result()?)
    }

    fn record(&self, flags: EventFlags) -> Result<Event> {
        let stream = self.bound()?;
        let event = Event { raw: Handle(result::event::create(flags)?), gpu: self.gpu().clone() };
        // SAFETY: the event and the stream are alive and of one context.
        unsafe { result::event::record(event.raw.0, stream) }?;
        Ok(event)
    }

    /// An event after the work given so far. A thread that waits for it sleeps instead of spinning.
    pub(crate) fn event(&self) -> Result<Event> {
        self.record(EventFlags::CU_EVENT_BLOCKING_SYNC)
    }

    /// Like [`Queue::event`], for timing.
    pub(crate) fn timestamp(&self) -> Result<Event> {
        self.record(EventFlags::CU_EVENT_DEFAULT)
    }

    /// Makes later work wait for an event of any queue, without the host waiting.
    pub(crate) fn wait_for(&self, event: &Event) -> Result<()> {
        let flags = sys::CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT;
        // SAFETY: the event and the stream are alive.
        Ok(unsafe { result::stream::wait_event(self.bound()?, event.raw.0, flags) }?)
    }

    pub(crate) fn hold(&self, tensor: Tensor) {
        self.held.lock().current.push(tensor);
    }

    pub(crate) fn pace(&self) -> Result<()> {
        let mut held = self.held.lock();
        let batch = (self.event()?, std::mem::take(&mut held.current));
        held.batches.push_back(batch);
        while let Some((event, _)) = held.batches.front() {
            if held.batches.len() > BATCHES_AHEAD {
                event.synchronize()?;
            } else if !event.is_done() {
                break;
            }
            held.batches.pop_front();
        }
        Ok(())
    }

    pub(crate) fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is alive.
        unsafe { result::stream::synchronize(self.bound()?) }?;
        *self.held.lock() = Held::default();
        Ok(())
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // Held buffers go back to their pools now, where another stream could take them.
        let _ = self.synchronize();
    }
}
