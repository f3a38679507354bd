//! Rounding to FP8 inside the kernel that makes the values, so that they need not pass through memory first.

use super::quantise::LEAST_SCALE;
use super::{Fp8, Quantise, Quantised, RmsNorm, ScaledMatmul, SwiGlu};
use crate::cuda::{Argument, Grid, Module};
use crate::harness::{Case, Suite, Work};
use crate::{Dtype, Op, Result, Stream, Tensor};

/// Values that are a hair apart may round to neighbours in FP8, which are an eighth apart.
const ROUNDED_APART: f64 = 3e-2;

/// An operation whose result goes into a product.
#[derive(Clone, Copy)]
pub enum Maker<'a> {
    /// Before attention or an MLP.
    Norm(RmsNorm<'a>),
    /// Within an MLP.
    SwiGlu(SwiGlu<'a>),
}

impl<'a> Maker<'a> {
    /// Where its result goes.
    pub fn out(&self) -> &'a Tensor {
        match self {
            Self::Norm(RmsNorm { out, .. }) | Self::SwiGlu(SwiGlu { out, .. }) => out,
        }
    }

    fn inner(&self) -> &dyn Op {
        match self {
            Self::Norm(op) => op,
            Self::SwiGlu(op) => op,
        }
    }
}

impl Op for Maker<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        self.inner().validate(dtype)
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        self.inner().cpu(stream)
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        self.inner().cuda(stream)
    }
}

/// A [`Maker`], and [`Quantise`] by rows to E4M3.
#[derive(Clone, Copy)]
pub struct QuantiseMade<'a> {
    /// What makes the values.
    pub maker: Maker<'a>,
    /// Whether its own result is wanted too, as for a backward pass. Otherwise that tensor's contents are unspecified.
    pub keeps: bool,
    /// The rounded values.
    pub out: &'a Quantised,
}

fn threads(width: usize) -> usize {
    (width / 32).next_multiple_of(32).clamp(32, 1024)
}

fn module(is_norm: bool, width: usize) -> Module {
    let module =
        Module::new("quantise_made", concat!(include_str!("../quantise/round.cuh"), include_str!("quantise_made.cu")));
    module.define("E5M2", 0).define("NORM", is_norm.into()).define("WIDTH", width).define("THREADS", threads(width))
}

impl<'a> QuantiseMade<'a> {
    fn rounding(&self) -> Quantise<'a> {
        Quantise { x: self.maker.out(), transpose: false, out: self.out }
    }
}

impl Op for QuantiseMade<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        let made = self.maker.out();
        self.maker.validate(dtype).and_then(|()| self.rounding().validate(dtype))?;
        self.out.values.expect("the FP8 values", made.rows(), made.cols(), Fp8::E4m3.dtype(dtype))
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        self.maker.cpu(stream).and_then(|()| self.rounding().cpu(stream))
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        stream.device().require_fp8()?;
        let (made, (x, weight, eps)) = (
            self.maker.out(),
            match self.maker {
                Maker::Norm(RmsNorm { x, weight, eps, .. }) => (x, Some(weight), eps),
                Maker::SwiGlu(SwiGlu { gate_up, .. }) => (gate_up, None, 0.0),
            },
        );
        let args: [&dyn Argument; _] =
            [x, &weight, &eps, &self.keeps.then_some(made), &LEAST_SCALE, &self.out.values, &self.out.scales];
        let (module, grid) = (module(weight.is_some(), made.cols()), Grid::line(made.rows(), threads(made.cols())));
        // SAFETY: the shapes were validated, and the module is compiled for their width.
        unsafe { stream.launch(&module, "make", grid, &args) }
    }
}

/// The rounded values are checked through a product that takes them.
fn case(is_norm: bool, rows: usize, width: usize) -> Case {
    Case::new(
        format!("fp8 {} {rows} x {width}", if is_norm { "norm" } else { "swiglu" }),
        ROUNDED_APART,
        move |harness| {
            let (x, weight) = (
                &harness.random(rows, if is_norm { width } else { 2 * width })?,
                &harness.random_as(1, width, Dtype::F32, 1.0)?,
            );
            let (out, product) = (&harness.output(rows, width)?, harness.output(rows, 256)?);
            let maker = if is_norm {
                Maker::Norm(RmsNorm { x, weight, eps: 1e-6, out })
            } else {
                Maker::SwiGlu(SwiGlu { gate_up: x, out })
            };
            let a = &Quantised::room(out, false, Fp8::E4m3, &harness.stream, |rows, cols, dtype| {
                harness.stream.alloc(rows, cols, dtype)
            })?;
            harness.measure(QuantiseMade { maker, keeps: true, out: a }, Work::moving(&[x, out, &a.values]))?;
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
