//! Collectives between GPUs, by NCCL.

use std::ffi::{CStr, c_char, c_int};
use std::time::Duration;

use cudarc::driver::sys::CUstream;
use cudarc::nccl::sys::{ncclComm_t, ncclDataType_t, ncclRedOp_t, ncclUniqueId};
use parking_lot::Mutex;

use super::link::{Collective, Link, Submission, stopping};
use crate::cuda::libraries::{NCCL, functions};
use crate::cuda::{Handle, Queue, gate};
use crate::{Device, Error, Result, Stream};

functions! { NCCL:
    fn ncclGetUniqueId(id: *mut ncclUniqueId) -> c_int;
    fn ncclCommInitRank(communicator: *mut ncclComm_t, size: c_int, id: ncclUniqueId, rank: c_int) -> c_int;
    fn ncclGroupStart() -> c_int;
    fn ncclGroupEnd() -> c_int;
    fn ncclAllReduce(
        from: usize, to: usize, count: usize, dtype: ncclDataType_t, op: ncclRedOp_t, communicator: ncclComm_t, stream: CUstream,
    ) -> c_int;
    fn ncclBroadcast(
        from: usize, to: usize, count: usize, dtype: ncclDataType_t, root: c_int, communicator: ncclComm_t, stream: CUstream,
    ) -> c_int;
    fn ncclCommAbort(communicator: ncclComm_t) -> c_int;
    fn ncclGetErrorString(status: c_int) -> *const c_char;
}

/// A launch that takes longer is stuck on a lost rank. NCCL allows no abort beside it, so it is left to the process's end.
const LAUNCH_PATIENCE: Duration = Duration::from_secs(1);

fn check(status: c_int) -> Result<()> {
    if status == 0 {
        return Ok(());
    }
    // SAFETY: the text is static.
    let text = unsafe { CStr::from_ptr(ncclGetErrorString(status)?) };
    Err(Error::Collective(format!("NCCL: {}; NCCL_DEBUG=WARN shows more", text.to_string_lossy())))
}

/// Makes the calls of `work` as one, which is how a thread drives several GPUs.
fn grouped(work: impl FnOnce() -> Result<()>) -> Result<()> {
    // SAFETY: the group that starts is ended whatever `work` does.
    unsafe {
        check(ncclGroupStart()?)?;
        work().and(check(ncclGroupEnd()?))
    }
}

/// Refuses a machine without NCCL.
pub(super) fn require() -> Result<()> {
    NCCL.version().map(drop)
}

/// A new bootstrap id. The process that makes it is the one the others call.
pub(super) fn unique_id() -> Result<Vec<u8>> {
    let mut id = ncclUniqueId { internal: [0; 128] };
    // SAFETY: the pointer is valid.
    check(unsafe { ncclGetUniqueId(&mut id) }?)?;
    Ok(bytemuck::cast_slice(&id.internal).to_vec())
}

/// This process's ends of one communicator.
pub(super) struct Nccl {
    /// Collectives run beside the computing, on a stream of their own on each GPU.
    streams: Vec<Stream>,
    /// Empty once aborted.
    communicators: Mutex<Vec<Handle<ncclComm_t>>>,
}

impl Nccl {
    /// Waits until all `size` GPUs have come with the same id. Those of this process are numbered from `first`.
    pub(super) fn connect(devices: &[Device], id: &[u8], first: usize, size: usize) -> Result<Self> {
        tracing::info!("NCCL {} joins {size} GPUs", NCCL.version()?);
        let internal =
            bytemuck::cast_slice(id).try_into().map_err(|_| Error::Collective("a damaged NCCL id".into()))?;
        let streams = devices.iter().map(Device::stream).collect::<Result<Vec<_>>>()?;
        let mut communicators = vec![Handle(std::ptr::null_mut()); streams.len()];
        grouped(|| {
            (first..).zip(&streams).zip(&mut communicators).try_for_each(|((rank, stream), raw)| {
                stream.gpu()?.bound()?;
                // SAFETY: the GPU is current, and the handle stays in its place until the group has ended.
                check(unsafe {
                    ncclCommInitRank(&raw mut raw.0, size as c_int, ncclUniqueId { internal }, rank as c_int)
                }?)
            })
        })?;
        Ok(Self { streams, communicators: Mutex::new(communicators) })
    }
}

fn enqueue(collective: &Collective, communicator: ncclComm_t, queue: &Queue) -> Result<()> {
    let tensor = collective.tensor();
    queue.expect_here(tensor)?;
    let data = tensor.address();
    let stream = queue.bound()?;
    // SAFETY: the tensor is contiguous and on this GPU, and the caller keeps the communicator alive.
    check(unsafe {
        match *collective {
            Collective::AllReduce(_) => ncclAllReduce(
                data,
                data,
                tensor.count(),
                ncclDataType_t::ncclFloat32,
                ncclRedOp_t::ncclSum,
                communicator,
                stream,
            ),
            Collective::Broadcast(_, root) => ncclBroadcast(
                data,
                data,
                tensor.bytes(),
                ncclDataType_t::ncclUint8,
                root as c_int,
                communicator,
                stream,
            ),
        }
    }?)
}

impl Link for Nccl {
    fn launch(&self, submissions: &[Submission]) -> Result<()> {
        let _gate = gate::launching();
        let communicators = self.communicators.lock();
        if communicators.is_empty() {
            return Err(stopping());
        }
        grouped(|| {
            for ((submission, stream), communicator) in submissions.iter().zip(&self.streams).zip(communicators.iter())
            {
                let queue = stream.gpu()?;
                submission.ready.iter().try_for_each(|ready| queue.wait_for(ready))?;
                submission.collectives.iter().try_for_each(|collective| enqueue(collective, communicator.0, queue))?;
            }
            Ok(())
        })
    }

    fn complete(&self, local: usize, stream: &Stream) -> Result<()> {
        stream.gpu()?.wait_for(&self.streams[local].gpu()?.event()?)
    }

    fn abort(&self) {
        let communicators = self.communicators.try_lock_for(LAUNCH_PATIENCE).map(|mut all| std::mem::take(&mut *all));
        // Each waits for the others of its process.
        std::thread::scope(|scope| {
            for (communicator, stream) in communicators.iter().flatten().zip(&self.streams) {
                scope.spawn(move || {
                    stream.gpu()?.bound()?;
                    // SAFETY: nobody else has the communicator now.
                    check(unsafe { ncclCommAbort(communicator.0) }?)
                });
            }
        });
    }
}

impl Drop for Nccl {
    fn drop(&mut self) {
        self.abort();
    }
}
