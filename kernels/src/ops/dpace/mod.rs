//! D-PACE's weights (arXiv 2605.18810): a slot weighs what it adds to the run that its block can be expected to win.

use super::{NO_ROW, Outcome};
use crate::cuda::{Argument, Grid, Module};
use crate::harness::{Case, ROUNDED, Suite};
use crate::{Dtype, Op, Result, Stream, Tensor, cpu};

/// Weighs slot `j` by the sum over counted slots `m >= j` of `s_1 ... s_m`, where `s` is halfway between the label's
/// probability and 1.
#[derive(Clone, Copy)]
pub struct Dpace<'a> {
    /// An [`Outcome`] for each slot that counts.
    pub outcomes: &'a Tensor,
    /// For every slot its row in `outcomes`, or [`NO_ROW`].
    pub ranks: &'a Tensor,
    /// Slots in a block, at most 32.
    pub block_size: usize,
    /// Receives one f32 column.
    pub weights: &'a Tensor,
    /// The counted slots' unweighted gradient, whose rows are multiplied by their weights. So the logits need not
    /// exist until a whole block has been scored.
    pub gradient: Option<&'a Tensor>,
}

fn module() -> Module {
    Module::new("dpace", include_str!("dpace.cu"))
}

impl Op for Dpace<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        let counted = self.outcomes.rows();
        Outcome::expect(self.outcomes, counted)?;
        self.ranks.expect("the slots' ranks", self.ranks.rows().next_multiple_of(self.block_size), 1, Dtype::U32)?;
        self.weights.expect("the slots' weights", counted, 1, Dtype::F32)?;
        self.gradient.map_or(Ok(()), |d| d.expect("the slots' gradient", counted, d.cols(), dtype))
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        let Self { outcomes, ranks, block_size, weights, gradient } = *self;
        stream.threads(|| {
            for start in (0..ranks.rows()).step_by(block_size) {
                let counted = (start..start + block_size).map(|slot| ranks.row::<u32>(slot)[0]);
                let reach = counted.filter(|&rank| rank != NO_ROW).scan(1.0, |reach, rank| {
                    let Outcome { of_label, log_sum, .. } = Outcome::at(outcomes, rank as usize);
                    *reach *= 0.5 + 0.5 * (of_label - log_sum).exp();
                    Some((rank as usize, *reach))
                });
                let mut weight = 0.0;
                for (rank, reach) in reach.collect::<Vec<_>>().into_iter().rev() {
                    weight += reach;
                    // SAFETY: the weights are this operation's alone.
                    unsafe { weights.row_mut::<f32>(rank)[0] = weight };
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
        let Self { outcomes, ranks, block_size, weights, gradient } = *self;
        let cols = gradient.map_or(0, Tensor::cols);
        super::require_vectors(cols)?;
        let args: [&dyn Argument; _] = [outcomes, &outcomes.rows(), ranks, &block_size, weights, &gradient, &cols];
        // SAFETY: the shapes were validated, and the kernel checks each rank.
        unsafe { stream.launch(&module(), "dpace", Grid::line(ranks.rows() / block_size, 256), &args) }
    }
}

fn case(block_size: usize) -> Case {
    Case::new(format!("dpace, blocks of {block_size}"), ROUNDED, move |harness| {
        let counts = |slot: &usize| !slot.is_multiple_of(block_size) && !slot.is_multiple_of(11);
        let rank = |slot| if counts(&slot) { (0..slot).filter(counts).count() } else { NO_ROW as usize };
        let (ranks, counted) =
            (&harness.column((0..9 * block_size).map(rank))?, (0..9 * block_size).filter(counts).count());
        let outcomes: Vec<_> = (0..counted).flat_map(|i| [0.0, 0.0, 2.0, 2.0 + (i % 7) as f32 / 4.0]).collect();
        let outcomes = &harness.stream.tensor(counted, Outcome::WIDTH, &outcomes)?;
        let (weights, gradient) = (harness.output_as(counted, 1, Dtype::F32)?, harness.random(counted, 2104)?);
        harness.stream.run(Dpace { outcomes, ranks, block_size, weights: &weights, gradient: Some(&gradient) })?;
        Ok(vec![weights, gradient])
    })
}

pub(super) fn suite() -> Suite {
    Suite { checks: vec![case(5), case(32)], benches: vec![], modules: vec![module()] }
}
