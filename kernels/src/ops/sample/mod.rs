//! Picks a token from each row of logits: the likeliest, or one drawn by its probability.

use super::NO_ROW;
use crate::cuda::{Argument, Grid, Module};
use crate::harness::{Case, Suite};
use crate::{Dtype, Op, Operands, Result, Stream, Tensor, cpu};

/// How tokens are picked. The limits apply in this order, as in transformers; equal logits stay or go together.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sampling {
    /// Divides the logits. With 0 the likeliest token is taken, and the first of equals.
    pub temperature: f32,
    /// Only so many of the likeliest tokens can be drawn.
    pub top_k: usize,
    /// And only the fewest whose probabilities come to this.
    pub top_p: f32,
}

impl Sampling {
    /// Always the likeliest token.
    pub const GREEDY: Self = Self { temperature: 0.0, top_k: usize::MAX, top_p: 1.0 };

    /// The least logit that can be drawn.
    fn least(&self, logits: &[f32]) -> f32 {
        if self.top_k >= logits.len() && self.top_p >= 1.0 {
            return f32::NEG_INFINITY;
        }
        let mut kept = logits.to_vec();
        let kth = *kept.select_nth_unstable_by(self.top_k.clamp(1, logits.len()) - 1, |a, b| b.total_cmp(a)).1;
        kept.retain(|&logit| logit >= kth);
        kept.sort_unstable_by(|a, b| b.total_cmp(a));
        let weight = |logit: f32| f64::from(cpu::exp((logit - kept[0]) / self.temperature));
        let mut left = f64::from(self.top_p) * kept.iter().map(|&logit| weight(logit)).sum::<f64>();
        let is_enough = |&logit: &f32| {
            left -= weight(logit);
            left <= 0.0 && self.top_p < 1.0
        };
        kept.iter().copied().find(is_enough).unwrap_or(kth)
    }

    /// The token with the highest logit plus Gumbel noise, which is a draw from the softmax.
    fn pick(&self, logits: &[f32], seed: u64) -> u32 {
        let least = if self.temperature > 0.0 { self.least(logits) } else { f32::NEG_INFINITY };
        let score = |token: u64, logit: f32| {
            if self.temperature == 0.0 {
                return logit;
            }
            let uniform = ((mix(seed.wrapping_add(token.wrapping_mul(0x9e37_79b9_7f4a_7c15))) >> 32) as f32 + 0.5)
                / 2f32.powi(32);
            logit / self.temperature - (-(-uniform.min(1f32.next_down())).ln_1p()).ln()
        };
        let scored =
            (0..).zip(logits).filter(|(_, logit)| **logit >= least).map(|(token, &logit)| (token, score(token, logit)));
        let (token, top) = scored.fold((0, f32::NEG_INFINITY), |best, next| if next.1 > best.1 { next } else { best });
        if top.is_finite() { token as u32 } else { NO_ROW }
    }
}

/// Scrambles a number, as SplitMix64 does.
pub fn mix(mut bits: u64) -> u64 {
    bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}

/// A token for each row, from its logits and its seed alone; [`NO_ROW`] if the best of them is not finite.
#[derive(Clone, Copy)]
pub struct Sample<'a> {
    /// A row per token to pick.
    pub logits: &'a Tensor,
    /// How.
    pub sampling: Sampling,
    /// Two columns: the low and the high half of each row's seed.
    pub seeds: &'a Tensor,
    /// One column.
    pub out: &'a Tensor,
}

fn module() -> Module {
    Module::new("sample", include_str!("sample.cu"))
}

impl Op for Sample<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        let rows = self.logits.rows();
        self.logits.expect("the logits", rows, self.logits.cols().min(1 << 24), dtype)?;
        self.seeds.expect("the seeds", rows, 2, Dtype::U32)?;
        self.out.expect("the tokens picked", rows, 1, Dtype::U32)
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default().read("logits", self.logits).read("seeds", self.seeds).write("out", self.out)
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        stream.threads(|| {
            cpu::for_rows(self.out, |row, out: &mut [u32]| {
                let seed = self.seeds.row::<u32>(row);
                out[0] = self.sampling.pick(self.logits.row(row), u64::from(seed[0]) | u64::from(seed[1]) << 32);
            });
        })
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        let Self { logits, sampling: Sampling { temperature, top_k, top_p }, seeds, out } = *self;
        let args: [&dyn Argument; _] =
            [logits, &logits.cols(), &temperature, &top_k.min(logits.cols()), &top_p, seeds, out];
        // SAFETY: the shapes were validated, and rows of bf16 are padded to the 16 bytes that the kernel reads at once.
        unsafe { stream.launch(&module(), "sample", Grid::line(logits.rows(), 1024), &args) }
    }
}

fn case(rows: usize, vocabulary: usize, sampling: Sampling) -> Case {
    let Sampling { temperature, top_k, top_p } = sampling;
    Case::new(
        format!("sample {rows} x {vocabulary}, temperature {temperature}, top {} and {top_p}", top_k.min(vocabulary)),
        0.0,
        move |harness| {
            let logits = &harness.refill(harness.output(rows, vocabulary)?, 3.0)?;
            let out = &harness.stream.alloc(rows, 1, Dtype::U32)?;
            let seeds =
                &harness.stream.tensor(rows, 2, &(0..2 * rows as u64).map(|i| mix(i) as u32).collect::<Vec<_>>())?;
            harness.measure(Sample { logits, sampling, seeds, out })?;
            Ok(vec![harness.as_floats(out)?])
        },
    )
}

pub(super) fn suite() -> Suite {
    let [warm, narrow, nucleus] = [(usize::MAX, 1.0), (20, 0.8), (usize::MAX, 0.5)].map(|(top_k, top_p)| Sampling {
        temperature: 1.3,
        top_k,
        top_p,
    });
    Suite {
        checks: [Sampling::GREEDY, warm, narrow, nucleus].map(|sampling| case(64, 20_003, sampling)).into(),
        benches: vec![case(1, 151_936, Sampling::GREEDY), case(256, 151_936, narrow)],
        modules: vec![module()],
    }
}
