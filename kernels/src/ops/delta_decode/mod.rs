//! A gated delta layer for plain decoding, which on a GPU reads a recurrent state for each token and seldom writes it.

use super::{DeltaStep, Run, Runs};
use crate::cuda::{Argument, Grid, Module};
use crate::harness::{Case, ROUNDED, Suite};
use crate::{Dtype, Error, Op, OpCost, Operands, Result, Stream, Tensor};

/// The tokens between two writes of a state. With more, reading the backlog costs what fewer writes save.
const UPDATES: usize = 8;
/// A backlog's count and decays take a whole line of the cache.
const HEADER: usize = 32;

/// A [`DeltaStep`] that commits one token of each row.
///
/// A GPU collects the rule's rank-one updates in a backlog, and adds them to the state when that is full. So once it has
/// run on a slot, only this operation can go on from there. The CPU keeps no backlog.
#[derive(Clone, Copy)]
pub struct DeltaDecode<'a> {
    step: DeltaStep<'a>,
    backlogs: &'a Tensor,
}

fn module(key_dim: usize, value_dim: usize) -> Module {
    let source = concat!(include_str!("../runs.cuh"), include_str!("delta_decode.cu"));
    Module::new("delta_decode", source)
        .define("UPDATES", UPDATES)
        .define("KEY_DIM", key_dim)
        .define("VALUE_DIM", value_dim)
}

impl<'a> DeltaDecode<'a> {
    /// `backlogs` has an f32 row of [`DeltaDecode::backlog_width`] for each row of the states. Zeros are an empty one.
    pub fn new(step: DeltaStep<'a>, backlogs: &'a Tensor) -> Self {
        Self { step, backlogs }
    }

    /// A count, then the updates' decays, keys and values.
    pub fn backlog_width(key_dim: usize, value_dim: usize) -> usize {
        HEADER + UPDATES * (key_dim + value_dim)
    }
}

impl Op for DeltaDecode<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        let Self { step, backlogs } = *self;
        step.validate(dtype)?;
        if !step.commit || step.out.is_none() || step.runs.longest > 1 || step.runs.count() != step.x.rows() {
            return Err(Error::Unsupported("a backlog takes one committed token of each row, with an output".into()));
        }
        let width = Self::backlog_width(step.key_dim, step.value_dim());
        backlogs.expect("the recurrent states' backlogs", step.states.rows(), width, Dtype::F32)
    }

    fn operands(&self) -> Operands<'_> {
        self.step.operands().update("backlogs", self.backlogs)
    }

    /// The mean over the tokens between two writes.
    fn cost(&self) -> OpCost {
        let DeltaStep { x, a, runs, states, out, .. } = self.step;
        let each = states.cols() + states.cols() / UPDATES + self.backlogs.cols() * (UPDATES + 3) / (2 * UPDATES);
        OpCost::moving(Dtype::F32.bytes(runs.count() * a.cols(), each) + x.bytes() + out.map_or(0, Tensor::bytes))
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        self.step.cpu(stream)
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        let DeltaStep { x, taps, key_heads, key_dim, a, b, a_log, dt_bias, runs, states, out, .. } = self.step;
        let value_dim = self.step.value_dim();
        super::require_head("linear_key_head_dim", key_dim, &[64, 128])?;
        super::require_head("linear_value_head_dim", value_dim, &[64, 128, 256])?;
        let grid = Grid { blocks: [a.cols(), runs.count()], threads: key_dim.max(value_dim), shared: 0 };
        let args: [&dyn Argument; _] =
            [x, taps, a, b, a_log, dt_bias, &runs.table, states, self.backlogs, &key_heads, &out];
        // SAFETY: the shapes were validated, and the runs against them.
        unsafe { stream.launch(&module(key_dim, value_dim), "decode", grid, &args) }
    }
}

/// So many steps, which row `n` joins after `n % 3`. The first row starts from nothing. States differ between the back
/// ends, so they are checked through later outputs.
fn case(rows: usize, steps: usize, (key_heads, key_dim): (usize, usize), (heads, value_dim): (usize, usize)) -> Case {
    let name = format!("delta_decode {rows} rows, {steps} steps, {heads} heads of {key_dim} x {value_dim}");
    Case::new(name, ROUNDED, move |harness| {
        let channels = 2 * key_heads * key_dim + heads * value_dim;
        let taps = &harness.random_as(channels, 4, Dtype::F32, 0.5)?;
        let a_log = &harness.stream.tensor(1, heads, &vec![-3f32; heads])?;
        let dt_bias = &harness.random_as(1, heads, Dtype::F32, 1.0)?;
        let slots = (rows + 1) * heads;
        let states = &harness.random_as(slots, DeltaStep::state_width(key_dim, value_dim), Dtype::F32, 0.5)?;
        let backlogs = &harness.stream.alloc(slots, DeltaDecode::backlog_width(key_dim, value_dim), Dtype::F32)?;
        let advance = |step: usize| {
            let joined = (0..rows).filter(|row| row % steps.min(3) <= step).enumerate();
            let run = |(first, row)| Run { first, count: 1, position: row + step, base: 0, slot: rows - row };
            let runs = &Runs::new(&harness.stream, &harness.arena, &joined.map(run).collect::<Vec<_>>())?;
            let [x, a, b] = &harness
                .random(runs.count(), channels + 2 * heads.next_multiple_of(8))?
                .split([channels, heads, heads]);
            let out = harness.output(runs.count(), heads * value_dim)?;
            let step = DeltaStep {
                x,
                taps,
                key_heads,
                key_dim,
                a,
                b,
                a_log,
                dt_bias,
                runs,
                states,
                commit: true,
                out: Some(&out),
            };
            harness.measure(DeltaDecode::new(step, backlogs)).map(|()| out)
        };
        (0..steps).map(advance).collect()
    })
}

pub(super) fn suite() -> Suite {
    Suite {
        checks: vec![
            case(4, 28, (2, 128), (6, 128)),
            case(2, 20, (1, 64), (2, 256)),
            case(2, 20, (2, 128), (2, 64)),
            case(2, 20, (1, 64), (1, 64)),
        ],
        benches: vec![case(256, 1, (16, 128), (48, 128))],
        modules: vec![module(128, 128), module(64, 256), module(128, 64)],
    }
}
