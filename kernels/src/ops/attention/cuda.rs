//! The tilings, launches and tuning of the forward pass.

use std::fmt;

use super::{FlashAttention, Span, Visibility, WIDEST_SLICE, cases};
use crate::cuda::{Argument, Grid, Module, TileMap};
use crate::ops::Fill;
use crate::tuner::{Scratch, Tunable, bucket, smaller_bucket};
use crate::{Arena, Device, Dtype, Result, Stream, Tensor};

macro_rules! source {
    ($($file:literal),+) => {
        concat!(include_str!("../../cuda/tiles.cuh"), include_str!("shared.cuh"), $(include_str!($file)),+)
    };
}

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

impl Feed {
    /// Its kernel alone, so that a launch is checked against that kernel's parameters.
    fn source(self) -> &'static str {
        match self {
            Self::Portable => source!("portable.cuh", "portable.cu"),
            Self::Bulk => source!("bulk.cu"),
            Self::Persistent(_) => source!("../../cuda/ring.cuh", "persistent.cu"),
        }
    }
}

/// A block owns 16 rows per warp in each of its bands, and walks `step` keys at a time.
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

/// The kernel at some sizes.
#[derive(Clone, Copy)]
pub(super) struct Kernel {
    pub(super) heads: usize,
    pub(super) kv_heads: usize,
    pub(super) head_dim: usize,
    pub(super) value_dim: usize,
    pub(super) anchored: bool,
    pub(super) queries: usize,
}

impl Kernel {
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
        let portable: &[_] = match self.head_dim {
            ..=128 => &[(4, 1, 32), (4, 1, 64), (8, 1, 32), (8, 1, 64), (4, 2, 32), (4, 2, 64), (8, 2, 32)],
            129..=256 => &[(4, 1, 32), (4, 1, 64), (8, 1, 32), (8, 1, 64)],
            _ => &[(2, 1, 16), (4, 1, 32)],
        };
        let hopper: &[_] = match self.head_dim {
            ..=128 => &[(Feed::Bulk, 4, 64), (Feed::Persistent(2), 8, 128)],
            192 => &[(Feed::Bulk, 4, 64), (Feed::Persistent(1), 8, 128)],
            256 => &[(Feed::Bulk, 4, 64), (Feed::Persistent(1), 8, 64)],
            _ => &[(Feed::Bulk, 4, 32), (Feed::Bulk, 8, 32)],
        };
        let portable = portable.iter().map(|&(warps, bands, step)| Tiling { feed: Feed::Portable, warps, bands, step });
        let hopper = hopper.iter().map(|&(feed, warps, step)| Tiling { feed, warps, bands: 1, step });
        let head = self.slice();
        portable.chain(hopper).filter(move |tiling| {
            let sums = head / 2 + tiling.step / 2;
            tiling.bands * sums + 40 <= (65536 / (tiling.warps * 32)).min(255)
        })
    }

    pub(super) fn shared_memory(&self, tiling: &Tiling) -> usize {
        let owned = tiling.owned() * tiling.q_stages().max(1);
        2 * (owned * self.head_dim + 2 * tiling.step * (self.head_dim + self.slice())) + 256 * tiling.q_stages()
    }

    pub(super) fn module_of(&self, tiling: &Tiling) -> Module {
        Module::new(Self::KERNEL, tiling.feed.source())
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

    fn launch(&self, tiling: &Tiling, op: &FlashAttention<'_>, stream: &Stream) -> Result<()> {
        let tiles = (op.q.rows() * op.group()).div_ceil(tiling.owned());
        let blocks = [self.kv_heads * self.value_dim / self.slice(), tiles];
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
        let map = |tensor| TileMap::new(tensor, tiling.step, tiling.needs_hopper());
        let inputs: [&dyn Argument; _] =
            [op.q, op.k, op.v, &op.visibility.spans, &op.q.rows(), &op.scale, &map(op.k)?, &map(op.v)?];
        let rest: [&dyn Argument; _] = [&op.gate, &op.sinks, op.out, &op.logsumexps];
        // SAFETY: the shapes were validated, and the spans were checked against the keys.
        unsafe { stream.launch(&self.module_of(tiling), function, grid, &[&inputs[..], &rest, of_jobs].concat()) }
    }
}

pub(super) fn forward(op: &FlashAttention<'_>, stream: &Stream) -> Result<()> {
    super::require_heads(op.head_dim, op.value_dim())?;
    let kernel = Kernel::of(op);
    stream.choose(kernel)?.map_or(Ok(()), |tiling| kernel.launch(&tiling, op, stream))
}

impl Tunable for Kernel {
    const KERNEL: &'static str = "attention";
    const SOURCE: &'static str =
        source!("portable.cuh", "portable.cu", "bulk.cu", "../../cuda/ring.cuh", "persistent.cu");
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
        let shapes = [(queries, heads * head_dim), (keys, kv_heads * head_dim), (keys, kv_heads * value_dim)];
        let mut inputs = Vec::new();
        for (seed, (rows, cols)) in (1..).zip(shapes) {
            let input = stream.alloc(rows, cols, Dtype::Bf16)?;
            stream.run(Fill::normal(&input, seed, 1.0))?;
            inputs.push(input);
        }
        inputs.extend([visibility.spans, visibility.counter]);
        Ok(Scratch { inputs, output: stream.alloc(queries, heads * value_dim, Dtype::Bf16)? })
    }

    fn run(&self, tiling: &Tiling, scratch: &Scratch, stream: &Stream) -> Result<()> {
        let [q, k, v, spans, counter]: [&Tensor; 5] = std::array::from_fn(|i| &scratch.inputs[i]);
        let visibility = &Visibility {
            spans: spans.clone(),
            counter: counter.clone(),
            reach: None,
            jobs: None,
            keys: k.rows(),
            pairs: 0,
        };
        self.launch(tiling, &FlashAttention::new([q, k, v], self.head_dim, visibility, &scratch.output), stream)
    }
}
