//! Matrices in a device's memory.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use super::{Block, Dtype, Element, Place};
use crate::{Error, Result};

/// A row-major view of device memory. Clones and slices share that memory, which lives as long as any of them.
///
/// As on a GPU, order comes from the stream: a tensor is written by one stream at a time, and another stream reads it
/// only after it was handed over in a [`Transfer`](crate::Transfer) or the writer was synchronised.
#[derive(Clone)]
pub struct Tensor {
    block: Arc<Block>,
    offset: usize,
    rows: usize,
    cols: usize,
    stride: usize,
    dtype: Dtype,
}

impl Tensor {
    /// A matrix that starts `offset` bytes into `block`.
    pub(crate) fn over(block: Arc<Block>, offset: usize, rows: usize, cols: usize, dtype: Dtype) -> Self {
        assert!(offset + dtype.bytes(rows, cols) <= block.bytes, "a tensor must lie inside its block");
        Self { block, offset, rows, cols, stride: dtype.stride(cols), dtype }
    }

    /// A shape with no memory, to work out what could be done with one. No operation takes it.
    pub fn phantom(rows: usize, cols: usize, dtype: Dtype) -> Self {
        Self::over(Block::phantom(dtype.bytes(rows, cols)), 0, rows, cols, dtype)
    }

    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// The number of columns.
    pub fn cols(&self) -> usize {
        self.cols
    }

    /// The type of the elements.
    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    /// The number of elements.
    pub fn count(&self) -> usize {
        self.rows * self.cols
    }

    /// The bytes that the elements take.
    pub fn bytes(&self) -> usize {
        self.count() * self.dtype.size()
    }

    /// A range of the rows. Panics outside the tensor, as a slice does.
    pub fn slice_rows(&self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.rows, "rows {range:?} of {self:?}");
        Self { offset: self.offset + range.start * self.pitch(), rows: range.len(), ..self.clone() }
    }

    /// A range of the columns. Panics outside the tensor, as a slice does.
    pub fn slice_cols(&self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.cols, "columns {range:?} of {self:?}");
        Self { offset: self.offset + range.start * self.dtype.size(), cols: range.len(), ..self.clone() }
    }

    /// The columns cut into consecutive parts of the given widths.
    pub fn split<const N: usize>(&self, widths: [usize; N]) -> [Self; N] {
        let mut end = 0;
        widths.map(|width| {
            end += width;
            self.slice_cols(end - width..end)
        })
    }

    /// The same elements in another shape. Panics unless they are contiguous and as many.
    pub fn reshape(&self, rows: usize, cols: usize) -> Self {
        assert!(self.is_contiguous() && rows * cols == self.count(), "{self:?} as {rows} x {cols}");
        Self { rows, cols, stride: cols, ..self.clone() }
    }

    /// Refuses a tensor of another shape or type, naming it.
    pub fn expect(&self, name: &'static str, rows: usize, cols: usize, dtype: Dtype) -> Result<()> {
        if (self.rows, self.cols, self.dtype) == (rows, cols, dtype) {
            return Ok(());
        }
        Err(Error::Shape { name, expected: format!("{rows} x {cols} {dtype:?}"), found: format!("{self:?}") })
    }

    /// Refuses a tensor whose shape or type is not that of `other`.
    pub fn expect_like(&self, name: &'static str, other: &Self) -> Result<()> {
        self.expect(name, other.rows, other.cols, other.dtype)
    }

    /// Whether both are the same elements in the same shape.
    pub(crate) fn is_same_view(&self, other: &Self) -> bool {
        let layout = |tensor: &Self| (tensor.offset, tensor.rows, tensor.cols, tensor.stride, tensor.dtype);
        Arc::ptr_eq(&self.block, &other.block) && layout(self) == layout(other)
    }

    /// Whether any byte belongs to both. Column ranges of one matrix interleave without that.
    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        if !Arc::ptr_eq(&self.block, &other.block) || self.count() == 0 || other.count() == 0 {
            return false;
        }
        let (earlier, later) = if self.offset <= other.offset { (self, other) } else { (other, self) };
        // At equal pitches each row of the later one lies as its first does, against fewer rows of the earlier.
        let rows = if earlier.pitch() == later.pitch() { 1 } else { later.rows };
        let width = |tensor: &Self| tensor.cols * tensor.dtype.size();
        let starts = (0..rows).map(|row| later.offset - earlier.offset + row * later.pitch());
        let end = (earlier.rows - 1) * earlier.pitch() + width(earlier);
        starts.take_while(|&start| start < end).any(|start| {
            let row = start / earlier.pitch();
            let within = start % earlier.pitch();
            within < width(earlier) || (row + 1 < earlier.rows && within + width(later) > earlier.pitch())
        })
    }

    pub(crate) fn is_contiguous(&self) -> bool {
        self.stride == self.cols || self.rows <= 1
    }

    /// Whether it is in bf16, and its rows are whole aligned pieces of 16 bytes.
    pub(crate) fn is_in_vectors(&self) -> bool {
        self.dtype == Dtype::Bf16 && self.is_in_eights()
    }

    /// Whether its rows are whole aligned groups of eight elements.
    pub(crate) fn is_in_eights(&self) -> bool {
        [self.offset / self.dtype.size(), self.cols, self.stride].iter().all(|size| size.is_multiple_of(8))
    }

    pub(crate) fn stride(&self) -> usize {
        self.stride
    }

    /// Bytes from one row to the next.
    pub(crate) fn pitch(&self) -> usize {
        self.stride * self.dtype.size()
    }

    pub(crate) fn place(&self) -> Place {
        self.block.place
    }

    pub(crate) fn address(&self) -> usize {
        self.block.address + self.offset
    }

    /// The first element, which must be a `T` in host memory.
    pub(crate) fn host<T: Element>(&self) -> *mut T {
        assert!(self.place().is_host() && self.dtype == T::DTYPE, "the CPU cannot use {self:?} as {:?}", T::DTYPE);
        self.address() as *mut T
    }

    /// One row of a tensor in host memory.
    pub(crate) fn row<T: Element>(&self, index: usize) -> &[T] {
        assert!(index < self.rows);
        // SAFETY: the row lies in the block, which `self` keeps alive; no operation writes what it reads this way.
        unsafe { std::slice::from_raw_parts(self.host::<T>().add(index * self.stride), self.cols) }
    }

    /// One row of a tensor in host memory, for writing.
    ///
    /// # Safety
    /// Nothing else may refer to the row while the slice lives.
    #[allow(clippy::mut_from_ref)]
    pub(crate) unsafe fn row_mut<T: Element>(&self, index: usize) -> &mut [T] {
        assert!(index < self.rows);
        // SAFETY: the row lies in the block, which `self` keeps alive; the caller has it alone.
        unsafe { std::slice::from_raw_parts_mut(self.host::<T>().add(index * self.stride), self.cols) }
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} x {} {:?} in {}", self.rows, self.cols, self.dtype, self.place())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn views_overlap_just_when_they_share_an_element() {
        let flat = Tensor::phantom(1, 24, Dtype::F32);
        let mut views = Vec::new();
        for (rows, cols) in [(4, 6), (6, 4), (2, 12)] {
            let ranges = |length: usize| (0..length).flat_map(move |start| (start..=length).map(move |end| start..end));
            for part in ranges(rows).map(|range| flat.reshape(rows, cols).slice_rows(range)) {
                views.extend(ranges(cols).map(|range| part.slice_cols(range)));
            }
        }
        let elements = |view: &Tensor| -> HashSet<usize> {
            (0..view.count()).map(|i| view.offset / 4 + i / view.cols * view.stride + i % view.cols).collect()
        };
        let all: Vec<_> = views.iter().map(|view| (view, elements(view))).collect();
        for (a, of_a) in &all {
            assert!(all.iter().all(|(b, of_b)| a.overlaps(b) != of_a.is_disjoint(of_b)), "{a:?} at {}", a.offset);
        }
        assert!(!flat.overlaps(&Tensor::phantom(1, 24, Dtype::F32)));
    }
}
