//! A gated delta layer for decoding: the convolution and the rule, token by token from each row's recurrent state.

use rayon::prelude::*;

use super::gated_delta::{gates, recur};
use super::{Run, Runs};
use crate::cuda::{Argument, Grid, Module};
use crate::harness::{Case, ROUNDED, Suite};
use crate::{Dtype, Op, OpCost, Operands, Result, Stream, Tensor, cpu};

/// [`DeltaConv`](super::DeltaConv) and then [`GatedDelta`](super::GatedDelta), over runs that go on from their slots'
/// states. A run at position 0 starts from nothing.
#[derive(Clone, Copy)]
pub struct DeltaStep<'a> {
    /// All queries, all keys, then all values, before the convolution.
    pub x: &'a Tensor,
    /// Four f32 taps per channel.
    pub taps: &'a Tensor,
    /// Query heads, and key heads as many.
    pub key_heads: usize,
    /// Dimensions in each.
    pub key_dim: usize,
    /// A column per value head.
    pub a: &'a Tensor,
    /// Like `a`.
    pub b: &'a Tensor,
    /// One f32 per value head.
    pub a_log: &'a Tensor,
    /// Like `a_log`.
    pub dt_bias: &'a Tensor,
    /// The rows, each with a slot of its own.
    pub runs: &'a Runs,
    /// f32, a row of [`DeltaStep::state_width`] for each slot and value head.
    pub states: &'a Tensor,
    /// Whether the states move on. Guessed tokens leave them, and those that were right are run again to commit.
    pub commit: bool,
    /// The values' heads, if they are wanted.
    pub out: Option<&'a Tensor>,
}

fn module(key_dim: usize, value_dim: usize) -> Module {
    let source = concat!(include_str!("../runs.cuh"), include_str!("delta_step.cu"));
    Module::new("delta_step", source).define("KEY_DIM", key_dim).define("VALUE_DIM", value_dim)
}

/// The channels of a value head's query, key and value.
pub(super) fn channels([key_heads, key_dim]: [usize; 2], [heads, value_dim]: [usize; 2], head: usize) -> Vec<usize> {
    let query = head / (heads / key_heads) * key_dim;
    let key = key_heads * key_dim + query;
    let value = 2 * key_heads * key_dim + head * value_dim;
    (query..query + key_dim).chain(key..key + key_dim).chain(value..value + value_dim).collect()
}

impl DeltaStep<'_> {
    /// The matrix of the rule, then the head's channels of the last three tokens, the latest first.
    pub fn state_width(key_dim: usize, value_dim: usize) -> usize {
        key_dim * value_dim + 3 * (2 * key_dim + value_dim)
    }

    pub(super) fn value_dim(&self) -> usize {
        self.x.cols().saturating_sub(2 * self.key_heads * self.key_dim) / self.a.cols()
    }

    #[inline(always)]
    fn scan(&self, run: Run, head: usize) {
        let Self { key_heads, key_dim, .. } = *self;
        let heads = self.a.cols();
        let value_dim = self.value_dim();
        let channels = channels([key_heads, key_dim], [heads, value_dim], head);
        // SAFETY: this head of this slot belongs to this task alone.
        let stored = unsafe { self.states.row_mut::<f32>(run.slot * heads + head) };
        let mut state = if run.position == 0 { vec![0.0; stored.len()] } else { stored.to_vec() };
        let (matrix, history) = state.split_at_mut(key_dim * value_dim);
        let mut mixed = vec![0.0; channels.len()];
        let mut result = vec![0.0; value_dim];
        let width = channels.len();
        for token in run.first..run.first + run.count {
            for (i, &channel) in channels.iter().enumerate() {
                let w = self.taps.row::<f32>(channel);
                let now = self.x.row::<f32>(token)[channel];
                let y = w[3] * now + w[2] * history[i] + w[1] * history[width + i] + w[0] * history[2 * width + i];
                mixed[i] = y * cpu::sigmoid(y);
                (history[2 * width + i], history[width + i], history[i]) = (history[width + i], history[i], now);
            }
            let (keys, v) = mixed.split_at_mut(2 * key_dim);
            for (part, factor) in keys.chunks_mut(key_dim).zip([key_dim as f32, 1.0]) {
                let scale = ((cpu::dot(part, part) + 1e-6) * factor).sqrt().recip();
                part.iter_mut().for_each(|y| *y *= scale);
            }
            let (q, k) = keys.split_at(key_dim);
            recur(matrix, [q, k], v, gates([self.a, self.b, self.a_log, self.dt_bias], token, head), &mut result);
            if let Some(out) = self.out.map(|out| out.slice_cols(head * value_dim..(head + 1) * value_dim)) {
                // SAFETY: this head of this token belongs to this task alone.
                unsafe { out.row_mut::<f32>(token) }.copy_from_slice(&result);
            }
        }
        if self.commit {
            stored.copy_from_slice(&state);
        }
    }
}

impl Op for DeltaStep<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        let Self { x, taps, key_heads, key_dim, a, b, a_log, dt_bias, runs, states, out, .. } = *self;
        let tokens = x.rows();
        let heads = a.cols();
        let value_dim = self.value_dim();
        x.expect("the convolution's input", tokens, 2 * key_heads * key_dim + heads * value_dim, dtype)?;
        taps.expect("the convolution's taps", x.cols(), 4, Dtype::F32)?;
        a.expect("the delta rule's decay gates", tokens, heads.next_multiple_of(key_heads), dtype)?;
        b.expect_like("the delta rule's update gates", a)?;
        [a_log, dt_bias].iter().try_for_each(|vector| vector.expect("A_log and dt_bias", 1, heads, Dtype::F32))?;
        states.expect("the recurrent states", states.rows(), Self::state_width(key_dim, value_dim), Dtype::F32)?;
        runs.expect_within([tokens, usize::MAX, states.rows() / heads])?;
        out.map_or(Ok(()), |out| out.expect("the delta rule's output", tokens, heads * value_dim, dtype))
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default()
            .read("x", self.x)
            .read("taps", self.taps)
            .read("a", self.a)
            .read("b", self.b)
            .read("a_log", self.a_log)
            .read("dt_bias", self.dt_bias)
            .read("runs", &self.runs.table)
            .update("states", self.states)
            .write("out", self.out)
    }

    fn cost(&self) -> OpCost {
        let own_states = Dtype::F32.bytes(self.runs.count() * self.a.cols(), self.states.cols());
        OpCost::moving(own_states * (1 + usize::from(self.commit)) + self.x.bytes() + self.out.map_or(0, Tensor::bytes))
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        let heads = self.a.cols();
        stream.threads(|| {
            (0..self.runs.count() * heads).into_par_iter().for_each(|task| {
                cpu::vectorised(
                    #[inline(always)]
                    || self.scan(self.runs.read(task / heads), task % heads),
                );
            });
        })
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        let Self { x, taps, key_heads, key_dim, a, b, a_log, dt_bias, runs, states, commit, out } = *self;
        super::require_head("linear_key_head_dim", key_dim, &[64, 128])?;
        super::require_head("linear_value_head_dim", self.value_dim(), &[64, 128, 256])?;
        let grid = Grid { blocks: [a.cols(), runs.count()], threads: key_dim.max(self.value_dim()), shared: 0 };
        let args: [&dyn Argument; _] =
            [x, taps, a, b, a_log, dt_bias, &runs.table, states, &key_heads, &usize::from(commit), &out];
        // SAFETY: the shapes were validated, and the runs against them.
        unsafe { stream.launch(&module(key_dim, self.value_dim()), "step", grid, &args) }
    }
}

/// Rows of (position, count), with (key heads, their dimensions) and the same for values.
fn case(
    rows: Vec<(usize, usize)>,
    (key_heads, key_dim): (usize, usize),
    (heads, value_dim): (usize, usize),
    commit: bool,
) -> Case {
    let name =
        format!("delta_step {} x {:?}, {heads} heads of {key_dim} x {value_dim}, commit {commit}", rows.len(), rows[0]);
    Case::new(name, ROUNDED, move |harness| {
        let mut runs = Vec::new();
        let mut tokens = 0;
        for (slot, &(position, count)) in (1..=rows.len()).rev().zip(&rows) {
            runs.push(Run { first: tokens, count, position, base: 0, slot });
            tokens += count;
        }
        let runs = &Runs::new(&harness.stream, &harness.arena, &runs)?;
        let channels = 2 * key_heads * key_dim + heads * value_dim;
        let x = &harness.random(tokens, channels)?;
        let taps = &harness.random_as(channels, 4, Dtype::F32, 0.5)?;
        let a = &harness.random(tokens, heads)?;
        let b = &harness.random(tokens, heads)?;
        let out = &harness.output(tokens, heads * value_dim)?;
        let a_log = &harness.stream.tensor(1, heads, &vec![-3f32; heads])?;
        let dt_bias = &harness.random_as(1, heads, Dtype::F32, 1.0)?;
        let states = &harness.random_as(
            (rows.len() + 1) * heads,
            DeltaStep::state_width(key_dim, value_dim),
            Dtype::F32,
            0.5,
        )?;
        let op = DeltaStep { x, taps, key_heads, key_dim, a, b, a_log, dt_bias, runs, states, commit, out: Some(out) };
        harness.measure(op)?;
        Ok(vec![out.clone(), states.clone()])
    })
}

pub(super) fn suite() -> Suite {
    Suite {
        checks: vec![
            case(vec![(0, 70), (9, 1), (3, 2)], (2, 128), (6, 128), true),
            case(vec![(5, 16), (0, 2)], (1, 64), (2, 128), false),
            case(vec![(5, 4)], (2, 128), (2, 64), true),
        ],
        benches: vec![
            case(vec![(9, 1); 128], (16, 128), (48, 128), true),
            case(vec![(0, 1024)], (16, 128), (48, 128), true),
        ],
        modules: vec![module(128, 128)],
    }
}
