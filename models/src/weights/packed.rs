//! Frozen matrices that stay in 4 bits on their device, and are expanded into working memory for each product.

use std::sync::Once;

use dflash_kernels::ops::{Dequantise, FourBit, Fp8, Packed, QuantiseBounded, Quantised, Routing};
use dflash_kernels::{Dtype, Tensor};
use rayon::prelude::*;

use super::formats::FourBitRows;
use super::loader::{DEVIATION, PartsOf};
use super::{Checkpoint, Loader, Matrix, Part, Precision, seed_for};
use crate::Result;
use crate::workspace::Workspace;

/// A weight of the target.
pub(crate) enum Frozen {
    Ready(Matrix),
    /// For products in FP8, with the scale that each row has there.
    Packed(Packed, Option<Tensor>),
}

impl Frozen {
    pub(crate) fn outputs(&self) -> usize {
        match self {
            Self::Ready(matrix) => matrix.outputs(),
            Self::Packed(packed, _) => packed.words.rows(),
        }
    }

    pub(crate) fn precision(&self) -> Precision {
        match self {
            Self::Ready(matrix) => matrix.precision(),
            Self::Packed(_, None) => Precision::Native,
            Self::Packed(_, Some(_)) => Precision::Fp8,
        }
    }

    /// Calls `multiply` with the matrix. Of experts it may have only those that the `routing` takes.
    pub(crate) fn with_matrix(
        &self,
        routing: Option<&Routing>,
        work: Workspace<'_>,
        multiply: impl FnOnce(&Matrix) -> Result<()>,
    ) -> Result<()> {
        work.scope(|| match self {
            Self::Ready(matrix) => multiply(matrix),
            Self::Packed(packed, None) => {
                let out = work.take(self.outputs(), packed.cols)?;
                work.run(Dequantise::new(packed, &out).routed(routing))?;
                multiply(&Matrix::Native(out, 1.0))
            }
            Self::Packed(packed, Some(scales)) => {
                let values = work.take_as(self.outputs(), packed.cols, Fp8::E4m3.dtype(work.stream.dtype()))?;
                let rows = Quantised { values, scales: scales.clone(), format: Fp8::E4m3 };
                work.run(Dequantise::to_fp8(packed, &rows).routed(routing))?;
                multiply(&Matrix::Fp8 { rows, columns: None })
            }
        })
    }
}

/// `count` matrices of one shape, times `scale`.
pub(super) struct Stack<'a> {
    pub(super) label: &'a str,
    pub(super) count: usize,
    pub(super) shape: (usize, usize),
    pub(super) scale: f32,
    pub(super) parts_of: PartsOf<'a>,
}

impl Loader<'_> {
    /// The matrices in 4 bits, if they are to be kept so and are all stored as the config declares.
    pub(super) fn packed(&self, stack: &Stack<'_>) -> Result<Option<Frozen>> {
        let Stack { label, count, shape: (rows, cols), parts_of, .. } = *stack;
        if !self.keeps_4bit {
            return Ok(None);
        }
        let parts = parts_of(0, &|_| false);
        let declared = |part: &Part| self.weights.declared_format(&part.name);
        let Some(format) = declared(&parts[0])
            .filter(|&format| format.suits(cols) && parts.iter().all(|part| declared(part) == Some(format)))
        else {
            return Ok(None);
        };
        let checkpoint = (self.weights.random.is_none() && !self.stream.is_dry_run())
            .then(|| self.weights.checkpoint())
            .transpose()?;
        if let Some(checkpoint) = &checkpoint {
            for index in 0..count {
                if self.stored_rows(checkpoint, stack, index, format)?.is_none() {
                    static WARNED: Once = Once::new();
                    WARNED.call_once(|| tracing::warn!("{label} is not in the 4-bit format that config.json declares. Such matrices are expanded, and take more memory than planned"));
                    return Ok(None);
                }
            }
        }
        let frozen = |what: &str, shape, dtype, fill: &dyn Fn(&Tensor) -> Result<()>| {
            self.stream.frozen(&self.key(&format!("{label} 4-bit {what}")), shape, dtype, fill)
        };
        // The table of groups is filled together with the rows.
        let groups = format
            .is_reordered()
            .then(|| frozen("groups", (count * parts.len(), cols), Dtype::U32, &|_| Ok(())))
            .transpose()?;
        let with = |words: &Tensor| Packed::new(format, cols, words.clone(), groups.clone());
        let packed = with(&frozen("rows", (count * rows, format.words(cols)), Dtype::U32, &|words| {
            let matrices = 0..if self.stream.is_dry_run() { 0 } else { count };
            matrices.into_iter().try_for_each(|index| {
                self.fill_packed(
                    checkpoint.as_deref(),
                    stack,
                    index,
                    &with(&words.slice_rows(index * rows..(index + 1) * rows)),
                )
            })
        })?);
        let scales =
            || frozen("fp8 scales", (1, count * rows), Dtype::F32, &|scales| self.find_scales(&packed, count, scales));
        let scales = (self.precision == Precision::Fp8).then(scales).transpose()?;
        self.advance(count * rows * cols).map(|()| Some(Frozen::Packed(packed, scales)))
    }

    /// The parts of one matrix with their stored rows, or `None` if one is not in this format.
    fn stored_rows(
        &self,
        checkpoint: &Checkpoint,
        stack: &Stack<'_>,
        index: usize,
        format: FourBit,
    ) -> Result<Option<Vec<(Part, FourBitRows)>>> {
        let cols = stack.shape.1;
        let is_declared = |stored: &FourBitRows| match (stored.format, format) {
            (FourBit::Int4 { is_reordered, .. }, FourBit::Int4 { .. }) => {
                stored.format.group(cols) == format.group(cols) && (format.is_reordered() || !is_reordered)
            }
            (stored, declared) => stored == declared,
        };
        let open = |part: Part| {
            let stored =
                checkpoint.matrix(&self.weights.stored_name(checkpoint, &part.name)?, &part.stored_shape(cols))?;
            Ok(stored.four_bit.filter(is_declared).map(|rows| (part, rows)))
        };
        self.stored_parts(checkpoint, stack.parts_of, index).into_iter().map(open).collect()
    }

    /// Without a checkpoint, noise.
    fn fill_packed(&self, checkpoint: Option<&Checkpoint>, stack: &Stack<'_>, index: usize, to: &Packed) -> Result<()> {
        let Packed { format, cols, words, groups, .. } = to;
        let mut values = vec![0; words.count()];
        let parts =
            checkpoint.map(|checkpoint| self.stored_rows(checkpoint, stack, index, *format)).transpose()?.flatten();
        if let Some(seed) = self.weights.random {
            let seed = seed_for(stack.label, seed ^ ((index as u64) << 32));
            let deviation = DEVIATION * stack.scale;
            let rows = values.par_chunks_mut(words.cols()).enumerate();
            rows.for_each(|(row, into)| format.pack_noise(into, *cols, seed.wrapping_add(row as u64), deviation));
        }
        let parts = parts.unwrap_or_default();
        let mut rest = &mut values[..];
        for (table_row, (part, stored)) in (index * parts.len()..).zip(&parts) {
            let rows = rest.split_off_mut(..part.len() * words.cols()).unwrap_or_default().par_chunks_mut(words.cols());
            let scale = stack.scale;
            rows.enumerate().for_each(|(at, into)| (stored.pack)(part.stored_row(at), scale, table_row, into));
            groups.iter().try_for_each(|groups| {
                self.stream.write(&groups.slice_rows(table_row..table_row + 1), &stored.group_of)
            })?;
        }
        Ok(self.stream.write(words, &values)?)
    }

    /// Writes the scales that the rows get when they are expanded and then rounded to FP8.
    fn find_scales(&self, packed: &Packed, count: usize, scales: &Tensor) -> Result<()> {
        let stream = self.stream;
        let rows = scales.cols() / count;
        let x = &self.temporary(rows, packed.cols, stream.dtype())?;
        let values = self.temporary(rows, packed.cols, Fp8::E4m3.dtype(stream.dtype()))?;
        for index in self.filled(count) {
            let own = index * rows..(index + 1) * rows;
            let out = &Quantised { values: values.clone(), scales: scales.slice_cols(own.clone()), format: Fp8::E4m3 };
            stream.run(Dequantise::new(&packed.slice_rows(own), x))?;
            stream.run(QuantiseBounded::new(x, out))?;
        }
        Ok(stream.synchronize()?)
    }
}
