//! Keeps the calls that can wait for a whole GPU apart from the launch of a collective.
//!
//! Allocating, freeing or loading code may hold a lock of the driver while it waits for a pending collective. If that
//! has been launched on only some of the process's GPUs, its other launches wait for the lock, and nothing ever moves.

use parking_lot::{RwLock, RwLockReadGuard, RwLockWriteGuard};

static GATE: RwLock<()> = RwLock::new(());

/// To be held during one such call, and never twice by one thread.
pub(super) fn blocking_call() -> RwLockReadGuard<'static, ()> {
    GATE.read()
}

/// The same for an allocation or a module, which belong before a run's first step, and so are logged.
pub(super) fn setting_up(what: &str) -> RwLockReadGuard<'static, ()> {
    tracing::debug!("setting up {what}");
    blocking_call()
}

/// To be held while a collective is launched on every GPU of the process.
pub(crate) fn launching() -> RwLockWriteGuard<'static, ()> {
    GATE.write()
}
