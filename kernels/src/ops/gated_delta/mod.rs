//! The gated delta rule over packed rows: token by token on the CPU, in chunks on a GPU's matrix units.

mod cuda;

use rayon::prelude::*;

use super::Runs;
use crate::harness::{Case, ROUNDED, Suite};
use crate::{Arena, Dtype, Op, OpCost, Operands, Result, Stream, Tensor, cpu};

const CHUNK: usize = 64;
/// The share of a plain product's rate that the chunked kernels reach.
const EFFICIENCY: f64 = 0.13;

/// The rows again with their slots, and the recurrent states that receive each row's last `S`.
pub(super) type FinalStates<'a> = Option<(&'a Runs, &'a Tensor)>;

/// Where a micro-batch's rows and chunks lie, with the working memory that all its gated delta layers share.
pub struct Segments {
    /// (first token, length) of each row.
    rows: Tensor,
    /// The same for each chunk.
    chunks: Tensor,
    mixers: Tensor,
    decays: Tensor,
}

impl Segments {
    /// The segments of rows packed one after another, for a layer with `heads` value heads.
    pub fn new(stream: &Stream, arena: &Arena, lengths: &[usize], heads: usize) -> Result<Self> {
        let mut rows = Vec::new();
        let mut chunks = Vec::new();
        let mut tokens = 0;
        for &length in lengths.iter().filter(|&&length| length > 0) {
            rows.push([tokens as u32, length as u32]);
            chunks.extend((0..length).step_by(CHUNK).map(|at| [(tokens + at) as u32, CHUNK.min(length - at) as u32]));
            tokens += length;
        }
        // Each table gets room for the worst case, so that the memory taken depends on the tokens alone.
        let upload = |pairs: &[[u32; 2]]| -> Result<Tensor> {
            let table = arena.take_as(tokens, 2, Dtype::U32)?.slice_rows(0..pairs.len());
            stream.write(&table, pairs.as_flattened())?;
            Ok(table)
        };
        Ok(Self {
            rows: upload(&rows)?,
            chunks: upload(&chunks)?,
            mixers: arena.take(tokens, heads * 2 * CHUNK)?,
            decays: arena.take_as(heads, 2 * tokens, Dtype::F32)?,
        })
    }
}

/// Per value head and from a zero state `S` at each row's start: `S *= exp(g)`, `S += k ⊗ (beta (v - Sᵀk))`,
/// `out = Sᵀq`, with `beta = sigmoid(b)` and `g = -exp(a_log) softplus(a + dt_bias)`.
#[derive(Clone, Copy)]
pub struct GatedDelta<'a> {
    /// Normalised queries; each head serves a group of neighbouring value heads.
    pub q: &'a Tensor,
    /// Normalised keys, like `q`.
    pub k: &'a Tensor,
    /// Values.
    pub v: &'a Tensor,
    /// Dimensions in a head of `q` and `k`.
    pub key_dim: usize,
    /// A column per value head.
    pub a: &'a Tensor,
    /// Like `a`.
    pub b: &'a Tensor,
    /// One f32 per value head.
    pub a_log: &'a Tensor,
    /// Like `a_log`.
    pub dt_bias: &'a Tensor,
    /// The rows.
    pub segments: &'a Segments,
    /// Like `v`.
    pub out: &'a Tensor,
}

impl GatedDelta<'_> {
    pub(super) fn heads(&self) -> usize {
        self.a.cols()
    }

    pub(super) fn key_heads(&self) -> usize {
        self.q.cols() / self.key_dim
    }

    pub(super) fn value_dim(&self) -> usize {
        self.v.cols() / self.heads()
    }

    pub(super) fn row_count(&self) -> usize {
        self.segments.rows.rows()
    }

    pub(super) fn run(&self, last: FinalStates<'_>, stream: &Stream) -> Result<()> {
        if stream.device().is_gpu() {
            return cuda::run(self, last, stream);
        }
        let rows = &self.segments.rows;
        let heads = self.heads();
        stream.threads(|| {
            (0..rows.rows() * heads).into_par_iter().for_each(|task| {
                let [first, length] = [0, 1].map(|i| rows.row::<u32>(task / heads)[i] as usize);
                let state = cpu::vectorised(|| self.scan(first..first + length, task % heads));
                if let Some((runs, states)) = last {
                    // SAFETY: this head of this slot belongs to this task alone.
                    let stored = unsafe { states.row_mut(runs.read(task / heads).slot * heads + task % heads) };
                    stored[..state.len()].copy_from_slice(&state);
                }
            });
        })
    }

    /// Returns the last state.
    #[inline(always)]
    fn scan(&self, tokens: std::ops::Range<usize>, head: usize) -> Vec<f32> {
        let key_dim = self.key_dim;
        let value_dim = self.value_dim();
        let key_col = head / (self.heads() / self.key_heads()) * key_dim;
        let out = self.out.slice_cols(head * value_dim..(head + 1) * value_dim);
        let mut state = vec![0.0; key_dim * value_dim];
        let mut update = vec![0.0; value_dim];
        for token in tokens {
            let [q, k] = [self.q, self.k].map(|tensor| &tensor.row::<f32>(token)[key_col..][..key_dim]);
            update.copy_from_slice(&self.v.row(token)[head * value_dim..][..value_dim]);
            let gates = gates([self.a, self.b, self.a_log, self.dt_bias], token, head);
            // SAFETY: this head of this token belongs to this task alone.
            recur(&mut state, [q, k], &mut update, gates, unsafe { out.row_mut::<f32>(token) });
        }
        state
    }
}

/// A token's decay and beta for one head.
#[inline(always)]
pub(super) fn gates([a, b, a_log, dt_bias]: [&Tensor; 4], token: usize, head: usize) -> (f32, f32) {
    let x = a.row::<f32>(token)[head] + dt_bias.row::<f32>(0)[head];
    let softplus = if x > 20.0 { x } else { x.exp().ln_1p() };
    (cpu::exp(-a_log.row::<f32>(0)[head].exp() * softplus), cpu::sigmoid(b.row(token)[head]))
}

/// One token of the rule on the CPU. The value `v` is used up.
#[inline(always)]
pub(super) fn recur(state: &mut [f32], [q, k]: [&[f32]; 2], v: &mut [f32], (decay, beta): (f32, f32), out: &mut [f32]) {
    for (state, &k) in state.chunks_mut(v.len()).zip(k) {
        state.iter_mut().for_each(|state| *state *= decay);
        cpu::add_scaled(v, -k, state);
    }
    out.fill(0.0);
    for (state, (&q, &k)) in state.chunks_mut(v.len()).zip(q.iter().zip(k)) {
        cpu::add_scaled(state, beta * k, v);
        cpu::add_scaled(out, q, state);
    }
}

impl Op for GatedDelta<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        let tokens = self.segments.mixers.rows();
        let heads = self.segments.decays.rows();
        self.q.expect("the delta rule's queries", tokens, self.q.cols().next_multiple_of(self.key_dim), dtype)?;
        self.k.expect_like("the delta rule's keys", self.q)?;
        self.a.expect("the delta rule's decay gates", tokens, heads.next_multiple_of(self.key_heads()), dtype)?;
        self.b.expect("the delta rule's update gates", tokens, heads, dtype)?;
        self.v.expect("the delta rule's values", tokens, self.v.cols().next_multiple_of(heads), dtype)?;
        self.a_log.expect("A_log", 1, heads, Dtype::F32)?;
        self.dt_bias.expect("dt_bias", 1, heads, Dtype::F32)?;
        self.out.expect_like("the delta rule's output", self.v)
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default()
            .read("q", self.q)
            .read("k", self.k)
            .read("v", self.v)
            .read("a", self.a)
            .read("b", self.b)
            .read("a_log", self.a_log)
            .read("dt_bias", self.dt_bias)
            .update("mixers", &self.segments.mixers)
            .update("decays", &self.segments.decays)
            .write("out", self.out)
    }

    fn cost(&self) -> OpCost {
        OpCost::moving(self.operands().bytes()).multiplying(6 * self.v.count() * self.key_dim, EFFICIENCY)
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        self.run(None, stream)
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        self.run(None, stream)
    }
}

/// With a `rate` of -5 the state lasts for hundreds of tokens, so a fault at a chunk's or a row's edge shows.
fn case(lengths: &'static [usize], (key_heads, heads, dim): (usize, usize, usize), rate: f32) -> Case {
    Case::new(format!("gated_delta {lengths:?} x {key_heads}/{heads} heads of {dim}"), ROUNDED, move |harness| {
        let tokens = lengths.iter().sum();
        let unit = || harness.refill(harness.output(tokens, key_heads * dim)?, (dim as f32).sqrt().recip());
        let q = &unit()?;
        let k = &unit()?;
        let v = &harness.random(tokens, heads * dim)?;
        let out = &harness.output(tokens, heads * dim)?;
        let a = &harness.random(tokens, heads)?;
        let b = &harness.random(tokens, heads)?;
        let dt_bias = &harness.random_as(1, heads, Dtype::F32, 1.0)?;
        let a_log = &harness.stream.tensor(1, heads, &vec![rate; heads])?;
        let arena = Arena::new(&harness.stream, tokens * (heads * (8 * CHUNK + 8) + 16) + 4096)?;
        let segments = &Segments::new(&harness.stream, &arena, lengths, heads)?;
        let op = GatedDelta { q, k, v, key_dim: dim, a, b, a_log, dt_bias, segments, out };
        harness.measure(op)?;
        Ok(vec![out.clone()])
    })
}

pub(super) fn suite() -> Suite {
    let kernel = cuda::Kernel { key_heads: 16, key_dim: 128, heads: 48, value_dim: 128, tokens: 0 };
    Suite {
        checks: vec![
            case(&[1, 63, 64, 65, 200], (2, 6, 128), -5.0),
            case(&[330, 7], (3, 3, 64), -5.0),
            case(&[150], (1, 2, 128), 2.5),
        ],
        benches: vec![case(&[4096], (16, 48, 128), -2.0)],
        modules: kernel.slicings().map(|slicing| kernel.module_of(&slicing)).collect(),
    }
}
