//! Autotuning: checks a kernel's candidates against the default one, and times those that pass.

use std::sync::atomic::Ordering;
use std::time::Duration;

use super::{Scratch, Tunable};
use crate::ops::{Convert, Fill, SumSquares};
use crate::{Dtype, Error, Result, Stream, Tensor};

/// Two right kernels that sum in different orders and round to bf16 stay well inside this.
const GPU_TOLERANCE: f64 = 1e-2;
/// Candidates take turns, so that a drifting clock favours none.
const ROUNDS: usize = 3;
const SAMPLE: Duration = Duration::from_micros(500);

/// Each candidate's best time, or why it is out.
pub(super) fn time_candidates<T: Tunable>(
    kernel: &T,
    candidates: &[T::Candidate],
    stream: &Stream,
) -> Result<Vec<Result<Duration, String>>> {
    let _timing = stream.device().0.timing.lock();
    let _scratch = ScratchMode::enter(stream);
    let scratch = kernel.scratch(stream)?;
    let mut reference = None;
    let mut check = |candidate| check(kernel, candidate, &scratch, &mut reference, stream).map_err(|e| e.to_string());
    let mut times: Vec<_> = candidates.iter().map(&mut check).collect();
    for _ in 0..ROUNDS {
        for (candidate, time) in candidates.iter().zip(&mut times) {
            let Ok(best) = *time else { continue };
            let repeats = (SAMPLE.div_duration_f64(best) as u32).clamp(1, 20);
            let total = stream.time(|| (0..repeats).try_for_each(|_| kernel.run(candidate, &scratch, stream)));
            *time = total.map(|total| best.min(total / repeats)).map_err(|error| error.to_string());
        }
    }
    Ok(times)
}

/// Runs a candidate once. The first that works gives the reference.
fn check<T: Tunable>(
    kernel: &T,
    candidate: &T::Candidate,
    scratch: &Scratch,
    reference: &mut Option<Tensor>,
    stream: &Stream,
) -> Result<Duration> {
    let output = &scratch.output;
    // The same noise for all: an accumulating kernel starts from it, and one that skips elements leaves it behind.
    stream.run(Fill::normal(output, 0, 1.0))?;
    let time = stream.time(|| kernel.run(candidate, scratch, stream))?;
    let Some(reference) = reference else {
        let copy = stream.alloc(output.rows(), output.cols(), output.dtype())?;
        stream.run(Convert { x: output, out: &copy })?;
        *reference = Some(copy);
        return Ok(time);
    };
    let distance = relative_distance(stream, output, reference)?;
    if distance <= if stream.device().is_gpu() { GPU_TOLERANCE } else { 0.0 } {
        return Ok(time);
    }
    Err(Error::Unsupported(format!("its result is {distance:.1e} away from the default candidate's")))
}

/// `‖found - expected‖ / ‖expected‖`, computed on the device.
fn relative_distance(stream: &Stream, found: &Tensor, expected: &Tensor) -> Result<f64> {
    let partials = stream.alloc(1, SumSquares::PARTIALS, Dtype::F32)?;
    let norm = |minus| -> Result<f64> {
        stream.run(SumSquares { x: expected, minus, partials: &partials })?;
        Ok(SumSquares::root(&stream.read(&partials)?))
    };
    Ok(norm(Some(found))? / norm(None)?.max(f64::MIN_POSITIVE))
}

struct ScratchMode<'a>(&'a Stream);

impl<'a> ScratchMode<'a> {
    fn enter(stream: &'a Stream) -> Self {
        stream.scratch.store(true, Ordering::Relaxed);
        Self(stream)
    }
}

impl Drop for ScratchMode<'_> {
    fn drop(&mut self) {
        self.0.scratch.store(false, Ordering::Relaxed);
    }
}
