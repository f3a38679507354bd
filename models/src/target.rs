//! The frozen target on a device: a range of its layers, run over packed rows with or without a KV cache.

use std::ops::Range;

use dflash_kernels::ops::{Gather, Runs};
use dflash_kernels::{Arena, Cost, Dtype, Stream, Tensor};

#[allow(deprecated)]
pub use crate::compat::target::{Family, Mixer, TargetConfig};
pub use crate::layers::DeltaShape;
use crate::layers::{Batch, DecodeStep, Layer, LayerCache, Norm, PerLayerEmbedding};
pub use crate::model::{Foreign, TargetModel};
pub use crate::spec::{ModelSpec, Tapped};
use crate::workspace::Workspace;
use crate::{Precision, Result};

/// A target on a device. Replicas on one device share its weights.
pub struct Target {
    hidden: usize,
    taps: Vec<usize>,
    feature_width: usize,
    /// With its scale. Only the range that starts the model has it.
    embedding: Option<(Tensor, f32)>,
    per_layer_embedding: Option<PerLayerEmbedding>,
    /// The number of the first of `layers`.
    first_layer: usize,
    layers: Vec<Layer>,
    /// Set where the range ends the model, and the features end with the final state.
    final_norm: Option<Norm>,
}

impl Target {
    /// Loads the layers that the features need.
    pub fn load(model: &TargetModel, tapped: &Tapped, precision: Precision, stream: &Stream) -> Result<Self> {
        model.spec.check_taps(&tapped.taps)?;
        Self::load_range(model, 0..model.spec.depth(tapped), tapped, precision, stream)
    }

    /// Loads consecutive layers, which write those of the features that they hold. There may be no taps.
    pub(crate) fn load_range(
        model: &TargetModel,
        range: Range<usize>,
        tapped: &Tapped,
        precision: Precision,
        stream: &Stream,
    ) -> Result<Self> {
        let spec = &model.spec;
        let has_final_state = tapped.final_state && range.end == spec.layers.len();
        model.weights.with_progress(precision, stream, |loader| {
            let embedding = (range.start == 0).then(|| model.embedding(loader)).transpose()?;
            let per_layer = spec.per_layer_embedding.as_ref().filter(|_| range.start == 0);
            let is_rounded = spec.rounds_embedding_scale && stream.dtype() == Dtype::Bf16;
            let scale =
                if is_rounded { half::bf16::from_f32(spec.embedding_scale).to_f32() } else { spec.embedding_scale };
            Ok(Self {
                hidden: spec.hidden,
                taps: tapped.taps.clone(),
                feature_width: spec.feature_width(tapped),
                embedding: embedding.map(|table| (table, scale)),
                per_layer_embedding: per_layer.map(|spec| spec.load(loader)).transpose()?,
                first_layer: range.start,
                layers: spec.layers[range].iter().map(|layer| layer.load(loader)).collect::<Result<_>>()?,
                final_norm: has_final_state.then(|| spec.final_norm.load(loader)).transpose()?,
            })
        })
    }

    /// Goes through a micro-batch of `tokens` on a dry-run stream, and returns its bytes of arena and its cost.
    pub fn dry_run(
        model: &TargetModel,
        tapped: &Tapped,
        precision: Precision,
        tokens: usize,
        stream: &Stream,
    ) -> Result<(usize, Cost)> {
        let target = Self::load(model, tapped, precision, stream)?;
        let arena = Arena::measuring(stream);
        let features = Tensor::phantom(tokens, target.feature_width, stream.dtype());
        stream.take_cost();
        target.forward(&[&vec![0; tokens]], &features, stream, &arena)?;
        Ok((arena.peak(), stream.take_cost()))
    }

    /// The width of a token's features.
    pub fn feature_width(&self) -> usize {
        self.feature_width
    }

    /// Writes the features of rows of token ids, one row after another. No row sees another.
    pub fn forward(&self, rows: &[&[u32]], features: &Tensor, stream: &Stream, arena: &Arena) -> Result<()> {
        let work = Workspace { stream, arena };
        let ids = rows.concat();
        let lengths: Vec<_> = rows.iter().map(|row| row.len()).collect();
        features.expect("the features", ids.len(), self.feature_width, stream.dtype())?;
        work.scope(|| {
            let batch = &self.batch(&lengths, None, work)?;
            self.run(&self.embed(&work.column(&ids)?, batch)?, Some(features), &[], batch).map(drop)
        })
    }

    /// Uploads what the layers share for rows of these lengths, which in decoding are those of a `step`.
    pub(crate) fn batch<'a>(
        &self,
        lengths: &'a [usize],
        step: Option<&'a DecodeStep>,
        work: Workspace<'a>,
    ) -> Result<Batch<'a>> {
        let mut batch = Batch::new(lengths, step, work)?;
        self.per_layer_embedding.iter().try_for_each(|embedding| embedding.prepare(&mut batch))?;
        self.layers.iter().try_for_each(|layer| layer.prepare(&mut batch)).map(|()| batch)
    }

    /// The residual stream before layer 0, for a column of ids.
    pub(crate) fn embed(&self, ids: &Tensor, batch: &Batch<'_>) -> Result<Tensor> {
        let work = batch.work;
        let (table, scale) = self.embedding.as_ref().expect("only the range that starts at layer 0 is given ids");
        let out = work.take(ids.rows(), self.hidden)?;
        work.run(Gather { table, indices: ids, out: &out })?;
        work.scale(&out, *scale)?;
        self.per_layer_embedding.iter().try_for_each(|embedding| embedding.forward(ids, &out, batch)).map(|()| out)
    }

    /// Takes the residual stream through the layers, overwriting it, and returns where it is after the last. In
    /// decoding, `cache` has an entry for each of them.
    pub(crate) fn run(
        &self,
        residual: &Tensor,
        features: Option<&Tensor>,
        cache: &[LayerCache],
        batch: &Batch<'_>,
    ) -> Result<Tensor> {
        let columns = |index: usize| features.map(|all| all.slice_cols(index * self.hidden..(index + 1) * self.hidden));
        let mut x = residual.clone();
        for (index, layer) in self.layers.iter().enumerate() {
            // A tapped layer writes straight into its columns of the features, and the next one reads it there.
            let tap = self.taps.iter().position(|&tap| tap == self.first_layer + index);
            let out = tap.and_then(columns).unwrap_or_else(|| residual.clone());
            layer.forward([&x, residual, &out], cache.get(index), batch)?;
            x = out;
        }
        if let Some(norm) = &self.final_norm
            && let Some(out) = columns(self.taps.len())
        {
            batch.work.run(norm.op(&x, &out))?;
        }
        Ok(x)
    }

    /// Moves the recurrent states over the `accepted` tokens of the last verifying pass, which had `drafted` in all.
    pub(crate) fn commit(&self, accepted: &Runs, drafted: usize, cache: &[LayerCache], stream: &Stream) -> Result<()> {
        self.layers.iter().zip(cache).try_for_each(|(layer, cache)| layer.commit(accepted, drafted, cache, stream))
    }
}

#[cfg(test)]
mod tests {
    use dflash_kernels::ops::Convert;

    use super::*;
    use crate::testing::Fixture;

    #[test]
    fn consecutive_ranges_give_the_features_of_the_whole() {
        let fixture = Fixture::new("qwen3_5_text");
        let work = fixture.work();
        let tapped = Tapped { taps: vec![1, 3], final_state: true };
        let ids: Vec<u32> = (0..20).map(|i| i * i % 13).collect();
        let whole = fixture.features(&tapped, &[&ids[..7], &ids[7..]]);
        let load = |range| Target::load_range(&fixture.model, range, &tapped, Precision::Native, work.stream).unwrap();
        for cut in 1..5 {
            let features = work.take_like(&whole).unwrap();
            let ranges = [load(0..cut), load(cut..5)];
            let first = ranges[0].batch(&[7, 13], None, work).unwrap();
            let mut x = ranges[0].embed(&work.column(&ids).unwrap(), &first).unwrap();
            for range in &ranges {
                let residual = work.take_like(&x).unwrap();
                work.run(Convert { x: &x, out: &residual }).unwrap();
                x = range.run(&residual, Some(&features), &[], &range.batch(&[7, 13], None, work).unwrap()).unwrap();
            }
            assert_eq!(work.stream.read(&features).unwrap(), work.stream.read(&whole).unwrap(), "cut at {cut}");
        }
    }
}
