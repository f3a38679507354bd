//! The `feature-write` node.

use std::fs::{self, File};
use std::path::PathBuf;

use dflash_engine::{
    Artifact, Context, Declaration, Description, Event, Mark, MarkKind, Needs, Node, NodeResult, Outputs, Placement,
    Port, Resume, Work, Worker,
};
use dflash_kernels::{Device, DeviceCopier};
use dflash_models::{View, write_tensors};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{CHECKSUMS, FORMAT, MANIFEST, Manifest, NUMBERS, Shard, checksum_of};
use crate::devices;
use crate::items::{Features, FeaturesInfo, Row, RowsInfo, content, need};

#[derive(Clone, Default, Deserialize, Serialize, JsonSchema)]
#[serde(default)]
pub struct Params {
    /// Whether to store the target's final hidden state too, which lilicorr and every loss but ce need.
    final_state: bool,
}

/// The `feature-write` node.
pub struct FeatureWrite {
    params: Params,
    context: Context,
    folder: PathBuf,
    upstream: Description,
}

impl Node for FeatureWrite {
    type Params = Params;

    const ADVICE: &'static str = "put `output` on a faster disk, or list more CPU devices for it";

    const WRITES: &'static [Artifact] = &[Artifact::new("features", content::FEATURES, "")];

    fn declare() -> Declaration {
        Declaration {
            kind: "feature-write",
            about: "Stores each micro-batch with its features as a safetensors shard, in the folder of its name in `output`.",
            inputs: vec![Port::of::<Features>("features")],
            outputs: vec![],
            placement: Placement::Replicas,
        }
    }

    fn new(params: Params, context: Context) -> NodeResult<Self> {
        Ok(Self { params, folder: context.output().join(&context.name), context, upstream: Description::default() })
    }

    fn needs(&mut self, needs: &mut Needs) -> NodeResult {
        if self.params.final_state { needs.require(need::FINAL_STATE, true) } else { Ok(()) }
    }

    fn describe(&mut self, inputs: &[Description]) -> NodeResult<Description> {
        self.upstream = inputs[0].clone();
        Ok(Description::default())
    }

    fn params(&self) -> &Params {
        &self.params
    }

    /// These decide the shards' names and widths, and a resumed run must write over the very shards that it makes again.
    fn identity(&self) -> NodeResult<Value> {
        let tokens = self.upstream.get::<RowsInfo>()?.most_tokens;
        let final_state = self.upstream.get::<FeaturesInfo>()?.tapped.final_state;
        Ok(
            json!({"ranks": self.context.rank.count, "tokens in a shard": tokens, "final_state": final_state.then_some(true)}),
        )
    }

    fn worker(&self, replica: usize) -> NodeResult<Box<dyn Worker + '_>> {
        let FeaturesInfo { devices: origins, most_bytes, .. } = self.upstream.get()?;
        let mut copier = DeviceCopier::new(&devices::host(&self.context)?, origins);
        copier.stock(usize::from(origins.iter().any(Device::is_gpu)) * devices::HELD_PER_REPLICA, *most_bytes)?;
        fs::create_dir_all(&self.folder).map_err(|error| format!("cannot write {}: {error}", self.folder.display()))?;
        Ok(Box::new(Writer { node: self, copier, leads: replica == 0, step: 0, part: 0 }))
    }
}

struct Writer<'a> {
    node: &'a FeatureWrite,
    copier: DeviceCopier,
    leads: bool,
    step: u64,
    part: usize,
}

impl Writer<'_> {
    fn write(&mut self, Features { rows, values }: &Features, shard: Shard) -> NodeResult {
        let tensor = self.copier.copy_to_host(values)?;
        let path = self.node.folder.join(shard.name());
        let per_row = |of: fn(&Row) -> u32| rows.0.iter().map(of).collect::<Vec<_>>();
        let lengths = per_row(|row| row.tokens.ids.len() as u32);
        let numbers = per_row(|row| row.number as u32);
        let epochs = per_row(|row| row.epoch as u32);
        let ids: Vec<u32> = rows.0.iter().flat_map(|row| row.tokens.ids.iter().copied()).collect();
        let mask: Vec<u32> = rows.0.iter().flat_map(|row| row.tokens.mask.iter().map(|&is| u32::from(is))).collect();
        let numbers = [&ids, &mask, &lengths, &numbers, &epochs];
        let counts = numbers.map(|values| [values.len()]);
        let shape = [ids.len(), tensor.cols()];
        let bytes = tensor.to_bytes();
        let checksums = [crc32fast::hash(&bytes), checksum_of(numbers)];
        let mut views = vec![
            View { name: "features", shape: &shape, dtype: tensor.dtype(), bytes: &bytes },
            View::of(CHECKSUMS, &[2], &checksums),
        ];
        views.extend(
            NUMBERS.iter().zip(&counts).zip(numbers).map(|((name, count), values)| View::of(name, count, values)),
        );
        // Synced, since a checkpoint may count on it.
        let written = write_tensors(&path, views).and_then(|()| File::open(&path)?.sync_all());
        Ok(written.map_err(|error| format!("cannot write {}: {error}", path.display()))?)
    }
}

impl Worker for Writer<'_> {
    fn resume(&mut self, from: &Resume) -> NodeResult {
        self.step = from.step;
        // The steps to come may be cut otherwise than they were.
        let FeatureWrite { context, folder, .. } = self.node;
        let is_stale = |shard: &Shard| self.leads && shard.step > from.step && shard.rank == context.rank.index;
        Shard::all_in(folder)?
            .into_iter()
            .filter(is_stale)
            .try_for_each(|shard| fs::remove_file(folder.join(shard.name())))?;
        Ok(())
    }

    fn process(&mut self, work: &Work) -> NodeResult<Outputs> {
        let is_held_out = work.kind == MarkKind::Eval;
        let rank = self.node.context.rank.index;
        let shard = Shard { step: work.step, part: self.part, position: work.position, rank, is_held_out };
        match work.items::<Features>(0).collect::<Vec<_>>()[..] {
            [] => {}
            [features] => self.write(features, shard)?,
            _ => return Err("an envelope must hold one micro-batch at most".into()),
        }
        Ok(Outputs::default())
    }

    fn mark(&mut self, mark: &mut Mark) -> NodeResult {
        (self.step, self.part) = (mark.step, if mark.ends_step { 0 } else { self.part + 1 });
        Ok(())
    }

    fn conclude(&mut self) -> NodeResult {
        let FeatureWrite { context, folder, upstream, .. } = self.node;
        if !self.leads || context.rank.index > 0 {
            return Ok(());
        }
        let rows = upstream.get::<RowsInfo>()?;
        let FeaturesInfo { model, tapped, most_bytes, .. } = upstream.get()?;
        let manifest = Manifest {
            format: FORMAT,
            model: model.source.name().into(),
            identity: model.identity(0)?,
            random: model.origin().0,
            foreign: model.origin().1.cloned(),
            taps: tapped.taps.clone(),
            final_state: tapped.final_state,
            mask_token: model.spec.mask_token(rows.mask_token, rows.chat.as_deref()).ok(),
            max_length: rows.max_length,
            most_tokens: rows.most_tokens,
            most_rows: rows.most_rows,
            most_bytes: *most_bytes,
            steps: self.step,
            shards: Shard::all_in(folder)?.len(),
        };
        crate::write_whole(&folder.join(MANIFEST), |file| Ok(serde_json::to_writer_pretty(file, &manifest)?))?;
        context.notify(Event::Result(&format!("The features of {} steps are in {}", self.step, folder.display())));
        Ok(())
    }
}
