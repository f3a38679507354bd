//! The drafter's whole pass: context, layers, head and loss, and back again.

use dflash_kernels::ops::{
    Convert, CrossEntropy, Fill, Fp8, Gather, NO_ROW, RmsNorm, RmsNormBackward, Tally, Visibility,
};
use dflash_kernels::{Arena, Dtype, Stream, Tensor};

use super::layer::{Counted, Distinct, Layer, Saved};
use super::parameters::{Tensors, extent};
use super::{DrafterConfig, LayerType, Pass, Start};
use crate::matrix::{Matrix, Products};
use crate::rope::Angles;
use crate::target::TargetModel;
use crate::{Precision, Result, column};

/// The most bytes of logits that exist at once: on a GPU enough rows to fill the card, on a CPU fewer.
const GPU_LOGITS: usize = 1280 << 20;
const CPU_LOGITS: usize = 256 << 20;

/// A drafter on a device, with the target's frozen embedding and head.
pub struct Drafter {
    pub(super) config: DrafterConfig,
    /// All weights in f32, as one row.
    pub(super) master: Tensor,
    /// The same in bf16, where the products take that.
    pub(super) rounded: Option<Tensor>,
    pub(super) weights: Tensors<Matrix>,
    /// Each FP8 matrix, with the part of `master` that it is rounded from.
    fp8: Vec<(Matrix, Tensor)>,
    pub(super) embedding: Tensor,
    pub(super) head: Matrix,
    pub(super) angles: Angles,
}

/// What the layers of one pass share.
struct Frame<'a> {
    stream: &'a Stream,
    arena: &'a Arena,
    features: Tensor,
    /// `fc(features)`.
    projected: Tensor,
    context: Tensor,
    angles: Tensor,
    /// For each type of layer that the drafter has.
    visibility: Vec<(LayerType, Visibility)>,
    distinct: Distinct,
    counted: Counted,
}

/// Where a pass adds its gradients and metrics.
pub(super) struct Sinks<'a> {
    pub(super) gradients: &'a Tensors,
    pub(super) totals: &'a Tensor,
    /// Called with each layer's number, from the last, when its gradients have all that this pass adds.
    pub(super) layer_done: &'a mut dyn FnMut(usize) -> Result<()>,
}

impl Drafter {
    /// Allocates the weights and gives them their first values.
    pub fn new(
        config: &DrafterConfig,
        start: &Start,
        target: &TargetModel,
        precision: Precision,
        stream: &Stream,
    ) -> Result<Self> {
        let (head, embedding) = (target.head(precision, true, stream)?, target.embedding(stream)?);
        let master = stream.alloc(1, extent(config).0, Dtype::F32)?;
        Tensors::over(config, &master, &master).initialise(config, start, stream)?;
        let rounded = (stream.dtype() == Dtype::Bf16 && precision == Precision::Native)
            .then(|| stream.alloc(1, master.cols(), Dtype::Bf16))
            .transpose()?;

        let mut fp8 = Vec::new();
        let weights = Tensors::over(config, rounded.as_ref().unwrap_or(&master), &master).map_matrices(|weight| {
            if precision == Precision::Native {
                return Ok(Matrix::Native(weight));
            }
            let matrix = Matrix::fp8_like(&weight, stream)?;
            fp8.push((matrix.clone(), weight));
            Ok(matrix)
        })?;
        let angles = Angles::new(&config.rope, config.shape.head_dim, stream)?;
        let drafter = Self { config: config.clone(), master, rounded, weights, fp8, embedding, head, angles };
        drafter.round(stream).map(|()| drafter)
    }

    /// Brings every rounded copy up to date with the master weights.
    pub(super) fn round(&self, stream: &Stream) -> Result<()> {
        self.rounded.iter().try_for_each(|out| stream.run(Convert { x: &self.master, out }))?;
        self.refresh(stream)
    }

    /// Brings the FP8 matrices up to date with the master weights.
    pub(super) fn refresh(&self, stream: &Stream) -> Result<()> {
        self.fp8.iter().try_for_each(|(matrix, source)| matrix.refresh(source, stream))
    }

    /// The logits of a pass's counted slots, row after row. `features` are those of its whole micro-batch.
    pub fn logits(&self, pass: &Pass, features: &Tensor, stream: &Stream, arena: &Arena) -> Result<Vec<f32>> {
        arena.scope(|| {
            let frame = self.frame(pass, features, stream, arena)?;
            let (_, normed, _) = self.forward(pass, &frame)?;
            let logits = arena.take(normed.rows(), self.head.outputs())?;
            Products { stream, arena }.linear(&normed, &self.head, None, &logits)?;
            Ok(stream.read(&logits)?)
        })
    }

    /// Adds a pass to the totals, and learns nothing from it.
    pub(super) fn score(
        &self,
        pass: &Pass,
        features: &Tensor,
        gamma: f64,
        totals: &Tensor,
        stream: &Stream,
        arena: &Arena,
    ) -> Result<()> {
        let frame = self.frame(pass, features, stream, arena)?;
        let (_, normed, _) = self.forward(pass, &frame)?;
        self.loss(pass, &normed, gamma, totals, false, &frame)
    }

    /// Adds the gradients of `sum(weight * cross-entropy)` over a pass. The step divides by its own sum of weights.
    pub(super) fn learn(
        &self,
        pass: &Pass,
        features: &Tensor,
        gamma: f64,
        sinks: Sinks<'_>,
        stream: &Stream,
        arena: &Arena,
    ) -> Result<()> {
        let (w, g, eps) = (&self.weights, sinks.gradients, self.config.shape.eps);
        let norm = |x, weight, d_out, d_x, d_weight| {
            stream.run(RmsNormBackward { x, weight, eps, d_out, d_x, accumulate: false, d_weight })
        };
        let frame = self.frame(pass, features, stream, arena)?;
        let (x, normed, saved) = self.forward(pass, &frame)?;
        arena.scope(|| self.loss(pass, &normed, gamma, sinks.totals, true, &frame))?;

        let (d_last, d_context) = (arena.take(x.rows(), x.cols())?, arena.take(frame.context.rows(), x.cols())?);
        norm(&x, &w.norm, &normed, &d_last, &g.norm)?;
        stream.run(Fill::constant(&d_context, 0.0))?;
        let mut d_x = d_last.clone();
        for (number, saved) in saved.iter().enumerate().rev() {
            d_x = self.layer(number, &frame).backward(saved, d_x, &g.layers[number], &d_context)?;
            (sinks.layer_done)(number)?;
        }
        // The context has served, and makes room for the gradient of `fc`'s output.
        norm(&frame.projected, &w.hidden_norm, &d_context, &frame.context, &g.hidden_norm)?;
        Products { stream, arena }.weight_gradient(&frame.context, &frame.features, &w.fc, &g.fc)
    }

    /// Computes the context, and uploads the pass's layout.
    fn frame<'a>(&self, pass: &Pass, features: &Tensor, stream: &'a Stream, arena: &'a Arena) -> Result<Frame<'a>> {
        let (config, features) = (&self.config, features.slice_rows(pass.context.clone()));
        let (projected, context) =
            (arena.take(features.rows(), config.shape.hidden)?, arena.take(features.rows(), config.shape.hidden)?);
        Products { stream, arena }.linear(&features, &self.weights.fc, None, &projected)?;
        stream.run(RmsNorm {
            x: &projected,
            weight: &self.weights.hidden_norm,
            eps: config.shape.eps,
            out: &context,
        })?;

        let angles = self.angles.at(&column(stream, arena, &pass.positions)?, stream, arena)?;
        let mut visibility = Vec::new();
        for (kind, window) in [(LayerType::FullAttention, None), (LayerType::SlidingAttention, config.sliding_window)] {
            if config.layer_types.contains(&kind) {
                let spans = pass.spans(window, config.is_causal.unwrap_or(window.is_some()));
                visibility.push((kind, Visibility::new(stream, arena, &spans, angles.rows())?));
            }
        }
        let mut ranks = vec![NO_ROW; pass.slots()];
        (0..).zip(&pass.counted).for_each(|(rank, &slot)| ranks[slot as usize] = rank);
        let counted = Counted { slots: column(stream, arena, &pass.counted)?, ranks: column(stream, arena, &ranks)? };
        let (tokens, of_slots) = pass.tokens(config.mask_token);
        let distinct =
            Distinct { x: arena.take(tokens.len(), config.shape.hidden)?, of_slots: column(stream, arena, &of_slots)? };
        stream.run(Gather { table: &self.embedding, indices: &column(stream, arena, &tokens)?, out: &distinct.x })?;
        Ok(Frame { stream, arena, features, projected, context, angles, visibility, distinct, counted })
    }

    fn layer<'a>(&'a self, number: usize, frame: &'a Frame<'_>) -> Layer<'a> {
        let Frame { stream, arena, context, angles, .. } = frame;
        let of_type = frame.visibility.iter().find(|(kind, _)| *kind == self.config.layer_types[number]);
        let (_, visibility) = of_type.expect("the frame has every type of layer that the config has");
        let counted = (number + 1 == self.weights.layers.len()).then_some(&frame.counted);
        Layer {
            weights: &self.weights.layers[number],
            shape: &self.config.shape,
            context,
            angles,
            visibility,
            distinct: (number == 0).then_some(&frame.distinct),
            counted,
            stream,
            arena,
        }
    }

    /// The counted slots before and after the final norm, and what each layer saved.
    fn forward(&self, pass: &Pass, frame: &Frame<'_>) -> Result<(Tensor, Tensor, Vec<Saved>)> {
        let (Frame { stream, arena, .. }, shape) = (frame, &self.config.shape);
        let (mut x, mut saved) = (arena.take(pass.slots(), shape.hidden)?, Vec::new());
        stream.run(Gather { table: &frame.distinct.x, indices: &frame.distinct.of_slots, out: &x })?;
        for number in 0..self.weights.layers.len() {
            let (out, of_layer) = self.layer(number, frame).forward(x)?;
            saved.push(of_layer);
            x = out;
        }
        let normed = arena.take(x.rows(), shape.hidden)?;
        stream.run(RmsNorm { x: &x, weight: &self.weights.norm, eps: shape.eps, out: &normed })?;
        Ok((x, normed, saved))
    }

    /// Scores the slots a chunk of logits at a time, and if it `learns` replaces `normed` by its gradient.
    fn loss(
        &self,
        pass: &Pass,
        normed: &Tensor,
        gamma: f64,
        totals: &Tensor,
        learns: bool,
        frame: &Frame<'_>,
    ) -> Result<()> {
        let (Frame { stream, arena, .. }, slots, vocabulary) = (frame, normed.rows(), self.head.outputs());
        let by_slot: Vec<_> = (0..pass.block_size).map(|slot| ((1.0 - slot as f64) / gamma).exp() as f32).collect();
        let weights: Vec<_> = pass.counted.iter().map(|&slot| by_slot[slot as usize % pass.block_size]).collect();
        let (weights, labels) = (&column(stream, arena, &weights)?, column(stream, arena, &pass.labels)?);
        let budget = if stream.device().is_gpu() { GPU_LOGITS } else { CPU_LOGITS };
        let most = (budget / stream.dtype().bytes(1, vocabulary)).min(slots);
        let (room, outcomes) = (arena.take(most, vocabulary)?, &arena.take_as(slots, 2, Dtype::F32)?);
        // Equal chunks suit the card best, but a rehearsal must meet the largest that can occur.
        let size = if stream.is_rehearsal() { most } else { slots.div_ceil(slots.div_ceil(most)) };
        for start in (0..slots).step_by(size) {
            let chunk = |tensor: &Tensor| tensor.slice_rows(start..slots.min(start + size));
            let x = &chunk(normed);
            let logits = &room.slice_rows(0..x.rows());
            Products { stream, arena }.linear(x, &self.head, None, logits)?;
            stream.run(CrossEntropy {
                logits,
                labels: &chunk(&labels),
                weights: &chunk(weights),
                outcomes: &chunk(outcomes),
            })?;
            if learns {
                // E4M3 would round all but the likeliest tokens of a large vocabulary to zero.
                Products { stream, arena }.input_gradient(logits, Fp8::E5m2, &self.head, None, x)?;
            }
        }
        let (ranks, (rows, tokens)) = (&frame.counted.ranks, pass.data);
        Ok(stream.run(Tally { outcomes, weights, ranks, block_size: pass.block_size, rows, tokens, totals })?)
    }
}
