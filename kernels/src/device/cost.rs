//! What operations cost, and from that how long the work of a dry run will take.

/// The rates that a device sustains.
#[derive(Clone, Copy, Debug)]
pub struct Rates {
    /// Operations a second in its own type, and in FP8.
    pub flops: [f64; 2],
    /// Bytes a second.
    pub bytes: f64,
    /// Seconds for each kernel.
    pub launch: f64,
    /// A time in the kernel cache, times this, is the time in a run.
    pub throttled: f64,
}

/// The work of one operation.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct OpCost {
    /// The floating-point operations that its definition takes on the matrix units.
    pub flops: usize,
    /// Whether those are in FP8.
    pub is_fp8: bool,
    /// The share of a plain matrix product's rate that it reaches.
    pub efficiency: f64,
    /// The bytes that it must read and write.
    pub bytes: usize,
    /// The time that it takes besides, whatever the device's rates.
    pub seconds: f64,
}

impl OpCost {
    /// The cost of an operation that memory bandwidth limits.
    pub fn moving(bytes: usize) -> Self {
        Self { flops: 0, is_fp8: false, efficiency: 1.0, bytes, seconds: 0.0 }
    }

    /// Adds matrix products, at a share of a plain product's rate.
    pub fn multiplying(self, flops: usize, efficiency: f64) -> Self {
        Self { flops, efficiency, ..self }
    }

    fn seconds(&self, rates: &Rates) -> f64 {
        let computing = self.flops as f64 / self.efficiency / rates.flops[usize::from(self.is_fp8)];
        computing.max(self.bytes as f64 / rates.bytes) + rates.launch + self.seconds
    }
}

/// One operation of a dry run.
#[derive(Clone, Copy, Debug)]
pub(super) struct Charge {
    pub(super) cost: OpCost,
    /// Its time by the kernel cache, if that has it.
    pub(super) measured: Option<f64>,
}

/// The operations of a dry run.
#[derive(Clone, Debug, Default)]
pub struct Cost(pub(super) Vec<Charge>);

impl Cost {
    /// The seconds that it takes at these rates, and how many of them come from measurements.
    pub fn seconds(&self, rates: &Rates) -> [f64; 2] {
        let by_rates = |charge: &Charge| charge.cost.seconds(rates);
        let measured = self.0.iter().filter_map(|charge| charge.measured).sum::<f64>() * rates.throttled;
        [measured + self.0.iter().filter(|charge| charge.measured.is_none()).map(by_rates).sum::<f64>(), measured]
    }
}
