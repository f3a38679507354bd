//! LiLiCorr's part in a training pass, and in a draft.

use dflash_kernels::ops::{
    ChainLoss, Gather, Lattice, LatticeOfRuns, MergeChainLoss, NO_ROW, Outcome, ScoreLabels, TopK,
};
use dflash_kernels::{Dtype, Tensor};

use super::network::{Candidates, InputGradients, Network};
use crate::Result;
use crate::drafter::heads::{Chunk, Chunking, Draft, DraftHead, HeadInput, HeadLoss, HeadPass, ScoreTokens, Scored};
use crate::workspace::Workspace;

/// Each slot's likeliest tokens and their logits, and outcomes with its logsumexp.
struct Likeliest {
    tokens: Tensor,
    values: Tensor,
    outcomes: Tensor,
}

impl Likeliest {
    fn find(logits: &Tensor, count: usize, work: Workspace<'_>) -> Result<Self> {
        let found = Self {
            tokens: work.take_as(logits.rows(), count, Dtype::U32)?,
            values: work.take_as(logits.rows(), count, Dtype::F32)?,
            outcomes: work.take_as(logits.rows(), Outcome::WIDTH, Dtype::F32)?,
        };
        work.run(found.top(logits))?;
        work.run(ScoreLabels::new(logits, None, &found.outcomes)).map(|()| found)
    }

    fn top<'a>(&'a self, logits: &'a Tensor) -> TopK<'a> {
        TopK { logits, tokens: &self.tokens, values: &self.values }
    }
}

impl DraftHead for Network {
    /// Its loss is a mean over the slots that turn out to count, which must be known before any gradient is.
    fn chunking(&self) -> Chunking {
        Chunking::Never
    }

    fn loss<'a>(&'a self, input: HeadInput<'a>, of: HeadPass<'a>) -> Result<Box<dyn HeadLoss + 'a>> {
        let d_of_slots = input.work.take(input.normed.rows(), self.sizes.width)?;
        Ok(Box::new(LatticeLoss { network: self, input, of, d_of_slots }))
    }

    fn choose(&self, input: HeadInput<'_>, Draft { logits, runs, ids, context, out, .. }: Draft<'_>) -> Result<()> {
        let work = input.work;
        let slot_rows = &work.take_as(runs.count() * runs.longest(), 1, Dtype::U32)?;
        let context_rows = &work.take_as(runs.count(), 1, Dtype::U32)?;
        work.run(LatticeOfRuns::new(runs, slot_rows, context_rows))?;
        let lattice = Lattice::new(slot_rows, runs.longest(), self.sizes.top_k);
        let likeliest = Likeliest::find(logits, self.sizes.top_k, work)?;
        let anchors = &work.gather(context.expect("the context is cached for a head that reads it"), context_rows)?;
        let of = Candidates {
            lattice,
            top: likeliest.top(logits),
            outcomes: &likeliest.outcomes,
            anchors,
            with_anchors: None,
        };
        let forward = self.forward(of, input)?;
        work.run(self.chain(of, &forward).walk(&work.take_as(lattice.candidates(), 1, Dtype::U32)?, [ids, out]))
    }
}

/// The chain's loss beside the run's own.
struct LatticeLoss<'a> {
    network: &'a Network,
    input: HeadInput<'a>,
    of: HeadPass<'a>,
    d_of_slots: Tensor,
}

impl HeadLoss for LatticeLoss<'_> {
    fn score(&self, chunk: &Chunk<'_>, token_loss: ScoreTokens<'_>) -> Result<()> {
        let Self { network, input, of: HeadPass { pass, context, d_context, gradients }, .. } = *self;
        let work = input.work;
        let teacher = chunk.teacher.as_ref().expect("the teacher is computed for a head that needs it").op();
        let slot_rows = &work.column(&pass.rows_of_labels())?;
        let lattice = Lattice::new(slot_rows, pass.block_size, network.sizes.top_k);
        let likeliest = Likeliest::find(&chunk.logits, network.sizes.top_k, work)?;
        let (rows, cols) = ChainLoss::terms_shape(lattice);
        let terms = &work.take_as(rows, cols, Dtype::F32)?;
        let d_values = &work.take_like(&likeliest.values)?;
        let d_logsumexps = &work.take_like(&chunk.weights)?;

        let before_anchors = pass.rows_before_anchors();
        let with_anchors: Vec<_> =
            (0..).zip(&before_anchors).map(|(block, &row)| if row == NO_ROW { row } else { block }).collect();
        let of = Candidates {
            lattice,
            top: likeliest.top(&chunk.logits),
            outcomes: &likeliest.outcomes,
            anchors: &work.gather(context, &work.column(&before_anchors)?)?,
            with_anchors: Some(&work.column(&with_anchors)?),
        };
        let forward = &network.forward(of, input)?;
        let d_vectors = [&work.take_like(&forward.starts)?, &work.take_like(&forward.factors)?];
        let targets = [&chunk.labels, &chunk.weights];
        work.run(ChainLoss::new(network.chain(of, forward), targets, teacher, terms, gradients.map(|_| d_vectors)))?;
        if let Some((gradients, d_context)) = gradients.zip(d_context) {
            let d_inputs = InputGradients { of_slots: &self.d_of_slots, values: d_values, logsumexps: d_logsumexps };
            network.backward(of, forward, d_vectors, d_inputs, input, gradients)?;
            let mut blocks = vec![NO_ROW; context.rows()];
            (0..)
                .zip(before_anchors)
                .filter(|(_, row)| *row != NO_ROW)
                .for_each(|(block, row)| blocks[row as usize] = block);
            work.run(Gather { table: of.anchors, indices: &work.column(&blocks)?, out: d_context })?;
        }

        token_loss(gradients.map(|_| d_logsumexps))?;
        let merged = [&chunk.outcomes, &chunk.logits];
        work.run(MergeChainLoss::new(lattice, [&likeliest.tokens, terms], gradients.map(|_| d_values), merged))
    }

    fn finish(&self, _: Scored<'_>, d_normed: Option<&Tensor>) -> Result<()> {
        let Some((d_normed, gradients)) = d_normed.zip(self.of.gradients) else { return Ok(()) };
        self.network.of_slot.backward(
            [&self.d_of_slots, self.input.normed, d_normed],
            Some(d_normed),
            self.input,
            gradients,
        )
    }
}
