//! The per-head norm and the rotary position embedding (RoPE) of queries and keys, in one pass.

use super::rms_norm::normalise_backward;
use super::scaled_matmul::TakesScales;
use super::{ProductScales, WithScales};
use crate::cuda::{Argument, Grid, Module};
use crate::harness::{Case, Harness, PRECISE, ROUNDED, Suite};
use crate::{Dtype, Error, Op, Operands, Result, Stream, Tensor, cpu};

const THREADS: usize = 128;

/// The cosines and sines of a micro-batch's positions, in f32 whatever the precision. All layers share them.
#[derive(Clone, Copy)]
pub struct RotaryTable<'a> {
    /// One column.
    pub positions: &'a Tensor,
    /// One f32 row: the angle per position of each pair of dimensions.
    pub frequencies: &'a Tensor,
    /// Multiplies cosine and sine, as YaRN does.
    pub scale: f32,
    /// Per position the cosines, then the sines.
    pub out: &'a Tensor,
}

/// In place or not, norms each head and rotates its first `r` dimensions, pairing `d` with `d + r/2`.
#[derive(Clone, Copy)]
pub struct Rotary<'a> {
    /// Heads side by side.
    pub x: &'a Tensor,
    /// Dimensions in a head.
    pub head_dim: usize,
    /// The norm's f32 weight; without it there is no norm.
    pub weight: Option<&'a Tensor>,
    /// The norm's `eps`.
    pub eps: f32,
    /// From [`RotaryTable`], `r` wide. With no columns, only the norm is left.
    pub angles: &'a Tensor,
    /// Like `x`, or `x` itself.
    pub out: &'a Tensor,
}

/// The gradients of a [`Rotary`] that has a norm.
#[derive(Clone, Copy)]
pub struct RotaryBackward<'a> {
    /// The forward pass's input.
    pub x: &'a Tensor,
    /// Its norm's weight, as wide as a head.
    pub weight: &'a Tensor,
    /// Its `eps`.
    pub eps: f32,
    /// Its angles.
    pub angles: &'a Tensor,
    /// The gradient of its output, which becomes that of `x`.
    pub gradient: &'a Tensor,
    /// The weight's gradient is added to this f32 row.
    pub d_weight: &'a Tensor,
}

fn table_module(rotary: usize) -> Module {
    Module::new("rope", concat!(include_str!("rotation.cuh"), include_str!("rope.cu"))).define("ROTARY", rotary)
}

fn module(head_dim: usize, rotary: usize, has_scales: bool) -> Result<Module> {
    super::require_head("head_dim", head_dim, &[64, 128, 256])?;
    super::require_head("the rotary part of a head", rotary, &[16, 32, 64, 128, 256])?;
    Ok(table_module(rotary).define("HEAD", head_dim).define("THREADS", THREADS).define("SCALED", has_scales.into()))
}

/// The usual sizes have a kernel of their own, which keeps a token's angles in registers.
fn forward_module(head_dim: usize, rotary: usize, has_scales: bool) -> Result<Module> {
    module(head_dim, rotary, has_scales).or_else(|refusal| {
        let any = Module::new("rope of any head", include_str!("any_head.cu")).define("THREADS", THREADS);
        let fits = head_dim.is_multiple_of(8) && rotary.is_multiple_of(16);
        fits.then(|| any.define("HEAD", head_dim).define("ROTARY", rotary).define("SCALED", has_scales.into()))
            .ok_or(refusal)
    })
}

/// Rotates a head by its angles, or back with a `direction` of -1.
#[inline(always)]
fn rotate(head: &mut [f32], angles: &[f32], direction: f32) {
    let (cosines, sines) = angles.split_at(angles.len() / 2);
    let (low, high) = head.split_at_mut(cosines.len());
    for ((low, high), (cosine, sine)) in low.iter_mut().zip(high).zip(cosines.iter().zip(sines)) {
        let sine = sine * direction;
        (*low, *high) = (*low * cosine - *high * sine, *high * cosine + *low * sine);
    }
}

impl Op for RotaryTable<'_> {
    fn validate(&self, _: Dtype) -> Result<()> {
        self.positions.expect("the positions", self.out.rows(), 1, Dtype::U32)?;
        self.frequencies.expect("the RoPE frequencies", 1, self.frequencies.cols(), Dtype::F32)?;
        self.out.expect("the RoPE table", self.out.rows(), 2 * self.frequencies.cols(), Dtype::F32)
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default()
            .read("positions", self.positions)
            .read("frequencies", self.frequencies)
            .write("out", self.out)
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        stream.threads(|| {
            cpu::for_rows(self.out, |i, out: &mut [f32]| {
                let position = self.positions.row::<u32>(i)[0] as f32;
                for (pair, frequency) in self.frequencies.row::<f32>(0).iter().enumerate() {
                    let (sine, cosine) = (position * frequency).sin_cos();
                    (out[pair], out[pair + out.len() / 2]) = (cosine * self.scale, sine * self.scale);
                }
            });
        })
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        let Self { positions, frequencies, scale, out } = *self;
        let grid = super::spread(out.count() / 2);
        // SAFETY: the shapes were validated, and the module is compiled for their width.
        unsafe {
            stream.launch(&table_module(out.cols()), "table", grid, &[positions, frequencies, &scale, out, &out.rows()])
        }
    }
}

impl Op for Rotary<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        let Self { x, head_dim, weight, angles, out, .. } = *self;
        if angles.cols() > head_dim {
            return Err(Error::Unsupported(format!(
                "a head of {head_dim} has no {} dimensions to rotate",
                angles.cols()
            )));
        }
        x.expect("RoPE's input", x.rows(), x.cols().next_multiple_of(head_dim), dtype)?;
        weight.map_or(Ok(()), |weight| weight.expect("a head's norm", 1, head_dim, Dtype::F32))?;
        angles.expect("the RoPE table", x.rows(), angles.cols(), Dtype::F32)?;
        out.expect_like("RoPE's output", x)
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default()
            .read("x", self.x)
            .read("weight", self.weight)
            .read("angles", self.angles)
            .write_over("out", self.out, "x")
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        let Self { x, head_dim, weight, eps, angles, out } = *self;
        let in_place = x.address() == out.address();
        stream.threads(|| {
            cpu::for_rows(out, |i, out: &mut [f32]| {
                if !in_place {
                    out.copy_from_slice(x.row(i));
                }
                for head in out.chunks_mut(head_dim) {
                    if let Some(weight) = weight {
                        let scale = cpu::inverse_rms(head, eps);
                        head.iter_mut().zip(weight.row::<f32>(0)).for_each(|(x, weight)| *x = *x * scale * weight);
                    }
                    rotate(head, angles.row(i), 1.0);
                }
            });
        })
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        self.launch(None, stream)
    }
}

impl Rotary<'_> {
    fn launch(&self, scales: Option<&ProductScales>, stream: &Stream) -> Result<()> {
        let Self { x, head_dim, weight, eps, angles, out } = *self;
        let module = forward_module(head_dim, angles.cols(), scales.is_some())?;
        let [of_rows, of_cols] = &ProductScales::arguments(scales);
        let args: [&dyn Argument; _] = [x, &weight, angles, out, &(x.cols() / head_dim), &eps, of_rows, of_cols];
        // SAFETY: the shapes were validated, and the module is compiled for them.
        unsafe { stream.launch(&module, "forward", Grid::line(x.rows(), THREADS), &args) }
    }
}

impl TakesScales<1> for Rotary<'_> {
    fn products(&self) -> [&Tensor; 1] {
        [self.x]
    }

    fn launch_with(&self, [scales]: [&ProductScales; 1], stream: &Stream) -> Result<()> {
        self.launch(Some(scales), stream)
    }
}

impl Op for RotaryBackward<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        let Self { x, weight, eps, angles, gradient, d_weight } = *self;
        Rotary { x, head_dim: weight.cols(), weight: Some(weight), eps, angles, out: gradient }.validate(dtype)?;
        d_weight.expect_like("the gradient of a head's norm", weight)
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default()
            .read("x", self.x)
            .read("weight", self.weight)
            .read("angles", self.angles)
            .update("gradient", self.gradient)
            .update("d_weight", self.d_weight)
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        let Self { x, weight, eps, angles, gradient, d_weight } = *self;
        stream.threads(|| {
            cpu::for_rows_summing(gradient, d_weight, |i, gradient, d_weight| {
                for (gradient, x) in gradient.chunks_mut(weight.cols()).zip(x.row::<f32>(i).chunks(weight.cols())) {
                    rotate(gradient, angles.row(i), -1.0);
                    let d_normed = gradient.to_vec();
                    gradient.fill(0.0);
                    normalise_backward(x, weight.row(0), eps, &d_normed, gradient, d_weight);
                }
            });
        })
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        self.launch(None, stream)
    }
}

impl RotaryBackward<'_> {
    fn launch(&self, scales: Option<&ProductScales>, stream: &Stream) -> Result<()> {
        let Self { x, weight, eps, angles, gradient, d_weight } = *self;
        let module = module(weight.cols(), angles.cols(), scales.is_some())?;
        let heads = x.cols() / weight.cols();
        let [of_rows, of_cols] = &ProductScales::arguments(scales);
        let args: [&dyn Argument; _] =
            [x, weight, angles, gradient, d_weight, &x.rows(), &heads, &eps, of_rows, of_cols];
        // SAFETY: the shapes were validated, and the module is compiled for them.
        unsafe { stream.launch(&module, "backward", super::resident(stream, x.rows(), 8, THREADS), &args) }
    }
}

impl TakesScales<1> for RotaryBackward<'_> {
    fn products(&self) -> [&Tensor; 1] {
        [self.x]
    }

    fn launch_with(&self, [scales]: [&ProductScales; 1], stream: &Stream) -> Result<()> {
        self.launch(Some(scales), stream)
    }
}

/// The angles of positions around 32,000, where bf16 could not tell neighbours apart.
pub(super) fn far_angles(harness: &Harness, rows: usize, rotary: usize) -> Result<Tensor> {
    let frequencies: Vec<_> = (0..rotary / 2).map(|pair| 1e6f32.powf(-2.0 * pair as f32 / rotary as f32)).collect();
    let frequencies = harness.stream.tensor(1, rotary / 2, &frequencies)?;
    let out = harness.output_as(rows, rotary, Dtype::F32)?;
    let positions = harness.column(31_990..31_990 + rows)?;
    harness.stream.run(RotaryTable { positions: &positions, frequencies: &frequencies, scale: 1.1, out: &out })?;
    Ok(out)
}

fn forward_case(rows: usize, heads: usize, head_dim: usize, rotary: usize, normed: bool) -> Case {
    let kernel = if module(head_dim, rotary, false).is_ok() { "rotary (RoPE)" } else { "RoPE of any head" };
    Case::new(format!("{kernel} {rows} x {heads} heads, {rotary} of {head_dim}"), ROUNDED, move |harness| {
        let x = &harness.random(rows, heads * head_dim)?;
        let angles = &far_angles(harness, rows, rotary)?;
        let weight = harness.random_as(1, head_dim, Dtype::F32, 2.0)?;
        let out = &if normed { harness.output(rows, x.cols())? } else { x.clone() };
        let op = Rotary { x, head_dim, weight: normed.then_some(&weight), eps: 0.1, angles, out };
        harness.measure(op)?;
        let product = &harness.random(rows, x.cols())?;
        let scales = &harness.product_scales(product)?;
        harness.stream.run(WithScales::new(Rotary { x: product, out: product, ..op }, [scales]))?;
        Ok(vec![out.clone(), product.clone()])
    })
}

fn backward_case(rows: usize, heads: usize, head_dim: usize) -> Case {
    Case::new(format!("rotary (RoPE) backward {rows} x {heads} heads of {head_dim}"), ROUNDED, move |harness| {
        let x = &harness.random(rows, heads * head_dim)?;
        let gradient = &harness.random(rows, heads * head_dim)?;
        let weight = &harness.random_as(1, head_dim, Dtype::F32, 1.0)?;
        let d_weight = &harness.random_as(1, head_dim, Dtype::F32, 9.0)?;
        let op =
            RotaryBackward { x, weight, eps: 0.1, angles: &far_angles(harness, rows, head_dim)?, gradient, d_weight };
        harness.measure(op)?;
        let scaled = &harness.random(rows, x.cols())?;
        let d_scaled = &harness.random_as(1, head_dim, Dtype::F32, 9.0)?;
        let op = RotaryBackward { gradient: scaled, d_weight: d_scaled, ..op };
        harness.stream.run(WithScales::new(op, [&harness.product_scales(x)?]))?;
        Ok([gradient, d_weight, scaled, d_scaled].map(Clone::clone).into())
    })
}

pub(super) fn suite() -> Suite {
    Suite {
        checks: vec![
            Case::new("rotary (RoPE) angles at position 32,000", PRECISE, |harness| {
                Ok(vec![far_angles(harness, 20, 128)?])
            }),
            forward_case(20, 9, 64, 64, false),
            forward_case(20, 11, 128, 128, true),
            forward_case(20, 5, 256, 64, true),
            forward_case(20, 11, 512, 512, true),
            forward_case(20, 9, 192, 64, false),
            Case::new("RoPE of any head with a norm alone", ROUNDED, |harness| {
                let x = &harness.random(20, 3 * 256)?;
                let weight = Some(&harness.random_as(1, 256, Dtype::F32, 2.0)?);
                let angles = &far_angles(harness, 20, 64)?.slice_cols(0..0);
                harness.measure(Rotary { x, head_dim: 256, weight, eps: 0.1, angles, out: x }).map(|()| vec![x.clone()])
            }),
            backward_case(1200, 3, 64),
            backward_case(20, 11, 128),
        ],
        benches: vec![forward_case(8192, 32, 128, 128, true), backward_case(8192, 32, 128)],
        modules: [(64, 64), (128, 128), (256, 64), (512, 512), (256, 0)]
            .into_iter()
            .flat_map(|(head, rotary)| [false, true].map(|has_scales| forward_module(head, rotary, has_scales)))
            .flatten()
            .collect(),
    }
}
