//! The chain's checks.

use super::{Chain, ChainLoss, MergeChainLoss, module};
use crate::harness::{Case, ROUNDED, Suite};
use crate::ops::lattice_shape::ragged_slots;
use crate::ops::{Lattice, Outcome, TeacherLogits};
use crate::{Dtype, Tensor};

const BLOCKS: usize = 37;
const VOCABULARY: usize = 61;

/// One body for all three operations. With an `eps` of the vectors' usual length, half of them are shorter.
fn case(block_size: usize, ranks: usize, width: usize, eps: f32) -> Case {
    Case::new(format!("chain of {} x {ranks}, {width} wide", block_size - 1), ROUNDED, move |harness| {
        let stream = &harness.stream;
        let (slot_rows, counted) = ragged_slots(harness, BLOCKS, block_size)?;
        let lattice = Lattice::new(&slot_rows, block_size, ranks);
        let token = |row: usize, rank: usize| (row * 5 + rank) % VOCABULARY;
        let tokens =
            &harness.column((0..counted * ranks).map(|at| token(at / ranks, at % ranks)))?.reshape(counted, ranks);
        let labels =
            &harness.column((0..counted).map(|row| token(row, if row % 13 == 12 { ranks } else { row % ranks })))?;
        let vectors = [&harness.random(BLOCKS, width)?, &harness.random(lattice.candidates(), 2 * width)?];
        let chain = Chain::new(lattice, tokens, vectors, 8.0, eps);
        let walked = &harness.column(0..counted)?;
        stream.run(chain.walk(&harness.column(0..lattice.candidates())?, [labels, walked]))?;

        let teacher = TeacherLogits {
            logits: &harness.random(9, VOCABULARY)?,
            summaries: &harness.output_as(9, TeacherLogits::SUMMARY, Dtype::F32)?,
            of_slots: &harness.column((0..counted).map(|row| row % 9))?,
            labels: &harness.column(0..counted)?,
        };
        stream.run(teacher)?;
        let weights =
            &stream.tensor(counted, 1, &Vec::from_iter((0..counted).map(|row| 1.0 / (1 + row % 5) as f32)))?;
        let (rows, cols) = ChainLoss::terms_shape(lattice);
        let terms = &harness.output_as(rows, cols, Dtype::F32)?;
        let gradients = [&harness.output(BLOCKS, width)?, &harness.output(lattice.candidates(), 2 * width)?];
        stream.run(ChainLoss::new(chain, [labels, weights], teacher, terms, Some(gradients)))?;
        let outcomes = &harness.random_as(counted, Outcome::WIDTH, Dtype::F32, 0.1)?;
        let d_logits = &harness.random(counted, VOCABULARY)?;
        let d_values = &harness.random_as(counted, ranks, Dtype::F32, 3.0)?;
        stream.run(MergeChainLoss::new(lattice, [tokens, terms], Some(d_values), [outcomes, d_logits]))?;
        let results = [outcomes, d_logits, gradients[0], gradients[1]].map(Tensor::clone);
        Ok(results.into_iter().chain([harness.as_floats(walked)?]).collect())
    })
}

pub(in crate::ops) fn suite() -> Suite {
    let checks = vec![case(8, 8, 328, 1e-4), case(32, 3, 64, 8.0), case(4, 32, 40, 1e-4)];
    Suite { checks, benches: vec![], modules: vec![module()] }
}
