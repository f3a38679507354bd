//! The few calls of NCCL that an all-reduce needs. They are looked up here because cudarc never tries `libnccl.so.2`,
//! the only name that pip installs.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::Arc;

use cudarc::driver::sys::CUstream;
use cudarc::nccl::sys::{ncclComm_t, ncclDataType_t, ncclRedOp_t, ncclUniqueId};
use parking_lot::Mutex;

use crate::cuda::libraries::NCCL;
use crate::cuda::{Gpu, Handle, Queue};
use crate::{Error, Result, Tensor};

type GetUniqueId = unsafe extern "C" fn(*mut ncclUniqueId) -> c_int;
type InitRank = unsafe extern "C" fn(*mut ncclComm_t, c_int, ncclUniqueId, c_int) -> c_int;
type AllReduce =
    unsafe extern "C" fn(*const c_void, *mut c_void, usize, ncclDataType_t, ncclRedOp_t, ncclComm_t, CUstream) -> c_int;
type Abort = unsafe extern "C" fn(ncclComm_t) -> c_int;
type GetErrorString = unsafe extern "C" fn(c_int) -> *const c_char;

/// # Safety
/// `F` must be the type of the function called `name`.
unsafe fn function<F: Copy>(name: &str) -> Result<F> {
    // SAFETY: passed on to the caller; the library is never unloaded.
    let symbol = unsafe { NCCL.load()?.get::<F>(name) };
    symbol.map(|symbol| *symbol).map_err(|error| Error::Collective(error.to_string()))
}

fn check(status: c_int) -> Result<()> {
    if status == 0 {
        return Ok(());
    }
    // SAFETY: the type is nccl.h's, and the text is static.
    let text = unsafe { CStr::from_ptr(function::<GetErrorString>("ncclGetErrorString")?(status)) };
    Err(Error::Collective(format!("NCCL: {}; NCCL_DEBUG=WARN shows more", text.to_string_lossy())))
}

/// Refuses a machine without NCCL.
pub(crate) fn require() -> Result<()> {
    NCCL.load().map(drop)
}

/// A new bootstrap id. The process that makes it is the one the others call.
pub(crate) fn unique_id() -> Result<Vec<u8>> {
    let mut id = ncclUniqueId { internal: [0; 128] };
    // SAFETY: the type is nccl.h's.
    check(unsafe { function::<GetUniqueId>("ncclGetUniqueId")?(&mut id) })?;
    Ok(bytemuck::cast_slice(&id.internal).to_vec())
}

/// One GPU's end of a communicator.
pub(crate) struct Communicator {
    /// `None` once aborted.
    raw: Mutex<Option<Handle<ncclComm_t>>>,
    gpu: Arc<Gpu>,
}

impl Communicator {
    /// Waits until all `size` members have called this with the same id.
    pub(crate) fn join(gpu: &Arc<Gpu>, id: &[u8], size: usize, rank: usize) -> Result<Self> {
        let internal =
            bytemuck::cast_slice(id).try_into().map_err(|_| Error::Collective("a damaged NCCL id".into()))?;
        let mut raw = std::ptr::null_mut();
        gpu.bind()?;
        // SAFETY: the type is nccl.h's.
        let init = unsafe { function::<InitRank>("ncclCommInitRank") }?;
        // SAFETY: the pointer is valid and the GPU is current.
        check(unsafe { init(&mut raw, size as c_int, ncclUniqueId { internal }, rank as c_int) })?;
        Ok(Self { raw: Mutex::new(Some(Handle(raw))), gpu: gpu.clone() })
    }

    /// Replaces a contiguous f32 tensor by its sum over all members, in the order of `queue`.
    pub(crate) fn all_reduce(&self, queue: &Queue, tensor: &Tensor) -> Result<()> {
        queue.expect_here(tensor)?;
        let raw = self.raw.lock();
        let communicator = raw.ok_or_else(|| Error::Collective("the run is stopping".into()))?.0;
        let data = tensor.address() as *mut c_void;
        let stream = queue.bound()?;
        // SAFETY: the type is nccl.h's; the tensor has that many f32, and the lock keeps the communicator alive.
        check(unsafe {
            let reduce = function::<AllReduce>("ncclAllReduce")?;
            reduce(data, data, tensor.count(), ncclDataType_t::ncclFloat32, ncclRedOp_t::ncclSum, communicator, stream)
        })
    }

    /// Ends pending all-reduces, from any thread, and frees the communicator.
    pub(crate) fn abort(&self) {
        let Some(raw) = self.raw.lock().take() else { return };
        // SAFETY: the type is nccl.h's, and nobody else has the communicator now.
        let _ = self.gpu.bind().and_then(|()| unsafe { check(function::<Abort>("ncclCommAbort")?(raw.0)) });
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        self.abort();
    }
}
