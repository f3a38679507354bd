//! Attention for decoding: a few new tokens of each row, over that row's part of the KV cache.

mod cases;
mod cpu;
mod fused;

pub(super) use cases::suite;
pub use fused::FusedDecodeAttention;

use super::attention::{WIDEST_SLICE, require_heads};
use super::{KvTable, Runs};
use crate::cuda::{Argument, Grid, Module};
use crate::{Dtype, Op, OpCost, Operands, Result, Stream, Tensor};

/// With few rows, their keys are shared out over this many warps in all, so that the whole GPU reads.
const WARPS_WANTED: usize = 1024;
const MOST_SPLITS: usize = 32;

/// Like [`FlashAttention`](super::FlashAttention), where the KV cache already holds the runs' own keys and values.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct DecodeAttention<'a> {
    /// A row per token of the runs, heads side by side.
    pub q: &'a Tensor,
    /// The KV cache's keys.
    pub k: &'a Tensor,
    /// Its values: as many heads, which may be narrower.
    pub v: &'a Tensor,
    /// Dimensions in a head of `q` and `k`.
    pub head_dim: usize,
    /// What multiplies the scores.
    pub scale: f32,
    /// The rows, which cover the tokens.
    pub runs: &'a Runs,
    /// A token sees no further back than this, itself included.
    pub window: Option<usize>,
    /// Whether a token sees its run only up to itself.
    pub causal: bool,
    /// Like `out`; its sigmoid multiplies the result.
    pub gate: Option<&'a Tensor>,
    /// One f32 row: for each head a further logit of the softmax, which has no value.
    pub sinks: Option<&'a Tensor>,
    /// Working memory: f32, a row per token of [`DecodeAttention::working_width`].
    pub partials: &'a Tensor,
    /// A row per token.
    pub out: &'a Tensor,
    /// Those of a [`KvTable`] in FP8, whose layout `k` and `v` then have.
    scales: Option<&'a Tensor>,
}

fn splits(runs: &Runs, heads: usize, kv_heads: usize) -> usize {
    let warps = runs.count() * kv_heads * (heads / kv_heads).div_ceil(16);
    (WARPS_WANTED / warps.max(1)).clamp(1, MOST_SPLITS)
}

/// The keys of one round, which with their values must fit the shared memory of any GPU.
fn step(head_dim: usize) -> usize {
    if head_dim > 256 { 16 } else { 32 }
}

fn module(head_dim: usize, value_dim: usize, group: usize) -> Module {
    let source = concat!(
        include_str!("../../cuda/tiles.cuh"),
        include_str!("../runs.cuh"),
        include_str!("results.cuh"),
        include_str!("join.cu"),
        include_str!("decode_attention.cu")
    );
    Module::new("decode attention", source)
        .define("HEAD", head_dim)
        .define("VALUE", value_dim)
        .define("SLICE", value_dim.min(WIDEST_SLICE))
        .define("STEP", step(head_dim))
        .define("GROUP", group)
        .define("WGMMA", 0)
}

fn fp8_module(head_dim: usize, group: usize) -> Module {
    let source = concat!(
        include_str!("../runs.cuh"),
        include_str!("results.cuh"),
        include_str!("join.cu"),
        include_str!("fp8.cuh"),
        include_str!("fp8.cu")
    );
    Module::new("decode attention in FP8", source)
        .define("HEAD", head_dim)
        .define("VALUE", head_dim)
        .define("GROUP", group)
}

impl<'a> DecodeAttention<'a> {
    /// Causal attention with the scale `head_dim^-0.5`, no window and no gate.
    pub fn new(
        [q, k, v]: [&'a Tensor; 3],
        head_dim: usize,
        runs: &'a Runs,
        partials: &'a Tensor,
        out: &'a Tensor,
    ) -> Self {
        let scale = (head_dim as f32).sqrt().recip();
        Self {
            q,
            k,
            v,
            head_dim,
            scale,
            runs,
            window: None,
            causal: true,
            gate: None,
            sinks: None,
            partials,
            out,
            scales: None,
        }
    }

    /// The same over a table in either precision.
    pub fn over(q: &'a Tensor, table: &'a KvTable, runs: &'a Runs, partials: &'a Tensor, out: &'a Tensor) -> Self {
        Self {
            scales: table.scales.as_ref(),
            ..Self::new([q, &table.k, &table.v], table.head_dim, runs, partials, out)
        }
    }

    /// Sets the scale.
    pub fn scaled(self, scale: f32) -> Self {
        Self { scale, ..self }
    }

    /// Sets what a token sees.
    pub fn masked(self, window: Option<usize>, causal: bool) -> Self {
        Self { window, causal, ..self }
    }

    /// Sets the gate.
    pub fn gated(self, gate: Option<&'a Tensor>) -> Self {
        Self { gate, ..self }
    }

    /// Sets the sinks.
    pub fn with_sinks(self, sinks: Option<&'a Tensor>) -> Self {
        Self { sinks, ..self }
    }

    /// The width of the working memory for these runs and heads.
    pub fn working_width(runs: &Runs, heads: usize, kv_heads: usize, value_dim: usize) -> usize {
        heads * splits(runs, heads, kv_heads) * (value_dim + 2)
    }

    fn value_dim(&self) -> usize {
        self.v.cols() / (self.k.cols() / self.head_dim)
    }

    fn kv_heads(&self) -> usize {
        self.scales.map_or(self.k.cols() / self.head_dim, Tensor::rows)
    }

    fn cached_tokens(&self) -> usize {
        self.scales.map_or(self.k.rows(), |scales| scales.cols() / 2)
    }

    /// The query heads of each key head.
    fn group(&self) -> usize {
        self.q.cols() / self.head_dim / self.kv_heads()
    }

    /// The window as a kernel takes it.
    fn reach(&self) -> usize {
        self.window.unwrap_or(usize::MAX).min(1 << 30)
    }

    fn splits(&self) -> usize {
        splits(self.runs, self.q.cols() / self.head_dim, self.kv_heads())
    }
}

impl Op for DecodeAttention<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        let Self { q, k, v, head_dim, runs, gate, sinks, partials, out, scales, .. } = *self;
        let cached = scales.map_or(dtype, |_| super::Fp8::E4m3.dtype(dtype));
        k.expect("the cached keys", k.rows(), k.cols().next_multiple_of(head_dim), cached)?;
        v.expect("the cached values", k.rows(), v.cols().next_multiple_of(k.cols() / head_dim), cached)?;
        q.expect("the queries", q.rows(), q.cols().next_multiple_of(self.kv_heads() * head_dim), dtype)?;
        let heads = q.cols() / head_dim;
        out.expect("attention's output", q.rows(), heads * self.value_dim(), dtype)?;
        gate.map_or(Ok(()), |gate| gate.expect_like("attention's gate", out))?;
        sinks.map_or(Ok(()), |sinks| sinks.expect("attention's sinks", 1, heads, Dtype::F32))?;
        let width = Self::working_width(runs, heads, self.kv_heads(), self.value_dim());
        partials.expect("attention's working memory", q.rows(), width, Dtype::F32)?;
        runs.expect_within([q.rows(), self.cached_tokens(), usize::MAX])
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default()
            .read("q", self.q)
            .read("k", self.k)
            .read("v", self.v)
            .read("scales", self.scales)
            .read("runs", &self.runs.table)
            .read("gate", self.gate)
            .read("sinks", self.sinks)
            .write("partials", self.partials)
            .write("out", self.out)
    }

    fn cost(&self) -> OpCost {
        let seen: usize = self.runs.lengths.iter().map(|&length| length.min(self.window.unwrap_or(length))).sum();
        let cached = self.k.bytes() + self.v.bytes() + self.scales.map_or(0, Tensor::bytes);
        let partials = if self.splits() > 1 { 2 * self.partials.bytes() } else { 0 };
        OpCost::moving(cached / self.cached_tokens().max(1) * seen + self.q.bytes() + partials + self.out.bytes())
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        stream.threads(|| self.run_on_cpu())
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        let Self { q, k, v, head_dim, scale, runs, causal, gate, sinks, partials, out, scales, .. } = *self;
        let value_dim = self.value_dim();
        require_heads(head_dim, value_dim)?;
        let splits = self.splits();
        let tokens = self.cached_tokens();
        let slice = value_dim.min(WIDEST_SLICE);
        let tiles = (runs.longest * self.group()).div_ceil(if scales.is_some() { 8 } else { 16 });
        let mut grid = Grid { blocks: [self.kv_heads() * splits, runs.count() * tiles], threads: 32, shared: 0 };
        let (module, cache): (_, &[&dyn Argument]) = if let Some(scales) = scales {
            super::require_head("a head in an FP8 KV cache", head_dim, &[64, 128, 256])?;
            (fp8_module(head_dim, self.group()), &[q, k, scales, &tokens])
        } else {
            grid.blocks[0] *= value_dim / slice;
            grid.shared = 2 * (16 * head_dim + 2 * step(head_dim) * (head_dim + slice));
            (module(head_dim, value_dim, self.group()), &[q, k, v])
        };
        let window = self.reach();
        let causal = usize::from(causal);
        let rest: [&dyn Argument; _] =
            [&runs.table, &tiles, &splits, &window, &causal, &scale, partials, &gate, &sinks, out];
        // SAFETY: the shapes were validated, and the runs against them.
        unsafe { stream.launch(&module, "attend", grid, &[cache, &rest].concat()) }?;
        if splits == 1 {
            return Ok(());
        }
        let per_head = Grid { blocks: [q.rows(), q.cols() / head_dim], threads: value_dim, shared: 0 };
        // SAFETY: as above.
        unsafe { stream.launch(&module, "join", per_head, &[partials, &splits, &gate, &sinks, out]) }
    }
}
