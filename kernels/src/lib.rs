//! Devices, tensors and the fused operations of dflash-flow, each written for the CPU and for CUDA.
//!
//! Model code opens a [`Stream`] on a [`Device`] and runs [`Op`]s on it:
//!
//! ```
//! use dflash_kernels::{DeviceId, Devices, Dtype, Options, ops::Matmul};
//!
//! let stream = Devices::new(Options::default()).open(DeviceId::Cpu(0))?.stream()?;
//! let x = stream.tensor(1, 2, &[1.0f32, 2.0])?;
//! let weight = stream.tensor(2, 2, &[1.0f32, 1.0, 0.5, 0.0])?;
//! let out = stream.alloc(1, 2, Dtype::F32)?;
//! stream.run(Matmul::linear(&x, &weight, &out))?;
//! assert_eq!(stream.read(&out)?, [3.0, 0.5]);
//! # Ok::<(), dflash_kernels::Error>(())
//! ```
#![allow(unsafe_code)]

mod arena;
mod collective;
mod cpu;
pub mod cuda;
mod device;
mod error;
mod forecast;
pub mod harness;
mod memory;
pub mod ops;
mod replay;
mod staging;
mod store;
mod stream;
mod tensor;
mod transfer;
pub mod tuner;

pub use arena::Arena;
pub use collective::{Group, Member, Ranks};
pub use device::{Device, DeviceId, Devices, Options};
pub use error::{Error, Result};
pub use forecast::{CardModel, Cost, Rates};
pub use memory::Pool;
pub use replay::Replays;
pub use stream::{Op, Stream};
pub use tensor::{Dtype, Element, Tensor};
pub use transfer::{Courier, Parcel};
