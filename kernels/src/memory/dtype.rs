//! The number types of tensors.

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
    /// The largest value, the exponent of the least normal one, and the bits of mantissa.
    pub(crate) fn limits(self) -> (f32, i32, i32) {
        match self {
            Self::E4m3 => (448.0, -6, 3),
            Self::E5m2 => (57344.0, -14, 2),
        }
    }

    /// The nearest value of the format, with ties to even and no infinities.
    #[inline(always)]
    pub fn round(self, value: f32) -> f32 {
        let (largest, least_exponent, mantissa) = self.limits();
        let exponent = ((value.to_bits() >> 23 & 0xff) as i32 - 127).clamp(least_exponent, 16);
        let spacing = f32::from_bits(((exponent - mantissa + 127) as u32) << 23);
        ((value / spacing).round_ties_even() * spacing).clamp(-largest, largest)
    }

    /// The type that a device keeps such values in.
    pub fn dtype(self, activations: Dtype) -> Dtype {
        if activations == Dtype::F32 { Dtype::F32 } else { Dtype::Fp8(self) }
    }
}
