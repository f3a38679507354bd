//! Values on their way between Rust slices and tensors.

use half::bf16;
use half::slice::HalfFloatSliceExt;

use crate::{Dtype, Element, Error, Result, Stream, Tensor};

/// Large writes go through pinned memory in pieces of this size, one filling while another is copied.
const PIECE_BYTES: usize = 32 << 20;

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
            let (expected, found) = (format!("{} bytes", tensor.bytes()), format!("{} bytes", bytes.len()));
            return Err(Error::Shape { name: "the data written", expected, found });
        }
        if self.is_rehearsal() || bytes.is_empty() {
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
        let mut values = Vec::with_capacity(tensor.count());
        let rows = (PIECE_BYTES / tensor.pitch().max(1)).max(1);
        for start in (0..tensor.rows()).step_by(rows) {
            let mut piece = tensor.slice_rows(start..tensor.rows().min(start + rows));
            if let Some(queue) = &self.queue {
                let staged = queue.staging().take(piece.rows(), piece.cols(), T::DTYPE)?;
                queue.copy(&piece, &staged)?;
                queue.synchronize()?;
                piece = staged;
            }
            (0..piece.rows()).for_each(|row| values.extend_from_slice(piece.row(row)));
        }
        Ok(values)
    }

    /// Like [`Stream::read_as`], widening either float type to f32.
    pub fn read(&self, tensor: &Tensor) -> Result<Vec<f32>> {
        if tensor.dtype() == Dtype::Bf16 {
            Ok(self.read_as::<bf16>(tensor)?.to_f32_vec())
        } else {
            self.read_as(tensor)
        }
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
