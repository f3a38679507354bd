//! Master weights and moments that are shared out over the replicas, kept in host memory, or both.
//!
//! Each weight, or stack of weights that one product takes, has one owner, which updates it and sends the result to
//! the others. Muon needs whole matrices, and so do the scales of FP8.

use std::ops::Range;

use dflash_kernels::ops::Fill;
use dflash_kernels::{Dtype, Interconnect, Member, Stream, Tensor};

use super::Drafter;
use super::average::AVERAGE;
use super::optimizers::{Step, Update};
use crate::Result;
use crate::weights::Matrix;
use crate::workspace::Workspace;

/// Where a replica's master weights and moments lie.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StateLayout {
    /// The replica's number among those that share them out, and how many they are.
    pub shard: (usize, usize),
    /// Whether its share is in host memory.
    pub offload: bool,
}

impl StateLayout {
    /// All of them, on the device.
    pub const WHOLE: Self = Self { shard: (0, 1), offload: false };

    /// Sets both.
    pub fn new(shard: (usize, usize), offload: bool) -> Self {
        Self { shard, offload }
    }
}

struct Shard {
    /// Its columns in a flat row.
    span: Range<usize>,
    /// What the passes read, and its shape.
    weight: Matrix,
    shape: (usize, usize),
    owner: usize,
    /// The master weights, the two moments and perhaps the weights' average, with the owner.
    state: Option<Vec<Tensor>>,
}

impl Shard {
    fn refresh(&self, values: &Tensor, stream: &Stream) -> Result<()> {
        let (rows, cols) = self.shape;
        self.weight.refresh(&values.slice_cols(0..rows * cols).reshape(rows, cols), stream)
    }
}

pub(super) struct Shards {
    layout: StateLayout,
    all: Vec<Shard>,
}

/// Gives each length, from the greatest, to the one of `count` owners that has least so far.
fn share_out(lengths: &[usize], count: usize) -> Vec<usize> {
    let mut order: Vec<_> = (0..lengths.len()).collect();
    order.sort_by_key(|&index| std::cmp::Reverse(lengths[index]));
    let mut loads = vec![0; count];
    let mut owners = vec![0; lengths.len()];
    for index in order {
        owners[index] = (0..count).min_by_key(|&owner| loads[owner]).unwrap_or(0);
        loads[owners[index]] += lengths[index];
    }
    owners
}

impl Shards {
    /// Takes the drafter's first weights from its flat row.
    pub(super) fn new(drafter: &Drafter, layout: StateLayout, stream: &Stream) -> Result<Self> {
        let spans: Vec<_> = drafter.structure.table.spans().collect();
        let owners = share_out(&spans.iter().map(Range::len).collect::<Vec<_>>(), layout.shard.1);
        let mut all = Vec::new();
        for ((span, owner), (weight, master)) in spans.into_iter().zip(owners).zip(&drafter.copies) {
            let row = || {
                if layout.offload {
                    stream.alloc_on_host(1, span.len(), Dtype::F32)
                } else {
                    stream.alloc(1, span.len(), Dtype::F32)
                }
            };
            let state =
                (owner == layout.shard.0).then(|| (0..drafter.state_rows()).map(|_| row()).collect()).transpose()?;
            all.push(Shard { span, weight: weight.clone(), shape: (master.rows(), master.cols()), owner, state });
        }
        let shards = Self { layout, all };
        // Taking a row clears it, so the moments start at zero.
        (0..drafter.state_rows()).try_for_each(|row| shards.take_from(&drafter.master, row, stream)).map(|()| shards)
    }

    /// The bytes that it keeps in host memory.
    pub(super) fn offloaded_bytes(&self) -> usize {
        self.all
            .iter()
            .filter(|_| self.layout.offload)
            .flat_map(|shard| shard.state.iter().flatten())
            .map(Tensor::bytes)
            .sum()
    }

    /// Takes its share of the master weights (row 0) or of another row of the state from a flat row, and clears that.
    pub(super) fn take_from(&self, flat: &Tensor, row: usize, stream: &Stream) -> Result<()> {
        for Shard { span, state, .. } in &self.all {
            state.iter().try_for_each(|state| stream.copy(&flat.slice_cols(span.clone()), &state[row]))?;
        }
        Ok(stream.run(Fill::constant(flat, 0.0))?)
    }

    /// Puts one of those rows together in `flat`, with every member.
    pub(super) fn gather(&self, flat: &Tensor, row: usize, member: Option<&mut Member>, stream: &Stream) -> Result<()> {
        let parts: Vec<_> = self.all.iter().map(|shard| (flat.slice_cols(shard.span.clone()), shard.owner)).collect();
        for (shard, (part, _)) in self.all.iter().zip(&parts) {
            shard.state.iter().try_for_each(|state| stream.copy(&state[row], part))?;
        }
        self.broadcast(&parts, member, stream)
    }

    /// Updates its share by the whole step's gradients, clears all of those, and gives every member the new weights.
    pub(super) fn update(
        &self,
        step: Step<'_>,
        all_gradients: &Tensor,
        member: Option<&mut Member>,
        work: Workspace<'_>,
    ) -> Result<()> {
        for shard in &self.all {
            let gradients = &all_gradients.slice_cols(shard.span.clone());
            let Some(state) = &shard.state else {
                work.run(Fill::constant(gradients, 0.0))?;
                continue;
            };
            self.on_device(state, work, |rows| {
                let master = &rows[0];
                let moments = [&rows[1], &rows[2]];
                let average = rows.get(AVERAGE);
                Update { step, span: shard.span.clone(), master, bf16: None, gradients, moments, average }
                    .run(None, work)?;
                shard.refresh(master, work.stream)
            })?;
        }
        self.broadcast_weights(member, work.stream)
    }

    /// Makes every member's weights those of one row of the state.
    pub(super) fn publish(&self, row: usize, member: Option<&mut Member>, work: Workspace<'_>) -> Result<()> {
        for shard in &self.all {
            let refresh = |rows: &[Tensor]| shard.refresh(&rows[0], work.stream);
            shard.state.iter().try_for_each(|state| self.on_device(&state[row..=row], work, refresh))?;
        }
        self.broadcast_weights(member, work.stream)
    }

    fn broadcast_weights(&self, member: Option<&mut Member>, stream: &Stream) -> Result<()> {
        let owned = |shard: &Shard| shard.weight.tensors().into_iter().zip(std::iter::repeat(shard.owner));
        self.broadcast(&self.all.iter().flat_map(owned).collect::<Vec<_>>(), member, stream)
    }

    /// Calls `change` with the state on the device, to which an offloaded one is brought and from which it returns.
    fn on_device(
        &self,
        state: &[Tensor],
        work: Workspace<'_>,
        change: impl FnOnce(&[Tensor]) -> Result<()>,
    ) -> Result<()> {
        if !self.layout.offload {
            return change(state);
        }
        work.scope(|| {
            let staged = &state.iter().map(|row| work.take_like(row)).collect::<Result<Vec<_>>>()?;
            work.stream.charge_crossing(2 * state.iter().map(Tensor::bytes).sum::<usize>(), Interconnect::Host);
            state.iter().zip(staged).try_for_each(|(host, device)| work.stream.copy(host, device))?;
            change(staged)?;
            Ok(state.iter().zip(staged).try_for_each(|(host, device)| work.stream.copy(device, host))?)
        })
    }

    fn broadcast(&self, owned: &[(Tensor, usize)], member: Option<&mut Member>, stream: &Stream) -> Result<()> {
        if self.layout.shard.1 == 1 {
            return Ok(());
        }
        stream.charge_crossing(owned.iter().map(|(tensor, _)| tensor.bytes()).sum(), Interconnect::Peer);
        Ok(member.map_or(Ok(()), |member| member.broadcast(stream, owned))?)
    }
}
