//! The weight of a linear layer in either precision, with its three products.

use std::ops::Range;

use dflash_kernels::ops::{Fp8, Maker, Matmul, Quantise, QuantiseMade, Quantised, ScaledMatmul};
use dflash_kernels::{Arena, Stream, Tensor};

use crate::Result;

/// What a model's matrix products compute in. Attention, norms and the residual stream are not affected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    /// The device's activation type.
    Native,
    /// 8-bit floats, with a scale for each token and each channel. A CPU imitates the rounding.
    Fp8,
}

/// An (out, in) matrix.
#[derive(Clone)]
pub(crate) enum Matrix {
    Native(Tensor),
    Fp8 {
        /// With a scale per output.
        rows: Quantised,
        /// The transpose, with a scale per input. Only a matrix that gradients pass through has it.
        columns: Option<Quantised>,
    },
}

impl Matrix {
    /// An FP8 matrix that [`Matrix::refresh`] has yet to fill.
    pub(crate) fn fp8_like(source: &Tensor, stream: &Stream) -> Result<Self> {
        let room = |transpose| {
            Quantised::room(source, transpose, Fp8::E4m3, stream, |rows, cols, dtype| stream.alloc(rows, cols, dtype))
        };
        Ok(Self::Fp8 { rows: room(false)?, columns: Some(room(true)?) })
    }

    /// Rounds an FP8 matrix anew from `x`.
    pub(crate) fn refresh(&self, x: &Tensor, stream: &Stream) -> Result<()> {
        let Self::Fp8 { rows, columns } = self else { return Ok(()) };
        stream.run(Quantise { x, transpose: false, out: rows })?;
        Ok(columns.iter().try_for_each(|out| stream.run(Quantise { x, transpose: true, out }))?)
    }

    pub(crate) fn outputs(&self) -> usize {
        match self {
            Self::Native(weight) => weight.rows(),
            Self::Fp8 { rows, .. } => rows.values.rows(),
        }
    }

    /// The part that makes a range of the outputs.
    pub(crate) fn slice(&self, outputs: Range<usize>) -> Self {
        match self {
            Self::Native(weight) => Self::Native(weight.slice_rows(outputs)),
            Self::Fp8 { rows, columns } => Self::Fp8 {
                rows: rows.slice_rows(outputs.clone()),
                columns: columns.as_ref().map(|columns| columns.slice_cols(outputs)),
            },
        }
    }
}

/// Runs the products of [`Matrix`]es, with the working memory that rounding their other factor takes.
#[derive(Clone, Copy)]
pub(crate) struct Products<'a> {
    pub(crate) stream: &'a Stream,
    pub(crate) arena: &'a Arena,
}

impl Products<'_> {
    /// `out = x weightᵀ + add`.
    pub(crate) fn linear(self, x: &Tensor, weight: &Matrix, add: Option<&Tensor>, out: &Tensor) -> Result<()> {
        self.arena.scope(|| match weight {
            Matrix::Native(weight) => self.native(Matmul::linear(x, weight, out), add),
            Matrix::Fp8 { rows, .. } => self.scaled(&self.rounded(x, false, Fp8::E4m3)?, rows, true, add, out),
        })
    }

    /// The same for an `x` that is yet to be made. In FP8 it is rounded as it is made, and only written if it `keeps`.
    pub(crate) fn linear_of(
        self,
        maker: Maker<'_>,
        keeps: bool,
        weight: &Matrix,
        add: Option<&Tensor>,
        out: &Tensor,
    ) -> Result<()> {
        let Matrix::Fp8 { rows, .. } = weight else {
            self.stream.run(maker)?;
            return self.linear(maker.out(), weight, add, out);
        };
        self.arena.scope(|| {
            let x = &self.room(maker.out(), false, Fp8::E4m3)?;
            self.stream.run(QuantiseMade { maker, keeps, out: x })?;
            self.scaled(x, rows, true, add, out)
        })
    }

    /// `d_x = d_out weight + add`. In FP8, `d_out` is rounded to `format`.
    pub(crate) fn input_gradient(
        self,
        d_out: &Tensor,
        format: Fp8,
        weight: &Matrix,
        add: Option<&Tensor>,
        d_x: &Tensor,
    ) -> Result<()> {
        self.arena.scope(|| match weight {
            Matrix::Native(weight) => self.native(Matmul::input_gradient(d_out, weight, d_x), add),
            Matrix::Fp8 { columns, .. } => {
                let columns =
                    columns.as_ref().expect("a matrix that gradients pass through is loaded with its transpose");
                self.scaled(&self.rounded(d_out, false, format)?, columns, false, add, d_x)
            }
        })
    }

    /// `d_weight += d_outᵀ x`, in the precision of `weight`. The sum runs over tokens, so both scales are per channel.
    pub(crate) fn weight_gradient(self, d_out: &Tensor, x: &Tensor, weight: &Matrix, d_weight: &Tensor) -> Result<()> {
        self.arena.scope(|| match weight {
            Matrix::Native(_) => self.native(Matmul::weight_gradient(d_out, x, d_weight), None),
            Matrix::Fp8 { .. } => {
                let (a, b) = (self.rounded(d_out, true, Fp8::E4m3)?, self.rounded(x, true, Fp8::E4m3)?);
                self.scaled(&a, &b, false, Some(d_weight), d_weight)
            }
        })
    }

    /// Both gradients of a linear layer: `d_weight += d_outᵀ x`, then `d_x = d_out weight + add`. `d_x` may be `x`.
    pub(crate) fn backward(
        self,
        d_out: &Tensor,
        x: &Tensor,
        (weight, d_weight): (&Matrix, &Tensor),
        add: Option<&Tensor>,
        d_x: &Tensor,
    ) -> Result<()> {
        self.weight_gradient(d_out, x, weight, d_weight)?;
        self.input_gradient(d_out, Fp8::E4m3, weight, add, d_x)
    }

    fn native<'t>(self, product: Matmul<'t>, add: Option<&'t Tensor>) -> Result<()> {
        Ok(self.stream.run(add.map_or(product, |term| product.plus(term)))?)
    }

    fn room(self, x: &Tensor, transpose: bool, format: Fp8) -> Result<Quantised> {
        Ok(Quantised::room(x, transpose, format, self.stream, |rows, cols, dtype| {
            self.arena.take_as(rows, cols, dtype)
        })?)
    }

    fn rounded(self, x: &Tensor, transpose: bool, format: Fp8) -> Result<Quantised> {
        let out = self.room(x, transpose, format)?;
        self.stream.run(Quantise { x, transpose, out: &out })?;
        Ok(out)
    }

    fn scaled(self, a: &Quantised, b: &Quantised, fast: bool, add: Option<&Tensor>, out: &Tensor) -> Result<()> {
        let spare = add.map(|_| self.arena.take(out.rows(), out.cols())).transpose()?;
        Ok(self.stream.run(ScaledMatmul { a, b, fast, add: add.zip(spare.as_ref()), out })?)
    }
}
