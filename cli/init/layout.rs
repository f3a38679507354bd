//! Gives the first pipeline its fastest layout, and an evaluation in proportion to the run.

use serde_json::Value;

use crate::Failure;
use crate::plan::{Change, Planner, Search, Stage};

/// Decoding the held-out rows, and scoring them during training, each take at most this share of a run.
const EVALUATION_SHARE: f64 = 0.05;
/// How often a loader scores its held-out rows by default.
const SCORINGS: u64 = 10;
/// Ever cheaper evaluations, as (rows in flight, the most tokens in a reply). One row gives the speed-up that is quoted.
const EVALUATIONS: [(u64, u64); 8] =
    [(1, u64::MAX), (1, 256), (1, 128), (4, 128), (16, 128), (64, 128), (64, 48), (64, 16)];

/// Changes the pipeline that `planner` has, whose `stages` these are. Returns each stage's layout in words.
pub(super) fn suit(
    pipeline: &mut Value,
    planner: &Planner<'_>,
    mut stages: Vec<Stage>,
) -> Result<Vec<String>, Failure> {
    // Its last two stages train and evaluate.
    let evaluation = stages.len() - 1;
    let mut changes = Vec::new();
    let mut notes = Vec::new();
    let searches = Search::all(planner, &stages)?;
    for search in &searches {
        let layout = search.fastest().ok_or_else(|| Failure::DoesNotFit(search.verdict(&searches)))?;
        notes.push(format!("Of {} GPU(s): {}", planner.gpu_count(), layout.words));
        changes.extend(layout.changes);
        stages[search.number] = layout.stage;
    }
    let variable = |name: &str| pipeline["vars"][name].as_u64().unwrap_or(1);
    let Stage { steps, rows_per_step, .. } = stages[evaluation - 1];
    // A scored row costs less than a trained one.
    let scorings = (EVALUATION_SHARE * (steps * rows_per_step as u64) as f64) as u64 / variable("holdout");
    changes.extend((scorings < SCORINGS).then(|| Change::new("loader", "eval_every", steps.div_ceil(scorings.max(1)))));

    let allowed = EVALUATION_SHARE * stages[..evaluation].iter().map(|stage| stage.seconds).sum::<f64>();
    let placed = changes.iter().find(|change| change.node == "evaluate" && change.key == "devices");
    let replicas = placed.and_then(|change| change.value.as_array()).map_or(1, Vec::len) as u64;
    let mut chosen = (variable("eval_tokens"), Vec::new());
    let attempt = |rows: u64, tokens: u64| {
        // A step is one micro-batch, which one device's thread has in flight at once.
        let own = vec![
            Change::new("evaluate", "rows", rows),
            Change::new("held-out", "batch_size", rows),
            Change::new("held-out", "micro_batch_tokens", rows * variable("max_length")),
        ];
        let all = [&changes[..], &own, &[Change::new("evaluate", "max_new_tokens", tokens)]].concat();
        planner.stage(evaluation, &all).map(|stage| stage.fits().then_some((stage.seconds, own)))
    };
    let mut fitting = 1;
    for (rows, most) in EVALUATIONS {
        let tokens = most.min(variable("eval_tokens"));
        let rows = rows.min(variable("holdout").div_ceil(replicas));
        let mut planned = attempt(rows, tokens)?;
        if planned.is_some() {
            fitting = rows;
        } else {
            planned = attempt(fitting, tokens)?;
        }
        let Some((seconds, own)) = planned else { continue };
        chosen = (tokens, own);
        if seconds <= allowed {
            break;
        }
    }
    pipeline["vars"]["eval_tokens"] = chosen.0.into();
    apply(pipeline, [changes, chosen.1].concat(), &planner.parse(&[])?.settings());
    Ok(notes)
}

/// Keeps the variable for the precision where most nodes have its value.
fn apply(pipeline: &mut Value, mut changes: Vec<Change>, before: &Value) {
    let is_precision = |change: &Change| change.key == "precision";
    let in_fp8 = changes.iter().filter(|change| is_precision(change) && change.value == "fp8").count();
    let usual = if 2 * in_fp8 > changes.iter().filter(|change| is_precision(change)).count() { "fp8" } else { "auto" };
    pipeline["vars"]["precision"] = usual.into();
    changes.retain(|change| if is_precision(change) { change.value != usual } else { change.is_news_to(before) });
    changes.iter().for_each(|change| *change.slot(pipeline) = change.value.clone());
}
