//! The pieces that CPU twins are made of. Sums have a fixed order, so no result depends on the number of threads.

use rayon::prelude::*;
use sysinfo::{Cpu, CpuRefreshKind, RefreshKind, System};

use crate::{Element, Tensor};

pub(crate) const LANES: usize = 16;

/// The processor's name, which tuning results are kept under.
pub(crate) fn name() -> String {
    let system = System::new_with_specifics(RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing()));
    system.cpus().first().map_or(std::env::consts::ARCH, Cpu::brand).to_owned()
}

/// Runs `work` compiled for the widest vector instructions that this processor has.
#[inline(always)]
pub(crate) fn vectorised<T>(work: impl FnOnce() -> T) -> T {
    pulp::Arch::new().dispatch(work)
}

/// Calls `work` with each row of `out` and its number, in parallel. `work` must not read `out` in another way.
pub(crate) fn for_rows<T: Element>(out: &Tensor, work: impl Fn(usize, &mut [T]) + Sync) {
    for_rows_of(out, out.cols(), work);
}

/// The same where each row of `out` sums up `width` other values.
pub(crate) fn for_rows_of<T: Element>(out: &Tensor, width: usize, work: impl Fn(usize, &mut [T]) + Sync) {
    let rows_per_task = (4096 / width.max(1)).max(1);
    (0..out.rows()).into_par_iter().with_min_len(rows_per_task).for_each(|index| {
        // SAFETY: each row goes to one task.
        let row = unsafe { out.row_mut(index) };
        vectorised(
            #[inline(always)]
            || work(index, row),
        );
    });
}

/// Like [`for_rows`], and adds to the one row of `total` what each call adds to its third argument.
pub(crate) fn for_rows_summing(out: &Tensor, total: &Tensor, work: impl Fn(usize, &mut [f32], &mut [f32]) + Sync) {
    const ROWS: usize = 32;
    let part = |part: usize| {
        let mut sum = vec![0.0; total.cols()];
        for index in part * ROWS..out.rows().min((part + 1) * ROWS) {
            // SAFETY: each row goes to one task.
            let row = unsafe { out.row_mut(index) };
            vectorised(
                #[inline(always)]
                || work(index, row, &mut sum),
            );
        }
        sum
    };
    let parts: Vec<_> = (0..out.rows().div_ceil(ROWS)).into_par_iter().map(part).collect();
    for_rows(total, |_, total| parts.iter().for_each(|part| add_scaled(total, 1.0, part)));
}

/// Folds `term(a, b)` over two slices with `join`, in independent lanes that the compiler turns into vectors.
#[inline(always)]
fn fold_lanes(a: &[f32], b: &[f32], start: f32, term: impl Fn(f32, f32) -> f32, join: impl Fn(f32, f32) -> f32) -> f32 {
    let (a, a_rest) = a.as_chunks::<LANES>();
    let (b, b_rest) = b.as_chunks::<LANES>();
    let mut lanes = [start; LANES];
    for (a, b) in a.iter().zip(b) {
        for lane in 0..LANES {
            lanes[lane] = join(lanes[lane], term(a[lane], b[lane]));
        }
    }
    lanes.into_iter().chain(a_rest.iter().zip(b_rest).map(|(&a, &b)| term(a, b))).fold(start, join)
}

#[inline(always)]
pub(crate) fn sum_over(a: &[f32], b: &[f32], term: impl Fn(f32, f32) -> f32) -> f32 {
    fold_lanes(a, b, 0.0, term, |a, b| a + b)
}

#[inline(always)]
pub(crate) fn dot(a: &[f32], b: &[f32]) -> f32 {
    sum_over(a, b, |a, b| a * b)
}

#[inline(always)]
pub(crate) fn max(values: &[f32]) -> f32 {
    fold_lanes(values, values, f32::NEG_INFINITY, |a, _| a, |a, b| if b > a { b } else { a })
}

/// Replaces each value by `exp(value - shift)` and returns their sum.
#[inline(always)]
pub(crate) fn exp_shifted(values: &mut [f32], shift: f32) -> f32 {
    values.iter_mut().for_each(|value| *value = exp(*value - shift));
    sum_over(values, values, |a, _| a)
}

#[inline(always)]
pub(crate) fn add_scaled(out: &mut [f32], scale: f32, values: &[f32]) {
    out.iter_mut().zip(values).for_each(|(out, value)| *out += scale * value);
}

/// Asks for values that will soon be read, where the processor could not foresee that.
#[inline(always)]
pub(crate) fn prefetch(values: &[f32]) {
    #[cfg(target_arch = "x86_64")]
    for line in values.chunks(LANES) {
        // SAFETY: every x86-64 processor has the instruction, which only hints.
        unsafe { std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(line.as_ptr().cast()) };
    }
    let _ = values;
}

/// Writes element `i` of each row to `columns[i]`.
#[inline(always)]
pub(crate) fn transpose(rows: [&[f32]; LANES], columns: &mut [[f32; LANES]]) {
    let (squares, rest) = columns.as_chunks_mut::<LANES>();
    for (first, square) in (0..).step_by(LANES).zip(&mut *squares) {
        let mut block = [[0.0; LANES]; LANES];
        block.iter_mut().zip(rows).for_each(|(to, row)| to.copy_from_slice(&row[first..][..LANES]));
        // Four perfect shuffles, which become vector instructions.
        *square = shuffle(&shuffle(&shuffle(&shuffle(&block))));
    }
    for (index, column) in (squares.len() * LANES..).zip(rest) {
        column.iter_mut().zip(rows).for_each(|(to, row)| *to = row[index]);
    }
}

/// Interleaves the first half of the values with the second.
#[inline(always)]
fn shuffle(block: &[[f32; LANES]; LANES]) -> [[f32; LANES]; LANES] {
    let mut out = [[0.0; LANES]; LANES];
    let (low, high) = block.as_flattened().split_at(LANES * LANES / 2);
    for (pair, (&low, &high)) in out.as_flattened_mut().as_chunks_mut().0.iter_mut().zip(low.iter().zip(high)) {
        *pair = [low, high];
    }
    out
}

/// `1 / sqrt(mean(x²) + eps)`.
#[inline(always)]
pub(crate) fn inverse_rms(x: &[f32], eps: f32) -> f32 {
    (dot(x, x) / x.len() as f32 + eps).sqrt().recip()
}

/// `e^x` to a few units in the last place, free of branches and calls so that loops over it vectorise.
///
/// Results under `e^-60` are 0: products of such values would be subnormal, which slows a processor many times over.
#[inline(always)]
pub(crate) fn exp(x: f32) -> f32 {
    /// Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
    const ROUNDER: f32 = 12_582_912.0;
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - 355.0 / 512.0) as f32;
    let bounded = x.clamp(-61.0, 88.0);
    let shifted = bounded * std::f32::consts::LOG2_E + ROUNDER;
    let power = shifted - ROUNDER;
    let rest = bounded - power * LN_2_HIGH - power * LN_2_LOW;
    let series = [720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0].iter().fold(1.0 / 5040.0, |sum, n| sum * rest + 1.0 / n);
    let value = series * f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    if x < -60.0 { 0.0 } else { value }
}

#[inline(always)]
pub(crate) fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

/// A matrix of f32 in host memory with any strides, as `gemm` takes it.
#[derive(Clone, Copy)]
pub(crate) struct Strided {
    first: *mut f32,
    rows: usize,
    cols: usize,
    row_step: usize,
    col_step: usize,
}

impl Strided {
    pub(crate) fn of(tensor: &Tensor) -> Self {
        Self { first: tensor.host(), rows: tensor.rows(), cols: tensor.cols(), row_step: tensor.stride(), col_step: 1 }
    }

    pub(crate) fn of_slice(values: &mut [f32], cols: usize) -> Self {
        Self { first: values.as_mut_ptr(), rows: values.len() / cols, cols, row_step: cols, col_step: 1 }
    }

    pub(crate) fn part(self, rows: std::ops::Range<usize>, cols: std::ops::Range<usize>) -> Self {
        assert!(rows.end <= self.rows && cols.end <= self.cols);
        let first = self.first.wrapping_add(rows.start * self.row_step + cols.start * self.col_step);
        Self { first, rows: rows.len(), cols: cols.len(), ..self }
    }

    /// Every `step`-th row from `first`, of a multiple of `step` rows.
    pub(crate) fn every(self, step: usize, first: usize) -> Self {
        assert!(first < step && self.rows.is_multiple_of(step));
        let first = self.first.wrapping_add(first * self.row_step);
        Self { first, rows: self.rows / step, row_step: self.row_step * step, ..self }
    }

    pub(crate) fn transposed(self) -> Self {
        Self { rows: self.cols, cols: self.rows, row_step: self.col_step, col_step: self.row_step, ..self }
    }
}

/// `out = a b`, or `out += a b`.
///
/// # Safety
/// The memory of all three must be alive, and nothing else may use that of `out` during the call.
pub(crate) unsafe fn multiply(out: Strided, accumulate: bool, a: Strided, b: Strided, threads: gemm::Parallelism) {
    // SAFETY: passed on to the caller.
    unsafe { multiply_scaled(out, accumulate, [1.0; 2], a, b, threads) }
}

/// The same with a factor for the product, and one for what `out` held.
///
/// # Safety
/// As for [`multiply`].
pub(crate) unsafe fn multiply_scaled(
    out: Strided,
    accumulate: bool,
    [of_product, of_old]: [f32; 2],
    a: Strided,
    b: Strided,
    threads: gemm::Parallelism,
) {
    assert!(a.rows == out.rows && b.cols == out.cols && a.cols == b.rows);
    let steps = |matrix: Strided| (matrix.col_step as isize, matrix.row_step as isize);
    let (out_cs, out_rs) = steps(out);
    let (a_cs, a_rs) = steps(a);
    let (b_cs, b_rs) = steps(b);
    // SAFETY: the shapes agree, and the caller vouches for the memory.
    unsafe {
        gemm::gemm(
            out.rows, out.cols, a.cols, out.first, out_cs, out_rs, accumulate, a.first, a_cs, a_rs, b.first, b_cs,
            b_rs, of_old, of_product, false, false, false, threads,
        );
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn exp_follows_the_standard_library() {
        for step in -5900..8700 {
            let x = step as f32 / 100.0;
            assert!((f64::from(super::exp(x)) / f64::from(x).exp() - 1.0).abs() < 3e-7, "{x}");
        }
        assert_eq!(super::exp(f32::NEG_INFINITY), 0.0);
        assert!(super::exp(f32::NAN).is_nan());
    }
}
