//! What the target's own logits ask of the slots, in distillation.

use crate::cuda::{Grid, Module};
use crate::harness::{Case, PRECISE, Suite, Work};
use crate::{Dtype, Op, Result, Stream, Tensor, cpu};

const THREADS: usize = 1024;

/// Sums up each row of a teacher's logits, and labels each slot with the likeliest token of its row.
#[derive(Clone, Copy)]
pub struct Teach<'a> {
    /// A row per position. Slots of overlapping blocks share one.
    pub logits: &'a Tensor,
    /// Receives [`Teach::SUMMARY`] f32 columns per position: the likeliest token, the log of the sum of exponentials
    /// and the entropy.
    pub summaries: &'a Tensor,
    /// One column: each slot's row, which must exist.
    pub of_slots: &'a Tensor,
    /// Receives one column.
    pub labels: &'a Tensor,
}

/// The teacher's distribution for one slot, on the CPU.
pub(super) struct Lesson<'a> {
    pub(super) logits: &'a [f32],
    log_sum: f32,
    pub(super) entropy: f32,
}

impl Lesson<'_> {
    #[inline(always)]
    pub(super) fn chance(&self, logit: f32) -> f32 {
        cpu::exp(logit - self.log_sum)
    }

    /// The mean of a value per token.
    #[inline(always)]
    pub(super) fn expected(&self, values: &[f32]) -> f32 {
        cpu::sum_over(self.logits, values, |logit, value| self.chance(logit) * value)
    }
}

impl<'a> Teach<'a> {
    /// The width of a summary.
    pub const SUMMARY: usize = 3;

    pub(super) fn lesson(self, slot: usize) -> Lesson<'a> {
        let row = self.of_slots.row::<u32>(slot)[0] as usize;
        let summary = self.summaries.row::<f32>(row);
        Lesson { logits: self.logits.row(row), log_sum: summary[1], entropy: summary[2] }
    }
}

fn module() -> Module {
    Module::new("teach", concat!(include_str!("../logits.cuh"), include_str!("teach.cu"))).define("THREADS", THREADS)
}

impl Op for Teach<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        let positions = self.logits.rows();
        self.logits.expect("the teacher's logits", positions, self.logits.cols().min(1 << 24), dtype)?;
        self.summaries.expect("the teacher's summaries", positions, Self::SUMMARY, Dtype::F32)?;
        self.of_slots.expect("the slots' positions", self.labels.rows(), 1, Dtype::U32)?;
        self.labels.expect_like("the labels", self.of_slots)
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        let Self { logits, summaries, of_slots, labels } = *self;
        stream.threads(|| {
            cpu::for_rows_of(summaries, logits.cols(), |row, summary: &mut [f32]| {
                let logits = logits.row(row);
                let top = cpu::max(logits);
                let log_sum = top + cpu::sum_over(logits, logits, |logit, _| cpu::exp(logit - top)).ln();
                let entropy = cpu::sum_over(logits, logits, |logit, _| cpu::exp(logit - log_sum) * (log_sum - logit));
                let best = logits.iter().position(|&logit| logit == top).unwrap_or(0);
                summary.copy_from_slice(&[best as f32, log_sum, entropy]);
            });
            cpu::for_rows(labels, |slot, label: &mut [u32]| {
                label[0] = summaries.row::<f32>(of_slots.row::<u32>(slot)[0] as usize)[0] as u32;
            });
        })
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        let (Self { logits, summaries, of_slots, labels }, slots) = (*self, self.labels.rows());
        let grid = Grid::line(logits.rows(), THREADS);
        // SAFETY: the shapes were validated, and bf16 rows are padded to a multiple of eight.
        unsafe {
            stream.launch(&module(), "summarise", grid, &[logits, &logits.cols(), summaries])?;
            stream.launch(&module(), "label", super::spread(slots), &[summaries, of_slots, labels, &slots])
        }
    }
}

fn case(positions: usize, vocabulary: usize) -> Case {
    Case::new(format!("teach {positions} x {vocabulary}"), PRECISE, move |lab| {
        let (logits, summaries) = (
            &lab.refill(lab.output(positions, vocabulary)?, 3.0)?,
            &lab.output_as(positions, Teach::SUMMARY, Dtype::F32)?,
        );
        let (of_slots, labels) = (&lab.column((0..300).map(|slot| slot * 5 % positions))?, &lab.column(0..300)?);
        lab.measure(Teach { logits, summaries, of_slots, labels }, Work::moving(&[logits]))?;
        Ok(vec![summaries.slice_cols(0..1), summaries.slice_cols(1..Teach::SUMMARY), lab.as_floats(labels)?])
    })
}

pub(super) fn suite() -> Suite {
    Suite { checks: vec![case(7, 1001), case(3, 50_000)], benches: vec![case(2048, 151_936)], modules: vec![module()] }
}
