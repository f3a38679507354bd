//! What comes before the gated delta rule, in one pass: the causal convolution, SiLU and the L2 norms.

use crate::cuda::{Grid, Module};
use crate::harness::{Case, ROUNDED, Suite};
use crate::{Dtype, Op, Operands, Result, Stream, Tensor, cpu};

const THREADS: usize = 128;
/// Tokens per thread.
const RUN: usize = 32;

/// Convolves each channel over its row's last four tokens and applies SiLU. Query and key heads then get length 1,
/// and queries a further `key_dim^-0.5`.
#[derive(Clone, Copy)]
pub struct DeltaConv<'a> {
    /// All queries, all keys, then all values.
    pub x: &'a Tensor,
    /// Four f32 taps per channel, the last for the current token.
    pub taps: &'a Tensor,
    /// Each token's position in its row, where the convolution restarts at 0.
    pub positions: &'a Tensor,
    /// Query heads, and key heads as many.
    pub key_heads: usize,
    /// Dimensions in each.
    pub key_dim: usize,
    /// Like `x`.
    pub out: &'a Tensor,
}

fn module(key_dim: usize) -> Module {
    let module = Module::new("delta_conv", include_str!("delta_conv.cu"));
    module.define("KEY_DIM", key_dim).define("THREADS", THREADS).define("RUN", RUN)
}

impl Op for DeltaConv<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        let x = self.x;
        x.expect("the convolution's input", x.rows(), x.cols().max(2 * self.key_heads * self.key_dim), dtype)?;
        self.taps.expect("the convolution's taps", x.cols(), 4, Dtype::F32)?;
        self.positions.expect("the positions", x.rows(), 1, Dtype::U32)?;
        self.out.expect_like("the convolution's output", x)
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default()
            .read("x", self.x)
            .read("taps", self.taps)
            .read("positions", self.positions)
            .write("out", self.out)
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        let Self { x, taps, positions, key_heads, key_dim, out } = *self;
        stream.threads(|| {
            let by_age = [3, 2, 1, 0].map(|tap| (0..x.cols()).map(|c| taps.row::<f32>(c)[tap]).collect::<Vec<_>>());
            cpu::for_rows(out, |token, out: &mut [f32]| {
                out.fill(0.0);
                for (age, taps) in by_age.iter().enumerate().take(positions.row::<u32>(token)[0] as usize + 1) {
                    out.iter_mut()
                        .zip(taps.iter().zip(x.row::<f32>(token - age)))
                        .for_each(|(out, (w, x))| *out += w * x);
                }
                out.iter_mut().for_each(|y| *y *= cpu::sigmoid(*y));
                for (index, head) in out.chunks_mut(key_dim).take(2 * key_heads).enumerate() {
                    let squares = (cpu::dot(head, head) + 1e-6) * if index < key_heads { key_dim as f32 } else { 1.0 };
                    let scale = squares.sqrt().recip();
                    head.iter_mut().for_each(|y| *y *= scale);
                }
            });
        })
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        let Self { x, taps, positions, key_heads, key_dim, out } = *self;
        super::require_head("linear_key_head_dim", key_dim, &[64, 128])?;
        super::require_vectors(x.cols())?;
        let grid =
            Grid { blocks: [x.rows().div_ceil(RUN), x.cols().div_ceil(THREADS * 8)], threads: THREADS, shared: 0 };
        let args: [&dyn crate::cuda::Argument; _] =
            [x, taps, positions, out, &x.rows(), &x.cols(), &(key_heads * key_dim)];
        // SAFETY: the shapes were validated, and the kernel clamps every token and channel that it reads.
        unsafe { stream.launch(&module(key_dim), "convolve", grid, &args) }
    }
}

fn case(lengths: &'static [usize], key_heads: usize, key_dim: usize, channels: usize) -> Case {
    Case::new(format!("delta_conv {lengths:?} x {channels}"), ROUNDED, move |harness| {
        let positions = &harness.column(lengths.iter().flat_map(|&length| 0..length))?;
        let x = &harness.random(positions.rows(), channels)?;
        let out = &harness.output(positions.rows(), channels)?;
        let taps = &harness.random_as(channels, 4, Dtype::F32, 0.5)?;
        harness.measure(DeltaConv { x, taps, positions, key_heads, key_dim, out })?;
        Ok(out.split([key_heads * key_dim, key_heads * key_dim, channels - 2 * key_heads * key_dim]).into())
    })
}

pub(super) fn suite() -> Suite {
    Suite {
        checks: vec![case(&[1, 2, 28, 35, 30, 9], 2, 128, 1280), case(&[21], 1, 64, 192)],
        benches: vec![case(&[4096], 16, 128, 10240)],
        modules: vec![module(128)],
    }
}
