//! How Hopper's bulk copy engine (TMA) finds the tiles of a matrix.

use cudarc::driver::sys;

use super::{Argument, ArgumentKind};
use crate::{Dtype, Error, Result, Tensor};

/// A kernel argument, `Map` in `tiles.cuh`.
pub(crate) struct TileMap(sys::CUtensorMap);

impl TileMap {
    /// Tiles of `rows` rows of a matrix of floats, in the swizzled panels of `Tile`. Past its edges they hold zeros.
    /// A kernel that does not copy in bulk has the parameter too, and gets an empty one.
    pub(crate) fn new(tensor: &Tensor, rows: usize, is_used: bool) -> Result<Self> {
        let mut map = sys::CUtensorMap { opaque: [0; 16] };
        if !is_used {
            return Ok(Self(map));
        }
        let (dtype, element) = match tensor.dtype() {
            dtype @ Dtype::Fp8(_) => (dtype, sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT8),
            Dtype::F32 => (Dtype::F32, sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_FLOAT32),
            _ => (Dtype::Bf16, sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_BFLOAT16),
        };
        tensor.expect("a matrix copied in bulk", tensor.rows(), tensor.cols(), dtype)?;
        let sizes = [tensor.cols() as u64, tensor.rows() as u64];
        let pitch = [tensor.pitch() as u64];
        // SAFETY: the arrays have the lengths that a rank of 2 asks for, and the call only fills in `map`.
        let status = unsafe {
            sys::cuTensorMapEncodeTiled(
                &mut map,
                element,
                2,
                tensor.address() as *mut _,
                sizes.as_ptr(),
                pitch.as_ptr(),
                [128 / dtype.size() as u32, rows as u32].as_ptr(),
                [1, 1].as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
                sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        };
        status.result().map(|()| Self(map)).map_err(Error::from)
    }
}

impl Argument for TileMap {
    fn kind(&self) -> ArgumentKind {
        ArgumentKind::TensorMap
    }

    fn words(&self) -> [u64; 2] {
        [0; 2]
    }

    fn long(&self) -> Option<&[u64]> {
        Some(&self.0.opaque)
    }
}
