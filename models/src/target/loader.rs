//! Brings a target's frozen tensors to a device: from its files, as noise, or in a rehearsal not at all.

use std::cell::Cell;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use dflash_kernels::ops::Fill;
use dflash_kernels::{Dtype, Stream, Tensor};
use parking_lot::Mutex;

use super::{Family, TargetConfig};
use crate::{Checkpoint, Error, Result, Source, seed_for};

const EMBEDDING: &str = "embed_tokens.weight";
const HEAD: &str = "lm_head.weight";
/// What stands before `layers.N` in the checkpoints of multimodal, causal and bare models.
const PREFIXES: [&str; 4] = ["model.language_model.", "language_model.model.", "model.", ""];

/// A target that has not been loaded: its config, and where its weights will come from.
pub struct TargetModel {
    /// Its files.
    pub source: Source,
    /// Its config.
    pub config: TargetConfig,
    /// The seed of random weights, if they stand in for the real ones.
    random: Option<u64>,
    checkpoint: Mutex<Option<Arc<Checkpoint>>>,
    /// The size in bf16 of the layers that are run, which a rehearsal finds and progress is shown against.
    pub(super) planned_bytes: OnceLock<u64>,
}

impl TargetModel {
    /// Reads the config. With a seed in `random`, no other file is needed.
    pub fn open(source: Source, random: Option<u64>) -> Result<Self> {
        Ok(Self {
            config: TargetConfig::load(&source)?,
            source,
            random,
            checkpoint: Mutex::default(),
            planned_bytes: OnceLock::new(),
        })
    }

    /// Whether noise stands in for its weights.
    pub fn is_random(&self) -> bool {
        self.random.is_some()
    }

    fn checkpoint(&self) -> Result<Arc<Checkpoint>> {
        let mut checkpoint = self.checkpoint.lock();
        Ok(match &*checkpoint {
            Some(checkpoint) => checkpoint.clone(),
            None => checkpoint.insert(Arc::new(Checkpoint::open(&self.source)?)).clone(),
        })
    }

    /// The embedding, which all nodes on a device share.
    pub fn embedding(&self, stream: &Stream) -> Result<Tensor> {
        Loader::new(self, stream).embedding()
    }

    /// The output head, which is the embedding where the config ties them.
    pub fn head(&self, stream: &Stream) -> Result<Tensor> {
        let (loader, shape) = (Loader::new(self, stream), &self.config.shape);
        if self.config.tied {
            loader.embedding()
        } else {
            loader.matrix(&[Part::whole(HEAD, shape.vocabulary)], shape.hidden)
        }
    }
}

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
    stream: &'a Stream,
    pub(super) bytes: Cell<u64>,
    /// Whether to report progress towards the model's planned bytes.
    pub(super) reports: bool,
}

impl<'a> Loader<'a> {
    pub(super) fn new(model: &'a TargetModel, stream: &'a Stream) -> Self {
        Self { model, stream, bytes: Cell::new(0), reports: false }
    }

    pub(super) fn embedding(&self) -> Result<Tensor> {
        let shape = &self.model.config.shape;
        self.matrix(&[Part::whole(EMBEDDING, shape.vocabulary)], shape.hidden)
    }

    /// The parts one below the other, so that one product serves them all. Several are padded with zeros to a multiple
    /// of 8 rows, which the matrix units prefer.
    pub(super) fn matrix(&self, parts: &[Part], cols: usize) -> Result<Tensor> {
        let rows = parts.iter().map(|part| part.rows.len()).sum::<usize>().next_multiple_of(if parts.len() > 1 {
            8
        } else {
            1
        });
        self.frozen(&parts[0].name, (rows, cols), self.stream.dtype(), 0.02, |checkpoint, tensor| {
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
        self.frozen(&parts[0].0, (rows, count / rows), Dtype::F32, 0.5, |checkpoint, tensor| {
            let mut values = Vec::new();
            for (name, shape) in parts {
                values.extend(
                    checkpoint.read(&self.stored_name(checkpoint, name)?, shape)?.iter().map(|value| value + offset),
                );
            }
            Ok(self.stream.write(tensor, &values)?)
        })
    }

    pub(super) fn vector(&self, name: String, length: usize) -> Result<Tensor> {
        self.floats(&[(name, vec![length])], 1, 0.0)
    }

    /// A norm's weight. The Qwen3.5 family stores it less one.
    pub(super) fn norm(&self, name: String, length: usize) -> Result<Tensor> {
        self.floats(&[(name, vec![length])], 1, f32::from(self.model.config.family == Family::Qwen35))
    }

    fn frozen(
        &self,
        name: &str,
        shape: (usize, usize),
        dtype: Dtype,
        deviation: f32,
        read: impl FnOnce(&Checkpoint, &Tensor) -> Result<()>,
    ) -> Result<Tensor> {
        let (model, stream) = (self.model, self.stream);
        let key = format!("{} {:?} {name}", model.source.name(), model.random);
        let tensor = stream.frozen(&key, shape, dtype, |tensor| match model.random {
            Some(_) if name.ends_with("norm.weight") => Ok(stream.run(Fill::constant(tensor, 1.0))?),
            Some(seed) => Ok(stream.run(Fill::normal(tensor, seed_for(name, seed), deviation))?),
            None if stream.is_rehearsal() => Ok(()),
            None => read(&*model.checkpoint()?, tensor),
        })?;
        self.bytes.set(self.bytes.get() + Dtype::Bf16.bytes(shape.0, shape.1) as u64);
        match model.planned_bytes.get().filter(|_| self.reports && !stream.is_rehearsal()) {
            Some(&total)
                if !(model.source.progress)(
                    &format!("loading weights to {}", stream.device().id()),
                    self.bytes.get(),
                    total,
                ) =>
            {
                Err(Error::Cancelled)
            }
            _ => Ok(tensor),
        }
    }

    fn stored_name(&self, checkpoint: &Checkpoint, name: &str) -> Result<String> {
        if name == HEAD {
            let found = [HEAD, "language_model.lm_head.weight"].into_iter().find(|name| checkpoint.has(name));
            let reason = "the tensor lm_head.weight is missing, and config.json does not set tie_word_embeddings; set it if the head is the embedding";
            return found.map(String::from).ok_or_else(|| self.model.source.missing(reason));
        }
        let prefix = PREFIXES.into_iter().find(|prefix| checkpoint.has(&format!("{prefix}{EMBEDDING}")));
        Ok(format!("{}{name}", prefix.unwrap_or("model.")))
    }
}
