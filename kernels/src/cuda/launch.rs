//! The shape and the arguments of a kernel's launch.

use crate::Tensor;

/// The shape of a launch.
#[derive(Clone, Copy, Debug)]
pub struct Grid {
    /// Blocks along x and y.
    pub blocks: [usize; 2],
    /// Threads in a block.
    pub threads: usize,
    /// Bytes of dynamic shared memory in a block.
    pub shared: usize,
}

impl Grid {
    /// `blocks` blocks in a line, with no dynamic shared memory.
    pub fn line(blocks: usize, threads: usize) -> Self {
        Self { blocks: [blocks, 1], threads, shared: 0 }
    }
}

/// What an [`Argument`] is, for the check against the kernel's signature.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ArgumentKind {
    /// A tensor, perhaps an absent one.
    Tensor,
    /// A whole number.
    Integer,
    /// An f32.
    Float,
    /// A TMA descriptor.
    TensorMap,
    /// Anything else, which is not checked.
    Other,
}

/// A value that a kernel can take. A tensor arrives as `Rows<T>`, a `usize` as `i64`.
pub trait Argument {
    /// What it is.
    fn kind(&self) -> ArgumentKind {
        ArgumentKind::Other
    }

    /// The parameter's bytes, padded.
    fn words(&self) -> [u64; 2];

    /// The bytes of a parameter that is too long for [`Argument::words`].
    fn long(&self) -> Option<&[u64]> {
        None
    }

    /// The tensor, if it is one.
    fn tensor(&self) -> Option<&Tensor> {
        None
    }
}

impl Argument for Tensor {
    fn kind(&self) -> ArgumentKind {
        ArgumentKind::Tensor
    }

    fn words(&self) -> [u64; 2] {
        [self.address() as u64, self.stride() as u64]
    }

    fn tensor(&self) -> Option<&Tensor> {
        Some(self)
    }
}

impl Argument for Option<&Tensor> {
    fn kind(&self) -> ArgumentKind {
        ArgumentKind::Tensor
    }

    fn words(&self) -> [u64; 2] {
        self.map_or([0; 2], Tensor::words)
    }

    fn tensor(&self) -> Option<&Tensor> {
        *self
    }
}

impl Argument for usize {
    fn kind(&self) -> ArgumentKind {
        ArgumentKind::Integer
    }

    fn words(&self) -> [u64; 2] {
        [*self as u64, 0]
    }
}

impl Argument for f32 {
    fn kind(&self) -> ArgumentKind {
        ArgumentKind::Float
    }

    fn words(&self) -> [u64; 2] {
        [self.to_bits().into(), 0]
    }
}
