//! 4-bit weights to the type that a product takes, just before it.

mod packed;

use float8::F8E4M3;
pub use packed::{FourBit, Packed};
use packed::{RUN, ZERO_BITS};

use super::{Fp8, Quantised, Route, Router, Routing, ScaledMatmul};
use crate::cuda::{Argument, Grid, Module};
use crate::harness::{Case, Harness, ROUNDED, Suite};
use crate::{Dtype, Error, Op, OpCost, Operands, Result, Stream, Tensor, cpu};

/// The runs that a thread takes.
const RUNS: usize = 4;

/// The value of each E2M1 code.
pub const E2M1: [f32; 16] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0];

/// Writes the values of a packed matrix.
#[derive(Clone, Copy)]
pub struct Dequantise<'a> {
    packed: &'a Packed,
    out: &'a Tensor,
    scales: Option<&'a Tensor>,
    routing: Option<&'a Routing>,
}

impl<'a> Dequantise<'a> {
    /// In the device's activation type.
    pub fn new(packed: &'a Packed, out: &'a Tensor) -> Self {
        Self { packed, out, scales: None, routing: None }
    }

    /// In E4M3, by the scales that `out` already has.
    pub fn to_fp8(packed: &'a Packed, out: &'a Quantised) -> Self {
        Self { scales: Some(&out.scales), ..Self::new(packed, &out.values) }
    }

    /// For the matrices of experts: those that no token has chosen are left as they were.
    pub fn routed(self, routing: Option<&'a Routing>) -> Self {
        Self { routing, ..self }
    }

    /// The rows of one matrix.
    fn height(&self) -> usize {
        self.out.rows() / self.routing.map_or(1, Routing::experts)
    }

    fn write_row(&self, index: usize, out: &mut [f32]) {
        let Packed { format, cols, words, groups } = self.packed;
        let row = words.row::<u32>(index);
        let of_groups = &row[cols / 8..];
        let last = row[row.len() - 1];
        let size = format.group(*cols);
        let table = groups.as_ref().map(|groups| groups.row::<u32>(last as usize));
        for (run, out) in out.chunks_mut(RUN).enumerate() {
            let byte = bytemuck::cast_slice::<_, u8>(of_groups)[run * RUN / size];
            let scale = if *format == FourBit::Nvfp4 {
                F8E4M3::from_bits(byte).to_f32()
            } else {
                2f32.powi(i32::from(byte) - 127)
            };
            for (col, out) in (run * RUN..).zip(out) {
                let code = row[col / 8] >> (col % 8 * 4) & 15;
                *out = match format {
                    FourBit::Nvfp4 | FourBit::Mxfp4 => E2M1[code as usize] * (scale * f32::from_bits(last)),
                    FourBit::Int4 { .. } => {
                        let group = of_groups[table.map_or(col / size, |table| table[col] as usize)];
                        (code as f32 - (group & ZERO_BITS) as f32) * f32::from_bits(group & !ZERO_BITS)
                    }
                };
            }
        }
        if let Some(inverse) = self.scales.map(|scales| scales.row::<f32>(0)[index].recip()) {
            out.iter_mut().for_each(|value| *value = Fp8::E4m3.round(*value * inverse));
        }
    }
}

fn module(format: FourBit, is_fp8: bool) -> Module {
    let code = match format {
        FourBit::Nvfp4 => 0,
        FourBit::Mxfp4 => 1,
        FourBit::Int4 { is_reordered, .. } => 2 + usize::from(is_reordered),
    };
    Module::new("dequantise", concat!(include_str!("../quantise/round.cuh"), include_str!("dequantise.cu")))
        .define("FORMAT", code)
        .define("FP8", is_fp8.into())
        .define("E5M2", 0)
        .define("RUNS", RUNS)
        .define("ZERO_BITS", ZERO_BITS as usize)
}

impl Op for Dequantise<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        let Self { packed: Packed { format, cols, words, groups }, out, scales, routing } = *self;
        let has_table = groups.as_ref().is_some_and(|groups| groups.rows() > 0);
        let is_aligned =
            [words, out].iter().all(|tensor| tensor.is_contiguous()) && words.address() % 8 + out.address() % 16 == 0;
        if !format.suits(*cols) || has_table != format.is_reordered() || !is_aligned {
            return Err(Error::Unsupported(format!("{words:?} cannot hold rows of {cols} in {format:?}")));
        }
        let rows = self.height() * routing.map_or(1, Routing::experts);
        words.expect("the 4-bit rows", rows, format.words(*cols), Dtype::U32)?;
        groups.iter().try_for_each(|groups| groups.expect("the columns' groups", groups.rows(), *cols, Dtype::U32))?;
        scales.iter().try_for_each(|scales| scales.expect("the FP8 scales", 1, rows, Dtype::F32))?;
        out.expect("the dequantised matrix", rows, *cols, if scales.is_some() { Fp8::E4m3.dtype(dtype) } else { dtype })
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default()
            .read("words", &self.packed.words)
            .read("groups", self.packed.groups.as_ref())
            .read("scales", self.scales)
            .read("tiles", self.routing.map(|routing| &routing.tiles))
            .write("out", self.out)
    }

    fn cost(&self) -> OpCost {
        OpCost::moving((self.operands().bytes() as f64 * self.routing.map_or(1.0, Routing::chosen_share)) as usize)
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        stream.threads(|| {
            let mut is_chosen = vec![self.routing.is_none(); self.out.rows() / self.height()];
            for tiles in self.routing.iter().map(|routing| &routing.tiles) {
                (0..tiles.rows())
                    .map(|tile| tiles.row::<u32>(tile))
                    .for_each(|tile| is_chosen[tile[0] as usize] |= tile[2] > 0);
            }
            cpu::for_rows(self.out, |index, out| {
                if is_chosen[index / self.height()] {
                    self.write_row(index, out);
                }
            });
        })
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        let Self { packed: Packed { format, cols, words, groups }, out, scales, routing } = *self;
        if scales.is_some() {
            stream.device().require_fp8()?;
        }
        let tiles = routing.map(|routing| &routing.tiles);
        let blocks = [(self.height() * cols / RUN).div_ceil(RUNS * 256), tiles.map_or(1, Tensor::rows)];
        let tables = groups.as_ref().map_or(0, Tensor::rows);
        let args: [&dyn Argument; _] = [
            words,
            &words.cols(),
            &groups.as_ref(),
            &tables,
            &self.height(),
            cols,
            &format.group(*cols),
            &tiles,
            &scales,
            out,
        ];
        // SAFETY: the shapes were validated, the tiles name no other expert, and the kernel clamps what the rows name.
        unsafe {
            stream.launch(
                &module(*format, scales.is_some()),
                "dequantise",
                Grid { blocks, threads: 256, shared: 0 },
                &args,
            )
        }
    }
}

fn noise(harness: &Harness, format: FourBit, rows: usize, cols: usize) -> Result<Packed> {
    let width = format.words(cols);
    let mut words = vec![0; rows * width];
    for (row, seed) in words.chunks_mut(width).zip(0..) {
        format.pack_noise(row, cols, seed, 1.0);
        row[width - 1] += u32::from(format.is_reordered()) * (seed % 2) as u32;
    }
    let table: Vec<_> =
        (0..2 * cols).map(|at| (super::mix(at as u64) as usize % (cols / format.group(cols))) as u32).collect();
    let groups = format.is_reordered().then(|| harness.stream.tensor(2, cols, &table)).transpose()?;
    Ok(Packed::new(format, cols, harness.stream.tensor(rows, width, &words)?, groups))
}

/// With `experts`, 300 tokens each choose the same two. FP8 values are checked through a product that takes them.
fn case(format: FourBit, [rows, cols]: [usize; 2], experts: Option<usize>, is_fp8: bool) -> Case {
    let options = [(experts.is_some(), ", routed"), (is_fp8, ", fp8")].map(|(is, word)| if is { word } else { "" });
    Case::new(format!("dequantise {format:?} {rows} x {cols}{}", options.concat()), ROUNDED, move |harness| {
        let stream = &harness.stream;
        let packed = &noise(harness, format, rows, cols)?;
        let routing = experts.map(|experts| {
            let routing = Routing::room(&harness.arena, 300, experts, 2)?;
            let logits: Vec<_> = (0..300 * experts).map(|at| (at % experts * 3 % experts) as f32).collect();
            let logits = &stream.tensor(300, experts, &logits)?;
            stream.run(Route::new(Router::softmax(experts, 2), logits, &routing)).map(|()| routing)
        });
        let routing = routing.transpose()?;
        let out = harness.random_as(rows, cols, stream.dtype(), 1.0)?;
        if !is_fp8 {
            return harness.measure(Dequantise::new(packed, &out).routed(routing.as_ref())).map(|()| vec![out]);
        }
        let b = &harness.quantised(&out, false, Fp8::E4m3, false)?;
        harness.measure(Dequantise::to_fp8(packed, b).routed(routing.as_ref()))?;
        let a = &harness.quantised(&harness.random(5, cols)?, false, Fp8::E4m3, false)?;
        let out = harness.output(5, rows)?;
        stream.run(ScaledMatmul { a, b, fast: false, add: None, out: &out }).map(|()| vec![out])
    })
}

pub(super) fn suite() -> Suite {
    let integers = |group, is_reordered| FourBit::Int4 { group, is_reordered };
    let formats = [FourBit::Nvfp4, FourBit::Mxfp4, integers(Some(32), false), integers(Some(32), true)];
    let forms = || formats.into_iter().flat_map(|format| [(format, false), (format, true)]);
    let mut checks: Vec<_> = forms().map(|(format, is_fp8)| case(format, [112, 2 * 96], None, is_fp8)).collect();
    checks.extend([
        case(integers(None, false), [3, 4112], None, false),
        case(FourBit::Mxfp4, [7 * 48, 96], Some(7), false),
        case(FourBit::Nvfp4, [7 * 48, 48], Some(7), true),
    ]);
    Suite {
        checks,
        benches: forms().map(|(format, is_fp8)| case(format, [34_816, 5120], None, is_fp8)).collect(),
        modules: forms().map(|(format, is_fp8)| module(format, is_fp8)).collect(),
    }
}
