//! Plans a pipeline's later stages before its first one runs, so that their faults cost no time.

use std::path::{Path, absolute};
use std::sync::Arc;

use dflash_engine::{Pipeline, Summary};
use dflash_kernels::DeviceOptions;
use dflash_nodes::forecast::{Assumptions, Forecast, Remarks};
use serde_json::Value;

use crate::Failure;
use crate::plan::PipelineText;

/// The kinds that write nothing outside their own folder, each with the parameters that it can plan with before an
/// earlier stage has written them.
const KINDS: [(&str, &[&str]); 8] = [
    ("loader", &["data", "holdout_data"]),
    ("target-forward", &[]),
    ("pack", &[]),
    ("drafter-step", &[]),
    ("regenerate", &[]),
    ("evaluate", &["drafter", "baseline"]),
    ("feature-write", &[]),
    ("feature-read", &[]),
];

fn names_any_in(value: &Value, folder: &Path) -> bool {
    match value {
        Value::String(text) => absolute(text).is_ok_and(|path| path.starts_with(folder)),
        Value::Array(list) => list.iter().any(|value| names_any_in(value, folder)),
        Value::Object(entry) => entry.get("path").is_some_and(|path| names_any_in(path, folder)),
        _ => false,
    }
}

/// It stops at the first stage with a plugin, which may write anywhere, or with an input that cannot be foreseen.
pub(crate) fn check_later_stages(pipeline: &Pipeline, file: PipelineText<'_>, fresh: bool) -> Result<(), Failure> {
    let is_under_way =
        !fresh && Summary::read(pipeline.output()).is_ok_and(|old| old.stages.iter().any(|stage| stage.finished));
    let outline = pipeline.outline();
    if is_under_way || outline.stages().count() < 2 {
        return Ok(());
    }
    // In an output folder that does not exist, no stage finds what an earlier run has left.
    let real = absolute(pipeline.output()).unwrap_or_default();
    let absent = real.with_added_extension(format!("unwritten-{}", std::process::id()));
    let setting = format!("output={}", Value::from(absent.to_string_lossy().replace("${", "$${")));
    let ahead = Pipeline::parse(file.text, file.path, &[file.settings, &[setting]].concat(), file.registry)?;
    let settings = ahead.settings();
    let can_be_planned = |node: &dflash_engine::NodeOutline| {
        let params = &settings["nodes"][&node.name]["params"];
        let takes_metrics =
            params["inputs"].as_object().is_some_and(|ports| ports.values().all(|item| item == "metrics"));
        let is_sink = node.kind == "process" && takes_metrics && params["outputs"].is_null();
        is_sink
            || KINDS.iter().find(|(kind, _)| *kind == node.kind).is_some_and(|(_, foreseen)| {
                let mut params = params.as_object().into_iter().flatten();
                params.all(|(key, value)| {
                    !names_any_in(value, &real) && (foreseen.contains(&key.as_str()) || !names_any_in(value, &absent))
                })
            })
    };
    let forecasts = Forecast::per_stage(DeviceOptions::from_env());
    let assumptions = Arc::new(Assumptions::default());
    for (number, _) in outline.stages().take_while(|nodes| nodes.iter().all(can_be_planned)).enumerate() {
        // The first stage checks itself at once. It is planned only if it trains what a later one reads.
        if number == 0 && outline.nodes.iter().all(|node| node.stage > 0 || node.kind != "drafter-step") {
            continue;
        }
        let forecast = Arc::new(forecasts());
        ahead.plan_stage(number, vec![forecast.clone(), assumptions.clone(), Arc::new(Remarks::default())])?;
        forecast.devices.check_fit()?;
    }
    Ok(())
}
