//! The first failure of a run, and waking everybody because of it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

use crate::{Error, NodeResult};

type Waker = Box<dyn FnOnce() + Send>;

#[derive(Default)]
pub(crate) struct Control {
    stopping: AtomicBool,
    cause: Mutex<Option<Error>>,
    wakers: Mutex<Vec<Waker>>,
}

impl Control {
    pub(crate) fn is_stopping(&self) -> bool {
        self.stopping.load(Ordering::Acquire)
    }

    /// Stops the run. Failures after the first are its consequences, and are dropped.
    pub(crate) fn fail(&self, error: Error) {
        {
            let mut cause = self.cause.lock();
            if self.stopping.swap(true, Ordering::AcqRel) {
                return;
            }
            *cause = Some(error);
        }
        // Each on its own thread: one that blocks in a library must not keep the others asleep.
        std::mem::take(&mut *self.wakers.lock()).into_iter().for_each(|wake| drop(std::thread::spawn(wake)));
    }

    pub(crate) fn on_stop(&self, wake: impl FnOnce() + Send + 'static) {
        let mut wakers = self.wakers.lock();
        if self.is_stopping() { wake() } else { wakers.push(Box::new(wake)) }
    }

    /// Ends a stage: forgets its wakers, with what they keep alive, and gives its failure.
    pub(crate) fn conclude(&self) -> Result<(), Error> {
        self.wakers.lock().clear();
        self.cause.lock().take().map_or(Ok(()), Err)
    }
}

/// Runs a node's code, and turns its error or its panic into a failure that names it.
pub(crate) fn guarded<T>(node: &str, code: impl FnOnce() -> NodeResult<T>) -> Result<T, Error> {
    let result = catch_unwind(AssertUnwindSafe(code)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(format!("panicked: {}", text.unwrap_or("no message")).into())
    });
    result.map_err(|cause| Error::Node { node: node.into(), cause })
}
