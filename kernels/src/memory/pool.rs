//! Buffers that are reused, so that nothing is allocated while items flow.

use std::sync::Arc;

use parking_lot::Mutex;

use super::{Block, Dtype, Tensor};
use crate::Result;

type Allocator = Box<dyn Fn(usize) -> Result<Arc<Block>> + Send + Sync>;
type FreeList = Arc<Mutex<Vec<Arc<Block>>>>;

/// Buffers for tensors that outlive the call that made them. Each comes back when its last view is dropped.
pub struct Pool {
    allocate: Allocator,
    free: FreeList,
}

struct Lease {
    block: Arc<Block>,
    home: FreeList,
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.home.lock().push(self.block.clone());
    }
}

impl Pool {
    pub(crate) fn new(allocate: impl Fn(usize) -> Result<Arc<Block>> + Send + Sync + 'static) -> Self {
        Self { allocate: Box::new(allocate), free: FreeList::default() }
    }

    /// Allocates `count` buffers now, so that nothing has to while items flow.
    pub fn stock(&self, count: usize, bytes: usize) -> Result<()> {
        let blocks = (0..count).map(|_| (self.allocate)(bytes)).collect::<Result<Vec<_>>>()?;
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
        let block = reused.map_or_else(|| (self.allocate)(bytes.next_power_of_two()), Ok)?;
        let leased = Block::new(block.address, block.bytes, block.place, Lease { block, home: self.free.clone() });
        Ok(Tensor::over(leased, 0, rows, cols, dtype))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_is_reused_only_after_its_last_view_is_gone() {
        let pool = Pool::new(Block::host);
        let first = pool.take(4, 8, Dtype::F32).unwrap();
        let address = first.address();
        let view = first.slice_rows(1..2);
        drop(first);
        let second = pool.take(4, 8, Dtype::F32).unwrap();
        assert_ne!(second.address(), address);
        drop(view);
        assert_eq!(pool.take(3, 8, Dtype::F32).unwrap().address(), address);
    }
}
