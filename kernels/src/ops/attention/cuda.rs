//! The tilings, launches and tuning of the forward pass, and of the portable backward pass in two kernels.

use std::fmt;

use super::jobs::{self, Jobs};
use super::{FlashAttention, FlashAttentionBackward, Span, Visibility, WIDEST_SLICE, cases, fused_gradient};
use crate::cuda::{Argument, Grid, Module, TileMap};
use crate::ops::Fill;
use crate::tuner::{Scratch, Tunable, bucket, smaller_bucket};
use crate::{Arena, Device, Dtype, Error, Result, Stream, Tensor};

pub(super) const FORWARD: usize = 0;
pub(super) const QUERY_GRADIENT: usize = 1;
pub(super) const KEY_GRADIENT: usize = 2;

const NAMES: [&str; 3] = ["attention", "attention query gradient", "attention key gradient"];

macro_rules! source {
    ($file:literal) => {
        concat!(include_str!("../../cuda/tiles.cuh"), include_str!("shared.cuh"), include_str!($file))
    };
}
const SOURCES: [&str; 3] = [
    concat!(
        source!("forward.cu"),
        "#if Q_STAGES\n",
        include_str!("../../cuda/ring.cuh"),
        include_str!("persistent.cu"),
        "#endif\n"
    ),
    source!("query_gradient.cu"),
    concat!(source!("sums.cuh"), include_str!("key_gradient.cu")),
];

/// How a block is fed.
#[derive(Clone, Copy, PartialEq)]
enum Feed {
    /// By its own threads, for `mma.sync`.
    Portable,
    /// By the bulk copy engine, for `wgmma`.
    Bulk,
    /// The same, with warps that only fetch and this many tiles of queries, as it stays for many jobs.
    Persistent(usize),
}

/// A block owns 16 rows per warp in each of its bands, and walks the other operand `step` rows at a time.
#[derive(Clone, Copy)]
pub(super) struct Tiling {
    feed: Feed,
    warps: usize,
    bands: usize,
    step: usize,
}

impl Tiling {
    fn owned(&self) -> usize {
        16 * self.warps * self.bands
    }

    fn needs_hopper(&self) -> bool {
        self.feed != Feed::Portable
    }

    fn q_stages(&self) -> usize {
        if let Feed::Persistent(stages) = self.feed { stages } else { 0 }
    }
}

impl fmt::Display for Tiling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = match self.feed {
            Feed::Portable => "mma",
            Feed::Bulk => "wgmma, TMA",
            Feed::Persistent(_) => "wgmma, persistent",
        };
        write!(f, "{name} {} x {}, {} warps", self.owned(), self.step, self.warps)
    }
}

/// One of the three kernels at some sizes.
#[derive(Clone, Copy)]
pub(super) struct Kernel<const PASS: usize> {
    pub(super) heads: usize,
    pub(super) kv_heads: usize,
    pub(super) head_dim: usize,
    pub(super) value_dim: usize,
    pub(super) anchored: bool,
    pub(super) queries: usize,
}

impl<const PASS: usize> Kernel<PASS> {
    fn of(op: &FlashAttention<'_>) -> Self {
        let heads = op.q.cols() / op.head_dim;
        let kv_heads = op.k.cols() / op.head_dim;
        let head_dim = op.head_dim;
        let anchored = op.visibility.reach.is_some();
        Self { heads, kv_heads, head_dim, value_dim: op.value_dim(), anchored, queries: bucket(op.q.rows()) }
    }

    fn slice(&self) -> usize {
        self.value_dim.min(WIDEST_SLICE)
    }

    /// The tilings whose sums fit the registers, the default first.
    pub(super) fn tilings(&self) -> impl Iterator<Item = Tiling> {
        let portable: &[_] = match (PASS, self.head_dim) {
            (FORWARD, ..=128) => &[(4, 1, 32), (4, 1, 64), (8, 1, 32), (8, 1, 64), (4, 2, 32), (4, 2, 64), (8, 2, 32)],
            (QUERY_GRADIENT, _) => &[(4, 1, 32), (4, 1, 64), (8, 1, 32), (8, 1, 64), (4, 2, 32)],
            (_, ..=256) => &[(4, 1, 32), (4, 1, 64), (8, 1, 32), (8, 1, 64)],
            _ => &[(2, 1, 16), (4, 1, 32)],
        };
        let hopper: &[_] = match (PASS, self.head_dim) {
            (FORWARD, ..=128) => &[(Feed::Bulk, 4, 64), (Feed::Persistent(2), 8, 128)],
            (FORWARD, 192) => &[(Feed::Bulk, 4, 64), (Feed::Persistent(1), 8, 128)],
            (FORWARD, 256) => &[(Feed::Bulk, 4, 64), (Feed::Persistent(1), 8, 64)],
            (FORWARD, _) => &[(Feed::Bulk, 4, 32), (Feed::Bulk, 8, 32)],
            _ => &[],
        };
        let portable = portable.iter().map(|&(warps, bands, step)| Tiling { feed: Feed::Portable, warps, bands, step });
        let hopper = hopper.iter().map(|&(feed, warps, step)| Tiling { feed, warps, bands: 1, step });
        let head = self.slice();
        portable.chain(hopper).filter(move |tiling| {
            let sums = [head / 2 + tiling.step / 2, head / 2 + tiling.step, head + tiling.step][PASS];
            tiling.bands * sums + 40 <= (65536 / (tiling.warps * 32)).min(255)
        })
    }

    pub(super) fn shared_memory(&self, tiling: &Tiling) -> usize {
        let owned = tiling.owned() * if PASS == FORWARD { tiling.q_stages().max(1) } else { 2 };
        2 * (owned * self.head_dim + 2 * tiling.step * (self.head_dim + self.slice()))
            + if PASS == KEY_GRADIENT { 16 * tiling.step } else { 256 * tiling.q_stages() }
    }

    pub(super) fn module_of(&self, tiling: &Tiling) -> Module {
        Module::new(NAMES[PASS], SOURCES[PASS])
            .define("HEAD", self.head_dim)
            .define("VALUE", self.value_dim)
            .define("SLICE", self.slice())
            .define("GROUP", self.heads / self.kv_heads)
            .define("WGMMA", tiling.needs_hopper().into())
            .define("TMA", tiling.needs_hopper().into())
            .define("Q_STAGES", tiling.q_stages())
            .define("WARPS", tiling.warps)
            .define("BANDS", tiling.bands)
            .define("STEP", tiling.step)
    }

    /// `owned` is the rows that its blocks own between them, for each head.
    fn launch(
        &self,
        (tiling, owned): (&Tiling, usize),
        op: &FlashAttention<'_>,
        rest: &[&dyn Argument],
        stream: &Stream,
    ) -> Result<()> {
        let blocks = [self.kv_heads * self.value_dim / self.slice(), owned.div_ceil(tiling.owned())];
        let mut grid = Grid { blocks, threads: tiling.warps * 32, shared: self.shared_memory(tiling) };
        let mut function = "attend";
        let mut of_jobs: &[&dyn Argument] = &[&self.kv_heads, &op.visibility.counter];
        if tiling.q_stages() > 0 {
            let processors = stream.gpu()?.gpu().processors();
            grid = Grid { blocks: [processors.min(blocks[0] * blocks[1]), 1], threads: 384, ..grid };
            function = "attend_jobs";
        } else {
            of_jobs = &[];
        }
        let common: [&dyn Argument; _] = [op.q, op.k, op.v, &op.visibility.spans, &op.q.rows(), &op.scale];
        let maps = [
            TileMap::new(op.k, tiling.step, tiling.needs_hopper())?,
            TileMap::new(op.v, tiling.step, tiling.needs_hopper())?,
        ];
        let maps: &[&dyn Argument] = if PASS == FORWARD { &[&maps[0], &maps[1]] } else { &[] };
        // SAFETY: the shapes were validated, the spans were checked against the keys, and callers pass each kernel's
        // own further arguments.
        unsafe { stream.launch(&self.module_of(tiling), function, grid, &[&common[..], maps, rest, of_jobs].concat()) }
    }

    fn launch_forward(&self, tiling: &Tiling, op: &FlashAttention<'_>, stream: &Stream) -> Result<()> {
        self.launch((tiling, op.q.rows() * op.group()), op, &[&op.gate, &op.sinks, op.out, &op.logsumexps], stream)
    }

    /// The keys' gradient may have jobs, with their sums.
    fn launch_backward(
        &self,
        tiling: &Tiling,
        op: &FlashAttentionBackward<'_>,
        shares: Option<(&Jobs, &Tensor)>,
        stream: &Stream,
    ) -> Result<()> {
        let FlashAttentionBackward { ref forward, d_out, offsets, d_q, d_k, d_v, .. } = *op;
        if PASS == QUERY_GRADIENT {
            let rest: [&dyn Argument; _] = [forward.out, &forward.logsumexps, d_out, offsets, d_q];
            return self.launch((tiling, d_q.rows() * forward.group()), forward, &rest, stream);
        }
        let reach = forward.visibility.reach.as_ref();
        let reach = reach.ok_or_else(|| Error::Unsupported("attention without blocks has no backward pass".into()))?;
        let (table, sums) = shares.map(|(jobs, sums)| (&jobs.all, sums)).unzip();
        let owned = table.map_or(d_k.rows(), |table| table.rows() * jobs::KEYS);
        let rest: [&dyn Argument; _] =
            [reach, &d_k.rows(), &forward.logsumexps, d_out, offsets, d_k, d_v, &table, &sums];
        let launch = || self.launch((tiling, owned), forward, &rest, stream);
        shares.map_or_else(launch, |(jobs, sums)| jobs.run(op, sums, &self.module_of(tiling), stream, launch))
    }
}

pub(super) fn forward(op: &FlashAttention<'_>, stream: &Stream) -> Result<()> {
    super::require_heads(op.head_dim, op.value_dim())?;
    let kernel = Kernel::<FORWARD>::of(op);
    stream.choose(kernel)?.map_or(Ok(()), |tiling| kernel.launch_forward(&tiling, op, stream))
}

pub(super) fn backward(op: &FlashAttentionBackward<'_>, stream: &Stream) -> Result<()> {
    crate::ops::require_head("the drafter's head_dim", op.forward.head_dim, &[64, 128])?;
    let FlashAttention { q, k, head_dim, visibility: Visibility { reach, jobs, .. }, .. } = op.forward;
    let parts = op.sums.map(|sums| sums.split(jobs::parts(q, k, head_dim)));
    let fits = stream.device().gpu().is_some_and(|gpu| gpu.fits(true, fused_gradient::shared_memory(head_dim)));
    if let (true, Some(parts), Some(reach), Some(jobs)) = (fits, &parts, reach, jobs) {
        return fused_gradient::launch(op, parts, reach, jobs, stream);
    }
    let shares = jobs.as_ref().zip(parts.as_ref().map(|[.., kv_sums]| kv_sums));
    let queries = Kernel::<QUERY_GRADIENT>::of(&op.forward);
    let keys = Kernel::<KEY_GRADIENT>::of(&op.forward);
    stream.choose(queries)?.map_or(Ok(()), |tiling| queries.launch_backward(&tiling, op, None, stream))?;
    stream.choose(keys)?.map_or(Ok(()), |tiling| keys.launch_backward(&tiling, op, shares, stream))
}

impl<const PASS: usize> Tunable for Kernel<PASS> {
    const KERNEL: &'static str = NAMES[PASS];
    const SOURCE: &'static str = SOURCES[PASS];
    type Candidate = Tiling;

    fn key(&self) -> String {
        let Self { heads, kv_heads, head_dim, value_dim, anchored, queries } = *self;
        let values = if value_dim == head_dim { String::new() } else { format!(", values of {value_dim}") };
        format!(
            "{} {queries} x {heads}/{kv_heads} heads of {head_dim}{values}",
            if anchored { "anchored" } else { "causal" }
        )
    }

    fn smaller(&self) -> Option<Self> {
        Some(Self { queries: smaller_bucket(self.queries)?, ..*self })
    }

    fn candidates(&self, device: &Device) -> Result<Vec<Tiling>> {
        let fits = |tiling: &Tiling| {
            device.gpu().is_some_and(|gpu| gpu.fits(tiling.needs_hopper(), self.shared_memory(tiling)))
        };
        Ok(self.tilings().filter(fits).collect())
    }

    fn module(&self, tiling: &Tiling) -> Option<Module> {
        Some(self.module_of(tiling))
    }

    fn scratch(&self, stream: &Stream) -> Result<Scratch> {
        let Self { heads, kv_heads, head_dim, value_dim, anchored, queries } = *self;
        let (spans, keys) = match anchored {
            true => cases::anchored(&[(queries / 2, queries / 16)], 16, None),
            false => (Span::causal(&[queries], None), queries),
        };
        let visibility = Visibility::new(stream, &Arena::new(stream, 32 * keys + 8192)?, &spans, keys)?;
        let q_shape = (queries, heads * head_dim);
        let kv_shape = (keys, kv_heads * head_dim);
        let out_shape = (queries, heads * value_dim);
        let mut inputs = Vec::new();
        for (seed, (rows, cols)) in (1..).zip([q_shape, kv_shape, (keys, kv_heads * value_dim), out_shape, out_shape]) {
            let input = stream.alloc(rows, cols, Dtype::Bf16)?;
            stream.run(Fill::normal(&input, seed, 1.0))?;
            inputs.push(input);
        }
        let numbers = stream.alloc(2 * kv_heads, queries * heads / kv_heads, Dtype::F32)?;
        stream.run(Fill::constant(&numbers, 8.0))?;
        inputs.extend([numbers, visibility.spans, visibility.counter].into_iter().chain(visibility.reach));
        let (rows, cols) = if PASS == KEY_GRADIENT { (keys, 2 * kv_shape.1) } else { out_shape };
        Ok(Scratch { inputs, output: stream.alloc(rows, cols, Dtype::Bf16)? })
    }

    fn run(&self, tiling: &Tiling, scratch: &Scratch, stream: &Stream) -> Result<()> {
        let [q, k, v, out, d_out, numbers, spans, counter]: [&Tensor; 8] = std::array::from_fn(|i| &scratch.inputs[i]);
        let visibility = &Visibility {
            spans: spans.clone(),
            counter: counter.clone(),
            reach: scratch.inputs.get(8).cloned(),
            jobs: None,
            keys: k.rows(),
            pairs: 0,
        };
        let [logsumexps, offsets] = &[0, self.kv_heads].map(|first| numbers.slice_rows(first..first + self.kv_heads));
        let forward = FlashAttention::new([q, k, v], self.head_dim, visibility, out).saving(logsumexps);
        if PASS == FORWARD {
            return self.launch_forward(tiling, &FlashAttention { out: &scratch.output, ..forward }, stream);
        }
        let [d_k, d_v] = &scratch.output.split([scratch.output.cols() / 2; 2]);
        self.launch_backward(
            tiling,
            &FlashAttentionBackward::new(forward, d_out, offsets, [&scratch.output, d_k, d_v]),
            None,
            stream,
        )
    }
}
