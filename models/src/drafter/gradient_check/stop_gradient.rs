//! What finite differences must know of a loss: where it is not smooth, and the parts through which no gradient flows.
//!
//! LK's share of KL and the confidence head's target both follow the overlap, but count as constants.

use dflash_kernels::Tensor;

use super::{BLOCK, RANKS};
use crate::drafter::{Drafter, Pass, TokenLoss};
use crate::weights::Matrix;
use crate::workspace::Workspace;

/// From the definitions, for each counted slot.
pub(super) struct Terms {
    pub(super) overlaps: Vec<f64>,
    divergences: Vec<f64>,
    /// LiLiCorr's, by rank.
    pub(super) candidates: Vec<usize>,
    /// The least change of a log-probability that reaches a kink, or swaps two of LiLiCorr's candidates.
    pub(super) margin: f64,
    /// For LiLiCorr, whether a whole block's first two labels are candidates, so that its chain has a link to learn.
    pub(super) has_all: bool,
}

fn softmax(logits: &[f32]) -> Vec<f64> {
    let sum: f64 = logits.iter().map(|&logit| f64::from(logit).exp()).sum();
    logits.iter().map(|&logit| f64::from(logit).exp() / sum).collect()
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

impl Terms {
    pub(super) fn of(drafter: &Drafter, loss: TokenLoss, pass: &Pass, features: &Tensor, work: Workspace<'_>) -> Self {
        let shape = drafter.spec.shape;
        let logits = drafter.logits(pass, features, work.stream, work.arena).unwrap();
        let Matrix::Native(lm_head, _) = &drafter.lm_head else { unreachable!("the precision is native") };
        let lm_head = work.stream.read(lm_head).unwrap();
        let states = work.stream.read(&features.slice_cols(features.cols() - shape.hidden..features.cols())).unwrap();
        let pass = drafter.labelled(pass);
        let (positions, of_slots) = pass.teacher_rows(0..pass.counted.len());
        let mut terms =
            Self { overlaps: vec![], divergences: vec![], candidates: vec![], margin: f64::INFINITY, has_all: true };
        let has_lattice = drafter.spec.architecture().name() == "lilicorr";
        let mut are_candidates = Vec::new();
        for ((logits, row), &label) in logits.chunks(shape.vocabulary).zip(of_slots).zip(&pass.labels) {
            let state = &states[positions[row as usize] as usize * shape.hidden..][..shape.hidden];
            let p = softmax(&lm_head.chunks(shape.hidden).map(|token| dot(token, state)).collect::<Vec<_>>());
            let q = softmax(logits);
            let pairs = || p.iter().zip(&q);
            let likeliest = (0..p.len()).max_by(|&a, &b| p[a].total_cmp(&p[b])).unwrap();
            terms.overlaps.push(match loss {
                TokenLoss::Ce => q[label as usize],
                TokenLoss::TargetArgmax => q[likeliest],
                _ => pairs().map(|(p, q)| p.min(*q)).sum(),
            });
            terms.divergences.push(pairs().map(|(p, q)| p * (p / q).ln()).sum());
            if loss.is_soft() {
                terms.margin = pairs().map(|(p, q)| (p / q).ln().abs()).fold(terms.margin, f64::min);
            }
            if has_lattice {
                let mut sorted = q.clone();
                sorted.sort_by(|a, b| b.total_cmp(a));
                terms.margin =
                    sorted[..=RANKS].windows(2).map(|pair| (pair[0] / pair[1]).ln()).fold(terms.margin, f64::min);
                terms.candidates.extend(sorted[..RANKS].iter().flat_map(|best| q.iter().position(|of| of == best)));
                are_candidates.push(q[if loss.relabels() { likeliest } else { label as usize }] > sorted[RANKS]);
            }
        }
        let mut blocks = (0..pass.blocks()).map(|block| pass.counted_in(block..block + 1));
        terms.has_all =
            !has_lattice || blocks.any(|own| own.len() == BLOCK - 1 && are_candidates[own][..2] == [true; 2]);
        terms
    }

    /// The slope of each slot's loss in the overlap that it takes as a constant.
    pub(super) fn slopes(
        &self,
        drafter: &Drafter,
        loss: TokenLoss,
        pass: &Pass,
        features: &Tensor,
        work: Workspace<'_>,
    ) -> Vec<f64> {
        let of_share = |(overlap, divergence): (&f64, &f64)| match loss {
            TokenLoss::Lk => -3.0 * (-3.0 * overlap).exp() * (divergence - (1.0 - overlap)),
            _ => 0.0,
        };
        let mut slopes: Vec<_> = self.overlaps.iter().zip(&self.divergences).map(of_share).collect();
        let read = |name: &str| {
            let parameter = drafter.structure.table.iter().find(|parameter| parameter.name == name)?;
            work.stream.read(&parameter.view(&drafter.master)).ok()
        };
        let names = ["confidence_head.proj.weight", "confidence_head.proj.bias", "markov_head.markov_w1.weight"];
        if let [Some(weight), Some(bias), Some(table)] = names.map(read) {
            let pass = drafter.labelled(pass);
            let normed = drafter.normed(&pass, features, work).unwrap();
            let (of_normed, of_token) = weight.split_at(drafter.spec.shape.hidden);
            for ((slope, normed), &previous) in
                slopes.iter_mut().zip(normed.chunks(of_normed.len())).zip(&pass.previous)
            {
                let embedded = &table[previous as usize * of_token.len()..];
                *slope -= f64::from(dot(of_normed, normed) + dot(of_token, embedded) + bias[0]);
            }
        }
        slopes
    }
}
