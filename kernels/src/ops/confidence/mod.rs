//! DSpark's confidence head, which learns the chance that a slot's token is accepted.

use super::Outcome;
use crate::cuda::{Argument, Grid, Module};
use crate::harness::{Case, ROUNDED, Suite};
use crate::{Dtype, Op, Operands, Result, Stream, Tensor, cpu};

/// The slots that one thread of the backward kernel sums over.
const ROWS: usize = 16;

/// A linear layer with one output, or its gradients.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct ConfidenceHead<'a> {
    /// A row per slot.
    pub hidden: &'a Tensor,
    /// More inputs, which follow those.
    pub embedded: Option<&'a Tensor>,
    /// One f32 row, as wide as both.
    pub weight: &'a Tensor,
    /// One f32.
    pub bias: &'a Tensor,
}

/// Adds to each slot's loss the binary cross-entropy of the head's logit against the slot's overlap.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Confidence<'a> {
    /// The layer.
    pub head: ConfidenceHead<'a>,
    /// One f32 column.
    pub overlaps: &'a Tensor,
    /// The slots' weights, likewise.
    pub weights: &'a Tensor,
    /// An [`Outcome`] per slot.
    pub outcomes: &'a Tensor,
    /// Receives the logits' weighted gradient, as one f32 column.
    pub d_logits: &'a Tensor,
}

/// Adds to the gradients of a [`Confidence`] that has run.
#[derive(Clone, Copy)]
pub struct ConfidenceBackward<'a> {
    head: ConfidenceHead<'a>,
    d_logits: &'a Tensor,
    gradients: ConfidenceHead<'a>,
}

impl<'a> ConfidenceHead<'a> {
    /// The layer on these inputs.
    pub fn new(hidden: &'a Tensor, embedded: Option<&'a Tensor>, weight: &'a Tensor, bias: &'a Tensor) -> Self {
        Self { hidden, embedded, weight, bias }
    }

    fn validate(&self, slots: usize, dtype: Dtype) -> Result<()> {
        let inputs = || [self.hidden].into_iter().chain(self.embedded);
        inputs().try_for_each(|x| x.expect("the confidence head's input", slots, x.cols(), dtype))?;
        self.weight.expect("the confidence head's weight", 1, inputs().map(Tensor::cols).sum(), Dtype::F32)?;
        self.bias.expect("the confidence head's bias", 1, 1, Dtype::F32)
    }

    fn operands(&self) -> Operands<'a> {
        Operands::default().read("hidden", self.hidden).read("embedded", self.embedded).read("weight", self.weight)
    }

    /// Each input with its part of the weight.
    fn parts(&self) -> impl Iterator<Item = (&'a Tensor, Tensor)> {
        let inputs = [(self.hidden, 0)].into_iter().chain(self.embedded.map(|x| (x, self.hidden.cols())));
        inputs.map(|(x, start)| (x, self.weight.slice_cols(start..start + x.cols())))
    }
}

impl<'a> Confidence<'a> {
    /// Scores every slot.
    pub fn new(
        head: ConfidenceHead<'a>,
        [overlaps, weights]: [&'a Tensor; 2],
        [outcomes, d_logits]: [&'a Tensor; 2],
    ) -> Self {
        Self { head, overlaps, weights, outcomes, d_logits }
    }

    /// `gradients` has the gradient of each of the head's tensors.
    pub fn backward(self, gradients: ConfidenceHead<'a>) -> ConfidenceBackward<'a> {
        ConfidenceBackward { head: self.head, d_logits: self.d_logits, gradients }
    }
}

fn module() -> Module {
    Module::new("confidence", include_str!("confidence.cu")).define("ROWS", ROWS)
}

impl Op for Confidence<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        let slots = self.outcomes.rows();
        self.head.validate(slots, dtype)?;
        for column in [self.overlaps, self.weights, self.d_logits] {
            column.expect("a number for each slot", slots, 1, Dtype::F32)?;
        }
        Outcome::expect(self.outcomes, slots)
    }

    fn operands(&self) -> Operands<'_> {
        self.head
            .operands()
            .read("bias", self.head.bias)
            .read("overlaps", self.overlaps)
            .read("weights", self.weights)
            .update("outcomes", self.outcomes)
            .write("d_logits", self.d_logits)
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        let Self { head, overlaps, weights, outcomes, d_logits } = *self;
        let parts: Vec<_> = head.parts().collect();
        stream.threads(|| {
            cpu::for_rows_of(d_logits, head.weight.cols(), |slot, d_logit: &mut [f32]| {
                let products = parts.iter().map(|(x, weight)| cpu::dot(x.row(slot), weight.row(0)));
                let logit = products.sum::<f32>() + head.bias.row::<f32>(0)[0];
                let wanted = overlaps.row::<f32>(slot)[0].min(1.0);
                d_logit[0] = weights.row::<f32>(slot)[0] * (cpu::sigmoid(logit) - wanted);
                // SAFETY: row `slot` of the outcomes goes to this task alone.
                let outcome = unsafe { outcomes.row_mut::<f32>(slot) };
                outcome[0] += logit.max(0.0) + (-logit.abs()).exp().ln_1p() - wanted * logit;
            });
        })
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        let Self { head: ConfidenceHead { hidden, embedded, weight, bias }, overlaps, weights, outcomes, d_logits } =
            *self;
        let rank = embedded.map_or(0, Tensor::cols);
        [hidden.cols(), rank].into_iter().try_for_each(super::require_vectors)?;
        let slots = outcomes.rows();
        let args: [&dyn Argument; _] =
            [hidden, &hidden.cols(), &embedded, &rank, weight, bias, overlaps, weights, &slots, outcomes, d_logits];
        // SAFETY: the shapes were validated.
        unsafe { stream.launch(&module(), "confidence", Grid::line(slots.div_ceil(8), 256), &args) }
    }
}

impl Op for ConfidenceBackward<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        let slots = self.d_logits.rows();
        self.d_logits.expect("the confidence logits' gradient", slots, 1, Dtype::F32)?;
        [self.head, self.gradients].iter().try_for_each(|head| head.validate(slots, dtype))?;
        self.gradients.hidden.expect_like("the slots' gradient", self.head.hidden)?;
        self.gradients.weight.expect_like("the gradient of the confidence head's weight", self.head.weight)
    }

    fn operands(&self) -> Operands<'_> {
        self.head
            .operands()
            .read("d_logits", self.d_logits)
            .update("d_hidden", self.gradients.hidden)
            .update("d_embedded", self.gradients.embedded)
            .update("d_weight", self.gradients.weight)
            .update("d_bias", self.gradients.bias)
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        let slope = |slot| self.d_logits.row::<f32>(slot)[0];
        stream.threads(|| {
            for ((x, weight), (d_x, d_weight)) in self.head.parts().zip(self.gradients.parts()) {
                cpu::for_rows_summing(d_x, &d_weight, |slot, d_x, d_weight| {
                    cpu::add_scaled(d_x, slope(slot), weight.row(0));
                    cpu::add_scaled(d_weight, slope(slot), x.row(slot));
                });
            }
            let total: f32 = (0..self.d_logits.rows()).map(slope).sum();
            cpu::for_rows::<f32>(self.gradients.bias, |_, d_bias| d_bias[0] += total);
        })
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        let mut d_bias = Some(self.gradients.bias);
        for ((x, weight), (d_x, d_weight)) in self.head.parts().zip(self.gradients.parts()) {
            let mut grid = super::by_vectors(x)?;
            grid.blocks[0] = x.rows().div_ceil(ROWS);
            let args: [&dyn Argument; _] =
                [x, &x.rows(), &x.cols(), &weight, self.d_logits, d_x, &d_weight, &d_bias.take()];
            // SAFETY: the shapes were validated.
            unsafe { stream.launch(&module(), "backward", grid, &args) }?;
        }
        Ok(())
    }
}

fn case(width: usize, rank: Option<usize>) -> Case {
    const SLOTS: usize = 75;
    Case::new(format!("confidence from {width} + {} inputs", rank.unwrap_or(0)), ROUNDED, move |harness| {
        let tensors = || -> Result<_> {
            let weight = harness.random_as(1, width + rank.unwrap_or(0), Dtype::F32, 0.05)?;
            let embedded = rank.map(|rank| harness.random(SLOTS, rank)).transpose()?;
            Ok((harness.random(SLOTS, width)?, embedded, weight, harness.random_as(1, 1, Dtype::F32, 1.0)?))
        };
        let (hidden, embedded, weight, bias) = &tensors()?;
        let overlaps = &harness.stream.tensor(SLOTS, 1, &Vec::from_iter((0..SLOTS).map(|slot| slot as f32 / 80.0)))?;
        let weights = &harness.random_as(SLOTS, 1, Dtype::F32, 3.0)?;
        let outcomes = harness.random_as(SLOTS, Outcome::WIDTH, Dtype::F32, 1.0)?;
        let d_logits = &harness.output_as(SLOTS, 1, Dtype::F32)?;
        let head = ConfidenceHead::new(hidden, embedded.as_ref(), weight, bias);
        let op = Confidence::new(head, [overlaps, weights], [&outcomes, d_logits]);
        harness.stream.run(op)?;
        let (d_hidden, d_embedded, d_weight, d_bias) = tensors()?;
        harness.stream.run(op.backward(ConfidenceHead::new(&d_hidden, d_embedded.as_ref(), &d_weight, &d_bias)))?;
        Ok([outcomes, d_hidden, d_weight, d_bias].into_iter().chain(d_embedded).collect())
    })
}

pub(super) fn suite() -> Suite {
    Suite { checks: vec![case(1096, Some(40)), case(48, None)], benches: vec![], modules: vec![module()] }
}
