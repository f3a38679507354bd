//! The pieces of stored tensors that a matrix on a device is put together from.

use std::ops::Range;

use dflash_kernels::{Stream, Tensor};
use rayon::prelude::*;

use super::Checkpoint;
use crate::Result;

/// Matrices of another type than the device's are converted this many elements at a time.
const PIECE: usize = 1 << 22;

/// Some rows of a stored (out, in) matrix.
#[derive(Clone, Debug)]
pub(crate) struct Part {
    pub(crate) name: String,
    height: usize,
    pub(super) rows: Range<usize>,
    /// Every `step`-th of those rows is taken.
    step: usize,
    /// Where the tensor stacks several matrices: which of them, and of how many.
    stacked: Option<(usize, usize)>,
    /// Whether it is stored as (in, out).
    is_transposed: bool,
}

impl Part {
    pub(crate) fn whole(name: impl Into<String>, height: usize) -> Self {
        Self { name: name.into(), height, rows: 0..height, step: 1, stacked: None, is_transposed: false }
    }

    /// Other rows of the same matrix.
    pub(crate) fn rows(&self, rows: Range<usize>) -> Self {
        Self { rows, ..self.clone() }
    }

    /// Its even rows, and its odd ones.
    pub(crate) fn deinterleaved(&self) -> [Self; 2] {
        [0, 1].map(|first| Self { step: 2, ..self.rows(self.rows.start + first..self.rows.end) })
    }

    pub(crate) fn stacked(self, index: usize, count: usize) -> Self {
        Self { stacked: Some((index, count)), ..self }
    }

    pub(crate) fn transposed(self, is_transposed: bool) -> Self {
        Self { is_transposed, ..self }
    }

    pub(super) fn len(&self) -> usize {
        self.rows.len().div_ceil(self.step)
    }

    /// The shape of its tensor, if it is `cols` wide.
    pub(super) fn stored_shape(&self, cols: usize) -> Vec<usize> {
        let each = if self.is_transposed { [cols, self.height] } else { [self.height, cols] };
        self.stacked.map(|(_, count)| count).into_iter().chain(each).collect()
    }

    /// The number of one of its rows among all of a tensor that is not transposed.
    pub(super) fn stored_row(&self, at: usize) -> usize {
        self.stacked.map_or(0, |(index, _)| index * self.height) + self.rows.start + at * self.step
    }
}

impl Checkpoint {
    /// Streams some rows of a matrix that has `height` rows into `to`.
    pub fn copy_rows(&self, name: &str, height: usize, rows: Range<usize>, to: &Tensor, stream: &Stream) -> Result<()> {
        self.copy_part(name, &Part::whole(name, height).rows(rows), to, stream)
    }

    /// Streams a part of the tensor whose whole name is `name` into `to`.
    pub(super) fn copy_part(&self, name: &str, part: &Part, to: &Tensor, stream: &Stream) -> Result<()> {
        let Part { height, step, stacked, is_transposed, .. } = *part;
        let stored_rows = if is_transposed { to.cols() } else { height };
        let matrix = self.matrix(name, &part.stored_shape(to.cols()))?;
        let base = stacked.map_or(0, |(index, _)| index * stored_rows);
        if let Some((dtype, tensor)) = &matrix.verbatim
            && *dtype == to.dtype()
            && step == 1
            && !is_transposed
        {
            stream.write_bytes(to, tensor.row_bytes(base + part.rows.start..base + part.rows.end))?;
            return Ok(stream.pace()?);
        }
        let columns = is_transposed.then(|| (matrix.dequantise)(base..base + stored_rows));
        let fill = |values: &mut [f32], row: usize| match &columns {
            Some(columns) => values.iter_mut().zip(columns.chunks(height)).for_each(|(to, column)| *to = column[row]),
            None => values.copy_from_slice(&(matrix.dequantise)(base + row..base + row + 1)),
        };
        let at_once = (PIECE / to.cols()).max(1);
        for first in (0..part.len()).step_by(at_once) {
            let to = to.slice_rows(first..part.len().min(first + at_once));
            let mut values = vec![0.0; to.count()];
            let rows = values.par_chunks_mut(to.cols()).enumerate();
            rows.for_each(|(at, values)| fill(values, part.rows.start + (first + at) * step));
            stream.write_floats(&to, &values)?;
            stream.pace()?;
        }
        Ok(())
    }
}
