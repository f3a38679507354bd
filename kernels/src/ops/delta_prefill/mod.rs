//! The gated delta rule over whole prompts, in chunks, leaving the recurrent states from which decoding goes on.

use super::delta_step::channels;
use super::{DeltaDecode, DeltaStep, GatedDelta, Run, Runs, Segments};
use crate::cuda::{Argument, Grid, Module};
use crate::harness::{Case, ROUNDED, Suite};
use crate::{Arena, Dtype, Op, OpCost, Operands, Result, Stream, Tensor};

/// A [`GatedDelta`] that writes the states which a [`DeltaStep`] over the same tokens would commit.
#[derive(Clone, Copy)]
pub struct DeltaPrefill<'a> {
    rule: GatedDelta<'a>,
    x: &'a Tensor,
    runs: &'a Runs,
    states: &'a Tensor,
    backlogs: Option<&'a Tensor>,
}

impl<'a> DeltaPrefill<'a> {
    /// `x` is what was convolved into the rule's inputs, and `runs` are the rule's rows, each from position 0.
    pub fn new(rule: GatedDelta<'a>, x: &'a Tensor, runs: &'a Runs, states: &'a Tensor) -> Self {
        Self { rule, x, runs, states, backlogs: None }
    }

    /// Also empties those slots' backlogs, so that [`DeltaDecode`] can go on from them.
    pub fn emptying(self, backlogs: Option<&'a Tensor>) -> Self {
        Self { backlogs, ..self }
    }
}

fn module() -> Module {
    Module::new("delta_prefill", concat!(include_str!("../runs.cuh"), include_str!("history.cu")))
}

impl Op for DeltaPrefill<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        let Self { rule, x, runs, states, backlogs } = *self;
        rule.validate(dtype)?;
        x.expect("the convolution's input", rule.q.rows(), 2 * rule.q.cols() + rule.v.cols(), dtype)?;
        let width = DeltaStep::state_width(rule.key_dim, rule.value_dim());
        states.expect("the recurrent states", states.rows(), width, Dtype::F32)?;
        let width = DeltaDecode::backlog_width(rule.key_dim, rule.value_dim());
        backlogs
            .map_or(Ok(()), |all| all.expect("the recurrent states' backlogs", states.rows(), width, Dtype::F32))?;
        runs.table.expect("the prompts", rule.row_count(), runs.table.cols(), Dtype::U32)?;
        runs.expect_within([x.rows(), usize::MAX, states.rows() / rule.heads()])
    }

    fn operands(&self) -> Operands<'_> {
        self.rule
            .operands()
            .read("x", self.x)
            .read("runs", &self.runs.table)
            .write("states", self.states)
            .write("backlogs", self.backlogs)
    }

    fn cost(&self) -> OpCost {
        self.rule.cost()
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        let Self { rule, x, runs, states, .. } = *self;
        rule.run(Some((runs, states)), stream)?;
        stream.threads(|| {
            for head in 0..rule.heads() {
                let channels = channels([rule.key_heads(), rule.key_dim], [rule.heads(), rule.value_dim()], head);
                for Run { first, count, slot, .. } in (0..runs.count()).map(|index| runs.read(index)) {
                    // SAFETY: the states are this operation's alone, and one row is borrowed at a time.
                    let state = unsafe { states.row_mut::<f32>(slot * rule.heads() + head) };
                    for (at, value) in state[rule.key_dim * rule.value_dim()..].iter_mut().enumerate() {
                        let token = count.checked_sub(at / channels.len() + 1);
                        *value = token.map_or(0.0, |token| x.row(first + token)[channels[at % channels.len()]]);
                    }
                }
            }
        })
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        let Self { rule, x, runs, states, .. } = *self;
        rule.run(Some((runs, states)), stream)?;
        let grid = Grid { blocks: [rule.heads(), runs.count()], threads: 128, shared: 0 };
        let args: [&dyn Argument; _] =
            [x, &runs.table, &rule.key_heads(), &rule.key_dim, &rule.value_dim(), states, &self.backlogs];
        // SAFETY: the shapes were validated, and the runs against them.
        unsafe { stream.launch(&module(), "history", grid, &args) }
    }
}

fn case(lengths: &'static [usize], (key_heads, key_dim): (usize, usize), (heads, value_dim): (usize, usize)) -> Case {
    Case::new(format!("delta_prefill {lengths:?}, {heads} heads of {key_dim} x {value_dim}"), ROUNDED, move |harness| {
        let tokens = lengths.iter().sum();
        let run = |i: usize| Run {
            first: lengths[..i].iter().sum(),
            count: lengths[i],
            position: 0,
            base: 0,
            slot: lengths.len() - i,
        };
        let runs = &Runs::new(&harness.stream, &harness.arena, &(0..lengths.len()).map(run).collect::<Vec<_>>())?;
        let widths = [key_heads * key_dim, key_heads * key_dim, heads * value_dim];
        let x = &harness.refill(harness.output(tokens, widths.iter().sum())?, (key_dim as f32).sqrt().recip())?;
        let [q, k, v] = &x.split(widths);
        let a = &harness.random(tokens, heads)?;
        let a_log = &harness.stream.tensor(1, heads, &vec![-4f32; heads])?;
        let arena = Arena::new(&harness.stream, tokens * (heads * 520 + 16) + 4096)?;
        let segments = &Segments::new(&harness.stream, &arena, lengths, heads)?;
        let out = &harness.output(tokens, heads * value_dim)?;
        let states = harness.random_as(
            (lengths.len() + 1) * heads,
            DeltaStep::state_width(key_dim, value_dim),
            Dtype::F32,
            0.05,
        )?;
        let dt_bias = &harness.random_as(1, heads, Dtype::F32, 1.0)?;
        let rule = GatedDelta { q, k, v, key_dim, a, b: a, a_log, dt_bias, segments, out };
        harness.measure(DeltaPrefill::new(rule, x, runs, &states))?;
        Ok([out.clone()]
            .into_iter()
            .chain(states.split([key_dim * value_dim, states.cols() - key_dim * value_dim]))
            .collect())
    })
}

pub(super) fn suite() -> Suite {
    Suite {
        checks: vec![case(&[1, 64, 2, 200], (2, 128), (6, 128)), case(&[65, 7], (1, 64), (2, 256))],
        benches: vec![case(&[1024], (16, 128), (48, 128))],
        modules: vec![module()],
    }
}
