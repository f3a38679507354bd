//! D-PACE's weights (arXiv 2605.18810): a slot weighs what it adds to the run that its block can be expected to win.

use super::{NO_ROW, Outcome, ScoredSlots};
use crate::cuda::{Argument, Grid, Module};
use crate::harness::{Case, ROUNDED, Suite};
use crate::{Dtype, Op, Operands, Result, Stream, Tensor, cpu};

/// Weighs slot `j` by the sum over counted slots `m >= j` of `s_1 ... s_m`, where `s` is halfway between the label's
/// probability and 1.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct DpaceWeights<'a> {
    /// The slots, whose weights are written.
    pub slots: ScoredSlots<'a>,
    /// The counted slots' unweighted gradient, whose rows are multiplied by their weights. So the logits need not
    /// exist until a whole block has been scored.
    pub gradient: Option<&'a Tensor>,
}

impl<'a> DpaceWeights<'a> {
    /// Weighs the slots, and their gradient if there is one.
    pub fn new(slots: ScoredSlots<'a>, gradient: Option<&'a Tensor>) -> Self {
        Self { slots, gradient }
    }
}

fn module() -> Module {
    Module::new("dpace", include_str!("dpace.cu"))
}

impl Op for DpaceWeights<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        self.slots.validate()?;
        self.gradient.map_or(Ok(()), |d| d.expect("the slots' gradient", self.slots.outcomes.rows(), d.cols(), dtype))
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default()
            .read("outcomes", self.slots.outcomes)
            .read("slot_rows", self.slots.slot_rows)
            .write("weights", self.slots.weights)
            .update("gradient", self.gradient)
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        let Self { slots: ScoredSlots { outcomes, weights, slot_rows, block_size }, gradient } = *self;
        stream.threads(|| {
            for start in (0..slot_rows.rows()).step_by(block_size) {
                let counted = (start..start + block_size).map(|slot| slot_rows.row::<u32>(slot)[0]);
                let reach = counted.filter(|&at| at != NO_ROW).scan(1.0, |reach, at| {
                    let Outcome { of_label, log_sum, .. } = Outcome::at(outcomes, at as usize);
                    *reach *= 0.5 + 0.5 * (of_label - log_sum).exp();
                    Some((at as usize, *reach))
                });
                let mut weight = 0.0;
                for (at, reach) in reach.collect::<Vec<_>>().into_iter().rev() {
                    weight += reach;
                    // SAFETY: the weights are this operation's alone.
                    unsafe { weights.row_mut::<f32>(at)[0] = weight };
                }
            }
            if let Some(gradient) = gradient {
                cpu::for_rows(gradient, |slot, row: &mut [f32]| {
                    let weight = weights.row::<f32>(slot)[0];
                    row.iter_mut().for_each(|value| *value *= weight);
                });
            }
        })
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        let Self { slots: ScoredSlots { outcomes, weights, slot_rows, block_size }, gradient } = *self;
        let cols = gradient.map_or(0, Tensor::cols);
        super::require_vectors(cols)?;
        let args: [&dyn Argument; _] = [outcomes, &outcomes.rows(), slot_rows, &block_size, weights, &gradient, &cols];
        // SAFETY: the shapes were validated, and the kernel checks each row.
        unsafe { stream.launch(&module(), "dpace", Grid::line(slot_rows.rows() / block_size, 256), &args) }
    }
}

fn case(block_size: usize) -> Case {
    Case::new(format!("dpace, blocks of {block_size}"), ROUNDED, move |harness| {
        let counts = |slot: &usize| !slot.is_multiple_of(block_size) && !slot.is_multiple_of(11);
        let row_of = |slot| if counts(&slot) { (0..slot).filter(counts).count() } else { NO_ROW as usize };
        let slot_rows = &harness.column((0..9 * block_size).map(row_of))?;
        let counted = (0..9 * block_size).filter(counts).count();
        let outcomes: Vec<_> = (0..counted).flat_map(|i| [0.0, 0.0, 2.0, 2.0 + (i % 7) as f32 / 4.0]).collect();
        let outcomes = &harness.stream.tensor(counted, Outcome::WIDTH, &outcomes)?;
        let weights = harness.output_as(counted, 1, Dtype::F32)?;
        let gradient = harness.random(counted, 2104)?;
        harness
            .stream
            .run(DpaceWeights::new(ScoredSlots::new(outcomes, &weights, slot_rows, block_size), Some(&gradient)))?;
        Ok(vec![weights, gradient])
    })
}

pub(super) fn suite() -> Suite {
    Suite { checks: vec![case(5), case(32)], benches: vec![], modules: vec![module()] }
}
