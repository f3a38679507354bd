//! The built-in kinds of node, the items between them, and the reading of data.

mod data;
mod devices;
mod drafter_step;
pub mod items;
mod loader;
mod pack;
mod serving;
mod target_forward;

pub use data::row::parse_row;
pub use devices::{device_id, stage_devices};
use dflash_engine::Registry;

/// A registry of the built-in kinds.
pub fn registry() -> Registry {
    Registry::default()
        .with::<loader::Loader>()
        .with::<target_forward::TargetForward>()
        .with::<pack::Pack>()
        .with::<drafter_step::DrafterStep>()
}
