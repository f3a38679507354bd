//! What the nodes tell `plan` of the work ahead of them.

use std::collections::HashMap;
use std::sync::Arc;

use dflash_engine::{Context, Description, NodeResult, Steps};
use dflash_kernels::{Cost, Device, DeviceOptions, Devices};
use dflash_models::drafter::DrafterSpec;
use parking_lot::Mutex;

use crate::items::RowsInfo;

/// Describes rows in a plan.
#[derive(Clone)]
pub struct Typical {
    /// How many the data has.
    pub rows: usize,
    /// Some of them, each as its tokens and how many of those are supervised.
    pub sample: Vec<(usize, usize)>,
}

impl Typical {
    /// The rows upstream; the longest possible, where nobody has said.
    pub(crate) fn of(upstream: &Description) -> NodeResult<Self> {
        let &RowsInfo { max_length, most_rows, .. } = upstream.get()?;
        Ok(upstream.get::<Self>().cloned().unwrap_or(Self { rows: most_rows, sample: vec![(max_length, max_length)] }))
    }

    /// The length of a mean token's row, on which the cost of attention depends.
    pub(crate) fn length(&self) -> usize {
        ((self.mean(|tokens, _| tokens * tokens) / self.mean(|tokens, _| tokens)).ceil() as usize).max(1)
    }

    /// The mean over the sample of something that depends on (tokens, supervised).
    pub fn mean(&self, of: impl Fn(usize, usize) -> usize) -> f64 {
        self.sample.iter().map(|&(tokens, supervised)| of(tokens, supervised)).sum::<usize>() as f64
            / self.sample.len().max(1) as f64
    }
}

/// One node's work in a step.
pub struct Workload {
    /// The node.
    pub node: String,
    /// Its replicas' devices.
    pub devices: Vec<Device>,
    /// Its stage's steps, and the rows in each.
    pub steps: (u64, usize),
    /// Those rows.
    pub typical: Typical,
    /// What the replicas share out: costs, each with how many times it is paid.
    pub shared: Vec<(Cost, f64)>,
    /// What each of them does.
    pub each: Cost,
}

/// What holds for all stages of a plan, and for every other layout that is tried for them.
#[derive(Default)]
pub struct Assumptions {
    /// In place of the data: so many rows of so many tokens.
    pub(crate) rows: Option<(usize, usize)>,
    /// By loader, the data that it has read.
    pub(crate) data: Mutex<HashMap<String, Typical>>,
    /// By node, the drafters that will have been trained.
    pub(crate) drafters: Mutex<HashMap<String, DrafterSpec>>,
}

impl Assumptions {
    /// With `rows`, as (count, tokens in each), no data is read.
    pub fn new(rows: Option<(usize, usize)>) -> Self {
        Self { rows, ..Self::default() }
    }
}

/// What a stage's nodes have to say of their plans.
#[derive(Default)]
pub struct Remarks(Mutex<Vec<String>>);

impl Remarks {
    /// Notes a node's remark in a plan, and logs it in a run.
    pub(crate) fn add(context: &Context, remark: String) {
        let remark = format!("{}: {remark}", context.name);
        match context.find::<Self>() {
            Some(remarks) => remarks.0.lock().push(remark),
            None if context.rank.index == 0 => tracing::info!("{remark}"),
            None => {}
        }
    }

    /// All of them.
    pub fn take(&self) -> Vec<String> {
        std::mem::take(&mut self.0.lock())
    }
}

/// What a stage's nodes find in their context while the stage is being planned.
pub struct Forecast {
    /// The stage's devices, with their memory plans.
    pub devices: Arc<Devices>,
    /// The work of the nodes that compute.
    pub workloads: Mutex<Vec<Workload>>,
    /// The rows that an earlier stage will have written.
    pub written: Arc<Mutex<Option<Typical>>>,
}

impl Forecast {
    /// What makes one for each stage of a pipeline.
    pub fn per_stage(options: DeviceOptions) -> impl Fn() -> Self {
        let written = Arc::default();
        move || Self {
            devices: Arc::new(Devices::with_options(options.clone())),
            workloads: Mutex::default(),
            written: Arc::clone(&written),
        }
    }

    /// In a plan, enters the (shared, each) costs that `work` finds for a step of so many such rows.
    pub(crate) fn enter(
        context: &Context,
        devices: &[Device],
        upstream: &Description,
        work: impl FnOnce(&Typical, f64) -> NodeResult<(Vec<(Cost, f64)>, Cost)>,
    ) -> NodeResult {
        let Some(forecast) = context.find::<Self>() else { return Ok(()) };
        let typical = Typical::of(upstream)?;
        let steps = upstream.get::<Steps>().map_or(1, |steps| steps.0);
        let rows = upstream.get::<RowsInfo>()?.most_rows.min(typical.rows);
        let (shared, each) = work(&typical, rows as f64)?;
        let node = context.name.clone();
        let devices = devices.to_vec();
        forecast.workloads.lock().insert(0, Workload { node, devices, steps: (steps, rows), typical, shared, each });
        Ok(())
    }
}
