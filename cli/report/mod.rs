//! `report`: one page about a run, which needs nothing but a browser.

mod chart;

use std::collections::BTreeMap;
use std::path::Path;

use chart::{Series, figure};
use dflash_engine::{Summary, read_metrics, read_rejected};
use dflash_kernels::tuner::Record;
use dflash_nodes::recipe_of;
use html_escape::encode_text;
use serde_json::Value;

use crate::draw::{Format, Picture};
use crate::terminal::one_line;
use crate::watch::{limits, rounded};

const MOST_REJECTED: usize = 500;
/// A drafter's figures are means over this many last steps.
const RECENT: usize = 20;
/// Title, the key of the training rows' figure, and that of the held-out rows'.
const CURVES: [(&str, &str, &str); 4] = [
    ("Loss", "loss", "eval_loss"),
    ("Acceptance length", "acceptance", "eval_acceptance"),
    ("Tokens per second", "tokens_per_s", ""),
    ("Learning rate", "lr", ""),
];

type Points = Vec<(f64, f64)>;

/// What is kept of one node's lines of metrics.
#[derive(Default)]
struct Curves {
    by_step: BTreeMap<String, Points>,
    slots: Vec<Vec<Value>>,
    held_out_slots: Vec<Vec<Value>>,
}

impl Curves {
    fn add(&mut self, line: &Value) {
        for key in CURVES.iter().flat_map(|(_, own, held_out)| [own, held_out]).chain(&["accuracy"]) {
            let point = line["step"].as_f64().zip(line[key].as_f64());
            self.by_step.entry((*key).into()).or_default().extend(point);
        }
        self.slots.extend(line["slot_accuracy"].as_array().cloned());
        self.slots.drain(..self.slots.len().saturating_sub(RECENT));
        if let Some(slots) = line["eval_slot_accuracy"].as_array() {
            self.held_out_slots = vec![slots.clone()];
        }
    }

    fn recent(&self, key: &str, count: usize) -> String {
        let last: Vec<_> = self.by_step[key].iter().rev().take(count).map(|point| point.1).collect();
        mean(&last).map(|mean| format!("{mean:.3}")).unwrap_or_default()
    }
}

fn mean(values: &[f64]) -> Option<f64> {
    (!values.is_empty()).then(|| values.iter().sum::<f64>() / values.len() as f64)
}

fn by_slot(lines: &[Vec<Value>]) -> Points {
    let of_slot = |slot: usize| mean(&lines.iter().filter_map(|line| line.get(slot)?.as_f64()).collect::<Vec<_>>());
    (0..lines.first().map_or(0, Vec::len)).filter_map(|slot| Some((slot as f64 + 1.0, of_slot(slot)?))).collect()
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

fn charts(nodes: &BTreeMap<String, Curves>) -> String {
    let both = |points: &dyn Fn(&Curves, bool) -> Points| {
        let of_node = |(colour, (node, curves)): (usize, (&String, &Curves))| {
            [false, true].map(|is_dashed| {
                let name = one_line(node) + if is_dashed { ", held out" } else { "" };
                Series { name, colour, is_dashed, points: points(curves, is_dashed) }
            })
        };
        nodes.iter().enumerate().flat_map(of_node).collect()
    };
    let curve = |(title, own, held_out)| {
        figure(title, "step", both(&|curves, is| curves.by_step[if is { held_out } else { own }].clone()))
    };
    let slots = both(&|curves, is_held_out| by_slot(if is_held_out { &curves.held_out_slots } else { &curves.slots }));
    let mut figures = CURVES.map(curve).to_vec();
    figures.insert(2, figure("Accuracy by position, at the end", "slot", slots));
    figures.concat()
}

/// The drafters, the best on held-out rows first, each with the settings that set it apart.
fn drafters(output: &Path, summary: &Summary, nodes: &BTreeMap<String, Curves>) -> String {
    let recipes: BTreeMap<_, _> =
        nodes.keys().filter_map(|name| Some((name, recipe_of(&output.join(name))?))).collect();
    let mut ranked: Vec<_> = nodes.iter().collect();
    let held_out = |curves: &Curves| curves.by_step["eval_acceptance"].last().map_or(0.0, |point| point.1);
    ranked.sort_by(|a, b| held_out(b.1).total_cmp(&held_out(a.1)));
    let row = |(name, curves): (&String, &Curves)| {
        let differs = |(key, value): &(&String, &Value)| recipes.values().any(|other| other.get(*key) != Some(value));
        let own = recipes.get(name).into_iter().flatten().filter(differs);
        let own: Vec<_> = own.map(|(key, value)| format!("{key}: {}", text(value))).collect();
        let busy = summary.measurements.nodes.get(name).map(|node| rounded(node.seconds()[0]).to_string());
        let [loss, accuracy, acceptance] = ["loss", "accuracy", "acceptance"].map(|key| curves.recent(key, RECENT));
        let held_out = curves.recent("eval_acceptance", 1);
        [name.clone(), held_out, acceptance, accuracy, loss, busy.unwrap_or_default(), own.join(", ")]
    };
    let heads = ["Node", "Held-out acceptance", "Acceptance", "Accuracy", "Loss", "Busy", "Differs by"];
    table(&format!("Drafters, over their last {RECENT} steps"), heads, ranked.into_iter().map(row), "")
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
    table("The tuner's choices", heads, records.into_iter().map(row), "No kernel had more than one candidate.")
}

/// The page for the run in `output`.
pub(crate) fn page(output: &Path) -> Result<String, dflash_engine::Error> {
    let summary = Summary::read(output)?;
    let mut nodes = BTreeMap::<String, Curves>::new();
    read_metrics(output)
        .for_each(|line| nodes.entry(line["node"].as_str().unwrap_or_default().into()).or_default().add(&line));
    nodes.retain(|_, curves| !curves.by_step["loss"].is_empty());
    let Summary { status, steps, counts, seconds, tokens_per_s, graph, measurements, .. } = &summary;
    let title = encode_text(&one_line(&output.display().to_string())).into_owned();
    let error =
        summary.error.as_ref().map(|error| format!("<p class='error'>{}</p>", encode_text(error))).unwrap_or_default();
    let limits: String =
        limits(graph, measurements).iter().map(|line| format!("<p>{}</p>", encode_text(line))).collect();
    let drafters = drafters(output, &summary, &nodes);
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
    Ok(format!(
        "<!doctype html>\n<html lang='en'>\n<meta charset='utf-8'>\n<meta name='viewport' content='width=device-width'>\n\
         <meta http-equiv='Content-Security-Policy' content=\"default-src 'none'; style-src 'unsafe-inline'\">\n\
         <title>{title}</title>\n<style>\n{}</style>\n<h1>{title}</h1>\n<p>{status:?}: {steps} steps, {} rows and {} \
         tokens in {}, at {tokens_per_s:.0} tokens/s.</p>{error}\n{verdicts}{drafters}<h2>Pipeline</h2>\n\
         <div class='graph'>{}</div>{limits}\n<h2>Curves</h2>\n<div class='charts'>{}</div>\n{rejected}{}</html>\n",
        include_str!("style.css"),
        counts.rows,
        counts.tokens,
        rounded(*seconds),
        Picture::new(graph, &summary.settings, Some(measurements)).draw(Format::Svg),
        charts(&nodes),
        kernels(&summary),
    ))
}
