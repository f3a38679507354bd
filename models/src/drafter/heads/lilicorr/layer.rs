//! A pre-norm layer over a lattice's candidates, and the parts that it is made of.

use dflash_kernels::ops::{Add, BiasSilu, Lattice, LatticeAttention, RmsNorm, RmsNormBackward, SumRows};
use dflash_kernels::{Dtype, Tensor};

use super::Lilicorr;
use crate::Result;
use crate::drafter::heads::HeadInput;
use crate::drafter::parameters::{Gradients, Init, MatrixId, ParameterTable, PlainId};

pub(super) const PREFIX: &str = "lilicorr.";

/// A linear layer with a bias.
#[derive(Clone, Copy)]
pub(super) struct Linear {
    pub(super) weight: MatrixId,
    pub(super) bias: PlainId,
}

/// An RMS norm.
#[derive(Clone, Copy)]
pub(super) struct Norm {
    weight: PlainId,
    eps: f32,
}

pub(super) struct Layer {
    attention_norm: Norm,
    qkv: Linear,
    output: Linear,
    mlp_norm: Norm,
    up: Linear,
    down: Linear,
}

/// What a layer leaves for its backward pass.
pub(super) struct Saved {
    /// The residual stream before attention, and before the MLP.
    inputs: [Tensor; 2],
    normed: [Tensor; 2],
    qkv: Tensor,
    probabilities: Tensor,
    attended: Tensor,
    /// Before SiLU, and after.
    inner: [Tensor; 2],
}

/// What the attention of all layers shares.
#[derive(Clone, Copy)]
pub(super) struct Attention<'a> {
    pub(super) lattice: Lattice<'a>,
    /// By the distance between two slots, and within one.
    pub(super) biases: [PlainId; 2],
}

pub(super) fn zeros(table: &mut ParameterTable, name: &str, shape: Vec<usize>) -> PlainId {
    table.plain(format!("{PREFIX}{name}"), shape, Init::Constant(0.0))
}

impl Linear {
    pub(super) fn declare(table: &mut ParameterTable, module: &str, inputs: usize, outputs: usize) -> Self {
        let weight = table.linear(PREFIX, &[(module, outputs)], inputs, Init::Normal);
        Self { weight, bias: zeros(table, &format!("{module}.bias"), vec![outputs]) }
    }

    /// Without the bias.
    fn product(
        self,
        x: &Tensor,
        add: Option<&Tensor>,
        HeadInput { weights, work, .. }: HeadInput<'_>,
    ) -> Result<Tensor> {
        let out = work.take(x.rows(), weights[self.weight].outputs())?;
        work.linear(x, &weights[self.weight], add, &out).map(|()| out)
    }

    pub(super) fn forward(self, x: &Tensor, add: Option<&Tensor>, input: HeadInput<'_>) -> Result<Tensor> {
        let out = self.product(x, add, input)?;
        input.work.run(Add { x: &input.weights[self.bias], out: &out }).map(|()| out)
    }

    /// Its product, and SiLU of its output.
    pub(super) fn with_silu(self, x: &Tensor, input: HeadInput<'_>) -> Result<[Tensor; 2]> {
        let product = self.product(x, None, input)?;
        let out = input.work.take_like(&product)?;
        input.work.run(BiasSilu::forward(&product, &input.weights[self.bias], &out)).map(|()| [product, out])
    }

    /// Adds to its gradients, and writes `add` plus that of `x` to `d_x`, which may be `x`.
    pub(super) fn backward(
        self,
        [d_out, x, d_x]: [&Tensor; 3],
        add: Option<&Tensor>,
        input: HeadInput<'_>,
        gradients: &Gradients,
    ) -> Result<()> {
        input.work.run(SumRows::new(d_out, 1, &gradients[self.bias]))?;
        input.work.linear_backward(d_out, x, input.weights.with_gradient(self.weight, gradients), add, d_x)
    }

    /// The backward pass of [`Linear::with_silu`], whose second tensor now holds its gradient. It replaces `x` by its own.
    pub(super) fn silu_backward(
        self,
        [product, d_out]: &[Tensor; 2],
        x: &Tensor,
        input: HeadInput<'_>,
        gradients: &Gradients,
    ) -> Result<()> {
        input.work.run(BiasSilu::backward(product, &input.weights[self.bias], d_out))?;
        self.backward([d_out, x, x], None, input, gradients)
    }
}

impl Norm {
    pub(super) fn declare(table: &mut ParameterTable, module: &str, width: usize, eps: f32) -> Self {
        Self { weight: table.norm(PREFIX, module, width), eps }
    }

    pub(super) fn forward(self, x: &Tensor, HeadInput { weights, work, .. }: HeadInput<'_>) -> Result<Tensor> {
        let out = work.take_like(x)?;
        work.run(RmsNorm { x, weight: &weights[self.weight], eps: self.eps, out: &out }).map(|()| out)
    }

    pub(super) fn backward(
        self,
        [d_out, x, d_x]: [&Tensor; 3],
        accumulate: bool,
        input: HeadInput<'_>,
        gradients: &Gradients,
    ) -> Result<()> {
        let weight = &input.weights[self.weight];
        let d_weight = &gradients[self.weight];
        input.work.run(RmsNormBackward { x, weight, eps: self.eps, d_out, d_x, accumulate, d_weight })
    }
}

impl Attention<'_> {
    /// Hands `run` the operation on these queries, keys and values, probabilities and output, with working memory.
    fn with(
        self,
        [qkv, probabilities, out]: [&Tensor; 3],
        input: HeadInput<'_>,
        run: impl FnOnce(LatticeAttention<'_>) -> Result<()>,
    ) -> Result<()> {
        input.work.scope(|| {
            let scores = &input.work.take_as(probabilities.rows(), probabilities.cols(), Dtype::F32)?;
            let biases = self.biases.map(|id| &input.weights[id]);
            run(LatticeAttention::new(self.lattice, qkv, biases, [scores, probabilities], out))
        })
    }
}

impl Layer {
    pub(super) fn declare(table: &mut ParameterTable, number: usize, sizes: Lilicorr, eps: f32) -> Self {
        let width = sizes.width;
        let name = |module: &str| format!("layers.{number}.{module}");
        // As wide a spread as Xavier's, which PyTorch's attention starts with.
        let init = Init::Noise((2.0 * width as f32).sqrt().recip());
        Self {
            attention_norm: Norm::declare(table, &name("attn_norm"), width, eps),
            qkv: Linear {
                weight: table.matrix(format!("{PREFIX}{}", name("attn.in_proj_weight")), [3 * width, width], init),
                bias: zeros(table, &name("attn.in_proj_bias"), vec![3 * width]),
            },
            output: Linear::declare(table, &name("attn.out_proj"), width, width),
            mlp_norm: Norm::declare(table, &name("mlp_norm"), width, eps),
            up: Linear::declare(table, &name("mlp.up_proj"), width, sizes.mlp_width()),
            down: Linear::declare(table, &name("mlp.down_proj"), sizes.mlp_width(), width),
        }
    }

    pub(super) fn forward(&self, x: Tensor, attention: Attention<'_>, input: HeadInput<'_>) -> Result<(Tensor, Saved)> {
        let work = input.work;
        let normed = self.attention_norm.forward(&x, input)?;
        let qkv = self.qkv.forward(&normed, None, input)?;
        let (rows, cols) = LatticeAttention::square_shape(attention.lattice, input.weights[attention.biases[0]].rows());
        let probabilities = work.take(rows, cols)?;
        let attended = work.take_like(&x)?;
        attention.with([&qkv, &probabilities, &attended], input, |op| work.run(op))?;
        let middle = self.output.forward(&attended, Some(&x), input)?;
        let normed = [normed, self.mlp_norm.forward(&middle, input)?];
        let inner = self.up.with_silu(&normed[1], input)?;
        let out = self.down.forward(&inner[1], Some(&middle), input)?;
        Ok((out, Saved { inputs: [x, middle], normed, qkv, probabilities, attended, inner }))
    }

    /// Turns `d_x` from the gradient of its output into that of its input. Each saved tensor makes room for its own.
    pub(super) fn backward(
        &self,
        saved: &Saved,
        d_x: &Tensor,
        attention: Attention<'_>,
        input: HeadInput<'_>,
        gradients: &Gradients,
    ) -> Result<()> {
        let Saved { inputs, normed, qkv, probabilities, attended, inner } = saved;
        let work = input.work;
        self.down.backward([d_x, &inner[1], &inner[1]], None, input, gradients)?;
        self.up.silu_backward(inner, &normed[1], input, gradients)?;
        self.mlp_norm.backward([&normed[1], &inputs[1], d_x], true, input, gradients)?;
        self.output.backward([d_x, attended, attended], None, input, gradients)?;
        work.scope(|| {
            let d_qkv = &work.take_like(qkv)?;
            let d_biases = attention.biases.map(|id| &gradients[id]);
            attention.with([qkv, probabilities, attended], input, |op| work.run(op.backward(d_qkv, d_biases)))?;
            self.qkv.backward([d_qkv, &normed[0], &normed[0]], None, input, gradients)
        })?;
        self.attention_norm.backward([&normed[0], &inputs[0], d_x], true, input, gradients)
    }
}
