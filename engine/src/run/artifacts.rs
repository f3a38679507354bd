//! The files that one stage leaves for later ones are as it left them.

use std::collections::BTreeMap;

use petgraph::graph::NodeIndex;
use serde::Deserialize;

use super::checkpoint::checksum;
use super::summary::StageReport;
use crate::{Error, Pipeline};

/// The stage's note with each file's bytes and CRC-32, by its path within the output.
const NOTE: &str = "artifacts";

/// Notes the artifacts of a stage that has finished. One that is a folder is its own node's to check.
pub(super) fn record(pipeline: &Pipeline, stage: &[NodeIndex], report: &mut StageReport) -> Result<(), Error> {
    let mut sums = BTreeMap::new();
    for vertex in stage.iter().map(|&index| &pipeline.graph[index]) {
        for name in vertex.writes.iter().map(|artifact| format!("{}/{}", vertex.name, artifact.path)) {
            let path = pipeline.output().join(&name);
            if path.is_file() {
                sums.insert(name, checksum(&path).map_err(Error::writing(path))?);
            }
        }
    }
    report.notes.extend((!sums.is_empty()).then(|| (NOTE.into(), serde_json::json!(sums))));
    Ok(())
}

/// Refuses to go on if an artifact of these stages has changed.
pub(super) fn verify(pipeline: &Pipeline, finished: &[StageReport]) -> Result<(), Error> {
    let notes =
        finished.iter().filter_map(|stage| BTreeMap::<String, (u64, u32)>::deserialize(stage.notes.get(NOTE)?).ok());
    for (name, written) in notes.flatten() {
        let path = pipeline.output().join(name);
        // A stage that needs a missing one says so itself.
        if let Some((bytes, _)) = checksum(&path).ok().filter(|found| *found != written) {
            let reason = format!(
                "has changed since its stage wrote it: it has {bytes} bytes, and had {}. Put it back as it was, or pass \
                 --fresh. To train on an edited copy, name that as the data",
                written.0
            );
            return Err(Error::Occupied { path, reason });
        }
    }
    Ok(())
}
