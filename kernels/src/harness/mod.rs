//! Checks every operation against its CPU twin, and times it. One body serves each case on every device.

mod rates;

use std::cell::Cell;
use std::time::Duration;

use crate::cuda::Module;
use crate::device::Forced;
use crate::ops::Fill;
use crate::{Arena, Device, Dtype, Op, OpCost, Result, Stream, Tensor};

/// The worst row's error that results rounded to bf16 may have.
pub(crate) const ROUNDED: f64 = 2e-2;
/// The same for results that are f32 on both back ends.
pub(crate) const PRECISE: f64 = 1e-4;

type Body = Box<dyn Fn(&Harness) -> Result<Vec<Tensor>> + Sync>;

/// One use of an operation, on values that are the same on every device.
pub struct Case {
    /// The operation and its sizes.
    pub name: String,
    /// The largest error that a check allows.
    pub tolerance: f64,
    body: Body,
}

impl Case {
    pub(crate) fn new(
        name: impl Into<String>,
        tolerance: f64,
        body: impl Fn(&Harness) -> Result<Vec<Tensor>> + Sync + 'static,
    ) -> Self {
        Self { name: name.into(), tolerance, body: Box::new(body) }
    }

    /// The worst error of each candidate on `device`, against the default candidate on `twin`.
    pub fn check(&self, device: &Device, twin: &Device) -> Result<Vec<f64>> {
        let (expected, _) = self.outputs(twin, 0)?;
        let mut errors = Vec::new();
        loop {
            let (found, candidates) = self.outputs(device, errors.len())?;
            errors.push(found.iter().zip(&expected).map(worst_row).fold(0.0, worse));
            if errors.len() >= candidates {
                return Ok(errors);
            }
        }
    }

    fn outputs(&self, device: &Device, index: usize) -> Result<(Vec<Matrix>, usize)> {
        let harness = Harness::new(device, false)?;
        *harness.stream.forced.lock() = Some(Forced { index, available: 1 });
        let read = |tensor: &Tensor| Ok((harness.stream.read(tensor)?, tensor.cols()));
        let outputs = (self.body)(&harness)?.iter().map(read).collect::<Result<_>>()?;
        let candidates = harness.stream.forced.lock().as_ref().map_or(1, |forced| forced.available);
        Ok((outputs, candidates))
    }

    /// The median time of the operation on `device`, tuned, and the work that it does.
    pub fn bench(&self, device: &Device) -> Result<(Duration, Work)> {
        let harness = Harness::new(device, true)?;
        (self.body)(&harness)?;
        Ok(harness.measured.get())
    }
}

type Matrix = (Vec<f32>, usize);

/// The greater of two errors, where NaN is the greatest.
fn worse(a: f64, b: f64) -> f64 {
    if a.is_nan() || a > b { a } else { b }
}

/// The largest distance between two rows, relative to the expected row's length or, if that is less, a typical one.
fn worst_row(((found, cols), (expected, _)): (&Matrix, &Matrix)) -> f64 {
    let squares = |values: &[f32]| values.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>();
    let typical = (squares(expected) / (expected.len() / cols) as f64).max(f64::MIN_POSITIVE);
    let error = |(found, expected): (&[f32], &[f32])| {
        let difference: Vec<_> = found.iter().zip(expected).map(|(a, b)| a - b).collect();
        (squares(&difference) / squares(expected).max(typical)).sqrt()
    };
    found.chunks(*cols).zip(expected.chunks(*cols)).map(error).fold(0.0, worse)
}

/// What bounds an operation's speed.
#[derive(Clone, Copy, Debug)]
pub enum Work {
    /// The floating-point operations that its definition takes.
    Flops(usize),
    /// The bytes that it must read and write.
    Bytes(usize),
}

impl From<OpCost> for Work {
    fn from(cost: OpCost) -> Self {
        if cost.flops > 0 { Self::Flops(cost.flops) } else { Self::Bytes(cost.bytes) }
    }
}

/// All that an operation brings to `kernels check`, `bench` and `compile`.
#[derive(Default)]
pub struct Suite {
    /// Small and awkward sizes.
    pub checks: Vec<Case>,
    /// The sizes of real models.
    pub benches: Vec<Case>,
    /// Its CUDA code, in each form that real models reach.
    pub modules: Vec<Module>,
}

/// Where a case makes its tensors and runs.
pub(crate) struct Harness {
    pub(crate) stream: Stream,
    /// For small tables.
    pub(crate) arena: Arena,
    seed: Cell<u64>,
    timing: bool,
    measured: Cell<(Duration, Work)>,
}

impl Harness {
    fn new(device: &Device, timing: bool) -> Result<Self> {
        let stream = device.stream()?;
        let arena = Arena::new(&stream, 4 << 20)?;
        Ok(Self { stream, arena, seed: Cell::new(1), timing, measured: Cell::new((Duration::ZERO, Work::Bytes(0))) })
    }

    /// Random activations, as a column slice of a wider matrix, since that is how models pass them.
    pub(crate) fn random(&self, rows: usize, cols: usize) -> Result<Tensor> {
        self.refill(self.output(rows, cols)?, 1.0)
    }

    pub(crate) fn random_as(&self, rows: usize, cols: usize, dtype: Dtype, deviation: f32) -> Result<Tensor> {
        self.refill(self.stream.alloc(rows, cols, dtype)?, deviation)
    }

    pub(crate) fn refill(&self, tensor: Tensor, deviation: f32) -> Result<Tensor> {
        self.stream.run(Fill::normal(&tensor, self.seed.replace(self.seed.get() + 1), deviation))?;
        Ok(tensor)
    }

    /// Activations full of NaN, which shows any element that a kernel leaves out.
    pub(crate) fn output(&self, rows: usize, cols: usize) -> Result<Tensor> {
        Ok(self.output_as(rows, cols + 64, self.stream.dtype())?.slice_cols(64..cols + 64))
    }

    pub(crate) fn output_as(&self, rows: usize, cols: usize, dtype: Dtype) -> Result<Tensor> {
        let tensor = self.stream.alloc(rows, cols, dtype)?;
        self.stream.run(Fill::constant(&tensor, f32::NAN))?;
        Ok(tensor)
    }

    pub(crate) fn column(&self, values: impl IntoIterator<Item = usize>) -> Result<Tensor> {
        let values: Vec<_> = values.into_iter().map(|value| value as u32).collect();
        self.stream.tensor(values.len(), 1, &values)
    }

    /// Token ids as a result.
    pub(crate) fn as_floats(&self, ids: &Tensor) -> Result<Tensor> {
        let values: Vec<_> = self.stream.read_as::<u32>(ids)?.into_iter().map(|id| id as f32).collect();
        self.stream.tensor(ids.rows(), ids.cols(), &values)
    }

    /// Runs the operation under test: once in a check, and many times in a benchmark.
    pub(crate) fn measure(&self, op: impl Op + Copy) -> Result<()> {
        self.stream.run(op)?;
        if self.timing {
            let once = self.stream.time(|| self.stream.run(op))?;
            let repeats = (Duration::from_millis(20).div_duration_f64(once) as u32).clamp(1, 200);
            let sample = |_| self.stream.time(|| (0..repeats).try_for_each(|_| self.stream.run(op)));
            let samples = if once > Duration::from_millis(500) { 1 } else { 9 };
            let mut times = (0..samples).map(sample).collect::<Result<Vec<_>>>()?;
            times.sort();
            self.measured.set((times[samples / 2] / repeats, op.cost().into()));
        }
        Ok(())
    }
}
