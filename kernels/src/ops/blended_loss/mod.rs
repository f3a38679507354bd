//! Losses on the acceptance rate: blends of cross-entropy, KL divergence and total variation.

use super::{Outcome, TeacherLogits};
use crate::cuda::{Argument, Grid, Module};
use crate::harness::{Case, Harness, PRECISE, ROUNDED, Suite};
use crate::{Dtype, Error, Op, Operands, Result, Stream, Tensor, cpu};

const THREADS: usize = 1024;

/// The factors of a loss's terms.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Blend {
    /// Of the label's cross-entropy.
    pub ce: f32,
    /// Of the KL divergence from the teacher.
    pub kl: f32,
    /// Of the total variation distance to it, which is 1 less the overlap `sum(min(p, q))`.
    pub tv: f32,
    /// Only `exp(-eta * overlap)` of `kl` stays, and the rest goes to `tv`. No gradient flows through that share.
    pub eta: f32,
}

impl Blend {
    /// Factors that are the same for every slot.
    pub const fn new(ce: f32, kl: f32, tv: f32) -> Self {
        Self { ce, kl, tv, eta: 0.0 }
    }

    /// The hybrid LK loss (arXiv 2602.23881).
    pub const fn lk(eta: f32) -> Self {
        Self { eta, ..Self::new(0.0, 1.0, 0.0) }
    }
}

/// Scores each row of logits by a [`Blend`], then replaces it by its weighted gradient.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct BlendedLoss<'a> {
    /// A row per slot. In bf16 the padding that follows a row is overwritten too.
    pub logits: &'a Tensor,
    /// One column of token ids inside the vocabulary.
    pub labels: &'a Tensor,
    /// One f32 column.
    pub weights: &'a Tensor,
    /// The terms.
    pub blend: Blend,
    /// A [`TeacherLogits`] that has run. Only a plain cross-entropy does without.
    pub teacher: Option<TeacherLogits<'a>>,
    /// One f32 column: the gradient of each row's logsumexp from other terms, which is passed on to the logits.
    pub d_logsumexps: Option<&'a Tensor>,
    /// An [`Outcome`] per slot, in a tensor of their own.
    pub outcomes: &'a Tensor,
    /// Receives one f32 column: the overlap with the teacher, or without one the label's probability.
    pub overlaps: &'a Tensor,
}

/// The [`Outcome`]s of a cross-entropy, which leaves the logits as they are.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct ScoreLabels<'a> {
    /// A row per slot.
    pub logits: &'a Tensor,
    /// One column of token ids inside the vocabulary. Without it, only the logsumexps mean anything.
    pub labels: Option<&'a Tensor>,
    /// In a tensor of their own.
    pub outcomes: &'a Tensor,
}

impl<'a> BlendedLoss<'a> {
    /// With no teacher and no other terms.
    pub fn new(
        [logits, labels, weights]: [&'a Tensor; 3],
        blend: Blend,
        [outcomes, overlaps]: [&'a Tensor; 2],
    ) -> Self {
        Self { logits, labels, weights, blend, teacher: None, d_logsumexps: None, outcomes, overlaps }
    }
}

impl<'a> ScoreLabels<'a> {
    /// Scores every row.
    pub fn new(logits: &'a Tensor, labels: Option<&'a Tensor>, outcomes: &'a Tensor) -> Self {
        Self { logits, labels, outcomes }
    }
}

fn module(has_teacher: bool) -> Module {
    Module::new("blended_loss", concat!(include_str!("../logits.cuh"), include_str!("blended_loss.cu")))
        .define("THREADS", THREADS)
        .define("TEACHER", has_teacher.into())
}

#[inline(always)]
fn cross_entropy(logits: &[f32], label: usize) -> Outcome {
    let top = cpu::max(logits);
    let of_label = logits[label];
    let log_sum = top + cpu::sum_over(logits, logits, |logit, _| cpu::exp(logit - top)).ln();
    let correct = f32::from(of_label == top && !logits[..label].contains(&top));
    Outcome { loss: log_sum - of_label, correct, of_label, log_sum }
}

impl Op for BlendedLoss<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        let slots = self.logits.rows();
        ScoreLabels::new(self.logits, Some(self.labels), self.outcomes).validate(dtype)?;
        for column in [self.weights, self.overlaps].into_iter().chain(self.d_logsumexps) {
            column.expect("a number for each slot", slots, 1, Dtype::F32)?;
        }
        match self.teacher {
            Some(teacher) => {
                teacher.validate(dtype)?;
                teacher.of_slots.expect_like("the teacher's rows", self.labels)?;
                teacher.logits.expect("the teacher's logits", teacher.logits.rows(), self.logits.cols(), dtype)
            }
            None if self.blend.kl == 0.0 && self.blend.tv == 0.0 => Ok(()),
            None => Err(Error::Unsupported("KL divergence and total variation need a teacher".into())),
        }
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default()
            .update("logits", self.logits)
            .read("labels", self.labels)
            .read("weights", self.weights)
            .read("d_logsumexps", self.d_logsumexps)
            .write("outcomes", self.outcomes)
            .write("overlaps", self.overlaps)
            .read("teacher", self.teacher.map(|t| t.logits))
            .read("summaries", self.teacher.map(|t| t.summaries))
            .read("of_slots", self.teacher.map(|t| t.of_slots))
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        stream.threads(|| {
            cpu::for_rows(self.logits, |slot, row: &mut [f32]| {
                let Blend { ce, kl, tv, eta } = self.blend;
                let label = self.labels.row::<u32>(slot)[0] as usize;
                let weight = self.weights.row::<f32>(slot)[0];
                let mut outcome = cross_entropy(row, label);
                outcome.loss *= ce;
                let teacher = self.teacher.map(|teacher| teacher.distribution(slot));
                let divergence = teacher.as_ref().map_or(0.0, |p| outcome.log_sum - p.expected(row) - p.entropy);
                cpu::exp_shifted(row, outcome.log_sum);
                let mut overlap = row[label];
                let of_all = weight * ce + self.d_logsumexps.map_or(0.0, |column| column.row::<f32>(slot)[0]);
                if let Some(teacher) = teacher {
                    overlap = cpu::sum_over(row, teacher.logits, |q, logit| q.min(teacher.probability(logit)));
                    let if_short = |q: f32, logit: f32| if q < teacher.probability(logit) { q } else { 0.0 };
                    let short_of = cpu::sum_over(row, teacher.logits, if_short);
                    let moved = kl * (1.0 - (-eta * overlap).exp());
                    let kl = kl - moved;
                    let tv = tv + moved;
                    outcome.loss += kl * divergence + tv * (1.0 - overlap);
                    let of_all = of_all + weight * (kl + tv * short_of);
                    for (q, &logit) in row.iter_mut().zip(teacher.logits) {
                        *q = of_all * *q - weight * (kl * teacher.probability(logit) + tv * if_short(*q, logit));
                    }
                } else {
                    row.iter_mut().for_each(|q| *q *= of_all);
                }
                row[label] -= weight * ce;
                // SAFETY: row `slot` of both goes to this task alone, as that of the logits does.
                unsafe {
                    self.outcomes.row_mut::<f32>(slot).copy_from_slice(bytemuck::cast_slice(&[outcome]));
                    self.overlaps.row_mut::<f32>(slot)[0] = overlap;
                }
            });
        })
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        let Self { logits, labels, weights, blend, teacher, d_logsumexps, outcomes, overlaps } = *self;
        let [theirs, summaries, of_slots] =
            teacher.map_or([None; 3], |t| [t.logits, t.summaries, t.of_slots].map(Some));
        let args: [&dyn Argument; _] = [
            logits,
            &logits.cols(),
            labels,
            weights,
            outcomes,
            &theirs,
            &summaries,
            &of_slots,
            &blend.ce,
            &blend.kl,
            &blend.tv,
            &blend.eta,
            &d_logsumexps,
            overlaps,
        ];
        // SAFETY: the shapes were validated, and bf16 rows are padded to a multiple of eight.
        unsafe { stream.launch(&module(teacher.is_some()), "blended_loss", Grid::line(logits.rows(), THREADS), &args) }
    }
}

impl Op for ScoreLabels<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        let slots = self.logits.rows();
        self.logits.expect("the logits", slots, self.logits.cols(), dtype)?;
        self.labels.map_or(Ok(()), |labels| labels.expect("the labels", slots, 1, Dtype::U32))?;
        Outcome::expect(self.outcomes, slots)
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default().read("logits", self.logits).read("labels", self.labels).write("outcomes", self.outcomes)
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        stream.threads(|| {
            cpu::for_rows_of(self.outcomes, self.logits.cols(), |slot, outcome: &mut [f32]| {
                let label = self.labels.map_or(0, |labels| labels.row::<u32>(slot)[0] as usize);
                outcome.copy_from_slice(bytemuck::cast_slice(&[cross_entropy(self.logits.row(slot), label)]));
            });
        })
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        let Self { logits, labels, outcomes } = *self;
        let grid = Grid::line(logits.rows(), THREADS);
        // SAFETY: the shapes were validated, and bf16 rows are padded to a multiple of eight.
        unsafe { stream.launch(&module(false), "score_labels", grid, &[logits, &logits.cols(), &labels, outcomes]) }
    }
}

fn columns(outcomes: &Tensor) -> impl Iterator<Item = Tensor> {
    (0..Outcome::WIDTH).map(|col| outcomes.slice_cols(col..col + 1))
}

fn logits_and_labels(harness: &Harness, slots: usize, vocabulary: usize) -> Result<[Tensor; 2]> {
    let logits = harness.random_as(slots, vocabulary, harness.stream.dtype(), 2.0)?;
    Ok([logits, harness.column((0..slots).map(|slot| vocabulary - 1 - slot % 7))?])
}

fn case(name: &str, slots: usize, vocabulary: usize, blend: Blend) -> Case {
    Case::new(format!("{name} loss {slots} x {vocabulary}"), ROUNDED, move |harness| {
        let [logits, labels] = &logits_and_labels(harness, slots, vocabulary)?;
        let weights = &harness.random_as(slots, 1, Dtype::F32, 1.0)?;
        let d_logsumexps = &harness.random_as(slots, 1, Dtype::F32, 1.0)?;
        let outcomes = &harness.output_as(slots, Outcome::WIDTH, Dtype::F32)?;
        let overlaps = &harness.output_as(slots, 1, Dtype::F32)?;
        let positions = slots.div_ceil(2);
        let teacher = TeacherLogits {
            logits: &harness.random_as(positions, vocabulary, logits.dtype(), 1.5)?,
            summaries: &harness.output_as(positions, TeacherLogits::SUMMARY, Dtype::F32)?,
            of_slots: &harness.column((0..slots).map(|slot| slot % positions))?,
            labels: &harness.column(0..slots)?,
        };
        harness.stream.run(teacher)?;
        let mut op = BlendedLoss::new([logits, labels, weights], blend, [outcomes, overlaps]);
        op.teacher = (blend.kl + blend.tv > 0.0).then_some(teacher);
        op.d_logsumexps = (blend.ce > 0.0).then_some(d_logsumexps);
        harness.measure(op)?;
        Ok(columns(outcomes).chain([logits.clone(), overlaps.clone()]).collect())
    })
}

pub(super) fn suite() -> Suite {
    let scores = Case::new("score_labels", PRECISE, |harness| {
        let [logits, labels] = &logits_and_labels(harness, 9, 20_001)?;
        let outcomes = &harness.output_as(9, Outcome::WIDTH, Dtype::F32)?;
        harness.stream.run(ScoreLabels::new(logits, Some(labels), outcomes)).map(|()| columns(outcomes).collect())
    });
    Suite {
        checks: vec![
            scores,
            case("ce", 9, 20_001, Blend::new(1.0, 0.0, 0.0)),
            case("tv", 9, 1001, Blend::new(0.0, 0.0, 1.0)),
            case("lk", 5, 50_000, Blend::lk(3.0)),
            case("ce and tv", 5, 20_001, Blend::new(0.1, 0.0, 1.8)),
        ],
        benches: vec![case("lk", 3840, 151_936, Blend::lk(3.0))],
        modules: vec![module(false), module(true)],
    }
}
