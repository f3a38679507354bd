//! The command line of dflash-flow, as a library: a program with further kinds of node passes its own registry to
//! [`main`].

mod data;
mod draw;
mod eval;
mod init;
mod kernel_commands;
mod kinds;
mod log_queue;
mod plan;
mod preflight;
mod publish;
mod report;
mod run;
mod terminal;
mod watch;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::{Args, Parser, Subcommand};
use draw::{Format, Picture};
use engine::{Outline, Pipeline, Rank, Registry, Summary};
use kernel_commands::KernelCommand;
use terminal::Terminal;
use watch::Watch;
pub use {dflash_engine as engine, dflash_kernels as kernels, dflash_models as models, dflash_nodes as nodes};

/// Trains DFlash speculative-decoding drafters from a YAML pipeline.
#[derive(Parser)]
#[command(name = "dflash-flow", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Write a timeline that Perfetto (ui.perfetto.dev) opens. Further ranks add their number to the name
    #[arg(long, global = true, value_name = "FILE")]
    trace: Option<PathBuf>,
}

#[derive(Subcommand)]
enum Command {
    /// Run a pipeline, or continue it from its newest checkpoint
    Run {
        #[command(flatten)]
        file: PipelineFile,
        /// Move the run in the output folder aside, and start again
        #[arg(long)]
        fresh: bool,
        /// Do so only for this node's stage and those after it
        #[arg(long, value_name = "NODE", conflicts_with = "fresh")]
        redo: Option<String>,
    },
    /// Report every fault in a pipeline file; needs no GPU, weights, data or network
    Validate(PipelineFile),
    /// Work out a pipeline's memory, its time and its fastest layout; reads configs, not weights
    Plan(plan::PlanCommand),
    /// Write DIR/dflash.yaml to suit a model and this machine
    Init(init::InitCommand),
    /// Measure a drafter by real speculative decoding
    Eval(eval::EvalCommand),
    /// Say whether a drafter would be served correctly, and by which versions of vLLM, SGLang and llama.cpp
    Check(publish::Pair),
    /// Write a drafter for llama.cpp
    Export(publish::ExportCommand),
    /// Upload an export to the Hugging Face Hub
    Push(publish::PushCommand),
    /// Draw a pipeline
    Graph {
        #[command(flatten)]
        file: PipelineFile,
        /// By default what the name given to -o suggests, or dot
        #[arg(long)]
        format: Option<Format>,
        /// Add what was measured in the run in this folder
        #[arg(long, value_name = "DIR")]
        run: Option<PathBuf>,
        /// Write to a file, and not to standard output
        #[arg(short, long, value_name = "FILE")]
        output: Option<PathBuf>,
    },
    /// Show rows of data as the trainer sees them, and count them
    Data(data::DataCommand),
    /// Write a page about a run, or one that compares several
    Report {
        /// Each run's output folder
        #[arg(required = true, value_name = "DIR")]
        dirs: Vec<PathBuf>,
        /// By default DIR/report.html for one run, and report.html for several
        #[arg(short, long, value_name = "FILE")]
        output: Option<PathBuf>,
    },
    /// List the kinds of node, or show one with its ports and parameters
    Nodes {
        /// The kind to show
        kind: Option<String>,
        /// As Markdown
        #[arg(long)]
        markdown: bool,
    },
    /// Print a JSON Schema of pipeline files, for editors
    Schema,
    /// Print dflash_plugin.py, the one file that a plugin in Python needs
    PythonHelper,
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
    /// A run was stopped by the signal of this number.
    #[error("{1}")]
    Signal(u8, engine::Error),
    /// No layout of a stage fits the GPUs.
    #[error("{0}")]
    DoesNotFit(String),
    #[error(transparent)]
    Engine(#[from] engine::Error),
    #[error(transparent)]
    Device(#[from] kernels::Error),
    #[error(transparent)]
    Model(#[from] models::Error),
    #[error("{0}")]
    Other(#[from] Box<dyn std::error::Error + Send + Sync>),
}

impl Failure {
    fn writing(path: &Path) -> impl FnOnce(std::io::Error) -> Self {
        move |error| Self::Other(format!("cannot write {}: {error}", path.display()).into())
    }
}

/// Carries out the command that the process was started with. The status is 0 if it was done, 1 if it failed, 2 for a
/// wrong call or an invalid pipeline, and 128 + N for a run that signal N stopped.
pub fn main(registry: &Registry) -> ExitCode {
    let Arguments { command, trace } = Arguments::parse();
    let (trace, fault) = match trace.map(create_trace).transpose() {
        Ok(trace) => (trace, Ok(())),
        Err(failure) => (None, Err(failure)),
    };
    let (terminal, _trace) = Terminal::start(trace);
    let done = fault.and_then(|()| execute(command, registry, &terminal));
    let Err(failure) = done.and_then(|()| terminal.confirm().map_err(|lost| Failure::Other(lost.into()))) else {
        terminal.drain();
        return ExitCode::SUCCESS;
    };
    let (status, label) = match failure {
        Failure::Signal(signal, _) => (128 + signal, ""),
        Failure::Usage(_) | Failure::Engine(engine::Error::Invalid(_)) => (2, "error: "),
        _ => (1, "error: "),
    };
    terminal.note(&format!("{label}{failure}"));
    terminal.drain();
    // A failed run does not wait for threads that are stuck in a library, or that abort its collectives.
    dflash_kernels::cuda::skip_exit_handlers();
    status.into()
}

fn create_trace(path: PathBuf) -> Result<File, Failure> {
    let path = match Rank::from_env()?.index {
        0 => path,
        rank => path.with_added_extension(rank.to_string()),
    };
    let made = path.parent().map_or(Ok(()), std::fs::create_dir_all);
    made.and_then(|()| File::create(&path)).map_err(Failure::writing(&path))
}

/// Shows the downloads and the loading that `work` reports.
fn with_progress<T>(terminal: &Terminal, work: impl FnOnce(&models::Progress) -> T) -> T {
    let watch = Watch::new(terminal, Outline::default());
    let result = work(&watch.progress());
    watch.clear();
    result
}

fn execute(command: Command, registry: &Registry, terminal: &Terminal) -> Result<(), Failure> {
    let text = match command {
        Command::Run { file: PipelineFile { pipeline: path, set }, fresh, redo } => {
            let file = plan::PipelineText { text: &Pipeline::read(&path)?, path: &path, settings: &set, registry };
            return run::run(file, fresh, redo.as_deref(), terminal);
        }
        Command::Data(command) => return command.execute(terminal),
        Command::Kernels(command) => return command.execute(registry, terminal),
        Command::Init(command) => return command.execute(registry, terminal),
        Command::Eval(command) => return command.execute(terminal),
        Command::Check(pair) => return pair.check(terminal),
        Command::Export(command) => return command.execute(terminal),
        Command::Push(command) => return command.execute(terminal),
        Command::Plan(command) => return command.execute(registry, terminal),
        Command::Validate(file) => {
            let Outline { nodes, edges } = file.load(registry)?.outline();
            format!("{} is valid: {} nodes, {} edges", file.pipeline.display(), nodes.len(), edges.len())
        }
        Command::Graph { file, format, run, output } => {
            let format = format.or_else(|| Format::of_file(output.as_deref()?)).unwrap_or(Format::Dot);
            let picture = graph(&file.load(registry)?, run.as_deref(), format)?;
            match output {
                Some(path) => return std::fs::write(&path, picture + "\n").map_err(Failure::writing(&path)),
                None => picture,
            }
        }
        Command::Report { dirs, output } => {
            let path = output
                .unwrap_or_else(|| if let [dir] = &dirs[..] { dir.join("report.html") } else { "report.html".into() });
            std::fs::write(&path, report::page(&dirs)?).map_err(Failure::writing(&path))?;
            path.display().to_string()
        }
        Command::Nodes { kind, markdown } => {
            let chosen = kind.map(|name| registry.find(&name)).transpose().map_err(Failure::Usage)?;
            let kinds = chosen.map_or(registry.kinds(), std::slice::from_ref).iter();
            kinds.map(if markdown { kinds::markdown } else { kinds::describe }).collect::<Vec<_>>().join("\n\n")
        }
        Command::Schema => format!("{:#}", registry.schema()),
        Command::PythonHelper => include_str!("../pipelines/plugins/dflash_plugin.py").trim_end().into(),
    };
    terminal.result(&text);
    Ok(())
}

fn graph(pipeline: &Pipeline, run: Option<&Path>, format: Format) -> Result<String, Failure> {
    let outline = &pipeline.outline();
    let measured = run.map(Summary::read).transpose()?.map(|summary| summary.measurements);
    if let Some((run, measured)) = run.zip(measured.as_ref())
        && !outline.nodes.iter().any(|node| measured.nodes.contains_key(&node.name))
    {
        let reason = "has no measurements of this pipeline's nodes; a run writes them when a stage ends or is stopped";
        return Err(Failure::Other(format!("{} {reason}", run.display()).into()));
    }
    Ok(Picture::new(outline, &pipeline.settings(), measured.as_ref()).draw(format))
}
