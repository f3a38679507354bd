//! The number types of tensors.

use float8::{F8E4M3, F8E5M2};

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Dtype {
    /// 32-bit float.
    F32,
    /// Brain float, the activations' type on a GPU.
    Bf16,
    /// An 8-bit float, which only a GPU's products take.
    Fp8(Fp8),
    /// Token ids, positions and indices.
    U32,
}

impl Dtype {
    /// Bytes per element.
    pub fn size(self) -> usize {
        match self {
            Self::Fp8(_) => 1,
            Self::Bf16 => 2,
            Self::F32 | Self::U32 => 4,
        }
    }

    /// Elements from one row to the next. The matrix units load bf16 rows 16 bytes at a time.
    pub(crate) fn stride(self, cols: usize) -> usize {
        if self == Self::Bf16 { cols.next_multiple_of(8) } else { cols }
    }

    /// Bytes that a matrix of this type takes.
    pub fn bytes(self, rows: usize, cols: usize) -> usize {
        rows * self.stride(cols) * self.size()
    }
}

/// A Rust type that a tensor can hold.
pub trait Element: bytemuck::Pod + Send + Sync {
    /// The matching tensor type.
    const DTYPE: Dtype;
}

impl Element for f32 {
    const DTYPE: Dtype = Dtype::F32;
}

impl Element for half::bf16 {
    const DTYPE: Dtype = Dtype::Bf16;
}

impl Element for u32 {
    const DTYPE: Dtype = Dtype::U32;
}

/// The two kinds of 8-bit float.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Fp8 {
    /// Three bits of mantissa, over 18 powers of two.
    E4m3,
    /// Two bits over 32, for values such as probabilities, whose many small ones matter in sum.
    E5m2,
}

impl Fp8 {
    /// The largest value.
    pub(crate) fn largest(self) -> f32 {
        match self {
            Self::E4m3 => 448.0,
            Self::E5m2 => 57344.0,
        }
    }

    /// The nearest value of the format, with ties to even and no infinities.
    #[inline(always)]
    pub fn round(self, value: f32) -> f32 {
        match self {
            Self::E4m3 => F8E4M3::from_f32(value).to_f32(),
            Self::E5m2 => F8E5M2::from_f32(value).to_f32(),
        }
    }

    /// The type that a device keeps such values in.
    pub fn dtype(self, activations: Dtype) -> Dtype {
        if activations == Dtype::F32 { Dtype::F32 } else { Dtype::Fp8(self) }
    }
}
