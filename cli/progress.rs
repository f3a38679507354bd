//! Shows a run's events: as bars on a terminal, and otherwise as a plain line now and then.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use dflash_engine::{Event, Summary};
use indicatif::{ProgressBar, ProgressStyle};
use parking_lot::Mutex;

use crate::terminal::Terminal;

/// The least time between two plain lines about one thing.
const LINE_INTERVAL: Duration = Duration::from_secs(5);
const STEPS: &str = "step";

struct Meter {
    bar: ProgressBar,
    started: Instant,
    last_line: Instant,
}

#[derive(Default)]
struct State {
    meters: HashMap<String, Meter>,
    /// Each drafter's latest loss and acceptance.
    metrics: BTreeMap<String, String>,
    results: Vec<String>,
}

pub(crate) struct Progress {
    terminal: Terminal,
    state: Mutex<State>,
}

fn rounded(seconds: f64) -> String {
    humantime::format_duration(Duration::from_secs(seconds.round() as u64)).to_string()
}

/// The line that closes a run.
pub(crate) fn conclusion(summary: &Summary) -> String {
    let Summary { steps, counts, seconds, tokens_per_s, .. } = summary;
    let rejected = if counts.rejected > 0 {
        format!("; rejected.jsonl lists the {} rejected", counts.rejected)
    } else {
        String::new()
    };
    format!(
        "Finished {steps} steps over {} rows in {}, at {tokens_per_s:.0} tokens/s{rejected}",
        counts.rows,
        rounded(*seconds)
    )
}

impl Progress {
    pub(crate) fn new(terminal: &Terminal) -> Self {
        Self { terminal: terminal.clone(), state: Mutex::default() }
    }

    pub(crate) fn show(&self, event: Event<'_>) {
        let state = &mut *self.state.lock();
        match event {
            Event::Task { label, done, total, bytes } => {
                let amount = |count| if bytes { ByteSize(count).to_string() } else { count.to_string() };
                self.advance(
                    self.meter(state, label),
                    label,
                    done,
                    total,
                    format!("{}/{}", amount(done), amount(total)),
                    false,
                );
            }
            Event::Step { step, total, counts } => {
                if step == 0 {
                    state.meters.drain().for_each(|(_, meter)| meter.bar.finish_and_clear());
                }
                let named = |(node, text): (&String, &String)| {
                    if state.metrics.len() > 1 { format!("  {node}: {text}") } else { format!("  {text}") }
                };
                let metrics: String = state.metrics.iter().map(named).collect();
                let (meter, total) = (self.meter(state, STEPS), total.unwrap_or(step).max(step));
                let seconds = meter.started.elapsed().as_secs_f64();
                let left = rounded(seconds / step.max(1) as f64 * (total - step) as f64);
                let rate = if step > 0 {
                    format!("{:.0} tokens/s  {left} left", counts.tokens as f64 / seconds)
                } else {
                    String::new()
                };
                self.advance(
                    meter,
                    STEPS,
                    step,
                    total,
                    format!("{step}/{total}  {rate}{metrics}"),
                    step == 1 || step == total,
                );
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

    fn meter<'a>(&self, state: &'a mut State, label: &str) -> &'a mut Meter {
        state.meters.entry(label.into()).or_insert_with(|| {
            let style = ProgressStyle::with_template("{prefix} [{bar:12}] {wide_msg}").expect("the template is valid");
            let bar = ProgressBar::new(1)
                .with_style(style.progress_chars("=> "))
                .with_prefix(label.escape_debug().to_string());
            Meter { bar: self.terminal.bars.add(bar), started: Instant::now(), last_line: Instant::now() }
        })
    }

    fn advance(&self, meter: &mut Meter, label: &str, done: u64, total: u64, text: String, is_notable: bool) {
        if !self.terminal.bars.is_hidden() {
            meter.bar.set_length(total);
            meter.bar.set_position(done);
            meter.bar.set_message(text);
            if done == total && label != STEPS {
                meter.bar.finish_and_clear();
            }
        } else if is_notable || meter.last_line.elapsed() >= LINE_INTERVAL {
            meter.last_line = Instant::now();
            self.terminal.note(&format!("{label} {text}"));
        }
    }

    /// Takes the bars off the screen, but for the steps' last state.
    pub(crate) fn clear(&self) {
        for (label, meter) in self.state.lock().meters.drain() {
            meter.bar.finish_and_clear();
            if label == STEPS && !self.terminal.bars.is_hidden() {
                self.terminal.note(&format!("{label} {}", meter.bar.message()));
            }
        }
    }

    /// What the run made.
    pub(crate) fn results(&self) -> Vec<String> {
        self.state.lock().results.clone()
    }
}
