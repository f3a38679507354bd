//! Shows a run's events: as a live graph on a terminal, and otherwise as a plain line now and then.

mod gpus;
mod live;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use dflash_engine::{Event, Observer, Outline, StageReport, Summary};
use indicatif::{ProgressBar, ProgressStyle};
pub(crate) use live::limits;
use parking_lot::Mutex;

use crate::terminal::{Terminal, one_line};

/// The least time between two plain lines about one thing.
const LINE_INTERVAL: Duration = Duration::from_secs(5);
const REDRAW_INTERVAL: Duration = Duration::from_millis(250);
const STEPS: &str = "step";

struct Meter {
    bar: ProgressBar,
    last_line: Instant,
}

#[derive(Default)]
struct State {
    meters: HashMap<String, Meter>,
    /// The stage as it was when items began to flow.
    start: StageReport,
    /// The live graph, and when it was drawn.
    graph: Option<(ProgressBar, Instant)>,
    /// Each drafter's latest loss and acceptance.
    metrics: BTreeMap<String, String>,
    results: Vec<String>,
}

pub(crate) struct Watch {
    terminal: Terminal,
    outline: Outline,
    state: Mutex<State>,
}

pub(crate) fn rounded(seconds: f64) -> String {
    humantime::format_duration(Duration::from_secs(seconds.round() as u64)).to_string()
}

/// The lines that close a run.
pub(crate) fn conclusion(summary: &Summary) -> String {
    let Summary { steps, counts, seconds, tokens_per_s, stages, graph, measurements, .. } = summary;
    let rejected = match stages.iter().map(|stage| stage.counts.rejected).sum::<u64>() {
        0 => String::new(),
        count => format!("; rejected.jsonl lists the {count} rejected"),
    };
    let longest = stages.iter().enumerate().max_by(|a, b| a.1.seconds.total_cmp(&b.1.seconds)).map(|(stage, _)| stage);
    let nodes = graph.nodes.iter().filter(|node| Some(node.stage) == longest).cloned().collect();
    let limit: String =
        limits(&Outline { nodes, edges: Vec::new() }, measurements).iter().map(|line| format!("\n{line}")).collect();
    format!(
        "Finished {steps} steps over {} rows in {}, at {tokens_per_s:.0} tokens/s{rejected}{limit}",
        counts.rows,
        rounded(*seconds)
    )
}

impl Watch {
    pub(crate) fn new(terminal: &Terminal, outline: Outline) -> Arc<Self> {
        Arc::new(Self { terminal: terminal.clone(), outline, state: Mutex::default() })
    }

    pub(crate) fn observer(self: &Arc<Self>) -> Observer {
        let watch = self.clone();
        Arc::new(move |event| watch.show(event))
    }

    /// Shows downloads and loading outside a run.
    pub(crate) fn progress(self: &Arc<Self>) -> dflash_models::Progress {
        let watch = self.clone();
        Arc::new(move |label, done, total| {
            watch.show(Event::Task { label, done, total, bytes: true });
            true
        })
    }

    pub(crate) fn show(&self, event: Event<'_>) {
        if let Event::Started(_) = event {
            self.clear();
        }
        let state = &mut *self.state.lock();
        match event {
            Event::Task { label, done, total, bytes } => {
                let amount = |count| if bytes { ByteSize(count).to_string() } else { count.to_string() };
                let text = if total < done { amount(done) } else { format!("{}/{}", amount(done), amount(total)) };
                self.advance(state, label, [done, total], text, false);
            }
            Event::Started(stage) => {
                (state.start, state.metrics) = (stage.clone(), BTreeMap::new());
                if self.outline.stages().count() > 1 {
                    self.terminal.note(&format!("stage: {}", stage.nodes.join(", ")));
                }
                self.step(state, stage);
            }
            Event::Step(stage) => self.step(state, stage),
            Event::Measured(_) if self.terminal.bars.is_hidden() => {}
            Event::Measured(_) if state.graph.as_ref().is_some_and(|(_, drawn)| drawn.elapsed() < REDRAW_INTERVAL) => {}
            Event::Measured(measured) => {
                let new = || self.terminal.bars.insert(0, ProgressBar::no_length().with_style(style("{msg}")));
                let bar = state.graph.take().map_or_else(new, |(bar, _)| bar);
                let (height, width) = console::Term::stderr().size();
                let mut lines = live::lines(&self.outline, measured);
                lines.truncate(usize::from(height).saturating_sub(3));
                let lines: Vec<_> = lines.iter().map(|line| console::truncate_str(line, width.into(), "")).collect();
                bar.set_message(lines.join("\n"));
                state.graph = Some((bar, Instant::now()));
            }
            Event::Metrics(line) => {
                if let (Some(node), Some(loss), Some(acceptance)) =
                    (line["node"].as_str(), line["loss"].as_f64(), line["acceptance"].as_f64())
                {
                    state.metrics.insert(node.into(), format!("loss {loss:.3}  acceptance {acceptance:.2}"));
                }
            }
            Event::Result(text) => state.results.push(text.into()),
        }
    }

    fn step(&self, state: &mut State, stage: &StageReport) {
        let named = |(node, text): (&String, &String)| {
            if state.metrics.len() > 1 { format!("  {node}: {text}") } else { format!("  {text}") }
        };
        let metrics: String = state.metrics.iter().map(named).collect();
        let step = stage.steps;
        let total = stage.total.unwrap_or(stage.steps).max(stage.steps);
        let steps = step - state.start.steps;
        let seconds = stage.seconds - state.start.seconds;
        let rate = if steps == 0 {
            String::new()
        } else {
            let tokens = stage.counts.tokens - state.start.counts.tokens;
            let left = seconds / steps as f64 * (total - step) as f64;
            format!("{:.0} tokens/s  {} left", tokens as f64 / seconds, rounded(left))
        };
        self.advance(
            state,
            STEPS,
            [step, total],
            format!("{step}/{total}  {rate}{metrics}"),
            steps == 1 || step == total,
        );
    }

    fn advance(&self, state: &mut State, label: &str, [done, total]: [u64; 2], text: String, is_notable: bool) {
        let meter = state.meters.entry(label.into()).or_insert_with(|| {
            let bar = ProgressBar::new(1).with_style(style("{prefix} [{bar:12}] {wide_msg}").progress_chars("=> "));
            Meter { bar: self.terminal.bars.add(bar.with_prefix(one_line(label))), last_line: Instant::now() }
        });
        if !self.terminal.bars.is_hidden() {
            meter.bar.set_length(total);
            meter.bar.set_position(done);
            meter.bar.set_message(text);
            if done == total && label != STEPS {
                meter.bar.finish_and_clear();
            }
        } else if is_notable || meter.last_line.elapsed() >= LINE_INTERVAL {
            meter.last_line = Instant::now();
            self.terminal.note(&format!("{} {text}", one_line(label)));
        }
    }

    /// Takes the bars off the screen, but for the last state of the graph and the steps.
    pub(crate) fn clear(&self) {
        let state = &mut *self.state.lock();
        let graph = state.graph.take().map(|(bar, _)| (String::new(), bar));
        let steps = state.meters.remove(STEPS).map(|meter| (format!("{STEPS} "), meter.bar));
        state.meters.drain().for_each(|(_, meter)| meter.bar.finish_and_clear());
        for (label, bar) in graph.into_iter().chain(steps).filter(|_| !self.terminal.bars.is_hidden()) {
            bar.finish_and_clear();
            self.terminal.note(&format!("{label}{}", bar.message()));
        }
    }

    /// What the run made.
    pub(crate) fn results(&self) -> Vec<String> {
        self.state.lock().results.clone()
    }
}

fn style(template: &str) -> ProgressStyle {
    ProgressStyle::with_template(template).expect("the template is valid")
}
