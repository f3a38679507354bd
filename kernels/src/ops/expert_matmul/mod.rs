//! Grouped products: each slot of a routing times its expert's matrix. An expert that has no slot is never read.

mod cases;
mod cuda;

use rayon::prelude::*;

pub(super) use cases::suite;

use super::{Activation, Fp8, Quantised, Routing};
use crate::cpu::{self, Strided};
use crate::{Dtype, Op, OpCost, Operands, Result, Stream, Tensor};

/// The share of a plain product's rate that it reaches, in the device's type and in FP8.
const EFFICIENCY: [f64; 2] = [0.75, 0.6];

/// A factor of a product: plain values, or E4M3 ones with a scale per row.
#[derive(Clone, Copy)]
pub struct Factor<'a> {
    pub(super) values: &'a Tensor,
    pub(super) scales: Option<&'a Tensor>,
}

impl<'a> From<&'a Tensor> for Factor<'a> {
    fn from(values: &'a Tensor) -> Self {
        Self { values, scales: None }
    }
}

impl<'a> From<&'a Quantised> for Factor<'a> {
    fn from(matrix: &'a Quantised) -> Self {
        Self { values: &matrix.values, scales: Some(&matrix.scales) }
    }
}

impl Factor<'_> {
    fn scale(&self, row: usize) -> f32 {
        self.scales.map_or(1.0, |scales| scales.row(0)[row])
    }
}

/// One of the two products of an expert layer. A slot's result does not depend on the others.
#[derive(Clone, Copy)]
pub struct ExpertMatmul<'a> {
    x: Factor<'a>,
    weights: Factor<'a>,
    bias: Option<&'a Tensor>,
    /// Set for the first product, whose input has a row per token.
    activation: Option<Activation>,
    routing: &'a Routing,
    out: &'a Tensor,
}

impl<'a> ExpertMatmul<'a> {
    /// `out[slot] = activation(x[token] gateᵀ, x[token] upᵀ)`. `weights` has each expert's gate, and then its `up`.
    pub fn gate_up(
        x: Factor<'a>,
        weights: Factor<'a>,
        activation: Activation,
        routing: &'a Routing,
        out: &'a Tensor,
    ) -> Self {
        Self { activation: Some(activation), ..Self::down(x, weights, routing, out) }
    }

    /// `out[slot] = x[slot] downᵀ`. `weights` has the experts' matrices one below the other.
    pub fn down(x: Factor<'a>, weights: Factor<'a>, routing: &'a Routing, out: &'a Tensor) -> Self {
        Self { x, weights, bias: None, activation: None, routing, out }
    }

    /// Sets the bias: one f32 row with a value for each row of the weights.
    pub fn biased(self, bias: Option<&'a Tensor>) -> Self {
        Self { bias, ..self }
    }

    /// The rows of one expert's matrix.
    fn height(&self) -> usize {
        self.out.cols() * if self.activation.is_some() { 2 } else { 1 }
    }

    fn multiply_tile(&self, expert: usize, slots: std::ops::Range<usize>) {
        let Self { x, weights, bias, activation, routing, out } = *self;
        let height = self.height();
        let inputs = x.values.cols();
        let row_of = |slot| if activation.is_some() { routing.tokens.row::<u32>(slot)[0] as usize } else { slot };
        let mut left: Vec<f32> = slots.clone().flat_map(|slot| x.values.row(row_of(slot))).copied().collect();
        let mut products = vec![0.0; slots.len() * height];
        let right = Strided::of(weights.values).part(expert * height..(expert + 1) * height, 0..inputs).transposed();
        let into = Strided::of_slice(&mut products, height);
        // SAFETY: all three are alive, and `products` is this call's own.
        unsafe { cpu::multiply(into, false, Strided::of_slice(&mut left, inputs), right, gemm::Parallelism::None) };
        for (slot, products) in slots.zip(products.chunks_mut(height)) {
            let scale = x.scale(row_of(slot));
            for (product, row) in products.iter_mut().zip(expert * height..) {
                *product = *product * scale * weights.scale(row) + bias.map_or(0.0, |bias| bias.row(0)[row]);
            }
            // SAFETY: a slot lies in one tile, which is this task's alone.
            let out = unsafe { out.row_mut::<f32>(slot) };
            let (gate, up) = products.split_at(out.len());
            match activation {
                Some(of) => out.iter_mut().enumerate().for_each(|(i, out)| *out = of.apply(gate[i], up[i])),
                None => out.copy_from_slice(products),
            }
        }
    }
}

impl Op for ExpertMatmul<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        let Self { x, weights, bias, activation, routing, out } = *self;
        let rows = if activation.is_some() { routing.shape().0 } else { routing.slot_count() };
        let height = routing.experts() * self.height();
        let is_fp8 = x.scales.is_some() || weights.scales.is_some();
        for (name, factor, rows) in [("the experts' input", x, rows), ("the experts' weights", weights, height)] {
            factor.values.expect(name, rows, x.values.cols(), if is_fp8 { Fp8::E4m3.dtype(dtype) } else { dtype })?;
            if is_fp8 {
                factor.scales.unwrap_or(factor.values).expect("the FP8 scales", 1, rows, Dtype::F32)?;
            }
        }
        bias.map_or(Ok(()), |bias| bias.expect("the experts' bias", 1, height, Dtype::F32))?;
        out.expect("the experts' output", routing.slot_count(), out.cols(), dtype)
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default()
            .read("x", self.x.values)
            .read("x.scales", self.x.scales)
            .read("weights", self.weights.values)
            .read("weights.scales", self.weights.scales)
            .read("bias", self.bias)
            .read("tokens", &self.routing.tokens)
            .read("tiles", &self.routing.tiles)
            .write("out", self.out)
    }

    fn cost(&self) -> OpCost {
        let weights = (self.weights.values.bytes() as f64 * self.routing.chosen_share()) as usize;
        let is_fp8 = self.x.scales.is_some();
        let flops = 2 * self.out.rows() * self.height() * self.x.values.cols();
        let cost = OpCost::moving(weights + self.x.values.bytes() + self.out.bytes());
        OpCost { is_fp8, ..cost.multiplying(flops, EFFICIENCY[usize::from(is_fp8)]) }
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        let tiles = &self.routing.tiles;
        stream.threads(|| {
            let all =
                (0..tiles.rows()).into_par_iter().map(|tile| [0, 1, 2].map(|i| tiles.row::<u32>(tile)[i] as usize));
            all.filter(|[_, _, count]| *count > 0)
                .for_each(|[expert, first, count]| self.multiply_tile(expert, first..first + count));
        })
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        cuda::run(self, stream)
    }
}
