//! The loss of a chunk of logits, and its gradient in their place.

mod rounded;

pub use rounded::CrossEntropyQuantise;

use super::TeacherLogits;
use crate::cuda::{Argument, Grid, Module};
use crate::harness::{Case, Harness, ROUNDED, Suite};
use crate::{Dtype, Op, Operands, Result, Stream, Tensor, cpu};

const THREADS: usize = 1024;

/// How one slot fared: a row of a tensor of outcomes.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Outcome {
    /// Unweighted.
    pub loss: f32,
    /// 1 where the drafter's choice is the label.
    pub correct: f32,
    /// The label's logit.
    pub of_label: f32,
    /// The logsumexp of the logits.
    pub log_sum: f32,
}

impl Outcome {
    /// The f32 columns that one takes.
    pub const WIDTH: usize = size_of::<Self>() / size_of::<f32>();

    pub(super) fn at(outcomes: &Tensor, slot: usize) -> Self {
        bytemuck::cast_slice(outcomes.row::<f32>(slot))[0]
    }

    pub(super) fn expect(outcomes: &Tensor, slots: usize) -> Result<()> {
        outcomes.expect("the slots' outcomes", slots, Self::WIDTH, Dtype::F32)
    }
}

/// Scores each row of logits against its label, then replaces it by `weight * (softmax - one_hot(label))`.
#[derive(Clone, Copy)]
pub struct CrossEntropy<'a> {
    /// A row per slot. In bf16 the padding that follows a row is overwritten too.
    pub logits: &'a Tensor,
    /// One column of token ids inside the vocabulary.
    pub labels: &'a Tensor,
    /// A [`TeacherLogits`] that has run. Its distribution takes the place of `one_hot`, and the loss is the KL divergence.
    pub teacher: Option<TeacherLogits<'a>>,
    /// One f32 column.
    pub weights: &'a Tensor,
    /// An [`Outcome`] per slot, in a tensor of their own.
    pub outcomes: &'a Tensor,
}

fn module(is_soft: bool) -> Module {
    let source = concat!(include_str!("../logits.cuh"), include_str!("cross_entropy.cu"));
    Module::new("cross_entropy", source).define("THREADS", THREADS).define("SOFT", is_soft.into())
}

impl Op for CrossEntropy<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        let slots = self.logits.rows();
        let vocabulary = self.logits.cols();
        self.logits.expect("the logits", slots, vocabulary, dtype)?;
        self.labels.expect("the labels", slots, 1, Dtype::U32)?;
        self.weights.expect("the slots' weights", slots, 1, Dtype::F32)?;
        if let Some(teacher) = self.teacher {
            teacher.validate(dtype)?;
            teacher.labels.expect_like("the teacher's labels", self.labels)?;
            teacher.logits.expect("the teacher's logits", teacher.logits.rows(), vocabulary, dtype)?;
        }
        Outcome::expect(self.outcomes, slots)
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default()
            .update("logits", self.logits)
            .read("labels", self.labels)
            .read("weights", self.weights)
            .write("outcomes", self.outcomes)
            .read("teacher", self.teacher.map(|t| t.logits))
            .read("summaries", self.teacher.map(|t| t.summaries))
            .read("of_slots", self.teacher.map(|t| t.of_slots))
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        stream.threads(|| {
            cpu::for_rows(self.logits, |i, logits: &mut [f32]| {
                let label = self.labels.row::<u32>(i)[0] as usize;
                let weight = self.weights.row::<f32>(i)[0];
                let top = cpu::max(logits);
                let of_label = logits[label];
                let correct = f32::from(of_label == top && !logits[..label].contains(&top));
                let distribution = self.teacher.map(|teacher| teacher.distribution(i));
                let aim = distribution
                    .as_ref()
                    .map_or(of_label, |distribution| distribution.expected(logits) + distribution.entropy);
                let sum = cpu::exp_shifted(logits, top);
                let scale = weight / sum;
                logits.iter_mut().for_each(|logit| *logit *= scale);
                match &distribution {
                    None => logits[label] -= weight,
                    Some(distribution) => {
                        logits
                            .iter_mut()
                            .zip(distribution.logits)
                            .for_each(|(d, &t)| *d -= weight * distribution.probability(t));
                    }
                }
                let outcome = Outcome { loss: top - aim + sum.ln(), correct, of_label, log_sum: top + sum.ln() };
                // SAFETY: row `i` of the outcomes goes to this task alone, as that of the logits does.
                unsafe { self.outcomes.row_mut::<f32>(i) }.copy_from_slice(bytemuck::cast_slice(&[outcome]));
            });
        })
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        let Self { logits, labels, teacher, weights, outcomes } = *self;
        let [theirs, summaries, of_slots] =
            teacher.map_or([None; 3], |t| [t.logits, t.summaries, t.of_slots].map(Some));
        let args: [&dyn Argument; _] =
            [logits, &logits.cols(), labels, weights, outcomes, &theirs, &summaries, &of_slots];
        // SAFETY: the shapes were validated, and bf16 rows are padded to a multiple of eight.
        unsafe { stream.launch(&module(teacher.is_some()), "cross_entropy", Grid::line(logits.rows(), THREADS), &args) }
    }
}

/// Scores random `logits`: against a teacher, or with every other label set to the best token.
fn score(harness: &Harness, logits: Tensor, is_soft: bool) -> Result<Vec<Tensor>> {
    let logits = harness.refill(logits, 3.0)?;
    let slots = logits.rows();
    let first = harness.stream.read(&logits.slice_rows(0..slots.min(8)))?;
    let best = |row: &[f32]| row.iter().position(|&logit| logit == cpu::max(row));
    let best_of = |i| first.chunks(logits.cols()).nth(i).filter(|_| i % 2 == 0).and_then(best);
    let labels = &harness.column((0..slots).map(|i| best_of(i).unwrap_or(logits.cols() - 1 - i % 7)))?;
    let weights = &harness.random_as(slots, 1, Dtype::F32, 1.0)?;
    let outcomes = &harness.output_as(slots, Outcome::WIDTH, Dtype::F32)?;
    let positions = slots.div_ceil(2);
    let teacher = TeacherLogits {
        logits: &harness.random_as(positions, logits.cols(), logits.dtype(), 4.0)?,
        summaries: &harness.output_as(positions, TeacherLogits::SUMMARY, Dtype::F32)?,
        of_slots: &harness.column((0..slots).map(|slot| slot % positions))?,
        labels,
    };
    let teacher = is_soft.then_some(teacher);
    teacher.into_iter().try_for_each(|teacher| harness.stream.run(teacher))?;
    let op = CrossEntropy { logits: &logits, labels, teacher, weights, outcomes };
    harness.measure(op)?;
    Ok((0..Outcome::WIDTH).map(|col| outcomes.slice_cols(col..col + 1)).chain([logits]).collect())
}

pub(super) fn suite() -> Suite {
    let case = |slots, vocabulary, is_soft| {
        let name = format!("cross_entropy {slots} x {vocabulary}{}", if is_soft { " with a teacher" } else { "" });
        Case::new(name, ROUNDED, move |harness| {
            score(harness, harness.output_as(slots, vocabulary, harness.stream.dtype())?, is_soft)
        })
    };
    // With a vocabulary of 248,320 the last row starts past element 2^31. Its first columns are enough to show that.
    let far = Case::new("cross_entropy past 2^31 elements", ROUNDED, |harness| {
        score(harness, harness.stream.alloc(8650, 248_320, harness.stream.dtype())?.slice_cols(0..200), false)
    });
    Suite {
        checks: vec![
            rounded::case(37, 48, false),
            rounded::case(5, 20_016, false),
            rounded::case(37, 48, true),
            rounded::case(5, 20_016, true),
            rounded::ties_case(false),
            rounded::ties_case(true),
            case(9, 1001, false),
            case(5, 50_000, false),
            far,
            case(9, 1001, true),
            case(5, 50_000, true),
        ],
        benches: vec![
            rounded::case(4096, 151_936, false),
            rounded::case(4096, 151_936, true),
            case(3840, 151_936, false),
            case(3840, 151_936, true),
        ],
        modules: vec![module(false), module(true), rounded::module(false), rounded::module(true)],
    }
}
