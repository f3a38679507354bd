//! For tests alone: collectives between CPU devices, which stand in for GPUs, over Unix sockets to rank 0.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::{Duration, Instant, SystemTime};

use super::Ranks;
use super::link::{Collective, Link, Submission};
use crate::{Device, Error, Result, Stream, Tensor};

const RETRY: Duration = Duration::from_millis(5);

pub(super) fn unique_id() -> Vec<u8> {
    format!("dflash-flow {} {:?}", std::process::id(), SystemTime::UNIX_EPOCH.elapsed()).into()
}

pub(super) struct Sockets {
    streams: Vec<Stream>,
    ranks: Ranks,
    /// To the others in their order on rank 0, and to rank 0 elsewhere.
    peers: Vec<UnixStream>,
}

fn broken(error: io::Error) -> Error {
    Error::Collective(format!("the socket to another rank: {error}"))
}

fn receive(mut peer: &UnixStream, length: usize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; length];
    peer.read_exact(&mut bytes).map(|()| bytes)
}

fn add(sum: &mut [u8], term: &[u8]) {
    for (sum, term) in sum.as_chunks_mut().0.iter_mut().zip(term.as_chunks().0) {
        *sum = (f32::from_ne_bytes(*sum) + f32::from_ne_bytes(*term)).to_ne_bytes();
    }
}

fn find_peers(id: &[u8], ranks: Ranks, deadline: Instant) -> io::Result<Vec<UnixStream>> {
    let address = SocketAddr::from_abstract_name(id)?;
    if ranks.rank == 0 {
        let listener = UnixListener::bind_addr(&address)?;
        let numbered =
            |peer: io::Result<UnixStream>| peer.and_then(|peer| Ok((receive(&peer, size_of::<usize>())?, peer)));
        let mut peers = listener.incoming().take(ranks.count - 1).map(numbered).collect::<io::Result<Vec<_>>>()?;
        peers.sort_by(|a, b| a.0.cmp(&b.0));
        return Ok(peers.into_iter().map(|(_, peer)| peer).collect());
    }
    loop {
        match UnixStream::connect_addr(&address) {
            Ok(mut peer) => return peer.write_all(&ranks.rank.to_be_bytes()).map(|()| vec![peer]),
            Err(error) if Instant::now() > deadline => return Err(error),
            Err(_) => std::thread::sleep(RETRY),
        }
    }
}

impl Sockets {
    pub(super) fn connect(devices: &[Device], id: &[u8], ranks: Ranks, deadline: Instant) -> Result<Self> {
        let streams = devices.iter().map(Device::stream).collect::<Result<_>>()?;
        Ok(Self { streams, ranks, peers: find_peers(id, ranks, deadline).map_err(broken)? })
    }

    /// Turns this process's bytes into those of all ranks, which `join` puts together given each rank's number.
    fn exchange(&self, own: &mut Vec<u8>, join: impl Fn(&mut Vec<u8>, usize, Vec<u8>)) -> io::Result<()> {
        if self.ranks.rank > 0 {
            (&self.peers[0]).write_all(own)?;
            return (&self.peers[0]).read_exact(own);
        }
        for (rank, peer) in (1..).zip(&self.peers) {
            let theirs = receive(peer, own.len())?;
            join(own, rank, theirs);
        }
        self.peers.iter().try_for_each(|mut peer| peer.write_all(own))
    }

    fn run(&self, collective: &Collective, tensors: &[&Tensor]) -> Result<()> {
        let first = if let Collective::Broadcast(_, root) = collective { root % tensors.len() } else { 0 };
        let mut bytes = tensors[first].to_bytes().into_owned();
        match *collective {
            Collective::AllReduce(_) => {
                tensors[1..].iter().for_each(|term| add(&mut bytes, &term.to_bytes()));
                self.exchange(&mut bytes, |sum, _, term| add(sum, &term))
            }
            Collective::Broadcast(_, root) => self.exchange(&mut bytes, |own, rank, theirs| {
                if rank == root / tensors.len() {
                    *own = theirs;
                }
            }),
        }
        .map_err(broken)?;
        self.streams.iter().zip(tensors).try_for_each(|(stream, tensor)| stream.write_bytes(tensor, &bytes))
    }
}

impl Link for Sockets {
    fn launch(&self, submissions: &[Submission]) -> Result<()> {
        submissions[0].collectives.iter().enumerate().try_for_each(|(index, collective)| {
            let tensors = submissions.iter().map(|submission| submission.collectives[index].tensor());
            self.run(collective, &tensors.collect::<Vec<_>>())
        })
    }

    fn complete(&self, _: usize, _: &Stream) -> Result<()> {
        Ok(())
    }

    fn abort(&self) {
        self.peers.iter().for_each(|peer| drop(peer.shutdown(Shutdown::Both)));
    }
}
