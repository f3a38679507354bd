//! The `feature-read` node.

use std::collections::VecDeque;
use std::path::Path;
use std::sync::Arc;

use dflash_engine::{
    Context, Counts, Declaration, Description, Mark, MarkKind, Needs, Node, NodeResult, Outlet, Outputs, Placement,
    Port, Resume, Step, Steps, Worker,
};
use dflash_kernels::{Dtype, Pool, Stream, Transfer};
use dflash_models::Checkpoint;
use dflash_models::chat::{Chat, ChatOptions, Tokens};
use dflash_models::target::TargetModel;
use rand::seq::SliceRandom;
use safetensors::Dtype as Stored;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{CHECKSUMS, FORMAT, MANIFEST, Manifest, NUMBERS, Shard, checksum_of};
use crate::data::steps::{Purpose, generator};
use crate::items::{Features, FeaturesInfo, Row, Rows, RowsInfo, content, need};
use crate::{devices, identity};

/// Each further pass adds this to the rows' epochs, so that it draws other anchors.
const EPOCHS_PER_PASS: u64 = 1 << 32;

#[derive(Clone, Deserialize, Serialize, JsonSchema)]
pub struct Params {
    /// The folder that a feature-write node wrote.
    folder: String,
    /// Passes over it. The first repeats the stored steps, and later ones shuffle its shards. By default 1.
    #[schemars(range(min = 1, max = 1_000_000))]
    epochs: Option<u64>,
    /// Where the target is now, whose embedding and LM head the drafter needs. By default where it was.
    model: Option<String>,
}

/// The `feature-read` node.
pub struct FeatureRead {
    params: Params,
    context: Context,
    manifest: Manifest,
    shards: Vec<Shard>,
    model: Arc<TargetModel>,
}

impl Node for FeatureRead {
    type Params = Params;

    const ADVICE: &'static str = "put its folder on a faster disk, or train online";

    const READS: &'static [(&'static str, &'static str)] = &[("folder", content::FEATURES)];

    fn declare() -> Declaration {
        Declaration {
            kind: "feature-read",
            about: "Sends the steps that a feature-write node stored, in place of a loader and a target.",
            inputs: vec![],
            outputs: vec![Port::of::<Features>("features")],
            placement: Placement::OneCpu,
        }
    }

    fn new(mut params: Params, context: Context) -> NodeResult<Self> {
        let folder = Path::new(&params.folder);
        let path = Path::new(&params.folder).join(MANIFEST);
        let unreadable = |error: std::io::Error| {
            format!("cannot read {}: {error}; a feature-write node writes it when it has finished", path.display())
        };
        let manifest: Value =
            std::fs::read(&path).and_then(|text| Ok(serde_json::from_slice(&text)?)).map_err(unreadable)?;
        if manifest["format"] != FORMAT {
            return Err(format!(
                "{} has the format {}, and this version reads {FORMAT}",
                path.display(),
                manifest["format"]
            )
            .into());
        }
        let manifest = Manifest::deserialize(manifest).map_err(|error| unreadable(error.into()))?;
        let shards = Shard::all_in(folder)?;
        if shards.len() != manifest.shards {
            return Err(
                format!("{} has {} shards, but {} were written", params.folder, shards.len(), manifest.shards).into()
            );
        }
        params.epochs.get_or_insert(1);
        let source = devices::source(params.model.get_or_insert(manifest.model.clone()), &context)?;
        let model = match manifest.foreign.clone() {
            Some(foreign) => TargetModel::foreign(source, foreign),
            None => TargetModel::open(source, manifest.random),
        }?;
        Ok(Self { params, context, manifest, shards, model: Arc::new(model) })
    }

    fn needs(&mut self, needs: &mut Needs) -> NodeResult {
        needs.take_all::<Vec<Outlet>>(need::OUTLETS)?;
        needs.require(need::TAPS, &self.manifest.taps)
    }

    fn describe(&mut self, _: &[Description]) -> NodeResult<Description> {
        let Manifest { mask_token, max_length, most_tokens, most_rows, most_bytes, steps, .. } = self.manifest;
        let model = self.model.clone();
        let name = self.model.source.name();
        if model.identity(0)? != self.manifest.identity {
            return Err(format!("{name} is not the model that made the features in {}", self.params.folder).into());
        }
        let chat = Chat::load(&model.source, &ChatOptions::default())?.map(Arc::new);
        Ok(Description::default()
            .with(Steps(steps * self.params.epochs.unwrap_or(1)))
            .with(RowsInfo { model: name.into(), chat, mask_token, max_length, most_tokens, most_rows })
            .with(FeaturesInfo {
                model,
                tapped: self.manifest.tapped(),
                devices: vec![devices::host(&self.context)?],
                most_bytes,
            }))
    }

    fn params(&self) -> &Params {
        &self.params
    }

    fn identity(&self) -> NodeResult<Value> {
        let Manifest { taps, steps, shards, .. } = &self.manifest;
        let checksum =
            |shard: &Shard| Checkpoint::of_file(&Path::new(&self.params.folder).join(shard.name()))?.checksum(|_| true);
        let ends =
            self.shards.first().into_iter().chain(self.shards.last()).map(checksum).collect::<Result<Vec<_>, _>>()?;
        let own = json!({"taps": taps, "steps and shards": [steps, shards], "first and last shard": ends});
        identity(&self.params, &["folder", "epochs", "model"], [own, self.manifest.identity.clone()])
    }

    fn worker(&self, _: usize) -> NodeResult<Box<dyn Worker + '_>> {
        let host = devices::host(&self.context)?;
        let room = Arc::new((host.pool(), host.stream()?));
        Ok(Box::new(Reader { node: self, room, cursor: Cursor::default(), order: None, parts: VecDeque::new() }))
    }
}

#[derive(Default, Serialize, Deserialize)]
struct Cursor {
    steps: u64,
    shards: usize,
    counts: Counts,
}

struct Reader<'a> {
    node: &'a FeatureRead,
    room: Arc<(Pool, Stream)>,
    cursor: Cursor,
    /// A pass, and the shard that stands in for each stored one in it.
    order: Option<(u64, Vec<Shard>)>,
    /// What is left of the current step.
    parts: VecDeque<(MarkKind, Vec<Shard>)>,
}

impl Reader<'_> {
    fn begin_step(&mut self) {
        let stored = &self.node.shards;
        let steps = self.node.manifest.steps;
        let pass = self.cursor.steps / steps;
        let step = self.cursor.steps % steps + 1;
        self.cursor.steps += 1;
        self.order.take_if(|(current, _)| *current != pass);
        let (_, order) = self.order.get_or_insert_with(|| {
            let mut training: Vec<_> = stored.iter().filter(|shard| !shard.is_held_out).collect();
            if pass > 0 {
                training.shuffle(&mut generator(self.node.context.seed, pass, Purpose::Shuffle));
            }
            let mut training = training.into_iter();
            (
                pass,
                stored
                    .iter()
                    .filter_map(|shard| if shard.is_held_out { Some(shard) } else { training.next() })
                    .copied()
                    .collect(),
            )
        });
        let mut at = stored.partition_point(|shard| shard.step < step);
        for part in stored[at..stored.partition_point(|shard| shard.step <= step)].chunk_by(|a, b| a.part == b.part) {
            // Held-out rows before the first step are the starting point only once.
            if !(pass > 0 && part[0].is_held_out && part[0].part == 0) {
                self.parts.push_back((part[0].kind(), order[at..at + part.len()].to_vec()));
            }
            at += part.len();
        }
        if self.parts.iter().all(|(kind, _)| *kind == MarkKind::Eval) {
            self.parts.push_front((MarkKind::Train, Vec::new()));
        }
    }

    /// Reads a shard's rows now, and its features when the edge has room for them.
    fn open(&self, shard: Shard) -> NodeResult<(Rows, Outputs)> {
        let FeatureRead { params, manifest, model, .. } = self.node;
        let path = Path::new(&params.folder).join(shard.name());
        let file = Checkpoint::of_file(&path)?;
        let shape = &model.spec;
        let numbers = |name| {
            let read = |stored, _: &[usize], bytes: &[u8]| {
                (stored == Stored::U32).then(|| bytemuck::pod_collect_to_vec(bytes))
            };
            file.raw(name, read)
                .ok()
                .flatten()
                .ok_or_else(|| format!("{}: it has no {name} of the type U32", path.display()))
        };
        let [ids, mask, lengths, rows, epochs] = NUMBERS.map(numbers);
        let [ids, mask, lengths, rows, epochs]: [Vec<u32>; 5] = [ids?, mask?, lengths?, rows?, epochs?];
        let checksums = file.has(CHECKSUMS).then(|| numbers(CHECKSUMS)).transpose()?;
        let damaged = format!("{}: it does not match its checksum; store the features again", path.display());
        if checksums
            .as_ref()
            .is_some_and(|sums| sums.get(1) != Some(&checksum_of([&ids, &mask, &lengths, &rows, &epochs])))
        {
            return Err(damaged.into());
        }
        let fits = lengths.iter().map(|&length| length as usize).sum::<usize>() == ids.len()
            && mask.len() == ids.len()
            && [rows.len(), epochs.len()] == [lengths.len(); 2]
            && ids.iter().all(|&id| (id as usize) < shape.vocabulary);
        if !fits {
            return Err(format!("{}: its tensors do not fit each other or the target", path.display()).into());
        }
        let pass = if shard.is_held_out { 0 } else { (self.cursor.steps - 1) / manifest.steps };
        let mut end = 0;
        let row = |((&length, &number), &epoch): ((&u32, &u32), &u32)| {
            let range = end..end + length as usize;
            end = range.end;
            let tokens =
                Tokens { ids: ids[range.clone()].into(), mask: mask[range].iter().map(|&is| is != 0).collect() };
            Row { epoch: u64::from(epoch) + pass * EPOCHS_PER_PASS, number: number.into(), tokens, prompt: None }
        };
        let rows = Rows(lengths.iter().zip(&rows).zip(&epochs).map(row).collect());
        let size = (ids.len(), model.spec.feature_width(&manifest.tapped()));
        let room = self.room.clone();
        let kept = rows.clone();
        let outputs = Outputs::later(move || {
            let values = file.raw("features", |stored, shape, bytes| -> NodeResult<_> {
                let dtype = match stored {
                    Stored::BF16 | Stored::F32 if shape == [size.0, size.1] => {
                        if stored == Stored::F32 {
                            Dtype::F32
                        } else {
                            Dtype::Bf16
                        }
                    }
                    _ => {
                        return Err(format!(
                            "{}: its features are {stored:?} {shape:?}, not floats of {size:?}",
                            path.display()
                        )
                        .into());
                    }
                };
                if checksums.is_some_and(|sums| sums[0] != crc32fast::hash(bytes)) {
                    return Err(damaged.into());
                }
                room.0.take_filled(size, dtype, |offset, part| {
                    part.copy_from_slice(&bytes[offset..][..part.len()]);
                    Ok(())
                })
            })??;
            Ok(Outputs::of(Features { rows: kept, values: Transfer::new(&room.1, values)? }))
        });
        Ok((rows, outputs))
    }
}

impl Worker for Reader<'_> {
    fn resume(&mut self, from: &Resume) -> NodeResult {
        self.cursor = Cursor::deserialize(&from.state)?;
        Ok(())
    }

    fn next_step(&mut self) -> NodeResult<Option<Step>> {
        let FeatureRead { params, context, manifest, .. } = self.node;
        if self.parts.is_empty() && self.cursor.steps < manifest.steps * params.epochs.unwrap_or(1) {
            self.begin_step();
        }
        let Some((kind, shards)) = self.parts.pop_front() else { return Ok(None) };
        let mut envelopes = Vec::new();
        for shard in shards {
            let (rows, outputs) = self.open(shard)?;
            if kind == MarkKind::Train {
                self.cursor.counts.rows += rows.0.len() as u64;
                self.cursor.counts.tokens += rows.tokens() as u64;
            }
            envelopes.extend((self.cursor.shards % context.rank.count == context.rank.index).then_some(outputs));
            self.cursor.shards += 1;
        }
        Ok(Some(Step { envelopes, kind, counts: self.cursor.counts, ends_step: self.parts.is_empty() }))
    }

    fn mark(&mut self, mark: &mut Mark) -> NodeResult {
        mark.state.insert(self.node.context.name.clone(), serde_json::to_value(&self.cursor)?);
        Ok(())
    }
}
