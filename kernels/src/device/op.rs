//! What an operation tells a stream: how it runs, which tensors it touches, and what it costs.

use std::borrow::Cow;

use super::{OpCost, Stream};
use crate::{Dtype, Error, Result, Tensor};

/// A fused operation, written once for each back end. Its fields are its arguments. Run it with [`Stream::run`], which
/// makes the checks that `cpu` and `cuda` rely on.
pub trait Op {
    /// Refuses arguments that do not fit together. `dtype` is the device's activation type.
    fn validate(&self, dtype: Dtype) -> Result<()>;

    /// The tensors that it reads and writes. One that it writes may share no memory with another.
    fn operands(&self) -> Operands<'_> {
        Operands::default()
    }

    /// Its work, for `plan` and `kernels bench`. By default one pass over its operands.
    fn cost(&self) -> OpCost {
        OpCost::moving(self.operands().bytes())
    }

    /// The CPU twin, which touches memory only inside [`Stream::threads`].
    fn cpu(&self, stream: &Stream) -> Result<()>;

    /// Launches the CUDA kernels.
    fn cuda(&self, stream: &Stream) -> Result<()>;
}

#[derive(Clone, Copy, PartialEq)]
enum Access {
    Read,
    /// With the name of the input that it may be.
    Write(Option<&'static str>),
    Update,
}

/// The tensors of one operation by name. An optional one that is absent is left out.
#[derive(Default)]
#[non_exhaustive]
pub struct Operands<'a>(Vec<(&'static str, Cow<'a, Tensor>, Access)>);

impl<'a> Operands<'a> {
    /// Adds an input.
    pub fn read(self, name: &'static str, tensor: impl Into<Option<&'a Tensor>>) -> Self {
        self.with(name, tensor.into(), Access::Read)
    }

    /// Adds an output.
    pub fn write(self, name: &'static str, tensor: impl Into<Option<&'a Tensor>>) -> Self {
        self.with(name, tensor.into(), Access::Write(None))
    }

    /// Adds an output that may be the very tensor that is read as `input`, though not one that merely overlaps it.
    pub fn write_over(self, name: &'static str, tensor: &'a Tensor, input: &'static str) -> Self {
        self.with(name, Some(tensor), Access::Write(Some(input)))
    }

    /// Adds a tensor that is read and written in place.
    pub fn update(self, name: &'static str, tensor: impl Into<Option<&'a Tensor>>) -> Self {
        self.with(name, tensor.into(), Access::Update)
    }

    fn with(mut self, name: &'static str, tensor: Option<&'a Tensor>, access: Access) -> Self {
        self.0.extend(tensor.map(|tensor| (name, Cow::Borrowed(tensor), access)));
        self
    }

    /// The same, with views of their own that outlive the operation.
    pub(crate) fn detached(self) -> Operands<'static> {
        Operands(
            self.0.into_iter().map(|(name, tensor, access)| (name, Cow::Owned(tensor.into_owned()), access)).collect(),
        )
    }

    /// The bytes that one pass over all of them reads and writes.
    pub fn bytes(&self) -> usize {
        self.0.iter().map(|(_, tensor, access)| tensor.bytes() * if *access == Access::Update { 2 } else { 1 }).sum()
    }

    /// Whether it changes any of this tensor.
    pub(crate) fn writes(&self, tensor: &Tensor) -> bool {
        self.0.iter().any(|(_, own, access)| *access != Access::Read && own.overlaps(tensor))
    }

    /// Refuses an output that aliases another operand.
    pub(super) fn check_aliasing(&self, operation: &str) -> Result<()> {
        for (index, (name, written, access)) in self.0.iter().enumerate() {
            let others = self.0.iter().enumerate().filter(|(at, _)| *at != index && *access != Access::Read);
            for (_, (other, tensor, _)) in others {
                let is_in_place = *access == Access::Write(Some(other)) && written.is_same_view(tensor);
                if written.overlaps(tensor) && !is_in_place {
                    let fault =
                        format!("{operation} writes `{name}`, which aliases `{other}`; give each its own memory");
                    return Err(Error::Unsupported(fault));
                }
            }
        }
        Ok(())
    }
}
