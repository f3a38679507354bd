//! The checks and benchmarks of the large products.

use super::kernel::module;
use super::{BoundedMatmul, MatmulIntoSwiGlu, Way};
use crate::harness::{Case, ROUNDED, Suite};
use crate::ops::{Fill, Matmul, ScaledMatmul, SwiGlu};
use crate::{Dtype, Replays};

fn bounded([rows, cols, depth]: [usize; 3], adds: bool) -> Case {
    let name = format!("fp8 bounded matmul {rows} x {depth} -> {cols}{}", if adds { ", adding" } else { "" });
    Case::new(name, ROUNDED, move |harness| {
        let factor = |rows| harness.bounded(&harness.random_as(rows, depth, Dtype::F32, 1.0)?);
        let [a, b] = &[factor(rows)?, factor(cols)?];
        let [out, spare] = &[harness.output(rows, cols)?, harness.output(rows, cols)?];
        let term = adds.then(|| harness.refill(out.clone(), 30.0)).transpose()?;
        let add = term.as_ref().map(|term| (term, spare));
        harness.measure(BoundedMatmul::new(ScaledMatmul { a, b, fast: true, add, out }))?;
        Ok(vec![out.clone()])
    })
}

/// Decoding runs its products from a CUDA graph, which the second round records and the third only replays.
fn replayed([rows, cols, depth]: [usize; 3]) -> Case {
    Case::new(format!("fp8 bounded matmul {rows} x {depth} -> {cols}, replayed"), ROUNDED, move |harness| {
        let stream = &harness.stream;
        let factor = |rows| harness.bounded(&harness.random_as(rows, depth, Dtype::F32, 1.0)?);
        let [a, b] = &[factor(rows)?, factor(cols)?];
        let out = &harness.output(rows, cols)?;
        let product = BoundedMatmul::new(ScaledMatmul { a, b, fast: true, add: None, out });
        let mut graphs = Replays::default();
        for _ in 0..if stream.device().is_gpu() { 3 } else { 1 } {
            stream.run(Fill::constant(out, f32::NAN))?;
            graphs.run((), stream, || stream.run(product))?;
        }
        Ok(vec![out.clone()])
    })
}

/// Equal rows of one value give the largest sums that bounded factors can.
fn largest_sums(depth: usize) -> Case {
    Case::new(format!("fp8 bounded matmul of {depth} equal values"), ROUNDED, move |harness| {
        let x = &harness.output(16, depth)?;
        harness.stream.run(Fill::constant(x, 3.0))?;
        let a = &harness.bounded(x)?;
        let out = &harness.output(16, 16)?;
        harness.measure(BoundedMatmul::new(ScaledMatmul { a, b: a, fast: true, add: None, out }))?;
        Ok(vec![out.clone()])
    })
}

fn gated([rows, width, depth]: [usize; 3]) -> Case {
    Case::new(format!("matmul {rows} x {depth} -> {width} into SwiGLU"), ROUNDED, move |harness| {
        let x = &harness.random(rows, depth)?;
        let weight = &harness.random_as(2 * width, depth, harness.stream.dtype(), 0.05)?;
        let [gate_up, out] = &[harness.output(rows, 2 * width)?, harness.output(rows, width)?];
        harness.measure(MatmulIntoSwiGlu::new(x, weight, SwiGlu { gate_up, out }))?;
        Ok(vec![out.clone()])
    })
}

fn adding([rows, cols, depth]: [usize; 3]) -> Case {
    Case::new(format!("matmul {rows} x {depth} -> {cols}, adding in place"), ROUNDED, move |harness| {
        let [x, weight] = &[harness.random(rows, depth)?, harness.random(cols, depth)?];
        let out = &harness.refill(harness.output(rows, cols)?, 30.0)?;
        harness.measure(Matmul::linear(x, weight, out).plus(out))?;
        Ok(vec![out.clone()])
    })
}

pub(crate) fn suite() -> Suite {
    // The large one gives each cluster several jobs, in more than one sweep.
    let checks = vec![
        bounded([1, 16, 1024], false),
        bounded([601, 272, 1168], true),
        replayed([4200, 4112, 1024]),
        bounded([40, 48, 34_816], true),
        largest_sums(1168),
        gated([3, 72, 2048]),
        gated([900, 1032, 2056]),
        adding([401, 776, 2056]),
    ];
    let benches =
        vec![bounded([16_384, 6144, 4096], false), bounded([16_384, 4096, 12_288], true), gated([8192, 12_288, 4096])];
    let in_fp8 = [Way::Store, Way::Add, Way::SwiGlu];
    let in_bf16 = in_fp8.into_iter().chain([Way::InputGradient, Way::WeightGradient]).map(|way| module(false, way));
    Suite { checks, benches, modules: in_bf16.chain(in_fp8.map(|way| module(true, way))).collect() }
}
