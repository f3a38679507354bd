//! The loss of a chunk of logits, and its gradient in their place.

use crate::cuda::{Grid, Module};
use crate::harness::{Case, Lab, ROUNDED, Suite, Work};
use crate::{Dtype, Op, Result, Stream, Tensor, cpu};

const THREADS: usize = 1024;

/// Scores each row of logits against its label, then replaces it by `weight * (softmax - one_hot(label))`.
#[derive(Clone, Copy)]
pub struct CrossEntropy<'a> {
    /// A row per slot. In bf16 the padding that follows a row is overwritten too.
    pub logits: &'a Tensor,
    /// One column of token ids inside the vocabulary.
    pub labels: &'a Tensor,
    /// One f32 column.
    pub weights: &'a Tensor,
    /// Two f32 columns: the unweighted loss, and 1 where the most likely token is the label.
    pub outcomes: &'a Tensor,
}

fn module() -> Module {
    Module::new("cross_entropy", include_str!("cross_entropy.cu")).define("THREADS", THREADS)
}

impl Op for CrossEntropy<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        let slots = self.logits.rows();
        self.logits.expect("the logits", slots, self.logits.cols(), dtype)?;
        self.labels.expect("the labels", slots, 1, Dtype::U32)?;
        self.weights.expect("the slots' weights", slots, 1, Dtype::F32)?;
        self.outcomes.expect("the slots' outcomes", slots, 2, Dtype::F32)
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        stream.threads(|| {
            cpu::for_rows(self.logits, |i, logits: &mut [f32]| {
                let (label, weight) = (self.labels.row::<u32>(i)[0] as usize, self.weights.row::<f32>(i)[0]);
                let (top, of_label) = (cpu::max(logits), logits[label]);
                let correct = of_label == top && !logits[..label].contains(&top);
                let sum = cpu::exp_shifted(logits, top);
                let scale = weight / sum;
                logits.iter_mut().for_each(|logit| *logit *= scale);
                logits[label] -= weight;
                // SAFETY: row `i` of the outcomes goes to this task alone, as that of the logits does.
                unsafe { self.outcomes.row_mut(i) }.copy_from_slice(&[top - of_label + sum.ln(), f32::from(correct)]);
            });
        })
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        let Self { logits, labels, weights, outcomes } = *self;
        let grid = Grid::line(logits.rows(), THREADS);
        // SAFETY: the shapes were validated, and bf16 rows are padded to a multiple of eight.
        unsafe { stream.launch(&module(), "cross_entropy", grid, &[logits, &logits.cols(), labels, weights, outcomes]) }
    }
}

/// Scores random `logits`, with every other label set to the best token.
fn score(lab: &Lab, logits: Tensor) -> Result<Vec<Tensor>> {
    let (logits, slots) = (lab.refill(logits.clone(), 3.0)?, logits.rows());
    let first = lab.stream.read(&logits.slice_rows(0..slots.min(8)))?;
    let best = |row: &[f32]| row.iter().position(|&logit| logit == cpu::max(row));
    let best_of = |i| first.chunks(logits.cols()).nth(i).filter(|_| i % 2 == 0).and_then(best);
    let labels = lab.column((0..slots).map(|i| best_of(i).unwrap_or(logits.cols() - 1 - i % 7)))?;
    let (weights, outcomes) = (lab.random_as(slots, 1, Dtype::F32, 1.0)?, lab.output_as(slots, 2, Dtype::F32)?);
    let op = CrossEntropy { logits: &logits, labels: &labels, weights: &weights, outcomes: &outcomes };
    lab.measure(op, Work::moving(&[&logits, &logits]))?;
    Ok(vec![logits, outcomes.slice_cols(0..1), outcomes.slice_cols(1..2)])
}

pub(super) fn suite() -> Suite {
    let case = |slots, vocabulary| {
        Case::new(format!("cross_entropy {slots} x {vocabulary}"), ROUNDED, move |lab| {
            score(lab, lab.output_as(slots, vocabulary, lab.stream.dtype())?)
        })
    };
    // With a vocabulary of 248,320 the last row starts past element 2^31. Its first columns are enough to show that.
    let far = Case::new("cross_entropy past 2^31 elements", ROUNDED, |lab| {
        score(lab, lab.stream.alloc(8650, 248_320, lab.stream.dtype())?.slice_cols(0..200))
    });
    Suite {
        checks: vec![case(9, 1001), case(5, 50_000), far],
        benches: vec![case(3840, 151_936)],
        modules: vec![module()],
    }
}
