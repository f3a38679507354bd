//! Target models, the DFlash drafter with its training, and Hugging Face files. Knows nothing of the engine.
//!
//! Model code is written once against the operations of `dflash-kernels`. In a dry run, the same code yields its
//! memory plan and the kernels to tune, and reads no weights.

/// Declares modules, and a list of the constant that each of them has.
macro_rules! register {
    ($list:ident: $type:ty = $entry:ident in [$($visibility:vis $module:ident,)*]) => {
        $($visibility mod $module;)*
        const $list: &[$type] = &[$($module::$entry),*];
    };
}

pub mod chat;
mod compat;
pub mod decode;
pub mod drafter;
mod error;
mod families;
mod hub;
mod keys;
mod layers;
mod model;
mod shape;
mod spec;
mod split;
pub mod target;
#[cfg(test)]
mod testing;
mod weights;
mod workspace;

pub use error::{Error, Result};
pub use hub::{Dataset, Progress, Source, upload};
pub use layers::Rope;
pub use shape::Shape;
pub use weights::{Checkpoint, Precision, View, write_tensors};
