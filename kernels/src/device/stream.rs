//! An ordered queue of work on one device.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::dry_run::DryRun;
use super::{Backend, Device, Op};
use crate::cuda::{Argument, Grid, Module, Queue};

use crate::memory::Block;
use crate::tuner::{Tunable, bucket};
use crate::{Dtype, Error, Result, Tensor};

/// Up to a whole block of tokens, a product takes as long as reading its weights does.
const DECODING_BUCKET: usize = 32;

/// Makes tuned kernels take one candidate, so that each can be checked.
pub(crate) struct Forced {
    pub(crate) index: usize,
    /// The longest list of candidates met.
    pub(crate) available: usize,
}

/// Work given to a stream runs in order: at once on a CPU, and later on a GPU.
pub struct Stream {
    device: Device,
    pub(crate) queue: Option<Queue>,
    pub(super) dry_run: Option<DryRun>,
    pub(crate) forced: Mutex<Option<Forced>>,
    /// Set during a tuning, whose memory is freed in stream order, since a plain free waits for the whole GPU.
    pub(crate) scratch: AtomicBool,
    is_decoding: AtomicBool,
}

impl Stream {
    pub(crate) fn new(device: Device, dry_run: Option<String>) -> Result<Self> {
        if device.is_simulated() && dry_run.is_none() {
            return Err(Error::Unsupported(format!("{} is a simulated GPU, which only takes dry runs", device.id())));
        }
        let queue = device.gpu().filter(|_| dry_run.is_none()).map(Queue::new).transpose()?;
        let dry_run = dry_run.map(DryRun::new);
        Ok(Self {
            device,
            queue,
            dry_run,
            forced: Mutex::default(),
            scratch: AtomicBool::new(false),
            is_decoding: AtomicBool::new(false),
        })
    }

    /// The device that the work runs on.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The device's activation type.
    pub fn dtype(&self) -> Dtype {
        self.device.dtype()
    }

    /// Whether this stream came from [`Device::dry_run`].
    pub fn is_dry_run(&self) -> bool {
        self.dry_run.is_some()
    }

    /// Runs an operation, unless its arguments do not fit together or an output aliases another operand.
    pub fn run(&self, op: impl Op) -> Result<()> {
        let path = std::any::type_name_of_val(&op).split('<').next().unwrap_or_default();
        let name = path.rsplit("::").next().unwrap_or_default();
        op.validate(self.dtype())?;
        op.operands().check_aliasing(name)?;
        let run = || if self.device.is_gpu() { op.cuda(self) } else { op.cpu(self) };
        if let Some(dry_run) = &self.dry_run {
            return dry_run.charge(op.cost(), run);
        }
        let Some(timing) = self.device.0.profile.as_ref().filter(|_| !self.scratch.load(Ordering::Relaxed)) else {
            return run();
        };
        // An operation within another is part of that one's time.
        let timing = timing.lock();
        if timing.replace(true) {
            return run();
        }
        let timed = self.synchronize().and_then(|()| self.time(run));
        timing.set(false);
        timed.map(|time| tracing::trace!(op = name, seconds = time.as_secs_f64(), "profile"))
    }

    /// A matrix of zeros.
    pub fn alloc(&self, rows: usize, cols: usize, dtype: Dtype) -> Result<Tensor> {
        Ok(Tensor::over(self.block(dtype.bytes(rows, cols))?, 0, rows, cols, dtype))
    }

    /// The same for one operation. A GPU frees it after the work given so far, and no plan counts it.
    pub(crate) fn temporary(&self, rows: usize, cols: usize, dtype: Dtype) -> Result<Tensor> {
        let bytes = dtype.bytes(rows, cols);
        let block = match &self.queue {
            _ if self.is_dry_run() => Block::phantom(bytes),
            Some(queue) => queue.zeros(bytes, true)?,
            None => Block::host(bytes)?,
        };
        Ok(Tensor::over(block, 0, rows, cols, dtype))
    }

    pub(crate) fn block(&self, bytes: usize) -> Result<Arc<Block>> {
        if let Some(dry_run) = &self.dry_run {
            dry_run.reserve(None, bytes, &self.device);
            return Ok(Block::phantom(bytes));
        }
        match &self.queue {
            Some(queue) => queue.zeros(bytes, self.scratch.load(Ordering::Relaxed)),
            None => Block::host(bytes),
        }
    }

    /// Borrows a tensor that nobody writes from the device's store. Only the first caller's `fill` runs.
    pub fn frozen<E: From<Error>>(
        &self,
        key: &str,
        (rows, cols): (usize, usize),
        dtype: Dtype,
        fill: impl FnOnce(&Tensor) -> Result<(), E>,
    ) -> Result<Tensor, E> {
        let store = &self.device.0.store;
        let key = format!("{key} {dtype:?}");
        let bytes = dtype.bytes(rows, cols);
        if let Some(dry_run) = &self.dry_run {
            dry_run.reserve(Some(key), bytes, &self.device);
            let tensor = Tensor::phantom(rows, cols, dtype);
            fill(&tensor)?;
            return Ok(tensor);
        }
        store.frozen(key, || {
            let tensor = self.alloc(rows, cols, dtype)?;
            fill(&tensor)?;
            self.synchronize()?;
            Ok(tensor)
        })
    }

    /// Runs `work` where rayon means this CPU device's threads. A dry run skips it.
    pub fn threads(&self, work: impl FnOnce() + Send) -> Result<()> {
        match &self.device.0.backend {
            _ if self.is_dry_run() => {}
            Backend::Cpu(threads) => threads.install(work),
            Backend::Cuda(_) | Backend::Simulated(_) => {
                return Err(Error::Unsupported("a CPU kernel cannot run on a GPU's stream".into()));
            }
        }
        Ok(())
    }

    /// Launches the kernel `function` of a CUDA module, unless the arguments differ in number or type from the
    /// parameters that its source declares. A dry run checks that too.
    ///
    /// # Safety
    /// The kernel must stay inside the tensors it is given. Parameters that a macro declares, or whose types are a
    /// plugin's own, are not checked and must match.
    pub unsafe fn launch(
        &self,
        module: &Module,
        function: &'static str,
        grid: Grid,
        args: &[&dyn Argument],
    ) -> Result<()> {
        module.check_launch(function, args)?;
        if let Some(dry_run) = &self.dry_run {
            dry_run.note_launch(module, args);
            return Ok(());
        }
        let queue = self.gpu()?;
        let function = queue.gpu().function(module, function, self.device.0.tuner.cache())?;
        // SAFETY: passed on to the caller.
        unsafe { queue.launch(function, grid, args) }
    }

    /// The same for a kernel that [`Queue::launch_in_clusters`] runs, which adds two arguments.
    ///
    /// # Safety
    /// As for [`Stream::launch`].
    pub(crate) unsafe fn launch_in_clusters(
        &self,
        module: &Module,
        function: &'static str,
        grid: Grid,
        args: &[&dyn Argument],
    ) -> Result<()> {
        module.check_launch(function, &[args, &[&None::<&Tensor>, &0]].concat())?;
        if let Some(dry_run) = &self.dry_run {
            dry_run.note_launch(module, args);
            return Ok(());
        }
        let queue = self.gpu()?;
        let function = queue.gpu().function(module, function, self.device.0.tuner.cache())?;
        // SAFETY: passed on to the caller.
        unsafe { queue.launch_in_clusters(function, grid, args) }
    }

    pub(crate) fn gpu(&self) -> Result<&Queue> {
        self.queue.as_ref().ok_or_else(|| Error::Unsupported("a CUDA kernel needs a GPU's stream".into()))
    }

    /// The fastest candidate of a kernel for these sizes, tuned on first use. A dry run notes the kernel for
    /// [`Stream::warm_up`], with every smaller size, and gets `None`.
    pub fn choose<T: Tunable>(&self, kernel: T) -> Result<Option<T::Candidate>> {
        if let Some(dry_run) = &self.dry_run {
            dry_run.note_tuning(kernel, &self.device);
            return Ok(None);
        }
        if let Some(forced) = &mut *self.forced.lock() {
            let candidates = kernel.candidates(&self.device)?;
            forced.available = forced.available.max(candidates.len());
            return Ok(candidates.get(forced.index % candidates.len().max(1)).cloned());
        }
        self.device.0.tuner.choose(&kernel, self).map(Some)
    }

    /// Says that products over very few tokens will be common, so that they get tunings of their own.
    pub fn expect_decoding(&self) {
        self.is_decoding.store(true, Ordering::Relaxed);
    }

    pub(super) fn is_decoding(&self) -> bool {
        self.is_decoding.load(Ordering::Relaxed)
    }

    /// The size that stands for the tokens of a product in a key, and the least such size.
    pub(crate) fn product_bucket(&self, tokens: usize) -> (usize, usize) {
        let least = if self.is_decoding() { DECODING_BUCKET } else { bucket(0) };
        (tokens.next_power_of_two().clamp(least, bucket(tokens)), least)
    }

    /// Waits until all work given so far is done.
    pub fn synchronize(&self) -> Result<()> {
        self.queue.as_ref().map_or(Ok(()), Queue::synchronize)
    }

    /// Keeps a tensor alive until the work given up to the next [`Stream::pace`] is done.
    pub fn hold(&self, tensor: &Tensor) {
        if let Some(queue) = &self.queue {
            queue.hold(tensor.clone());
        }
    }

    /// Ends a batch of work, and holds the caller back while the GPU has more than two batches before it. The GPU
    /// never runs dry over this, and the memory that the batches hold stays bounded.
    pub fn pace(&self) -> Result<()> {
        self.queue.as_ref().map_or(Ok(()), Queue::pace)
    }

    /// How long the device takes for `work`.
    pub fn time(&self, work: impl FnOnce() -> Result<()>) -> Result<Duration> {
        let Some(queue) = &self.queue else {
            let start = Instant::now();
            work()?;
            return Ok(start.elapsed());
        };
        let start = queue.timestamp()?;
        work()?;
        queue.timestamp()?.since(&start)
    }
}
