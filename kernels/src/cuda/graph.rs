//! A queue's launches, recorded once and replayed as one.

use std::sync::Arc;

use cudarc::driver::sys;

use super::{Gpu, Handle, Queue};
use crate::Result;

pub(crate) struct Graph {
    executable: Handle<sys::CUgraphExec>,
    gpu: Arc<Gpu>,
}

impl Graph {
    /// Records what `work` gives the queue, without running it. It must only launch kernels that are loaded and tuned.
    pub(crate) fn record<E: From<crate::Error>>(
        queue: &Queue,
        work: impl FnOnce() -> Result<(), E>,
    ) -> Result<Self, E> {
        let stream = queue.bound()?;
        let mut graph = std::ptr::null_mut();
        let mut executable = std::ptr::null_mut();
        let checked = |status: sys::CUresult| status.result().map_err(crate::Error::from);
        // SAFETY: the stream is alive, the capture that begins is ended whatever `work` does, and the graph is destroyed
        // once, after it has been made executable.
        unsafe {
            checked(sys::cuStreamBeginCapture_v2(stream, sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED))?;
            let worked = work();
            let ended = sys::cuStreamEndCapture(stream, &mut graph);
            worked.and(checked(ended).map_err(E::from))?;
            let made = sys::cuGraphInstantiateWithFlags(&mut executable, graph, 0);
            checked(sys::cuGraphDestroy(graph)).and(checked(made))?;
        }
        Ok(Self { executable: Handle(executable), gpu: queue.gpu().clone() })
    }

    /// # Safety
    /// The tensors that the recorded work used must still be alive.
    pub(crate) unsafe fn replay(&self, queue: &Queue) -> Result<()> {
        // SAFETY: both handles are alive, and the caller vouches for the memory.
        Ok(unsafe { sys::cuGraphLaunch(self.executable.0, queue.bound()?) }.result()?)
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: destroyed once; the driver defers it while a replay is pending.
        let _ = self.gpu.bind().map(|()| unsafe { sys::cuGraphExecDestroy(self.executable.0) });
    }
}
