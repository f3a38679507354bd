//! DFlash2: convolutions along the block, and a selector that chooses each token given the one before.

use std::ops::Range;
use std::sync::Arc;

use dflash_kernels::ops::{Convolution, Select, SelectBackward, Selector, TopK, Walk};
use dflash_kernels::{Dtype, Tensor};
use serde_json::{Map, Value};

use super::{
    Architecture, ArchitectureKind, Chunk, Draft, DraftHead, HeadInput, HeadLoss, HeadPass, Registration, ScoreTokens,
    Scored,
};
use crate::drafter::TokenLoss;
use crate::drafter::backbone::{BlockConvolutions, Sublayer};
use crate::drafter::parameters::{Gradients, Init, MatrixId, ParameterTable, PlainId};
use crate::keys::required;
use crate::{Result, Shape};

const KEYS: [&str; 4] = ["conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k"];

pub(super) const REGISTRATION: Registration = Registration {
    name: "dflash2",
    class: "DFlash2DraftModel",
    other_classes: &[],
    keys: &KEYS,
    top_keys: &[],
    loss: TokenLoss::Ce,
    needs_teacher: false,
    takes_shortlist: true,
    usual: |_, _, _| Arc::new(Dflash2::default()),
    read: |config| Ok(Arc::new(Dflash2::read(config)?)),
};

/// The sizes of what DFlash2 adds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dflash2 {
    /// The channels that share a value of a dynamic kernel.
    pub conv_group_size: usize,
    /// The width of the codebooks.
    pub selector_rank: usize,
    /// The candidates of a slot.
    pub selector_top_k: usize,
}

impl Default for Dflash2 {
    fn default() -> Self {
        Self { conv_group_size: 16, selector_rank: 256, selector_top_k: 16 }
    }
}

impl Dflash2 {
    /// As in z-lab's code, a key that `dflash_config` lacks may stand at the top.
    pub(crate) fn read(config: &Value) -> Result<Self, String> {
        let own = &config["dflash_config"];
        let [taps, conv_group_size, selector_rank, selector_top_k] =
            KEYS.map(|key| required(if own[key].is_null() { config } else { own }, key));
        if taps.clone()? != Convolution::TAPS {
            return Err(format!("only a conv_kernel_size of {} is supported, not {}", Convolution::TAPS, taps?));
        }
        Ok(Self { conv_group_size: conv_group_size?, selector_rank: selector_rank?, selector_top_k: selector_top_k? })
    }
}

impl Architecture for Dflash2 {
    fn kind(&self) -> ArchitectureKind {
        ArchitectureKind(&REGISTRATION)
    }

    fn config(&self) -> Map<String, Value> {
        let values = [Convolution::TAPS, self.conv_group_size, self.selector_rank, self.selector_top_k];
        KEYS.into_iter().zip(values).map(|(key, value)| (key.into(), value.into())).collect()
    }

    fn check(&self, &Shape { hidden, vocabulary, .. }: &Shape, _: usize) -> Result<(), String> {
        let Self { conv_group_size, selector_top_k, .. } = *self;
        if !hidden.is_multiple_of(conv_group_size) {
            return Err(format!("DFlash2's conv_group_size {conv_group_size} must divide the hidden size {hidden}"));
        }
        let most = TopK::MOST.min(vocabulary);
        if selector_top_k > most {
            return Err(format!("DFlash2's selector_top_k can be {most} at most, not {selector_top_k}"));
        }
        Ok(())
    }

    fn sublayer(&self, table: &mut ParameterTable, module: &str, shape: &Shape) -> Box<dyn Sublayer> {
        Box::new(BlockConvolutions::declare(table, module, shape.hidden, self.conv_group_size))
    }

    fn head(&self, table: &mut ParameterTable, shape: &Shape) -> Box<dyn DraftHead> {
        let prefix = "candidate_selector.";
        let projection = table.linear(prefix, &[("hidden_projection", self.selector_rank)], shape.hidden, Init::Normal);
        let codebooks = ["predecessor", "successor"].map(|whose| {
            table.plain(format!("{prefix}{whose}_codebook"), vec![shape.vocabulary, self.selector_rank], Init::Normal)
        });
        Box::new(SelectorHead { projection, codebooks, top_k: self.selector_top_k })
    }
}

struct SelectorHead {
    projection: MatrixId,
    /// The predecessors' and the successors'.
    codebooks: [PlainId; 2],
    top_k: usize,
}

/// Each slot's likeliest tokens, with all that the selector scores them by.
struct Candidates {
    tokens: Tensor,
    values: Tensor,
    hidden: Tensor,
    codebooks: [Tensor; 2],
}

impl Candidates {
    fn slice(&self, slots: Range<usize>) -> Self {
        let [tokens, values, hidden] =
            [&self.tokens, &self.values, &self.hidden].map(|all| all.slice_rows(slots.clone()));
        Self { tokens, values, hidden, codebooks: self.codebooks.clone() }
    }

    fn top_k<'a>(&'a self, logits: &'a Tensor) -> TopK<'a> {
        TopK { logits, tokens: &self.tokens, values: &self.values }
    }

    fn selector(&self) -> Selector<'_> {
        Selector { tokens: &self.tokens, values: &self.values, hidden: &self.hidden, codebooks: &self.codebooks }
    }
}

impl SelectorHead {
    /// Projects the slots, and takes room for their candidates.
    fn candidates(&self, HeadInput { normed, weights, work, .. }: HeadInput<'_>) -> Result<Candidates> {
        let hidden = work.take(normed.rows(), weights[self.projection].outputs())?;
        work.linear(normed, &weights[self.projection], None, &hidden)?;
        Ok(Candidates {
            tokens: work.take_as(normed.rows(), self.top_k, Dtype::U32)?,
            values: work.take_as(normed.rows(), self.top_k, Dtype::F32)?,
            hidden,
            codebooks: self.codebooks.map(|id| weights[id].clone()),
        })
    }
}

impl DraftHead for SelectorHead {
    fn loss<'a>(
        &'a self,
        input: HeadInput<'a>,
        HeadPass { pass, gradients, .. }: HeadPass<'a>,
    ) -> Result<Box<dyn HeadLoss + 'a>> {
        let previous = input.work.column(&pass.previous)?;
        Ok(Box::new(SelectorLoss { head: self, input, candidates: self.candidates(input)?, previous, gradients }))
    }

    fn choose(&self, input: HeadInput<'_>, Draft { logits, runs, ids, out, .. }: Draft<'_>) -> Result<()> {
        let candidates = self.candidates(input)?;
        input.work.run(candidates.top_k(logits))?;
        input.work.run(Walk { selector: candidates.selector(), runs, ids, out })
    }
}

/// A cross-entropy over the candidates, given the true token before.
struct SelectorLoss<'a> {
    head: &'a SelectorHead,
    input: HeadInput<'a>,
    candidates: Candidates,
    previous: Tensor,
    gradients: Option<&'a Gradients>,
}

impl HeadLoss for SelectorLoss<'_> {
    fn score(&self, chunk: &Chunk<'_>, token_loss: ScoreTokens<'_>) -> Result<()> {
        let Chunk { slots, logits, shortlist, labels, weights, outcomes, .. } = chunk;
        let candidates = self.candidates.slice(slots.clone());
        let previous = &self.previous.slice_rows(slots.clone());
        self.input.work.run(candidates.top_k(logits))?;
        token_loss(None)?;
        let selector = candidates.selector();
        let select = Select { selector, previous, labels, weights, outcomes, d_logits: logits };
        self.input.work.run(select.among(shortlist.map(|shortlist| &shortlist.tokens)))
    }

    fn finish(&self, scored: Scored<'_>, d_normed: Option<&Tensor>) -> Result<()> {
        let Some((d_normed, gradients)) = d_normed.zip(self.gradients) else { return Ok(()) };
        let Self { head, input: HeadInput { normed, weights, work, .. }, candidates, previous, .. } = self;
        let d_hidden = &work.take_like(&candidates.hidden)?;
        let d_codebooks = &head.codebooks.map(|id| gradients[id].clone());
        let selector = candidates.selector();
        work.run(SelectBackward { selector, previous, weights: scored.weights, d_hidden, d_codebooks })?;
        let projection = weights.with_gradient(head.projection, gradients);
        work.linear_backward(d_hidden, *normed, projection, Some(d_normed), d_normed)
    }
}
