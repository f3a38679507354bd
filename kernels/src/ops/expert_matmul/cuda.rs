//! The grouped products' tilings, launches and tuning.

use std::fmt;

use super::{ExpertMatmul, Factor};
use crate::cuda::{Argument, Grid, Module, TileMap};
use crate::ops::route::{TILE, tiles_of};
use crate::ops::{Activation, Fill, Fp8, Quantise, Quantised};
use crate::tuner::{Scratch, Tunable};
use crate::{Device, Dtype, Result, Stream, Tensor};

/// The tuner times no more experts than have this many weights together, which is still more than L2 holds.
const TUNED_WEIGHTS: usize = 1 << 27;

macro_rules! source {
    ($($file:literal),*) => {
        concat!(
            include_str!("../../cuda/tiles.cuh"),
            include_str!("../activation.cuh"),
            include_str!("shared.cuh"),
            $(include_str!($file)),*
        )
    };
}

/// A job takes `cols` rows of an expert's matrix, through a ring of `stages` buffers.
#[derive(Clone, Copy)]
pub(super) struct Tiling {
    wgmma: bool,
    warps: usize,
    cols: usize,
    stages: usize,
}

/// The default first.
pub(super) const TILINGS: [Tiling; 4] = [
    Tiling { wgmma: false, warps: 4, cols: 128, stages: 3 },
    Tiling { wgmma: false, warps: 8, cols: 128, stages: 3 },
    Tiling { wgmma: true, warps: 12, cols: 256, stages: 4 },
    Tiling { wgmma: true, warps: 12, cols: 128, stages: 6 },
];

impl Tiling {
    fn shared_memory(&self) -> usize {
        let ring = self.stages * (TILE + self.cols) * 128;
        let columns = 8 * self.cols;
        ring + if self.wgmma { TILE * 128 + 8 * columns + 16 * self.stages } else { columns }
    }
}

impl fmt::Display for Tiling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {TILE} x {}, {} warps", if self.wgmma { "wgmma, TMA" } else { "mma" }, self.cols, self.warps)
    }
}

/// A grouped product at some sizes.
#[derive(Clone, Copy)]
pub(super) struct Kernel {
    pub(super) is_fp8: bool,
    pub(super) has_bias: bool,
    pub(super) activation: Option<Activation>,
    pub(super) experts: usize,
    pub(super) top_k: usize,
    pub(super) inputs: usize,
    pub(super) width: usize,
    /// The bucket of tokens, and the least one.
    pub(super) tokens: (usize, usize),
}

/// The tensors of a launch.
struct Arguments<'a> {
    x: Factor<'a>,
    weights: Factor<'a>,
    bias: Option<&'a Tensor>,
    tokens: &'a Tensor,
    tiles: &'a Tensor,
    out: &'a Tensor,
}

pub(super) fn run(op: &ExpertMatmul<'_>, stream: &Stream) -> Result<()> {
    let ExpertMatmul { x, weights, bias, activation, routing, out } = *op;
    crate::ops::require_vectors(x.values.cols())?;
    crate::ops::require_vectors(out.cols())?;
    let (tokens, top_k) = routing.shape();
    let kernel = Kernel {
        is_fp8: x.scales.is_some(),
        has_bias: bias.is_some(),
        activation,
        experts: routing.experts(),
        top_k,
        inputs: x.values.cols(),
        width: out.cols(),
        tokens: stream.product_bucket(tokens),
    };
    if kernel.is_fp8 {
        stream.device().require_fp8()?;
    }
    let arguments = Arguments { x, weights, bias, tokens: &routing.tokens, tiles: &routing.tiles, out };
    stream.choose(kernel)?.map_or(Ok(()), |tiling| kernel.launch(&tiling, &arguments, stream))
}

impl Kernel {
    pub(super) fn module_of(&self, tiling: &Tiling) -> Module {
        Module::new(Self::KERNEL, if tiling.wgmma { source!("hopper.cu") } else { source!("portable.cu") })
            .define("FP8", self.is_fp8.into())
            .define("BIAS", self.has_bias.into())
            .define("ACTIVATION", self.activation.map_or(0, Activation::code))
            .define("WGMMA", tiling.wgmma.into())
            .define("WARPS", tiling.warps)
            .define("JOB_COLS", tiling.cols)
            .define("STAGES", tiling.stages)
    }

    /// The matrices of one expert that it multiplies by.
    fn halves(&self) -> usize {
        if self.activation.is_some() { 2 } else { 1 }
    }

    fn launch(&self, tiling: &Tiling, arguments: &Arguments<'_>, stream: &Stream) -> Result<()> {
        let Arguments { x, weights, bias, tokens, tiles, out } = *arguments;
        let jobs = tiles.rows() * self.width.div_ceil(tiling.cols / self.halves());
        let threads = tiling.warps * 32;
        let grid =
            if tiling.wgmma { crate::ops::resident(stream, jobs, 1, threads) } else { Grid::line(jobs, threads) };
        let args: [&dyn Argument; _] = [
            x.values,
            &x.scales,
            &self.activation.map(|_| tokens),
            weights.values,
            &weights.scales,
            &bias,
            tiles,
            &tiles.rows(),
            &self.inputs,
            &self.width,
            &self.activation.map_or(0.0, Activation::limit),
            out,
            &TileMap::new(weights.values, tiling.cols / 2, tiling.wgmma)?,
        ];
        let grid = Grid { shared: tiling.shared_memory(), ..grid };
        // SAFETY: the shapes were validated, and the tables name no expert, slot or token past them.
        unsafe { stream.launch(&self.module_of(tiling), "grouped", grid, &args) }
    }

    /// Noise as a factor's values, and in FP8 its scales.
    fn noise(&self, rows: usize, deviation: f32, stream: &Stream) -> Result<[Tensor; 2]> {
        let x = stream.alloc(rows, self.inputs, Dtype::Bf16)?;
        stream.run(Fill::normal(&x, deviation.to_bits().into(), deviation))?;
        if !self.is_fp8 {
            return Ok([x.clone(), x]);
        }
        let out = Quantised::room(&x, false, Fp8::E4m3, stream, |rows, cols, dtype| stream.alloc(rows, cols, dtype))?;
        stream.run(Quantise { x: &x, transpose: false, out: &out }).map(|()| [out.values, out.scales])
    }
}

impl Tunable for Kernel {
    const KERNEL: &'static str = "expert matmul";
    const SOURCE: &'static str = source!("portable.cu", "hopper.cu");
    type Candidate = Tiling;

    fn key(&self) -> String {
        let Self { is_fp8, has_bias, activation, experts, top_k, inputs, width, tokens: (tokens, _) } = *self;
        let form = activation.map_or("down".into(), |activation| format!("{activation:?}"));
        let options = [(is_fp8, " fp8"), (has_bias, " with bias")].map(|(is, word)| if is { word } else { "" });
        format!("{form} {tokens} x {top_k} of {experts} x {inputs} -> {width}{}", options.concat())
    }

    fn smaller(&self) -> Option<Self> {
        let (tokens, least) = self.tokens;
        (tokens > least).then_some(Self { tokens: (tokens / 2, least), ..*self })
    }

    fn candidates(&self, device: &Device) -> Result<Vec<Tiling>> {
        let fits = |tiling: &Tiling| device.gpu().is_some_and(|gpu| gpu.fits(tiling.wgmma, tiling.shared_memory()));
        Ok(TILINGS.into_iter().filter(fits).collect())
    }

    fn module(&self, tiling: &Tiling) -> Option<Module> {
        Some(self.module_of(tiling))
    }

    fn scratch(&self, stream: &Stream) -> Result<Scratch> {
        let (tokens, _) = self.tokens;
        let height = self.halves() * self.width;
        let experts = self.experts.min(TUNED_WEIGHTS.div_ceil(height * self.inputs));
        let mean = (tokens * self.top_k).div_ceil(self.experts);
        let counts: Vec<_> = (0..experts).map(|expert| (mean * (1 + expert % 7)).div_ceil(4)).collect();
        let slots: usize = counts.iter().sum();
        let tiles = tiles_of(&counts);
        let slot_tokens: Vec<_> = (0..slots).map(|slot| (slot * 7919 % tokens) as u32).collect();
        let mut inputs = vec![
            stream.tensor(slots, 1, &slot_tokens)?,
            stream.tensor(tiles.len(), 4, tiles.as_flattened())?,
            stream.alloc(1, experts * height, Dtype::F32)?,
        ];
        inputs.extend(self.noise(if self.activation.is_some() { tokens } else { slots }, 1.0, stream)?);
        inputs.extend(self.noise(experts * height, 0.02, stream)?);
        Ok(Scratch { inputs, output: stream.alloc(slots, self.width, Dtype::Bf16)? })
    }

    fn run(&self, tiling: &Tiling, scratch: &Scratch, stream: &Stream) -> Result<()> {
        let [tokens, tiles, bias] = std::array::from_fn(|i| &scratch.inputs[i]);
        let [x, weights] =
            [3, 5].map(|i| Factor { values: &scratch.inputs[i], scales: self.is_fp8.then(|| &scratch.inputs[i + 1]) });
        let bias = self.has_bias.then_some(bias);
        self.launch(tiling, &Arguments { x, weights, bias, tokens, tiles, out: &scratch.output }, stream)
    }
}
