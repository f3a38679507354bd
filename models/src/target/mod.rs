//! The frozen target: its forward pass over packed rows, up to its last tap.

mod attention;
mod config;
mod delta;
mod linear;
mod loader;
mod model;

use std::collections::HashMap;

use attention::AttentionLayer;
pub use config::{DeltaShape, Family, Mixer, TargetConfig};
use delta::DeltaLayer;
use dflash_kernels::ops::{Gather, RmsNorm, Segments, Span, SwiGlu, Visibility};
use dflash_kernels::{Arena, Stream, Tensor};
use linear::Linear;
use loader::Loader;
pub use model::{Foreign, TargetModel};

use crate::matrix::Products;
use crate::rope::Angles;
use crate::{Precision, Result, Shape, column};

/// What all layers share for one micro-batch.
struct Batch<'a> {
    stream: &'a Stream,
    arena: &'a Arena,
    positions: Tensor,
    angles: Tensor,
    /// By window.
    visibility: HashMap<Option<usize>, Visibility>,
    segments: Option<Segments>,
}

impl Batch<'_> {
    fn products(&self) -> Products<'_> {
        Products { stream: self.stream, arena: self.arena }
    }
}

enum Mixing {
    Attention(AttentionLayer),
    Delta(DeltaLayer),
}

struct Layer {
    input_norm: Tensor,
    mixing: Mixing,
    mlp_norm: Tensor,
    gate_up: Linear,
    down: Linear,
}

impl Layer {
    fn load(loader: &Loader<'_>, config: &TargetConfig, number: usize) -> Result<Self> {
        let (prefix, Shape { hidden, intermediate, .. }) = (&format!("layers.{number}."), config.shape);
        let gate_up = [("mlp.gate_proj", intermediate), ("mlp.up_proj", intermediate)];
        Ok(Self {
            input_norm: loader.norm(format!("{prefix}input_layernorm.weight"), hidden)?,
            mixing: match config.layers[number] {
                Mixer::Attention(window) => Mixing::Attention(AttentionLayer::load(loader, prefix, config, window)?),
                Mixer::Delta(heads) => Mixing::Delta(DeltaLayer::load(loader, prefix, &config.shape, heads)?),
            },
            mlp_norm: loader.norm(format!("{prefix}post_attention_layernorm.weight"), hidden)?,
            gate_up: Linear::load(loader, prefix, &gate_up, hidden, config.mlp_bias)?,
            down: Linear::load(loader, prefix, &[("mlp.down_proj", hidden)], intermediate, config.mlp_bias)?,
        })
    }

    /// Takes the residual stream from `x` by way of `between` to `out`. Any of the three may be the same tensor.
    fn forward(&self, [x, between, out]: [&Tensor; 3], shape: &Shape, batch: &Batch<'_>) -> Result<()> {
        let Batch { stream, arena, .. } = *batch;
        let normed = &arena.take(x.rows(), x.cols())?;
        stream.run(RmsNorm { x, weight: &self.input_norm, eps: shape.eps, out: normed })?;
        arena.scope(|| match &self.mixing {
            Mixing::Attention(layer) => layer.output.add_to(&layer.mix(normed, batch)?, x, between, batch),
            Mixing::Delta(layer) => layer.output.add_to(&layer.mix(normed, batch)?, x, between, batch),
        })?;
        stream.run(RmsNorm { x: between, weight: &self.mlp_norm, eps: shape.eps, out: normed })?;
        let [gate_up] = &self.gate_up.project(normed, [2 * shape.intermediate], batch)?;
        let activation = &arena.take(x.rows(), shape.intermediate)?;
        stream.run(SwiGlu { gate_up, out: activation })?;
        self.down.add_to(activation, between, out, batch)
    }
}

/// A target on a device. Replicas on one device share its weights.
pub struct Target {
    config: TargetConfig,
    taps: Vec<usize>,
    embedding: Tensor,
    layers: Vec<Layer>,
    angles: Angles,
}

impl Target {
    /// Loads the layers up to the last tap.
    pub fn load(model: &TargetModel, taps: &[usize], precision: Precision, stream: &Stream) -> Result<Self> {
        let config = &model.config;
        config.check_taps(taps)?;
        let mut loader = Loader::new(model, precision, stream);
        loader.reports = true;
        let embedding = loader.embedding()?;
        let layers =
            (0..=taps[taps.len() - 1]).map(|number| Layer::load(&loader, config, number)).collect::<Result<_>>()?;
        model.planned_bytes.get_or_init(|| loader.bytes.get());
        let angles = Angles::new(&config.rope, config.rotary_dims, stream)?;
        Ok(Self { config: config.clone(), taps: taps.into(), embedding, layers, angles })
    }

    /// Goes through a micro-batch of `tokens` on a rehearsal stream, and returns the bytes of arena that it takes.
    pub fn rehearse(
        model: &TargetModel,
        taps: &[usize],
        precision: Precision,
        tokens: usize,
        stream: &Stream,
    ) -> Result<usize> {
        let (target, arena) = (Self::load(model, taps, precision, stream)?, Arena::measuring(stream));
        let features = Arena::measuring(stream).take(tokens, target.feature_width())?;
        target.forward(&[&vec![0; tokens]], &features, stream, &arena)?;
        Ok(arena.peak())
    }

    /// The width of a token's features.
    pub fn feature_width(&self) -> usize {
        self.taps.len() * self.config.shape.hidden
    }

    /// Writes the features of rows of token ids, one row after another. No row sees another.
    pub fn forward(&self, rows: &[&[u32]], features: &Tensor, stream: &Stream, arena: &Arena) -> Result<()> {
        let (ids, hidden) = (rows.concat(), self.config.shape.hidden);
        features.expect("the features", ids.len(), self.feature_width(), stream.dtype())?;
        arena.scope(|| {
            let batch = self.lay_out(&rows.iter().map(|row| row.len()).collect::<Vec<_>>(), stream, arena)?;
            let residual = arena.take(ids.len(), hidden)?;
            stream.run(Gather { table: &self.embedding, indices: &column(stream, arena, &ids)?, out: &residual })?;
            let mut x = residual.clone();
            for (number, layer) in self.layers.iter().enumerate() {
                // A tapped layer writes straight into its columns of the features, and the next one reads it there.
                let tap = self.taps.iter().position(|&tap| tap == number);
                let out = tap.map_or(residual.clone(), |tap| features.slice_cols(tap * hidden..(tap + 1) * hidden));
                arena.scope(|| layer.forward([&x, &residual, &out], &self.config.shape, &batch))?;
                x = out;
            }
            Ok(())
        })
    }

    fn lay_out<'a>(&self, lengths: &[usize], stream: &'a Stream, arena: &'a Arena) -> Result<Batch<'a>> {
        let positions: Vec<u32> = lengths.iter().flat_map(|&length| 0..length as u32).collect();
        let positions = column(stream, arena, &positions)?;
        let angles = self.angles.at(&positions, stream, arena)?;
        let mut batch = Batch { stream, arena, positions, angles, visibility: HashMap::new(), segments: None };
        for mixer in &self.config.layers[..self.layers.len()] {
            match *mixer {
                Mixer::Attention(window) if !batch.visibility.contains_key(&window) => {
                    let spans = Span::causal(lengths, window);
                    batch.visibility.insert(window, Visibility::new(stream, arena, &spans, spans.len())?);
                }
                Mixer::Delta(heads) if batch.segments.is_none() => {
                    batch.segments = Some(Segments::new(stream, arena, lengths, heads.value_heads)?);
                }
                _ => {}
            }
        }
        Ok(batch)
    }
}
