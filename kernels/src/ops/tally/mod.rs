//! A step's metrics, summed on the device so that they are reduced with the gradients and read once.

use super::{NO_ROW, Outcome, ScoredSlots};
use crate::cuda::{Grid, Module};
use crate::harness::{Case, PRECISE, Suite};
use crate::{Dtype, Op, Operands, Result, Stream, Tensor, cpu};

/// The sums that [`TallyMetrics`] keeps, in the order of its tensor.
#[derive(Clone, Copy, Debug, Default, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Totals {
    /// Weight times loss, over the slots that count.
    pub loss: f32,
    /// What divides it: their weights, or the rows. NaN if the loss is not finite, so that the optimizer leaves such a step out.
    pub weight: f32,
    /// How many of them were right.
    pub correct: f32,
    /// How many there were.
    pub counted: f32,
    /// Each block's run of right slots from slot 1.
    pub accepted: f32,
    /// Blocks.
    pub blocks: f32,
    /// Rows of data.
    pub rows: f32,
    /// Their tokens.
    pub tokens: f32,
    /// By slot, how many counted.
    pub counted_by_slot: [f32; 32],
    /// And how many of those were right.
    pub correct_by_slot: [f32; 32],
}

impl Totals {
    /// The number of sums.
    pub const WIDTH: usize = size_of::<Self>() / size_of::<f32>();

    /// The element of a tensor of totals that holds [`Totals::weight`].
    pub fn weight_in(totals: &Tensor) -> Tensor {
        let index = std::mem::offset_of!(Self, weight) / size_of::<f32>();
        totals.slice_cols(index..index + 1)
    }
}

/// Adds a micro-batch to the [`Totals`].
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct TallyMetrics<'a> {
    /// Its slots.
    pub slots: ScoredSlots<'a>,
    /// Rows of data in the micro-batch.
    pub rows: usize,
    /// Their tokens.
    pub tokens: usize,
    /// Whether the loss is a mean over rows, and not over weights.
    pub per_row: bool,
    /// One f32 row of [`Totals::WIDTH`].
    pub totals: &'a Tensor,
}

impl<'a> TallyMetrics<'a> {
    /// Adds the slots, which answer for so many (rows, tokens) of data.
    pub fn new(slots: ScoredSlots<'a>, (rows, tokens): (usize, usize), per_row: bool, totals: &'a Tensor) -> Self {
        Self { slots, rows, tokens, per_row, totals }
    }
}

fn module() -> Module {
    Module::new("tally", include_str!("tally.cu"))
}

impl Op for TallyMetrics<'_> {
    fn validate(&self, _: Dtype) -> Result<()> {
        self.slots.validate()?;
        self.totals.expect("the totals", 1, Totals::WIDTH, Dtype::F32)
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default()
            .read("outcomes", self.slots.outcomes)
            .read("weights", self.slots.weights)
            .read("slot_rows", self.slots.slot_rows)
            .update("totals", self.totals)
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        let Self { slots, rows, tokens, per_row, totals } = *self;
        let ScoredSlots { outcomes, weights, slot_rows, block_size } = slots;
        stream.threads(|| {
            let sum = |term: &dyn Fn(Outcome, f32) -> f32| {
                (0..outcomes.rows()).map(|i| f64::from(term(Outcome::at(outcomes, i), weights.row(i)[0]))).sum::<f64>()
                    as f32
            };
            let is_right = |slot: &usize| {
                let at = slot_rows.row::<u32>(*slot)[0];
                at != NO_ROW && Outcome::at(outcomes, at as usize).correct != 0.0
            };
            let starts = (0..slot_rows.rows()).step_by(block_size);
            let by_slot = |is: &dyn Fn(&usize) -> bool| {
                std::array::from_fn(|slot| {
                    starts.clone().filter(|start| slot < block_size && is(&(start + slot))).count() as f32
                })
            };
            let loss = sum(&|outcome, weight| weight * outcome.loss);
            let divisor = if per_row { rows as f32 } else { sum(&|_, weight| weight) };
            let sums = Totals {
                loss,
                weight: if loss.is_finite() { divisor } else { f32::NAN },
                counted_by_slot: by_slot(&|slot| slot_rows.row::<u32>(*slot)[0] != NO_ROW),
                correct_by_slot: by_slot(&is_right),
                correct: sum(&|outcome, _| outcome.correct),
                counted: outcomes.rows() as f32,
                blocks: starts.len() as f32,
                accepted: starts.clone().flat_map(|start| (start + 1..start + block_size).take_while(is_right)).count()
                    as f32,
                rows: rows as f32,
                tokens: tokens as f32,
            };
            cpu::for_rows(totals, |_, totals| cpu::add_scaled(totals, 1.0, bytemuck::cast_slice(&[sums])));
        })
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        let Self { slots, rows, tokens, per_row, totals } = *self;
        let ScoredSlots { outcomes, weights, slot_rows, block_size } = slots;
        let counted = outcomes.rows();
        let blocks = slot_rows.rows() / block_size;
        let rows = rows as f32;
        let tokens = tokens as f32;
        let args: [&dyn crate::cuda::Argument; _] = [
            outcomes,
            &counted,
            weights,
            slot_rows,
            &blocks,
            &block_size,
            &rows,
            &tokens,
            &usize::from(per_row),
            totals,
        ];
        // SAFETY: the shapes were validated, and the kernel checks each row.
        unsafe { stream.launch(&module(), "tally", Grid::line(1, 1024), &args) }
    }
}

pub(super) fn suite() -> Suite {
    let sums = |per_row| {
        Case::new(if per_row { "tally per row" } else { "tally" }, PRECISE, move |harness| {
            let outcomes: Vec<_> = (0..3000).flat_map(|i| [(i % 13) as f32, f32::from(i % 5 != 0), 0.0, 0.0]).collect();
            let mut counted = 0..3000;
            let slot_rows = (0..4400).map(|slot| (slot % 4 != 0 && slot % 17 != 0).then(|| counted.next()).flatten());
            let slot_rows = &harness.column(slot_rows.map(|at| at.unwrap_or(NO_ROW as usize)))?;
            let outcomes = &harness.stream.tensor(3000, Outcome::WIDTH, &outcomes)?;
            let weights = &harness.random_as(3000, 1, Dtype::F32, 1.0)?;
            let totals = &harness.random_as(1, Totals::WIDTH, Dtype::F32, 100.0)?;
            harness.stream.run(TallyMetrics::new(
                ScoredSlots::new(outcomes, weights, slot_rows, 4),
                (3, 900),
                per_row,
                totals,
            ))?;
            Ok((0..Totals::WIDTH).map(|i| totals.slice_cols(i..i + 1)).collect())
        })
    };
    Suite { checks: vec![sums(false), sums(true)], benches: vec![], modules: vec![module()] }
}
