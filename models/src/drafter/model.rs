//! The drafter's whole pass: context, layers, head and loss, and back again.

use dflash_kernels::ops::{Convert, Fill, Gather, NO_ROW, RmsNorm, RmsNormBackward, Visibility};
use dflash_kernels::{Arena, Dtype, Stream, Tensor};

use super::layer::{Counted, Distinct, Layer, Saved, pick};
use super::loss::Scoring;
use super::parameters::{Tensors, extent};
use super::{DrafterConfig, LayerType, Objective, Pass, Start};
use crate::matrix::{Matrix, Products};
use crate::rope::Angles;
use crate::target::TargetModel;
use crate::{Precision, Result, column};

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
    /// Each slot's place in its block.
    slots: Tensor,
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
        start.fill(config, target, &master, stream)?;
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
        objective: Objective,
        totals: &Tensor,
        stream: &Stream,
        arena: &Arena,
    ) -> Result<()> {
        let frame = self.frame(pass, features, stream, arena)?;
        let (_, normed, _) = self.forward(pass, &frame)?;
        self.scoring(objective, pass, features, &frame).run(&normed, totals, None)
    }

    /// Adds the gradients of `sum(weight * loss)` over a pass. The step divides by its own sum of weights, or its rows.
    pub(super) fn learn(
        &self,
        pass: &Pass,
        features: &Tensor,
        objective: Objective,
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
        let d_normed = &arena.take(x.rows(), x.cols())?;
        arena.scope(|| {
            self.scoring(objective, pass, features, &frame).run(&normed, sinks.totals, Some((d_normed, g)))
        })?;

        // The normed slots have served, and make room for the gradient before their norm.
        norm(&x, &w.norm, d_normed, &normed, &g.norm)?;
        let d_context = arena.take(frame.context.rows(), x.cols())?;
        stream.run(Fill::constant(&d_context, 0.0))?;
        let mut d_x = pick(&normed, self.config.dflash2.map(|_| &frame.counted.ranks), stream, arena)?;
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
        let config = &self.config;
        let features = features.slice_rows(pass.context.clone()).slice_cols(0..config.feature_width());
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
        let slots = column(stream, arena, &(0..pass.block_size as u32).cycle().take(pass.slots()).collect::<Vec<_>>())?;
        Ok(Frame { stream, arena, features, projected, context, angles, visibility, distinct, counted, slots })
    }

    fn layer<'a>(&'a self, number: usize, frame: &'a Frame<'_>) -> Layer<'a> {
        let Frame { stream, arena, context, angles, .. } = frame;
        let of_type = frame.visibility.iter().find(|(kind, _)| *kind == self.config.layer_types[number]);
        let (_, visibility) = of_type.expect("the frame has every type of layer that the config has");
        // DFlash2's convolutions tell the mask slots apart, and read slots that do not count.
        let is_plain = self.config.dflash2.is_none();
        let counted = (is_plain && number + 1 == self.weights.layers.len()).then_some(&frame.counted);
        Layer {
            weights: &self.weights.layers[number],
            shape: &self.config.shape,
            context,
            angles,
            visibility,
            slots: &frame.slots,
            distinct: (is_plain && number == 0).then_some(&frame.distinct),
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
        let x = pick(&x, self.config.dflash2.map(|_| &frame.counted.slots), stream, arena)?;
        let normed = arena.take(x.rows(), shape.hidden)?;
        stream.run(RmsNorm { x: &x, weight: &self.weights.norm, eps: shape.eps, out: &normed })?;
        Ok((x, normed, saved))
    }

    fn scoring<'a>(
        &'a self,
        objective: Objective,
        pass: &'a Pass,
        features: &'a Tensor,
        frame: &'a Frame<'_>,
    ) -> Scoring<'a> {
        let products = Products { stream: frame.stream, arena: frame.arena };
        Scoring { drafter: self, objective, pass, features, ranks: &frame.counted.ranks, products }
    }
}
