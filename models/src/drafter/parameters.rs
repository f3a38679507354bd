//! The table of a drafter's parameters, which allocation, the optimizer, checkpoints, the export and `check` all read.
//!
//! Parameters are views of one flat row, so that the optimizer and the all-reduce each take one call.

use std::ops::{Index, Range};

use dflash_kernels::{Stream, Tensor};

use crate::Result;
use crate::weights::Matrix;

/// Tensors start at multiples of this many elements, which is 256 bytes in bf16.
const ALIGNMENT: usize = 128;
/// That of [`Init::Normal`].
pub(super) const DEVIATION: f32 = 0.02;

/// What a parameter is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    /// A factor of matrix products, which take it in their own precision.
    Matrix,
    /// A factor of products with an output per token. Its logits are too wide for quantising them to pay, so it is never
    /// in FP8. Like an LM head, it is left to AdamW.
    Output,
    /// Anything else, which is read in f32 on every device.
    Plain,
}

/// A parameter's first value.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Init {
    /// Seeded noise.
    Normal,
    /// The same with a deviation of its own.
    Noise(f32),
    Constant(f32),
    /// A constant for each row, repeating.
    Rows(&'static [f32]),
}

/// A tensor under its name, and in its shape, in the export.
pub(crate) struct Parameter {
    pub(crate) name: String,
    pub(crate) shape: Vec<usize>,
    pub(crate) role: Role,
    pub(crate) init: Init,
    place: Place,
}

impl Parameter {
    /// Its part of a flat row, as a matrix as wide as its last dimension.
    pub(crate) fn view(&self, flat: &Tensor) -> Tensor {
        self.place.view(flat)
    }

    /// The same in a row that holds only the columns `span` of a flat one, if it lies there.
    pub(crate) fn view_in(&self, row: &Tensor, span: &Range<usize>) -> Option<Tensor> {
        span.contains(&self.place.start).then(|| Place { start: self.place.start - span.start, ..self.place }.view(row))
    }
}

#[derive(Clone, Copy)]
struct Place {
    start: usize,
    rows: usize,
    cols: usize,
}

impl Place {
    fn end(self) -> usize {
        self.start + self.rows * self.cols
    }

    /// With its padding.
    fn span(self) -> Range<usize> {
        self.start..self.end().next_multiple_of(ALIGNMENT)
    }

    fn view(self, flat: &Tensor) -> Tensor {
        flat.slice_cols(self.start..self.end()).reshape(self.rows, self.cols)
    }
}

/// An (out, in) matrix of the table, perhaps stacked from several parameters.
#[derive(Clone, Copy)]
pub(crate) struct MatrixId(usize);

/// Any other parameter.
#[derive(Clone, Copy)]
pub(crate) struct PlainId(usize);

/// The parameters in the order of the flat row. Each part of the drafter declares its own, and keeps their ids.
#[derive(Default)]
pub(crate) struct ParameterTable {
    parameters: Vec<Parameter>,
    matrices: Vec<Place>,
    plain: Vec<Place>,
    length: usize,
}

impl ParameterTable {
    /// Declares linear layers of (module, outputs) one below the other, so that one product serves them all.
    pub(crate) fn linear(&mut self, prefix: &str, modules: &[(&str, usize)], inputs: usize, init: Init) -> MatrixId {
        let start = self.length;
        for &(module, outputs) in modules {
            self.push(format!("{prefix}{module}.weight"), vec![outputs, inputs], Role::Matrix, init);
        }
        self.matrices.push(Place { start, rows: (self.length - start) / inputs, cols: inputs });
        self.length = self.length.next_multiple_of(ALIGNMENT);
        MatrixId(self.matrices.len() - 1)
    }

    /// Declares one matrix under its whole name.
    pub(crate) fn matrix(&mut self, name: String, shape: [usize; 2], init: Init) -> MatrixId {
        self.single(name, shape, Role::Matrix, init)
    }

    /// Declares a matrix of [`Role::Output`].
    pub(crate) fn output(&mut self, name: String, shape: [usize; 2]) -> MatrixId {
        self.single(name, shape, Role::Output, Init::Normal)
    }

    fn single(&mut self, name: String, shape: [usize; 2], role: Role, init: Init) -> MatrixId {
        let place = self.push(name, shape.into(), role, init);
        self.matrices.push(place);
        self.length = self.length.next_multiple_of(ALIGNMENT);
        MatrixId(self.matrices.len() - 1)
    }

    /// Declares a parameter that no matrix product takes.
    pub(crate) fn plain(&mut self, name: String, shape: Vec<usize>, init: Init) -> PlainId {
        let place = self.push(name, shape, Role::Plain, init);
        self.plain.push(place);
        self.length = self.length.next_multiple_of(ALIGNMENT);
        PlainId(self.plain.len() - 1)
    }

    /// Declares the weight of an RMS norm.
    pub(crate) fn norm(&mut self, prefix: &str, module: &str, width: usize) -> PlainId {
        self.plain(format!("{prefix}{module}.weight"), vec![width], Init::Constant(1.0))
    }

    fn push(&mut self, name: String, shape: Vec<usize>, role: Role, init: Init) -> Place {
        let (&cols, leading) = shape.split_last().expect("a parameter has a dimension");
        let place = Place { start: self.length, rows: leading.iter().product(), cols };
        self.parameters.push(Parameter { name, shape, role, init, place });
        self.length = place.end();
        place
    }

    /// The length of the flat row.
    pub(crate) fn length(&self) -> usize {
        self.length
    }

    pub(crate) fn iter(&self) -> std::slice::Iter<'_, Parameter> {
        self.parameters.iter()
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.iter().any(|parameter| parameter.name == name)
    }

    /// The parts of the flat row that hold no [`Role::Matrix`], with their padding.
    pub(crate) fn plain_parts(&self) -> impl Iterator<Item = Range<usize>> {
        self.iter().filter(|parameter| parameter.role != Role::Matrix).map(|parameter| parameter.place.span())
    }

    /// The role of each tensor of [`Views::all`].
    pub(crate) fn roles(&self) -> Vec<Role> {
        let first = |place: &Place| self.iter().find(|parameter| parameter.place.start == place.start);
        self.matrices.iter().chain(&self.plain).filter_map(first).map(|parameter| parameter.role).collect()
    }

    /// The parts of the flat row, one for each tensor of [`Views::all`], with their padding.
    pub(crate) fn spans(&self) -> impl Iterator<Item = Range<usize>> {
        self.matrices.iter().chain(&self.plain).map(|place| place.span())
    }

    /// Views of one flat row, such as that of the gradients.
    pub(crate) fn views(&self, flat: &Tensor) -> Views {
        let all = |places: &[Place]| places.iter().map(|place| place.view(flat)).collect();
        Views { matrices: all(&self.matrices), plain: all(&self.plain) }
    }
}

impl Views {
    /// The matrices, and then the rest.
    pub(crate) fn all(&self) -> impl Iterator<Item = &Tensor> {
        self.matrices.iter().chain(&self.plain)
    }

    /// Weights with these matrices as `make` turns them, and the other tensors of `plain`.
    pub(crate) fn into_weights(self, plain: Self, make: impl FnMut(Tensor) -> Result<Matrix>) -> Result<Weights> {
        Ok(Views { matrices: self.matrices.into_iter().map(make).collect::<Result<_>>()?, plain: plain.plain })
    }

    /// The same with new memory for each tensor that is no matrix.
    pub(crate) fn with_own_plain(self, stream: &Stream) -> Result<Self> {
        let plain = self.plain.iter().map(|like| stream.alloc(like.rows(), like.cols(), like.dtype()));
        Ok(Self { plain: plain.collect::<Result<_, _>>()?, ..self })
    }
}

/// A tensor for each id of a table.
pub(crate) struct Views<M = Tensor> {
    matrices: Vec<M>,
    plain: Vec<Tensor>,
}

/// The parameters as the forward pass reads them.
pub(crate) type Weights = Views<Matrix>;
pub(crate) type Gradients = Views;

impl Weights {
    /// In the order of [`Views::all`].
    pub(crate) fn all_as_matrices(&self) -> impl Iterator<Item = Matrix> {
        self.matrices.iter().cloned().chain(self.plain.iter().map(|plain| Matrix::Native(plain.clone(), 1.0)))
    }

    /// A matrix beside its gradient.
    pub(crate) fn with_gradient<'a>(&'a self, id: MatrixId, gradients: &'a Gradients) -> (&'a Matrix, &'a Tensor) {
        (&self[id], &gradients[id])
    }
}

impl<M> Index<MatrixId> for Views<M> {
    type Output = M;

    fn index(&self, id: MatrixId) -> &M {
        &self.matrices[id.0]
    }
}

impl<M> Index<PlainId> for Views<M> {
    type Output = Tensor;

    fn index(&self, id: PlainId) -> &Tensor {
        &self.plain[id.0]
    }
}

/// One parameter in host memory.
pub struct Named {
    /// As in the export.
    pub name: String,
    /// Likewise.
    pub shape: Vec<usize>,
    /// Its elements.
    pub values: Vec<f32>,
}
