//! Brings a target's frozen tensors to a device: from its files, as noise, or in a rehearsal not at all.

use std::cell::Cell;
use std::ops::Range;

use dflash_kernels::ops::{Fill, Fp8, Quantise, Quantised};
use dflash_kernels::{Arena, Dtype, Stream, Tensor};

use super::{Family, TargetModel};
use crate::matrix::Matrix;
use crate::{Checkpoint, Error, Precision, Result, seed_for};

pub(super) const EMBEDDING: &str = "embed_tokens.weight";
pub(super) const HEAD: &str = "lm_head.weight";
/// What stands before `layers.N` in the checkpoints of multimodal, causal and bare models.
const PREFIXES: [&str; 4] = ["model.language_model.", "language_model.model.", "model.", ""];

/// Some rows of a stored matrix.
pub(super) struct Part {
    pub(super) name: String,
    pub(super) height: usize,
    pub(super) rows: Range<usize>,
}

impl Part {
    pub(super) fn whole(name: impl Into<String>, height: usize) -> Self {
        Self { name: name.into(), height, rows: 0..height }
    }
}

pub(super) struct Loader<'a> {
    model: &'a TargetModel,
    precision: Precision,
    stream: &'a Stream,
    pub(super) bytes: Cell<u64>,
    /// Whether to report progress towards the model's planned bytes.
    pub(super) reports: bool,
}

impl<'a> Loader<'a> {
    pub(super) fn new(model: &'a TargetModel, precision: Precision, stream: &'a Stream) -> Self {
        Self { model, precision, stream, bytes: Cell::new(0), reports: false }
    }

    pub(super) fn embedding(&self) -> Result<Tensor> {
        let shape = &self.model.config.shape;
        self.native(&[Part::whole(EMBEDDING, shape.vocabulary)], (shape.vocabulary, shape.hidden))
    }

    /// The parts one below the other, so that one product serves them all. Several are padded with zeros to a multiple
    /// of 16 rows, which the matrix units prefer. `backward` says that gradients will pass through.
    pub(super) fn matrix(&self, parts: &[Part], cols: usize, backward: bool) -> Result<Matrix> {
        let rows = parts.iter().map(|part| part.rows.len()).sum::<usize>();
        let rows = if parts.len() > 1 { rows.next_multiple_of(16) } else { rows };
        if self.precision == Precision::Native {
            return Ok(Matrix::Native(self.native(parts, (rows, cols))?));
        }
        let rounded = |transpose| self.rounded(parts, (rows, cols), transpose);
        let matrix = Matrix::Fp8 { rows: rounded(false)?, columns: backward.then(|| rounded(true)).transpose()? };
        self.advance(rows * cols).map(|()| matrix)
    }

    /// The parts in FP8. They pass through working memory in the device's own type, one matrix at a time.
    fn rounded(&self, parts: &[Part], (rows, cols): (usize, usize), transpose: bool) -> Result<Quantised> {
        let (stream, format, nowhere) = (self.stream, Fp8::E4m3, Arena::measuring(self.stream));
        let like = nowhere.take(rows, cols)?;
        let room =
            Quantised::room(&like, transpose, format, stream, |rows, cols, dtype| nowhere.take_as(rows, cols, dtype))?;
        let frozen = |what: &str, like: &Tensor, fill: &dyn Fn(&Tensor) -> Result<()>| {
            let key = self.key(&format!("{} fp8 {what}, transposed: {transpose}", parts[0].name));
            stream.frozen(&key, (like.rows(), like.cols()), like.dtype(), fill)
        };
        // The scales are filled together with the values.
        let scales = frozen("scales", &room.scales, &|_| Ok(()))?;
        let values = frozen("values", &room.values, &|values| {
            let bytes = stream.dtype().bytes(rows, cols);
            let working = if stream.is_dry_run() { Arena::measuring(stream) } else { Arena::new(stream, bytes)? };
            let x = &working.take(rows, cols)?;
            self.fill_matrix(parts, x)?;
            let out = &Quantised { values: values.clone(), scales: scales.clone(), format };
            stream.run(Quantise { x, transpose, out })?;
            Ok(stream.synchronize()?)
        })?;
        Ok(Quantised { values, scales, format })
    }

    fn native(&self, parts: &[Part], shape: (usize, usize)) -> Result<Tensor> {
        let tensor = self
            .stream
            .frozen(&self.key(&parts[0].name), shape, self.stream.dtype(), |tensor| self.fill_matrix(parts, tensor))?;
        self.advance(tensor.count()).map(|()| tensor)
    }

    fn fill_matrix(&self, parts: &[Part], tensor: &Tensor) -> Result<()> {
        self.fill(&parts[0].name, tensor, 0.02, |checkpoint| {
            let mut end = 0;
            parts.iter().try_for_each(|Part { name, height, rows }| {
                end += rows.len();
                let to = tensor.slice_rows(end - rows.len()..end);
                checkpoint.copy_rows(&self.stored_name(checkpoint, name)?, *height, rows.clone(), &to, self.stream)
            })
        })
    }

    /// Small f32 tensors of the given stored shapes, joined as `rows` rows, with `offset` added to each value.
    pub(super) fn floats(&self, parts: &[(String, Vec<usize>)], rows: usize, offset: f32) -> Result<Tensor> {
        let count: usize = parts.iter().map(|(_, shape)| shape.iter().product::<usize>()).sum();
        self.stream.frozen(&self.key(&parts[0].0), (rows, count / rows), Dtype::F32, |tensor| {
            self.fill(&parts[0].0, tensor, 0.5, |checkpoint| {
                let mut values = Vec::new();
                for (name, shape) in parts {
                    values.extend(
                        checkpoint
                            .read(&self.stored_name(checkpoint, name)?, shape)?
                            .iter()
                            .map(|value| value + offset),
                    );
                }
                Ok(self.stream.write(tensor, &values)?)
            })
        })
    }

    pub(super) fn vector(&self, name: String, length: usize) -> Result<Tensor> {
        self.floats(&[(name, vec![length])], 1, 0.0)
    }

    /// A norm's weight. The Qwen3.5 family stores it less one.
    pub(super) fn norm(&self, name: String, length: usize) -> Result<Tensor> {
        self.floats(&[(name, vec![length])], 1, f32::from(self.model.config.family == Family::Qwen35))
    }

    /// A tensor's name in the device's store.
    fn key(&self, name: &str) -> String {
        format!("{} {:?} {name}", self.model.source.name(), self.model.random)
    }

    fn fill(
        &self,
        name: &str,
        tensor: &Tensor,
        deviation: f32,
        read: impl FnOnce(&Checkpoint) -> Result<()>,
    ) -> Result<()> {
        match self.model.random {
            Some(_) if name.ends_with("norm.weight") => Ok(self.stream.run(Fill::constant(tensor, 1.0))?),
            Some(seed) => Ok(self.stream.run(Fill::normal(tensor, seed_for(name, seed), deviation))?),
            None if self.stream.is_dry_run() => Ok(()),
            None => read(&*self.model.checkpoint()?),
        }
    }

    fn advance(&self, values: usize) -> Result<()> {
        self.bytes.set(self.bytes.get() + 2 * values as u64);
        let label = || format!("loading weights to {}", self.stream.device().id());
        match self.model.planned_bytes.get().filter(|_| self.reports && !self.stream.is_dry_run()) {
            Some(&total) if !(self.model.source.progress)(&label(), self.bytes.get(), total) => Err(Error::Cancelled),
            _ => Ok(()),
        }
    }

    fn stored_name(&self, checkpoint: &Checkpoint, name: &str) -> Result<String> {
        if let Some(foreign) = &self.model.foreign {
            return Ok(if name == HEAD { &foreign.head } else { &foreign.embedding }.clone());
        }
        if name == HEAD {
            let found = [HEAD, "language_model.lm_head.weight"].into_iter().find(|name| checkpoint.has(name));
            let reason = "the tensor lm_head.weight is missing, and config.json does not set \
                          tie_word_embeddings; set it if the head is the embedding";
            return found.map(String::from).ok_or_else(|| self.model.source.missing(reason));
        }
        let prefix = PREFIXES.into_iter().find(|prefix| checkpoint.has(&format!("{prefix}{EMBEDDING}")));
        Ok(format!("{}{name}", prefix.unwrap_or("model.")))
    }
}
