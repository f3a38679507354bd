//! Data between devices: collectives among replicas, and device copies.

mod group;
mod launcher;
mod link;
mod member;
mod nccl;
mod rendezvous;
mod sockets;
mod transfer;

pub use group::{Group, Ranks};
pub use launcher::Launcher;
pub use member::Member;
pub use transfer::{DeviceCopier, Transfer};
