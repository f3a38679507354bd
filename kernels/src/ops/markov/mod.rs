//! The steps by which DSpark's Markov head chooses a block's tokens, from left to right.

use super::{NO_ROW, Run, Runs};
use crate::cuda::{Argument, Grid, Module};
use crate::harness::{Case, Suite};
use crate::{Dtype, Op, OpCost, Operands, Result, Stream, Tensor, cpu};

const THREADS: usize = 256;
/// The most parts that a row of logits is searched in, so that a single row fills a GPU.
const PARTS: usize = 128;

/// What stays the same along the blocks of a decoding pass.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct MarkovChain<'a> {
    /// A row per slot.
    pub logits: &'a Tensor,
    /// The blocks.
    pub runs: &'a Runs,
    /// One column, of which the anchors are read.
    pub ids: &'a Tensor,
    /// An f32 row per token.
    pub table: &'a Tensor,
    /// A row per block, which each step sets to its token's row of the table.
    pub embedded: &'a Tensor,
    /// [`MarkovChain::WORKING_WIDTH`] f32 columns of working memory per block.
    pub partials: &'a Tensor,
    /// Receives the tokens; [`NO_ROW`] where the best score is not finite.
    pub out: &'a Tensor,
}

/// Gives one slot of each block its token. Blocks that end before it are left as they are.
#[derive(Clone, Copy)]
pub struct MarkovStep<'a> {
    chain: MarkovChain<'a>,
    place: usize,
    bias: Option<&'a Tensor>,
}

impl<'a> MarkovChain<'a> {
    /// The width of `partials`.
    pub const WORKING_WIDTH: usize = 2 * PARTS;

    /// A chain over the blocks in `runs`.
    pub fn new(
        [logits, ids, table]: [&'a Tensor; 3],
        runs: &'a Runs,
        [embedded, partials, out]: [&'a Tensor; 3],
    ) -> Self {
        Self { logits, runs, ids, table, embedded, partials, out }
    }

    /// The step that gives each block's first slot the anchor.
    pub fn start(self) -> MarkovStep<'a> {
        MarkovStep { chain: self, place: 0, bias: None }
    }

    /// The step that gives the slots at `place` the best token by their logits plus their block's row of `bias`.
    pub fn step(self, place: usize, bias: &'a Tensor) -> MarkovStep<'a> {
        MarkovStep { chain: self, place, bias: Some(bias) }
    }
}

fn module() -> Module {
    Module::new("markov", concat!(include_str!("../runs.cuh"), include_str!("markov.cu")))
}

impl Op for MarkovStep<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        let MarkovChain { logits, runs, ids, table, embedded, partials, out } = self.chain;
        let vocabulary = table.rows().min(1 << 24);
        logits.expect("the logits", ids.rows(), vocabulary, dtype)?;
        self.bias.map_or(Ok(()), |bias| bias.expect("the Markov bias", runs.count(), vocabulary, dtype))?;
        table.expect("the Markov embedding", vocabulary, embedded.cols(), Dtype::F32)?;
        embedded.expect("the tokens' embeddings", runs.count(), table.cols(), dtype)?;
        partials.expect("the search's working memory", runs.count(), MarkovChain::WORKING_WIDTH, Dtype::F32)?;
        [ids, out].into_iter().try_for_each(|column| column.expect("the slots' tokens", ids.rows(), 1, Dtype::U32))?;
        runs.expect_within([ids.rows(), usize::MAX, usize::MAX])
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default()
            .read("logits", self.chain.logits)
            .read("bias", self.bias)
            .read("runs", &self.chain.runs.table)
            .read("ids", self.chain.ids)
            .read("table", self.chain.table)
            .update("embedded", self.chain.embedded)
            .write("partials", self.chain.partials)
            .update("out", self.chain.out)
    }

    fn cost(&self) -> OpCost {
        OpCost::moving(2 * self.bias.map_or(0, Tensor::bytes) + 3 * self.chain.embedded.bytes())
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        let Self { chain: MarkovChain { logits, runs, ids, table, embedded, out, .. }, place, bias } = *self;
        stream.threads(|| {
            cpu::for_rows_of(embedded, logits.cols(), |block, embedded: &mut [f32]| {
                let run = runs.read(block);
                if place >= run.count {
                    return;
                }
                let token = bias.map_or(Some(ids.row::<u32>(run.first)[0] as usize), |bias| {
                    let mut scores = logits.row::<f32>(run.first + place).to_vec();
                    cpu::add_scaled(&mut scores, 1.0, bias.row(block));
                    let top = cpu::max(&scores);
                    scores.iter().position(|&score| score == top && top.is_finite())
                });
                embedded.copy_from_slice(table.row(token.unwrap_or(0)));
                // SAFETY: each block has slots of its own.
                unsafe { out.row_mut::<u32>(run.first + place)[0] = token.map_or(NO_ROW, |token| token as u32) };
            });
        })
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        let Self { chain: MarkovChain { logits, runs, ids, table, embedded, partials, out }, place, bias } = *self;
        let parts = bias.map_or(0, |bias| bias.cols().div_ceil(THREADS * 8).min(PARTS));
        if let Some(bias) = bias {
            let grid = Grid { blocks: [runs.count(), parts], threads: THREADS, shared: 0 };
            let args: [&dyn Argument; _] = [logits, bias, &bias.cols(), &runs.table, &place, partials];
            // SAFETY: the shapes were validated, and bf16 rows are padded to a multiple of eight.
            unsafe { stream.launch(&module(), "search", grid, &args) }?;
        }
        let args: [&dyn Argument; _] =
            [partials, &parts, &runs.table, &place, ids, table, &table.cols(), embedded, out];
        // SAFETY: the shapes were validated, and tokens lie inside the vocabulary.
        unsafe { stream.launch(&module(), "advance", Grid::line(runs.count(), THREADS), &args) }
    }
}

fn case(vocabulary: usize, counts: &'static [usize]) -> Case {
    Case::new(format!("markov over {vocabulary} tokens, {} blocks", counts.len()), 0.0, move |harness| {
        let stream = &harness.stream;
        let slots = counts.iter().sum();
        let run = |(block, &count)| Run { first: counts[..block].iter().sum(), count, position: 0, base: 0, slot: 0 };
        let runs = &Runs::new(stream, &harness.arena, &counts.iter().enumerate().map(run).collect::<Vec<_>>())?;
        let logits = &harness.random(slots, vocabulary)?;
        let ids = &harness.column((0..slots).map(|slot| slot * 37 % vocabulary))?;
        let table = &harness.random_as(vocabulary, 40, Dtype::F32, 1.0)?;
        let embedded = harness.output(counts.len(), 40)?;
        let partials = &harness.output_as(counts.len(), MarkovChain::WORKING_WIDTH, Dtype::F32)?;
        let out = &harness.column(0..slots)?;
        let chain = MarkovChain::new([logits, ids, table], runs, [&embedded, partials, out]);
        stream.run(chain.start())?;
        for place in 1..runs.longest() {
            harness.measure(chain.step(place, &harness.random(counts.len(), vocabulary)?))?;
        }
        Ok(vec![harness.as_floats(out)?, embedded])
    })
}

pub(super) fn suite() -> Suite {
    Suite {
        checks: vec![case(61, &[4, 1, 7]), case(300_001, &[3, 2])],
        benches: vec![case(151_936, &[2])],
        modules: vec![module()],
    }
}
