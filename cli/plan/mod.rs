//! `plan`: a pipeline's memory, its time and its fastest layout, from its configs alone.

mod planner;
mod search;
mod stage;

use clap::Args;
use dflash_engine::{Pipeline, Registry};
use dflash_kernels::GpuModel;
pub(crate) use planner::{Change, PipelineText, Planner};
pub(crate) use search::Search;
pub(crate) use stage::Stage;

use crate::terminal::Terminal;
use crate::watch::rounded;
use crate::{Failure, PipelineFile};

/// Reads `4xH100`.
pub(crate) fn parse_gpus(text: &str) -> Result<(usize, GpuModel), String> {
    let counted = text.split_once(['x', 'X']).and_then(|(count, name)| Some((count.trim().parse().ok()?, name)));
    let (count, name) = counted.unwrap_or((1, text));
    let known = || format!("write it as 4xH100, with one of {}", GpuModel::ALL.map(|model| model.name).join(", "));
    GpuModel::named(name).filter(|_| (1..=1024).contains(&count)).map(|model| (count, model)).ok_or_else(known)
}

#[derive(Args)]
pub(crate) struct PlanCommand {
    #[command(flatten)]
    file: PipelineFile,
    /// Plan for these GPUs, as in 4xH100, and not for this machine's
    #[arg(long, value_name = "NxMODEL", value_parser = parse_gpus)]
    gpus: Option<(usize, GpuModel)>,
    /// Plan for so many rows, and read no data
    #[arg(long, value_name = "N", requires = "length", value_parser = clap::value_parser!(u32).range(1..))]
    rows: Option<u32>,
    /// The tokens in each of those, whether it is a prompt or a whole chat
    #[arg(long, value_name = "N", requires = "rows", value_parser = clap::value_parser!(u32).range(2..))]
    length: Option<u32>,
    /// Print a JSON list of the stages
    #[arg(long)]
    json: bool,
}

impl PlanCommand {
    pub(crate) fn execute(&self, registry: &Registry, terminal: &Terminal) -> Result<(), Failure> {
        let PipelineFile { pipeline: path, set: settings } = &self.file;
        let text = &Pipeline::read(path)?;
        let rows = self.rows.zip(self.length).map(|(rows, length)| (rows as usize, length as usize));
        let planner = Planner::new(PipelineText { text, path, settings, registry }, self.gpus, rows);
        let mut stages = planner.stages()?;
        let given = planner.parse(&[])?.settings();
        let mut advice = None;
        let searches = Search::all(&planner, &stages)?;
        for search in &searches {
            let stage = &mut stages[search.number];
            let Some(layout) = search.fastest() else {
                advice = advice.or_else(|| Some(search.verdict(&searches)));
                continue;
            };
            let seconds = layout.stage.seconds_per_step;
            stage.split = Some(format!("of {} GPU(s), {}: {seconds:.2} s a step", planner.gpu_count(), layout.words));
            let news = layout.changes.iter().filter(|change| change.is_news_to(&given));
            stage.settings = news.map(Change::to_string).collect();
        }
        terminal.result(&if self.json { format!("{:#}", serde_json::json!(stages)) } else { describe(&stages) });
        let Some(cramped) = stages.iter().find(|stage| !stage.fits()) else { return Ok(()) };
        let advice =
            advice.or(cramped.split.as_ref().map(|_| "the settings under each stage's fastest layout do".into()));
        let advice = advice.map(|advice| format!("; {advice}")).unwrap_or_default();
        Err(Failure::Other(format!("the pipeline does not fit its devices{advice}").into()))
    }
}

fn describe(stages: &[Stage]) -> String {
    let each: String = (1..).zip(stages).map(|(number, stage)| format!("Stage {number}: {stage}")).collect();
    let seconds = stages.iter().map(|stage| stage.seconds).sum();
    format!("{each}Time to finish: about {}, besides downloading, loading and tuning", rounded(seconds))
}
