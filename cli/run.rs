//! `run`, and the signals that end one.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};
use std::time::Duration;

use dflash_engine::{Error, Interrupt, Outcome, Pipeline, Rank, RunOptions};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGXFSZ};
use signal_hook::iterator::Signals;

use crate::Failure;
use crate::plan::PipelineText;
use crate::terminal::Terminal;
use crate::watch::{Watch, conclusion};

/// With nothing to save, a run gets this long to end in good order. A download cannot be cut short.
const PATIENCE: Duration = Duration::from_secs(2);
/// After a second signal, only as long as it takes to kill the plugins.
const HASTE: Duration = Duration::from_millis(100);

/// Whether the process was started by `nohup`. The kernel lists ignored signals as a mask, from signal 1 up.
fn ignores_hangup() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    mask.is_some_and(|mask| mask >> (SIGHUP - 1) & 1 == 1)
}

/// Makes the first SIGINT, SIGTERM, SIGHUP or SIGUSR1 save and stop, and the second exit. Returns where the first one's number is kept.
fn listen(interrupt: Interrupt, terminal: Terminal) -> std::io::Result<Arc<AtomicI32>> {
    // A limit on the size of files is then a failed write, like a full disk.
    signal_hook::flag::register(SIGXFSZ, Arc::new(AtomicBool::new(false)))?;
    let mut signals =
        Signals::new([SIGINT, SIGTERM, SIGUSR1].into_iter().chain((!ignores_hangup()).then_some(SIGHUP)))?;
    let first = Arc::new(AtomicI32::new(0));
    let noted = first.clone();
    std::thread::spawn(move || {
        for signal in &mut signals {
            // A terminal that closes sends one itself, and another through its shell.
            if signal == SIGHUP && noted.load(Ordering::SeqCst) != 0 {
                continue;
            }
            let wait = if noted.swap(signal, Ordering::SeqCst) != 0 {
                interrupt.stop_now();
                HASTE
            } else if interrupt.save_and_stop() {
                terminal.note("Saving at the next step; a second signal exits at once.");
                continue;
            } else {
                PATIENCE
            };
            std::thread::spawn(move || {
                std::thread::sleep(wait);
                signal_hook::low_level::exit(128 + signal);
            });
        }
    });
    Ok(first)
}

pub(crate) fn run(file: PipelineText<'_>, fresh: bool, redo: Option<&str>, terminal: &Terminal) -> Result<(), Failure> {
    let mut pipeline = Pipeline::parse(file.text, file.path, file.settings, file.registry)?;
    redo.into_iter().try_for_each(|node| pipeline.redo(node)).map_err(Failure::Usage)?;
    let rank = Rank::from_env()?;
    terminal.never_block();
    if rank == Rank::ALONE {
        crate::preflight::check_later_stages(&pipeline, file, fresh)?;
    }
    let watch = Watch::new(terminal, pipeline.outline());
    let interrupt = Interrupt::default();
    let signal = listen(interrupt.clone(), terminal.clone()).map_err(|error| Failure::Other(error.into()))?;
    // All ranks see the same steps, so one of them speaks.
    let observer = if rank.index == 0 { watch.observer() } else { RunOptions::default().observer };
    let outcome = pipeline.run(RunOptions { fresh, rank, observer, interrupt });
    watch.clear();
    match outcome {
        // Without a signal of its own, this rank was stopped by another's.
        Err(error @ Error::Interrupted { .. }) => {
            let signal = Some(signal.load(Ordering::SeqCst)).filter(|&signal| signal != 0).unwrap_or(SIGTERM);
            return Err(Failure::Signal(signal as u8, error));
        }
        Err(error) => return Err(error.into()),
        Ok(_) if rank.index > 0 => {}
        Ok(Outcome::Finished(summary)) => {
            terminal.note(&conclusion(&summary));
            watch.results().iter().for_each(|result| terminal.result(result));
        }
        Ok(Outcome::AlreadyFinished) => terminal.result(&format!(
            "The run in {} has already finished; pass --fresh to run it again.",
            pipeline.output().display()
        )),
    }
    Ok(())
}
