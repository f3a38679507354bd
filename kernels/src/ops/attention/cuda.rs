//! The tilings, launches and tuning of the forward pass.

use std::fmt;

use super::rotated::Unready;
use super::{FlashAttention, Span, Visibility, WIDEST_SLICE, cases, int8};
use crate::cuda::{Argument, Grid, Module, TileMap};
use crate::ops::{Fill, ProductScales};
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
    /// The same from keys that are packed in INT8.
    Int8,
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
            Self::Int8 => source!("portable.cuh", "int8.cuh", "int8_rope.cuh", "int8_keys.cu", "int8.cu"),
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
        !matches!(self.feed, Feed::Portable | Feed::Int8)
    }

    fn q_stages(&self) -> usize {
        if let Feed::Persistent(stages) = self.feed { stages } else { 0 }
    }
}

impl fmt::Display for Tiling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = match self.feed {
            Feed::Portable => "mma",
            Feed::Int8 => "mma, INT8",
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
    pub(super) is_int8: bool,
    pub(super) queries: usize,
}

impl Kernel {
    fn of(op: &FlashAttention<'_>) -> Self {
        let heads = op.q.cols() / op.head_dim;
        let kv_heads = op.k.cols() / op.head_dim;
        let head_dim = op.head_dim;
        let anchored = op.visibility.reach.is_some();
        let queries = bucket(op.q.rows());
        Self { heads, kv_heads, head_dim, value_dim: op.value_dim(), anchored, is_int8: op.is_int8, queries }
    }

    fn slice(&self) -> usize {
        self.value_dim.min(WIDEST_SLICE)
    }

    /// The tilings whose sums fit the registers, the default first.
    pub(super) fn tilings(&self) -> impl Iterator<Item = Tiling> {
        let portable: &[_] = match self.head_dim {
            ..=128 if self.is_int8 => &[(4, 1, 64), (4, 2, 32), (4, 2, 64), (8, 2, 64)],
            ..=128 => &[(4, 1, 32), (4, 1, 64), (8, 1, 32), (8, 1, 64), (4, 2, 32), (4, 2, 64), (8, 2, 32)],
            129..=256 => &[(4, 1, 32), (4, 1, 64), (8, 1, 32), (8, 1, 64)],
            _ => &[(2, 1, 16), (4, 1, 32)],
        };
        let hopper: &[_] = match self.head_dim {
            _ if self.is_int8 => &[],
            ..=128 => &[(Feed::Bulk, 4, 64), (Feed::Persistent(2), 8, 128)],
            192 => &[(Feed::Bulk, 4, 64), (Feed::Persistent(1), 8, 128)],
            256 => &[(Feed::Bulk, 4, 64), (Feed::Persistent(1), 8, 64)],
            _ => &[(Feed::Bulk, 4, 32), (Feed::Bulk, 8, 32)],
        };
        let feed = if self.is_int8 { Feed::Int8 } else { Feed::Portable };
        let portable = portable.iter().map(move |&(warps, bands, step)| Tiling { feed, warps, bands, step });
        let hopper = hopper.iter().map(|&(feed, warps, step)| Tiling { feed, warps, bands: 1, step });
        let head = self.slice();
        portable.chain(hopper).filter(move |tiling| {
            let sums = head / 2 + tiling.step / 2;
            tiling.bands * sums + 40 <= (65536 / (tiling.warps * 32)).min(255)
        })
    }

    pub(super) fn shared_memory(&self, tiling: &Tiling) -> usize {
        if self.is_int8 {
            return 2 * tiling.step * int8::packed_bytes(self.head_dim);
        }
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

    fn grid(&self, tiling: &Tiling, op: &FlashAttention<'_>) -> Grid {
        let tiles = (op.q.rows() * op.group()).div_ceil(tiling.owned());
        let blocks = [self.kv_heads * self.value_dim / self.slice(), tiles];
        Grid { blocks, threads: tiling.warps * 32, shared: self.shared_memory(tiling) }
    }

    fn launch_int8(
        &self,
        tiling: &Tiling,
        op: &FlashAttention<'_>,
        unready: Unready<'_>,
        stream: &Stream,
    ) -> Result<()> {
        let module = &self.module_of(tiling);
        let packed = &op.packed.cloned().map_or_else(|| stream.temporary(1, op.packed_length(), Dtype::F32), Ok)?;
        let groups = op.k.rows().div_ceil(int8::KEY_GROUP);
        let of_groups = Grid { blocks: [groups, self.kv_heads], threads: 64, shared: 0 };
        let scales_of = |input: usize| ProductScales::arguments(unready.scales.map(|scales| scales[input]));
        let launch = |function, grid, args: &[&dyn Argument], input: usize| {
            let [of_rows, of_cols] = &scales_of(input);
            let rotary = unready.rotaries.map(|rotaries| &rotaries[input]);
            let weight = &rotary.and_then(|rotary| rotary.weight);
            let angles = &rotary.map(|rotary| rotary.angles);
            let eps = &rotary.map_or(0.0, |rotary| rotary.eps);
            // SAFETY: the shapes were validated, and the spans were checked against the keys.
            unsafe { stream.launch(module, function, grid, &[args, &[of_rows, of_cols, weight, angles, eps]].concat()) }
        };
        let FlashAttention { q, k, v, visibility, ref scale, ref gate, ref sinks, out, ref logsumexps, .. } = *op;
        let [v_rows, v_cols] = &scales_of(2);
        launch("pack_keys", of_groups, &[k, v, &k.rows(), packed, v_rows, v_cols], 1)?;
        let padded = &(groups * int8::KEY_GROUP);
        let args: [&dyn Argument; _] =
            [q, packed, &visibility.spans, &q.rows(), padded, scale, gate, sinks, out, logsumexps];
        launch("attend", self.grid(tiling, op), &args, 0)
    }

    fn launch(&self, tiling: &Tiling, op: &FlashAttention<'_>, unready: Unready<'_>, stream: &Stream) -> Result<()> {
        if self.is_int8 {
            return self.launch_int8(tiling, op, unready, stream);
        }
        let mut grid = self.grid(tiling, op);
        let mut function = "attend";
        let mut of_jobs: &[&dyn Argument] = &[&self.kv_heads, &op.visibility.counter];
        if tiling.q_stages() > 0 {
            let processors = stream.gpu()?.gpu().processors();
            grid = Grid { blocks: [processors.min(grid.blocks[0] * grid.blocks[1]), 1], threads: 384, ..grid };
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

pub(super) fn forward(op: &FlashAttention<'_>, unready: Unready<'_>, stream: &Stream) -> Result<()> {
    super::require_heads(op.head_dim, op.value_dim())?;
    let kernel = Kernel::of(op);
    stream.choose(kernel)?.map_or(Ok(()), |tiling| kernel.launch(&tiling, op, unready, stream))
}

impl Tunable for Kernel {
    const KERNEL: &'static str = "attention";
    const SOURCE: &'static str = source!(
        "portable.cuh",
        "portable.cu",
        "int8.cuh",
        "int8_rope.cuh",
        "int8_keys.cu",
        "int8.cu",
        "bulk.cu",
        "../../cuda/ring.cuh",
        "persistent.cu"
    );
    type Candidate = Tiling;

    fn key(&self) -> String {
        let Self { heads, kv_heads, head_dim, value_dim, anchored, is_int8, queries } = *self;
        let values = if value_dim == head_dim { String::new() } else { format!(", values of {value_dim}") };
        format!(
            "{} {queries} x {heads}/{kv_heads} heads of {head_dim}{values}{}",
            if anchored { "anchored" } else { "causal" },
            if is_int8 { ", INT8" } else { "" }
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
        let Self { heads, kv_heads, head_dim, value_dim, anchored, is_int8, queries } = *self;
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
        let packed = is_int8.then(|| stream.alloc(1, int8::packed_length(&inputs[1], head_dim), Dtype::F32));
        inputs.extend([visibility.spans, visibility.counter].into_iter().chain(packed.transpose()?));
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
        let op = FlashAttention::new([q, k, v], self.head_dim, visibility, &scratch.output);
        self.launch(tiling, &op.in_int8(self.is_int8).with_packed(scratch.inputs.get(5)), Unready::default(), stream)
    }
}
