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
pub use crate::split::{Layout, PlacedTarget};
use crate::weights::Form;
use crate::workspace::Workspace;
use crate::{Precision, Result};

/// A target on a device. Replicas on one device share its weights.
pub struct Target {
    hidden: usize,
    /// Those among its layers.
    taps: Vec<usize>,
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
        Self::load_range(model, 0..model.spec.depth(tapped), tapped, precision.into(), stream)
    }

    /// Loads consecutive layers, whose features are the taps among them. There may be no taps.
    pub(crate) fn load_range(
        model: &TargetModel,
        range: Range<usize>,
        tapped: &Tapped,
        form: Form,
        stream: &Stream,
    ) -> Result<Self> {
        let spec = &model.spec;
        let has_final_state = tapped.final_state && range.end == spec.layers.len();
        model.weights.with_progress(range.clone(), form, stream, |loader| {
            let embedding = (range.start == 0).then(|| model.embedding(loader)).transpose()?;
            let per_layer = spec.per_layer_embedding.as_ref().filter(|_| range.start == 0);
            let is_rounded = spec.rounds_embedding_scale && stream.dtype() == Dtype::Bf16;
            let scale =
                if is_rounded { half::bf16::from_f32(spec.embedding_scale).to_f32() } else { spec.embedding_scale };
            Ok(Self {
                hidden: spec.hidden,
                taps: tapped.taps.iter().copied().filter(|tap| range.contains(tap)).collect(),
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
        let features = Tensor::phantom(tokens, target.feature_width(), stream.dtype());
        stream.take_cost();
        target.forward(&[&vec![0; tokens]], &features, stream, &arena)?;
        Ok((arena.peak(), stream.take_cost()))
    }

    /// The width of a token's features.
    pub fn feature_width(&self) -> usize {
        (self.taps.len() + usize::from(self.final_norm.is_some())) * self.hidden
    }

    /// Writes the features of rows of token ids, one row after another. No row sees another.
    pub fn forward(&self, rows: &[&[u32]], features: &Tensor, stream: &Stream, arena: &Arena) -> Result<()> {
        let work = Workspace { stream, arena };
        let ids = rows.concat();
        let lengths: Vec<_> = rows.iter().map(|row| row.len()).collect();
        features.expect("the features", ids.len(), self.feature_width(), stream.dtype())?;
        work.scope(|| {
            let batch = &self.batch(&lengths, None, work)?;
            let ids = &work.column(&ids)?;
            let residual = &work.take(ids.rows(), self.hidden)?;
            self.embed(ids, residual, batch)?;
            self.run(residual, &self.outputs_in(features), &[], batch)
        })
    }

    /// The columns of each tap in its features, and then those of the final state.
    pub(crate) fn outputs_in(&self, features: &Tensor) -> Vec<Tensor> {
        (0..features.cols()).step_by(self.hidden).map(|first| features.slice_cols(first..first + self.hidden)).collect()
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

    /// Writes the residual stream before layer 0, for a column of ids.
    pub(crate) fn embed(&self, ids: &Tensor, out: &Tensor, batch: &Batch<'_>) -> Result<()> {
        let (table, scale) = self.embedding.as_ref().expect("only the range that starts at layer 0 is given ids");
        batch.work.run(Gather { table, indices: ids, out })?;
        batch.work.scale(out, *scale)?;
        self.per_layer_embedding.iter().try_for_each(|embedding| embedding.forward(ids, out, batch))
    }

    /// Where a layer, counted from its first, leaves the residual stream. A tapped one writes straight into its output.
    fn after<'t>(&self, index: usize, residual: &'t Tensor, outputs: &'t [Tensor]) -> &'t Tensor {
        let tap = self.taps.iter().position(|&tap| tap == self.first_layer + index);
        tap.and_then(|tap| outputs.get(tap)).unwrap_or(residual)
    }

    /// Where [`Target::run`] leaves it.
    pub(crate) fn result<'t>(&self, residual: &'t Tensor, outputs: &'t [Tensor]) -> &'t Tensor {
        self.after(self.layers.len() - 1, residual, outputs)
    }

    /// Takes the residual stream through the layers, overwriting it. `outputs` has one for each tap and the final
    /// state, or none. In decoding, `cache` has an entry for each layer.
    pub(crate) fn run(
        &self,
        residual: &Tensor,
        outputs: &[Tensor],
        cache: &[LayerCache],
        batch: &Batch<'_>,
    ) -> Result<()> {
        let mut x = residual;
        let mut is_normed = false;
        for (index, layer) in self.layers.iter().enumerate() {
            let out = self.after(index, residual, outputs);
            is_normed =
                layer.forward([x, residual, out], is_normed, self.layers.get(index + 1), cache.get(index), batch)?;
            x = out;
        }
        self.final_norm
            .iter()
            .zip(outputs.get(self.taps.len()))
            .try_for_each(|(norm, out)| batch.work.run(norm.op(x, out)))
    }

    /// Moves the recurrent states over the `accepted` tokens of the last verifying pass, which had `drafted` in all.
    pub(crate) fn commit(&self, accepted: &Runs, drafted: usize, cache: &[LayerCache], stream: &Stream) -> Result<()> {
        self.layers.iter().zip(cache).try_for_each(|(layer, cache)| layer.commit(accepted, drafted, cache, stream))
    }
}
