//! `kernels check`, `bench`, `tune`, `list` and `compile`.

use clap::{Args, Subcommand};
use dflash_engine::{DeviceName, Registry};
use dflash_kernels::harness::{Case, Suite, Work};
use dflash_kernels::ops::suites;
use dflash_kernels::{Device, DeviceId, DeviceOptions, Devices};
use rayon::prelude::*;

use crate::terminal::Terminal;
use crate::watch::Watch;
use crate::{Failure, PipelineFile};

#[derive(Subcommand)]
pub(crate) enum KernelCommand {
    /// Check every candidate of every kernel against its CPU twin; on a CPU, against the twin on one thread
    Check(Selection),
    /// Time the kernels at the sizes of real models
    Bench(Selection),
    /// Compile and tune all that a pipeline will need, without loading weights
    Tune(PipelineFile),
    /// Show the tuning results in the cache
    List,
    /// Compile every CUDA kernel with NVRTC; needs no GPU
    Compile {
        /// An architecture to compile for
        #[arg(long, default_values = ["sm_80", "sm_90a", "sm_120"])]
        arch: Vec<String>,
    },
}

#[derive(Args)]
pub(crate) struct Selection {
    /// Only the cases whose name holds this text
    filter: Option<String>,
    /// The device: auto, cpu or cuda:N
    #[arg(long, default_value = "auto")]
    device: DeviceName,
    /// Only the kernels that run on every supported GPU, within 99 KB of shared memory
    #[arg(long)]
    portable: bool,
}

impl Selection {
    fn open(&self, terminal: &Terminal) -> Result<Device, Failure> {
        let mut options = DeviceOptions::from_env();
        options.portable |= self.portable;
        let device = Devices::with_options(options).open(dflash_nodes::device_id(self.device))?;
        terminal.result(&format!("{}: {}", device.id(), device.model()));
        Ok(device)
    }

    fn cases(&self, of: fn(Suite) -> Vec<Case>) -> Result<Vec<Case>, Failure> {
        let filter = self.filter.as_deref().unwrap_or_default();
        let cases: Vec<_> = suites().into_iter().flat_map(of).filter(|case| case.name.contains(filter)).collect();
        if cases.is_empty() { Err(Failure::Usage(format!("no case has {filter:?} in its name"))) } else { Ok(cases) }
    }
}

impl KernelCommand {
    pub(crate) fn execute(self, registry: &Registry, terminal: &Terminal) -> Result<(), Failure> {
        match self {
            Self::Check(selection) => check(&selection, terminal),
            Self::Bench(selection) => bench(&selection, terminal),
            Self::Tune(file) => {
                let pipeline = file.load(registry)?;
                let watch = Watch::new(terminal, pipeline.outline());
                let warmed = pipeline.warm_up(watch.observer());
                watch.clear();
                warmed?;
                terminal
                    .result(&format!("Every kernel that {} can reach is compiled and tuned.", file.pipeline.display()));
                Ok(())
            }
            Self::List => {
                list(terminal);
                Ok(())
            }
            Self::Compile { arch } => compile(&arch, terminal),
        }
    }
}

fn check(selection: &Selection, terminal: &Terminal) -> Result<(), Failure> {
    let cases = selection.cases(|suite| suite.checks)?;
    let device = selection.open(terminal)?;
    let mut options = DeviceOptions::default();
    options.threads = usize::from(!device.is_gpu());
    let twin = Devices::with_options(options).open(DeviceId::Cpu(0))?;
    // In parallel, because most of the time goes into compiling.
    let results: Vec<_> = cases.par_iter().map(|case| case.check(&device, &twin)).collect();
    let mut failed = 0;
    for (case, result) in cases.iter().zip(results) {
        let tolerance = if device.is_gpu() { case.tolerance } else { 0.0 };
        let (passed, detail) = match result {
            Ok(errors) => {
                let each: Vec<_> = errors.iter().map(|error| format!("{error:.1e}")).collect();
                (
                    errors.iter().all(|&error| error <= tolerance),
                    format!("error {} (limit {tolerance:.0e})", each.join(" ")),
                )
            }
            Err(error) => (false, error.to_string()),
        };
        failed += usize::from(!passed);
        terminal.result(&format!("{:6}{}: {detail}", if passed { "ok" } else { "FAIL" }, case.name));
    }
    terminal.result(&format!("{} passed, {failed} failed", cases.len() - failed));
    if failed == 0 { Ok(()) } else { Err(Failure::Other(format!("{failed} kernel checks failed").into())) }
}

fn bench(selection: &Selection, terminal: &Terminal) -> Result<(), Failure> {
    let cases = selection.cases(|suite| suite.benches)?;
    let device = selection.open(terminal)?;
    for case in cases {
        let (time, work) = case.bench(&device)?;
        let rate = match work {
            Work::Flops(flops) => format!("{:8.2} TFLOP/s", flops as f64 / time.as_secs_f64() / 1e12),
            Work::Bytes(bytes) => format!("{:8.0} GB/s   ", bytes as f64 / time.as_secs_f64() / 1e9),
        };
        terminal.result(&format!("{:10.3} ms {rate}  {}", time.as_secs_f64() * 1e3, case.name));
    }
    Ok(())
}

fn list(terminal: &Terminal) {
    let devices = Devices::with_options(DeviceOptions::from_env());
    let records = devices.tuner().records();
    for record in &records {
        let result = |(name, time): &(String, Result<f64, String>)| match time {
            Ok(microseconds) => format!("{name} {microseconds:.1} µs"),
            Err(reason) => format!("{name} refused ({reason})"),
        };
        let (winner, others): (Vec<_>, Vec<_>) = record.results.iter().partition(|(name, _)| *name == record.winner);
        let [winner, others] =
            [winner, others].map(|results| results.into_iter().map(result).collect::<Vec<_>>().join(", "));
        terminal
            .result(&format!("{} | {} | {} | {winner} | against {others}", record.device, record.kernel, record.key));
    }
    let folder = devices.tuner().cache().folder().map_or("no cache".into(), |folder| folder.display().to_string());
    terminal.result(&format!("{} results in {folder}", records.len()));
}

fn compile(architectures: &[String], terminal: &Terminal) -> Result<(), Failure> {
    let modules: Vec<_> = suites().into_iter().flat_map(|suite| suite.modules).collect();
    for arch in architectures {
        let wanted: Vec<_> = modules.iter().filter(|module| !module.needs_hopper() || arch == "sm_90a").collect();
        let logs = wanted
            .par_iter()
            .map(|module| Ok(module.compile(arch)?.log))
            .collect::<Result<Vec<_>, dflash_kernels::Error>>()?;
        for (module, log) in wanted.iter().zip(logs) {
            tracing::debug!("{module} for {arch}:\n{log}");
            let is_notable = |line: &&str| {
                line.contains("warning")
                    || line.contains("Performance")
                    || (line.contains("spill") && !line.contains(" 0 bytes spill stores"))
            };
            log.lines()
                .filter(is_notable)
                .for_each(|line| terminal.note(&format!("{module} for {arch}: {}", line.trim())));
        }
        terminal.result(&format!("{} modules compiled for {arch}", wanted.len()));
    }
    Ok(())
}
