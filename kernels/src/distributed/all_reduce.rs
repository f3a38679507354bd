//! Sums over data-parallel replicas: in the process between those that share a memory, by NCCL between cards.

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
struct Meeting {
    offers: Vec<Option<Offer>>,
    /// All the offers of the last complete round.
    result: Vec<Offer>,
    round: u64,
    aborted: bool,
}

/// The replicas that work in one memory. The first of them leads.
struct Circle {
    replicas: Vec<usize>,
    meeting: Mutex<Meeting>,
    changed: Condvar,
}

impl Circle {
    /// Waits until every replica has brought its tensor, and returns them all, ready for work on `stream`.
    fn meet(&self, seat: usize, stream: &Stream, tensor: &Tensor) -> Result<Vec<Tensor>> {
        let ready = stream.queue.as_ref().map(|queue| queue.event().map(Arc::new)).transpose()?;
        let mut meeting = self.meeting.lock();
        let round = meeting.round;
        meeting.offers.resize(self.replicas.len(), None);
        meeting.offers[seat] = Some((tensor.clone(), ready));
        if meeting.offers.iter().all(Option::is_some) {
            meeting.result = meeting.offers.drain(..).flatten().collect();
            meeting.round += 1;
            self.changed.notify_all();
        }
        self.changed.wait_while(&mut meeting, |meeting| meeting.round == round && !meeting.aborted);
        if meeting.round == round {
            return Err(Error::Collective("the run is stopping".into()));
        }
        for event in meeting.result.iter().filter_map(|(_, ready)| ready.as_ref()) {
            stream.gpu()?.wait_for(event)?;
        }
        Ok(meeting.result.iter().map(|(tensor, _)| tensor.clone()).collect())
    }
}

/// The replicas of one node in this process.
pub struct Group {
    devices: Vec<Device>,
    circles: Vec<Circle>,
    ranks: Ranks,
    communicators: Mutex<Vec<Arc<Communicator>>>,
}

impl Group {
    /// A group with one replica on each of `devices`.
    pub fn new(devices: &[Device], ranks: Ranks) -> Result<Arc<Self>> {
        let mut circles: Vec<Circle> = Vec::new();
        for (replica, device) in devices.iter().enumerate() {
            match circles.iter_mut().find(|circle| devices[circle.replicas[0]].shares_memory_with(device)) {
                Some(circle) => circle.replicas.push(replica),
                None => {
                    circles.push(Circle { replicas: vec![replica], meeting: Mutex::default(), changed: Condvar::new() })
                }
            }
        }
        let group = Self { devices: devices.to_vec(), circles, ranks, communicators: Mutex::default() };
        if group.uses_nccl() {
            if !devices.iter().all(Device::is_gpu) {
                return Err(Error::Unsupported(
                    "replicas on the CPU can share gradients only with other CPU replicas of the same process; bind \
                     every replica to a GPU, or run one process"
                        .into(),
                ));
            }
            if !devices[0].is_imagined() {
                nccl::require()?;
            }
        }
        Ok(Arc::new(group))
    }

    /// Whether the sum crosses cards or processes, so that [`Group::join`] needs a bootstrap id.
    pub fn uses_nccl(&self) -> bool {
        self.circles.len() * self.ranks.count > 1
    }

    /// A new bootstrap id, which rank 0 makes and passes to the others.
    pub fn bootstrap_id() -> Result<Vec<u8>> {
        nccl::unique_id()
    }

    /// Takes a replica's seat. With NCCL this waits for every card of every rank.
    pub fn join(self: &Arc<Self>, replica: usize, bootstrap_id: &[u8]) -> Result<Member> {
        let seats = self.circles.iter().map(|circle| circle.replicas.iter().position(|&other| other == replica));
        let (circle, seat) = (seats.enumerate().find_map(|(circle, seat)| Some((circle, seat?))))
            .ok_or_else(|| Error::Collective(format!("the group has no replica {replica}")))?;
        let device = &self.devices[replica];
        let mut link = None;
        if let Some(card) = device.card().filter(|_| seat == 0 && self.uses_nccl()) {
            let (size, rank) = (self.circles.len() * self.ranks.count, self.circles.len() * self.ranks.rank + circle);
            let communicator = Arc::new(Communicator::join(card, bootstrap_id, size, rank)?);
            self.communicators.lock().push(communicator.clone());
            link = Some((communicator, device.stream()?));
        }
        Ok(Member { group: self.clone(), circle, seat, link, parts: Vec::new() })
    }

    /// Wakes every replica that waits for a sum. Results from then on are void.
    pub fn abort(&self) {
        for circle in &self.circles {
            circle.meeting.lock().aborted = true;
            circle.changed.notify_all();
        }
        self.communicators.lock().iter().for_each(|communicator| communicator.abort());
    }
}

/// One replica's seat in a [`Group`].
pub struct Member {
    group: Arc<Group>,
    circle: usize,
    seat: usize,
    /// A circle's leader talks to the other cards on a stream of its own.
    link: Option<(Arc<Communicator>, Stream)>,
    /// The parts of this sum that have not been sent yet.
    parts: Vec<Range<usize>>,
}

impl Member {
    /// Says that the work given to `stream` completes the columns `part` of `values`, a single f32 row. Where the
    /// replica has its card to itself, their sum starts now, beside later work. All members must give the same parts
    /// in the same order.
    pub fn contribute(&mut self, stream: &Stream, values: &Tensor, part: Range<usize>) -> Result<()> {
        self.parts.push(part);
        if self.group.circles[self.circle].replicas.len() == 1 { self.send(stream, values) } else { Ok(()) }
    }

    /// After this, work given to `stream` sees in `values` the sum over all members, the same bits in each.
    pub fn finish(&mut self, stream: &Stream, values: &Tensor) -> Result<()> {
        let group = self.group.clone();
        let circle = &group.circles[self.circle];
        let shared = circle.replicas.len() > 1;
        if shared {
            let all = circle.meet(self.seat, stream, values)?;
            if self.seat == 0 {
                all[1..].iter().try_for_each(|x| stream.run(Add { x, out: values }))?;
            }
        }
        self.send(stream, values)?;
        if let Some((_, side)) = &self.link {
            stream.gpu()?.wait_for(&side.gpu()?.event()?)?;
        }
        if shared {
            let all = circle.meet(self.seat, stream, values)?;
            if self.seat != 0 {
                stream.run(Convert { x: &all[0], out: values })?;
            }
            // The leader must not change its tensor before the others have copied it.
            circle.meet(self.seat, stream, values)?;
        }
        Ok(())
    }

    /// Sums a whole row at once.
    pub fn sum(&mut self, stream: &Stream, values: &Tensor) -> Result<()> {
        self.contribute(stream, values, 0..values.cols())?;
        self.finish(stream, values)
    }

    /// Its number among the members of all ranks, and how many they are.
    pub fn place(&self) -> (usize, usize) {
        let Group { devices, circles, ranks, .. } = &*self.group;
        (ranks.rank * devices.len() + circles[self.circle].replicas[self.seat], ranks.count * devices.len())
    }

    /// Notes on a rehearsal stream the kernels that a sum may launch, so that none is loaded while one is pending.
    pub fn rehearse(stream: &Stream) -> Result<()> {
        let row = &stream.alloc(1, 1, crate::Dtype::F32)?;
        stream.run(Add { x: row, out: row })?;
        stream.run(Convert { x: row, out: row })
    }

    /// Refuses the result of a sum that [`Group::abort`] may have cut short.
    pub fn confirm(&self) -> Result<()> {
        let aborted = self.group.circles[self.circle].meeting.lock().aborted;
        if aborted { Err(Error::Collective("the run is stopping".into())) } else { Ok(()) }
    }

    fn send(&mut self, stream: &Stream, values: &Tensor) -> Result<()> {
        let parts = std::mem::take(&mut self.parts);
        let Some((communicator, side)) = &self.link else { return Ok(()) };
        values.expect("the values summed", 1, values.cols(), crate::Dtype::F32)?;
        let side = side.gpu()?;
        side.wait_for(&stream.gpu()?.event()?)?;
        parts.into_iter().try_for_each(|part| communicator.sum(side, &values.slice_cols(part)))
    }
}
