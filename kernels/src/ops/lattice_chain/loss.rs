//! The chain's loss, given the true choice before each slot.

use super::{Chain, best, module};
use crate::cuda::{Argument, Grid};
use crate::ops::{Lattice, Outcome, TeacherLogits, spread};
use crate::{Dtype, Op, Operands, Result, Stream, Tensor, cpu};

/// The factor of the cross-entropy, and of the penalty.
const SHARE: f32 = 0.25;

/// How one slot fared: a row of the terms.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Terms {
    /// The label's rank, or -1.
    place: f32,
    counts: f32,
    loss: f32,
    correct: f32,
}

/// The cross-entropy over a slot's candidates, and the expected gap by which the teacher prefers the label to the choice.
///
/// A slot counts if its block is whole, and its label and all before are candidates. The loss is the mean over those, and
/// its gradient is multiplied by the sum of all slots' weights, which the step divides by.
#[derive(Clone, Copy)]
pub struct ChainLoss<'a> {
    chain: Chain<'a>,
    labels: &'a Tensor,
    weights: &'a Tensor,
    teacher: TeacherLogits<'a>,
    terms: &'a Tensor,
    gradients: Option<[&'a Tensor; 2]>,
}

/// Adds the mean of a [`ChainLoss`] to every slot's loss, and makes a slot correct if the chain chose its label.
#[derive(Clone, Copy)]
pub struct MergeChainLoss<'a> {
    lattice: Lattice<'a>,
    tokens: &'a Tensor,
    terms: &'a Tensor,
    d_values: Option<&'a Tensor>,
    outcomes: &'a Tensor,
    d_logits: &'a Tensor,
}

/// The slots' rows of the terms, and the last, which has their sums.
fn split(terms: &Tensor) -> [Tensor; 2] {
    [terms.slice_rows(0..terms.rows() - 1), terms.slice_rows(terms.rows() - 1..terms.rows())]
}

fn expect_terms(terms: &Tensor, lattice: Lattice<'_>) -> Result<()> {
    let (rows, cols) = ChainLoss::terms_shape(lattice);
    terms.expect("the chain's terms", rows, cols, Dtype::F32)
}

impl<'a> ChainLoss<'a> {
    /// The shape of `terms`.
    pub fn terms_shape(lattice: Lattice<'_>) -> (usize, usize) {
        (lattice.blocks() * lattice.slots + 1, size_of::<Terms>() / size_of::<f32>())
    }

    /// `labels` and `weights` have a row for each of the logits. The f32 `terms` are for [`MergeChainLoss`], and
    /// `gradients` receives those of the starts and of the factors.
    pub fn new(
        chain: Chain<'a>,
        [labels, weights]: [&'a Tensor; 2],
        teacher: TeacherLogits<'a>,
        terms: &'a Tensor,
        gradients: Option<[&'a Tensor; 2]>,
    ) -> Self {
        Self { chain, labels, weights, teacher, terms, gradients }
    }

    /// Each slot's terms but for the scores, and the sum of the weights.
    fn find_labels(&self) -> (Vec<Terms>, f32) {
        let Chain { lattice, tokens, .. } = self.chain;
        let mut all = Vec::new();
        for slots in (0..lattice.blocks()).map(|block| block * lattice.slots..(block + 1) * lattice.slots) {
            let mut counts = slots.clone().all(|slot| lattice.row_of(slot).is_some());
            for slot in slots {
                let rank_in =
                    |row| tokens.row::<u32>(row).iter().position(|token| *token == self.labels.row::<u32>(row)[0]);
                let place = lattice.row_of(slot).and_then(rank_in);
                counts &= place.is_some();
                all.push(Terms {
                    place: place.map_or(-1.0, |rank| rank as f32),
                    counts: counts.into(),
                    loss: 0.0,
                    correct: 0.0,
                });
            }
        }
        let rows = (0..all.len()).filter_map(|slot| lattice.row_of(slot));
        (all, rows.map(|row| f64::from(self.weights.row::<f32>(row)[0])).sum::<f64>() as f32)
    }

    /// Writes the gradients of a slot's vectors, given those of its scores.
    fn backward(&self, slot: usize, before: usize, scores: &[f32], d_scores: &[f32]) {
        let Some([d_starts, d_factors]) = self.gradients else { return };
        let Chain { lattice, scale, .. } = self.chain;
        let width = d_starts.cols();
        let query = self.chain.query(slot, before);
        let (of_query, query_is_unit) = self.chain.normaliser(query);
        // SAFETY: the gradients are this operation's alone, and these are rows of different slots.
        let d_query = unsafe {
            match slot % lattice.slots {
                0 => d_starts.row_mut::<f32>(slot / lattice.slots),
                _ => &mut d_factors.row_mut::<f32>((slot - 1) * lattice.ranks + before)[..width],
            }
        };
        for (rank, (score, d_score)) in scores.iter().zip(d_scores).enumerate() {
            let key = self.chain.key(slot, rank);
            let (of_key, key_is_unit) = self.chain.normaliser(key);
            // SAFETY: as above.
            let d_key = unsafe { &mut d_factors.row_mut::<f32>(slot * lattice.ranks + rank)[width..] };
            cpu::add_scaled(d_key, d_score * scale * of_query * of_key, query);
            cpu::add_scaled(d_key, -d_score * score * of_key * of_key * f32::from(key_is_unit), key);
            cpu::add_scaled(d_query, d_score * scale * of_query * of_key, key);
            cpu::add_scaled(d_query, -d_score * score * of_query * of_query * f32::from(query_is_unit), query);
        }
    }

    /// Fills in a slot's loss and whether it is correct.
    fn score(&self, slot: usize, before: usize, scale: f32, terms: &mut Terms) {
        let Some(row) = self.chain.lattice.row_of(slot).filter(|_| terms.place >= 0.0) else { return };
        let place = terms.place as usize;
        let scores = self.chain.scores(slot, before);
        terms.correct = (best(&scores) == Some(place)).into();
        if terms.counts == 0.0 {
            return;
        }
        let mut p = scores.clone();
        let top = cpu::max(&scores);
        let sum = cpu::exp_shifted(&mut p, top);
        p.iter_mut().for_each(|p| *p /= sum);
        let wanted = self.teacher.distribution(row).logits;
        let tokens = self.chain.tokens.row::<u32>(row);
        let gaps: Vec<_> =
            tokens.iter().map(|&token| (wanted[tokens[place] as usize] - wanted[token as usize]).max(0.0)).collect();
        let penalty = cpu::dot(&p, &gaps);
        terms.loss = SHARE * (top + sum.ln() - scores[place] + penalty);
        let slope = |rank: usize| scale * SHARE * (p[rank] * (1.0 + gaps[rank] - penalty) - f32::from(rank == place));
        self.backward(slot, before, &scores, &(0..p.len()).map(slope).collect::<Vec<_>>());
    }
}

impl<'a> MergeChainLoss<'a> {
    /// `d_values`, the gradient of the candidates' logits, is added to `d_logits`.
    pub fn new(
        lattice: Lattice<'a>,
        [tokens, terms]: [&'a Tensor; 2],
        d_values: Option<&'a Tensor>,
        [outcomes, d_logits]: [&'a Tensor; 2],
    ) -> Self {
        Self { lattice, tokens, terms, d_values, outcomes, d_logits }
    }
}

impl Op for ChainLoss<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        let Chain { lattice, tokens, starts, factors, .. } = self.chain;
        self.chain.validate(dtype)?;
        self.teacher.validate(dtype)?;
        for column in [self.labels, self.teacher.of_slots] {
            column.expect("the slots' labels", tokens.rows(), 1, Dtype::U32)?;
        }
        self.weights.expect("the slots' weights", tokens.rows(), 1, Dtype::F32)?;
        let pairs = self.gradients.into_iter().flatten().zip([starts, factors]);
        pairs
            .into_iter()
            .try_for_each(|(gradient, of)| gradient.expect_like("the gradient of the chain's vectors", of))?;
        expect_terms(self.terms, lattice)
    }

    fn operands(&self) -> Operands<'_> {
        self.chain
            .operands()
            .read("labels", self.labels)
            .read("weights", self.weights)
            .read("of_slots", self.teacher.of_slots)
            .write("terms", self.terms)
            .write("d_starts", self.gradients.map(|[starts, _]| starts))
            .write("d_factors", self.gradients.map(|[_, factors]| factors))
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        stream.threads(|| {
            self.gradients
                .into_iter()
                .flatten()
                .for_each(|gradient| cpu::for_rows::<f32>(gradient, |_, row| row.fill(0.0)));
            let (mut all, weight) = self.find_labels();
            let count = all.iter().map(|terms| terms.counts).sum::<f32>().max(1.0);
            let mut before = 0;
            for (slot, terms) in all.iter_mut().enumerate() {
                self.score(slot, before, weight / count, terms);
                before = terms.place.max(0.0) as usize;
            }
            let mean = all.iter().map(|terms| f64::from(terms.loss)).sum::<f64>() as f32 / count;
            all.push(bytemuck::cast([weight / count, count, mean, 0.0]));
            cpu::for_rows::<f32>(self.terms, |slot, row| row.copy_from_slice(bytemuck::cast_slice(&all[slot..=slot])));
        })
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        let Self { chain: Chain { lattice, tokens, .. }, labels, weights, teacher, .. } = *self;
        let [terms, sums] = &split(self.terms);
        let [d_starts, d_factors] = self.gradients.map_or([None; 2], |both| both.map(Some));
        let found: [&dyn Argument; _] = [
            lattice.slot_rows,
            &lattice.slots,
            &lattice.ranks,
            &lattice.blocks(),
            tokens,
            labels,
            weights,
            terms,
            sums,
        ];
        let learnt: [&dyn Argument; _] =
            [tokens, teacher.logits, teacher.of_slots, &SHARE, terms, sums, &d_starts, &d_factors];
        // SAFETY: the shapes were validated, the lattice names rows of the slots, and tokens lie inside the vocabulary.
        unsafe {
            stream.launch(&module(), "find_labels", Grid::line(1, 1024), &found)?;
            self.chain.launch("learn", terms.rows(), &learnt, stream)?;
            stream.launch(&module(), "average", Grid::line(1, 1024), &[terms, &terms.rows(), sums])
        }
    }
}

impl Op for MergeChainLoss<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        let Self { lattice, tokens, terms, d_values, outcomes, d_logits } = *self;
        lattice.validate()?;
        tokens.expect("the candidates", tokens.rows(), lattice.ranks, Dtype::U32)?;
        d_values.map_or(Ok(()), |d| d.expect("the candidates' gradient", tokens.rows(), lattice.ranks, Dtype::F32))?;
        d_logits.expect("the logits' gradient", tokens.rows(), d_logits.cols(), dtype)?;
        Outcome::expect(outcomes, tokens.rows())?;
        expect_terms(terms, lattice)
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default()
            .read("slot_rows", self.lattice.slot_rows)
            .read("tokens", self.tokens)
            .read("terms", self.terms)
            .read("d_values", self.d_values)
            .update("outcomes", self.outcomes)
            .update("d_logits", self.d_logits)
    }

    fn cost(&self) -> crate::OpCost {
        crate::OpCost::moving(self.operands().bytes() - 2 * self.d_logits.bytes())
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        let Self { lattice, tokens, d_values, outcomes, d_logits, .. } = *self;
        let [terms, sums] = &split(self.terms);
        stream.threads(|| {
            for (slot, row) in (0..terms.rows()).filter_map(|slot| Some((slot, lattice.row_of(slot)?))) {
                // SAFETY: both are this operation's alone.
                let [outcome, d_logits] = [outcomes, d_logits].map(|all| unsafe { all.row_mut::<f32>(row) });
                let outcome = &mut bytemuck::cast_slice_mut::<_, Outcome>(outcome)[0];
                outcome.loss += sums.row::<f32>(0)[2];
                outcome.correct = bytemuck::cast_slice::<f32, Terms>(terms.row(slot))[0].correct;
                let gradients = d_values.map_or(&[][..], |d_values| d_values.row::<f32>(row));
                tokens.row::<u32>(row).iter().zip(gradients).for_each(|(&token, d)| d_logits[token as usize] += d);
            }
        })
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        let Self { lattice, tokens, d_values, outcomes, d_logits, .. } = *self;
        let [terms, sums] = &split(self.terms);
        let candidates = lattice.candidates();
        let args: [&dyn Argument; _] = [
            lattice.slot_rows,
            &lattice.slots,
            &lattice.ranks,
            &candidates,
            tokens,
            terms,
            sums,
            &d_values,
            outcomes,
            d_logits,
        ];
        // SAFETY: the shapes were validated, the lattice names rows of the slots, and tokens lie inside the vocabulary.
        unsafe { stream.launch(&module(), "merge", spread(candidates), &args) }
    }
}
