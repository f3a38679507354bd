//! The GPUs that a plan can be made for without one at hand.

use super::{Interconnect, Rates};

/// Of a GPU's peak rates, the shares that long products and plain passes over memory reach.
const SUSTAINED: f64 = 0.7;
const STREAMED: f64 = 0.8;
/// The tuner times short bursts. Over a run a GPU reaches its power limit, and products take this much longer.
const THROTTLED: f64 = 1.15;
/// What each kernel costs besides its work.
const LAUNCH_SECONDS: f64 = 2.5e-6;

/// Bytes a second in one direction, at the same share of the peak: of PCIe 4 x16, and of NVLink on the GPUs that have it.
const PCIE: f64 = 32e9 * STREAMED;
const NVLINK: [(&str, f64); 5] =
    [("H200", 450e9), ("H100", 450e9), ("B200", 900e9), ("A100-40GB", 300e9), ("A100", 300e9)];

/// A model of GPU, by its maker's figures.
#[derive(Clone, Copy, Debug)]
pub struct GpuModel {
    /// The words that its name holds.
    pub name: &'static str,
    /// Its memory, in GiB as the driver reports it.
    pub memory: f64,
    /// Dense bf16 products with f32 sums, in TFLOP/s.
    pub tflops: f64,
    /// The same in FP8, if it has that.
    pub fp8_tflops: Option<f64>,
    /// Its memory's bandwidth, in TB/s.
    pub bandwidth: f64,
}

const fn gpu(name: &'static str, memory: f64, tflops: f64, fp8_tflops: Option<f64>, bandwidth: f64) -> GpuModel {
    GpuModel { name, memory, tflops, fp8_tflops, bandwidth }
}

impl GpuModel {
    /// The GPUs that can be planned for. A longer name stands before one that it holds.
    pub const ALL: [Self; 13] = [
        gpu("H200", 139.8, 989.0, Some(1979.0), 4.8),
        gpu("H100-PCIe", 79.2, 756.0, Some(1513.0), 2.0),
        gpu("H100", 79.2, 989.0, Some(1979.0), 3.35),
        gpu("B200", 178.0, 2250.0, Some(4500.0), 7.7),
        gpu("A100-40GB", 39.5, 312.0, None, 1.555),
        gpu("A100", 79.2, 312.0, None, 2.039),
        gpu("L40S", 44.4, 362.0, Some(733.0), 0.864),
        gpu("L4", 22.0, 121.0, Some(242.0), 0.3),
        gpu("RTX-PRO-6000", 95.0, 500.0, Some(1000.0), 1.79),
        gpu("RTX-5090", 31.3, 209.0, Some(419.0), 1.79),
        gpu("RTX-4090", 23.5, 165.0, Some(330.0), 1.008),
        gpu("RTX-3090", 23.5, 71.0, None, 0.936),
        gpu("RTX-A6000", 47.4, 155.0, None, 0.768),
    ];

    /// The model that a name such as `NVIDIA H100 80GB HBM3` or `rtx4090` stands for.
    pub fn named(name: &str) -> Option<Self> {
        let name = name.to_lowercase();
        let has = |word: &str| {
            let word = word.to_lowercase();
            name.match_indices(&word).any(|(at, _)| {
                !word.ends_with(char::is_numeric) || !name[at + word.len()..].starts_with(char::is_numeric)
            })
        };
        Self::ALL.into_iter().find(|model| model.name.split('-').all(has))
    }

    /// The rate at which data reaches or leaves the GPU of this name.
    pub(super) fn bytes_a_second(name: &str, over: Interconnect) -> f64 {
        let model = Self::named(name).filter(|_| over == Interconnect::Peer);
        let link = NVLINK.iter().find(|(linked, _)| model.is_some_and(|model| model.name == *linked));
        link.map_or(PCIE, |(_, peak)| peak * STREAMED)
    }

    pub(super) fn is_hopper(&self) -> bool {
        matches!(self.name, "H200" | "H100" | "H100-PCIe")
    }

    /// The rates that it sustains.
    pub fn rates(&self) -> Rates {
        let fp8 = self.fp8_tflops.unwrap_or(self.tflops);
        Rates {
            flops: [self.tflops, fp8].map(|peak| peak * 1e12 * SUSTAINED),
            bytes: self.bandwidth * 1e12 * STREAMED,
            launch: LAUNCH_SECONDS,
            throttled: THROTTLED,
        }
    }
}
