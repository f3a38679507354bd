//! Attention for decoding: a few new tokens of each row, over that row's part of the KV cache.

use rayon::prelude::*;

use super::attention::{WIDEST_SLICE, expect_outputs, require_heads};
use super::{Run, Runs};
use crate::cuda::{Argument, Grid, Module};
use crate::harness::{Case, ROUNDED, Suite};
use crate::{Dtype, Op, OpCost, Operands, Result, Stream, Tensor, cpu};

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
    let source =
        concat!(include_str!("../../cuda/tiles.cuh"), include_str!("../runs.cuh"), include_str!("decode_attention.cu"));
    Module::new("decode attention", source)
        .define("HEAD", head_dim)
        .define("VALUE", value_dim)
        .define("SLICE", value_dim.min(WIDEST_SLICE))
        .define("STEP", step(head_dim))
        .define("GROUP", group)
        .define("WGMMA", 0)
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
        Self { q, k, v, head_dim, scale, runs, window: None, causal: true, gate: None, sinks: None, partials, out }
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

    /// One key head's group of query heads, for one token.
    #[inline(always)]
    fn attend(&self, run: Run, token: usize, kv_head: usize) {
        let dim = self.head_dim;
        let group = self.q.cols() / self.k.cols();
        let position = run.position + token;
        let start = self.window.map_or(0, |window| (position + 1).saturating_sub(window));
        let keys = run.base + start..run.base + if self.causal { position + 1 } else { run.position + run.count };
        for head in kv_head * group..(kv_head + 1) * group {
            let columns = |dim: usize| [head, kv_head].map(|head| head * dim..(head + 1) * dim);
            let [dims, own] = columns(dim);
            let row = run.first + token;
            let q = &self.q.row::<f32>(row)[dims];
            let mut weights: Vec<_> =
                keys.clone().map(|key| cpu::dot(q, &self.k.row(key)[own.clone()]) * self.scale).collect();
            let top = cpu::max(&weights);
            let sink = self.sinks.map_or(0.0, |all| cpu::exp(all.row::<f32>(0)[head] - top));
            let sum = cpu::exp_shifted(&mut weights, top) + sink;
            let [dims, own] = columns(self.value_dim());
            let out = self.out.slice_cols(dims.clone());
            // SAFETY: this head of this token belongs to this task alone.
            let out = unsafe { out.row_mut::<f32>(row) };
            out.fill(0.0);
            keys.clone()
                .zip(weights)
                .for_each(|(key, weight)| cpu::add_scaled(out, weight / sum, &self.v.row(key)[own.clone()]));
            if let Some(gate) = self.gate {
                out.iter_mut().zip(&gate.row::<f32>(row)[dims]).for_each(|(out, &gate)| *out *= cpu::sigmoid(gate));
            }
        }
    }
}

impl Op for DecodeAttention<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        let Self { q, k, v, head_dim, runs, gate, sinks, partials, out, .. } = *self;
        k.expect("the cached keys", k.rows(), k.cols().next_multiple_of(head_dim), dtype)?;
        q.expect("the queries", q.rows(), q.cols().next_multiple_of(k.cols()), dtype)?;
        expect_outputs([q, k, v], head_dim, gate, sinks, out)?;
        let width = Self::working_width(runs, q.cols() / head_dim, k.cols() / head_dim, self.value_dim());
        partials.expect("attention's working memory", q.rows(), width, Dtype::F32)?;
        runs.expect_within([q.rows(), k.rows(), usize::MAX])
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default()
            .read("q", self.q)
            .read("k", self.k)
            .read("v", self.v)
            .read("runs", &self.runs.table)
            .read("gate", self.gate)
            .read("sinks", self.sinks)
            .write("partials", self.partials)
            .write("out", self.out)
    }

    fn cost(&self) -> OpCost {
        let seen: usize = self.runs.lengths.iter().map(|&length| length.min(self.window.unwrap_or(length))).sum();
        let cached = self.k.dtype().bytes(seen, self.k.cols() + self.v.cols());
        OpCost::moving(cached + self.q.bytes() + 2 * self.partials.bytes() + self.out.bytes())
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        let kv_heads = self.k.cols() / self.head_dim;
        stream.threads(|| {
            let runs = (0..self.runs.count()).map(|index| self.runs.read(index));
            let tokens: Vec<_> = runs.flat_map(|run| (0..run.count).map(move |token| (run, token))).collect();
            (0..tokens.len() * kv_heads).into_par_iter().for_each(|task| {
                let (run, token) = tokens[task / kv_heads];
                cpu::vectorised(
                    #[inline(always)]
                    || self.attend(run, token, task % kv_heads),
                );
            });
        })
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        let Self { q, k, v, head_dim, scale, runs, window, causal, gate, sinks, partials, out } = *self;
        let value_dim = self.value_dim();
        require_heads(head_dim, value_dim)?;
        let slice = value_dim.min(WIDEST_SLICE);
        let group = q.cols() / k.cols();
        let kv_heads = k.cols() / head_dim;
        let module = module(head_dim, value_dim, group);
        let splits = splits(runs, kv_heads * group, kv_heads);
        let tiles = (runs.longest * group).div_ceil(16);
        let grid = Grid {
            blocks: [kv_heads * splits * value_dim / slice, runs.count() * tiles],
            threads: 32,
            shared: 2 * (16 * head_dim + 2 * step(head_dim) * (head_dim + slice)),
        };
        let window = window.unwrap_or(usize::MAX).min(1 << 30);
        let causal = usize::from(causal);
        let args: [&dyn Argument; _] = [q, k, v, &runs.table, &tiles, &splits, &window, &causal, &scale, partials];
        let per_head = Grid { blocks: [q.rows(), kv_heads * group], threads: value_dim, shared: 0 };
        // SAFETY: the shapes were validated, and the runs against them.
        unsafe {
            stream.launch(&module, "attend", grid, &args)?;
            stream.launch(&module, "join", per_head, &[partials, &splits, &gate, &sinks, out])
        }
    }
}

/// Rows of (position, count), with heads of (query, key, dimensions).
fn case(
    rows: Vec<(usize, usize)>,
    (heads, kv_heads, head_dim): (usize, usize, usize),
    window: Option<usize>,
    causal: bool,
) -> Case {
    let name = format!(
        "cached attention (decode) {} x {:?}, {heads}/{kv_heads} of {head_dim}, window {window:?}, causal {causal}",
        rows.len(),
        rows[0]
    );
    Case::new(name, ROUNDED, move |harness| {
        let mut runs = Vec::new();
        let mut tokens = 0;
        let mut keys = 3;
        for &(position, count) in &rows {
            runs.push(Run { first: tokens, count, position, base: keys, slot: 0 });
            (tokens, keys) = (tokens + count, keys + position + count);
        }
        let runs = &Runs::new(&harness.stream, &harness.arena, &runs)?;
        let q_width = heads * head_dim;
        let cache = harness.random(keys, 2 * kv_heads * head_dim)?;
        let [k, v] = &cache.split([kv_heads * head_dim; 2]);
        // Latent attention's values are a part of its keys.
        let v = &if head_dim == 576 { k.slice_cols(64..576) } else { v.clone() };
        let value_dim = v.cols() / kv_heads;
        let q = &harness.random(tokens, q_width)?;
        let out = &harness.output(tokens, heads * value_dim)?;
        let sinks = (heads == 16).then(|| harness.random_as(1, heads, Dtype::F32, 3.0)).transpose()?;
        let partials =
            &harness.output_as(tokens, DecodeAttention::working_width(runs, heads, kv_heads, value_dim), Dtype::F32)?;
        let gate = (head_dim == 256).then(|| harness.random(tokens, q_width)).transpose()?;
        let op =
            DecodeAttention::new([q, k, v], head_dim, runs, partials, out).masked(window, causal).gated(gate.as_ref());
        let op = if head_dim == 64 { op.scaled(1.0 / 64.0) } else { op };
        harness.measure(op.with_sinks(sinks.as_ref()))?;
        Ok(vec![out.clone()])
    })
}

pub(super) fn suite() -> Suite {
    Suite {
        checks: vec![
            case(vec![(1500, 16), (0, 1), (31, 3)], (8, 2, 128), None, true),
            case(vec![(300, 8), (2, 8)], (9, 3, 64), Some(40), true),
            case(vec![(77, 32), (5, 2)], (6, 1, 256), None, false),
            case(vec![(200, 8), (0, 2)], (16, 2, 64), Some(128), true),
            case(vec![(700, 5), (9, 1)], (8, 2, 512), None, true),
            case(vec![(333, 4), (0, 1)], (20, 1, 576), None, true),
            case((0..150).map(|row| (row * 3, 1)).collect(), (8, 8, 128), Some(200), false),
        ],
        benches: vec![
            case(vec![(400, 1); 256], (32, 8, 128), None, true),
            case(vec![(600, 1)], (32, 8, 128), None, true),
        ],
        modules: vec![module(128, 128, 4), module(256, 256, 6), module(576, 512, 20)],
    }
}
