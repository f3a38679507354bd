//! Brings a target's frozen tensors to a device: from its files, as noise, or in a dry run not at all.

use std::cell::Cell;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use dflash_kernels::ops::{Fill, Fp8, Quantise, Quantised, Scale};
use dflash_kernels::{Arena, Dtype, Stream, Tensor};
use parking_lot::Mutex;

use super::{Checkpoint, Matrix, Precision, Quantisation, seed_for};
use crate::{Error, Result, Source};

/// Where a checkpoint keeps the tensors that no layer owns.
#[derive(Clone, Debug)]
pub(crate) struct TensorNames {
    /// What may stand before the names of the embedding and the layers, the usual one last.
    pub(crate) prefixes: &'static [&'static str],
    pub(crate) embedding: String,
    /// The whole names that the LM head may have, the usual one first.
    pub(crate) lm_head: Vec<String>,
    /// Whether a tensor is no part of the language model, as a vision tower's.
    pub(crate) is_unused: fn(&str) -> bool,
}

/// Some rows of a stored matrix.
#[derive(Clone, Debug)]
pub(crate) struct Part {
    pub(crate) name: String,
    pub(crate) height: usize,
    pub(crate) rows: Range<usize>,
}

impl Part {
    pub(crate) fn whole(name: impl Into<String>, height: usize) -> Self {
        Self { name: name.into(), height, rows: 0..height }
    }
}

/// Where a target's weights come from.
pub(crate) struct FrozenWeights {
    source: Source,
    /// The seed of random weights, if they stand in for the real ones.
    pub(crate) random: Option<u64>,
    names: TensorNames,
    quantisation: Quantisation,
    checkpoint: Mutex<Option<Arc<Checkpoint>>>,
    /// The size in bf16 of the layers that are run, which a dry run finds and progress is shown against.
    planned_bytes: OnceLock<u64>,
}

impl FrozenWeights {
    pub(crate) fn new(source: Source, random: Option<u64>, names: TensorNames, quantisation: Quantisation) -> Self {
        Self { source, random, names, quantisation, checkpoint: Mutex::default(), planned_bytes: OnceLock::new() }
    }

    /// Its files, opened on first use.
    pub(crate) fn checkpoint(&self) -> Result<Arc<Checkpoint>> {
        let mut slot = self.checkpoint.lock();
        if let Some(checkpoint) = &*slot {
            return Ok(checkpoint.clone());
        }
        let mut checkpoint = Checkpoint::open(&self.source)?;
        checkpoint.quantisation = self.quantisation;
        Ok(slot.insert(Arc::new(checkpoint)).clone())
    }

    pub(crate) fn loader<'a>(&'a self, precision: Precision, stream: &'a Stream) -> Loader<'a> {
        Loader { weights: self, precision, stream, bytes: None }
    }

    /// Calls `load` with a loader that reports its progress.
    pub(crate) fn with_progress<T>(
        &self,
        precision: Precision,
        stream: &Stream,
        load: impl FnOnce(&Loader<'_>) -> Result<T>,
    ) -> Result<T> {
        let bytes = Cell::new(0);
        let loaded = load(&Loader { bytes: Some(&bytes), ..self.loader(precision, stream) })?;
        self.planned_bytes.get_or_init(|| bytes.get());
        Ok(loaded)
    }

    fn stored_name(&self, checkpoint: &Checkpoint, name: &str) -> Result<String> {
        let TensorNames { prefixes, embedding, lm_head, .. } = &self.names;
        if name == lm_head[0] {
            let reason = format!(
                "the tensor {name} is missing, and config.json does not set tie_word_embeddings; set it if the LM head \
                 is the embedding"
            );
            return lm_head
                .iter()
                .find(|name| checkpoint.has(name))
                .cloned()
                .ok_or_else(|| self.source.missing(reason));
        }
        let prefix = prefixes.iter().find(|prefix| checkpoint.has(&format!("{prefix}{embedding}")));
        Ok(format!("{}{name}", prefix.or(prefixes.last()).unwrap_or(&"")))
    }
}

/// Borrows tensors from the device's store, and fills those that no other node has.
pub(crate) struct Loader<'a> {
    weights: &'a FrozenWeights,
    precision: Precision,
    pub(crate) stream: &'a Stream,
    /// The bytes so far, where progress is reported.
    bytes: Option<&'a Cell<u64>>,
}

impl Loader<'_> {
    /// A matrix in the device's activation type whatever the precision, such as the embedding.
    pub(crate) fn table(&self, name: &str, shape: (usize, usize)) -> Result<Tensor> {
        self.native(&[Part::whole(name, shape.0)], shape)
    }

    /// The parts one below the other and times `scale`, so that one product serves them all. Several are padded with
    /// zeros to a multiple of 16 rows, which the matrix units prefer. `backward` says that gradients will pass through.
    pub(crate) fn matrix(&self, parts: &[Part], cols: usize, scale: f32, backward: bool) -> Result<Matrix> {
        let rows = parts.iter().map(|part| part.rows.len()).sum::<usize>();
        let rows = if parts.len() > 1 { rows.next_multiple_of(16) } else { rows };
        if self.precision == Precision::Native {
            return Ok(Matrix::Native(self.native(parts, (rows, cols))?, scale));
        }
        let quantised = |transpose| self.quantised(parts, (rows, cols), scale, transpose);
        let matrix = Matrix::Fp8 { rows: quantised(false)?, columns: backward.then(|| quantised(true)).transpose()? };
        self.advance(rows * cols).map(|()| matrix)
    }

    /// The parts in FP8. They pass through working memory in the device's own type, one matrix at a time.
    fn quantised(
        &self,
        parts: &[Part],
        (rows, cols): (usize, usize),
        scale: f32,
        transpose: bool,
    ) -> Result<Quantised> {
        let stream = self.stream;
        let phantom = |rows, cols, dtype| Ok::<_, Error>(Tensor::phantom(rows, cols, dtype));
        let like = Quantised::room(&phantom(rows, cols, stream.dtype())?, transpose, Fp8::E4m3, stream, phantom)?;
        let frozen = |what: &str, like: &Tensor, fill: &dyn Fn(&Tensor) -> Result<()>| {
            let key = self.key(&format!("{} fp8 {what}, transposed: {transpose}", parts[0].name));
            stream.frozen(&key, (like.rows(), like.cols()), like.dtype(), fill)
        };
        // The scales are filled together with the values.
        let scales = frozen("scales", &like.scales, &|_| Ok(()))?;
        let values = frozen("values", &like.values, &|values| {
            let bytes = stream.dtype().bytes(rows, cols);
            let working = if stream.is_dry_run() { Arena::measuring(stream) } else { Arena::new(stream, bytes)? };
            let x = &working.take(rows, cols)?;
            self.fill_matrix(parts, x)?;
            let out = &Quantised { values: values.clone(), scales: scales.clone(), format: like.format };
            stream.run(Quantise { x, transpose, out })?;
            if scale != 1.0 {
                stream.run(Scale::new(&scales, scale))?;
            }
            Ok(stream.synchronize()?)
        })?;
        Ok(Quantised { values, scales, format: like.format })
    }

    fn native(&self, parts: &[Part], shape: (usize, usize)) -> Result<Tensor> {
        let key = self.key(&parts[0].name);
        let tensor = self.stream.frozen(&key, shape, self.stream.dtype(), |tensor| self.fill_matrix(parts, tensor))?;
        self.advance(tensor.count()).map(|()| tensor)
    }

    fn fill_matrix(&self, parts: &[Part], tensor: &Tensor) -> Result<()> {
        self.fill(
            |seed| Fill::normal(tensor, seed_for(&parts[0].name, seed), 0.02),
            |checkpoint| {
                let mut end = 0;
                parts.iter().try_for_each(|Part { name, height, rows }| {
                    end += rows.len();
                    let to = tensor.slice_rows(end - rows.len()..end);
                    let name = self.weights.stored_name(checkpoint, name)?;
                    checkpoint.copy_rows(&name, *height, rows.clone(), &to, self.stream)
                })
            },
        )
    }

    /// Small f32 tensors of the given stored shapes, joined as `rows` rows, with each value put through `map`.
    pub(crate) fn floats(
        &self,
        parts: &[(String, Vec<usize>)],
        rows: usize,
        map: impl Fn(f32) -> f32,
    ) -> Result<Tensor> {
        self.small(parts, rows, map, |tensor, seed| Fill::normal(tensor, seed_for(&parts[0].0, seed), 0.5))
    }

    /// A norm's weight, which is stored less `offset`.
    pub(crate) fn norm_weight(&self, name: &str, width: usize, offset: f32) -> Result<Tensor> {
        self.small(&[(name.into(), vec![width])], 1, |value| value + offset, |tensor, _| Fill::constant(tensor, 1.0))
    }

    fn small(
        &self,
        parts: &[(String, Vec<usize>)],
        rows: usize,
        map: impl Fn(f32) -> f32,
        random: impl FnOnce(&Tensor, u64) -> Fill<'_>,
    ) -> Result<Tensor> {
        let count: usize = parts.iter().map(|(_, shape)| shape.iter().product::<usize>()).sum();
        self.stream.frozen(&self.key(&parts[0].0), (rows, count / rows), Dtype::F32, |tensor| {
            self.fill(
                |seed| random(tensor, seed),
                |checkpoint| {
                    let mut values = Vec::new();
                    for (name, shape) in parts {
                        let stored = checkpoint.read(&self.weights.stored_name(checkpoint, name)?, shape)?;
                        values.extend(stored.into_iter().map(&map));
                    }
                    Ok(self.stream.write(tensor, &values)?)
                },
            )
        })
    }

    /// A tensor's name in the device's store.
    fn key(&self, name: &str) -> String {
        format!("{} {:?} {name}", self.weights.source.name(), self.weights.random)
    }

    fn fill<'t>(
        &self,
        random: impl FnOnce(u64) -> Fill<'t>,
        read: impl FnOnce(&Checkpoint) -> Result<()>,
    ) -> Result<()> {
        match self.weights.random {
            Some(seed) => Ok(self.stream.run(random(seed))?),
            None if self.stream.is_dry_run() => Ok(()),
            None => read(&*self.weights.checkpoint()?),
        }
    }

    fn advance(&self, values: usize) -> Result<()> {
        let Some(bytes) = self.bytes else { return Ok(()) };
        bytes.set(bytes.get() + 2 * values as u64);
        let label = || format!("loading weights to {}", self.stream.device().id());
        match self.weights.planned_bytes.get().filter(|_| !self.stream.is_dry_run()) {
            Some(&total) if !(self.weights.source.progress)(&label(), bytes.get(), total) => Err(Error::Cancelled),
            _ => Ok(()),
        }
    }
}
