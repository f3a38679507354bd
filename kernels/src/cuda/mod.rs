//! The CUDA back end. The driver and every library are loaded at run time, so one binary serves machines without them.

pub(crate) mod blas;
mod clusters;
mod compile;
mod exit;
pub(crate) mod gate;
mod gpu;
mod graph;
mod launch;
pub(crate) mod libraries;
mod queue;
mod signature;
mod staging;
mod support;
mod tile_map;

pub(crate) use blas::WORKSPACE_BYTES;
pub(crate) use compile::PRELUDE;
pub use compile::{Compiled, Module};
pub use exit::skip_exit_handlers;
pub(crate) use gpu::{Gpu, LIBRARY_MEMORY, has_driver};
pub use gpu::{bus_id, gpu_count};
pub(crate) use graph::Graph;
pub use launch::{Argument, ArgumentKind, Grid};
pub(crate) use queue::{Event, Queue};
pub(crate) use staging::STAGING_BYTES;
pub(crate) use tile_map::TileMap;

#[allow(deprecated)]
pub use crate::compat::card_count;

/// The shared memory that one block can have on every supported GPU; sm_86, sm_89 and sm_120 have no more.
pub const PORTABLE_SHARED_MEMORY: usize = 99 * 1024;

/// A driver object that may be used from any thread once its context is current there.
#[derive(Clone, Copy)]
pub(crate) struct Handle<T>(pub(crate) T);

// SAFETY: CUDA's handles are identifiers, not memory that Rust reads, and the calls that take them are thread-safe.
unsafe impl<T> Send for Handle<*mut T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<*mut T> {}
