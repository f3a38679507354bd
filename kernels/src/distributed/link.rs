//! What carries collectives between memories, and the trial that it must pass.

use crate::cuda::Event;
use crate::{Device, Error, Result, Stream, Tensor};

/// NCCL has one algorithm for small sums and another for large ones, each with connections of its own.
const TRIAL_LENGTHS: [usize; 2] = [4, 1 << 21];

pub(super) fn stopping() -> Error {
    Error::Collective("the run is stopping".into())
}

/// One memory's part of an operation over all. The tensor is contiguous.
pub(super) enum Collective {
    /// An f32 tensor becomes the sum of all.
    AllReduce(Tensor),
    /// A tensor becomes that of the memory with this number over all ranks.
    Broadcast(Tensor, usize),
}

impl Collective {
    pub(super) fn tensor(&self) -> &Tensor {
        let (Self::AllReduce(tensor) | Self::Broadcast(tensor, _)) = self;
        tensor
    }
}

/// What one memory gives at once.
pub(super) struct Submission {
    pub(super) collectives: Vec<Collective>,
    /// Completes their tensors.
    pub(super) ready: Option<Event>,
}

impl Submission {
    /// Of tensors that the work given to `stream` so far completes.
    pub(super) fn new(collectives: Vec<Collective>, stream: &Stream) -> Result<Self> {
        Ok(Self { collectives, ready: stream.queue.as_ref().map(|queue| queue.event()).transpose()? })
    }
}

/// The memories of this process, joined to each other and to those of the other ranks.
pub(super) trait Link: Send + Sync {
    /// Starts the same collectives in each memory of the process.
    fn launch(&self, submissions: &[Submission]) -> Result<()>;

    /// Makes later work of a stream in memory `local` wait for all that has been launched.
    fn complete(&self, local: usize, stream: &Stream) -> Result<()>;

    /// Ends what is pending, from any thread, without waiting for a launch.
    fn abort(&self);
}

/// Sums and broadcasts known values, where `devices` are the memories from number `first` of `size`.
pub(super) fn trial(link: &dyn Link, devices: &[Device], first: usize, size: usize) -> Result<()> {
    let streams = devices.iter().map(Device::stream).collect::<Result<Vec<_>>>()?;
    let lengths = [TRIAL_LENGTHS[0], TRIAL_LENGTHS[1], TRIAL_LENGTHS[1]];
    let expected = [size * (size + 1) / 2, size * (size + 1) / 2, size];
    let mut tensors = Vec::new();
    let mut submissions = Vec::new();
    for (number, stream) in (first + 1..).zip(&streams) {
        let own = lengths.iter().map(|&length| stream.tensor(1, length, &vec![number as f32; length]));
        let own = own.collect::<Result<Vec<_>>>()?;
        let [small, large, last] = std::array::from_fn(|index| own[index].clone());
        let collectives =
            [Collective::AllReduce(small), Collective::AllReduce(large), Collective::Broadcast(last, size - 1)];
        submissions.push(Submission::new(collectives.into(), stream)?);
        tensors.push(own);
    }
    link.launch(&submissions)?;
    for (local, (stream, own)) in streams.iter().zip(&tensors).enumerate() {
        link.complete(local, stream)?;
        for (tensor, expected) in own.iter().zip(expected) {
            if stream.read(tensor)?.iter().any(|&value| value != expected as f32) {
                return Err(Error::Collective(format!("{} received wrong values", stream.device().id())));
            }
        }
    }
    Ok(())
}
