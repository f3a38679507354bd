//! Rounding to FP8, with a scale for each row. The CPU imitates it: the same rounded values, kept in f32.

use super::{Fill, Fp8, ScaledMatmul};
use crate::cuda::{Argument, Grid, Module};
use crate::harness::{Case, Harness, ROUNDED, Suite};
use crate::{Dtype, Error, Op, OpCost, Operands, Result, Stream, Tensor, cpu};

/// The scale of a row of zeros.
pub(super) const LEAST_SCALE: f32 = 1e-30;
/// The matrix units read FP8 rows this many values at a time.
const ALIGNMENT: usize = 16;

/// A matrix whose row `i` is `values[i] * scales[i]`.
#[derive(Clone)]
pub struct Quantised {
    /// The rounded values, padded with zeros to a multiple of 16 columns.
    pub values: Tensor,
    /// One f32 row.
    pub scales: Tensor,
    /// What the values are rounded to.
    pub format: Fp8,
}

fn shape(x: &Tensor, transpose: bool) -> (usize, usize) {
    if transpose { (x.cols(), x.rows()) } else { (x.rows(), x.cols()) }
}

impl Quantised {
    /// Room for `x`, or its transpose, on the stream's device, in tensors from `make(rows, cols, dtype)`.
    pub fn room<E>(
        x: &Tensor,
        transpose: bool,
        format: Fp8,
        stream: &Stream,
        mut make: impl FnMut(usize, usize, Dtype) -> Result<Tensor, E>,
    ) -> Result<Self, E> {
        let (rows, cols) = shape(x, transpose);
        let scales = make(1, rows, Dtype::F32)?;
        Ok(Self { values: make(rows, cols.next_multiple_of(ALIGNMENT), format.dtype(stream.dtype()))?, scales, format })
    }

    /// A range of the rows.
    pub fn slice_rows(&self, range: std::ops::Range<usize>) -> Self {
        Self { values: self.values.slice_rows(range.clone()), scales: self.scales.slice_cols(range), ..*self }
    }

    /// A range of the columns.
    pub fn slice_cols(&self, range: std::ops::Range<usize>) -> Self {
        Self { values: self.values.slice_cols(range), ..self.clone() }
    }
}

/// Rounds `x`, or its transpose, so that each row's largest magnitude becomes the format's largest value.
#[derive(Clone, Copy)]
pub struct Quantise<'a> {
    /// f32 or bf16, with a multiple of 16 columns.
    pub x: &'a Tensor,
    /// Whether the columns of `x` become the rows of `out`. FP8 products take both factors along the summed side.
    pub transpose: bool,
    /// The result.
    pub out: &'a Quantised,
}

/// [`Quantise`] to E4M3 by rows and by columns, as a backward pass needs, with one read of `x` fewer.
#[derive(Clone, Copy)]
pub struct QuantiseBoth<'a>([Quantise<'a>; 2]);

impl<'a> QuantiseBoth<'a> {
    /// `columns` receives the transpose.
    pub fn new(x: &'a Tensor, rows: &'a Quantised, columns: &'a Quantised) -> Self {
        Self([Quantise { x, transpose: false, out: rows }, Quantise { x, transpose: true, out: columns }])
    }
}

/// [`Quantise`] by columns of a matrix whose rows are first multiplied by a weight each.
#[derive(Clone, Copy)]
pub struct QuantiseWeighted<'a> {
    columns: Quantise<'a>,
    weights: &'a Tensor,
    rows: Option<&'a Quantised>,
}

impl<'a> QuantiseWeighted<'a> {
    /// `weights` is one f32 row, none of it negative, and `columns` receives the transpose.
    pub fn new(x: &'a Tensor, weights: &'a Tensor, columns: &'a Quantised) -> Self {
        Self { columns: Quantise { x, transpose: true, out: columns }, weights, rows: None }
    }

    /// Also rounds the matrix by rows, without the weights, as [`QuantiseBoth`] does.
    pub fn and_rows(self, rows: &'a Quantised) -> Self {
        Self { rows: Some(rows), ..self }
    }
}

pub(super) fn require_fp8_width(width: usize) -> Result<()> {
    if width.is_multiple_of(ALIGNMENT) {
        return Ok(());
    }
    let rule = format!("in fp8 a model's widths and vocabulary must be multiples of {ALIGNMENT}, not {width}");
    Err(Error::Unsupported(format!("{rule}; set precision to auto")))
}

fn module(source: Dtype, format: Fp8, is_both: bool) -> Module {
    let module = Module::new("quantise", concat!(include_str!("round.cuh"), include_str!("quantise.cu")));
    module
        .define("SOURCE_F32", (source == Dtype::F32).into())
        .define("E5M2", (format == Fp8::E5m2).into())
        .define("BOTH", is_both.into())
}

pub(super) fn block_per_row(x: &Tensor) -> Grid {
    Grid::line(x.rows(), (x.cols() / 32).next_power_of_two().clamp(128, 512))
}

pub(super) fn peak(row: &[f32]) -> f32 {
    row.iter().fold(0f32, |peak, value| peak.max(value.abs()))
}

/// Rounds a row's values over `scale` in place on the CPU.
pub(super) fn round_row(row: &mut [f32], format: Fp8, scale: f32) {
    let inverse = scale.recip();
    row.iter_mut().for_each(|value| *value = format.round(*value * inverse));
}

impl Op for Quantise<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        let Self { x, transpose, out } = *self;
        require_fp8_width(x.cols())?;
        let (rows, cols) = shape(x, transpose);
        x.expect("the tensor quantised", x.rows(), x.cols(), if x.dtype() == Dtype::F32 { Dtype::F32 } else { dtype })?;
        out.values.expect("the FP8 values", rows, cols.next_multiple_of(ALIGNMENT), out.format.dtype(dtype))?;
        out.scales.expect("the FP8 scales", 1, rows, Dtype::F32)
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default().read("x", self.x).write("values", &self.out.values).write("scales", &self.out.scales)
    }

    fn cost(&self) -> OpCost {
        // The scales of columns take a pass of their own.
        OpCost::moving(self.operands().bytes() + if self.transpose { self.x.bytes() } else { 0 })
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        self.round(None, |_, scale| scale, stream)
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        self.launch(None, None, stream)
    }
}

impl Op for QuantiseBoth<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        if self.0.iter().any(|side| side.out.format != Fp8::E4m3) {
            return Err(Error::Unsupported("rows and columns are quantised together to E4M3 alone".into()));
        }
        self.0.iter().try_for_each(|side| side.validate(dtype))
    }

    fn operands(&self) -> Operands<'_> {
        let rows = self.0[0].out;
        self.0[1].operands().write("rows", &rows.values).write("rows.scales", &rows.scales)
    }

    fn cost(&self) -> OpCost {
        OpCost::moving(self.operands().bytes() + self.0[0].x.bytes())
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        self.0.iter().try_for_each(|side| side.cpu(stream))
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        self.0[1].launch(Some(self.0[0].out), None, stream)
    }
}

impl Op for QuantiseWeighted<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        let Quantise { x, out, .. } = self.columns;
        self.weights.expect("the rows' weights", 1, x.rows(), Dtype::F32)?;
        self.rows.map_or_else(|| self.columns.validate(dtype), |rows| QuantiseBoth::new(x, rows, out).validate(dtype))
    }

    fn operands(&self) -> Operands<'_> {
        let (values, scales) = self.rows.map(|rows| (&rows.values, &rows.scales)).unzip();
        self.columns.operands().read("weights", self.weights).write("rows", values).write("rows.scales", scales)
    }

    fn cost(&self) -> OpCost {
        OpCost::moving(self.operands().bytes() + self.columns.x.bytes())
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        self.rows.iter().try_for_each(|out| Quantise { transpose: false, out, ..self.columns }.cpu(stream))?;
        self.columns.round(Some(self.weights), |_, scale| scale, stream)
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        self.columns.launch(self.rows, Some(self.weights), stream)
    }
}

impl Quantise<'_> {
    /// On the CPU. A transposing one may have `weights`, and `then` may change the scale that fills the format's range.
    pub(super) fn round(&self, weights: Option<&Tensor>, then: fn(&[f32], f32) -> f32, stream: &Stream) -> Result<()> {
        let Self { x, transpose, out: Quantised { values, scales, format } } = *self;
        stream.threads(|| {
            cpu::for_rows(values, |i, row: &mut [f32]| {
                if transpose {
                    row.iter_mut()
                        .enumerate()
                        .for_each(|(j, value)| *value = if j < x.rows() { x.row(j)[i] } else { 0.0 });
                } else {
                    row.copy_from_slice(x.row(i));
                }
                if let Some(weights) = weights {
                    row.iter_mut().zip(weights.row::<f32>(0)).for_each(|(value, weight)| *value *= weight);
                }
                let scale = then(row, (peak(row) / format.largest()).max(LEAST_SCALE));
                round_row(row, *format, scale);
                // SAFETY: scale `i` is inside the validated tensor, and belongs to this task as row `i` does.
                unsafe { scales.host::<f32>().add(i).write(scale) };
            });
        })
    }

    /// One that does not transpose. If it `bounds`, the rows are left bounded.
    pub(super) fn launch_by_rows(&self, bounds: bool, stream: &Stream) -> Result<()> {
        let Self { x, out: Quantised { values, scales, format }, .. } = *self;
        stream.device().require_fp8()?;
        let args: [&dyn Argument; _] = [x, &x.cols(), &LEAST_SCALE, &usize::from(bounds), values, scales];
        // SAFETY: the shapes were validated.
        unsafe { stream.launch(&module(x.dtype(), *format, false), "by_rows", block_per_row(x), &args) }
    }

    /// A transposing one may round `by_rows` too.
    fn launch(&self, by_rows: Option<&Quantised>, weights: Option<&Tensor>, stream: &Stream) -> Result<()> {
        let Self { x, transpose, out: Quantised { values, scales, format } } = *self;
        if !transpose {
            return self.launch_by_rows(false, stream);
        }
        stream.device().require_fp8()?;
        let module = module(x.dtype(), *format, by_rows.is_some());
        let rows = x.rows();
        let cols = x.cols();
        let tiles = |high, wide| Grid { blocks: [cols.div_ceil(wide), rows.div_ceil(high)], threads: 256, shared: 0 };
        let (row_values, row_scales) = by_rows.map(|out| (&out.values, &out.scales)).unzip();
        [scales]
            .into_iter()
            .chain(row_scales)
            .try_for_each(|scales| stream.run(Fill::constant(scales, LEAST_SCALE)))?;
        // SAFETY: the shapes were validated, with the padding that the last store reaches into.
        unsafe {
            stream.launch(
                &module,
                "column_scales",
                tiles(256, 256),
                &[x, &rows, &cols, &weights, scales, &row_scales],
            )?;
            stream.launch(
                &module,
                "by_columns",
                tiles(128, 64),
                &[x, &rows, &cols, &weights, scales, values, &row_scales, &row_values],
            )
        }
    }
}

impl Harness {
    /// Room for `x`, or its transpose, in FP8.
    pub(super) fn fp8_room(&self, x: &Tensor, transpose: bool, format: Fp8) -> Result<Quantised> {
        Quantised::room(x, transpose, format, &self.stream, |rows, cols, dtype| self.stream.alloc(rows, cols, dtype))
    }

    /// Quantises `x`, as the operation under test if `measured`.
    pub(super) fn quantised(&self, x: &Tensor, transpose: bool, format: Fp8, measured: bool) -> Result<Quantised> {
        let out = self.fp8_room(x, transpose, format)?;
        let op = Quantise { x, transpose, out: &out };
        if measured { self.measure(op) } else { self.stream.run(op) }.map(|()| out)
    }
}

/// The rounded values themselves are checked through the products that take them.
fn case(rows: usize, cols: usize, transpose: bool) -> Case {
    Case::new(
        format!("fp8 quantise {rows} x {cols}{}", if transpose { ", transposed" } else { "" }),
        0.0,
        move |harness| Ok(vec![harness.quantised(&harness.random(rows, cols)?, transpose, Fp8::E4m3, true)?.scales]),
    )
}

fn both_case(rows: usize, cols: usize, dtype: Dtype) -> Case {
    Case::new(format!("fp8 quantise {rows} x {cols} {dtype:?}, both ways"), ROUNDED, move |harness| {
        let stream = &harness.stream;
        let x =
            &if dtype == Dtype::F32 { harness.random_as(rows, cols, dtype, 1.0) } else { harness.random(rows, cols) }?;
        let room = |transpose| harness.fp8_room(x, transpose, Fp8::E4m3);
        let sides = [room(false)?, room(true)?];
        harness.measure(QuantiseBoth::new(x, &sides[0], &sides[1]))?;
        let product = |a: &Quantised| {
            let b = &harness.quantised(&harness.random(32, a.values.cols())?, false, Fp8::E4m3, false)?;
            let out = harness.output(a.values.rows(), 32)?;
            stream.run(ScaledMatmul { a, b, fast: false, add: None, out: &out }).map(|()| out)
        };
        Ok(vec![product(&sides[0])?, product(&sides[1])?, sides[0].scales.clone()])
    })
}

pub(super) fn suite() -> Suite {
    Suite {
        checks: vec![
            case(3, 40_000, false),
            case(601, 272, true),
            both_case(601, 272, Dtype::Bf16),
            both_case(3, 16, Dtype::F32),
        ],
        benches: vec![
            case(8192, 4096, false),
            case(8192, 24576, false),
            case(8192, 24576, true),
            both_case(8192, 24576, Dtype::Bf16),
        ],
        modules: vec![
            module(Dtype::Bf16, Fp8::E4m3, false),
            module(Dtype::Bf16, Fp8::E4m3, true),
            module(Dtype::Bf16, Fp8::E5m2, false),
            module(Dtype::F32, Fp8::E4m3, false),
            module(Dtype::F32, Fp8::E4m3, true),
        ],
    }
}
