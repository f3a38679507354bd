//! The drafter's tensors as views of one flat row, so that the optimizer and the reduction each take one call.

use std::ops::Range;

use dflash_kernels::ops::Convolution;
use dflash_kernels::{Dtype, Tensor};

use super::DrafterConfig;
use crate::Result;

/// Tensors start at multiples of this many elements, which is 256 bytes in bf16.
const ALIGNMENT: usize = 128;

/// DFlash2's convolutions of a sublayer's input and output.
pub(super) struct ConvTensors<M = Tensor, N = Tensor> {
    /// A row for each side and tap.
    pub(super) base: N,
    pub(super) projection: M,
}

/// DFlash2's selector.
pub(super) struct SelectorTensors<M = Tensor, N = Tensor> {
    pub(super) projection: M,
    /// The predecessors' and the successors'.
    pub(super) codebooks: [N; 2],
}

/// One layer's tensors, or their places: the matrices `M` of products, which are (out, in), and the others `N`.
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
    /// Around the attention, and around the MLP.
    pub(super) convs: [Option<ConvTensors<M, N>>; 2],
}

/// All the drafter's tensors, or their places: its weights, or just as well their gradients.
pub(super) struct Tensors<M = Tensor, N = Tensor> {
    pub(super) fc: M,
    pub(super) hidden_norm: N,
    pub(super) layers: Vec<LayerTensors<M, N>>,
    pub(super) norm: N,
    pub(super) selector: Option<SelectorTensors<M, N>>,
}

/// What a tensor is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    /// A factor of matrix products, which take it in their own precision.
    Matrix,
    /// Anything else, which is read in f32 on every device.
    Plain,
}

impl Role {
    /// That of a tensor of z-lab's layout.
    pub(super) fn of(name: &str) -> Self {
        if name.ends_with(".weight") && !name.ends_with("norm.weight") { Self::Matrix } else { Self::Plain }
    }
}

impl<T> Tensors<T, T> {
    /// Calls `make(role, elements, rows)` for each tensor in the order of the flat row, and returns its length too.
    fn lay_out(config: &DrafterConfig, mut make: impl FnMut(Role, Range<usize>, usize) -> T) -> (Self, usize) {
        use Role::{Matrix, Plain};
        let (shape, mut end) = (&config.shape, 0usize);
        let ((wide, narrow), hidden) = (shape.attention_widths(), shape.hidden);
        let mut next = |role, rows: usize, cols: usize| {
            let start = end;
            end = (start + rows * cols).next_multiple_of(ALIGNMENT);
            make(role, start..start + rows * cols, rows)
        };
        let (fc, hidden_norm) = (next(Matrix, hidden, config.feature_width()), next(Plain, 1, hidden));
        let layer = |_| LayerTensors {
            input_norm: next(Plain, 1, hidden),
            qkv: next(Matrix, wide + 2 * narrow, hidden),
            q_norm: next(Plain, 1, shape.head_dim),
            k_norm: next(Plain, 1, shape.head_dim),
            output: next(Matrix, hidden, wide),
            mlp_norm: next(Plain, 1, hidden),
            gate_up: next(Matrix, 2 * shape.intermediate, hidden),
            down: next(Matrix, hidden, shape.intermediate),
            convs: [config.dflash2; 2].map(|sizes| {
                let taps = 2 * Convolution::TAPS;
                let outputs = taps * hidden / sizes?.conv_group_size;
                Some(ConvTensors { base: next(Plain, taps, hidden), projection: next(Matrix, outputs, hidden) })
            }),
        };
        let layers = config.layer_types.iter().map(layer).collect();
        let norm = next(Plain, 1, hidden);
        let selector = config.dflash2.map(|sizes| SelectorTensors {
            projection: next(Matrix, sizes.selector_rank, hidden),
            codebooks: [(); 2].map(|()| next(Plain, shape.vocabulary, sizes.selector_rank)),
        });
        (Self { fc, hidden_norm, layers, norm, selector }, end)
    }
}

/// The length of the flat row, and where each layer starts in it.
pub(super) fn extent(config: &DrafterConfig) -> (usize, Vec<usize>) {
    let (places, length) = Tensors::<usize, usize>::lay_out(config, |_, elements, _| elements.start);
    (length, places.layers.iter().map(|layer| layer.input_norm).collect())
}

/// The parts of the flat row that hold no matrix, with their padding.
pub(super) fn plain_parts(config: &DrafterConfig) -> Vec<Range<usize>> {
    let mut parts = Vec::new();
    Tensors::<(), ()>::lay_out(config, |role, Range { start, end }, _| {
        parts.extend((role == Role::Plain).then_some(start..end.next_multiple_of(ALIGNMENT)));
    });
    parts
}

impl DrafterConfig {
    /// The names and shapes of its tensors.
    pub fn tensors(&self) -> Vec<(String, Vec<usize>)> {
        let flat = Tensor::phantom(1, extent(self).0, Dtype::F32);
        named(self, &flat).into_iter().map(|(name, shape, _)| (name, shape)).collect()
    }

    /// The number of its weights.
    pub fn parameters(&self) -> usize {
        self.tensors().iter().map(|(_, shape)| shape.iter().product::<usize>()).sum()
    }
}

impl Tensors {
    /// Views of the flat rows `matrices` and `plain`, each by its role.
    pub(super) fn over(config: &DrafterConfig, matrices: &Tensor, plain: &Tensor) -> Self {
        let view = |role, elements: Range<usize>, rows| {
            let flat = if role == Role::Matrix { matrices } else { plain }.slice_cols(elements);
            flat.reshape(rows, flat.cols() / rows)
        };
        Self::lay_out(config, view).0
    }

    /// The same, with something else for each matrix.
    pub(super) fn map_matrices<M>(self, mut map: impl FnMut(Tensor) -> Result<M>) -> Result<Tensors<M>> {
        let layer = |LayerTensors { input_norm, qkv, q_norm, k_norm, output, mlp_norm, gate_up, down, convs }| {
            let (qkv, output, gate_up, down) = (map(qkv)?, map(output)?, map(gate_up)?, map(down)?);
            let mut conv =
                |ConvTensors { base, projection }| map(projection).map(|projection| ConvTensors { base, projection });
            let [attention, mlp] = convs.map(|tensors| tensors.map(&mut conv).transpose());
            Ok(LayerTensors {
                input_norm,
                qkv,
                q_norm,
                k_norm,
                output,
                mlp_norm,
                gate_up,
                down,
                convs: [attention?, mlp?],
            })
        };
        let layers = self.layers.into_iter().map(layer).collect::<Result<_>>()?;
        let selector = self.selector.map(|SelectorTensors { projection, codebooks }| {
            map(projection).map(|projection| SelectorTensors { projection, codebooks })
        });
        let selector = selector.transpose()?;
        Ok(Tensors { fc: map(self.fc)?, hidden_norm: self.hidden_norm, layers, norm: self.norm, selector })
    }
}

/// The tensors of a flat row under the names, and in the shapes, of z-lab's layout.
pub(super) fn named(config: &DrafterConfig, flat: &Tensor) -> Vec<(String, Vec<usize>, Tensor)> {
    let Tensors { fc, hidden_norm, layers, norm, selector } = Tensors::over(config, flat, flat);
    let ((wide, narrow), width) = (config.shape.attention_widths(), config.shape.intermediate);
    let matrix = |name: String, tensor: Tensor| (name, vec![tensor.rows(), tensor.cols()], tensor);
    let weight = |name: &str, tensor: Tensor| {
        let (name, mut shape, tensor) = matrix(format!("{name}.weight"), tensor);
        shape.drain(..usize::from(Role::of(&name) == Role::Plain));
        (name, shape, tensor)
    };
    let mut all = vec![weight("fc", fc), weight("hidden_norm", hidden_norm), weight("norm", norm)];
    for (number, layer) in layers.into_iter().enumerate() {
        let tensors = [
            ("input_layernorm", layer.input_norm),
            ("post_attention_layernorm", layer.mlp_norm),
            ("self_attn.q_proj", layer.qkv.slice_rows(0..wide)),
            ("self_attn.k_proj", layer.qkv.slice_rows(wide..wide + narrow)),
            ("self_attn.v_proj", layer.qkv.slice_rows(wide + narrow..wide + 2 * narrow)),
            ("self_attn.o_proj", layer.output),
            ("self_attn.q_norm", layer.q_norm),
            ("self_attn.k_norm", layer.k_norm),
            ("mlp.gate_proj", layer.gate_up.slice_rows(0..width)),
            ("mlp.up_proj", layer.gate_up.slice_rows(width..2 * width)),
            ("mlp.down_proj", layer.down),
        ];
        all.extend(tensors.map(|(name, tensor)| weight(&format!("layers.{number}.{name}"), tensor)));
        for (around, ConvTensors { base, projection }) in
            ["attention", "mlp"].into_iter().zip(layer.convs.into_iter().flatten())
        {
            let prefix = format!("layers.{number}.{around}_conv");
            all.push((format!("{prefix}.base_kernel"), vec![2, Convolution::TAPS, base.cols()], base));
            all.push(weight(&format!("{prefix}.kernel_projection"), projection));
        }
    }
    if let Some(SelectorTensors { projection, codebooks }) = selector {
        all.push(weight("candidate_selector.hidden_projection", projection));
        let books = ["predecessor", "successor"].into_iter().zip(codebooks);
        all.extend(books.map(|(whose, tensor)| matrix(format!("candidate_selector.{whose}_codebook"), tensor)));
    }
    all
}
