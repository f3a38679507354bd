//! The passes that decoding is made of, each from token ids on the host to token ids on the host.

use dflash_kernels::ops::{NO_ROW, Run, Sample, Sampling};
use dflash_kernels::{Arena, Dtype, Replays, Stream, Tensor};

use super::DecoderConfig;
use crate::drafter::{Drafter, Drafting};
use crate::layers::{CacheSize, DecodeStep, LogitsSpec, Norm, Phase};
use crate::split::{PlacedTarget, Tokens};
use crate::weights::Matrix;
use crate::workspace::Workspace;
use crate::{Error, Precision, Result};

/// What a pass's CUDA graph is known by.
#[derive(PartialEq, Eq, Hash)]
enum GraphKey {
    /// What follows the target's layers: by each row's tokens, and whether the drafter takes the features.
    Head(Vec<usize>, bool),
    Drafter(Vec<usize>),
}

/// The rows of one pass.
#[derive(Default)]
pub(super) struct HostBatch {
    pub(super) runs: Vec<Run>,
    pub(super) ids: Vec<u32>,
    /// For each token whose successor is picked: a prompt's last, and every other.
    pub(super) seeds: Vec<u64>,
}

impl HostBatch {
    fn lengths(&self) -> Vec<usize> {
        self.runs.iter().map(|run| run.count).collect()
    }

    /// The same rows of a round, each without its last token.
    fn shortened(&self) -> Self {
        let kept = || self.runs.iter().flat_map(|run| run.first..run.first + run.count - 1);
        let shorten = |(before, run): (usize, &Run)| Run { first: run.first - before, count: run.count - 1, ..*run };
        Self {
            runs: self.runs.iter().enumerate().map(shorten).collect(),
            ids: kept().map(|at| self.ids[at]).collect(),
            seeds: kept().map(|at| self.seeds[at]).collect(),
        }
    }

    /// The seeds on the device, and room for the tokens that they pick.
    fn upload_seeds(&self, work: Workspace<'_>) -> Result<[Tensor; 2]> {
        let halves: Vec<_> = self.seeds.iter().flat_map(|&seed| [seed as u32, (seed >> 32) as u32]).collect();
        Ok([work.column(&halves)?.reshape(self.seeds.len(), 2), work.take_as(self.seeds.len(), 1, Dtype::U32)?])
    }
}

struct Model {
    target: PlacedTarget,
    final_norm: Norm,
    lm_head: Matrix,
    logits: LogitsSpec,
    drafting: Option<Drafting>,
    sampling: Sampling,
}

pub(super) struct Passes {
    model: Model,
    pub(super) arena: Arena,
    graphs: Replays<GraphKey>,
}

fn read_tokens(picked: &Tensor, whose: &str, stream: &Stream) -> Result<Vec<u32>> {
    let tokens = if stream.is_dry_run() { vec![0; picked.rows()] } else { stream.read_as(picked)? };
    if tokens.contains(&NO_ROW) {
        return Err(Error::Settings(format!("the {whose}'s logits are not finite; check its weights")));
    }
    Ok(tokens)
}

impl Model {
    /// The logits of a residual stream, after the tokens that `last` picks or after all.
    fn logits(&self, x: &Tensor, last: Option<&Tensor>, work: Workspace<'_>) -> Result<Tensor> {
        let x = &work.gather(x, last)?;
        let normed = &work.take_like(x)?;
        work.run(self.final_norm.op(x, normed))?;
        self.logits.compute(normed, &self.lm_head, work)
    }
}

impl Passes {
    pub(super) fn new(config: &DecoderConfig, arena: Arena, stream: &Stream) -> Result<Self> {
        let DecoderConfig { model, precision, drafter, rows, cache_tokens, sampling, .. } = config;
        stream.expect_decoding();
        let drafting = drafter.as_ref().map(|(spec, start)| {
            Drafting::new(Drafter::load(spec, start, model, Precision::Native, stream)?, *cache_tokens, stream)
        });
        let drafted = drafter.as_ref().map_or(0, |(spec, _)| rows * (spec.drafted_tokens() + 1));
        let size = CacheSize { tokens: *cache_tokens, rows: *rows, drafted, form: config.cache_form(stream.device()) };
        let layout = config.layout.clone().unwrap_or_else(|| config.unfitted(stream.device()).into());
        let model = Model {
            target: PlacedTarget::with_cache(&layout, Some(size), stream)?,
            final_norm: model.final_norm(stream)?,
            lm_head: model.lm_head(*precision, false, stream)?,
            logits: model.spec.logits,
            drafting: drafting.transpose()?,
            sampling: *sampling,
        };
        Ok(Self { model, arena, graphs: Replays::default() })
    }

    /// The target's tokens after those of the batch that have seeds. If it `drafts`, the drafter takes their features.
    pub(super) fn target(&mut self, phase: Phase, rows: &HostBatch, drafts: bool, stream: &Stream) -> Result<Vec<u32>> {
        let Self { model, arena, graphs } = self;
        let work = Workspace { stream, arena };
        let lengths = rows.lengths();
        work.scope(|| {
            let drafting = model.drafting.as_ref().filter(|_| drafts);
            let features = drafting.map(|_| work.take(rows.ids.len(), model.target.feature_width())).transpose()?;
            let tokens = Tokens { ids: &rows.ids, lengths: &lengths, step: Some((phase, &rows.runs)) };
            let x = &model.target.run(tokens, features.as_ref(), work)?;
            // These are staged while the device is busy with the layers.
            let [seeds, out] = &rows.upload_seeds(work)?;
            let step = drafting.map(|_| DecodeStep::new(phase, &rows.runs, &rows.ids, work)).transpose()?;
            let pick = |last| {
                if let (Some(drafting), Some(step), Some(features)) = (drafting, &step, &features) {
                    work.scope(|| drafting.extend_context(features, step, work))?;
                }
                work.run(Sample { logits: &model.logits(x, last, work)?, sampling: model.sampling, seeds, out })
            };
            if phase == Phase::Prefill {
                let last: Vec<_> = rows.runs.iter().map(|run| (run.first + run.count - 1) as u32).collect();
                pick(Some(&work.column(&last)?))?;
            } else {
                graphs.run(GraphKey::Head(lengths.clone(), drafts), stream, || pick(None))?;
            }
            read_tokens(out, "target", stream)
        })
    }

    /// The target's logits after one prompt, which takes the first slot.
    pub(super) fn logits_after(&self, ids: &[u32], stream: &Stream) -> Result<Vec<f32>> {
        let work = Workspace { stream, arena: &self.arena };
        let run = Run { first: 0, count: ids.len(), position: 0, base: 0, slot: 0 };
        work.scope(|| {
            let x = self.model.target.run(
                Tokens { ids, lengths: &[ids.len()], step: Some((Phase::Prefill, &[run])) },
                None,
                work,
            )?;
            Ok(stream.read(&self.model.logits(&x, Some(&work.column(&[ids.len() as u32 - 1])?), work)?)?)
        })
    }

    /// The drafted token in each slot of the batch's blocks.
    pub(super) fn drafter(&mut self, rows: &HostBatch, stream: &Stream) -> Result<Vec<u32>> {
        if !self.model.drafting.as_ref().is_some_and(Drafting::drafts_from_anchor) {
            return self.fill_blocks(rows, stream);
        }
        let mut drafted = self.fill_blocks(&rows.shortened(), stream)?;
        rows.runs.iter().for_each(|run| drafted.insert(run.first, rows.ids[run.first]));
        Ok(drafted)
    }

    /// What the drafter gives for each slot of the batch.
    fn fill_blocks(&mut self, rows: &HostBatch, stream: &Stream) -> Result<Vec<u32>> {
        let Self { model: Model { drafting: Some(drafting), .. }, arena, graphs } = self else {
            return Ok(rows.ids.clone());
        };
        let work = Workspace { stream, arena };
        work.scope(|| {
            let step = &DecodeStep::new(Phase::Verify, &rows.runs, &rows.ids, work)?;
            let [seeds, out] = &rows.upload_seeds(work)?;
            let slots = &work.column(&rows.runs.iter().flat_map(|run| 0..run.count as u32).collect::<Vec<_>>())?;
            graphs.run(GraphKey::Drafter(rows.lengths()), stream, || drafting.draft(step, slots, seeds, out, work))?;
            read_tokens(out, "drafter", stream)
        })
    }

    /// Moves the recurrent states over the tokens that are `accepted` of those just `drafted`.
    pub(super) fn commit(&mut self, accepted: &[Run], drafted: usize, stream: &Stream) -> Result<()> {
        self.model.target.commit(accepted, drafted, Workspace { stream, arena: &self.arena })
    }
}
