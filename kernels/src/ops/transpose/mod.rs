//! The transpose of values that are in FP8 already.

use super::{Fp8, QuantiseWeighted, Quantised, ScaledMatmul};
use crate::cuda::{Grid, Module};
use crate::harness::{Case, ROUNDED, Suite};
use crate::{Dtype, Op, Operands, Result, Stream, cpu};

/// Transposes the rounded values, and gives them scales of 1. A product that sums over the rows of `x` gets their scales
/// through its other factor, by [`QuantiseWeighted`].
#[derive(Clone, Copy)]
pub struct TransposeFp8<'a> {
    x: &'a Quantised,
    out: &'a Quantised,
}

impl<'a> TransposeFp8<'a> {
    /// `out` is room for the transpose.
    pub fn new(x: &'a Quantised, out: &'a Quantised) -> Self {
        Self { x, out }
    }
}

fn module() -> Module {
    Module::new("transpose", include_str!("transpose.cu"))
}

impl Op for TransposeFp8<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        let Quantised { values, format, .. } = self.x;
        super::quantise::require_fp8_width(values.cols())?;
        values.expect("the FP8 values", values.rows(), values.cols(), format.dtype(dtype))?;
        self.out.values.expect("their transpose", values.cols(), values.rows().next_multiple_of(16), values.dtype())?;
        self.out.scales.expect("the FP8 scales", 1, values.cols(), Dtype::F32)
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default().read("x", &self.x.values).write("out", &self.out.values).write("scales", &self.out.scales)
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        let x = &self.x.values;
        stream.threads(|| {
            cpu::for_rows(&self.out.values, |i, row: &mut [f32]| {
                row.iter_mut().enumerate().for_each(|(j, value)| *value = if j < x.rows() { x.row(j)[i] } else { 0.0 });
            });
            cpu::for_rows(&self.out.scales, |_, scales: &mut [f32]| scales.fill(1.0));
        })
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        let x = &self.x.values;
        let Quantised { values, scales, .. } = self.out;
        let grid = Grid { blocks: [x.rows().div_ceil(128), x.cols().div_ceil(128)], threads: 256, shared: 0 };
        // SAFETY: the shapes were validated, with the padding that the last store reaches into.
        unsafe { stream.launch(&module(), "transpose", grid, &[x, &x.rows(), &x.cols(), values, scales]) }
    }
}

/// A weight's gradient, from rows of very different sizes.
fn case(rows: usize, cols: usize) -> Case {
    Case::new(format!("fp8 transpose {rows} x {cols}"), ROUNDED, move |harness| {
        let stream = &harness.stream;
        let room = |x, transpose| harness.fp8_room(x, transpose, Fp8::E4m3);
        let [wide, narrow] = &[harness.random(rows, cols)?, harness.random(rows, 48)?];
        let rounded = &harness.quantised(wide, false, Fp8::E4m3, false)?;
        let scales: Vec<_> = (0..rows).map(|row| 0.5f32.powi(row as i32 % 7)).collect();
        stream.write(&rounded.scales, &scales)?;
        let [a, b, by_rows] = &[room(wide, true)?, room(narrow, true)?, room(narrow, false)?];
        harness.measure(TransposeFp8::new(rounded, a))?;
        let weighted = QuantiseWeighted::new(narrow, &rounded.scales, b);
        stream.run(if rows.is_multiple_of(2) { weighted } else { weighted.and_rows(by_rows) })?;
        let out = harness.output(cols, 48)?;
        stream.run(ScaledMatmul { a, b, fast: false, add: None, out: &out })?;
        Ok(vec![out, b.scales.clone(), by_rows.scales.clone()])
    })
}

pub(super) fn suite() -> Suite {
    Suite {
        checks: vec![case(601, 272), case(2, 16), case(256, 144)],
        benches: vec![case(8192, 24_576)],
        modules: vec![module()],
    }
}
