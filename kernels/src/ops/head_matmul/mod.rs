//! Products with a matrix for each head, by which latent attention decodes without expanding its KV cache.

use rayon::prelude::*;

use crate::cpu::{self, Strided};
use crate::cuda::{Argument, Grid, Module};
use crate::harness::{Case, ROUNDED, Suite};
use crate::{Dtype, Op, OpCost, Operands, Result, Stream, Tensor};

/// The share of a plain product's rate that it reaches.
const EFFICIENCY: f64 = 0.25;

/// `x` and `out` have a row for each head of each token, and `weights` has the heads' matrices one below the other.
#[derive(Clone, Copy)]
pub struct HeadMatmul<'a> {
    x: &'a Tensor,
    weights: &'a Tensor,
    heads: usize,
    is_transposed: bool,
    out: &'a Tensor,
}

fn module(inputs: usize, is_transposed: bool) -> Module {
    let source = concat!(include_str!("../../cuda/tiles.cuh"), include_str!("head_matmul.cu"));
    let module = Module::new("head_matmul", source).define("WGMMA", 0);
    module.define("INPUTS", inputs).define("TRANSPOSED", is_transposed.into())
}

impl<'a> HeadMatmul<'a> {
    /// `out = x W`.
    pub fn new(x: &'a Tensor, weights: &'a Tensor, heads: usize, out: &'a Tensor) -> Self {
        Self { x, weights, heads, is_transposed: false, out }
    }

    /// `out = x Wᵀ`.
    pub fn transposed(self) -> Self {
        Self { is_transposed: true, ..self }
    }

    /// The shape of one head's matrix.
    fn shape(&self) -> (usize, usize) {
        if self.is_transposed { (self.out.cols(), self.x.cols()) } else { (self.x.cols(), self.out.cols()) }
    }
}

impl Op for HeadMatmul<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        let Self { x, weights, heads, out, .. } = *self;
        let (height, width) = self.shape();
        x.expect("the heads", x.rows().next_multiple_of(heads), x.cols(), dtype)?;
        weights.expect("the heads' matrices", heads * height, width, dtype)?;
        out.expect("the heads' products", x.rows(), out.cols(), dtype)
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default().read("x", self.x).read("weights", self.weights).write("out", self.out)
    }

    fn cost(&self) -> OpCost {
        OpCost::moving(self.operands().bytes()).multiplying(2 * self.x.count() * self.out.cols(), EFFICIENCY)
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        let Self { x, weights, heads, is_transposed, out } = *self;
        let (height, width) = self.shape();
        stream.threads(|| {
            (0..heads).into_par_iter().for_each(|head| {
                let matrix = Strided::of(weights).part(head * height..(head + 1) * height, 0..width);
                let matrix = if is_transposed { matrix.transposed() } else { matrix };
                let [x, out] = [x, out].map(|tensor| Strided::of(tensor).every(heads, head));
                // SAFETY: the tensors are alive, and this head's rows belong to this task alone.
                unsafe { cpu::multiply(out, false, x, matrix, gemm::Parallelism::None) };
            })
        })
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        let Self { x, weights, heads, is_transposed, out } = *self;
        for size in [x.cols(), out.cols()] {
            super::require_head("a head or a latent of latent attention", size, &[64, 128, 192, 256, 512])?;
        }
        let tokens = x.rows() / heads;
        let grid = Grid { blocks: [tokens.div_ceil(64), heads * out.cols() / 64], threads: 128, shared: 32 << 10 };
        let args: [&dyn Argument; _] = [x, weights, &heads, &tokens, &out.cols(), out];
        // SAFETY: the shapes were validated, and the module is compiled for the inputs' width.
        unsafe { stream.launch(&module(x.cols(), is_transposed), "multiply", grid, &args) }
    }
}

fn case(tokens: usize, heads: usize, head_dim: usize) -> Case {
    Case::new(format!("head matmul {tokens} x {heads} heads of {head_dim}"), ROUNDED, move |harness| {
        let weights = &harness.random(heads * head_dim, 512)?;
        let latent = harness.output(tokens * heads, 512)?;
        let out = harness.output(tokens * heads, head_dim)?;
        harness.stream.run(HeadMatmul::new(&harness.random(tokens * heads, head_dim)?, weights, heads, &latent))?;
        harness.stream.run(HeadMatmul::new(&latent, weights, heads, &out).transposed())?;
        Ok(vec![latent, out])
    })
}

pub(super) fn suite() -> Suite {
    Suite {
        checks: vec![case(70, 3, 192), case(1, 5, 128)],
        benches: vec![],
        modules: vec![module(128, false), module(512, true)],
    }
}
