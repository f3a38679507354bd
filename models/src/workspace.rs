//! A stream with its working memory, and the three products of a linear layer in either precision.

use dflash_kernels::ops::{
    Fp8, Gather, Matmul, Quantise, QuantiseBoth, Quantised, RmsNorm, RmsNormQuantise, Scale, ScaledMatmul, SwiGlu,
    SwiGluQuantise,
};
use dflash_kernels::{Arena, Dtype, Element, Op, Stream, Tensor};

use crate::weights::Matrix;
use crate::{Precision, Result};

/// A linear layer's input. One that is yet to be computed is in FP8 quantised by the kernel that computes it.
#[derive(Clone, Copy)]
pub(crate) enum Input<'a> {
    Ready(&'a Tensor),
    /// Ready, and in FP8 too.
    Quantised(&'a Tensor, &'a Quantised),
    RmsNorm(RmsNorm<'a>),
    SwiGlu(SwiGlu<'a>),
}

impl<'a> Input<'a> {
    /// A tensor with what [`Workspace::compute_for`] returned for it.
    pub(crate) fn computed(x: &'a Tensor, quantised: Option<&'a Quantised>) -> Self {
        quantised.map_or(Self::Ready(x), |quantised| Self::Quantised(x, quantised))
    }

    /// Where it is, or will be.
    pub(crate) fn tensor(&self) -> &'a Tensor {
        match *self {
            Self::Ready(out)
            | Self::Quantised(out, _)
            | Self::RmsNorm(RmsNorm { out, .. })
            | Self::SwiGlu(SwiGlu { out, .. }) => out,
        }
    }
}

/// Where model code runs its operations and takes its tensors.
#[derive(Clone, Copy)]
pub(crate) struct Workspace<'a> {
    pub(crate) stream: &'a Stream,
    pub(crate) arena: &'a Arena,
}

impl Workspace<'_> {
    pub(crate) fn run(self, op: impl Op) -> Result<()> {
        Ok(self.stream.run(op)?)
    }

    /// A matrix of the device's activation type.
    pub(crate) fn take(self, rows: usize, cols: usize) -> Result<Tensor> {
        Ok(self.arena.take(rows, cols)?)
    }

    pub(crate) fn take_as(self, rows: usize, cols: usize, dtype: Dtype) -> Result<Tensor> {
        Ok(self.arena.take_as(rows, cols, dtype)?)
    }

    pub(crate) fn take_like(self, other: &Tensor) -> Result<Tensor> {
        self.take_as(other.rows(), other.cols(), other.dtype())
    }

    /// Runs `work`, then frees the tensors that it took.
    pub(crate) fn scope<T>(self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.arena.scope(work)
    }

    /// Uploads a column.
    pub(crate) fn column<T: Element>(self, values: &[T]) -> Result<Tensor> {
        let tensor = self.take_as(values.len(), 1, T::DTYPE)?;
        self.stream.write(&tensor, values)?;
        Ok(tensor)
    }

    /// The rows at `indices`, or with none all rows as they are.
    pub(crate) fn gather<'t>(self, table: &Tensor, indices: impl Into<Option<&'t Tensor>>) -> Result<Tensor> {
        let Some(indices) = indices.into() else { return Ok(table.clone()) };
        let out = self.take(indices.rows(), table.cols())?;
        self.run(Gather { table, indices, out: &out }).map(|()| out)
    }

    /// `x *= factor`.
    pub(crate) fn scale(self, x: &Tensor, factor: f32) -> Result<()> {
        if factor == 1.0 { Ok(()) } else { self.run(Scale::new(x, factor)) }
    }

    /// `out = x weightᵀ + add`.
    pub(crate) fn linear(self, x: &Tensor, weight: &Matrix, add: Option<&Tensor>, out: &Tensor) -> Result<()> {
        self.fused_linear(Input::Ready(x), true, weight, add, out)
    }

    /// The same for any [`Input`]. Unless it `saves`, the input's own tensor may be left unwritten.
    pub(crate) fn fused_linear(
        self,
        x: Input<'_>,
        saves: bool,
        weight: &Matrix,
        add: Option<&Tensor>,
        out: &Tensor,
    ) -> Result<()> {
        self.scope(|| match weight {
            Matrix::Native(weight, scale) => {
                self.compute(x)?;
                self.native(Matmul::linear(x.tensor(), weight, out).scaled(*scale), add)
            }
            Matrix::Fp8 { rows, .. } => self.fp8(&self.compute_quantised(x, saves)?, rows, true, add, out),
        })
    }

    /// Writes an input's own tensor, and returns it in FP8 too if the product that takes it is.
    pub(crate) fn compute_for(self, x: Input<'_>, precision: Precision) -> Result<Option<Quantised>> {
        match precision {
            Precision::Native => self.compute(x).map(|()| None),
            Precision::Fp8 => self.compute_quantised(x, true).map(Some),
        }
    }

    fn compute(self, x: Input<'_>) -> Result<()> {
        match x {
            Input::Ready(_) | Input::Quantised(..) => Ok(()),
            Input::RmsNorm(op) => self.run(op),
            Input::SwiGlu(op) => self.run(op),
        }
    }

    fn compute_quantised(self, x: Input<'_>, saves: bool) -> Result<Quantised> {
        let room = || self.fp8_room(x.tensor(), false, Fp8::E4m3);
        match x {
            Input::Quantised(_, quantised) => Ok(quantised.clone()),
            Input::Ready(x) => self.quantise(x, false, Fp8::E4m3),
            Input::RmsNorm(op) => room().and_then(|out| self.run(RmsNormQuantise::new(op, saves, &out)).map(|()| out)),
            Input::SwiGlu(op) => room().and_then(|out| self.run(SwiGluQuantise::new(op, saves, &out)).map(|()| out)),
        }
    }

    /// `d_x = d_out weight + add`. In FP8, `d_out` is quantised to `format`.
    pub(crate) fn input_gradient(
        self,
        d_out: &Tensor,
        format: Fp8,
        weight: &Matrix,
        add: Option<&Tensor>,
        d_x: &Tensor,
    ) -> Result<()> {
        self.scope(|| match weight {
            Matrix::Native(weight, scale) => {
                self.native(Matmul::input_gradient(d_out, weight, d_x).scaled(*scale), add)
            }
            Matrix::Fp8 { .. } => {
                self.quantised_input_gradient(&self.quantise(d_out, false, format)?, weight, add, d_x)
            }
        })
    }

    /// The same for a `d_out` and a weight that are both in FP8 already.
    pub(crate) fn quantised_input_gradient(
        self,
        d_out: &Quantised,
        weight: &Matrix,
        add: Option<&Tensor>,
        d_x: &Tensor,
    ) -> Result<()> {
        let Matrix::Fp8 { columns: Some(columns), .. } = weight else {
            unreachable!("a matrix that gradients pass through is loaded with its transpose")
        };
        self.fp8(d_out, columns, false, add, d_x)
    }

    /// `d_weight += d_outᵀ x`, in the precision of `weight`. The sum runs over tokens, so both scales are per channel.
    pub(crate) fn weight_gradient(self, d_out: &Tensor, x: &Tensor, weight: &Matrix, d_weight: &Tensor) -> Result<()> {
        self.scope(|| match weight {
            Matrix::Native(..) => self.native(Matmul::weight_gradient(d_out, x, d_weight), None),
            Matrix::Fp8 { .. } => {
                let d_out = self.quantise(d_out, true, Fp8::E4m3)?;
                let x = self.quantise(x, true, Fp8::E4m3)?;
                self.fp8(&d_out, &x, false, Some(d_weight), d_weight)
            }
        })
    }

    /// Both gradients of a linear layer: `d_weight += d_outᵀ x`, then `d_x = d_out weight + add`. `d_x` may be `x`.
    pub(crate) fn linear_backward(
        self,
        d_out: &Tensor,
        x: &Tensor,
        (weight, d_weight): (&Matrix, &Tensor),
        add: Option<&Tensor>,
        d_x: &Tensor,
    ) -> Result<()> {
        if weight.precision() == Precision::Native {
            self.weight_gradient(d_out, x, weight, d_weight)?;
            return self.input_gradient(d_out, Fp8::E4m3, weight, add, d_x);
        }
        self.scope(|| {
            let rows = &self.fp8_room(d_out, false, Fp8::E4m3)?;
            self.scope(|| {
                let columns = &self.fp8_room(d_out, true, Fp8::E4m3)?;
                self.run(QuantiseBoth::new(d_out, rows, columns))?;
                self.fp8(columns, &self.quantise(x, true, Fp8::E4m3)?, false, Some(d_weight), d_weight)
            })?;
            self.quantised_input_gradient(rows, weight, add, d_x)
        })
    }

    fn native<'t>(self, product: Matmul<'t>, add: Option<&'t Tensor>) -> Result<()> {
        self.run(add.map_or(product, |term| product.plus(term)))
    }

    pub(crate) fn fp8_room(self, x: &Tensor, transpose: bool, format: Fp8) -> Result<Quantised> {
        Quantised::room(x, transpose, format, self.stream, |rows, cols, dtype| self.take_as(rows, cols, dtype))
    }

    fn quantise(self, x: &Tensor, transpose: bool, format: Fp8) -> Result<Quantised> {
        let out = self.fp8_room(x, transpose, format)?;
        self.run(Quantise { x, transpose, out: &out }).map(|()| out)
    }

    fn fp8(self, a: &Quantised, b: &Quantised, fast: bool, add: Option<&Tensor>, out: &Tensor) -> Result<()> {
        let spare = add.map(|_| self.take(out.rows(), out.cols())).transpose()?;
        self.run(ScaledMatmul { a, b, fast, add: add.zip(spare.as_ref()), out })
    }
}
