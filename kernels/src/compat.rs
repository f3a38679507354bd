//! Earlier names and shapes of public items, as aliases and thin wrappers. Nothing else in the crate uses them.
#![allow(deprecated, missing_docs)]

use std::path::PathBuf;

use crate::{Device, DeviceCopier, DeviceOptions, Devices, GpuModel, Member, Result, Stream, Tensor, Transfer};

#[deprecated(note = "use `GpuModel`")]
pub type CardModel = GpuModel;
#[deprecated(note = "use `DeviceCopier`")]
pub type Courier = DeviceCopier;
#[deprecated(note = "use `Transfer`")]
pub type Parcel = Transfer;

#[deprecated(note = "use `gpu_count`")]
pub fn card_count() -> Result<usize, String> {
    crate::cuda::gpu_count()
}

#[deprecated(note = "use `DeviceOptions`")]
#[derive(Clone, Debug, Default)]
pub struct Options {
    pub cache: Option<PathBuf>,
    pub portable: bool,
    pub threads: usize,
    pub profile: bool,
    pub imagined: Option<(usize, GpuModel)>,
}

impl Options {
    pub fn from_env() -> Self {
        let DeviceOptions { cache, portable, threads, profile, simulated } = DeviceOptions::from_env();
        Self { cache, portable, threads, profile, imagined: simulated }
    }
}

impl From<Options> for DeviceOptions {
    fn from(Options { cache, portable, threads, profile, imagined }: Options) -> Self {
        Self { cache, portable, threads, profile, simulated: imagined }
    }
}

impl Devices {
    #[deprecated(note = "use `Devices::with_options`")]
    pub fn new(options: Options) -> Self {
        Self::with_options(options.into())
    }
}

impl Device {
    #[deprecated(note = "use `Device::dry_run`")]
    pub fn rehearsal(&self, purpose: &str) -> Result<Stream> {
        self.dry_run(purpose)
    }

    #[deprecated(note = "use `Device::is_simulated`")]
    pub fn is_imagined(&self) -> bool {
        self.is_simulated()
    }
}

impl Stream {
    #[deprecated(note = "use `Stream::is_dry_run`")]
    pub fn is_rehearsal(&self) -> bool {
        self.is_dry_run()
    }
}

impl Member {
    #[deprecated(note = "use `Member::all_reduce`")]
    pub fn sum(&mut self, stream: &Stream, values: &Tensor) -> Result<()> {
        self.all_reduce(stream, values)
    }

    #[deprecated(note = "use `Member::dry_run`")]
    pub fn rehearse(stream: &Stream) -> Result<()> {
        Self::dry_run(stream)
    }
}

impl DeviceCopier {
    #[deprecated(note = "use `DeviceCopier::copy`")]
    pub fn bring(&mut self, parcel: &Transfer) -> Result<Transfer> {
        self.copy(parcel)
    }

    #[deprecated(note = "use `DeviceCopier::copy_to_host`")]
    pub fn fetch(&mut self, parcel: &Transfer) -> Result<Tensor> {
        self.copy_to_host(parcel)
    }

    #[deprecated(note = "use `DeviceCopier::receive`")]
    pub fn deliver(&mut self, parcel: &Transfer, stream: &Stream) -> Result<Tensor> {
        self.receive(parcel, stream)
    }
}

pub(crate) mod ops {
    use crate::ops::TeacherLogits;

    #[deprecated(note = "use `TeacherLogits`")]
    pub type Teach<'a> = TeacherLogits<'a>;
}
