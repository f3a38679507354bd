//! Data between devices: all-reduce among replicas, and device copies.

mod all_reduce;
mod nccl;
mod transfer;

pub use all_reduce::{Group, Member, Ranks};
pub use transfer::{DeviceCopier, Transfer};
