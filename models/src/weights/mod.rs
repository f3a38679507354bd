//! Weights on their way from safetensors files, in any stored format, to matrices on a device.

mod adapter;
mod checkpoint;
mod declared;
mod formats;
mod frozen;
mod loader;
mod matrix;
mod packed;
mod part;
mod shard;

pub(crate) use adapter::check_config as check_adapter;
pub use checkpoint::Checkpoint;
pub(crate) use checkpoint::Quantisation;
pub(crate) use formats::read_quantisation;
pub(crate) use frozen::{FrozenWeights, TensorNames};
pub(crate) use loader::{Form, Loader};
pub(crate) use matrix::Matrix;
pub use matrix::Precision;
pub(crate) use packed::Frozen;
pub(crate) use part::Part;
pub use shard::{View, write_tensors};

/// A seed for the tensor of this name (FNV-1a), the same in every version.
pub(crate) fn seed_for(name: &str, seed: u64) -> u64 {
    name.bytes()
        .chain(seed.to_le_bytes())
        .fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}
