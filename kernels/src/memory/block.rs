//! One allocation of host or device memory.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use crate::{Error, Result};

/// Where a block lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    Host,
    /// Host memory that a GPU's copy engines reach directly.
    Pinned,
    Gpu(usize),
    /// A dry run's stand-in, with a size and no memory.
    Nowhere,
}

impl Place {
    pub(crate) fn is_host(self) -> bool {
        matches!(self, Self::Host | Self::Pinned)
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host => f.write_str("host memory"),
            Self::Pinned => f.write_str("pinned host memory"),
            Self::Gpu(ordinal) => write!(f, "cuda:{ordinal}"),
            Self::Nowhere => f.write_str("a dry run"),
        }
    }
}

/// One allocation.
pub(crate) struct Block {
    pub(crate) address: usize,
    pub(crate) bytes: usize,
    pub(crate) place: Place,
    /// Gives the memory back when dropped.
    _owner: Box<dyn Any + Send + Sync>,
}

impl Block {
    pub(crate) fn new(address: usize, bytes: usize, place: Place, owner: impl Any + Send + Sync) -> Arc<Self> {
        Arc::new(Self { address, bytes, place, _owner: Box::new(owner) })
    }

    /// Zeroed host memory. Pages cost nothing until touched, so buffers can be sized for the longest row.
    pub(crate) fn host(bytes: usize) -> Result<Arc<Self>> {
        let mut map = memmap2::MmapOptions::new()
            .len(bytes.max(1))
            .no_reserve_swap()
            .map_anon()
            .map_err(|_| Error::OutOfMemory { place: Place::Host.to_string(), bytes: bytes as u64 })?;
        Ok(Self::new(map.as_mut_ptr() as usize, bytes, Place::Host, map))
    }

    pub(crate) fn phantom(bytes: usize) -> Arc<Self> {
        // Not null, since libraries take a null pointer for an absent argument.
        Self::new(1 << 20, bytes, Place::Nowhere, ())
    }
}
