//! The built-in kinds of node, the items between them, and the reading of data.

mod collectives;
mod compat;
pub mod data;
mod decoding;
mod devices;
mod drafter_step;
pub mod evaluate;
mod features;
pub mod forecast;
pub mod items;
mod loader;
mod local_rank;
mod model_card;
mod model_on_devices;
mod pack;
mod process;
mod regenerate;
mod server;
mod target_forward;

use std::io;
use std::path::Path;

#[allow(deprecated)]
pub use compat::{Rehearsed, check_export};
pub use decoding::SamplingParams;
pub use devices::{DryRun, KERNELS, device_id, open_devices, stage_devices};
use dflash_engine::{NodeResult, Registry, write_atomically};
pub use drafter_step::DrafterStep;
pub use evaluate::Evaluate;
pub use features::{FeatureRead, FeatureWrite};
pub use loader::Loader;
pub use model_card::{check_drafter, other_target, public_card, recipe_of};
pub use pack::Pack;
pub use process::{Process, replay_answer};
pub use regenerate::Regenerate;
use serde_json::Value;
pub use target_forward::TargetForward;

/// A registry of the built-in kinds.
pub fn registry() -> Registry {
    Registry::default()
        .with::<Loader>()
        .with::<TargetForward>()
        .with::<Pack>()
        .with::<DrafterStep>()
        .with::<Regenerate>()
        .with::<Evaluate>()
        .with::<FeatureWrite>()
        .with::<FeatureRead>()
        .with::<Process>()
}

/// A node's identity: its parameters but for those that are `free` to change, and the entries of some more objects.
fn identity(params: &impl serde::Serialize, free: &[&str], more: impl IntoIterator<Item = Value>) -> NodeResult<Value> {
    let mut all = dflash_engine::to_json(params)?.as_object().cloned().unwrap_or_default();
    all.retain(|key, _| !free.contains(&key.as_str()));
    all.extend(more.into_iter().filter_map(|entries| entries.as_object().cloned()).flatten());
    Ok(all.into())
}

/// [`write_atomically`], with an error that names the file.
fn write_whole(path: &Path, write: impl FnOnce(&mut dyn io::Write) -> io::Result<()>) -> NodeResult {
    Ok(write_atomically(path, write).map_err(|error| format!("cannot write {}: {error}", path.display()))?)
}
