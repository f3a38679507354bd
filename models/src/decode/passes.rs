//! The passes that decoding is made of, each from token ids on the host to token ids on the host.

use dflash_kernels::ops::{NO_ROW, Run, Runs, Sample, Sampling};
use dflash_kernels::{Arena, Dtype, Replays, Stream, Tensor};

use super::DecoderConfig;
use crate::drafter::{Drafter, Drafting};
use crate::layers::{Batch, CacheSize, DecodeStep, LayerCache, LogitsSpec, Norm, Phase};
use crate::target::Target;
use crate::weights::Matrix;
use crate::workspace::Workspace;
use crate::{Error, Precision, Result};

/// What a pass's CUDA graph is known by.
#[derive(PartialEq, Eq, Hash)]
enum GraphKey {
    /// The phase, each row's tokens, and whether the drafter takes the features.
    Target(Phase, Vec<usize>, bool),
    Drafter(Vec<usize>),
    /// The rows, and the tokens that were drafted.
    Commit(usize, usize),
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

    /// The seeds on the device, and room for the tokens that they pick.
    fn upload_seeds(&self, work: Workspace<'_>) -> Result<[Tensor; 2]> {
        let halves: Vec<_> = self.seeds.iter().flat_map(|&seed| [seed as u32, (seed >> 32) as u32]).collect();
        Ok([work.column(&halves)?.reshape(self.seeds.len(), 2), work.take_as(self.seeds.len(), 1, Dtype::U32)?])
    }
}

struct Model {
    target: Target,
    final_norm: Norm,
    lm_head: Matrix,
    logits: LogitsSpec,
    kv_cache: Vec<LayerCache>,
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
    /// The logits after the tokens that `last` picks, or after all.
    fn logits(&self, batch: &Batch<'_>, step: &DecodeStep, last: Option<&Tensor>, drafts: bool) -> Result<Tensor> {
        let work = batch.work;
        let drafting = self.drafting.as_ref().filter(|_| drafts);
        let features = drafting.map(|_| work.take(step.ids.rows(), self.target.feature_width())).transpose()?;
        let x = self.target.run(&self.target.embed(&step.ids, batch)?, features.as_ref(), &self.kv_cache, batch)?;
        if let Some((drafting, features)) = drafting.zip(features) {
            work.scope(|| drafting.extend_context(&features, step, work))?;
        }
        let x = &work.gather(&x, last)?;
        let normed = &work.take_like(x)?;
        work.run(self.final_norm.op(x, normed))?;
        self.logits.compute(normed, &self.lm_head, work)
    }
}

impl Passes {
    pub(super) fn new(config: &DecoderConfig, arena: Arena, stream: &Stream) -> Result<Self> {
        let DecoderConfig { model, precision, drafter, rows, cache_tokens, sampling, .. } = config;
        stream.expect_decoding();
        let target = config.load_target(stream)?;
        let drafting = drafter.as_ref().map(|(spec, start)| {
            Drafting::new(Drafter::load(spec, start, model, Precision::Native, stream)?, *cache_tokens, stream)
        });
        let drafted = drafter.as_ref().map_or(0, |(spec, _)| rows * spec.block_size);
        let size = CacheSize { tokens: *cache_tokens, rows: *rows, drafted };
        let model = Model {
            target,
            final_norm: model.final_norm(stream)?,
            lm_head: model.lm_head(*precision, false, stream)?,
            logits: model.spec.logits,
            kv_cache: model.spec.kv_cache(size, stream)?,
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
            let step = &DecodeStep::new(phase, &rows.runs, &rows.ids, work)?;
            let [seeds, out] = &rows.upload_seeds(work)?;
            let batch = model.target.batch(&lengths, Some(step), work)?;
            let pick = |last| {
                let logits = &model.logits(&batch, step, last, drafts)?;
                work.run(Sample { logits, sampling: model.sampling, seeds, out })
            };
            if phase == Phase::Prefill {
                let last: Vec<_> = rows.runs.iter().map(|run| (run.first + run.count - 1) as u32).collect();
                pick(Some(&work.column(&last)?))?;
            } else {
                graphs.run(GraphKey::Target(phase, lengths.clone(), drafts), stream, || pick(None))?;
            }
            read_tokens(out, "target", stream)
        })
    }

    /// The target's logits after one prompt, which takes the first slot.
    pub(super) fn logits_after(&self, ids: &[u32], stream: &Stream) -> Result<Vec<f32>> {
        let work = Workspace { stream, arena: &self.arena };
        let run = Run { first: 0, count: ids.len(), position: 0, base: 0, slot: 0 };
        let lengths = [ids.len()];
        work.scope(|| {
            let step = &DecodeStep::new(Phase::Prefill, &[run], ids, work)?;
            let last = work.column(&[ids.len() as u32 - 1])?;
            let batch = self.model.target.batch(&lengths, Some(step), work)?;
            Ok(stream.read(&self.model.logits(&batch, step, Some(&last), false)?)?)
        })
    }

    /// The drafted token in each slot of the batch's blocks.
    pub(super) fn drafter(&mut self, rows: &HostBatch, stream: &Stream) -> Result<Vec<u32>> {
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
        let Self { model, arena, graphs } = self;
        if model.kv_cache.iter().all(|cache| matches!(cache, LayerCache::Kv(_))) {
            return Ok(());
        }
        arena.scope(|| {
            let runs = &Runs::new(stream, arena, accepted)?;
            let key = GraphKey::Commit(accepted.len(), drafted);
            graphs.run(key, stream, || model.target.commit(runs, drafted, &model.kv_cache, stream))
        })
    }
}
