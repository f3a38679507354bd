//! An attention layer's KV cache, in the activations' type or in FP8.

use super::Fp8;
use crate::{Dtype, Result, Stream, Tensor};

/// The cached keys and values of one layer.
///
/// In the activations' type a row is a token, with its heads side by side. In FP8 a row is one head of one token, and a
/// head's tokens follow each other, so that a warp reads one unbroken stretch of memory.
#[derive(Clone)]
pub struct KvTable {
    pub(super) k: Tensor,
    pub(super) v: Tensor,
    /// In FP8, an f32 row per head: for each token the key's scale, then the value's.
    pub(super) scales: Option<Tensor>,
    pub(super) head_dim: usize,
}

impl KvTable {
    /// The widest head that can be kept in FP8.
    pub const WIDEST_IN_FP8: usize = 256;

    /// Room for so many tokens.
    pub fn new(tokens: usize, heads: usize, head_dim: usize, is_fp8: bool, stream: &Stream) -> Result<Self> {
        let both = match is_fp8 {
            true => stream.alloc(heads * tokens, 2 * head_dim, Fp8::E4m3.dtype(stream.dtype()))?,
            false => stream.alloc(tokens, 2 * heads * head_dim, stream.dtype())?,
        };
        let [k, v] = both.split([both.cols() / 2; 2]);
        let scales = is_fp8.then(|| stream.alloc(heads, 2 * tokens, Dtype::F32)).transpose()?;
        Ok(Self { k, v, scales, head_dim })
    }

    /// What each token takes on a device whose activations have this type.
    pub fn token_bytes(heads: usize, head_dim: usize, is_fp8: bool, dtype: Dtype) -> usize {
        match is_fp8 {
            true => Fp8::E4m3.dtype(dtype).bytes(heads, 2 * head_dim) + Dtype::F32.bytes(heads, 2),
            false => dtype.bytes(1, 2 * heads * head_dim),
        }
    }

    pub(super) fn tokens(&self) -> usize {
        self.scales.as_ref().map_or(self.k.rows(), |scales| scales.cols() / 2)
    }

    pub(super) fn heads(&self) -> usize {
        self.scales.as_ref().map_or(self.k.cols() / self.head_dim, Tensor::rows)
    }
}
