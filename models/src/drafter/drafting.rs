//! The drafter in decoding: it caches the context's keys and values, and fills one block of each row.

use dflash_kernels::ops::{KvTable, Scatter};
use dflash_kernels::{Stream, Tensor};

use super::Drafter;
use super::backbone::{CachedContext, Slots};
use super::heads::Draft;
use crate::Result;
use crate::layers::DecodeStep;
use crate::workspace::Workspace;

/// A drafter with its KV cache.
pub(crate) struct Drafting {
    drafter: Drafter,
    kv_cache: Vec<KvTable>,
    /// The context itself, laid out alike, for a head that reads it.
    states: Option<Tensor>,
}

impl Drafting {
    pub(crate) fn new(drafter: Drafter, tokens: usize, stream: &Stream) -> Result<Self> {
        let shape = drafter.spec.shape;
        let table = |_| KvTable::new(tokens, shape.kv_heads, shape.head_dim, false, stream);
        let kv_cache = drafter.spec.layer_types.iter().map(table).collect::<Result<_, _>>()?;
        let reads_context = drafter.spec.architecture.reads_context();
        let states = reads_context.then(|| stream.alloc(tokens, shape.hidden, stream.dtype())).transpose()?;
        Ok(Self { drafter, kv_cache, states })
    }

    fn context<'a>(&'a self, step: &'a DecodeStep, work: Workspace<'_>) -> Result<CachedContext<'a>> {
        let angles = self.drafter.frequencies.angles(&step.positions, work)?;
        Ok(CachedContext { kv_cache: &self.kv_cache, step, angles })
    }

    /// Takes the features of a target's pass as context.
    pub(crate) fn extend_context(&self, features: &Tensor, step: &DecodeStep, work: Workspace<'_>) -> Result<()> {
        let x = &self.context(step, work)?.extend(
            &self.drafter.structure.backbone,
            features,
            &self.drafter.weights,
            work,
        )?;
        self.states.iter().try_for_each(|table| work.run(Scatter { x, indices: &step.cache_rows, table }))
    }

    /// Whether each slot drafts the token after its position, so that a block has a slot fewer than is verified.
    pub(crate) fn drafts_from_anchor(&self) -> bool {
        self.drafter.spec.architecture.drafts_from_anchor()
    }

    /// Writes a token for every slot that drafts. `places` has each one's place in its block.
    pub(crate) fn draft(
        &self,
        step: &DecodeStep,
        places: &Tensor,
        seeds: &Tensor,
        out: &Tensor,
        work: Workspace<'_>,
    ) -> Result<()> {
        let Drafter { structure, weights, embedding, lm_head, .. } = &self.drafter;
        let slots = Slots { work, weights, places, distinct: None, counted: None };
        let x = work.gather(embedding, &step.ids)?;
        let normed = &structure.backbone.forward(x, &self.context(step, work)?, slots, false)?.normed;
        let logits = &work.take(normed.rows(), lm_head.outputs())?;
        work.linear(normed, lm_head, None, logits)?;
        let draft = Draft { logits, runs: &step.runs, ids: &step.ids, seeds, context: self.states.as_ref(), out };
        structure.head.choose(self.drafter.head_input(normed, work), draft)
    }
}
