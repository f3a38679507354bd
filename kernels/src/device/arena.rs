//! One block of working memory, carved anew for each micro-batch.

use std::cell::Cell;
use std::sync::Arc;

use crate::memory::Block;
use crate::{Dtype, Error, Result, Stream, Tensor};

/// cuBLASLt's fastest algorithms want their operands aligned this far.
const ALIGNMENT: usize = 256;

/// Hands out tensors from one block, with no call to the device's allocator.
///
/// Its size comes from a dry run of the largest micro-batch: [`Arena::measuring`] has room for anything, and
/// [`Arena::peak`] then tells how much was used.
pub struct Arena {
    block: Arc<Block>,
    dtype: Dtype,
    used: Cell<usize>,
    peak: Cell<usize>,
}

impl Arena {
    /// An arena of `bytes` on the stream's device.
    pub fn new(stream: &Stream, bytes: usize) -> Result<Self> {
        Ok(Self::over(stream.block(bytes)?, stream))
    }

    /// An arena with no memory and no limit, for a dry run.
    pub fn measuring(stream: &Stream) -> Self {
        Self::over(Block::phantom(usize::MAX), stream)
    }

    fn over(block: Arc<Block>, stream: &Stream) -> Self {
        Self { block, dtype: stream.dtype(), used: Cell::new(0), peak: Cell::new(0) }
    }

    /// A matrix of the device's activation type. Its contents are unspecified.
    pub fn take(&self, rows: usize, cols: usize) -> Result<Tensor> {
        self.take_as(rows, cols, self.dtype)
    }

    /// A matrix of any type. Its contents are unspecified.
    pub fn take_as(&self, rows: usize, cols: usize, dtype: Dtype) -> Result<Tensor> {
        let start = self.used.get().next_multiple_of(ALIGNMENT);
        let end = start + dtype.bytes(rows, cols);
        if end > self.block.bytes {
            let expected = format!("at most {} bytes as planned", self.block.bytes);
            let found = format!("{end} or more");
            return Err(Error::Shape { name: "a micro-batch's working memory", expected, found });
        }
        self.used.set(end);
        self.peak.set(self.peak.get().max(end));
        Ok(Tensor::over(self.block.clone(), start, rows, cols, dtype))
    }

    /// Runs `work`, then makes the memory of the tensors it took available again.
    pub fn scope<T, E>(&self, work: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
        let before = self.used.get();
        let result = work();
        self.used.set(before);
        result
    }

    /// The most bytes that were in use at once.
    pub fn peak(&self) -> usize {
        self.peak.get()
    }
}
