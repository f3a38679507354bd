//! Sampled softmax (Jean et al., 2015): a chunk is scored over a shortlist of the vocabulary, whose tokens are weighted
//! so that their sum of exponentials is an unbiased estimate of the whole vocabulary's.

use std::collections::HashSet;
use std::ops::Range;

use dflash_kernels::Tensor;
use dflash_kernels::ops::Add;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::Result;
use crate::weights::Matrix;
use crate::workspace::Workspace;

/// What draws the shortlists of one step.
#[derive(Clone, Copy)]
pub(crate) struct Sampler {
    /// The tokens of each, fewer than the vocabulary's.
    pub(crate) size: usize,
    pub(crate) step: u64,
}

/// The columns of a chunk's logits.
pub(crate) struct Shortlist {
    /// Each one's token.
    pub(crate) tokens: Tensor,
    /// Each one's row of the LM head.
    pub(super) lm_head: Matrix,
    /// One row: the logarithm of the number of tokens that each stands for.
    log_counts: Tensor,
    /// The column of each slot's label.
    pub(super) labels: Tensor,
}

impl Sampler {
    /// Cuts slots into chunks of at most `most`, each with labels that fill at most half a shortlist.
    pub(super) fn chunks(self, labels: &[u32], most: usize) -> Vec<Range<usize>> {
        let mut starts = vec![0];
        let mut distinct = HashSet::new();
        for (slot, label) in labels.iter().enumerate() {
            distinct.insert(label);
            if distinct.len() > self.size / 2 || slot - starts[starts.len() - 1] == most {
                starts.push(slot);
                distinct = HashSet::from([label]);
            }
        }
        starts.push(labels.len());
        starts.array_windows().map(|&[start, end]| start..end).collect()
    }

    /// The shortlist of a chunk with these labels.
    pub(super) fn draw(self, labels: &[u32], lm_head: &Matrix, work: Workspace<'_>) -> Result<Shortlist> {
        let Matrix::Native(weight, scale) = lm_head else { unreachable!("an LM head that is sampled is not rounded") };
        let mut distinct = labels.to_vec();
        distinct.sort_unstable();
        distinct.dedup();
        let columns: Vec<_> =
            labels.iter().map(|label| distinct.partition_point(|other| other < label) as u32).collect();
        let (tokens, log_counts): (Vec<_>, Vec<_>) = self.tokens(&distinct, weight.rows()).unzip();
        let tokens = work.column(&tokens)?;
        let log_counts = work.column(&log_counts)?.reshape(1, self.size);
        Ok(Shortlist {
            lm_head: Matrix::Native(work.gather(weight, &tokens)?, *scale),
            tokens,
            log_counts,
            labels: work.column(&columns)?,
        })
    }

    /// The ascending `labels`, then one token from each stratum of the others, with the logarithm of the stratum's size.
    fn tokens(self, labels: &[u32], vocabulary: usize) -> impl Iterator<Item = (u32, f32)> {
        let checksum = crc32fast::hash(bytemuck::cast_slice(labels));
        let mut random = ChaCha8Rng::from_seed(bytemuck::cast([self.step, checksum.into(), 0, 2].map(u64::to_le)));
        let mut passed = 0;
        let sampled = strata(vocabulary - labels.len(), self.size - labels.len()).map(move |stratum| {
            let rank = random.random_range(stratum.clone());
            while labels.get(passed).is_some_and(|&label| label as usize <= rank + passed) {
                passed += 1;
            }
            ((rank + passed) as u32, (stratum.len() as f32).ln())
        });
        labels.iter().map(|&label| (label, 0.0)).chain(sampled)
    }
}

/// Cuts `0..tokens` into `count` ranges that grow geometrically from single tokens. Tokenizers number their tokens
/// roughly from the commonest, so by Zipf's law the ranges are about equally likely.
fn strata(tokens: usize, count: usize) -> impl Iterator<Item = Range<usize>> {
    (1..=count).rev().scan(0, move |end, left| {
        let start = *end;
        let growth = (tokens as f64 / start.max(1) as f64).powf(1.0 / left as f64);
        let wanted = if left == 1 { tokens } else { (start as f64 * growth).round() as usize };
        *end = wanted.clamp(start + 1, tokens - (left - 1));
        Some(start..*end)
    })
}

impl Shortlist {
    /// Makes each of a chunk's logits stand for its whole stratum.
    pub(super) fn weigh(&self, logits: &Tensor, work: Workspace<'_>) -> Result<()> {
        work.run(Add { x: &self.log_counts, out: logits })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn strata_cover_the_tokens_and_start_with_single_ones() {
        for (tokens, count) in [(2, 1), (9, 8), (300, 299), (49_000, 3500), (262_144, 128)] {
            let all: Vec<_> = strata(tokens, count).collect();
            assert!(all.len() == count && all.iter().all(|stratum| !stratum.is_empty()));
            assert!(all.into_iter().flatten().eq(0..tokens));
        }
        let sizes: Vec<_> = strata(49_000, 3500).map(|stratum| stratum.len()).collect();
        assert!(sizes[..600].iter().all(|&size| size == 1) && sizes.iter().all(|&size| size < 100));
    }

    #[test]
    fn every_token_weighs_one_on_average_and_a_label_always() {
        const STEPS: u64 = 40_000;
        let labels = [0, 1, 17, 18, 59];
        let mut weights = [0.0; 60];
        for step in 0..STEPS {
            let drawn: Vec<_> = Sampler { size: 20, step }.tokens(&labels, weights.len()).collect();
            assert_eq!(drawn.iter().map(|(token, _)| token).collect::<HashSet<_>>().len(), 20);
            drawn.into_iter().for_each(|(token, log)| weights[token as usize] += f64::from(log).exp() / STEPS as f64);
        }
        assert!(labels.iter().all(|&label| (weights[label as usize] - 1.0).abs() < 1e-9));
        // No stratum has over 12 tokens, so this is four standard errors.
        assert!(weights.iter().all(|weight| (weight - 1.0).abs() < 0.07), "{weights:?}");
    }

    #[test]
    fn a_chunk_ends_when_it_or_its_half_of_the_shortlist_is_full() {
        let sampler = Sampler { size: 5, step: 0 };
        assert_eq!(sampler.chunks(&[7, 8, 7, 9, 9, 9, 9, 9, 1, 2], 4), [0..3, 3..7, 7..9, 9..10]);
    }
}
