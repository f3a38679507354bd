//! Standard output for results, and standard error for logs and progress bars that do not garble each other.

use std::fs::File;
use std::io::{self, IsTerminal, Write};

use indicatif::MultiProgress;
use tracing_chrome::{ChromeLayerBuilder, FlushGuard};
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{EnvFilter, fmt};

#[derive(Clone)]
pub(crate) struct Terminal {
    /// Hidden unless standard error is a terminal.
    pub(crate) bars: MultiProgress,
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
        let terminal = Self { bars: MultiProgress::new() };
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
        let _ = self.bars.suspend(|| writeln!(io::stdout(), "{}", inert(text)));
    }

    /// A line on standard error.
    pub(crate) fn note(&self, text: &str) {
        let _ = self.bars.suspend(|| writeln!(io::stderr(), "{}", inert(text)));
    }
}

impl Write for Terminal {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let _ = self.bars.suspend(|| io::stderr().write_all(bytes));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stderr().flush()
    }
}
