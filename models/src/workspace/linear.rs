//! The three products of a linear layer in either precision, and the inputs that they take.
//!
//! Every factor in E4M3 with a row per token or a row per channel of a weight is bounded, so its sums may be in FP16.
//! GPUs other than Hopper sum in f32, and leave that out of all but a plain quantisation by rows.

use dflash_kernels::Tensor;
use dflash_kernels::ops::{
    BoundRows, BoundedMatmul, Fp8, GatedNorm, GatedNormQuantise, Matmul, Quantise, QuantiseBounded, QuantiseWeighted,
    Quantised, RmsNorm, RmsNormQuantise, ScaledMatmul, SwiGlu, SwiGluQuantise, TransposeFp8, UnscaledMatmul,
};

use super::{Output, Workspace};
use crate::weights::Matrix;
use crate::{Precision, Result};

/// A transposed factor has a column per token. Its rows start at multiples of this many bytes, or its transposition
/// would take half as long again, and its product up to a fifth.
const CACHE_LINE: usize = 128;

/// A linear layer's input. One that is yet to be computed is in FP8 quantised by the kernel that computes it.
#[derive(Clone, Copy)]
pub(crate) enum Input<'a> {
    Ready(&'a Tensor),
    /// Ready, and in FP8 too.
    Quantised(&'a Tensor, &'a Quantised),
    /// In FP8 alone, for a product in FP8.
    Rounded(&'a Quantised),
    RmsNorm(RmsNorm<'a>),
    SwiGlu(SwiGlu<'a>),
    GatedNorm(GatedNorm<'a>),
}

/// An input that [`Workspace::keep`] has computed, in the form that its products take.
pub(crate) enum Computed {
    Native(Tensor),
    Fp8(Quantised),
}

impl Computed {
    pub(crate) fn input(&self) -> Input<'_> {
        match self {
            Self::Native(x) => Input::Ready(x),
            Self::Fp8(x) => Input::Rounded(x),
        }
    }
}

impl<'a> From<&'a Tensor> for Input<'a> {
    fn from(x: &'a Tensor) -> Self {
        Self::Ready(x)
    }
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
            | Self::Rounded(Quantised { values: out, .. })
            | Self::SwiGlu(SwiGlu { out, .. })
            | Self::GatedNorm(GatedNorm { x: out, .. }) => out,
        }
    }
}

impl Workspace<'_> {
    /// `out = x weightᵀ + add`.
    pub(crate) fn linear(
        self,
        x: &Tensor,
        weight: &Matrix,
        add: Option<&Tensor>,
        out: impl Into<Output>,
    ) -> Result<()> {
        self.fused_linear(Input::Ready(x), true, weight, add, out)
    }

    /// The same for any [`Input`]. Unless it `saves`, the input's own tensor may be left unwritten.
    pub(crate) fn fused_linear(
        self,
        x: Input<'_>,
        saves: bool,
        weight: &Matrix,
        add: Option<&Tensor>,
        out: impl Into<Output>,
    ) -> Result<()> {
        let out = &out.into();
        self.scope(|| match weight {
            Matrix::Native(weight, scale) => {
                self.compute(x)?;
                self.native(Matmul::linear(x.tensor(), weight, &out.tensor).scaled(*scale), add)
            }
            Matrix::Fp8 { rows, .. } => self.fp8(&self.compute_quantised(x, saves)?, rows, add, out),
        })
    }

    /// Writes an input's own tensor, and returns it in FP8 too if the product that takes it is.
    pub(crate) fn compute_for(self, x: Input<'_>, precision: Precision) -> Result<Option<Quantised>> {
        match precision {
            Precision::Native => self.compute(x).map(|()| None),
            Precision::Fp8 => self.compute_quantised(x, true).map(Some),
        }
    }

    /// Computes an input that several products take. In FP8 its own tensor may be left unwritten.
    pub(crate) fn keep(self, x: Input<'_>, precision: Precision) -> Result<Computed> {
        match precision {
            Precision::Native => self.compute(x).map(|()| Computed::Native(x.tensor().clone())),
            Precision::Fp8 => self.compute_quantised(x, false).map(Computed::Fp8),
        }
    }

    fn compute(self, x: Input<'_>) -> Result<()> {
        match x {
            Input::Ready(_) | Input::Quantised(..) | Input::Rounded(_) => Ok(()),
            Input::GatedNorm(op) => self.run(op),
            Input::RmsNorm(op) => self.run(op),
            Input::SwiGlu(op) => self.run(op),
        }
    }

    fn compute_quantised(self, x: Input<'_>, saves: bool) -> Result<Quantised> {
        let room = || self.fp8_room(x.tensor(), false, Fp8::E4m3);
        match x {
            Input::Quantised(_, quantised) | Input::Rounded(quantised) => Ok(quantised.clone()),
            Input::GatedNorm(op) => {
                room().and_then(|out| self.run(GatedNormQuantise::new(op, saves, &out)).map(|()| out))
            }
            Input::Ready(x) => self.quantise(x, Fp8::E4m3),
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
            Matrix::Fp8 { .. } => self.quantised_input_gradient(&self.quantise(d_out, format)?, weight, add, d_x),
        })
    }

    /// The same for a `d_out` and a weight that are both in FP8 already.
    pub(crate) fn quantised_input_gradient(
        self,
        d_out: &Quantised,
        weight: &Matrix,
        add: Option<&Tensor>,
        d_x: impl Into<Output>,
    ) -> Result<()> {
        let Matrix::Fp8 { columns: Some(columns), .. } = weight else {
            unreachable!("a matrix that gradients pass through is loaded with its transpose")
        };
        self.fp8(d_out, columns, add, &d_x.into())
    }

    /// `d_weight += d_outᵀ x`, in the precision of `weight`.
    pub(crate) fn weight_gradient<'t>(
        self,
        d_out: &Tensor,
        x: impl Into<Input<'t>>,
        weight: &Matrix,
        d_weight: &Tensor,
    ) -> Result<()> {
        let x = x.into();
        self.scope(|| match weight {
            Matrix::Native(..) => self.native(Matmul::weight_gradient(d_out, x.tensor(), d_weight), None),
            Matrix::Fp8 { .. } => {
                let [x, d_out] = &self.over_tokens(&self.compute_quantised(x, false)?, d_out, None)?;
                self.add_over_tokens(d_out, x, d_weight)
            }
        })
    }

    /// Both gradients of a linear layer: `d_weight += d_outᵀ x`, then `d_x = d_out weight + add`. `d_x` may be `x`, and
    /// only one of `d_out` and `x` may be in FP8 alone.
    pub(crate) fn linear_backward<'t>(
        self,
        d_out: impl Into<Input<'t>>,
        x: impl Into<Input<'t>>,
        (weight, d_weight): (&Matrix, &Tensor),
        add: Option<&Tensor>,
        d_x: impl Into<Output>,
    ) -> Result<()> {
        let d_out = d_out.into();
        let x = x.into();
        if weight.precision() == Precision::Native {
            self.compute(d_out)?;
            self.weight_gradient(d_out.tensor(), x, weight, d_weight)?;
            return self.input_gradient(d_out.tensor(), Fp8::E4m3, weight, add, &d_x.into().tensor);
        }
        self.scope(|| {
            let rounds_both_ways = matches!((x, d_out), (Input::Rounded(_), Input::Ready(_)));
            let rows = &match rounds_both_ways {
                true => self.fp8_room(d_out.tensor(), false, Fp8::E4m3)?,
                false => self.compute_quantised(d_out, false)?,
            };
            self.scope(|| {
                let [d_out, x] = &match x {
                    Input::Rounded(x) => {
                        self.over_tokens(x, d_out.tensor(), rounds_both_ways.then_some(rows)).map(|[x, d]| [d, x])?
                    }
                    _ => self.over_tokens(rows, x.tensor(), None)?,
                };
                self.add_over_tokens(d_out, x, d_weight)
            })?;
            self.quantised_input_gradient(rows, weight, add, d_x)
        })
    }

    /// The factors of a sum over tokens. One is `rounded` already, and is only transposed. The `other` takes that one's
    /// scales per token, and has its own per channel; its plain rows are rounded too if there is room for them.
    fn over_tokens(self, rounded: &Quantised, other: &Tensor, rows: Option<&Quantised>) -> Result<[Quantised; 2]> {
        let factors = [self.fp8_room(&rounded.values, true, Fp8::E4m3)?, self.fp8_room(other, true, Fp8::E4m3)?];
        self.run(TransposeFp8::new(rounded, &factors[0]))?;
        let weighted = QuantiseWeighted::new(other, &rounded.scales, &factors[1]);
        self.run(rows.map_or(weighted, |rows| weighted.and_rows(rows)))?;
        let unbounded = rows.filter(|_| !self.stream.device().is_portable_gpu());
        unbounded.iter().try_for_each(|rows| self.run(BoundRows::new(rows))).map(|()| factors)
    }

    /// `sum += a bᵀ`, for the factors of [`Workspace::over_tokens`].
    fn add_over_tokens(self, a: &Quantised, b: &Quantised, sum: &Tensor) -> Result<()> {
        self.run(ScaledMatmul { a, b, fast: true, add: Some((sum, &self.take(sum.rows(), sum.cols())?)), out: sum })
    }

    fn native<'t>(self, product: Matmul<'t>, add: Option<&'t Tensor>) -> Result<()> {
        self.run(add.map_or(product, |term| product.plus(term)))
    }

    pub(crate) fn fp8_room(self, x: &Tensor, transpose: bool, format: Fp8) -> Result<Quantised> {
        Quantised::room(x, transpose, format, self.stream, |rows, cols, dtype| {
            let pitch = if transpose && dtype.size() == 1 { cols.next_multiple_of(CACHE_LINE) } else { cols };
            Ok(self.take_as(rows, pitch, dtype)?.slice_cols(0..cols))
        })
    }

    fn quantise(self, x: &Tensor, format: Fp8) -> Result<Quantised> {
        let out = self.fp8_room(x, false, format)?;
        match format {
            Fp8::E4m3 => self.run(QuantiseBounded::new(x, &out)),
            Fp8::E5m2 => self.run(Quantise { x, transpose: false, out: &out }),
        }?;
        Ok(out)
    }

    fn fp8(self, a: &Quantised, b: &Quantised, add: Option<&Tensor>, output: &Output) -> Result<()> {
        let out = &output.tensor;
        let spare = add.map(|_| self.take(out.rows(), out.cols())).transpose()?;
        // Only the logits' gradient is in E5M2, and only it has very many small terms beside a large one.
        let product = ScaledMatmul { a, b, fast: a.format == Fp8::E4m3, add: add.zip(spare.as_ref()), out };
        match &output.scales {
            Some(scales) => self.run(UnscaledMatmul::new(product, scales)),
            None if product.fast => self.run(BoundedMatmul::new(product)),
            None => self.run(product),
        }
    }
}
