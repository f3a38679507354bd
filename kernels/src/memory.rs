//! Blocks of host or device memory, and pools that reuse them.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::cuda::Card;
use crate::{Dtype, Error, Result, Tensor};

/// Where a block lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    Host,
    /// Host memory that a GPU's copy engines reach directly.
    Pinned,
    Card(usize),
    /// A rehearsal's stand-in, with a size and no memory.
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
            Self::Card(ordinal) => write!(f, "cuda:{ordinal}"),
            Self::Nowhere => f.write_str("a rehearsal"),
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

/// What a pool allocates.
#[derive(Clone)]
pub(crate) enum Source {
    Host,
    Pinned(Arc<Card>),
    Card(Arc<Card>),
}

type Shelf = Arc<Mutex<Vec<Arc<Block>>>>;

/// Buffers for tensors that outlive the call that made them. Each comes back when its last view is dropped.
pub struct Pool {
    source: Source,
    free: Shelf,
}

struct Lease {
    block: Arc<Block>,
    home: Shelf,
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.home.lock().push(self.block.clone());
    }
}

impl Pool {
    pub(crate) fn new(source: Source) -> Self {
        Self { source, free: Shelf::default() }
    }

    /// Allocates `count` buffers now, so that nothing has to while items flow.
    pub fn stock(&self, count: usize, bytes: usize) -> Result<()> {
        let blocks = (0..count).map(|_| self.allocate(bytes)).collect::<Result<Vec<_>>>()?;
        self.free.lock().extend(blocks);
        Ok(())
    }

    /// A matrix in the smallest free buffer that holds it, or in a new one. Its contents are unspecified.
    pub fn take(&self, rows: usize, cols: usize, dtype: Dtype) -> Result<Tensor> {
        let bytes = dtype.bytes(rows, cols);
        let reused = {
            let mut free = self.free.lock();
            let best = (0..free.len()).rev().filter(|&i| free[i].bytes >= bytes).min_by_key(|&i| free[i].bytes);
            best.map(|i| free.remove(i))
        };
        // Few sizes, so that a buffer suits later requests too.
        let block = reused.map_or_else(|| self.allocate(bytes.next_power_of_two()), Ok)?;
        let leased = Block::new(block.address, block.bytes, block.place, Lease { block, home: self.free.clone() });
        Ok(Tensor::over(leased, 0, rows, cols, dtype))
    }

    fn allocate(&self, bytes: usize) -> Result<Arc<Block>> {
        match &self.source {
            Source::Host => Block::host(bytes),
            Source::Pinned(card) => card.alloc_pinned(bytes),
            Source::Card(card) => card.alloc(bytes),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_is_reused_only_after_its_last_view_is_gone() {
        let pool = Pool::new(Source::Host);
        let first = pool.take(4, 8, Dtype::F32).unwrap();
        let (address, view) = (first.address(), first.slice_rows(1..2));
        drop(first);
        let second = pool.take(4, 8, Dtype::F32).unwrap();
        assert_ne!(second.address(), address);
        drop(view);
        assert_eq!(pool.take(3, 8, Dtype::F32).unwrap().address(), address);
    }
}
