//! The selector's checks.

use super::{Select, SelectBackward, Selector, Walk, module};
use crate::harness::{Case, ROUNDED, Suite};
use crate::ops::{CrossEntropy, Outcome, Run, Runs, TopK};
use crate::{Dtype, Tensor};

const SLOTS: usize = 150;
const VOCABULARY: usize = 61;

/// One body for all three operations, since each takes what the one before leaves.
fn case(count: usize, rank: usize, is_sampled: bool) -> Case {
    let among = if is_sampled { " of a shortlist" } else { "" };
    Case::new(format!("selector of rank {rank} over {count} candidates{among}"), ROUNDED, move |harness| {
        let stream = &harness.stream;
        let codebook =
            || harness.random_as(if is_sampled { 3 * VOCABULARY } else { VOCABULARY }, rank, Dtype::F32, 0.4);
        let logits = &harness.random(SLOTS, VOCABULARY)?;
        let hidden = &harness.random(SLOTS, rank)?;
        let tokens = &stream.alloc(SLOTS, count, Dtype::U32)?;
        let values = &harness.output_as(SLOTS, count, Dtype::F32)?;
        let selector = Selector { tokens, values, hidden, codebooks: &[codebook()?, codebook()?] };
        let ids = |step: usize| harness.column((0..SLOTS).map(|slot| slot * step % VOCABULARY));
        let previous = &ids(7)?;
        let labels = &ids(3)?;
        let walked = &ids(1)?;
        stream.run(TopK { logits, tokens, values })?;

        let runs =
            [(0, 16), (16, 1), (17, 32)].map(|(first, count)| Run { first, count, position: 0, base: 0, slot: 0 });
        stream.run(Walk { selector, runs: &Runs::new(stream, &harness.arena, &runs)?, ids: previous, out: walked })?;

        let weights = &harness.random_as(SLOTS, 1, Dtype::F32, 1.0)?;
        let outcomes = &harness.output_as(SLOTS, Outcome::WIDTH, Dtype::F32)?;
        stream.run(CrossEntropy { logits, labels, teacher: None, weights, outcomes })?;
        let shortlist = &harness.column((0..VOCABULARY).rev().map(|column| 3 * column))?;
        let select = Select { selector, previous, labels, weights, outcomes, d_logits: logits };
        if is_sampled { stream.run(select.among(Some(shortlist))) } else { stream.run(select) }?;
        let d_hidden = &harness.output(SLOTS, rank)?;
        let d_codebooks = &[codebook()?, codebook()?];
        stream.run(SelectBackward { selector, previous, weights, d_hidden, d_codebooks })?;
        let [loss, correct] = &outcomes.split([1, 1]);
        let results = [loss, correct, logits, values, d_hidden, &d_codebooks[0], &d_codebooks[1]].map(Tensor::clone);
        Ok(results.into_iter().chain([harness.as_floats(walked)?]).collect())
    })
}

pub(in crate::ops) fn suite() -> Suite {
    Suite {
        checks: vec![case(16, 256, false), case(32, 40, false), case(3, 300, false), case(16, 256, true)],
        benches: vec![],
        modules: vec![module()],
    }
}
