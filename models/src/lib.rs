//! Target models, the DFlash drafter with its training, and Hugging Face files. Knows nothing of the engine.
//!
//! Model code is written once against the operations of `dflash-kernels`. Run on a rehearsal stream, the same code
//! yields its memory plan and the kernels to tune, and reads no weights.

pub mod chat;
pub mod decode;
pub mod drafter;
mod error;
mod hub_data;
mod matrix;
mod rope;
mod shape;
mod source;
pub mod target;
mod weights;

pub use error::{Error, Result};
pub use hub_data::Dataset;
pub use matrix::Precision;
pub use rope::Rope;
pub use shape::Shape;
pub use source::{Progress, Source};
pub use weights::{Checkpoint, View, write_tensors};

use dflash_kernels::{Arena, Element, Stream, Tensor};

/// A column of `values` in the arena.
fn column<T: Element>(stream: &Stream, arena: &Arena, values: &[T]) -> Result<Tensor> {
    let tensor = arena.take_as(values.len(), 1, T::DTYPE)?;
    stream.write(&tensor, values)?;
    Ok(tensor)
}

/// A seed for the tensor of this name (FNV-1a), the same in every version.
fn seed_for(name: &str, seed: u64) -> u64 {
    name.bytes()
        .chain(seed.to_le_bytes())
        .fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}
