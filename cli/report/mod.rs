//! `report`: one page about a run, which needs nothing but a browser.

mod chart;
mod curves;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use curves::{Curves, RECENT, charts};
use dflash_engine::{Summary, read_metrics, read_rejected};
use dflash_kernels::tuner::Record;
use dflash_nodes::recipe_of;
use html_escape::encode_text;
use serde_json::Value;

use crate::draw::{Format, Picture};
use crate::terminal::one_line;
use crate::watch::{limits, rounded};

const MOST_REJECTED: usize = 500;

/// A run's folder, read.
struct Run<'a> {
    output: &'a Path,
    summary: Summary,
    drafters: BTreeMap<String, Curves>,
}

impl<'a> Run<'a> {
    fn read(output: &'a Path) -> Result<Self, dflash_engine::Error> {
        let summary = Summary::read(output)?;
        let mut drafters = BTreeMap::<String, Curves>::new();
        read_metrics(output)
            .for_each(|line| drafters.entry(line["node"].as_str().unwrap_or_default().into()).or_default().add(&line));
        drafters.retain(|_, curves| curves.recent("loss", 1).is_some());
        Ok(Self { output, summary, drafters })
    }

    /// What an `evaluate` node has measured of a drafter, or null.
    fn decoded(&self, drafter: &str) -> Value {
        let settings = &self.summary.settings;
        let export = Path::new(settings["output"].as_str().unwrap_or_default()).join(drafter);
        let measures = |node: &Value| {
            node["kind"] == "evaluate"
                && node["params"]["drafter"].as_str().is_some_and(|path| Path::new(path).starts_with(&export))
        };
        let names = settings["nodes"].as_object().into_iter().flatten().filter(|(_, node)| measures(node));
        let mut files = names.filter_map(|(name, _)| std::fs::read(self.output.join(name).join("eval.json")).ok());
        files.find_map(|text| serde_json::from_slice(&text).ok()).unwrap_or_default()
    }
}

/// A heading and a table of text; `empty` in its place if there are no rows.
fn table<const N: usize>(
    title: &str,
    heads: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
    empty: &str,
) -> String {
    let row = |cells: [String; N]| {
        format!("<tr>{}</tr>\n", cells.map(|cell| format!("<td>{}</td>", encode_text(&one_line(&cell)))).concat())
    };
    match rows.map(row).collect::<String>() {
        rows if rows.is_empty() && empty.is_empty() => String::new(),
        rows if rows.is_empty() => format!("<h2>{title}</h2>\n<p>{empty}</p>\n"),
        rows => format!(
            "<h2>{title}</h2>\n<div class='table'><table><tr>{}</tr>\n{rows}</table></div>\n",
            heads.map(|head| format!("<th>{head}</th>")).concat()
        ),
    }
}

/// The drafters, the best on held-out rows first, each with the settings that set it apart. Then their charts.
fn drafters(runs: &[Run<'_>]) -> [String; 2] {
    let mut all = Vec::new();
    for run in runs {
        for (name, curves) in &run.drafters {
            let label = if runs.len() > 1 { run.output.join(name).display().to_string() } else { name.clone() };
            all.push((label, curves, recipe_of(&run.output.join(name)), run, name));
        }
    }
    let charts = charts(&all.iter().map(|(label, curves, ..)| (label.as_str(), *curves)).collect::<Vec<_>>());
    let held_out = |curves: &Curves| curves.recent("eval_acceptance", 1);
    all.sort_by(|a, b| held_out(b.1).unwrap_or(0.0).total_cmp(&held_out(a.1).unwrap_or(0.0)));
    let rows = all.iter().map(|(label, curves, recipe, run, name)| {
        let differs = |(key, value): &(&String, &Value)| {
            all.iter().flat_map(|other| &other.2).any(|other| other.get(*key) != Some(value))
        };
        let own: Vec<_> =
            recipe.iter().flatten().filter(differs).map(|(key, value)| format!("{key}: {}", text(value))).collect();
        let busy = run.summary.measurements.nodes.get(*name).map(|node| rounded(node.seconds()[0]));
        let decoded = run.decoded(name);
        let [acceptance, entropy, accuracy, loss] =
            ["acceptance", "cross_entropy", "accuracy", "loss"].map(|key| curves.recent(key, RECENT));
        let figures = [
            held_out(curves),
            decoded["speedup"].as_f64(),
            decoded["acceptance"].as_f64(),
            acceptance,
            entropy,
            accuracy,
            loss,
        ];
        let [a, b, c, d, e, f, g] =
            figures.map(|figure| figure.map(|figure| format!("{figure:.3}")).unwrap_or_default());
        [label.clone(), a, b, c, d, e, f, g, busy.unwrap_or_default(), own.join(", ")]
    });
    let heads = [
        "Node",
        "Held-out acceptance",
        "Speed-up",
        "Acceptance in decoding",
        "In training",
        "Cross-entropy",
        "Accuracy",
        "Loss",
        "Busy",
        "Differs by",
    ];
    [table(&format!("Drafters, with training's figures over their last {RECENT} steps"), heads, rows, ""), charts]
}

fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), String::from)
}

fn kernels(summary: &Summary) -> String {
    let noted = summary.stages.iter().filter_map(|stage| stage.notes.get(dflash_nodes::KERNELS)?.as_object());
    let noted: BTreeMap<_, _> = noted.flatten().collect();
    let mut records: Vec<Record> =
        noted.into_values().filter_map(|record| serde_json::from_value(record.clone()).ok()).collect();
    records.sort_by(|a, b| (&a.device, &a.kernel, &a.key).cmp(&(&b.device, &b.kernel, &b.key)));
    let row = |Record { kernel, key, device, winner, results }| {
        let time = |found: Option<&(String, Result<f64, String>)>| {
            found.and_then(|(_, time)| Some(format!("{:.1}", time.as_ref().ok()?)))
        };
        let times = [results.iter().find(|(name, _)| *name == winner), results.first()]
            .map(|found| time(found).unwrap_or_default());
        let [best, default] = times;
        [device, kernel, key, winner, best, default]
    };
    let heads = ["Device", "Kernel", "Sizes", "Chosen", "µs", "The default's µs"];
    let table = table("Kernels", heads, records.into_iter().map(row), "No kernel had more than one candidate.");
    format!("<details><summary>The tuner's choices</summary>\n{table}</details>\n")
}

fn outcome(Summary { status, steps, counts, seconds, tokens_per_s, .. }: &Summary) -> String {
    let time = rounded(*seconds);
    format!(
        "{status:?}: {steps} steps, {} rows and {} tokens in {time}, at {tokens_per_s:.0} tokens/s.",
        counts.rows, counts.tokens
    )
}

/// All of one run that is not about its drafters, as what stands before the charts and after them.
fn details(Run { output, summary, .. }: &Run<'_>) -> [String; 2] {
    let Summary { graph, measurements, .. } = summary;
    let error =
        summary.error.as_ref().map(|error| format!("<p class='error'>{}</p>", encode_text(error))).unwrap_or_default();
    let limits: String =
        limits(graph, measurements).iter().map(|line| format!("<p>{}</p>", encode_text(line))).collect();
    let verdicts = summary
        .stages
        .iter()
        .flat_map(|stage| &stage.notes)
        .filter_map(|(key, note)| Some([key.clone(), note.as_str()?.into()]));
    let verdicts = table("Results", ["Of", "Result"], verdicts, "");
    let rejected =
        read_rejected(output).take(MOST_REJECTED).map(|line| ["file", "row", "cause"].map(|key| text(&line[key])));
    let count = read_rejected(output).count();
    let shown = if count > MOST_REJECTED { format!(": the first {MOST_REJECTED} of {count}") } else { String::new() };
    let rejected = table(&format!("Rejected rows{shown}"), ["File", "Row", "Cause"], rejected, "None.");
    let picture = Picture::new(graph, &summary.settings, Some(measurements)).draw(Format::Svg);
    [
        format!("<p>{}</p>{error}\n{verdicts}", outcome(summary)),
        format!("<h2>Pipeline</h2>\n<div class='graph'>{picture}</div>{limits}\n{rejected}{}", kernels(summary)),
    ]
}

/// The page for the runs in these folders.
pub(crate) fn page(outputs: &[PathBuf]) -> Result<String, dflash_engine::Error> {
    let runs = outputs.iter().map(|output| Run::read(output)).collect::<Result<Vec<_>, _>>()?;
    let names: Vec<_> = outputs.iter().map(|output| output.display().to_string()).collect();
    let title = encode_text(&one_line(&names.join(", "))).into_owned();
    let [drafters, charts] = drafters(&runs);
    let [before, after] = match &runs[..] {
        [run] => details(run),
        _ => {
            let rows = names.iter().zip(&runs).map(|(name, run)| [name.clone(), outcome(&run.summary)]);
            [table("Runs", ["Run", "Outcome"], rows, ""), String::new()]
        }
    };
    Ok(format!(
        "<!doctype html>\n<html lang='en'>\n<meta charset='utf-8'>\n<meta name='viewport' content='width=device-width'>\n\
         <meta http-equiv='Content-Security-Policy' content=\"default-src 'none'; style-src 'unsafe-inline'\">\n\
         <title>{title}</title>\n<style>\n{}</style>\n<h1>{title}</h1>\n{drafters}{before}<h2>Curves</h2>\n\
         <div class='charts'>{charts}</div>\n{after}</html>\n",
        include_str!("style.css"),
    ))
}
