//! A stream with its working memory.

mod attention;
mod linear;
mod output;

use dflash_kernels::ops::{Gather, Scale};
use dflash_kernels::{Arena, Dtype, Element, Op, Stream, Tensor};
pub(crate) use linear::{Computed, Input};
pub(crate) use output::Output;

use crate::Result;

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
}
