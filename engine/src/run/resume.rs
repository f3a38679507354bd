//! Holds a stage against what the output folder has of it, and decides where it starts.

use std::collections::BTreeSet;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::checkpoint::CheckpointDir;
use super::folder::Folder;
use super::summary::{StageReport, Status, Summary};
use crate::Error;

/// What rank 0 has decided for a stage.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Course {
    /// It has finished already.
    Skip,
    /// It goes on after this step, which is 0 for a new one.
    After(u64),
}

/// What has changed in a way that alters the result. A key that one side lacks counts as null.
fn differences(old: &StageReport, new: &StageReport) -> Vec<String> {
    let show = |value: Option<&Value>| match value {
        None | Some(Value::Null) => "not set".into(),
        Some(Value::String(text)) => text.clone(),
        Some(value) => value.to_string(),
    };
    let keys: BTreeSet<_> = old.identity.keys().chain(new.identity.keys()).collect();
    let pairs = keys.into_iter().map(|key| (key, show(old.identity.get(key)), show(new.identity.get(key))));
    let mut all: Vec<_> = pairs
        .filter(|(_, was, is)| was != is)
        .map(|(key, was, is)| format!("{key} was {was} and is now {is}"))
        .collect();
    if let Some((was, is)) = old.total.zip(new.total).filter(|(was, is)| is < was) {
        all.push(format!("it had {was} steps and now has {is}, but a run can only get longer"));
    }
    all
}

/// Decides on stage `number`. If there is work to do, the folder is made ready for it; otherwise nothing is changed.
pub(super) fn settle(
    folder: &Folder,
    summary: &mut Summary,
    number: usize,
    stage: &StageReport,
    settings: &Value,
    has_results: bool,
) -> Result<Course, Error> {
    let checkpoint_dir = |stage: &StageReport| CheckpointDir(folder.path().join(&stage.checkpoints));
    let recorded = summary.stages.get(number);
    let is_done = recorded.is_some_and(|old| old.finished && old.total >= stage.total)
        && (has_results || checkpoint_dir(stage).steps().is_empty());
    let saved = if is_done { None } else { checkpoint_dir(stage).newest()? };
    let has_left_any = |old: &&StageReport| {
        old.finished
            || !checkpoint_dir(old).steps().is_empty()
            || old.nodes.iter().any(|node| folder.path().join(node).exists())
    };
    let earlier = recorded.filter(has_left_any).into_iter().chain(saved.as_ref().map(|saved| &saved.stage));
    if let Some(changes) = earlier.map(|old| differences(old, stage)).find(|changes| !changes.is_empty()) {
        let more = if changes.len() > 5 { "; and more" } else { "" };
        return Err(folder.occupied(format!(
            "holds a run that this one cannot continue: {}{more}. Undo that, choose another output, or pass --fresh \
             to start again",
            changes[..changes.len().min(5)].join("; ")
        )));
    }
    if is_done {
        return Ok(Course::Skip);
    }
    if saved.is_none() && !checkpoint_dir(stage).steps().is_empty() {
        let reason = "holds only damaged checkpoints, and starting again would replace its export and its metrics; put \
                      one of them back as it was, or pass --fresh to move all of it aside";
        return Err(folder.occupied(reason.into()));
    }
    if saved.is_none() && recorded.is_some_and(|old| old.finished) {
        let reason = "holds a finished run with no checkpoint to make it longer from; choose another output, or pass \
                      --fresh";
        return Err(folder.occupied(reason.into()));
    }

    // What later stages made of this one's results is out of date.
    let later = summary.stages.split_off((number + 1).min(summary.stages.len()));
    let checkpoints = |old: &StageReport| {
        let within = CheckpointDir(Path::new(&old.checkpoints).into());
        checkpoint_dir(old).steps().into_iter().map(move |step| within.folder(step))
    };
    folder.move_aside(later.iter().flat_map(|old| old.nodes.iter().map(Into::into).chain(checkpoints(old))))?;
    let step = saved.as_ref().map_or(0, |saved| saved.stage.steps);
    checkpoint_dir(stage).rewind(step).map_err(Error::writing(checkpoint_dir(stage).0))?;
    if let Some(saved) = &saved {
        tracing::info!("continuing from {}", checkpoint_dir(stage).folder(step).display());
        summary.started = saved.started;
    }
    summary.stages.truncate(number);
    summary.record(saved.map_or(stage.clone(), |saved| stage.continuing(&saved.stage)));
    (summary.status, summary.error, summary.settings) = (Status::Running, None, settings.clone());
    let has = |stage: &StageReport, node: &str| stage.nodes.iter().any(|name| name == node);
    // The lines of a later stage that the summary does not know stay until its own turn.
    folder.open(
        summary,
        |node, at| if has(stage, node) { at <= step } else { !later.iter().any(|old| has(old, node)) },
    )?;
    Ok(Course::After(step))
}
