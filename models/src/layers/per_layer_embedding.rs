//! Per-layer embeddings: a short vector for each token and layer, which that layer lets into the residual stream.

use dflash_kernels::Tensor;
use dflash_kernels::ops::{Activation, Gather, Glu, PostNorm};

use super::linear::Linear;
use super::{Batch, LayerCache, LinearSpec, Norm, NormSpec, Sublayer};
use crate::Result;
use crate::weights::Loader;
use crate::workspace::Input;

/// `sqrt(width) table[token] + norm(projection(embedding))`, for all layers side by side.
#[derive(Clone, Debug)]
pub(crate) struct PerLayerEmbeddingSpec {
    pub(crate) table: String,
    /// The table's rows and columns.
    pub(crate) shape: (usize, usize),
    pub(crate) projection: LinearSpec,
    /// Over one layer's vector.
    pub(crate) norm: NormSpec,
}

pub(crate) struct PerLayerEmbedding {
    table: Tensor,
    projection: Linear,
    norm: Norm,
}

impl PerLayerEmbeddingSpec {
    pub(crate) fn load(&self, loader: &Loader<'_>) -> Result<PerLayerEmbedding> {
        Ok(PerLayerEmbedding {
            table: loader.table(&self.table, self.shape)?,
            projection: self.projection.load(loader)?,
            norm: self.norm.load(loader)?,
        })
    }
}

impl PerLayerEmbedding {
    pub(crate) fn prepare(&self, batch: &mut Batch<'_>) -> Result<()> {
        batch.per_layer = Some(batch.work.take(batch.positions.rows(), self.table.cols())?);
        Ok(())
    }

    /// Writes the batch's vectors, given its ids and their scaled embedding.
    pub(crate) fn forward(&self, ids: &Tensor, embedded: &Tensor, batch: &Batch<'_>) -> Result<()> {
        let work = batch.work;
        let out = batch.per_layer();
        let width = self.norm.weight.cols();
        work.run(Gather { table: &self.table, indices: ids, out })?;
        work.scale(out, (width as f32).sqrt())?;
        work.scope(|| {
            let [projected] = &self.projection.project(Input::Ready(embedded), [out.cols()], work)?;
            let [projected, out] = &[projected, out].map(|all| all.reshape(all.count() / width, width));
            work.run(PostNorm::new(self.norm.op(projected, out), Some(out), None))
        })
    }
}

/// `output(gelu(gate(x)) * the layer's vector)`.
#[derive(Clone, Debug)]
pub(crate) struct PerLayerGateSpec {
    pub(crate) layer: usize,
    pub(crate) gate: LinearSpec,
    pub(crate) output: LinearSpec,
}

struct PerLayerGate {
    columns: std::ops::Range<usize>,
    gate: Linear,
    output: Linear,
}

impl PerLayerGateSpec {
    pub(super) fn load(&self, loader: &Loader<'_>) -> Result<Box<dyn Sublayer>> {
        let columns = self.layer * self.output.inputs..(self.layer + 1) * self.output.inputs;
        Ok(Box::new(PerLayerGate { columns, gate: self.gate.load(loader)?, output: self.output.load(loader)? }))
    }
}

impl Sublayer for PerLayerGate {
    fn forward(
        &self,
        x: Input<'_>,
        residual: Option<&Tensor>,
        out: &Tensor,
        _: Option<&LayerCache>,
        batch: &Batch<'_>,
    ) -> Result<()> {
        let [gate] = &self.gate.project(x, [self.columns.len()], batch.work)?;
        let gated = &batch.work.take_like(gate)?;
        batch.work.run(Glu::new(
            Activation::GeGlu,
            gate,
            &batch.per_layer().slice_cols(self.columns.clone()),
            gated,
        ))?;
        self.output.forward(Input::Ready(gated), residual, out, batch.work)
    }
}
