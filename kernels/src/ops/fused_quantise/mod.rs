//! Quantisation to FP8 inside the kernel that computes the values, so that they need not pass through memory first.

use super::quantise::LEAST_SCALE;
use super::scaled_matmul::TakesScales;
use super::{
    Fp8, GatedNorm, ProductScales, QuantiseBounded, Quantised, RmsNorm, ScaledMatmul, SwiGlu, SwiGluBackward,
    WithScales,
};
use crate::cuda::{Argument, Grid, Module};
use crate::harness::{Case, Suite};
use crate::{Dtype, Op, OpCost, Operands, Result, Stream, Tensor};

/// Values that are a hair apart may round to neighbours in FP8, which are an eighth apart.
pub(super) const ROUNDED_APART: f64 = 3e-2;

/// The values that a block holds without spills.
const WIDEST: usize = 32_768;

/// [`RmsNorm`] fused with [`QuantiseBounded`].
pub type RmsNormQuantise<'a> = FusedQuantise<'a, RmsNorm<'a>>;
/// [`SwiGlu`] fused with [`QuantiseBounded`].
pub type SwiGluQuantise<'a> = FusedQuantise<'a, SwiGlu<'a>>;
/// [`GatedNorm`] fused with [`QuantiseBounded`].
pub type GatedNormQuantise<'a> = FusedQuantise<'a, GatedNorm<'a>>;
/// [`SwiGluBackward`] fused with [`QuantiseBounded`].
pub type SwiGluBackwardQuantise<'a> = FusedQuantise<'a, SwiGluBackward<'a>>;

/// An operation fused with the quantisation of its result. Only Hopper sums in FP16, so other GPUs do not bound its rows.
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

/// What the fused kernel computes.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Norm,
    SwiGlu,
    GatedNorm,
    SwiGluBackward,
    /// Nothing: the values are read.
    Copy,
}

/// An operation as the fused kernel takes it.
struct Arguments<'a> {
    kind: Kind,
    x: &'a Tensor,
    other: Option<&'a Tensor>,
    /// A norm's weight and `eps`.
    norm: Option<(&'a Tensor, f32)>,
    result: &'a Tensor,
}

trait Fusable: Op {
    fn arguments(&self) -> Arguments<'_>;
}

impl Fusable for RmsNorm<'_> {
    fn arguments(&self) -> Arguments<'_> {
        Arguments { kind: Kind::Norm, x: self.x, other: None, norm: Some((self.weight, self.eps)), result: self.out }
    }
}

impl Fusable for SwiGlu<'_> {
    fn arguments(&self) -> Arguments<'_> {
        Arguments { kind: Kind::SwiGlu, x: self.gate_up, other: None, norm: None, result: self.out }
    }
}

impl Fusable for GatedNorm<'_> {
    fn arguments(&self) -> Arguments<'_> {
        let Self { x, gate, weight, eps } = *self;
        Arguments { kind: Kind::GatedNorm, x, other: Some(gate), norm: Some((weight, eps)), result: x }
    }
}

impl Fusable for SwiGluBackward<'_> {
    fn arguments(&self) -> Arguments<'_> {
        let Self { gate_up, d_out } = *self;
        Arguments { kind: Kind::SwiGluBackward, x: gate_up, other: Some(d_out), norm: None, result: gate_up }
    }
}

impl Kind {
    /// The values of each part of a result with this many columns.
    fn width(self, cols: usize) -> usize {
        if self == Self::SwiGluBackward { cols / 2 } else { cols }
    }

    /// Four pieces to a thread. A gradient's scales take registers too, so with them it is three, while two blocks fit.
    fn threads(self, cols: usize, has_scales: bool) -> usize {
        let least = if has_scales && self == Self::SwiGluBackward { (self.width(cols) / 24).min(512) } else { 0 };
        (self.width(cols) / 32).max(least).next_multiple_of(32).clamp(32, 1024)
    }

    /// How many blocks a processor is to hold, with the registers that four pieces of each input take in a thread.
    fn blocks(self, threads: usize) -> usize {
        let registers = if self == Self::GatedNorm { 64 } else { 56 };
        ((1 << 16) / (registers * threads)).clamp(1, 8)
    }
}

/// For a result with this many columns. Only the gated norm has heads.
fn module(kind: Kind, cols: usize, head: usize, has_scales: bool, saves: bool) -> Module {
    let source = concat!(
        include_str!("../quantise/round.cuh"),
        include_str!("../pieces.cuh"),
        include_str!("fused_quantise.cu")
    );
    let threads = kind.threads(cols, has_scales);
    Module::new("fused_quantise", source)
        .define("E5M2", 0)
        .define("SCALED", has_scales.into())
        .define("SAVES", saves.into())
        .define("KIND", kind as usize)
        .define("WIDTH", kind.width(cols))
        .define("HEAD", if kind == Kind::GatedNorm { head } else { 8 })
        .define("THREADS", threads)
        .define("BLOCKS", kind.blocks(threads))
}

impl<'a, O> FusedQuantise<'a, O> {
    /// Quantises the result of `op` into `out`, and writes it unrounded too if it `saves`.
    pub fn new(op: O, saves: bool, out: &'a Quantised) -> Self {
        Self { op, saves, out }
    }
}

impl<O: Fusable> Op for FusedQuantise<'_, O> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        let result = self.op.arguments().result;
        self.op.validate(dtype)?;
        QuantiseBounded::new(result, self.out).validate(dtype)
    }

    fn operands(&self) -> Operands<'_> {
        self.op.operands().write("values", &self.out.values).write("scales", &self.out.scales)
    }

    fn cost(&self) -> OpCost {
        let unsaved = if self.saves { 0 } else { self.op.arguments().result.bytes() };
        OpCost::moving(self.operands().bytes() - unsaved)
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        self.op.cpu(stream)?;
        QuantiseBounded::new(self.op.arguments().result, self.out).cpu(stream)
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        launch(self, [None; 2], stream)
    }
}

impl TakesScales<1> for SwiGluQuantise<'_> {
    fn products(&self) -> [&Tensor; 1] {
        [self.op.gate_up]
    }

    fn launch_with(&self, [scales]: [&ProductScales; 1], stream: &Stream) -> Result<()> {
        launch(self, [Some(scales), None], stream)
    }
}

impl TakesScales<2> for SwiGluBackwardQuantise<'_> {
    fn products(&self) -> [&Tensor; 2] {
        [self.op.gate_up, self.op.d_out]
    }

    fn launch_with(&self, scales: [&ProductScales; 2], stream: &Stream) -> Result<()> {
        launch(self, scales.map(Some), stream)
    }
}

/// [`QuantiseBounded`] that reads each value once, if its rows fit the registers. Returns whether it is done.
pub(super) fn launch_if_narrow(x: &Tensor, out: &Quantised, stream: &Stream) -> Result<bool> {
    if x.dtype() != Dtype::Bf16 || x.cols() > WIDEST {
        return Ok(false);
    }
    let arguments = Arguments { kind: Kind::Copy, x, other: None, norm: None, result: x };
    launch_kernel(arguments, false, out, [None; 2], stream).map(|()| true)
}

fn launch(
    fused: &FusedQuantise<'_, impl Fusable>,
    lacking: [Option<&ProductScales>; 2],
    stream: &Stream,
) -> Result<()> {
    launch_kernel(fused.op.arguments(), fused.saves, fused.out, lacking, stream)
}

/// `lacking` has the scales of `x`, and of `other`.
fn launch_kernel(
    Arguments { kind, x, other, norm, result }: Arguments<'_>,
    saves: bool,
    out: &Quantised,
    lacking: [Option<&ProductScales>; 2],
    stream: &Stream,
) -> Result<()> {
    stream.device().require_fp8()?;
    let (weight, eps) = norm.unzip();
    let head = weight.map_or(0, Tensor::cols);
    if kind == Kind::GatedNorm {
        super::require_head("linear_value_head_dim", head, &[64, 128, 256])?;
    }
    let [[x_rows, x_cols], [other_rows, other_cols]] = &lacking.map(ProductScales::arguments);
    let Quantised { values, scales, .. } = out;
    let args: [&dyn Argument; _] = [
        x,
        &other,
        &weight,
        &eps.unwrap_or(0.0),
        x_rows,
        x_cols,
        other_rows,
        other_cols,
        &saves.then_some(result),
        &LEAST_SCALE,
        values,
        scales,
    ];
    let grid = Grid::line(result.rows(), kind.threads(result.cols(), x_rows.is_some()));
    // SAFETY: the shapes were validated, and the module is compiled for their width.
    unsafe { stream.launch(&module(kind, result.cols(), head, x_rows.is_some(), saves), "fused_quantise", grid, &args) }
}

/// The rounded values are checked through a product that takes them.
fn case(kind: Kind, rows: usize, cols: usize, has_scales: bool) -> Case {
    let name = format!("fp8 fused {kind:?} {rows} x {cols}{}", if has_scales { " with scales" } else { "" });
    Case::new(name, ROUNDED_APART, move |harness| {
        let stream = &harness.stream;
        let x = &harness.random(rows, if kind == Kind::SwiGlu { 2 * cols } else { cols })?;
        let weight = &harness.random_as(1, if kind == Kind::GatedNorm { 128 } else { cols }, Dtype::F32, 1.0)?;
        let other = &harness.random(rows, kind.width(cols))?;
        let out = &if matches!(kind, Kind::Norm | Kind::SwiGlu) { harness.output(rows, cols)? } else { x.clone() };
        let a = &harness.fp8_room(out, false, Fp8::E4m3)?;
        let eps = 1e-6;
        let saves = rows < 1000;
        let scales = [&harness.product_scales(x)?, &harness.product_scales(other)?];
        let forward = FusedQuantise::new(SwiGlu { gate_up: x, out }, saves, a);
        let backward = FusedQuantise::new(SwiGluBackward { gate_up: x, d_out: other }, saves, a);
        match kind {
            Kind::Norm => harness.measure(FusedQuantise::new(RmsNorm { x, weight, eps, out }, saves, a)),
            Kind::GatedNorm => harness.measure(FusedQuantise::new(GatedNorm { x, gate: other, weight, eps }, saves, a)),
            Kind::SwiGlu if has_scales => harness.measure(WithScales::new(forward, [scales[0]])),
            Kind::SwiGlu => harness.measure(forward),
            Kind::SwiGluBackward if has_scales => harness.measure(WithScales::new(backward, scales)),
            Kind::SwiGluBackward => harness.measure(backward),
            Kind::Copy => harness.measure(QuantiseBounded::new(x, a)),
        }?;
        let b = &harness.quantised(&harness.random(256, cols)?, false, Fp8::E4m3, false)?;
        let product = harness.output(rows, 256)?;
        stream.run(ScaledMatmul { a, b, fast: false, add: None, out: &product })?;
        Ok(vec![out.clone(), product, x.clone(), other.clone()])
    })
}

pub(super) fn suite() -> Suite {
    let real = [
        (Kind::Norm, 5120),
        (Kind::SwiGlu, 17_408),
        (Kind::GatedNorm, 6144),
        (Kind::SwiGluBackward, 34_816),
        (Kind::Copy, 17_408),
    ];
    let small = [(Kind::SwiGlu, 80), (Kind::GatedNorm, 384), (Kind::SwiGluBackward, 160), (Kind::Copy, 80)];
    let of_w8 = [(Kind::Norm, 4096), (Kind::SwiGlu, 12_288), (Kind::SwiGluBackward, 24_576)];
    let forms = |(kind, cols)| {
        let takes_scales = matches!(kind, Kind::SwiGlu | Kind::SwiGluBackward);
        [(kind, cols, false)].into_iter().chain(takes_scales.then_some((kind, cols, true)))
    };
    let cases = |sizes: Vec<_>, rows| {
        sizes.into_iter().flat_map(forms).map(|(kind, cols, has_scales)| case(kind, rows, cols, has_scales)).collect()
    };
    let modules = real
        .into_iter()
        .flat_map(forms)
        .map(|(kind, cols, has_scales)| module(kind, cols, 128, has_scales, kind == Kind::Norm));
    Suite {
        checks: cases([&real[..], &small].concat(), 19),
        benches: cases([&of_w8, &real[2..]].concat(), 8192),
        modules: modules.collect(),
    }
}
