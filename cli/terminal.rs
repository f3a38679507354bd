//! Standard output for results, and standard error for logs and progress bars that do not garble each other.

use std::io::{self, IsTerminal, Write};

use indicatif::MultiProgress;
use tracing_subscriber::EnvFilter;

#[derive(Clone)]
pub(crate) struct Terminal {
    /// Hidden unless standard error is a terminal.
    pub(crate) bars: MultiProgress,
}

/// Names and data reach messages, and must not be able to send commands to a terminal.
fn inert(text: &str) -> String {
    text.chars()
        .flat_map(|c| if c.is_control() && c != '\n' { c.escape_default().collect() } else { vec![c] })
        .collect()
}

impl Terminal {
    /// Sends the logs that `RUST_LOG` asks for to standard error.
    pub(crate) fn start() -> Self {
        let terminal = Self { bars: MultiProgress::new() };
        let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| "warn,dflash=info".into());
        let colour = io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
        let writer = terminal.clone();
        let logs = tracing_subscriber::fmt().with_env_filter(filter).with_ansi(colour).with_target(false);
        // A program that embeds the command line may have its own subscriber already.
        let _ = logs.with_timer(tracing_subscriber::fmt::time::uptime()).with_writer(move || writer.clone()).try_init();
        terminal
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
        self.bars.suspend(|| io::stderr().write_all(bytes)).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stderr().flush()
    }
}
