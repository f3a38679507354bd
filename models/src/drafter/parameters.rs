//! The drafter's tensors as views of one flat row, so that the optimizer and the reduction each take one call.

use std::ops::Range;

use dflash_kernels::ops::Fill;
use dflash_kernels::{Dtype, Stream, Tensor};

use super::DrafterConfig;
use crate::{Checkpoint, Result, Source, seed_for};

/// Tensors start at multiples of this many elements, which is 256 bytes in bf16.
const ALIGNMENT: usize = 128;

/// Where the first weights come from.
#[derive(Clone)]
pub enum Start {
    /// Seeded noise.
    Random(u64),
    /// A stored drafter.
    From(Source),
}

/// One layer's tensors, or their places: matrices `M`, which are (out, in), and norms `N`.
pub(super) struct LayerTensors<M = Tensor, N = Tensor> {
    pub(super) input_norm: N,
    /// `q_proj`, `k_proj` and `v_proj`, one below the other.
    pub(super) qkv: M,
    pub(super) q_norm: N,
    pub(super) k_norm: N,
    pub(super) output: M,
    pub(super) mlp_norm: N,
    /// `gate_proj` above `up_proj`.
    pub(super) gate_up: M,
    pub(super) down: M,
}

/// All the drafter's tensors, or their places: its weights, or just as well their gradients.
pub(super) struct Tensors<M = Tensor, N = Tensor> {
    pub(super) fc: M,
    pub(super) hidden_norm: N,
    pub(super) layers: Vec<LayerTensors<M, N>>,
    pub(super) norm: N,
}

impl<T> Tensors<T, T> {
    /// Calls `make(elements, rows)` for each tensor in the order of the flat row, and returns that row's length too.
    fn lay_out(config: &DrafterConfig, make: impl Fn(Range<usize>, usize) -> T) -> (Self, usize) {
        let (shape, mut end) = (&config.shape, 0usize);
        let ((wide, narrow), hidden) = (shape.attention_widths(), shape.hidden);
        let mut next = |rows: usize, cols: usize| {
            let start = end;
            end = (start + rows * cols).next_multiple_of(ALIGNMENT);
            make(start..start + rows * cols, rows)
        };
        let (fc, hidden_norm) = (next(hidden, config.taps.len() * hidden), next(1, hidden));
        let layer = |_| LayerTensors {
            input_norm: next(1, hidden),
            qkv: next(wide + 2 * narrow, hidden),
            q_norm: next(1, shape.head_dim),
            k_norm: next(1, shape.head_dim),
            output: next(hidden, wide),
            mlp_norm: next(1, hidden),
            gate_up: next(2 * shape.intermediate, hidden),
            down: next(hidden, shape.intermediate),
        };
        let layers = config.layer_types.iter().map(layer).collect();
        let norm = next(1, hidden);
        (Self { fc, hidden_norm, layers, norm }, end)
    }
}

/// The length of the flat row, and where each layer starts in it.
pub(super) fn extent(config: &DrafterConfig) -> (usize, Vec<usize>) {
    let (places, length) = Tensors::<usize, usize>::lay_out(config, |elements, _| elements.start);
    (length, places.layers.iter().map(|layer| layer.input_norm).collect())
}

impl DrafterConfig {
    /// The names and shapes of its tensors.
    pub fn tensors(&self) -> Vec<(String, Vec<usize>)> {
        let flat = Tensor::phantom(1, extent(self).0, Dtype::F32);
        Tensors::over(self, &flat, &flat).named(self).into_iter().map(|(name, shape, _)| (name, shape)).collect()
    }

    /// The number of its weights.
    pub fn parameters(&self) -> usize {
        self.tensors().iter().map(|(_, shape)| shape.iter().product::<usize>()).sum()
    }
}

impl Tensors {
    /// Views of the flat row `matrices`, and for the norms, which are f32 on every device, of `norms`.
    pub(super) fn over(config: &DrafterConfig, matrices: &Tensor, norms: &Tensor) -> Self {
        let view = |elements: Range<usize>, rows| {
            let flat = if rows == 1 { norms } else { matrices }.slice_cols(elements);
            flat.reshape(rows, flat.cols() / rows)
        };
        Self::lay_out(config, view).0
    }

    /// The same norms, with something else for each matrix.
    pub(super) fn map_matrices<M>(self, mut map: impl FnMut(Tensor) -> Result<M>) -> Result<Tensors<M>> {
        let layer = |LayerTensors { input_norm, qkv, q_norm, k_norm, output, mlp_norm, gate_up, down }| {
            let (qkv, output, gate_up, down) = (map(qkv)?, map(output)?, map(gate_up)?, map(down)?);
            Ok(LayerTensors { input_norm, qkv, q_norm, k_norm, output, mlp_norm, gate_up, down })
        };
        let layers = self.layers.into_iter().map(layer).collect::<Result<_>>()?;
        Ok(Tensors { fc: map(self.fc)?, hidden_norm: self.hidden_norm, layers, norm: self.norm })
    }

    /// The tensors under the names, and in the shapes, of z-lab's layout.
    pub(super) fn named(&self, config: &DrafterConfig) -> Vec<(String, Vec<usize>, Tensor)> {
        let ((wide, narrow), width) = (config.shape.attention_widths(), config.shape.intermediate);
        let mut all: Vec<_> = [("fc", &self.fc), ("hidden_norm", &self.hidden_norm), ("norm", &self.norm)]
            .map(|(name, tensor)| (name.to_owned(), tensor.clone()))
            .into();
        for (number, layer) in self.layers.iter().enumerate() {
            let tensors = [
                ("input_layernorm", layer.input_norm.clone()),
                ("post_attention_layernorm", layer.mlp_norm.clone()),
                ("self_attn.q_proj", layer.qkv.slice_rows(0..wide)),
                ("self_attn.k_proj", layer.qkv.slice_rows(wide..wide + narrow)),
                ("self_attn.v_proj", layer.qkv.slice_rows(wide + narrow..wide + 2 * narrow)),
                ("self_attn.o_proj", layer.output.clone()),
                ("self_attn.q_norm", layer.q_norm.clone()),
                ("self_attn.k_norm", layer.k_norm.clone()),
                ("mlp.gate_proj", layer.gate_up.slice_rows(0..width)),
                ("mlp.up_proj", layer.gate_up.slice_rows(width..2 * width)),
                ("mlp.down_proj", layer.down.clone()),
            ];
            all.extend(tensors.map(|(name, tensor)| (format!("layers.{number}.{name}"), tensor)));
        }
        let stored = |(name, tensor): (String, Tensor)| {
            let shape = if name.ends_with("norm") { vec![tensor.cols()] } else { vec![tensor.rows(), tensor.cols()] };
            (format!("{name}.weight"), shape, tensor)
        };
        all.into_iter().map(stored).collect()
    }

    /// Gives f32 tensors their first values.
    pub(super) fn initialise(&self, config: &DrafterConfig, start: &Start, stream: &Stream) -> Result<()> {
        let named = self.named(config);
        let source = match start {
            Start::From(_) if stream.is_rehearsal() => return Ok(()),
            Start::From(source) => source,
            Start::Random(seed) => {
                return Ok(named.iter().try_for_each(|(name, shape, tensor)| match shape.len() {
                    1 => stream.run(Fill::constant(tensor, 1.0)),
                    _ => stream.run(Fill::normal(tensor, seed_for(&format!("drafter {name}"), *seed), 0.02)),
                })?);
            }
        };
        let checkpoint = Checkpoint::open(source)?;
        let is_known =
            |name: &str| named.iter().any(|(known, ..)| known == name) || super::layouts::BORROWED.contains(&name);
        if let Some(name) = checkpoint.names().filter(|name| !is_known(name)).min() {
            return Err(
                source.missing(format!("the tensor {name} is no part of the drafter that its config.json describes"))
            );
        }
        for (name, shape, tensor) in &named {
            let values = checkpoint.read(name, shape)?;
            if !values.iter().all(|value| value.is_finite()) {
                return Err(source.missing(format!("the tensor {name} holds values that are not finite")));
            }
            stream.write(tensor, &values)?;
            stream.pace()?;
        }
        Ok(())
    }
}
