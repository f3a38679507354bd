//! Quantisation to FP8 inside the kernel that computes the values, so that they need not pass through memory first.

use super::quantise::LEAST_SCALE;
use super::{Fp8, Quantise, Quantised, RmsNorm, ScaledMatmul, SwiGlu};
use crate::cuda::{Argument, Grid, Module};
use crate::harness::{Case, Suite};
use crate::{Dtype, Op, OpCost, Operands, Result, Stream, Tensor};

/// Values that are a hair apart may round to neighbours in FP8, which are an eighth apart.
const ROUNDED_APART: f64 = 3e-2;

/// [`RmsNorm`] fused with [`Quantise`] by rows to E4M3.
pub type RmsNormQuantise<'a> = FusedQuantise<'a, RmsNorm<'a>>;
/// [`SwiGlu`] fused with [`Quantise`] by rows to E4M3.
pub type SwiGluQuantise<'a> = FusedQuantise<'a, SwiGlu<'a>>;

/// An operation fused with the quantisation of its result.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct FusedQuantise<'a, O> {
    /// The operation.
    pub op: O,
    /// Whether its own result is wanted too, as for a backward pass. Otherwise that tensor's contents are unspecified.
    pub saves: bool,
    /// The quantised values.
    pub out: &'a Quantised,
}

/// An operation that the fused kernel can compute.
trait Fusable: Op {
    /// Its input, and if it is a norm its weight and `eps`.
    fn inputs(&self) -> (&Tensor, Option<&Tensor>, f32);

    fn output(&self) -> &Tensor;
}

impl Fusable for RmsNorm<'_> {
    fn inputs(&self) -> (&Tensor, Option<&Tensor>, f32) {
        (self.x, Some(self.weight), self.eps)
    }

    fn output(&self) -> &Tensor {
        self.out
    }
}

impl Fusable for SwiGlu<'_> {
    fn inputs(&self) -> (&Tensor, Option<&Tensor>, f32) {
        (self.gate_up, None, 0.0)
    }

    fn output(&self) -> &Tensor {
        self.out
    }
}

fn threads(width: usize) -> usize {
    (width / 32).next_multiple_of(32).clamp(32, 1024)
}

fn module(is_norm: bool, width: usize) -> Module {
    let module = Module::new(
        "fused_quantise",
        concat!(
            include_str!("../quantise/round.cuh"),
            include_str!("../pieces.cuh"),
            include_str!("fused_quantise.cu")
        ),
    );
    module.define("E5M2", 0).define("NORM", is_norm.into()).define("WIDTH", width).define("THREADS", threads(width))
}

impl<'a, O> FusedQuantise<'a, O> {
    /// Quantises the result of `op` into `out`, and writes it unrounded too if it `saves`.
    pub fn new(op: O, saves: bool, out: &'a Quantised) -> Self {
        Self { op, saves, out }
    }
}

impl<O: Fusable> Op for FusedQuantise<'_, O> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        let result = self.op.output();
        self.op.validate(dtype)?;
        Quantise { x: result, transpose: false, out: self.out }.validate(dtype)?;
        self.out.values.expect("the FP8 values", result.rows(), result.cols(), Fp8::E4m3.dtype(dtype))
    }

    fn operands(&self) -> Operands<'_> {
        self.op.operands().write("values", &self.out.values).write("scales", &self.out.scales)
    }

    fn cost(&self) -> OpCost {
        let unsaved = if self.saves { 0 } else { self.op.output().bytes() };
        OpCost::moving(self.operands().bytes() - unsaved)
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        self.op.cpu(stream)?;
        Quantise { x: self.op.output(), transpose: false, out: self.out }.cpu(stream)
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        stream.device().require_fp8()?;
        let result = self.op.output();
        let (x, weight, eps) = self.op.inputs();
        let args: [&dyn Argument; _] =
            [x, &weight, &eps, &self.saves.then_some(result), &LEAST_SCALE, &self.out.values, &self.out.scales];
        let grid = Grid::line(result.rows(), threads(result.cols()));
        // SAFETY: the shapes were validated, and the module is compiled for their width.
        unsafe { stream.launch(&module(weight.is_some(), result.cols()), "fused_quantise", grid, &args) }
    }
}

/// The rounded values are checked through a product that takes them.
fn case(is_norm: bool, rows: usize, width: usize) -> Case {
    Case::new(
        format!("fp8 {} {rows} x {width}", if is_norm { "norm" } else { "swiglu" }),
        ROUNDED_APART,
        move |harness| {
            let x = &harness.random(rows, if is_norm { width } else { 2 * width })?;
            let weight = &harness.random_as(1, width, Dtype::F32, 1.0)?;
            let out = &harness.output(rows, width)?;
            let product = harness.output(rows, 256)?;
            let a = &Quantised::room(out, false, Fp8::E4m3, &harness.stream, |rows, cols, dtype| {
                harness.stream.alloc(rows, cols, dtype)
            })?;
            if is_norm {
                harness.measure(RmsNormQuantise::new(RmsNorm { x, weight, eps: 1e-6, out }, true, a))?;
            } else {
                harness.measure(SwiGluQuantise::new(SwiGlu { gate_up: x, out }, true, a))?;
            }
            let b = &harness.quantised(&harness.random(256, width)?, false, Fp8::E4m3, false)?;
            harness.stream.run(ScaledMatmul { a, b, fast: false, add: None, out: &product })?;
            Ok(vec![out.clone(), product])
        },
    )
}

pub(super) fn suite() -> Suite {
    Suite {
        checks: vec![case(true, 37, 5120), case(false, 5, 17_408), case(false, 19, 80)],
        benches: vec![case(true, 8192, 4096), case(false, 8192, 12_288)],
        modules: vec![module(true, 5120), module(false, 17_408)],
    }
}
