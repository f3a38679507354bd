//! The pinned memory through which a queue reads and writes host values. It is allocated once, with the queue.

use std::sync::Arc;

use super::{Event, Gpu, Queue};
use crate::memory::Block;
use crate::{Result, Tensor};

/// The most that is staged at once. There are two such halves, one filling while the other is copied.
pub(crate) const STAGING_BYTES: usize = 8 << 20;

pub(super) struct Staging {
    block: Arc<Block>,
    half: usize,
    used: usize,
    /// Follows the last copy of the other half.
    other_done: Option<Event>,
}

impl Staging {
    pub(super) fn new(gpu: &Arc<Gpu>) -> Result<Self> {
        Ok(Self { block: gpu.alloc_pinned(2 * STAGING_BYTES)?, half: 0, used: 0, other_done: None })
    }

    /// Room for a tensor like this one. Its copy must be given to the queue before the next call.
    pub(super) fn take(&mut self, like: &Tensor, queue: &Queue) -> Result<Tensor> {
        let bytes = like.dtype().bytes(like.rows(), like.cols()).next_multiple_of(64);
        if self.used + bytes > STAGING_BYTES {
            self.other_done.replace(queue.event()?).iter().try_for_each(Event::synchronize)?;
            self.half = 1 - self.half;
            self.used = 0;
        }
        let offset = self.half * STAGING_BYTES + self.used;
        self.used += bytes;
        Ok(Tensor::over(self.block.clone(), offset, like.rows(), like.cols(), like.dtype()))
    }
}
