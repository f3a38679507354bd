//! The chunked kernels' launches and tuning.

use std::fmt;

use super::{CHUNK, FinalStates, GatedDelta, Segments};
use crate::cuda::{Argument, Grid, Module, TileMap};
use crate::ops::Fill;
use crate::tuner::{Scratch, Tunable, bucket, smaller_bucket};
use crate::{Arena, Device, Dtype, Result, Stream};

/// A block of the scan keeps 16 value dimensions of the state per warp.
#[derive(Clone, Copy)]
pub(super) struct Slicing {
    wgmma: bool,
    /// Whether chunks come by the bulk copy engine.
    tma: bool,
    warps: usize,
}

impl fmt::Display for Slicing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} slices of {}",
            if self.tma {
                "wgmma, TMA"
            } else if self.wgmma {
                "wgmma"
            } else {
                "mma"
            },
            self.warps * 16
        )
    }
}

#[derive(Clone, Copy)]
pub(super) struct Kernel {
    pub(super) key_heads: usize,
    pub(super) key_dim: usize,
    pub(super) heads: usize,
    pub(super) value_dim: usize,
    pub(super) tokens: usize,
}

pub(super) fn run(op: &GatedDelta<'_>, last: FinalStates<'_>, stream: &Stream) -> Result<()> {
    let key_heads = op.key_heads();
    let key_dim = op.key_dim;
    let heads = op.heads();
    let value_dim = op.value_dim();
    crate::ops::require_head("linear_key_head_dim", key_dim, &[64, 128])?;
    crate::ops::require_head("linear_value_head_dim", value_dim, &[64, 128, 256])?;
    let kernel = Kernel { key_heads, key_dim, heads, value_dim, tokens: bucket(op.q.rows()) };
    stream.choose(kernel)?.map_or(Ok(()), |slicing| kernel.launch(&slicing, op, last, stream))
}

impl Kernel {
    pub(super) fn slicings(&self) -> impl Iterator<Item = Slicing> {
        let all = [(false, false), (true, false), (true, true)]
            .map(|(wgmma, tma)| [4, 8].map(|warps| Slicing { wgmma, tma, warps }));
        all.into_iter().flatten().filter(|slicing| slicing.warps * 16 <= self.value_dim)
    }

    /// One tile of queries, and two each of keys, T, P, values and decays.
    fn scan_memory(&self, slicing: &Slicing) -> usize {
        CHUNK * (2 * (3 * self.key_dim + 4 * CHUNK + 2 * slicing.warps * 16) + 2 * 8)
    }

    pub(super) fn module_of(&self, slicing: &Slicing) -> Module {
        Module::new("gated_delta", Self::SOURCE)
            .define("KEY_DIM", self.key_dim)
            .define("VALUE_DIM", self.value_dim)
            .define("WGMMA", slicing.wgmma.into())
            .define("TMA", slicing.tma.into())
            .define("WARPS", slicing.warps)
    }

    fn launch(&self, slicing: &Slicing, op: &GatedDelta<'_>, last: FinalStates<'_>, stream: &Stream) -> Result<()> {
        let GatedDelta { q, k, v, a, b, a_log, dt_bias, segments, out, .. } = *op;
        let Segments { rows, chunks, mixers, decays } = segments;
        let module = self.module_of(slicing);
        let group = self.heads / self.key_heads;
        let shared = CHUNK * (2 * 2 * self.key_dim + 4 * (2 + CHUNK + 4));
        let per_chunk = Grid { blocks: [chunks.rows(), self.heads], threads: 128, shared };
        let blocks = [rows.rows(), v.cols() / (slicing.warps * 16)];
        let per_row = Grid { blocks, threads: slicing.warps * 32, shared: self.scan_memory(slicing) };
        let prepare: [&dyn Argument; _] = [q, k, a, b, a_log, dt_bias, chunks, &group, mixers, decays];
        let map = |tensor| TileMap::new(tensor, CHUNK, slicing.tma);
        let (runs, states) = last.map(|(runs, states)| (&runs.table, states)).unzip();
        let scan: [&dyn Argument; _] =
            [q, k, v, rows, &group, mixers, decays, out, &map(k)?, &map(v)?, &map(mixers)?, &runs, &states];
        // SAFETY: the shapes were validated, and the segments' tables cover exactly the tokens.
        unsafe {
            stream.launch(&module, "prepare", per_chunk, &prepare)?;
            stream.launch(&module, "scan", per_row, &scan)
        }
    }
}

impl Tunable for Kernel {
    const KERNEL: &'static str = "gated delta rule";
    const SOURCE: &'static str =
        concat!(include_str!("../../cuda/tiles.cuh"), include_str!("../runs.cuh"), include_str!("gated_delta.cu"));
    type Candidate = Slicing;

    fn key(&self) -> String {
        let Self { key_heads, key_dim, heads, value_dim, tokens } = *self;
        format!("{tokens} x {key_heads} key heads of {key_dim}, {heads} value heads of {value_dim}")
    }

    fn smaller(&self) -> Option<Self> {
        Some(Self { tokens: smaller_bucket(self.tokens)?, ..*self })
    }

    fn candidates(&self, device: &Device) -> Result<Vec<Slicing>> {
        let fits =
            |slicing: &Slicing| device.gpu().is_some_and(|gpu| gpu.fits(slicing.wgmma, self.scan_memory(slicing)));
        Ok(self.slicings().filter(fits).collect())
    }

    fn module(&self, slicing: &Slicing) -> Option<Module> {
        Some(self.module_of(slicing))
    }

    fn scratch(&self, stream: &Stream) -> Result<Scratch> {
        let Self { key_heads, key_dim, heads, value_dim, tokens } = *self;
        let arena = Arena::new(stream, tokens * (heads * (4 * CHUNK + 8) + 16) + 4096)?;
        let Segments { rows, chunks, mixers, decays } = Segments::new(stream, &arena, &[tokens], heads)?;
        let unit = (key_dim as f32).sqrt().recip();
        let mut inputs = vec![rows, chunks, mixers, decays];
        let widths = [(key_heads * key_dim, unit), (key_heads * key_dim, unit), (heads * value_dim, 1.0), (heads, 1.0)];
        for (seed, (cols, deviation)) in (1..).zip(widths) {
            let input = stream.alloc(tokens, cols, Dtype::Bf16)?;
            stream.run(Fill::normal(&input, seed, deviation))?;
            inputs.push(input);
        }
        inputs.push(stream.tensor(1, heads, &vec![-2f32; heads])?);
        Ok(Scratch { inputs, output: stream.alloc(tokens, heads * value_dim, Dtype::Bf16)? })
    }

    fn run(&self, slicing: &Slicing, scratch: &Scratch, stream: &Stream) -> Result<()> {
        let [rows, chunks, mixers, decays, q, k, v, gate, rate] = std::array::from_fn(|i| scratch.inputs[i].clone());
        let q = &q;
        let k = &k;
        let v = &v;
        let a = &gate;
        let a_log = &rate;
        let segments = &Segments { rows, chunks, mixers, decays };
        let op = GatedDelta {
            q,
            k,
            v,
            key_dim: self.key_dim,
            a,
            b: a,
            a_log,
            dt_bias: a_log,
            segments,
            out: &scratch.output,
        };
        self.launch(slicing, &op, None, stream)
    }
}
