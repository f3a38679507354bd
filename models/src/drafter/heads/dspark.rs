//! DSpark: a Markov head, which adds to each slot's logits a low-rank function of the token before, and a confidence head.

use std::sync::Arc;

use dflash_kernels::ops::{Confidence, ConfidenceHead, Embed, EmbedBackward, Fp8, MarkovChain};
use dflash_kernels::{Dtype, Tensor};
use serde_json::{Map, Value, json};

use super::{
    Architecture, ArchitectureKind, Chunk, Chunking, Draft, DraftHead, HeadInput, HeadLoss, HeadPass, Registration,
    ScoreTokens, Scored, entries,
};
use crate::drafter::TokenLoss;
use crate::drafter::blocks::LARGEST_BLOCK;
use crate::drafter::parameters::{Gradients, Init, MatrixId, ParameterTable, PlainId};
use crate::keys::{only, optional, required};
use crate::{Result, Shape};

pub(super) const REGISTRATION: Registration = Registration {
    name: "dspark",
    class: "Qwen3DSparkModel",
    other_classes: &["DSparkDraftModel"],
    keys: &[],
    top_keys: &[
        "markov_rank",
        "markov_head_type",
        "sample_from_anchor",
        "enable_confidence_head",
        "confidence_head_with_markov",
    ],
    loss: TokenLoss::CeL1,
    needs_teacher: false,
    takes_shortlist: false,
    usual: |_, _, keeps_labels| {
        Arc::new(Dspark { rank: 256, from_anchor: !keeps_labels, has_confidence: true, confidence_with_markov: true })
    },
    read: |config| Ok(Arc::new(Dspark::read(config)?)),
};

#[derive(Debug)]
struct Dspark {
    rank: usize,
    from_anchor: bool,
    has_confidence: bool,
    confidence_with_markov: bool,
}

impl Dspark {
    /// The servers read the keys at the top, and SpecForge writes them in `dflash_config`.
    fn read(config: &Value) -> Result<Self, String> {
        let own = &config["dflash_config"];
        let holder = |key: &str| if config[key].is_null() { own } else { config };
        let switch = |key: &str| optional::<bool>(holder(key), key);
        only(holder("markov_head_type"), json!({"markov_head_type": "vanilla"}))?;
        only(config, json!({"draft_vocab_size": config["vocab_size"]}))?;
        let has_alpha = own["confidence_head_alpha"].as_f64().is_some_and(|alpha| alpha > 0.0);
        Ok(Self {
            rank: required(holder("markov_rank"), "markov_rank")?,
            from_anchor: switch("sample_from_anchor")?.or(switch("shift_label")?).unwrap_or(true),
            has_confidence: switch("enable_confidence_head")?.unwrap_or(has_alpha),
            confidence_with_markov: switch("confidence_head_with_markov")?.unwrap_or(false),
        })
    }
}

impl Architecture for Dspark {
    fn kind(&self) -> ArchitectureKind {
        ArchitectureKind(&REGISTRATION)
    }

    fn config(&self) -> Map<String, Value> {
        entries(json!({
            "projector_type": "dspark",
            "markov_rank": self.rank,
            "markov_head_type": "vanilla",
            "enable_confidence_head": self.has_confidence,
            "confidence_head_with_markov": self.confidence_with_markov,
        }))
    }

    fn top_config(&self) -> Map<String, Value> {
        let mut config = self.config();
        config.remove("projector_type");
        config.insert("sample_from_anchor".into(), self.from_anchor.into());
        config
    }

    fn gguf_keys(&self) -> Map<String, Value> {
        entries(json!({"sample_from_anchor": self.from_anchor, "has_confidence_head": self.has_confidence}))
    }

    fn check(&self, _: &Shape, block_size: usize) -> Result<(), String> {
        if self.from_anchor && block_size == LARGEST_BLOCK {
            return Err(format!("DSpark drafts from its anchor too, so its block_size must be under {LARGEST_BLOCK}"));
        }
        Ok(())
    }

    fn drafts_from_anchor(&self) -> bool {
        self.from_anchor
    }

    fn method(&self) -> &'static str {
        "dspark"
    }

    fn head(&self, table: &mut ParameterTable, shape: &Shape) -> Box<dyn DraftHead> {
        let w1 = table.plain("markov_head.markov_w1.weight".into(), vec![shape.vocabulary, self.rank], Init::Normal);
        let w2 = table.output("markov_head.markov_w2.weight".into(), [shape.vocabulary, self.rank]);
        let inputs = shape.hidden + if self.confidence_with_markov { self.rank } else { 0 };
        let confidence = self.has_confidence.then(|| {
            let weight = table.plain("confidence_head.proj.weight".into(), vec![1, inputs], Init::Normal);
            [weight, table.plain("confidence_head.proj.bias".into(), vec![1], Init::Constant(0.0))]
        });
        let first_place = usize::from(!self.from_anchor);
        Box::new(MarkovHead { w1, w2, confidence, with_markov: self.confidence_with_markov, first_place })
    }
}

struct MarkovHead {
    w1: PlainId,
    w2: MatrixId,
    /// The confidence head's weight and bias.
    confidence: Option<[PlainId; 2]>,
    with_markov: bool,
    /// That of a block's first slot that drafts.
    first_place: usize,
}

impl DraftHead for MarkovHead {
    fn chunking(&self) -> Chunking {
        Chunking::Blocks
    }

    fn loss<'a>(&'a self, input: HeadInput<'a>, of: HeadPass<'a>) -> Result<Box<dyn HeadLoss + 'a>> {
        let HeadInput { normed, weights, work, .. } = input;
        let previous = work.column(&of.pass.previous)?;
        let embedded = work.take(normed.rows(), weights[self.w1].cols())?;
        work.run(Embed::new(&weights[self.w1], &previous, &embedded))?;
        let d_embedded = work.take_like(&embedded)?;
        Ok(Box::new(MarkovLoss { head: self, input, gradients: of.gradients, previous, embedded, d_embedded }))
    }

    fn choose(&self, input: HeadInput<'_>, Draft { logits, runs, ids, out, .. }: Draft<'_>) -> Result<()> {
        let HeadInput { weights, work, .. } = input;
        let table = &weights[self.w1];
        let embedded = &work.take(runs.count(), table.cols())?;
        let bias = &work.take(runs.count(), logits.cols())?;
        let partials = &work.take_as(runs.count(), MarkovChain::WORKING_WIDTH, Dtype::F32)?;
        let chain = MarkovChain::new([logits, ids, table], runs, [embedded, partials, out]);
        work.run(chain.start())?;
        (self.first_place..runs.longest()).try_for_each(|place| {
            work.linear(embedded, &weights[self.w2], None, bias)?;
            work.run(chain.step(place, bias))
        })
    }
}

/// The run's own loss on the biased logits, given the true token before, and the confidence head's.
struct MarkovLoss<'a> {
    head: &'a MarkovHead,
    input: HeadInput<'a>,
    gradients: Option<&'a Gradients>,
    previous: Tensor,
    /// Their rows of `markov_w1`.
    embedded: Tensor,
    d_embedded: Tensor,
}

impl HeadLoss for MarkovLoss<'_> {
    fn add_bias(&self, slots: std::ops::Range<usize>, logits: &Tensor) -> Result<()> {
        let HeadInput { weights, work, .. } = self.input;
        work.linear(&self.embedded.slice_rows(slots), &weights[self.head.w2], Some(logits), logits)
    }

    fn score(&self, chunk: &Chunk<'_>, token_loss: ScoreTokens<'_>) -> Result<()> {
        let HeadInput { weights, work, .. } = self.input;
        token_loss(None)?;
        let Some(gradients) = self.gradients else { return Ok(()) };
        let [embedded, d_embedded] = &[&self.embedded, &self.d_embedded].map(|all| all.slice_rows(chunk.slots.clone()));
        let (w2, d_w2) = weights.with_gradient(self.head.w2, gradients);
        work.weight_gradient(&chunk.logits, embedded, w2, d_w2)?;
        work.input_gradient(&chunk.logits, Fp8::E5m2, w2, None, d_embedded)
    }

    fn finish(&self, scored: Scored<'_>, d_normed: Option<&Tensor>) -> Result<()> {
        let Self { head, input: HeadInput { normed, weights, work, .. }, embedded, d_embedded, .. } = self;
        let learns = d_normed.zip(self.gradients);
        if let Some([weight, bias]) = head.confidence {
            let layer =
                ConfidenceHead::new(normed, head.with_markov.then_some(embedded), &weights[weight], &weights[bias]);
            let d_logits = &work.take_like(scored.overlaps)?;
            let confidence = Confidence::new(layer, [scored.overlaps, scored.weights], [scored.outcomes, d_logits]);
            work.run(confidence)?;
            if let Some((d_normed, gradients)) = learns {
                let d_embedded = head.with_markov.then_some(d_embedded);
                work.run(confidence.backward(ConfidenceHead::new(
                    d_normed,
                    d_embedded,
                    &gradients[weight],
                    &gradients[bias],
                )))?;
            }
        }
        learns.map_or(Ok(()), |(_, gradients)| {
            work.run(EmbedBackward::new(&gradients[head.w1], &self.previous, d_embedded))
        })
    }
}
