//! Brings a target's frozen tensors to a device: from its files, as noise, or in a dry run not at all.

use std::cell::Cell;

use dflash_kernels::ops::{BoundRows, Fill, Fp8, Quantise, QuantiseBounded, Quantised, Scale};
use dflash_kernels::{Dtype, Stream, Tensor};

use super::packed::Stack;
use super::{Checkpoint, Frozen, FrozenWeights, Matrix, Part, Precision, seed_for};
use crate::{Error, Result};

/// That of random weights.
pub(super) const DEVIATION: f32 = 0.02;

/// How a target's matrices are held and multiplied.
#[derive(Clone, Copy)]
pub(crate) struct Form {
    pub(crate) precision: Precision,
    /// Whether those that are stored in 4 bits stay so.
    pub(crate) keeps_4bit: bool,
}

impl From<Precision> for Form {
    fn from(precision: Precision) -> Self {
        Self { precision, keeps_4bit: false }
    }
}

/// Borrows tensors from the device's store, and fills those that no other node has.
pub(crate) struct Loader<'a> {
    pub(super) weights: &'a FrozenWeights,
    pub(crate) precision: Precision,
    pub(super) keeps_4bit: bool,
    pub(crate) stream: &'a Stream,
    /// Where progress is reported: the bytes so far, and all that there will be.
    pub(super) bytes: Option<(&'a Cell<u64>, Option<u64>)>,
}

/// Gives the parts of the matrix of this number, and may ask which tensors the checkpoint has.
pub(super) type PartsOf<'a> = &'a dyn Fn(usize, &dyn Fn(&str) -> bool) -> Vec<Part>;

/// Fills a part of a matrix, given its number.
type Filler<'a> = &'a dyn Fn(usize, &Tensor) -> Result<()>;

/// The rows of parts one below the other. Several are padded to a multiple of 16, which the matrix units prefer.
fn height_of(parts: &[Part]) -> usize {
    let rows = parts.iter().map(Part::len).sum::<usize>();
    if parts.len() > 1 { rows.next_multiple_of(16) } else { rows }
}

/// What tells a matrix from the model's others.
fn label_of(parts: &[Part]) -> String {
    match parts[0].rows.start {
        0 => parts[0].name.clone(),
        first => format!("{} from row {first}", parts[0].name),
    }
}

impl Loader<'_> {
    /// A matrix in the device's activation type whatever the precision, such as the embedding.
    pub(crate) fn table(&self, name: &str, shape: (usize, usize)) -> Result<Tensor> {
        self.unquantised(&[Part::whole(name, shape.0)], shape)
    }

    /// The same from several parts, which zeros follow.
    pub(crate) fn unquantised(&self, parts: &[Part], shape: (usize, usize)) -> Result<Tensor> {
        self.native(&label_of(parts), 1, shape, &|_, to| self.fill_matrix(&parts[0].name, 0, &|_, _| parts.into(), to))
    }

    /// The parts one below the other and times `scale`, so that one product serves them all. `backward` says that
    /// gradients will pass through.
    pub(crate) fn matrix(&self, parts: &[Part], cols: usize, scale: f32, backward: bool) -> Result<Matrix> {
        let shape = (height_of(parts), cols);
        if self.precision == Precision::Native {
            return Ok(Matrix::Native(self.unquantised(parts, shape)?, scale));
        }
        let fill: Filler<'_> = &|_, to| self.fill_matrix(&parts[0].name, 0, &|_, _| parts.into(), to);
        let quantised = |transpose| self.quantised(&label_of(parts), 1, shape, scale, transpose, fill);
        let matrix = Matrix::Fp8 { rows: quantised(false)?, columns: backward.then(|| quantised(true)).transpose()? };
        self.advance(shape.0 * cols).map(|()| matrix)
    }

    /// The same for a layer's product, which may stay in 4 bits.
    pub(crate) fn linear(&self, parts: &[Part], cols: usize, scale: f32) -> Result<Frozen> {
        let stack = Stack {
            label: &label_of(parts),
            count: 1,
            shape: (height_of(parts), cols),
            scale,
            parts_of: &|_, _| parts.into(),
        };
        self.packed(&stack)?.map_or_else(|| self.matrix(parts, cols, scale, false).map(Frozen::Ready), Ok)
    }

    /// `count` such matrices of one shape, one below the other.
    pub(crate) fn stack(
        &self,
        label: &str,
        count: usize,
        shape: (usize, usize),
        parts_of: PartsOf<'_>,
    ) -> Result<Frozen> {
        if let Some(packed) = self.packed(&Stack { label, count, shape, scale: 1.0, parts_of })? {
            return Ok(packed);
        }
        let fill: Filler<'_> = &|index, to| self.fill_matrix(label, index, parts_of, to);
        if self.precision == Precision::Native {
            return Ok(Frozen::Ready(Matrix::Native(self.native(label, count, shape, fill)?, 1.0)));
        }
        let rows = self.quantised(label, count, shape, 1.0, false, fill)?;
        self.advance(rows.values.count()).map(|()| Frozen::Ready(Matrix::Fp8 { rows, columns: None }))
    }

    /// Those of `count` matrices that are filled. A dry run learns all from the first.
    pub(super) fn filled(&self, count: usize) -> std::ops::Range<usize> {
        0..if self.stream.is_dry_run() { 1 } else { count }
    }

    /// Working memory that is gone before any node takes its arena, and so is not planned.
    pub(super) fn temporary(&self, rows: usize, cols: usize, dtype: Dtype) -> Result<Tensor> {
        Ok(if self.stream.is_dry_run() {
            Tensor::phantom(rows, cols, dtype)
        } else {
            self.stream.alloc(rows, cols, dtype)?
        })
    }

    /// Matrices in FP8. They pass through working memory in the device's own type, one at a time.
    fn quantised(
        &self,
        label: &str,
        count: usize,
        (rows, cols): (usize, usize),
        scale: f32,
        transpose: bool,
        fill: Filler<'_>,
    ) -> Result<Quantised> {
        let stream = self.stream;
        let phantom = |rows, cols, dtype| Ok::<_, Error>(Tensor::phantom(rows, cols, dtype));
        let like =
            Quantised::room(&phantom(count * rows, cols, stream.dtype())?, transpose, Fp8::E4m3, stream, phantom)?;
        let frozen = |what: &str, like: &Tensor, fill: &dyn Fn(&Tensor) -> Result<()>| {
            let key = self.key(&format!("{label} fp8 {what}, transposed: {transpose}"));
            stream.frozen(&key, (like.rows(), like.cols()), like.dtype(), fill)
        };
        // The scales are filled together with the values.
        let scales = frozen("scales", &like.scales, &|_| Ok(()))?;
        let values = frozen("values", &like.values, &|values| {
            let x = &self.temporary(rows, cols, stream.dtype())?;
            let all = Quantised { values: values.clone(), scales: scales.clone(), format: like.format };
            let each = values.rows() / count;
            for index in self.filled(count) {
                fill(index, x)?;
                let out = &all.slice_rows(index * each..(index + 1) * each);
                if transpose {
                    stream.run(Quantise { x, transpose, out }).and_then(|()| stream.run(BoundRows::new(out)))
                } else {
                    stream.run(QuantiseBounded::new(x, out))
                }?;
            }
            if scale != 1.0 {
                stream.run(Scale::new(&scales, scale))?;
            }
            Ok(stream.synchronize()?)
        })?;
        Ok(Quantised { values, scales, format: like.format })
    }

    fn native(&self, label: &str, count: usize, (rows, cols): (usize, usize), fill: Filler<'_>) -> Result<Tensor> {
        let tensor = self.stream.frozen(&self.key(label), (count * rows, cols), self.stream.dtype(), |all| {
            self.filled(count).try_for_each(|index| fill(index, &all.slice_rows(index * rows..(index + 1) * rows)))
        })?;
        self.advance(tensor.count()).map(|()| tensor)
    }

    /// Random weights take their seed from `name` and `index`.
    fn fill_matrix(&self, name: &str, index: usize, parts_of: PartsOf<'_>, tensor: &Tensor) -> Result<()> {
        self.fill(
            |seed| Fill::normal(tensor, seed_for(name, seed ^ ((index as u64) << 32)), DEVIATION),
            |checkpoint| {
                let mut end = 0;
                self.stored_parts(checkpoint, parts_of, index).iter().try_for_each(|part| {
                    end += part.len();
                    let to = tensor.slice_rows(end - part.len()..end);
                    checkpoint.copy_part(&self.weights.stored_name(checkpoint, &part.name)?, part, &to, self.stream)
                })
            },
        )
    }

    pub(super) fn stored_parts(&self, checkpoint: &Checkpoint, parts_of: PartsOf<'_>, index: usize) -> Vec<Part> {
        parts_of(index, &|name| self.weights.stored_name(checkpoint, name).is_ok_and(|name| checkpoint.has(&name)))
    }

    /// Small f32 tensors of the given stored shapes, joined as `rows` rows after `adjust` has changed each.
    pub(crate) fn floats(
        &self,
        parts: &[(String, Vec<usize>)],
        rows: usize,
        adjust: impl Fn(&mut [f32]),
    ) -> Result<Tensor> {
        self.small(parts, rows, adjust, |tensor, seed| Fill::normal(tensor, seed_for(&parts[0].0, seed), 0.5))
    }

    /// The same for one row of biases. Random ones are small, or they would drown the tokens, which would then all
    /// choose the same experts.
    pub(crate) fn biases(&self, parts: &[(String, Vec<usize>)], adjust: impl Fn(&mut [f32])) -> Result<Tensor> {
        self.small(parts, 1, adjust, |tensor, seed| Fill::normal(tensor, seed_for(&parts[0].0, seed), DEVIATION))
    }

    /// One f32 row that is stored less `offset`, such as a norm's weight. Among random weights it is all ones.
    pub(crate) fn vector(&self, name: &str, width: usize, offset: f32) -> Result<Tensor> {
        let adjust = |values: &mut [f32]| values.iter_mut().for_each(|value| *value += offset);
        self.small(&[(name.into(), vec![width])], 1, adjust, |tensor, _| Fill::constant(tensor, 1.0))
    }

    /// The weight of a norm that has none.
    pub(crate) fn ones(&self, width: usize) -> Result<Tensor> {
        let fill = |tensor: &Tensor| self.stream.run(Fill::constant(tensor, 1.0));
        Ok(self.stream.frozen(&format!("{width} ones"), (1, width), Dtype::F32, fill)?)
    }

    fn small(
        &self,
        parts: &[(String, Vec<usize>)],
        rows: usize,
        adjust: impl Fn(&mut [f32]),
        random: impl FnOnce(&Tensor, u64) -> Fill<'_>,
    ) -> Result<Tensor> {
        let count: usize = parts.iter().map(|(_, shape)| shape.iter().product::<usize>()).sum();
        self.stream.frozen(&self.key(&parts[0].0), (rows, count / rows), Dtype::F32, |tensor| {
            self.fill(
                |seed| random(tensor, seed),
                |checkpoint| {
                    let mut values = Vec::new();
                    for (name, shape) in parts {
                        let mut stored = checkpoint.read(&self.weights.stored_name(checkpoint, name)?, shape)?;
                        adjust(&mut stored);
                        values.extend(stored);
                    }
                    Ok(self.stream.write(tensor, &values)?)
                },
            )
        })
    }

    /// A tensor's name in the device's store.
    pub(super) fn key(&self, name: &str) -> String {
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

    pub(super) fn advance(&self, values: usize) -> Result<()> {
        let Some((bytes, total)) = self.bytes else { return Ok(()) };
        bytes.set(bytes.get() + 2 * values as u64);
        let label = || format!("loading weights to {}", self.stream.device().id());
        match total.filter(|_| !self.stream.is_dry_run()) {
            Some(total) if !(self.weights.source.progress)(&label(), bytes.get(), total) => Err(Error::Cancelled),
            _ => Ok(()),
        }
    }
}
