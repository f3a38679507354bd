//! The frozen target: its forward pass over packed rows, for their features or for decoding.

mod attention;
mod cache;
mod config;
mod delta;
mod linear;
mod loader;
mod model;

use std::collections::HashMap;

use attention::AttentionLayer;
pub(crate) use cache::{Kept, Phase, Placed};
pub use config::{DeltaShape, Family, Mixer, TargetConfig};
use delta::DeltaLayer;
use dflash_kernels::ops::{Gather, Maker, RmsNorm, Runs, Segments, Span, SwiGlu, Visibility};
use dflash_kernels::{Arena, Cost, Stream, Tensor};
use linear::Linear;
use loader::Loader;
pub use model::{Foreign, TargetModel};

use crate::matrix::Products;
use crate::rope::Angles;
use crate::{Precision, Result, Shape, column};

/// What all layers share for one micro-batch.
pub(crate) struct Batch<'a> {
    stream: &'a Stream,
    arena: &'a Arena,
    positions: Tensor,
    angles: Tensor,
    /// By window.
    visibility: HashMap<Option<usize>, Visibility>,
    segments: Option<Segments>,
    /// In decoding, the pass's tokens and each layer's memory.
    past: Option<(&'a Placed, &'a [Kept])>,
}

impl Batch<'_> {
    fn past(&self, layer: usize) -> Option<(&Placed, &Kept)> {
        self.past.map(|(placed, cache)| (placed, &cache[layer]))
    }

    pub(crate) fn products(&self) -> Products<'_> {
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
    fn forward(&self, number: usize, [x, between, out]: [&Tensor; 3], shape: &Shape, batch: &Batch<'_>) -> Result<()> {
        let (arena, room) = (batch.arena, &batch.arena.take(x.rows(), x.cols())?);
        let norm = |x, weight| Maker::Norm(RmsNorm { x, weight, eps: shape.eps, out: room });
        let normed = norm(x, &self.input_norm);
        arena.scope(|| match &self.mixing {
            Mixing::Attention(layer) => layer.output.add_to(&layer.mix(number, normed, batch)?, x, between, batch),
            Mixing::Delta(layer) => layer.output.add_to(&layer.mix(number, normed, batch)?, x, between, batch),
        })?;
        let [gate_up] = &self.gate_up.project(norm(between, &self.mlp_norm), [2 * shape.intermediate], batch)?;
        let activation = &arena.take(x.rows(), shape.intermediate)?;
        self.down.add_made_to(Maker::SwiGlu(SwiGlu { gate_up, out: activation }), between, out, batch)
    }
}

/// What a token's features hold.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tapped {
    /// The layers whose outputs come first, side by side.
    pub taps: Vec<usize>,
    /// Whether the hidden state after the final norm follows them, for distillation.
    pub final_state: bool,
}

impl Tapped {
    /// The taps alone.
    pub fn only(taps: &[usize]) -> Self {
        Self { taps: taps.into(), final_state: false }
    }

    /// The width of a token's features.
    pub fn width(&self, target: &TargetConfig) -> usize {
        (self.taps.len() + usize::from(self.final_state)) * target.shape.hidden
    }

    /// How many layers must run.
    pub fn depth(&self, target: &TargetConfig) -> usize {
        self.taps.last().filter(|_| !self.final_state).map_or(target.layers.len(), |last| last + 1)
    }
}

/// A target on a device. Replicas on one device share its weights.
pub struct Target {
    config: TargetConfig,
    tapped: Tapped,
    /// Set where the features end with the final state.
    final_norm: Option<Tensor>,
    embedding: Tensor,
    layers: Vec<Layer>,
    angles: Angles,
}

impl Target {
    /// Loads the layers that the features need.
    pub fn load(model: &TargetModel, tapped: &Tapped, precision: Precision, stream: &Stream) -> Result<Self> {
        model.config.check_taps(&tapped.taps)?;
        Self::load_layers(model, tapped.depth(&model.config), tapped.clone(), precision, stream)
    }

    /// Loads every layer, for decoding. There may be no taps.
    pub(crate) fn load_whole(
        model: &TargetModel,
        taps: &[usize],
        precision: Precision,
        stream: &Stream,
    ) -> Result<Self> {
        Self::load_layers(model, model.config.layers.len(), Tapped::only(taps), precision, stream)
    }

    fn load_layers(
        model: &TargetModel,
        count: usize,
        tapped: Tapped,
        precision: Precision,
        stream: &Stream,
    ) -> Result<Self> {
        let config = &model.config;
        let mut loader = Loader::new(model, precision, stream);
        loader.reports = true;
        let embedding = loader.embedding()?;
        let layers = (0..count).map(|number| Layer::load(&loader, config, number)).collect::<Result<_>>()?;
        model.planned_bytes.get_or_init(|| loader.bytes.get());
        let angles = Angles::new(&config.rope, config.rotary_dims, stream)?;
        let final_norm = tapped.final_state.then(|| model.final_norm(stream)).transpose()?;
        Ok(Self { config: config.clone(), tapped, final_norm, embedding, layers, angles })
    }

    /// Goes through a micro-batch of `tokens` on a rehearsal stream, and returns its bytes of arena and its cost.
    pub fn rehearse(
        model: &TargetModel,
        tapped: &Tapped,
        precision: Precision,
        tokens: usize,
        stream: &Stream,
    ) -> Result<(usize, Cost)> {
        let (target, arena) = (Self::load(model, tapped, precision, stream)?, Arena::measuring(stream));
        let features = Arena::measuring(stream).take(tokens, target.feature_width())?;
        stream.take_cost();
        target.forward(&[&vec![0; tokens]], &features, stream, &arena)?;
        Ok((arena.peak(), stream.take_cost()))
    }

    /// The width of a token's features.
    pub fn feature_width(&self) -> usize {
        self.tapped.width(&self.config)
    }

    /// Writes the features of rows of token ids, one row after another. No row sees another.
    pub fn forward(&self, rows: &[&[u32]], features: &Tensor, stream: &Stream, arena: &Arena) -> Result<()> {
        let (ids, lengths) = (rows.concat(), rows.iter().map(|row| row.len()).collect::<Vec<_>>());
        features.expect("the features", ids.len(), self.feature_width(), stream.dtype())?;
        arena.scope(|| {
            self.run(&column(stream, arena, &ids)?, Some(features), &self.lay_out(&lengths, None, stream, arena)?)
                .map(drop)
        })
    }

    pub(crate) fn config(&self) -> &TargetConfig {
        &self.config
    }

    /// Takes a column of ids through the layers, and returns the residual stream after the last.
    pub(crate) fn run(&self, ids: &Tensor, features: Option<&Tensor>, batch: &Batch<'_>) -> Result<Tensor> {
        let (&Batch { stream, arena, .. }, hidden) = (batch, self.config.shape.hidden);
        let residual = arena.take(ids.rows(), hidden)?;
        stream.run(Gather { table: &self.embedding, indices: ids, out: &residual })?;
        let mut x = residual.clone();
        for (number, layer) in self.layers.iter().enumerate() {
            // A tapped layer writes straight into its columns of the features, and the next one reads it there.
            let tap = self.tapped.taps.iter().position(|&tap| tap == number).zip(features);
            let out =
                tap.map_or(residual.clone(), |(tap, features)| features.slice_cols(tap * hidden..(tap + 1) * hidden));
            arena.scope(|| layer.forward(number, [&x, &residual, &out], &self.config.shape, batch))?;
            x = out;
        }
        if let Some((weight, features)) = self.final_norm.as_ref().zip(features) {
            let out = &features.slice_cols(features.cols() - hidden..features.cols());
            stream.run(RmsNorm { x: &x, weight, eps: self.config.shape.eps, out })?;
        }
        Ok(x)
    }

    /// Moves the recurrent states over the first tokens of each row's last guesses, which were `guessed` in all.
    pub(crate) fn commit(&self, kept: &Runs, guessed: usize, cache: &[Kept], stream: &Stream) -> Result<()> {
        self.layers.iter().zip(cache).try_for_each(|(layer, memory)| match (&layer.mixing, memory) {
            (Mixing::Delta(layer), Kept::States { states, guesses }) => {
                layer.step(&guesses.slice_rows(0..guessed), kept, states, true, None, stream)
            }
            _ => Ok(()),
        })
    }

    /// Uploads what the layers share for rows of these lengths, which in decoding go on from a `past`.
    pub(crate) fn lay_out<'a>(
        &self,
        lengths: &[usize],
        past: Option<(&'a Placed, &'a [Kept])>,
        stream: &'a Stream,
        arena: &'a Arena,
    ) -> Result<Batch<'a>> {
        let from_zero =
            || column(stream, arena, &lengths.iter().flat_map(|&length| 0..length as u32).collect::<Vec<_>>());
        let positions = past.map_or_else(from_zero, |(placed, _)| Ok(placed.positions.clone()))?;
        let angles = self.angles.at(&positions, stream, arena)?;
        let mut batch = Batch { stream, arena, positions, angles, visibility: HashMap::new(), segments: None, past };
        if past.is_some_and(|(placed, _)| placed.phase != Phase::Prefill) {
            return Ok(batch);
        }
        for mixer in &self.config.layers[..self.layers.len()] {
            match *mixer {
                Mixer::Attention(window) if !batch.visibility.contains_key(&window) => {
                    let spans = Span::causal(lengths, window);
                    batch.visibility.insert(window, Visibility::new(stream, arena, &spans, spans.len())?);
                }
                Mixer::Delta(heads) if batch.segments.is_none() && past.is_none() => {
                    batch.segments = Some(Segments::new(stream, arena, lengths, heads.value_heads)?);
                }
                _ => {}
            }
        }
        Ok(batch)
    }
}
