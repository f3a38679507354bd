//! What can be wrong with a model.

use std::fmt::Display;
use std::path::PathBuf;

/// The result of reading or running a model.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A model that cannot be found, read, run or written.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The model, or a file that it must have, is not there.
    #[error("{model}: {reason}")]
    Missing {
        /// The folder or Hugging Face id.
        model: String,
        /// What is missing, and the cure.
        reason: String,
    },
    /// A file cannot be used.
    #[error("{}: {reason}", path.display())]
    File {
        /// The file.
        path: PathBuf,
        /// What is wrong with it, and the cure.
        reason: String,
    },
    /// Settings that do not suit the model or each other.
    #[error("{0}")]
    Settings(String),
    /// One row of data cannot be used. Other rows may be fine.
    #[error("{0}")]
    Row(String),
    /// The caller's progress callback asked to give up.
    #[error("loading was given up")]
    Cancelled,
    /// The device failed.
    #[error(transparent)]
    Device(#[from] dflash_kernels::Error),
}

impl Error {
    pub(crate) fn in_file<E: Display>(path: impl Into<PathBuf>) -> impl FnOnce(E) -> Self {
        move |reason| Self::File { path: path.into(), reason: reason.to_string() }
    }
}
