//! Values on their way between Rust slices and tensors.

use std::borrow::Cow;

use half::bf16;
use half::slice::HalfFloatSliceExt;
use rayon::prelude::*;

use crate::cuda::STAGING_BYTES;
use crate::{Dtype, Element, Error, Pool, Result, Stream, Tensor};

/// Less than this is not worth another thread.
const SHARE_BYTES: usize = 1 << 19;

impl Stream {
    /// A new matrix that holds `values`, row after row.
    pub fn tensor<T: Element>(&self, rows: usize, cols: usize, values: &[T]) -> Result<Tensor> {
        let tensor = self.alloc(rows, cols, T::DTYPE)?;
        self.write(&tensor, values)?;
        Ok(tensor)
    }

    /// Overwrites a tensor with `values`, row after row.
    pub fn write<T: Element>(&self, tensor: &Tensor, values: &[T]) -> Result<()> {
        tensor.expect("the tensor written", tensor.rows(), tensor.cols(), T::DTYPE)?;
        self.write_bytes(tensor, bytemuck::cast_slice(values))
    }

    /// Overwrites a tensor of either float type, rounding as needed.
    pub fn write_floats(&self, tensor: &Tensor, values: &[f32]) -> Result<()> {
        if tensor.dtype() != Dtype::Bf16 {
            return self.write(tensor, values);
        }
        let mut rounded = vec![bf16::ZERO; values.len()];
        rounded.convert_from_f32_slice(values);
        self.write(tensor, &rounded)
    }

    /// Overwrites a tensor with elements of its own type, given as bytes at any alignment. Does not wait for the GPU.
    pub fn write_bytes(&self, tensor: &Tensor, bytes: &[u8]) -> Result<()> {
        if bytes.len() != tensor.bytes() {
            let expected = format!("{} bytes", tensor.bytes());
            let found = format!("{} bytes", bytes.len());
            return Err(Error::Shape { name: "the data written", expected, found });
        }
        if self.is_dry_run() || bytes.is_empty() {
            return Ok(());
        }
        let Some(queue) = &self.queue else {
            fill_host(tensor, bytes);
            return Ok(());
        };
        let mut rest = bytes;
        tensor.pieces().try_for_each(|piece| {
            queue.staged(&piece, |staged| {
                fill_host(staged, rest.split_off(..piece.bytes()).unwrap_or_default());
                queue.copy(staged, &piece)
            })
        })
    }

    /// Waits for the stream and returns a tensor's elements, row after row.
    pub fn read_as<T: Element>(&self, tensor: &Tensor) -> Result<Vec<T>> {
        tensor.expect("the tensor read", tensor.rows(), tensor.cols(), T::DTYPE)?;
        let mut values = bytemuck::zeroed_vec(tensor.count());
        let mut rest = &mut values[..];
        for piece in tensor.pieces() {
            let into = rest.split_off_mut(..piece.count()).unwrap_or_default();
            match &self.queue {
                Some(queue) => queue.staged(&piece, |staged| {
                    queue.copy(&piece, staged)?;
                    queue.synchronize().map(|()| read_host(staged, into))
                })?,
                None => read_host(&piece, into),
            }
        }
        Ok(values)
    }

    /// Like [`Stream::read_as`], converting either float type to f32.
    pub fn read(&self, tensor: &Tensor) -> Result<Vec<f32>> {
        if tensor.dtype() == Dtype::Bf16 {
            Ok(self.read_as::<bf16>(tensor)?.to_f32_vec())
        } else {
            self.read_as(tensor)
        }
    }
}

impl Tensor {
    /// Its elements in order, as views that can each be staged.
    fn pieces(&self) -> impl Iterator<Item = Self> {
        let cols = (STAGING_BYTES / self.dtype().size()).min(self.cols()).max(1);
        let rows = STAGING_BYTES / self.dtype().bytes(1, cols);
        (0..self.rows()).step_by(rows).flat_map(move |row| {
            let band = self.slice_rows(row..self.rows().min(row + rows));
            (0..self.cols()).step_by(cols).map(move |col| band.slice_cols(col..self.cols().min(col + cols)))
        })
    }

    /// A host tensor's memory as (offset among its elements' bytes, address, length), in parts for several threads.
    fn parts(&self) -> impl ParallelIterator<Item = (usize, usize, usize)> {
        assert!(self.place().is_host(), "the CPU cannot reach {self:?}");
        let row_bytes = self.cols() * self.dtype().size();
        let rows = if self.is_contiguous() { (8 * SHARE_BYTES / row_bytes.max(1)).max(1) } else { 1 };
        let part =
            move |row| (row * row_bytes, self.address() + row * self.pitch(), rows.min(self.rows() - row) * row_bytes);
        (0..self.rows()).into_par_iter().step_by(rows).map(part)
    }

    /// The elements' bytes of a tensor in host memory.
    pub fn to_bytes(&self) -> Cow<'_, [u8]> {
        assert!(self.place().is_host(), "the CPU cannot reach {self:?}");
        // SAFETY: those bytes lie in the tensor, which no stream writes once it has been handed over.
        let bytes = |row: usize, length| unsafe {
            std::slice::from_raw_parts((self.address() + row * self.pitch()) as *const u8, length)
        };
        if self.is_contiguous() {
            return bytes(0, self.bytes()).into();
        }
        (0..self.rows()).flat_map(|row| bytes(row, self.bytes() / self.rows())).copied().collect()
    }

    /// Shows `read` the elements' bytes of a tensor in host memory, as (offset, part), from several threads.
    pub fn visit_bytes<E: Send>(&self, read: impl Fn(usize, &[u8]) -> Result<(), E> + Sync) -> Result<(), E> {
        self.parts().try_for_each(|(offset, address, length)| {
            // SAFETY: the part lies in the tensor, which no stream writes once it has been handed over.
            read(offset, unsafe { std::slice::from_raw_parts(address as *const u8, length) })
        })
    }
}

impl Pool {
    /// A matrix from a pool of host memory, whose elements' bytes `fill` writes as (offset, part), from several threads.
    pub fn take_filled<E: From<Error> + Send>(
        &self,
        (rows, cols): (usize, usize),
        dtype: Dtype,
        fill: impl Fn(usize, &mut [u8]) -> Result<(), E> + Sync,
    ) -> Result<Tensor, E> {
        let tensor = self.take(rows, cols, dtype)?;
        tensor.parts().try_for_each(|(offset, address, length)| {
            // SAFETY: the parts lie in the tensor and do not overlap, and nobody else has it yet.
            fill(offset, unsafe { std::slice::from_raw_parts_mut(address as *mut u8, length) })
        })?;
        Ok(tensor)
    }
}

/// Most of the time goes into the first touch of each page, which threads can share.
fn read_host<T: Element>(tensor: &Tensor, into: &mut [T]) {
    let rows = into.par_chunks_mut(tensor.cols()).enumerate().with_min_len(SHARE_BYTES / tensor.pitch());
    rows.for_each(|(row, into)| into.copy_from_slice(tensor.row(row)));
}

fn fill_host(tensor: &Tensor, bytes: &[u8]) {
    assert!(tensor.place().is_host() && bytes.len() == tensor.bytes(), "the CPU cannot write {tensor:?}");
    for (row, source) in bytes.chunks(bytes.len() / tensor.rows()).enumerate() {
        let target = (tensor.address() + row * tensor.pitch()) as *mut u8;
        // SAFETY: the row is in host memory and as long as `source`; a caller's slice never points into a tensor.
        unsafe { std::ptr::copy_nonoverlapping(source.as_ptr(), target, source.len()) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_fit_the_staging_memory_and_cover_a_tensor_in_order() {
        for (rows, cols) in [(3, 5), (0, 4), (2, STAGING_BYTES + 3), (STAGING_BYTES / 4, 7)] {
            let tensor = Tensor::phantom(rows, cols, Dtype::Bf16);
            let mut done = 0;
            for piece in tensor.pieces() {
                assert!(Dtype::Bf16.bytes(piece.rows(), piece.cols()) <= STAGING_BYTES);
                assert_eq!(piece.address(), tensor.address() + done / cols * tensor.pitch() + done % cols * 2);
                done += piece.count();
            }
            assert_eq!(done, tensor.count());
        }
    }
}
