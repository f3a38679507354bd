//! All-reduce over data-parallel replicas: in the process between those that share a memory, by NCCL between GPUs.

use std::ops::Range;
use std::sync::Arc;

use parking_lot::{Condvar, Mutex};

use super::nccl::{self, Communicator};
use crate::cuda::Event;
use crate::ops::{Add, Convert};
use crate::{Device, Error, Result, Stream, Tensor};

/// This process's place among those of a run. Each must have the same devices in the group.
#[derive(Clone, Copy, Debug)]
pub struct Ranks {
    /// This process's number.
    pub rank: usize,
    /// The number of processes.
    pub count: usize,
}

/// A replica's tensor, and the event that completes it.
type Offer = (Tensor, Option<Arc<Event>>);

#[derive(Default)]
struct Rendezvous {
    offers: Vec<Option<Offer>>,
    /// All the offers of the last complete round.
    result: Vec<Offer>,
    round: u64,
    aborted: bool,
}

/// The replicas that work in one memory. The first of them leads.
struct LocalGroup {
    replicas: Vec<usize>,
    rendezvous: Mutex<Rendezvous>,
    changed: Condvar,
}

impl LocalGroup {
    /// Waits until every replica has brought its tensor, and returns them all, ready for work on `stream`.
    fn all_gather(&self, index: usize, stream: &Stream, tensor: &Tensor) -> Result<Vec<Tensor>> {
        let ready = stream.queue.as_ref().map(|queue| queue.event().map(Arc::new)).transpose()?;
        let mut rendezvous = self.rendezvous.lock();
        let round = rendezvous.round;
        rendezvous.offers.resize(self.replicas.len(), None);
        rendezvous.offers[index] = Some((tensor.clone(), ready));
        if rendezvous.offers.iter().all(Option::is_some) {
            rendezvous.result = rendezvous.offers.drain(..).flatten().collect();
            rendezvous.round += 1;
            self.changed.notify_all();
        }
        self.changed.wait_while(&mut rendezvous, |rendezvous| rendezvous.round == round && !rendezvous.aborted);
        if rendezvous.round == round {
            return Err(Error::Collective("the run is stopping".into()));
        }
        for event in rendezvous.result.iter().filter_map(|(_, ready)| ready.as_ref()) {
            stream.gpu()?.wait_for(event)?;
        }
        Ok(rendezvous.result.iter().map(|(tensor, _)| tensor.clone()).collect())
    }
}

/// The replicas of one node in this process.
pub struct Group {
    devices: Vec<Device>,
    local_groups: Vec<LocalGroup>,
    ranks: Ranks,
    communicators: Mutex<Vec<Arc<Communicator>>>,
}

impl Group {
    /// A group with one replica on each of `devices`.
    pub fn new(devices: &[Device], ranks: Ranks) -> Result<Arc<Self>> {
        let mut local_groups: Vec<LocalGroup> = Vec::new();
        for (replica, device) in devices.iter().enumerate() {
            match local_groups.iter_mut().find(|local| devices[local.replicas[0]].shares_memory_with(device)) {
                Some(local) => local.replicas.push(replica),
                None => local_groups.push(LocalGroup {
                    replicas: vec![replica],
                    rendezvous: Mutex::default(),
                    changed: Condvar::new(),
                }),
            }
        }
        let group = Self { devices: devices.to_vec(), local_groups, ranks, communicators: Mutex::default() };
        if group.uses_nccl() {
            if !devices.iter().all(Device::is_gpu) {
                return Err(Error::Unsupported(
                    "replicas on the CPU can share gradients only with other CPU replicas of the same process; bind \
                     every replica to a GPU, or run one process"
                        .into(),
                ));
            }
            if !devices[0].is_simulated() {
                nccl::require()?;
            }
        }
        Ok(Arc::new(group))
    }

    /// Whether the sum crosses GPUs or processes, so that [`Group::join`] needs a bootstrap id.
    pub fn uses_nccl(&self) -> bool {
        self.local_groups.len() * self.ranks.count > 1
    }

    /// A new bootstrap id, which rank 0 makes and passes to the others.
    pub fn bootstrap_id() -> Result<Vec<u8>> {
        nccl::unique_id()
    }

    /// Makes a replica a member. With NCCL this waits for every GPU of every rank.
    pub fn join(self: &Arc<Self>, replica: usize, bootstrap_id: &[u8]) -> Result<Member> {
        let indices = self.local_groups.iter().map(|local| local.replicas.iter().position(|&other| other == replica));
        let (local, index) = (indices.enumerate().find_map(|(local, index)| Some((local, index?))))
            .ok_or_else(|| Error::Collective(format!("the group has no replica {replica}")))?;
        let device = &self.devices[replica];
        let mut link = None;
        if let Some(gpu) = device.gpu().filter(|_| index == 0 && self.uses_nccl()) {
            let size = self.local_groups.len() * self.ranks.count;
            let rank = self.local_groups.len() * self.ranks.rank + local;
            let communicator = Arc::new(Communicator::join(gpu, bootstrap_id, size, rank)?);
            self.communicators.lock().push(communicator.clone());
            link = Some((communicator, device.stream()?));
        }
        Ok(Member { group: self.clone(), local, index, link, parts: Vec::new() })
    }

    /// Wakes every replica that waits for a sum. Results from then on are void.
    pub fn abort(&self) {
        for local in &self.local_groups {
            local.rendezvous.lock().aborted = true;
            local.changed.notify_all();
        }
        self.communicators.lock().iter().for_each(|communicator| communicator.abort());
    }
}

/// One replica of a [`Group`].
pub struct Member {
    group: Arc<Group>,
    local: usize,
    index: usize,
    /// A local group's leader talks to the other GPUs on a stream of its own.
    link: Option<(Arc<Communicator>, Stream)>,
    /// The parts of this sum that have not been sent yet.
    parts: Vec<Range<usize>>,
}

impl Member {
    /// Says that the work given to `stream` completes the columns `part` of `values`, a single f32 row. Where the
    /// replica has its GPU to itself, their sum starts now, beside later work. All members must give the same parts
    /// in the same order.
    pub fn contribute(&mut self, stream: &Stream, values: &Tensor, part: Range<usize>) -> Result<()> {
        self.parts.push(part);
        if self.group.local_groups[self.local].replicas.len() == 1 { self.send(stream, values) } else { Ok(()) }
    }

    /// After this, work given to `stream` sees in `values` the sum over all members, the same bits in each.
    pub fn finish(&mut self, stream: &Stream, values: &Tensor) -> Result<()> {
        let group = self.group.clone();
        let local = &group.local_groups[self.local];
        let shared = local.replicas.len() > 1;
        if shared {
            let all = local.all_gather(self.index, stream, values)?;
            if self.index == 0 {
                all[1..].iter().try_for_each(|x| stream.run(Add { x, out: values }))?;
            }
        }
        self.send(stream, values)?;
        if let Some((_, side)) = &self.link {
            stream.gpu()?.wait_for(&side.gpu()?.event()?)?;
        }
        if shared {
            let all = local.all_gather(self.index, stream, values)?;
            if self.index != 0 {
                stream.run(Convert { x: &all[0], out: values })?;
            }
            // The leader must not change its tensor before the others have copied it.
            local.all_gather(self.index, stream, values)?;
        }
        Ok(())
    }

    /// All-reduces a whole row at once.
    pub fn all_reduce(&mut self, stream: &Stream, values: &Tensor) -> Result<()> {
        self.contribute(stream, values, 0..values.cols())?;
        self.finish(stream, values)
    }

    /// Its number among the members of all ranks, and how many they are.
    pub fn place(&self) -> (usize, usize) {
        let Group { devices, local_groups, ranks, .. } = &*self.group;
        (ranks.rank * devices.len() + local_groups[self.local].replicas[self.index], ranks.count * devices.len())
    }

    /// Notes on a dry run stream the kernels that a sum may launch, so that none is loaded while one is pending.
    pub fn dry_run(stream: &Stream) -> Result<()> {
        let [x, out] = &stream.alloc(1, 2, crate::Dtype::F32)?.split([1, 1]);
        stream.run(Add { x, out })?;
        stream.run(Convert { x, out })
    }

    /// Refuses the result of a sum that [`Group::abort`] may have cut short.
    pub fn confirm(&self) -> Result<()> {
        let aborted = self.group.local_groups[self.local].rendezvous.lock().aborted;
        if aborted { Err(Error::Collective("the run is stopping".into())) } else { Ok(()) }
    }

    fn send(&mut self, stream: &Stream, values: &Tensor) -> Result<()> {
        let parts = std::mem::take(&mut self.parts);
        let Some((communicator, side)) = &self.link else { return Ok(()) };
        values.expect("the values summed", 1, values.cols(), crate::Dtype::F32)?;
        let side = side.gpu()?;
        side.wait_for(&stream.gpu()?.event()?)?;
        parts.into_iter().try_for_each(|part| communicator.all_reduce(side, &values.slice_cols(part)))
    }
}
