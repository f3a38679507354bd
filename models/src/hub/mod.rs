//! Models and data sets by name: a folder, or the Hugging Face Hub by way of its usual cache.

mod dataset;
mod http;
mod repository;
mod source;
mod upload;

pub use dataset::Dataset;
pub(crate) use source::{ADAPTER_CONFIG, read_json, read_text};
pub use source::{Progress, Source};
pub use upload::upload;
