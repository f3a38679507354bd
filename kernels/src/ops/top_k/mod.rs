//! The likeliest tokens of each slot, among which DFlash2's selector chooses.

use crate::cuda::{Argument, Grid, Module};
use crate::harness::{Case, Suite};
use crate::{Dtype, Op, Operands, Result, Stream, Tensor, cpu};

/// A warp for each candidate.
const THREADS: usize = 32 * TopK::MOST;

/// Lists each row's highest logits from the top down, and among equals the lowest token first.
#[derive(Clone, Copy)]
pub struct TopK<'a> {
    /// A row per slot.
    pub logits: &'a Tensor,
    /// Receives as many tokens as it has columns, at most [`TopK::MOST`].
    pub tokens: &'a Tensor,
    /// Receives their logits in f32.
    pub values: &'a Tensor,
}

impl TopK<'_> {
    /// The selector gives each candidate a lane of a warp.
    pub const MOST: usize = 32;
}

fn module() -> Module {
    Module::new("top_k", include_str!("top_k.cu")).define("THREADS", THREADS)
}

impl Op for TopK<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        let slots = self.logits.rows();
        let count = self.tokens.cols().clamp(1, Self::MOST.min(self.logits.cols()));
        self.logits.expect("the logits", slots, self.logits.cols(), dtype)?;
        self.tokens.expect("the candidates", slots, count, Dtype::U32)?;
        self.values.expect("the candidates' logits", slots, count, Dtype::F32)
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default().read("logits", self.logits).write("tokens", self.tokens).write("values", self.values)
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        let Self { logits, tokens, values } = *self;
        stream.threads(|| {
            cpu::for_rows_of(tokens, logits.cols(), |slot, tokens: &mut [u32]| {
                // SAFETY: row `slot` of the values goes to this task alone, as that of the tokens does.
                let values = unsafe { values.row_mut::<f32>(slot) };
                let last = tokens.len() - 1;
                for (token, &logit) in logits.row::<f32>(slot).iter().enumerate() {
                    if token > last && logit <= values[last] {
                        continue;
                    }
                    let place = values[..token.min(last)].partition_point(|&value| value >= logit);
                    tokens.copy_within(place..last, place + 1);
                    values.copy_within(place..last, place + 1);
                    (tokens[place], values[place]) = (token as u32, logit);
                }
            });
        })
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        let Self { logits, tokens, values } = *self;
        let args: [&dyn Argument; _] = [logits, &logits.cols(), tokens, values, &tokens.cols()];
        // A key for each thread, or for each piece of eight in the best threads' shares.
        let entrants = THREADS.max(tokens.cols() * logits.cols().div_ceil(8 * THREADS));
        let grid = Grid { shared: entrants * size_of::<u64>(), ..Grid::line(logits.rows(), THREADS) };
        // SAFETY: the shapes were validated, and bf16 rows are padded to a multiple of eight.
        unsafe { stream.launch(&module(), "top_k", grid, &args) }
    }
}

fn case(slots: usize, vocabulary: usize, count: usize, deviation: f32) -> Case {
    Case::new(format!("top_k {count} of {slots} x {vocabulary}, deviation {deviation}"), 0.0, move |harness| {
        let logits = &harness.refill(harness.output(slots, vocabulary)?, deviation)?;
        let tokens = &harness.stream.alloc(slots, count, Dtype::U32)?;
        let values = harness.output_as(slots, count, Dtype::F32)?;
        harness.measure(TopK { logits, tokens, values: &values })?;
        Ok(vec![harness.as_floats(tokens)?, values])
    })
}

pub(super) fn suite() -> Suite {
    Suite {
        checks: vec![
            case(9, 248_320, 16, 3.0),
            case(40, 1001, 32, 3.0),
            case(3, 19, 19, 3.0),
            case(2, 9000, 16, 0.0),
            case(2, 300_001, 32, 0.01),
        ],
        benches: vec![case(3840, 151_936, 16, 3.0), case(8, 49_152, 16, 3.0)],
        modules: vec![module()],
    }
}
