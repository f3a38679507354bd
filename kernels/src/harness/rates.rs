//! The arithmetic and the bandwidth that a device sustains.

use crate::ops::{Fill, Matmul};
use crate::{Device, GpuModel, Rates, Result};

impl Device {
    /// The rates that it sustains: by its maker's figures for a known GPU, and otherwise by timing two products on it.
    pub fn rates(&self) -> Result<Rates> {
        if let Some(model) = GpuModel::named(self.model()).filter(|_| self.is_gpu()) {
            return Ok(model.rates());
        }
        let stream = self.stream()?;
        let size = if self.is_gpu() { 8192 } else { 4096 };
        let weight = stream.alloc(size, size, self.dtype())?;
        stream.run(Fill::normal(&weight, 0, 1.0))?;
        let time = |tokens| -> Result<f64> {
            let x = weight.slice_rows(0..tokens);
            let out = stream.alloc(tokens, size, self.dtype())?;
            let once = || stream.run(Matmul::linear(&x, &weight, &out));
            Ok(once().and_then(|()| stream.time(once))?.as_secs_f64())
        };
        let flops = (2 * size / 16 * size * size) as f64 / time(size / 16)?;
        Ok(Rates { flops: [flops; 2], bytes: weight.bytes() as f64 / time(1)?, launch: 5e-6, throttled: 1.0 })
    }
}
