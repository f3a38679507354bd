//! Values on their way between Rust slices and tensors.

use std::borrow::Cow;

use half::bf16;
use half::slice::HalfFloatSliceExt;
use rayon::prelude::*;

use crate::{Dtype, Element, Error, Pool, Result, Stream, Tensor};

/// Large writes go through pinned memory in pieces of this size, one filling while another is copied.
const PIECE_BYTES: usize = 32 << 20;
/// Less than this is not worth another thread.
const SHARE_BYTES: usize = 1 << 20;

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
        let row_bytes = bytes.len() / tensor.rows();
        let rows = (PIECE_BYTES / row_bytes).max(1);
        for (index, piece) in bytes.chunks(rows * row_bytes).enumerate() {
            if index > 0 {
                queue.pace()?;
            }
            let target = tensor.slice_rows(index * rows..index * rows + piece.len() / row_bytes);
            let staged = queue.staging().take(target.rows(), target.cols(), target.dtype())?;
            fill_host(&staged, piece);
            queue.copy(&staged, &target)?;
            queue.hold(staged);
        }
        Ok(())
    }

    /// Waits for the stream and returns a tensor's elements, row after row.
    pub fn read_as<T: Element>(&self, tensor: &Tensor) -> Result<Vec<T>> {
        tensor.expect("the tensor read", tensor.rows(), tensor.cols(), T::DTYPE)?;
        let mut values = bytemuck::zeroed_vec(tensor.count());
        let rows = (PIECE_BYTES / tensor.pitch().max(1)).max(1);
        for (index, into) in values.chunks_mut((rows * tensor.cols()).max(1)).enumerate() {
            let mut piece = tensor.slice_rows(index * rows..tensor.rows().min((index + 1) * rows));
            if let Some(queue) = &self.queue {
                let staged = queue.staging().take(piece.rows(), piece.cols(), T::DTYPE)?;
                queue.copy(&piece, &staged)?;
                queue.synchronize()?;
                piece = staged;
            }
            // Most of the time goes into the first touch of each page, which threads can share.
            let each = into.par_chunks_mut(piece.cols()).enumerate().with_min_len(SHARE_BYTES / piece.pitch());
            each.for_each(|(row, into)| into.copy_from_slice(piece.row(row)));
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
    /// A host tensor's memory as (offset among its elements' bytes, address, length), in parts for several threads.
    fn parts(&self) -> impl ParallelIterator<Item = (usize, usize, usize)> {
        assert!(self.place().is_host(), "the CPU cannot reach {self:?}");
        let row_bytes = self.cols() * self.dtype().size();
        let rows = if self.is_contiguous() { (4 * SHARE_BYTES / row_bytes.max(1)).max(1) } else { 1 };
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

fn fill_host(tensor: &Tensor, bytes: &[u8]) {
    assert!(tensor.place().is_host() && bytes.len() == tensor.bytes(), "the CPU cannot write {tensor:?}");
    for (row, source) in bytes.chunks(bytes.len() / tensor.rows()).enumerate() {
        let target = (tensor.address() + row * tensor.pitch()) as *mut u8;
        // SAFETY: the row is in host memory and as long as `source`; a caller's slice never points into a tensor.
        unsafe { std::ptr::copy_nonoverlapping(source.as_ptr(), target, source.len()) };
    }
}
