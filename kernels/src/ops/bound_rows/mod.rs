//! E4M3 rows that are short enough for their products to be summed in FP16.

use rayon::prelude::*;

use super::quantise::{block_per_row, peak, round_row};
use super::{Fill, Fp8, Matmul, Quantise, Quantised, Scale, ScaledMatmul};
use crate::cuda::Module;
use crate::harness::{Case, Harness, ROUNDED, Suite};
use crate::{Dtype, Error, Op, Operands, Result, Stream, Tensor, cpu};

/// Rounding adds a sixteenth at most to a row's length, and 255 x 255 is within FP16's range.
const LONGEST: f32 = 240.0;

/// Halves each row's values and doubles its scale, until its largest magnitude times the sum of all is at most 240².
/// Such a row is **bounded**: its length is at most 240, so no sum in its product with another overflows FP16. Only
/// values that become subnormal lose precision.
#[derive(Clone, Copy)]
pub struct BoundRows<'a>(&'a Quantised);

/// [`Quantise`] by rows to E4M3, with the scales that [`BoundRows`] would leave.
#[derive(Clone, Copy)]
pub struct QuantiseBounded<'a>(Quantise<'a>);

impl<'a> BoundRows<'a> {
    /// The rows are in E4M3.
    pub fn new(rows: &'a Quantised) -> Self {
        Self(rows)
    }
}

impl<'a> QuantiseBounded<'a> {
    /// `x` is f32 or bf16, with a multiple of 16 columns.
    pub fn new(x: &'a Tensor, out: &'a Quantised) -> Self {
        Self(Quantise { x, transpose: false, out })
    }
}

fn module() -> Module {
    Module::new("bound rows", concat!(include_str!("../quantise/round.cuh"), include_str!("bound_rows.cu")))
        .define("E5M2", 0)
}

/// Whether no row on the CPU is so long that its product with itself overflows FP16.
pub(super) fn is_bounded(Quantised { values, .. }: &Quantised) -> bool {
    !(0..values.rows()).into_par_iter().any(|i| cpu::dot(values.row(i), values.row(i)) > half::f16::MAX.to_f32())
}

fn require_e4m3(rows: &Quantised) -> Result<()> {
    if rows.format == Fp8::E4m3 { Ok(()) } else { Err(Error::Unsupported("only rows in E4M3 are bounded".into())) }
}

/// `scale`, doubled as often as the row needs.
fn bounded(row: &[f32], scale: f32) -> f32 {
    let sum: f32 = row.iter().map(|value| value.abs()).sum();
    let excess = (peak(row) / scale * (sum / scale) / LONGEST.powi(2)).max(1.0);
    scale * (excess.log2() / 2.0).ceil().exp2()
}

impl Op for BoundRows<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        let Quantised { values, scales, .. } = self.0;
        require_e4m3(self.0)?;
        super::quantise::require_fp8_width(values.cols())?;
        values.expect("the FP8 values", values.rows(), values.cols(), Fp8::E4m3.dtype(dtype))?;
        scales.expect("the FP8 scales", 1, values.rows(), Dtype::F32)
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default().update("values", &self.0.values).update("scales", &self.0.scales)
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        let Quantised { values, scales, .. } = self.0;
        stream.threads(|| {
            cpu::for_rows(values, |i, row| {
                let factor = bounded(row, 1.0);
                round_row(row, Fp8::E4m3, factor);
                // SAFETY: scale `i` is inside the validated tensor, and belongs to this task as row `i` does.
                unsafe { *scales.host::<f32>().add(i) *= factor };
            });
        })
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        let Quantised { values, scales, .. } = self.0;
        stream.device().require_fp8()?;
        // SAFETY: the shapes were validated.
        unsafe { stream.launch(&module(), "bound", block_per_row(values), &[values, &values.cols(), scales]) }
    }
}

impl Op for QuantiseBounded<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        require_e4m3(self.0.out)?;
        self.0.validate(dtype)
    }

    fn operands(&self) -> Operands<'_> {
        self.0.operands()
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        self.0.round(None, bounded, stream)
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        let has_run = super::fused_quantise::launch_if_narrow(self.0.x, self.0.out, stream)?;
        if has_run { Ok(()) } else { self.0.launch_by_rows(true, stream) }
    }
}

impl Harness {
    /// `x` as a factor of a bounded product.
    pub(super) fn bounded(&self, x: &Tensor) -> Result<Quantised> {
        let out = self.quantised(x, false, Fp8::E4m3, false)?;
        self.stream.run(QuantiseBounded::new(x, &out)).map(|()| out)
    }

    /// A product of `x` that is off by as much as `rounded` differs from its plain rounding. Roundings of two devices'
    /// results differ by chance, so each device's is set against one of its own result.
    pub(super) fn product_showing(&self, rounded: &Quantised, x: &Tensor) -> Result<Tensor> {
        let stream = &self.stream;
        let weight = &self.random(256, x.cols())?;
        let b = &self.bounded(weight)?;
        let [out, spare] = [self.output(x.rows(), 256)?, self.output(x.rows(), 256)?];
        stream.run(ScaledMatmul { a: &self.bounded(x)?, b, fast: false, add: None, out: &out })?;
        stream.run(Scale::new(&out, -1.0))?;
        stream.run(ScaledMatmul { a: rounded, b, fast: false, add: Some((&out, &spare)), out: &out })?;
        stream.run(Matmul::linear(x, weight, &out).plus(&out)).map(|()| out)
    }
}

/// The rounded values are checked through a product that takes them. Squares of the smallest would be zero in f32.
fn case(rows: usize, cols: usize, dtype: Dtype, deviation: f32, is_in_place: bool) -> Case {
    let way = if is_in_place { "bound" } else { "quantise bounded" };
    Case::new(format!("fp8 {way} {rows} x {cols} {dtype:?} of about {deviation:e}"), ROUNDED, move |harness| {
        let stream = &harness.stream;
        let x = &if dtype == Dtype::F32 { harness.output_as(rows, cols, dtype) } else { harness.output(rows, cols) }?;
        stream.run(Fill::normal(x, 1, deviation))?;
        let a = &harness.quantised(x, false, Fp8::E4m3, false)?;
        if is_in_place { harness.measure(BoundRows::new(a)) } else { harness.measure(QuantiseBounded::new(x, a)) }?;
        stream.run(Scale::new(&a.scales, deviation.recip()))?;
        let b = &harness.quantised(&harness.random(32, cols)?, false, Fp8::E4m3, false)?;
        let out = harness.output(rows, 32)?;
        stream.run(ScaledMatmul { a, b, fast: false, add: None, out: &out })?;
        Ok(vec![out, a.scales.clone()])
    })
}

pub(super) fn suite() -> Suite {
    Suite {
        checks: vec![
            case(3, 40_000, Dtype::Bf16, 1.0, false),
            case(37, 272, Dtype::F32, 1e-25, false),
            case(37, 5136, Dtype::Bf16, 1.0, true),
        ],
        benches: vec![case(16_384, 12_288, Dtype::Bf16, 1.0, false), case(24_576, 4096, Dtype::Bf16, 1.0, true)],
        modules: vec![module()],
    }
}
