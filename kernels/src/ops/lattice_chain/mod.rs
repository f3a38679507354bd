//! LiLiCorr's chain, which scores a candidate by the cosine of its in vector and the out vector of the choice before.

mod cases;
mod loss;

pub(super) use cases::suite;
pub use loss::{ChainLoss, MergeChainLoss};

use super::{Lattice, NO_ROW};
use crate::cuda::{Argument, Grid, Module};
use crate::{Dtype, Op, Operands, Result, Stream, Tensor, cpu};

/// All that scores a lattice's candidates.
#[derive(Clone, Copy)]
pub struct Chain<'a> {
    lattice: Lattice<'a>,
    tokens: &'a Tensor,
    starts: &'a Tensor,
    factors: &'a Tensor,
    scale: f32,
    eps: f32,
}

/// Chooses each block's tokens greedily, from left to right.
#[derive(Clone, Copy)]
pub struct ChainWalk<'a> {
    chain: Chain<'a>,
    next: &'a Tensor,
    ids: &'a Tensor,
    out: &'a Tensor,
}

fn module() -> Module {
    Module::new("lattice_chain", concat!(include_str!("../lattice_shape.cuh"), include_str!("lattice_chain.cu")))
}

/// The first of the highest scores, if that is finite.
fn best(scores: &[f32]) -> Option<usize> {
    let top = cpu::max(scores);
    scores.iter().position(|&score| score == top && top.is_finite())
}

impl<'a> Chain<'a> {
    /// `tokens` has the candidates of each row of the logits. `starts` has each block's first out vector, and `factors`
    /// each candidate's out vector and then its in vector. A vector is divided by its length, or by `eps` if that is more.
    pub fn new(
        lattice: Lattice<'a>,
        tokens: &'a Tensor,
        [starts, factors]: [&'a Tensor; 2],
        scale: f32,
        eps: f32,
    ) -> Self {
        Self { lattice, tokens, starts, factors, scale, eps }
    }

    /// `next` is a column of working memory with a row per candidate. `out` receives a token at each row of the logits
    /// that the lattice names, or [`NO_ROW`] where no score is finite. An anchor gets its own of `ids`.
    pub fn walk(self, next: &'a Tensor, [ids, out]: [&'a Tensor; 2]) -> ChainWalk<'a> {
        ChainWalk { chain: self, next, ids, out }
    }

    fn validate(&self, dtype: Dtype) -> Result<()> {
        let Self { lattice, tokens, starts, factors, .. } = *self;
        lattice.validate()?;
        tokens.expect("the candidates", tokens.rows(), lattice.ranks, Dtype::U32)?;
        starts.expect("the chains' starts", lattice.blocks(), starts.cols(), dtype)?;
        factors.expect("the candidates' vectors", lattice.candidates(), 2 * starts.cols(), dtype)
    }

    fn operands(&self) -> Operands<'a> {
        Operands::default()
            .read("slot_rows", self.lattice.slot_rows)
            .read("tokens", self.tokens)
            .read("starts", self.starts)
            .read("factors", self.factors)
    }

    /// The out vector that a slot's candidates are scored against, after the choice of a rank in the slot before.
    fn query(&self, slot: usize, before: usize) -> &'a [f32] {
        match slot % self.lattice.slots {
            0 => self.starts.row(slot / self.lattice.slots),
            _ => &self.factors.row((slot - 1) * self.lattice.ranks + before)[..self.starts.cols()],
        }
    }

    fn key(&self, slot: usize, rank: usize) -> &'a [f32] {
        &self.factors.row(slot * self.lattice.ranks + rank)[self.starts.cols()..]
    }

    /// What a vector is multiplied by, and whether that makes its length 1.
    fn normaliser(&self, vector: &[f32]) -> (f32, bool) {
        let length = cpu::dot(vector, vector).sqrt();
        (length.max(self.eps).recip(), length > self.eps)
    }

    fn scores(&self, slot: usize, before: usize) -> Vec<f32> {
        let query = self.query(slot, before);
        let (of_query, _) = self.normaliser(query);
        let score = |key| self.scale * cpu::dot(query, key) * of_query * self.normaliser(key).0;
        (0..self.lattice.ranks).map(|rank| score(self.key(slot, rank))).collect()
    }

    /// Launches `blocks` blocks with a warp per rank.
    ///
    /// # Safety
    /// `more` must be the kernel's other parameters, and everything must have been validated.
    unsafe fn launch(
        &self,
        function: &'static str,
        blocks: usize,
        more: &[&dyn Argument],
        stream: &Stream,
    ) -> Result<()> {
        let Self { lattice: Lattice { slot_rows, slots, ranks }, starts, factors, scale, eps, .. } = *self;
        super::require_vectors(starts.cols())?;
        let args: [&dyn Argument; _] = [slot_rows, &slots, &ranks, starts, factors, &starts.cols(), &scale, &eps];
        // SAFETY: passed on to the caller.
        unsafe { stream.launch(&module(), function, Grid::line(blocks, 32 * ranks), &[&args[..], more].concat()) }
    }
}

impl Op for ChainWalk<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        self.chain.validate(dtype)?;
        self.next.expect("the walk's working memory", self.chain.lattice.candidates(), 1, Dtype::U32)?;
        self.ids.expect_like("the slots' input tokens", self.out)?;
        self.out.expect("the slots' tokens", self.chain.tokens.rows(), 1, Dtype::U32)
    }

    fn operands(&self) -> Operands<'_> {
        self.chain.operands().read("ids", self.ids).write("next", self.next).update("out", self.out)
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        let Chain { lattice, tokens, .. } = self.chain;
        stream.threads(|| {
            for block in 0..lattice.blocks() {
                let anchor = lattice.slot_rows.row::<u32>(block * (lattice.slots + 1))[0];
                if anchor != NO_ROW {
                    // SAFETY: the output is this operation's alone.
                    unsafe { self.out.row_mut::<u32>(anchor as usize)[0] = self.ids.row(anchor as usize)[0] };
                }
                let mut chosen = Some(0);
                for slot in block * lattice.slots..(block + 1) * lattice.slots {
                    chosen = chosen.and_then(|before| best(&self.chain.scores(slot, before)));
                    if let Some(row) = lattice.row_of(slot) {
                        // SAFETY: the output is this operation's alone.
                        unsafe {
                            self.out.row_mut::<u32>(row)[0] = chosen.map_or(NO_ROW, |rank| tokens.row(row)[rank])
                        };
                    }
                }
            }
        })
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        let Self { chain: Chain { lattice, tokens, .. }, next, ids, out } = *self;
        let args: [&dyn Argument; _] = [lattice.slot_rows, &lattice.slots, &lattice.ranks, next, tokens, ids, out];
        // SAFETY: the shapes were validated, and the lattice names rows of the slots.
        unsafe {
            self.chain.launch("successors", lattice.candidates(), &[next], stream)?;
            stream.launch(&module(), "walk", Grid::line(lattice.blocks(), 32), &args)
        }
    }
}
