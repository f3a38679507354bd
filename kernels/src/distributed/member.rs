//! One replica's side of its group's collectives.

use std::ops::Range;
use std::sync::Arc;

use super::Group;
use super::link::{Collective, Submission, stopping};
use super::rendezvous::Rendezvous;
use crate::ops::{Add, Convert};
use crate::{Dtype, Error, Result, Stream, Tensor};

/// One replica of a [`Group`]. All members must make the same calls in the same order.
pub struct Member {
    group: Arc<Group>,
    /// Its memory, and its place among the replicas there. The first speaks for all to the other memories.
    local: usize,
    index: usize,
    /// The parts of this sum that have not been sent yet.
    parts: Vec<Range<usize>>,
    submitted: u64,
}

impl Member {
    pub(super) fn new(group: Arc<Group>, local: usize, index: usize) -> Self {
        Self { group, local, index, parts: Vec::new(), submitted: 0 }
    }

    fn memory(&self) -> &Rendezvous {
        &self.group.memories[self.local]
    }

    /// Says that the work given to `stream` completes the columns `part` of `values`, a single f32 row. Where every
    /// replica has its GPU to itself, their sum can start now, beside later work.
    pub fn contribute(&mut self, stream: &Stream, values: &Tensor, part: Range<usize>) -> Result<()> {
        self.parts.push(part);
        if self.group.memories.len() == self.group.devices.len() { self.send(stream, values) } else { Ok(()) }
    }

    /// After this, work given to `stream` sees in `values` the sum over all members, the same bits in each.
    pub fn finish(&mut self, stream: &Stream, values: &Tensor) -> Result<()> {
        let tensors = std::slice::from_ref(values);
        self.collect(stream, tensors)?
            .iter()
            .skip(1)
            .try_for_each(|other| stream.run(Add { x: &other[0], out: values }))?;
        self.send(stream, values)?;
        self.hand_out(stream, tensors)
    }

    /// All-reduces a whole row at once.
    pub fn all_reduce(&mut self, stream: &Stream, values: &Tensor) -> Result<()> {
        self.contribute(stream, values, 0..values.cols())?;
        self.finish(stream, values)
    }

    /// After this, work given to `stream` sees in each contiguous tensor the values of the member whose number is beside it.
    pub fn broadcast(&mut self, stream: &Stream, owned: &[(Tensor, usize)]) -> Result<()> {
        let group = self.group.clone();
        let tensors: Vec<_> = owned.iter().map(|(tensor, _)| tensor.clone()).collect();
        let all = self.collect(stream, &tensors)?;
        let mut collectives = Vec::new();
        for (at, (tensor, owner)) in owned.iter().enumerate() {
            let rank = owner / group.devices.len();
            let seat =
                group.seat(owner % group.devices.len()).filter(|_| rank < group.ranks.count && tensor.is_contiguous());
            let (local, index) =
                seat.ok_or_else(|| Error::Collective(format!("member {owner} cannot broadcast {tensor:?}")))?;
            if let Some(own) = all.get(index).filter(|_| index > 0 && (rank, local) == (group.ranks.rank, self.local)) {
                stream.copy(&own[at], tensor)?;
            }
            collectives.push(Collective::Broadcast(tensor.clone(), rank * group.memories.len() + local));
        }
        self.submit(stream, collectives)?;
        self.hand_out(stream, &tensors)
    }

    /// Passes the turn to the launcher's next group. The groups of one launcher must end equally many rounds, each
    /// without waiting for another's later rounds.
    pub fn end_round(&self) {
        let leading = self.group.launcher.iter().filter(|_| self.index == 0);
        leading.for_each(|(launcher, lane)| launcher.submit(*lane, self.local, None));
    }

    /// Its number among the members of all ranks, and how many they are.
    pub fn place(&self) -> (usize, usize) {
        self.group.place(self.memory().replicas[self.index])
    }

    /// Notes on a dry run stream the kernels that a sum may launch, so that none is loaded while one is pending.
    pub fn dry_run(stream: &Stream) -> Result<()> {
        let [x, out] = &stream.alloc(1, 2, Dtype::F32)?.split([1, 1]);
        stream.run(Add { x, out })?;
        stream.run(Convert { x, out })
    }

    /// Refuses the result of a sum that [`Group::abort`] may have cut short.
    pub fn confirm(&self) -> Result<()> {
        if self.memory().is_aborted() { Err(stopping()) } else { Ok(()) }
    }

    /// Gives the first of several replicas in a memory the tensors of all, and any other replica none.
    fn collect(&self, stream: &Stream, tensors: &[Tensor]) -> Result<Vec<Vec<Tensor>>> {
        if self.memory().replicas.len() == 1 {
            return Ok(Vec::new());
        }
        let all = self.memory().all_gather(self.index, stream, tensors)?;
        Ok(if self.index == 0 { all } else { Vec::new() })
    }

    /// Waits for what was submitted, and gives every replica in the memory the first one's values.
    fn hand_out(&self, stream: &Stream, tensors: &[Tensor]) -> Result<()> {
        if let Some((launcher, lane)) = self.group.launcher.as_ref().filter(|_| self.index == 0) {
            launcher.wait(*lane, self.submitted)?.complete(self.local, stream)?;
        }
        if self.memory().replicas.len() == 1 {
            return Ok(());
        }
        let all = self.memory().all_gather(self.index, stream, tensors)?;
        if self.index > 0 {
            all[0].iter().zip(tensors).try_for_each(|(first, own)| stream.copy(first, own))?;
        }
        // The first must not change its tensors before the others have copied them.
        self.memory().all_gather(self.index, stream, tensors).map(drop)
    }

    fn send(&mut self, stream: &Stream, values: &Tensor) -> Result<()> {
        values.expect("the values summed", 1, values.cols(), Dtype::F32)?;
        let sums = self.parts.drain(..).map(|part| Collective::AllReduce(values.slice_cols(part))).collect();
        self.submit(stream, sums)
    }

    fn submit(&mut self, stream: &Stream, collectives: Vec<Collective>) -> Result<()> {
        if let Some((launcher, lane)) =
            self.group.launcher.as_ref().filter(|_| self.index == 0 && !collectives.is_empty())
        {
            launcher.submit(*lane, self.local, Some(Submission::new(collectives, stream)?));
            self.submitted += 1;
        }
        Ok(())
    }
}
