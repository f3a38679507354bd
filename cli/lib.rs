//! The command line of dflash-flow, as a library: a program with further kinds of node passes its own registry to
//! [`main`].

mod kernel_commands;
mod kinds;
mod progress;
mod terminal;

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use clap::{Args, Parser, Subcommand};
use engine::{Outcome, Pipeline, Rank, Registry, RunOptions};
use kernel_commands::KernelCommand;
use progress::Progress;
use terminal::Terminal;
pub use {dflash_engine as engine, dflash_kernels as kernels, dflash_models as models, dflash_nodes as nodes};

/// Trains DFlash speculative-decoding drafters from a YAML pipeline.
#[derive(Parser)]
#[command(name = "dflash-flow", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a pipeline
    Run {
        #[command(flatten)]
        file: PipelineFile,
        /// Move a finished run in the output folder aside, and start again
        #[arg(long)]
        fresh: bool,
    },
    /// Report every fault in a pipeline file; needs no GPU, weights, data or network
    Validate(PipelineFile),
    /// List the kinds of node, or show one with its ports and parameters
    Nodes {
        /// The kind to show
        kind: Option<String>,
    },
    /// Check, time and tune the kernels
    #[command(subcommand)]
    Kernels(KernelCommand),
}

#[derive(Args)]
struct PipelineFile {
    /// The pipeline's YAML file
    pipeline: PathBuf,
    /// Replace a variable, or any key by its path, as in nodes.drafter.params.lr=1e-4
    #[arg(long, value_name = "K=V")]
    set: Vec<String>,
}

impl PipelineFile {
    fn load(&self, registry: &Registry) -> Result<Pipeline, Failure> {
        Ok(Pipeline::load(&self.pipeline, &self.set, registry)?)
    }
}

#[derive(Debug, thiserror::Error)]
enum Failure {
    /// The call itself is wrong.
    #[error("{0}")]
    Usage(String),
    #[error("{0}")]
    Check(String),
    #[error(transparent)]
    Engine(#[from] engine::Error),
    #[error(transparent)]
    Device(#[from] kernels::Error),
}

/// Carries out the command that the process was started with. The status is 0 if it was done, 1 if it failed, and 2
/// for a wrong call or an invalid pipeline.
pub fn main(registry: &Registry) -> ExitCode {
    let (command, terminal) = (Arguments::parse().command, Terminal::start());
    let Err(failure) = execute(command, registry, &terminal) else { return ExitCode::SUCCESS };
    terminal.note(&format!("error: {failure}"));
    ExitCode::from(if matches!(failure, Failure::Usage(_) | Failure::Engine(engine::Error::Invalid(_))) {
        2
    } else {
        1
    })
}

fn execute(command: Command, registry: &Registry, terminal: &Terminal) -> Result<(), Failure> {
    match command {
        Command::Run { file, fresh } => run(&file.load(registry)?, fresh, terminal),
        Command::Validate(file) => {
            let pipeline = file.load(registry)?;
            terminal.result(&format!(
                "{} is valid: {} nodes, {} edges",
                file.pipeline.display(),
                pipeline.node_count(),
                pipeline.edge_count()
            ));
            Ok(())
        }
        Command::Nodes { kind } => {
            let chosen = kind.map(|name| registry.find(&name)).transpose().map_err(Failure::Usage)?;
            let described: Vec<_> =
                chosen.map_or(registry.kinds(), std::slice::from_ref).iter().map(kinds::describe).collect();
            terminal.result(&described.join("\n\n"));
            Ok(())
        }
        Command::Kernels(command) => command.execute(registry, terminal),
    }
}

fn run(pipeline: &Pipeline, fresh: bool, terminal: &Terminal) -> Result<(), Failure> {
    let (rank, progress) = (Rank::from_env()?, Arc::new(Progress::new(terminal)));
    let shown = progress.clone();
    // All ranks see the same steps, so one of them speaks.
    let observer = Arc::new(move |event: engine::Event<'_>| {
        if rank.index == 0 {
            shown.show(event);
        }
    });
    let outcome = pipeline.run(RunOptions { fresh, rank, observer });
    progress.clear();
    match outcome? {
        _ if rank.index > 0 => {}
        Outcome::Finished(summary) => {
            terminal.note(&progress::conclusion(&summary));
            progress.results().iter().for_each(|result| terminal.result(result));
        }
        Outcome::AlreadyFinished => {
            terminal.result(&format!(
                "The run in {} has already finished; pass --fresh to run it again.",
                pipeline.output().display()
            ));
        }
    }
    Ok(())
}
