//! The first failure of a run, a request to stop, and waking everybody because of either.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

use crate::{Error, NodeResult};

type Waker = Box<dyn FnOnce() + Send>;

/// Stops one run from outside, as a signal handler does.
#[derive(Clone, Default)]
pub struct Interrupt(pub(super) Arc<Control>);

impl Interrupt {
    /// Asks the run to save at its next step and end with [`Error::Interrupted`]. Returns false if no items flow yet:
    /// then there is nothing to save, and it ends as soon as it can.
    pub fn save_and_stop(&self) -> bool {
        self.0.interrupted.store(true, Ordering::SeqCst);
        let is_flowing = self.0.flowing.load(Ordering::SeqCst);
        if !is_flowing {
            self.stop_now();
        }
        is_flowing
    }

    /// Ends the run without a further checkpoint.
    pub fn stop_now(&self) {
        self.0.fail(Error::Interrupted { saved: None });
    }
}

#[derive(Default)]
pub(crate) struct Control {
    stopping: AtomicBool,
    interrupted: AtomicBool,
    flowing: AtomicBool,
    cause: Mutex<Option<Error>>,
    wakers: Mutex<Vec<Waker>>,
}

impl Control {
    pub(crate) fn is_stopping(&self) -> bool {
        self.stopping.load(Ordering::Acquire)
    }

    pub(crate) fn is_interrupted(&self) -> bool {
        self.interrupted.load(Ordering::SeqCst)
    }

    pub(super) fn start_flowing(&self) {
        self.flowing.store(true, Ordering::SeqCst);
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
        self.flowing.store(false, Ordering::SeqCst);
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
