//! The data-parallel replicas of one node: joined in the process where they share a memory, and by NCCL between GPUs.

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use super::link::{Link, stopping, trial};
use super::nccl::{self, Nccl};
use super::rendezvous::Rendezvous;
use super::sockets::{self, Sockets};
use super::{Launcher, Member};
use crate::{Device, Error, Result};

/// How long [`Group::join`] gives a group to connect.
const USUAL_DEADLINE: Duration = Duration::from_secs(600);
const TICK: Duration = Duration::from_millis(50);
const CURES: &str = "On some machines peer-to-peer copies hang or lose data: try NCCL_P2P_DISABLE=1. NCCL also needs \
                     shared memory: give a container --shm-size=8g or --ipc=host. Between machines, check \
                     NCCL_SOCKET_IFNAME. NCCL_DEBUG=INFO shows how far it comes";

/// This process's place among those of a run. Each must have the same devices in the group.
#[derive(Clone, Copy, Debug)]
pub struct Ranks {
    /// This process's number.
    pub rank: usize,
    /// The number of processes.
    pub count: usize,
}

/// The replicas of one node in this process.
pub struct Group {
    pub(super) devices: Vec<Device>,
    pub(super) memories: Vec<Rendezvous>,
    pub(super) ranks: Ranks,
    /// With the group's lane in it, if there are several memories.
    pub(super) launcher: Option<(Arc<Launcher>, usize)>,
    connected: OnceLock<Result<(), String>>,
}

impl Group {
    /// A group with one replica on each of `devices`.
    pub fn new(devices: &[Device], ranks: Ranks) -> Result<Arc<Self>> {
        Self::ordered(devices, ranks, &Arc::default())
    }

    /// The same for one of several groups, which take turns in a launcher.
    pub fn ordered(devices: &[Device], ranks: Ranks, launcher: &Arc<Launcher>) -> Result<Arc<Self>> {
        let is_test = devices.iter().all(Device::has_test_collective);
        let are_together = |a: &Device, b: &Device| if is_test { a.id() == b.id() } else { a.shares_memory_with(b) };
        let mut memories: Vec<Rendezvous> = Vec::new();
        for (replica, device) in devices.iter().enumerate() {
            let known = memories.iter().position(|memory| are_together(&devices[memory.replicas[0]], device));
            let local = known.unwrap_or(memories.len());
            memories.resize_with(memories.len().max(local + 1), Rendezvous::default);
            memories[local].replicas.push(replica);
        }
        let is_linked = memories.len() * ranks.count > 1;
        if is_linked && !is_test {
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
        let launcher = is_linked.then(|| (launcher.clone(), launcher.add(memories.len())));
        Ok(Arc::new(Self { devices: devices.to_vec(), memories, ranks, launcher, connected: OnceLock::new() }))
    }

    /// Whether the sum crosses GPUs or processes, so that [`Group::join`] needs a bootstrap id.
    pub fn uses_nccl(&self) -> bool {
        self.launcher.is_some()
    }

    /// A new bootstrap id, which rank 0 makes and passes to the others.
    pub fn bootstrap_id() -> Result<Vec<u8>> {
        nccl::unique_id()
    }

    /// The same for this group, whatever joins it.
    pub fn new_id(&self) -> Result<Vec<u8>> {
        if self.devices[0].is_gpu() { nccl::unique_id() } else { Ok(sockets::unique_id()) }
    }

    /// Connects to every GPU of every rank and makes a trial all-reduce, unless that has been done.
    pub fn connect(&self, bootstrap_id: &[u8], limit: Duration) -> Result<()> {
        let Some((launcher, lane)) = &self.launcher else { return Ok(()) };
        let connect = || self.open_link(bootstrap_id, limit).map(|link| launcher.attach(*lane, link));
        self.connected.get_or_init(connect).clone().map_err(Error::Collective)
    }

    /// On a thread of its own, which is left behind if it hangs.
    fn open_link(&self, id: &[u8], limit: Duration) -> Result<Arc<dyn Link>, String> {
        let devices: Vec<_> = self.memories.iter().map(|memory| self.devices[memory.replicas[0]].clone()).collect();
        let ranks = self.ranks;
        let first = devices.len() * ranks.rank;
        let size = devices.len() * ranks.count;
        let id = id.to_vec();
        let deadline = Instant::now() + limit;
        let open = move || {
            let link: Arc<dyn Link> = match devices[0].is_gpu() {
                true => Arc::new(Nccl::connect(&devices, &id, first, size)?),
                false => Arc::new(Sockets::connect(&devices, &id, ranks, deadline + TICK)?),
            };
            trial(&*link, &devices, first, size).map(|()| link)
        };
        let (sender, opened) = channel();
        std::thread::spawn(move || sender.send(open()).map_err(drop));
        let fault = loop {
            match opened.recv_timeout(TICK) {
                Ok(Ok(link)) => return Ok(link),
                Ok(Err(Error::Collective(cause))) => break format!("failed ({cause})"),
                Ok(Err(error)) => break format!("failed ({error})"),
                Err(_) if self.memories[0].is_aborted() => return Err(stopping().to_string()),
                Err(RecvTimeoutError::Timeout) if Instant::now() < deadline => {}
                Err(_) => break format!("did not end within {limit:?}"),
            }
        };
        Err(format!("a trial over {size} GPUs {fault}. {CURES}"))
    }

    /// Makes a replica a member, after connecting if need be.
    pub fn join(self: &Arc<Self>, replica: usize, bootstrap_id: &[u8]) -> Result<Member> {
        let (local, index) =
            self.seat(replica).ok_or_else(|| Error::Collective(format!("the group has no replica {replica}")))?;
        self.connect(bootstrap_id, USUAL_DEADLINE)?;
        Ok(Member::new(self.clone(), local, index))
    }

    /// A replica's memory, and its place among the replicas there.
    pub(super) fn seat(&self, replica: usize) -> Option<(usize, usize)> {
        let places = self.memories.iter().map(|memory| memory.replicas.iter().position(|&other| other == replica));
        places.enumerate().find_map(|(local, index)| Some((local, index?)))
    }

    /// A replica's number among the members of all ranks, and how many they are.
    pub fn place(&self, replica: usize) -> (usize, usize) {
        (self.ranks.rank * self.devices.len() + replica, self.ranks.count * self.devices.len())
    }

    /// The memories of all ranks that it spans.
    pub fn span(&self) -> usize {
        self.memories.len() * self.ranks.count
    }

    /// Wakes every replica that waits for a sum. Results from then on are void.
    pub fn abort(&self) {
        self.memories.iter().for_each(Rendezvous::abort);
        self.launcher.iter().for_each(|(launcher, lane)| launcher.abort(*lane));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{DeviceId, DeviceOptions, Devices};

    #[test]
    fn a_trial_that_does_not_end_names_the_cures() {
        let devices = Devices::with_options(DeviceOptions { test_collective: true, ..DeviceOptions::default() });
        let group = Group::new(&[devices.open(DeviceId::Cpu(0)).unwrap()], Ranks { rank: 0, count: 2 }).unwrap();
        let message = group.connect(&group.new_id().unwrap(), TICK).unwrap_err().to_string();
        assert!(
            ["did not end within 50ms", "NCCL_P2P_DISABLE", "shared memory"].iter().all(|part| message.contains(part)),
            "{message}"
        );
    }
}
