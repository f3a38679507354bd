//! Memory, wherever it lies: allocations, pools of them, tensors over them, and what a device's nodes share.

mod block;
mod dtype;
mod pool;
mod store;
mod tensor;

pub(crate) use block::{Block, Place};
pub use dtype::{Dtype, Element, Fp8};
pub use pool::Pool;
pub(crate) use store::{Store, free_host_memory};
pub use tensor::Tensor;
