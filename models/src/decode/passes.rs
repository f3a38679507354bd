//! The passes that decoding is made of, each from token ids on the host to token ids on the host.

use dflash_kernels::ops::{Gather, NO_ROW, RmsNorm, Run, Runs, Sample, Sampling};
use dflash_kernels::{Arena, Dtype, Replays, Stream, Tensor};

use super::Setup;
use crate::drafter::{Drafter, Drafting};
use crate::matrix::{Matrix, Products};
use crate::target::{Kept, Phase, Placed, Target};
use crate::{Error, Precision, Result, column};

/// What a recorded pass is known by.
#[derive(PartialEq, Eq, Hash)]
enum Shape {
    /// The phase, each row's tokens, and whether the drafter takes the features.
    Target(Phase, Vec<usize>, bool),
    Drafter(Vec<usize>),
    /// The rows, and the tokens that were guessed.
    Commit(usize, usize),
}

/// The rows of one pass.
#[derive(Default)]
pub(super) struct Batch {
    pub(super) runs: Vec<Run>,
    pub(super) ids: Vec<u32>,
    /// For each token whose successor is picked: a prompt's last, and every other.
    pub(super) seeds: Vec<u64>,
}

struct Model {
    target: Target,
    norm: Tensor,
    head: Matrix,
    cache: Vec<Kept>,
    drafting: Option<Drafting>,
    sampling: Sampling,
}

pub(super) struct Passes {
    model: Model,
    pub(super) arena: Arena,
    replays: Replays<Shape>,
}

fn upload_seeds(seeds: &[u64], stream: &Stream, arena: &Arena) -> Result<[Tensor; 2]> {
    let (table, picked) = (arena.take_as(seeds.len(), 2, Dtype::U32)?, arena.take_as(seeds.len(), 1, Dtype::U32)?);
    stream.write(&table, &seeds.iter().flat_map(|&seed| [seed as u32, (seed >> 32) as u32]).collect::<Vec<_>>())?;
    Ok([table, picked])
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
    fn logits(
        &self,
        layout: &crate::target::Batch<'_>,
        placed: &Placed,
        last: Option<&Tensor>,
        drafts: bool,
    ) -> Result<Tensor> {
        let (products @ Products { stream, arena }, shape) = (layout.products(), &self.target.config().shape);
        let drafting = self.drafting.as_ref().filter(|_| drafts);
        let features = drafting.map(|_| arena.take(placed.ids.rows(), self.target.feature_width())).transpose()?;
        let mut x = self.target.run(&placed.ids, features.as_ref(), layout)?;
        if let Some((drafting, features)) = drafting.zip(features) {
            arena.scope(|| drafting.absorb(&features, placed, stream, arena))?;
        }
        if let Some(indices) = last {
            let table = std::mem::replace(&mut x, arena.take(indices.rows(), shape.hidden)?);
            stream.run(Gather { table: &table, indices, out: &x })?;
        }
        let (normed, logits) = (&arena.take(x.rows(), shape.hidden)?, arena.take(x.rows(), self.head.outputs())?);
        stream.run(RmsNorm { x: &x, weight: &self.norm, eps: shape.eps, out: normed })?;
        products.linear(normed, &self.head, None, &logits).map(|()| logits)
    }
}

impl Passes {
    pub(super) fn new(setup: &Setup, arena: Arena, stream: &Stream) -> Result<Self> {
        let Setup { model, precision, drafter, rows, cache_tokens, sampling, .. } = setup;
        stream.expect_decoding();
        let taps = drafter.as_ref().map_or(&[][..], |(config, _)| &config.taps);
        let target = Target::load_whole(model, taps, *precision, stream)?;
        let drafting = drafter.as_ref().map(|(config, start)| {
            Drafting::new(Drafter::new(config, start, model, Precision::Native, stream)?, *cache_tokens, stream)
        });
        let guessed = drafter.as_ref().map_or(0, |(config, _)| rows * config.block_size);
        let model = Model {
            target,
            norm: model.final_norm(stream)?,
            head: model.head(*precision, false, stream)?,
            cache: model.config.cache([*cache_tokens, *rows, guessed], stream)?,
            drafting: drafting.transpose()?,
            sampling: *sampling,
        };
        Ok(Self { model, arena, replays: Replays::default() })
    }

    /// The target's tokens after those of the batch that have seeds. If it `drafts`, the drafter takes their features.
    pub(super) fn target(&mut self, phase: Phase, batch: &Batch, drafts: bool, stream: &Stream) -> Result<Vec<u32>> {
        let (Self { model, arena, replays }, lengths) =
            (self, batch.runs.iter().map(|run| run.count).collect::<Vec<_>>());
        arena.scope(|| {
            let (placed, [seeds, out]) = (
                &Placed::new(phase, &batch.runs, &batch.ids, stream, arena)?,
                &upload_seeds(&batch.seeds, stream, arena)?,
            );
            let last = (phase == Phase::Prefill).then(|| {
                column(
                    stream,
                    arena,
                    &batch.runs.iter().map(|run| (run.first + run.count - 1) as u32).collect::<Vec<_>>(),
                )
            });
            let (last, layout) =
                (last.transpose()?, model.target.lay_out(&lengths, Some((placed, &model.cache)), stream, arena)?);
            let work = || -> Result<()> {
                let logits = &model.logits(&layout, placed, last.as_ref(), drafts)?;
                Ok(stream.run(Sample { logits, sampling: model.sampling, seeds, out })?)
            };
            if phase == Phase::Prefill {
                work()
            } else {
                replays.run(Shape::Target(phase, lengths, drafts), stream, work)
            }?;
            read_tokens(out, "target", stream)
        })
    }

    /// The target's logits after one prompt, which takes the first slot.
    pub(super) fn logits_after(&self, ids: &[u32], stream: &Stream) -> Result<Vec<f32>> {
        let (Self { model, arena, .. }, run) =
            (self, Run { first: 0, count: ids.len(), position: 0, base: 0, slot: 0 });
        arena.scope(|| {
            let placed = &Placed::new(Phase::Prefill, &[run], ids, stream, arena)?;
            let (last, past) = (column(stream, arena, &[ids.len() as u32 - 1])?, Some((placed, &model.cache[..])));
            Ok(stream.read(&model.logits(
                &model.target.lay_out(&[ids.len()], past, stream, arena)?,
                placed,
                Some(&last),
                false,
            )?)?)
        })
    }

    /// The drafter's guess in each slot of the batch's blocks.
    pub(super) fn drafter(&mut self, batch: &Batch, stream: &Stream) -> Result<Vec<u32>> {
        let Self { model: Model { drafting: Some(drafting), .. }, arena, replays } = self else {
            return Ok(batch.ids.clone());
        };
        arena.scope(|| {
            let placed = &Placed::new(Phase::Guess, &batch.runs, &batch.ids, stream, arena)?;
            let [seeds, out] = &upload_seeds(&batch.seeds, stream, arena)?;
            let slots =
                &column(stream, arena, &batch.runs.iter().flat_map(|run| 0..run.count as u32).collect::<Vec<_>>())?;
            let shape = Shape::Drafter(batch.runs.iter().map(|run| run.count).collect());
            replays.run(shape, stream, || drafting.guess(placed, [slots, seeds, out], Products { stream, arena }))?;
            read_tokens(out, "drafter", stream)
        })
    }

    /// Moves the recurrent states over the tokens that are `kept` of those just `guessed`.
    pub(super) fn commit(&mut self, kept: &[Run], guessed: usize, stream: &Stream) -> Result<()> {
        let Self { model, arena, replays } = self;
        if model.cache.iter().all(|kept| matches!(kept, Kept::Keys(_))) {
            return Ok(());
        }
        arena.scope(|| {
            let runs = &Runs::new(stream, arena, kept)?;
            replays.run(Shape::Commit(kept.len(), guessed), stream, || {
                model.target.commit(runs, guessed, &model.cache, stream)
            })
        })
    }
}
