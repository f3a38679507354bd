//! The groups of a stage's data-parallel nodes, which connect before anything is tuned or loaded.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use dflash_engine::{Context, NodeResult};
use dflash_kernels::{Device, Group, Launcher, Ranks};
use parking_lot::Mutex;

/// NCCL takes seconds to start even where all is well, however short `rank_timeout` is.
const LEAST_DEADLINE: Duration = Duration::from_secs(30);

#[derive(Default)]
struct Collectives {
    launcher: Arc<Launcher>,
    /// Those that have yet to connect, each with its node.
    groups: Mutex<Vec<(String, Arc<Group>)>>,
    connected: OnceLock<Result<(), String>>,
}

/// The group of a node's replicas on all ranks. It ends a round at every mark, and one when it finishes.
pub(crate) fn group(devices: &[Device], context: &Context) -> NodeResult<Arc<Group>> {
    let stage = context.shared(Collectives::default);
    let group =
        Group::ordered(devices, Ranks { rank: context.rank.index, count: context.rank.count }, &stage.launcher)?;
    let to_abort = group.clone();
    context.on_stop(move || to_abort.abort());
    stage.groups.lock().extend(group.uses_nccl().then(|| (context.name.clone(), group.clone())));
    Ok(group)
}

/// Connects the stage's groups one after another, while every other caller waits.
pub(crate) fn connect(context: &Context) -> NodeResult {
    let Some(stage) = context.find::<Collectives>() else { return Ok(()) };
    let all = || -> NodeResult {
        for (node, group) in std::mem::take(&mut *stage.groups.lock()) {
            let id = if context.rank.index == 0 { group.new_id()? } else { Vec::new() };
            // The deadline starts when the last rank has come.
            let mut owner = context.clone();
            owner.name = node;
            let ids = owner.all_gather("the bootstrap id", id)?;
            group.connect(&ids[0], context.rank_timeout().max(LEAST_DEADLINE))?;
        }
        Ok(())
    };
    Ok(stage.connected.get_or_init(|| all().map_err(|error| error.to_string())).clone()?)
}
