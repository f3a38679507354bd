//! Standard error behind a queue, so that a reader who has stopped reading never holds a run up.

use std::io::Write;
use std::sync::mpsc::{Sender, SyncSender, channel, sync_channel};
use std::time::{Duration, Instant};

/// Past this many unwritten lines, further ones are dropped.
const MOST_LINES: usize = 1 << 14;
const RETRY: Duration = Duration::from_millis(5);

enum Entry {
    Text(Vec<u8>),
    /// Dropped when all before it has been written.
    Receipt {
        _sender: Sender<()>,
    },
}

#[derive(Clone)]
pub(crate) struct LogQueue(SyncSender<Entry>);

impl LogQueue {
    pub(crate) fn start() -> Self {
        let (sender, entries) = sync_channel(MOST_LINES);
        std::thread::spawn(move || {
            for entry in entries {
                if let Entry::Text(bytes) = entry {
                    let _ = std::io::stderr().write_all(&bytes);
                }
            }
        });
        Self(sender)
    }

    pub(crate) fn push(&self, bytes: Vec<u8>) {
        let _ = self.0.try_send(Entry::Text(bytes));
    }

    /// Waits until all is written, or for so long.
    pub(crate) fn flush(&self, patience: Duration) {
        let deadline = Instant::now() + patience;
        let (sender, written) = channel();
        while self.0.try_send(Entry::Receipt { _sender: sender.clone() }).is_err() && Instant::now() < deadline {
            std::thread::sleep(RETRY);
        }
        drop(sender);
        let _ = written.recv_timeout(deadline.saturating_duration_since(Instant::now()));
    }
}
