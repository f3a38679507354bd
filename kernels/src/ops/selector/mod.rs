//! DFlash2's selector, which scores a slot's likeliest tokens anew, given the token before.

mod cases;

pub(super) use cases::suite;

use super::{NO_ROW, Outcome, Runs, TopK};
use crate::cuda::{Argument, Grid, Module};
use crate::{Dtype, Op, OpCost, Operands, Result, Stream, Tensor, cpu};

/// A candidate scores its logit plus `sum(predecessors[previous] * hidden * successors[candidate])`.
#[derive(Clone, Copy)]
pub struct Selector<'a> {
    /// Each slot's candidates, from [`TopK`].
    pub tokens: &'a Tensor,
    /// Their logits.
    pub values: &'a Tensor,
    /// Each slot's projection, as wide as the codebooks.
    pub hidden: &'a Tensor,
    /// The predecessors' and the successors' f32 codebook, with a row per token.
    pub codebooks: &'a [Tensor; 2],
}

/// The selector's cross-entropy over the candidates, in which a missing label replaces the weakest. It leaves those
/// candidates in `tokens`, and the unweighted gradient of their scores in `values`.
#[derive(Clone, Copy)]
pub struct Select<'a> {
    /// The candidates.
    pub selector: Selector<'a>,
    /// One column: the true token before each slot.
    pub previous: &'a Tensor,
    /// One column.
    pub labels: &'a Tensor,
    /// One f32 column, for what is added to `d_logits`.
    pub weights: &'a Tensor,
    /// From [`CrossEntropy`](super::CrossEntropy). The loss is added, and a slot is now correct if decoding would be.
    pub outcomes: &'a Tensor,
    /// The logits' gradient, which is added to.
    pub d_logits: &'a Tensor,
}

/// [`Select`] whose candidates and labels are columns of a shortlist's logits. It leaves the candidates as tokens.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct SelectAmong<'a> {
    select: Select<'a>,
    shortlist: Option<&'a Tensor>,
}

/// The gradients of the selector's own terms, after [`Select`].
#[derive(Clone, Copy)]
pub struct SelectBackward<'a> {
    /// As [`Select`] left it.
    pub selector: Selector<'a>,
    /// As there.
    pub previous: &'a Tensor,
    /// One f32 column.
    pub weights: &'a Tensor,
    /// Receives the gradient of `hidden`.
    pub d_hidden: &'a Tensor,
    /// Those of the codebooks are added to these.
    pub d_codebooks: &'a [Tensor; 2],
}

/// Chooses each block's tokens in order, each given the one chosen before.
#[derive(Clone, Copy)]
pub struct Walk<'a> {
    /// The candidates of all slots.
    pub selector: Selector<'a>,
    /// The blocks.
    pub runs: &'a Runs,
    /// One column, of which the anchors are read.
    pub ids: &'a Tensor,
    /// Receives the anchors and the choices; [`NO_ROW`] where the best score is not finite.
    pub out: &'a Tensor,
}

fn module() -> Module {
    Module::new("selector", concat!(include_str!("../runs.cuh"), include_str!("selector.cu")))
}

/// The first of the highest scores, with its place.
fn best(scores: &[f32]) -> (usize, f32) {
    let top = cpu::max(scores);
    (scores.iter().position(|&score| score == top).unwrap_or(0), top)
}

impl Selector<'_> {
    /// Also holds `columns` of token ids against the number of slots.
    fn validate(&self, columns: &[&Tensor], dtype: Dtype) -> Result<()> {
        let slots = self.tokens.rows();
        let count = self.tokens.cols().min(TopK::MOST);
        let rank = self.hidden.cols();
        self.tokens.expect("the candidates", slots, count, Dtype::U32)?;
        self.values.expect("the candidates' logits", slots, count, Dtype::F32)?;
        self.hidden.expect("the selector's projection", slots, rank, dtype)?;
        columns.iter().try_for_each(|column| column.expect("the slots' tokens", slots, 1, Dtype::U32))?;
        self.codebooks.iter().try_for_each(|book| book.expect("a codebook", self.codebooks[0].rows(), rank, Dtype::F32))
    }

    /// Its operands besides the candidates.
    fn operands(&self) -> Operands<'_> {
        Operands::default()
            .read("hidden", self.hidden)
            .read("predecessors", &self.codebooks[0])
            .read("successors", &self.codebooks[1])
    }

    /// The cost of so many passes over the candidates' rows of a codebook.
    fn cost(&self, passes: usize) -> OpCost {
        OpCost::moving(passes * Dtype::F32.bytes(self.tokens.count(), self.hidden.cols()))
    }

    /// `predecessors[previous] * hidden`.
    fn query(&self, slot: usize, previous: u32) -> Vec<f32> {
        let predecessor = self.codebooks[0].row::<f32>(previous as usize);
        predecessor.iter().zip(self.hidden.row::<f32>(slot)).map(|(a, b)| a * b).collect()
    }

    fn scores(&self, slot: usize, previous: u32, tokens: &[u32], logits: &[f32]) -> Vec<f32> {
        let query = self.query(slot, previous);
        let score = |(&token, logit)| logit + cpu::dot(&query, self.codebooks[1].row(token as usize));
        tokens.iter().zip(logits).map(score).collect()
    }

    /// # Safety
    /// `more` must be the kernel's other parameters, and everything must have been validated.
    unsafe fn launch(&self, function: &'static str, grid: Grid, more: &[&dyn Argument], stream: &Stream) -> Result<()> {
        let Self { tokens, values, hidden, codebooks: [predecessors, successors] } = *self;
        let args: [&dyn Argument; _] =
            [tokens, values, hidden, predecessors, successors, &tokens.cols(), &hidden.cols()];
        // SAFETY: passed on to the caller.
        unsafe { stream.launch(&module(), function, grid, &[&args[..], more].concat()) }
    }
}

impl<'a> Select<'a> {
    /// The same for logits whose columns are the tokens in one column, or with none the whole vocabulary.
    pub fn among(self, shortlist: Option<&'a Tensor>) -> SelectAmong<'a> {
        SelectAmong { select: self, shortlist }
    }
}

impl Op for Select<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        self.among(None).validate(dtype)
    }

    fn operands(&self) -> Operands<'_> {
        self.selector
            .operands()
            .update("tokens", self.selector.tokens)
            .update("values", self.selector.values)
            .read("previous", self.previous)
            .read("labels", self.labels)
            .read("weights", self.weights)
            .update("outcomes", self.outcomes)
            .update("d_logits", self.d_logits)
    }

    fn cost(&self) -> OpCost {
        self.selector.cost(1)
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        self.among(None).cpu(stream)
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        self.among(None).cuda(stream)
    }
}

impl Op for SelectAmong<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        let Select { selector, previous, labels, weights, outcomes, d_logits } = self.select;
        let slots = labels.rows();
        let columns = self.shortlist.unwrap_or(&selector.codebooks[0]).rows();
        selector.validate(&[previous, labels], dtype)?;
        self.shortlist.iter().try_for_each(|tokens| tokens.expect("the shortlist", columns, 1, Dtype::U32))?;
        weights.expect("the slots' weights", slots, 1, Dtype::F32)?;
        d_logits.expect("the logits' gradient", slots, columns, dtype)?;
        Outcome::expect(outcomes, slots)
    }

    fn operands(&self) -> Operands<'_> {
        self.select.operands().read("shortlist", self.shortlist)
    }

    fn cost(&self) -> OpCost {
        self.select.cost()
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        let Select { selector, previous, labels, weights, outcomes, d_logits } = self.select;
        stream.threads(|| {
            cpu::for_rows(d_logits, |slot, d_logits: &mut [f32]| {
                // SAFETY: row `slot` of each goes to this task alone, as that of the logits' gradient does.
                let (tokens, values, outcome) = unsafe {
                    (selector.tokens.row_mut::<u32>(slot), selector.values.row_mut(slot), outcomes.row_mut::<f32>(slot))
                };
                let outcome = &mut bytemuck::cast_slice_mut::<_, Outcome>(outcome)[0];
                let label = labels.row(slot)[0];
                let found = tokens.iter().position(|&token| token == label);
                let place = found.unwrap_or(tokens.len() - 1);
                (tokens[place], values[place]) = (label, outcome.of_label);
                let columns = tokens.to_vec();
                if let Some(shortlist) = self.shortlist {
                    tokens.iter_mut().for_each(|token| *token = shortlist.row(*token as usize)[0]);
                }
                let mut scores = selector.scores(slot, previous.row(slot)[0], tokens, values);
                let (chosen, top) = best(&scores);
                let of_label = scores[place];
                let sum = cpu::exp_shifted(&mut scores, top);
                outcome.loss += top - of_label + sum.ln();
                outcome.correct = f32::from(found == Some(chosen));
                for (candidate, (d_score, column)) in values.iter_mut().zip(columns).enumerate() {
                    *d_score = scores[candidate] / sum - f32::from(candidate == place);
                    d_logits[column as usize] += weights.row::<f32>(slot)[0] * *d_score;
                }
            });
        })
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        let Select { selector, previous, labels, weights, outcomes, d_logits } = self.select;
        let grid = Grid::line(labels.rows(), 32);
        // SAFETY: the shapes were validated, and tokens lie inside the vocabulary.
        unsafe {
            selector.launch("learn", grid, &[previous, labels, weights, outcomes, d_logits, &self.shortlist], stream)
        }
    }
}

impl Op for SelectBackward<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        self.selector.validate(&[self.previous], dtype)?;
        self.weights.expect("the slots' weights", self.previous.rows(), 1, Dtype::F32)?;
        self.d_hidden.expect_like("the gradient of the selector's projection", self.selector.hidden)?;
        self.d_codebooks.iter().try_for_each(|d| d.expect_like("a codebook's gradient", &self.selector.codebooks[0]))
    }

    fn operands(&self) -> Operands<'_> {
        self.selector
            .operands()
            .read("tokens", self.selector.tokens)
            .read("values", self.selector.values)
            .read("previous", self.previous)
            .read("weights", self.weights)
            .write("d_hidden", self.d_hidden)
            .update("d_predecessors", &self.d_codebooks[0])
            .update("d_successors", &self.d_codebooks[1])
    }

    fn cost(&self) -> OpCost {
        self.selector.cost(3)
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        let Self { selector, previous, weights, d_hidden, d_codebooks: [d_predecessors, d_successors] } = *self;
        let [predecessors, successors] = selector.codebooks;
        // One slot after another, since they share rows of the codebooks.
        stream.threads(|| {
            for slot in 0..previous.rows() {
                let before = previous.row::<u32>(slot)[0];
                let weight = weights.row::<f32>(slot)[0];
                let query = selector.query(slot, before);
                let mut d_query = vec![0.0; d_hidden.cols()];
                for (&token, d) in selector.tokens.row::<u32>(slot).iter().zip(selector.values.row::<f32>(slot)) {
                    cpu::add_scaled(&mut d_query, weight * d, successors.row(token as usize));
                    // SAFETY: the gradients are this operation's alone.
                    cpu::add_scaled(unsafe { d_successors.row_mut(token as usize) }, weight * d, &query);
                }
                let predecessor = predecessors.row::<f32>(before as usize);
                let hidden = selector.hidden.row::<f32>(slot);
                // SAFETY: as above.
                let (d_predecessor, d_hidden) =
                    unsafe { (d_predecessors.row_mut::<f32>(before as usize), d_hidden.row_mut::<f32>(slot)) };
                for (i, d) in d_query.iter().enumerate() {
                    d_predecessor[i] += d * hidden[i];
                    d_hidden[i] = d * predecessor[i];
                }
            }
        })
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        let Self { selector, previous, weights, d_hidden, d_codebooks: [d_predecessors, d_successors] } = *self;
        let args: [&dyn Argument; _] = [previous, weights, d_hidden, d_predecessors, d_successors];
        // SAFETY: the shapes were validated, and tokens lie inside the vocabulary.
        unsafe { selector.launch("backward", Grid::line(previous.rows(), 256), &args, stream) }
    }
}

impl Op for Walk<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        self.selector.validate(&[self.ids, self.out], dtype)?;
        self.runs.expect_within([self.ids.rows(), usize::MAX, usize::MAX])
    }

    fn operands(&self) -> Operands<'_> {
        self.selector
            .operands()
            .read("tokens", self.selector.tokens)
            .read("values", self.selector.values)
            .read("runs", &self.runs.table)
            .read("ids", self.ids)
            .write("out", self.out)
    }

    fn cost(&self) -> OpCost {
        self.selector.cost(1)
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        let Self { selector, runs, ids, out } = *self;
        stream.threads(|| {
            for run in (0..runs.count()).map(|index| runs.read(index)) {
                // SAFETY: the output is this operation's alone.
                let write = |slot, token| unsafe { out.row_mut::<u32>(slot)[0] = token };
                let mut previous = ids.row(run.first)[0];
                write(run.first, previous);
                for slot in run.first + 1..run.first + run.count {
                    let tokens = selector.tokens.row(slot);
                    let (chosen, top) = best(&selector.scores(slot, previous, tokens, selector.values.row(slot)));
                    previous = tokens[chosen];
                    write(slot, if top.is_finite() { previous } else { NO_ROW });
                }
            }
        })
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        let Self { selector, runs, ids, out } = *self;
        let grid = Grid::line(runs.count(), 32 * selector.tokens.cols());
        // SAFETY: the shapes were validated, and tokens lie inside the vocabulary.
        unsafe { selector.launch("walk", grid, &[&runs.table, ids, out], stream) }
    }
}
