//! Decodes prompts twice, with a drafter and without, and compares the two.

use std::time::Instant;

use dflash_engine::NodeResult;
use dflash_kernels::{Dtype, Stream};
use dflash_models::decode::{Answer, Decoder, DecoderConfig, Request};
use dflash_models::{Error, Precision};
use serde::{Deserialize, Serialize};

use crate::data::Prompt;

/// One turn of one row.
#[derive(Clone, Serialize, Deserialize)]
pub struct Trial {
    /// The row's number.
    pub row: u64,
    /// From 1.
    pub turn: usize,
    /// The row's category.
    pub category: Option<String>,
    /// The length of the prompt.
    pub prompt_tokens: usize,
    /// The reply.
    pub output_ids: Vec<u32>,
    /// The tokens that each round gave.
    pub acceptance_lengths: Vec<usize>,
    /// Whether plain decoding gave the very same reply. If not, they parted at two tokens that only rounding separates.
    pub identical: bool,
}

/// All turns so far, with the tokens that came after the prefills and their seconds, drafted and plain.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Trials {
    /// In the order they ended.
    pub turns: Vec<Trial>,
    pub(super) tokens: [usize; 2],
    pub(super) seconds: [f64; 2],
}

impl Trials {
    pub(super) fn extend(&mut self, other: Self) {
        self.turns.extend(other.turns);
        self.tokens = [0, 1].map(|side| self.tokens[side] + other.tokens[side]);
        self.seconds = [0, 1].map(|side| self.seconds[side] + other.seconds[side]);
    }
}

/// How far apart two tokens' logits are, and how far rounding can move them. A wrong token would lie several deviations
/// below the right one.
fn gap_and_rounding(logits: &[f32], tokens: [u32; 2], precision: Precision, dtype: Dtype) -> [f32; 2] {
    let [ours, theirs] = tokens.map(|token| logits[token as usize]);
    let mean = logits.iter().sum::<f32>() / logits.len() as f32;
    let deviation = (logits.iter().map(|logit| (logit - mean).powi(2)).sum::<f32>() / logits.len() as f32).sqrt();
    let rounding = match (precision, dtype) {
        (Precision::Fp8, _) => deviation,
        (_, Dtype::F32) => 1e-3 * deviation,
        _ => 0.25 * deviation + ours.abs() / 64.0,
    };
    [(ours - theirs).abs(), rounding]
}

/// A target and a drafter under test.
pub struct Examiner {
    decoder: Decoder<usize>,
    stream: Stream,
    setup: DecoderConfig,
    most: usize,
    seed: u64,
    is_warm: bool,
}

impl Examiner {
    /// Loads both, for replies of at `most` so many tokens.
    pub fn load(setup: &DecoderConfig, arena_bytes: usize, stream: Stream, most: usize, seed: u64) -> NodeResult<Self> {
        Ok(Self {
            decoder: Decoder::load(setup, arena_bytes, &stream)?,
            stream,
            setup: setup.clone(),
            most,
            seed,
            is_warm: false,
        })
    }

    /// The answers in the prompts' order, and the seconds of all but the prefills.
    fn answer(
        &mut self,
        prompts: &[(u64, Prompt)],
        (turn, most, drafts): (usize, usize, bool),
        tick: &dyn Fn() -> NodeResult,
    ) -> NodeResult<(Vec<Answer<usize>>, f64)> {
        let mut answers = Vec::new();
        let mut seconds = 0.0;
        self.decoder.drafts = drafts;
        for (tag, (row, prompt)) in prompts.iter().enumerate() {
            self.decoder.submit(Request {
                prompt: prompt.ids.clone(),
                most,
                seed: crate::decoding::seed(self.seed, *row, turn),
                tag,
            })?;
        }
        while !self.decoder.is_idle() {
            let counts = !self.decoder.will_prefill();
            let start = Instant::now();
            answers.extend(self.decoder.advance(&self.stream)?);
            seconds += if counts { start.elapsed().as_secs_f64() } else { 0.0 };
            tick()?;
        }
        answers.sort_by_key(|answer| answer.request.tag);
        Ok((answers, seconds))
    }

    /// Whether two replies are the same. It is an error if greedy ones part where the target has a clear choice.
    fn compare(&self, row: u64, drafted: &Answer<usize>, plain: &[u32]) -> NodeResult<bool> {
        let Some(at) = drafted.reply.iter().zip(plain).position(|(a, b)| a != b) else { return Ok(true) };
        if self.setup.sampling.temperature > 0.0 {
            return Ok(false);
        }
        let logits = self.decoder.logits_after(&[&drafted.request.prompt[..], &plain[..at]].concat(), &self.stream)?;
        let tokens = [drafted.reply[at], plain[at]];
        let [gap, rounding] = gap_and_rounding(&logits, tokens, self.setup.precision, self.stream.dtype());
        let found = format!(
            "row {row}: token {at} of the reply is {} with the drafter and {} without, whose logits are {gap:.2e} apart, \
             where rounding explains {rounding:.2e}",
            tokens[0], tokens[1]
        );
        if gap > rounding {
            return Err(
                format!("{found}. Speculative decoding must never change the output; please report this").into()
            );
        }
        tracing::info!("{found}");
        Ok(false)
    }

    /// Takes numbered prompts through all their turns, calling `tick` after every pass.
    pub fn examine(
        &mut self,
        mut prompts: Vec<(u64, Prompt)>,
        trials: &mut Trials,
        tick: &dyn Fn() -> NodeResult,
    ) -> NodeResult {
        if !std::mem::replace(&mut self.is_warm, true) && self.stream.device().is_gpu() {
            // The first passes are recorded for replay, which must not be timed.
            let first = &prompts[..prompts.len().min(self.setup.rows)];
            let most = self.most.min(64);
            [true, false].into_iter().try_for_each(|drafts| self.answer(first, (0, most, drafts), tick).map(drop))?;
        }
        for turn in 0.. {
            if prompts.is_empty() {
                break;
            }
            let mut both = Vec::new();
            for (side, drafts) in [true, false].into_iter().enumerate() {
                let (answers, seconds) = self.answer(&prompts, (turn, self.most, drafts), tick)?;
                trials.tokens[side] += answers.iter().map(|answer| answer.reply.len() - 1).sum::<usize>();
                trials.seconds[side] += seconds;
                both.push(answers);
            }
            for (((row, prompt), drafted), plain) in
                std::mem::take(&mut prompts).into_iter().zip(&both[0]).zip(&both[1])
            {
                match prompt.after(&drafted.reply) {
                    Ok(next) => prompts
                        .extend(next.filter(|next| next.ids.len() < self.setup.max_length).map(|next| (row, next))),
                    Err(Error::Row(cause)) => tracing::warn!("row {row} ends after turn {}, since {cause}", turn + 1),
                    Err(error) => return Err(error.into()),
                }
                trials.turns.push(Trial {
                    row,
                    turn: turn + 1,
                    category: prompt.category,
                    prompt_tokens: prompt.ids.len(),
                    identical: self.compare(row, drafted, &plain.reply)?,
                    output_ids: drafted.reply.clone(),
                    acceptance_lengths: drafted.rounds.clone(),
                });
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_narrow_gap_is_put_down_to_rounding() {
        let logits: Vec<_> = [20.0, 19.875, 17.0].into_iter().chain((0..997).map(|i| (i % 7) as f32)).collect();
        let is_rounding = |token, dtype| {
            let [gap, rounding] = gap_and_rounding(&logits, [token, 0], Precision::Native, dtype);
            gap <= rounding
        };
        assert_eq!(
            [is_rounding(1, Dtype::Bf16), is_rounding(2, Dtype::Bf16), is_rounding(1, Dtype::F32)],
            [true, false, false]
        );
    }
}
