//! Holds a stage against what the output folder has of it, and decides where it starts.

use std::collections::BTreeSet;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::checkpoint::{CheckpointDir, Saved};
use super::folder::Folder;
use super::summary::{StageReport, Status, Summary};
use crate::Error;
use crate::graph::CHECKPOINTS;

/// What rank 0 has decided for a stage.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Course {
    /// It has finished already.
    Skip,
    /// It goes on after this step, which is 0 for a new one.
    After(u64),
}

/// When a stage starts over, with what it has left moved aside.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Redo {
    Never,
    /// If it would make something else, unless it is half done.
    IfChanged,
    Always,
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
    pairs.filter(|(_, was, is)| was != is).map(|(key, was, is)| format!("{key} was {was} and is now {is}")).collect()
}

/// Decides on stage `number`. If there is work to do, the folder is made ready for it; otherwise nothing is changed.
pub(super) fn settle(
    folder: &Folder,
    summary: &mut Summary,
    (number, stage): (usize, &StageReport),
    settings: &Value,
    has_results: bool,
    redo: Redo,
) -> Result<Course, Error> {
    let course = if redo == Redo::Always {
        None
    } else {
        continuation(folder, summary.stages.get(number), number, stage, has_results, redo)?
    };
    let saved = match course {
        Some(Continuation::Done) => return Ok(Course::Skip),
        Some(Continuation::From(saved)) => saved.map(|saved| *saved),
        None => {
            // A stage that only its checkpoints tell of is moved aside all the same.
            summary.stages.extend((summary.stages.len() == number).then(|| stage.clone()));
            return open(folder, summary, (number, stage), settings, None, number);
        }
    };
    open(folder, summary, (number, stage), settings, saved, number + 1)
}

enum Continuation {
    Done,
    From(Option<Box<Saved>>),
}

fn checkpoint_dir(folder: &Folder, stage: &StageReport) -> CheckpointDir {
    CheckpointDir(folder.path().join(&stage.checkpoints))
}

/// How a stage goes on from what the folder has of it; `None` if it starts over.
fn continuation(
    folder: &Folder,
    recorded: Option<&StageReport>,
    number: usize,
    stage: &StageReport,
    has_results: bool,
    redo: Redo,
) -> Result<Option<Continuation>, Error> {
    let checkpoint_dir = |stage| checkpoint_dir(folder, stage);
    let finished = recorded.filter(|old| old.finished);
    let is_done = finished.is_some_and(|old| old.total >= stage.total)
        && (has_results || checkpoint_dir(stage).steps().is_empty());
    let saved = if is_done { None } else { checkpoint_dir(stage).newest()? };
    let has_left_any = |old: &&StageReport| {
        old.finished
            || !CheckpointDir(folder.path().join(&old.checkpoints)).steps().is_empty()
            || old.nodes.iter().any(|node| folder.path().join(node).exists())
    };
    let earlier = recorded.filter(has_left_any).into_iter().chain(saved.as_ref().map(|saved| &saved.stage));
    let again = match number {
        0 => "--fresh to start again".to_owned(),
        _ => format!("--redo {} to start this stage again, or --fresh for all", stage.name),
    };
    if let Some(changes) = earlier.map(|old| differences(old, stage)).find(|changes| !changes.is_empty()) {
        let more = if changes.len() > 5 { "; and more" } else { "" };
        let changes = changes[..changes.len().min(5)].join("; ") + more;
        // Work that is under way is not given up for what may be a slip.
        if redo == Redo::IfChanged && (finished.is_some() || saved.is_none()) {
            tracing::info!("{changes}, so that stage starts again");
            return Ok(None);
        }
        return Err(folder.occupied(format!(
            "holds a run that this one cannot continue: {changes}. Undo that, choose another output, or pass {again}"
        )));
    }
    // What an earlier stage has made beyond its new end does no harm, but training cannot be taken back.
    let reached = saved.as_ref().map(|saved| &saved.stage).or(finished.filter(|old| old.checkpoints == CHECKPOINTS));
    if let Some((done, total)) = reached.map(|old| old.steps).zip(stage.total).filter(|(done, total)| total < done) {
        return Err(folder.occupied(format!(
            "holds a run that has done {done} steps, and this one has {total}. Give it {done} or more, or pass {again}"
        )));
    }
    if is_done {
        return Ok(Some(Continuation::Done));
    }
    if saved.is_none() && !checkpoint_dir(stage).steps().is_empty() {
        let reason = "holds only damaged checkpoints, and starting again would replace its export and its metrics; put \
                      one of them back as it was, or pass --fresh to move all of it aside";
        return Err(folder.occupied(reason.into()));
    }
    if saved.is_none() && finished.is_some() {
        let reason = "holds a finished run with no checkpoint to make it longer from; choose another output, or pass \
                      --fresh";
        return Err(folder.occupied(reason.into()));
    }

    Ok(Some(Continuation::From(saved.map(Box::new))))
}

/// Makes the folder ready for a stage. What those from `outdated` on have made is moved aside.
fn open(
    folder: &Folder,
    summary: &mut Summary,
    (number, stage): (usize, &StageReport),
    settings: &Value,
    saved: Option<Saved>,
    outdated: usize,
) -> Result<Course, Error> {
    let checkpoint_dir = |stage: &StageReport| checkpoint_dir(folder, stage);
    let later = summary.stages.split_off(outdated.min(summary.stages.len()));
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
