//! The gated delta layer (arXiv 2412.06464): linear attention with a recurrent state in place of a KV cache.

use dflash_kernels::ops::{
    Convert, DeltaConv, DeltaDecode, DeltaPrefill, DeltaStep, GatedDelta, GatedNorm, RmsNormQuantise, Runs,
};
use dflash_kernels::{Dtype, Stream, Tensor};
use serde::Deserialize;

use super::linear::Linear;
use super::{Batch, CacheForm, CacheSize, LayerCache, LinearSpec, Norm, NormSpec, Phase, Sublayer};
use crate::Result;
use crate::weights::Loader;
use crate::workspace::Input;

/// The heads of a gated delta layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub struct DeltaShape {
    /// Query heads, and key heads as many.
    #[serde(rename = "linear_num_key_heads")]
    pub key_heads: usize,
    /// Dimensions in each.
    #[serde(rename = "linear_key_head_dim")]
    pub key_dim: usize,
    /// Value heads.
    #[serde(rename = "linear_num_value_heads")]
    pub value_heads: usize,
    /// Dimensions in each.
    #[serde(rename = "linear_value_head_dim")]
    pub value_dim: usize,
}

impl DeltaShape {
    /// The widths of the layer's projections: what is convolved, the output's gate, b and a.
    pub(crate) fn input_widths(&self) -> [usize; 4] {
        let values = self.value_heads * self.value_dim;
        [2 * self.key_heads * self.key_dim + values, values, self.value_heads, self.value_heads]
    }

    fn state_width(&self) -> usize {
        DeltaStep::state_width(self.key_dim, self.value_dim)
    }

    fn backlog_width(&self, form: CacheForm) -> Option<usize> {
        form.has_backlogs.then(|| DeltaDecode::backlog_width(self.key_dim, self.value_dim))
    }
}

#[derive(Clone, Debug)]
pub(crate) struct GatedDeltaSpec {
    pub(crate) shape: DeltaShape,
    /// In the order of [`DeltaShape::input_widths`].
    pub(crate) input: LinearSpec,
    /// The names of the convolution's weight and of the decay's two vectors.
    pub(crate) convolution: String,
    pub(crate) a_log: String,
    pub(crate) dt_bias: String,
    /// The gated norm of each head.
    pub(crate) norm: NormSpec,
    pub(crate) output: LinearSpec,
}

struct GatedDeltaLayer {
    shape: DeltaShape,
    input: Linear,
    convolution: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    norm: Norm,
    output: Linear,
}

impl GatedDeltaSpec {
    pub(super) fn load(&self, loader: &Loader<'_>) -> Result<Box<dyn Sublayer>> {
        let [channels, _, heads, _] = self.shape.input_widths();
        let floats = |name: &String, shape, rows| loader.floats(&[(name.clone(), shape)], rows, |_| {});
        Ok(Box::new(GatedDeltaLayer {
            shape: self.shape,
            input: self.input.load(loader)?,
            convolution: floats(&self.convolution, vec![channels, 1, 4], channels)?,
            a_log: floats(&self.a_log, vec![heads], 1)?,
            dt_bias: floats(&self.dt_bias, vec![heads], 1)?,
            norm: self.norm.load(loader)?,
            output: self.output.load(loader)?,
        }))
    }

    /// The bytes of recurrent state for each row.
    pub(super) fn state_bytes(&self, form: CacheForm) -> usize {
        Dtype::F32.bytes(self.shape.value_heads, self.shape.state_width() + self.shape.backlog_width(form).unwrap_or(0))
    }

    pub(super) fn cache(&self, size: CacheSize, stream: &Stream) -> Result<LayerCache> {
        let per_head = |width| stream.alloc(size.rows * self.shape.value_heads, width, Dtype::F32);
        Ok(LayerCache::Recurrent {
            states: per_head(self.shape.state_width())?,
            pending: stream.alloc(size.drafted, self.shape.input_widths().iter().sum(), stream.dtype())?,
            backlogs: self.shape.backlog_width(size.form).map(per_head).transpose()?,
        })
    }
}

impl GatedDeltaLayer {
    /// Goes on from the recurrent states over these projections.
    fn step(
        &self,
        inputs: &Tensor,
        runs: &Runs,
        (states, backlogs): (&Tensor, Option<&Tensor>),
        commit: bool,
        out: Option<&Tensor>,
        stream: &Stream,
    ) -> Result<()> {
        let Self { convolution: taps, a_log, dt_bias, .. } = self;
        let DeltaShape { key_heads, key_dim, .. } = self.shape;
        let [x, _, b, a] = &inputs.split(self.shape.input_widths());
        let step = DeltaStep { x, taps, key_heads, key_dim, a, b, a_log, dt_bias, runs, states, commit, out };
        Ok(backlogs.map_or_else(|| stream.run(step), |backlogs| stream.run(DeltaDecode::new(step, backlogs)))?)
    }

    /// The rule's result, and the gate of its norm.
    fn mix(&self, normed: Input<'_>, cache: Option<&LayerCache>, batch: &Batch<'_>) -> Result<[Tensor; 2]> {
        let Self { convolution: taps, a_log, dt_bias, .. } = self;
        let DeltaShape { key_heads, key_dim, .. } = self.shape;
        let work = batch.work;
        let [inputs] = &self.input.project(normed, [self.shape.input_widths().iter().sum()], work)?;
        let [x, gate, b, a] = &inputs.split(self.shape.input_widths());
        let out = work.take_like(gate)?;
        if let Some((step, LayerCache::Recurrent { states, pending, backlogs })) = batch.step.zip(cache)
            && step.phase != Phase::Prefill
        {
            if step.phase == Phase::Verify {
                work.run(Convert { x: inputs, out: &pending.slice_rows(0..inputs.rows()) })?;
            }
            let commit = step.phase != Phase::Verify;
            self.step(inputs, &step.runs, (states, backlogs.as_ref()), commit, Some(&out), work.stream)?;
        } else {
            let convolved = work.take_like(x)?;
            work.run(DeltaConv { x, taps, positions: &batch.positions, key_heads, key_dim, out: &convolved })?;
            let [q, k, v] = &convolved.split([key_heads * key_dim, key_heads * key_dim, gate.cols()]);
            let rule = GatedDelta { q, k, v, key_dim, a, b, a_log, dt_bias, segments: batch.segments(), out: &out };
            match batch.step.zip(cache) {
                Some((step, LayerCache::Recurrent { states, backlogs, .. })) => {
                    work.run(DeltaPrefill::new(rule, x, &step.runs, states).emptying(backlogs.as_ref()))?
                }
                _ => work.run(rule)?,
            }
        }
        Ok([out, gate.clone()])
    }

    fn gated_norm<'t>(&'t self, x: &'t Tensor, gate: &'t Tensor) -> Input<'t> {
        Input::GatedNorm(GatedNorm { x, gate, weight: &self.norm.weight, eps: self.norm.eps })
    }
}

impl Sublayer for GatedDeltaLayer {
    fn prepare(&self, batch: &mut Batch<'_>) -> Result<()> {
        if batch.has_whole_rows() { batch.add_segments(self.shape.value_heads) } else { Ok(()) }
    }

    fn forward(
        &self,
        normed: Input<'_>,
        residual: Option<&Tensor>,
        out: &Tensor,
        cache: Option<&LayerCache>,
        batch: &Batch<'_>,
    ) -> Result<()> {
        let [x, gate] = &self.mix(normed, cache, batch)?;
        self.output.forward(self.gated_norm(x, gate), residual, out, batch.work)
    }

    fn forward_into_norm(
        &self,
        x: Input<'_>,
        residual: &Tensor,
        next: RmsNormQuantise<'_>,
        cache: Option<&LayerCache>,
        batch: &Batch<'_>,
    ) -> Result<()> {
        let [x, gate] = &self.mix(x, cache, batch)?;
        self.output.forward_into_norm(self.gated_norm(x, gate), residual, next, batch.work)
    }

    fn commit(&self, accepted: &Runs, drafted: usize, cache: &LayerCache, stream: &Stream) -> Result<()> {
        let LayerCache::Recurrent { states, pending, .. } = cache else { return Ok(()) };
        self.step(&pending.slice_rows(0..drafted), accepted, (states, None), true, None, stream)
    }
}
