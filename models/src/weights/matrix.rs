//! The weight of a linear layer in either precision.

use std::ops::Range;

use dflash_kernels::ops::{BoundRows, Convert, Factor, Fp8, QuantiseBoth, QuantiseBounded, Quantised};
use dflash_kernels::{Stream, Tensor};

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
    /// In the device's activation type, with a factor for its products.
    Native(Tensor, f32),
    /// Both sides have bounded rows.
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

    /// Gives it the values of `x`, rounded to its own type.
    pub(crate) fn refresh(&self, x: &Tensor, stream: &Stream) -> Result<()> {
        let (rows, columns) = match self {
            Self::Native(out, _) => return Ok(stream.run(Convert { x, out })?),
            Self::Fp8 { rows, columns } => (rows, columns),
        };
        let Some(columns) = columns else { return Ok(stream.run(QuantiseBounded::new(x, rows))?) };
        stream.run(QuantiseBoth::new(x, rows, columns))?;
        let mut unbounded = [rows, columns].into_iter().filter(|_| !stream.device().is_portable_gpu());
        Ok(unbounded.try_for_each(|side| stream.run(BoundRows::new(side)))?)
    }

    /// It as the weights of a grouped product, which has no scale of its own.
    pub(crate) fn factor(&self) -> Factor<'_> {
        match self {
            Self::Native(weight, _) => weight.into(),
            Self::Fp8 { rows, .. } => rows.into(),
        }
    }

    pub(crate) fn precision(&self) -> Precision {
        if matches!(self, Self::Native(..)) { Precision::Native } else { Precision::Fp8 }
    }

    /// All that it is made of.
    pub(crate) fn tensors(&self) -> Vec<Tensor> {
        match self {
            Self::Native(weight, _) => vec![weight.clone()],
            Self::Fp8 { rows, columns } => {
                [rows].into_iter().chain(columns).flat_map(|side| [side.values.clone(), side.scales.clone()]).collect()
            }
        }
    }

    pub(crate) fn outputs(&self) -> usize {
        match self {
            Self::Native(weight, _) => weight.rows(),
            Self::Fp8 { rows, .. } => rows.values.rows(),
        }
    }

    /// The part that makes a range of the outputs.
    pub(crate) fn slice(&self, outputs: Range<usize>) -> Self {
        match self {
            Self::Native(weight, scale) => Self::Native(weight.slice_rows(outputs), *scale),
            Self::Fp8 { rows, columns } => Self::Fp8 {
                rows: rows.slice_rows(outputs.clone()),
                columns: columns.as_ref().map(|columns| columns.slice_cols(outputs)),
            },
        }
    }
}
