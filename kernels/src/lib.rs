//! Devices, tensors and the fused operations of dflash-flow, each written for the CPU and for CUDA.
//!
//! Model code opens a [`Stream`] on a [`Device`] and runs [`Op`]s on it:
//!
//! ```
//! use dflash_kernels::{DeviceId, Devices, Dtype, DeviceOptions, ops::Matmul};
//!
//! let stream = Devices::with_options(DeviceOptions::default()).open(DeviceId::Cpu(0))?.stream()?;
//! let x = stream.tensor(1, 2, &[1.0f32, 2.0])?;
//! let weight = stream.tensor(2, 2, &[1.0f32, 1.0, 0.5, 0.0])?;
//! let out = stream.alloc(1, 2, Dtype::F32)?;
//! stream.run(Matmul::linear(&x, &weight, &out))?;
//! assert_eq!(stream.read(&out)?, [3.0, 0.5]);
//! # Ok::<(), dflash_kernels::Error>(())
//! ```
#![allow(unsafe_code)]

mod cache;
mod compat;
mod cpu;
pub mod cuda;
mod device;
mod distributed;
mod error;
pub mod harness;
mod memory;
pub mod ops;
pub mod tuner;

#[allow(deprecated)]
pub use compat::{CardModel, Courier, Options, Parcel};
pub use device::{
    Arena, Cost, Device, DeviceId, DeviceOptions, Devices, GpuModel, Interconnect, Op, OpCost, Operands, Rates,
    Replays, Stream,
};
pub use distributed::{DeviceCopier, Group, Launcher, Member, Ranks, Transfer};
pub use error::{Error, Result};
pub use memory::{Dtype, Element, Pool, Tensor};
