//! Standard output for results, and standard error for logs and progress bars that do not garble each other.

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use indicatif::MultiProgress;
use tracing_chrome::{ChromeLayerBuilder, FlushGuard};
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{EnvFilter, fmt};

use crate::log_queue::LogQueue;

/// How long the end of a command waits for somebody to read its log.
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub(crate) struct Terminal {
    /// Hidden unless standard error is a terminal.
    pub(crate) bars: MultiProgress,
    /// Set during a run, unless standard error is a terminal.
    queue: Arc<OnceLock<LogQueue>>,
    /// Why a result could not be written.
    lost: Arc<OnceLock<String>>,
}

/// Text with its control characters written out, but for those that `keep`.
fn escaped(text: &str, keep: fn(char) -> bool) -> String {
    let is_inert = |c: char| keep(c) || !c.is_control() && !matches!(c, '\u{fffe}' | '\u{ffff}');
    text.chars().flat_map(|c| if is_inert(c) { vec![c] } else { c.escape_default().collect() }).collect()
}

/// Names and data reach messages, and must not be able to send commands to a terminal.
pub(crate) fn inert(text: &str) -> String {
    escaped(text, |c| c == '\n')
}

/// The same, with line breaks written out too.
pub(crate) fn one_line(text: &str) -> String {
    escaped(text, |_| false)
}

/// Whether to colour what is written there.
pub(crate) fn takes_colour(stream: &impl IsTerminal) -> bool {
    stream.is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
}

impl Terminal {
    /// Sends the logs that `RUST_LOG` asks for to standard error, and all spans to `trace`, which is whole once the
    /// guard has been dropped.
    pub(crate) fn start(trace: Option<File>) -> (Self, Option<FlushGuard>) {
        let terminal = Self { bars: MultiProgress::new(), queue: Arc::default(), lost: Arc::default() };
        let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| "warn,dflash=info".into());
        let writer = terminal.clone();
        let logs =
            fmt::layer().with_ansi(takes_colour(&io::stderr())).with_target(false).with_timer(fmt::time::uptime());
        let fields = fmt::format::debug_fn(|out, field, value| match field.name() {
            "message" => write!(out, "{}", inert(&format!("{value:?}"))),
            name => write!(out, " {name}={}", one_line(&format!("{value:?}"))),
        });
        let logs = logs.fmt_fields(fields).with_writer(move || writer.clone()).with_filter(filter);
        let timeline =
            |file| ChromeLayerBuilder::new().writer(file).include_args(true).include_locations(false).build();
        let (timeline, guard) = trace.map(timeline).unzip();
        // The spans of the libraries that fetch files would only clutter it.
        let is_wanted = |span: &tracing::Metadata<'_>| {
            !["h2", "hyper", "reqwest", "rustls", "xet", "hf_"].iter().any(|other| span.target().starts_with(other))
        };
        // A program that embeds the command line may have its own subscriber already.
        let _ = tracing_subscriber::registry()
            .with(logs)
            .with(timeline.map(|layer| layer.with_filter(filter_fn(is_wanted))))
            .try_init();
        (terminal, guard)
    }

    /// A line on standard output. A reader that has gone away is no reason to fail.
    pub(crate) fn result(&self, text: &str) {
        self.drain();
        let written = self.bars.suspend(|| writeln!(io::stdout(), "{}", inert(text)));
        if let Some(error) = written.err().filter(|error| error.kind() != io::ErrorKind::BrokenPipe) {
            self.lost.get_or_init(|| format!("cannot write to standard output: {error}"));
        }
    }

    /// An error if a result has been lost.
    pub(crate) fn confirm(&self) -> Result<(), String> {
        self.lost.get().cloned().map_or(Ok(()), Err)
    }

    /// From now on no line waits for its reader.
    pub(crate) fn never_block(&self) {
        if !io::stderr().is_terminal() {
            self.queue.get_or_init(LogQueue::start);
        }
    }

    /// Gives queued lines some time to be read.
    pub(crate) fn drain(&self) {
        self.queue.get().iter().for_each(|queue| queue.flush(PATIENCE));
    }

    fn log(&self, bytes: Vec<u8>) {
        match self.queue.get() {
            Some(queue) => queue.push(bytes),
            None => drop(self.bars.suspend(|| io::stderr().write_all(&bytes))),
        }
    }

    /// A line on standard error.
    pub(crate) fn note(&self, text: &str) {
        self.log((inert(text) + "\n").into());
    }
}

impl Write for Terminal {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.log(bytes.into());
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
