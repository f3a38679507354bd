//! What the target's own logits ask of the slots, in distillation.

use crate::cuda::{Grid, Module};
use crate::harness::{Case, PRECISE, Suite};
use crate::{Dtype, Op, Operands, Result, Stream, Tensor, cpu};

const THREADS: usize = 1024;

/// Sums up each row of a teacher's logits, and labels each slot with the likeliest token of its row.
#[derive(Clone, Copy)]
pub struct TeacherLogits<'a> {
    /// A row per position. Slots of overlapping blocks share one.
    pub logits: &'a Tensor,
    /// Receives [`TeacherLogits::SUMMARY`] f32 columns per position: the likeliest token, the logsumexp
    /// and the entropy.
    pub summaries: &'a Tensor,
    /// One column: each slot's row, which must exist.
    pub of_slots: &'a Tensor,
    /// Receives one column.
    pub labels: &'a Tensor,
}

/// The teacher's distribution for one slot, on the CPU.
pub(super) struct Distribution<'a> {
    pub(super) logits: &'a [f32],
    logsumexp: f32,
    pub(super) entropy: f32,
}

impl Distribution<'_> {
    #[inline(always)]
    pub(super) fn probability(&self, logit: f32) -> f32 {
        cpu::exp(logit - self.logsumexp)
    }

    /// The mean of a value per token.
    #[inline(always)]
    pub(super) fn expected(&self, values: &[f32]) -> f32 {
        cpu::sum_over(self.logits, values, |logit, value| self.probability(logit) * value)
    }
}

impl<'a> TeacherLogits<'a> {
    /// The width of a summary.
    pub const SUMMARY: usize = 3;

    pub(super) fn distribution(self, slot: usize) -> Distribution<'a> {
        let row = self.of_slots.row::<u32>(slot)[0] as usize;
        let summary = self.summaries.row::<f32>(row);
        Distribution { logits: self.logits.row(row), logsumexp: summary[1], entropy: summary[2] }
    }
}

fn module() -> Module {
    Module::new("teacher_logits", concat!(include_str!("../logits.cuh"), include_str!("teacher_logits.cu")))
        .define("THREADS", THREADS)
}

impl Op for TeacherLogits<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        let positions = self.logits.rows();
        self.logits.expect("the teacher's logits", positions, self.logits.cols().min(1 << 24), dtype)?;
        self.summaries.expect("the teacher's summaries", positions, Self::SUMMARY, Dtype::F32)?;
        self.of_slots.expect("the slots' positions", self.labels.rows(), 1, Dtype::U32)?;
        self.labels.expect_like("the labels", self.of_slots)
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default()
            .read("logits", self.logits)
            .write("summaries", self.summaries)
            .read("of_slots", self.of_slots)
            .write("labels", self.labels)
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        let Self { logits, summaries, of_slots, labels } = *self;
        stream.threads(|| {
            cpu::for_rows_of(summaries, logits.cols(), |row, summary: &mut [f32]| {
                let logits = logits.row(row);
                let top = cpu::max(logits);
                let logsumexp = top + cpu::sum_over(logits, logits, |logit, _| cpu::exp(logit - top)).ln();
                let entropy =
                    cpu::sum_over(logits, logits, |logit, _| cpu::exp(logit - logsumexp) * (logsumexp - logit));
                let best = logits.iter().position(|&logit| logit == top).unwrap_or(0);
                summary.copy_from_slice(&[best as f32, logsumexp, entropy]);
            });
            cpu::for_rows(labels, |slot, label: &mut [u32]| {
                label[0] = summaries.row::<f32>(of_slots.row::<u32>(slot)[0] as usize)[0] as u32;
            });
        })
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        let Self { logits, summaries, of_slots, labels } = *self;
        let slots = self.labels.rows();
        let grid = Grid::line(logits.rows(), THREADS);
        // SAFETY: the shapes were validated, and bf16 rows are padded to a multiple of eight.
        unsafe {
            stream.launch(&module(), "summarise", grid, &[logits, &logits.cols(), summaries])?;
            stream.launch(&module(), "label", super::spread(slots), &[summaries, of_slots, labels, &slots])
        }
    }
}

fn case(positions: usize, vocabulary: usize) -> Case {
    Case::new(format!("teacher_logits {positions} x {vocabulary}"), PRECISE, move |harness| {
        let logits = &harness.refill(harness.output(positions, vocabulary)?, 3.0)?;
        let summaries = &harness.output_as(positions, TeacherLogits::SUMMARY, Dtype::F32)?;
        let of_slots = &harness.column((0..300).map(|slot| slot * 5 % positions))?;
        let labels = &harness.column(0..300)?;
        harness.measure(TeacherLogits { logits, summaries, of_slots, labels })?;
        Ok(vec![
            summaries.slice_cols(0..1),
            summaries.slice_cols(1..TeacherLogits::SUMMARY),
            harness.as_floats(labels)?,
        ])
    })
}

pub(super) fn suite() -> Suite {
    Suite { checks: vec![case(7, 1001), case(3, 50_000)], benches: vec![case(2048, 151_936)], modules: vec![module()] }
}
