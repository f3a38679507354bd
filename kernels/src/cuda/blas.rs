//! Matrix products by cuBLASLt, with the algorithm of our choice.

use std::ffi::c_void;
use std::fmt;

use cudarc::cublaslt::result;
use cudarc::cublaslt::sys::{self, cublasLtMatmulDescAttributes_t as DescAttribute};
use cudarc::cublaslt::sys::{cublasLtMatmulPreferenceAttributes_t as Preference, cudaDataType};

use super::gpu::OnDrop;
use super::libraries::CUBLAS_LT;
use super::{Handle, Queue};
use crate::memory::Fp8;
use crate::{Dtype, Error, Result, Tensor};

/// Each stream's workspace; NVIDIA recommends 32 MiB for Hopper.
pub(super) const WORKSPACE_BYTES: usize = 32 << 20;
/// Column slices of merged projections start at multiples of 16 bytes, and no better.
const ALIGNMENT: u32 = 16;

/// One of cuBLASLt's ways to multiply. It stays valid for as long as the library's version does.
#[derive(Clone, Copy)]
pub(crate) struct Algorithm(sys::cublasLtMatmulAlgo_t);

impl fmt::Display for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let digest =
            self.0.data.iter().fold(0u64, |sum, &word| (sum ^ word).wrapping_mul(0x100_0000_01b3).rotate_left(29));
        write!(f, "cublasLt-{:08x}", (digest ^ digest >> 32) as u32)
    }
}

/// The operands of `out = a b + add`, each row-major, with `a` and `b` perhaps read transposed.
pub(crate) struct Product<'a> {
    pub(crate) a: (&'a Tensor, bool),
    pub(crate) b: (&'a Tensor, bool),
    pub(crate) add: Option<&'a Tensor>,
    /// What multiplies `a b`, and what `add`.
    pub(crate) factors: [f32; 2],
    pub(crate) out: &'a Tensor,
    pub(crate) fp8: Option<Fp8Options<'a>>,
}

/// What only a product of FP8 factors has.
#[derive(Clone, Copy)]
pub(crate) struct Fp8Options<'a> {
    /// Leaves out the periodic promotion of the sums to full f32.
    pub(crate) fast: bool,
    /// A scale for each row of the result, and one for each column.
    pub(crate) scales: Option<[&'a Tensor; 2]>,
}

/// A product as cuBLASLt sees it. It is column-major, so it is asked for the transpose, `outᵀ = bᵀ aᵀ`.
struct Described {
    operation: sys::cublasLtMatmulDesc_t,
    /// In cuBLASLt's order: b, a, add, out.
    layouts: Vec<sys::cublasLtMatrixLayout_t>,
}

impl Described {
    fn new(product: &Product<'_>) -> Result<Self> {
        let operation =
            result::create_matmul_desc(sys::cublasComputeType_t::CUBLAS_COMPUTE_32F, cudaDataType::CUDA_R_32F)?;
        let mut described = Self { operation, layouts: Vec::new() };
        // A cublasOperation_t of 1 means transposed.
        described.set(DescAttribute::CUBLASLT_MATMUL_DESC_TRANSA, i32::from(product.b.1))?;
        described.set(DescAttribute::CUBLASLT_MATMUL_DESC_TRANSB, i32::from(product.a.1))?;
        if let Some(Fp8Options { fast, scales }) = product.fp8 {
            described.set(DescAttribute::CUBLASLT_MATMUL_DESC_FAST_ACCUM, i8::from(fast))?;
            if let Some([of_rows, of_cols]) = scales {
                let vectors = sys::cublasLtMatmulMatrixScale_t::CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F as i32;
                described.set(DescAttribute::CUBLASLT_MATMUL_DESC_A_SCALE_MODE, vectors)?;
                described.set(DescAttribute::CUBLASLT_MATMUL_DESC_B_SCALE_MODE, vectors)?;
                described.set(DescAttribute::CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, of_cols.address())?;
                described.set(DescAttribute::CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, of_rows.address())?;
            }
        }
        for tensor in [product.b.0, product.a.0, product.add.unwrap_or(product.out), product.out] {
            let dtype = match tensor.dtype() {
                Dtype::Bf16 => cudaDataType::CUDA_R_16BF,
                Dtype::Fp8(Fp8::E4m3) => cudaDataType::CUDA_R_8F_E4M3,
                Dtype::Fp8(Fp8::E5m2) => cudaDataType::CUDA_R_8F_E5M2,
                Dtype::F32 | Dtype::U32 => cudaDataType::CUDA_R_32F,
            };
            let rows = tensor.cols() as u64;
            let cols = tensor.rows() as u64;
            let stride = tensor.stride() as i64;
            described.layouts.push(result::create_matrix_layout(dtype, rows, cols, stride)?);
        }
        Ok(described)
    }

    fn set<T>(&self, attribute: DescAttribute, value: T) -> Result<()> {
        // SAFETY: the library reads the size given, and refuses one that is not the attribute's.
        Ok(unsafe {
            result::set_matmul_desc_attribute(self.operation, attribute, (&raw const value).cast(), size_of::<T>())
        }?)
    }
}

impl Drop for Described {
    fn drop(&mut self) {
        // SAFETY: each was created once and is destroyed once.
        unsafe {
            for &layout in &self.layouts {
                let _ = result::destroy_matrix_layout(layout);
            }
            let _ = result::destroy_matmul_desc(self.operation);
        }
    }
}

/// A GPU's cuBLASLt handle, which streams may share because each brings its own workspace.
pub(crate) struct Blas(Handle<sys::cublasLtHandle_t>);

impl Blas {
    pub(super) fn new() -> Result<Self> {
        CUBLAS_LT.load()?;
        Ok(Self(Handle(result::create_handle()?)))
    }

    pub(super) fn version(&self) -> usize {
        // SAFETY: the library is loaded.
        unsafe { sys::cublasLtGetVersion() }
    }

    /// Up to `count` algorithms for tensors of these shapes, in the library's order of preference.
    pub(crate) fn algorithms(&self, product: &Product<'_>, count: usize) -> Result<Vec<Algorithm>> {
        let described = Described::new(product)?;
        let preference = result::create_matmul_pref()?;
        // SAFETY: destroyed once, after its last use.
        let _destroy = OnDrop(|| unsafe { result::destroy_matmul_pref(preference) }.unwrap_or_default());
        let layouts = &described.layouts;
        let mut found = 0;
        let workspace = WORKSPACE_BYTES;
        // Partial sums stay in f32.
        let reduction = sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32;
        // SAFETY: each attribute has the documented size, and `results` has room for `count` entries.
        unsafe {
            let limit = Preference::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES;
            result::set_matmul_pref_attribute(preference, limit, (&raw const workspace).cast(), 8)?;
            for (attribute, value) in [
                (Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, ALIGNMENT),
                (Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, ALIGNMENT),
                (Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, ALIGNMENT),
                (Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, ALIGNMENT),
                (Preference::CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, reduction),
            ] {
                result::set_matmul_pref_attribute(preference, attribute, (&raw const value).cast(), 4)?;
            }
            let mut results: Vec<sys::cublasLtMatmulHeuristicResult_t> = vec![std::mem::zeroed(); count];
            sys::cublasLtMatmulAlgoGetHeuristic(
                self.0.0,
                described.operation,
                layouts[0],
                layouts[1],
                layouts[2],
                layouts[3],
                preference,
                count as i32,
                results.as_mut_ptr(),
                &mut found,
            )
            .result()?;
            Ok(results[..found as usize].iter().map(|result| Algorithm(result.algo)).collect())
        }
    }

    /// Multiplies with `algorithm`, which was tuned at the size of a bucket. Where that one cannot do the exact size,
    /// the library's first choice does.
    pub(crate) fn multiply(&self, queue: &Queue, product: &Product<'_>, algorithm: Algorithm) -> Result<()> {
        match self.multiply_with(queue, product, algorithm) {
            Err(Error::Blas(refusal)) if refusal.0 == sys::cublasStatus_t::CUBLAS_STATUS_NOT_SUPPORTED => {
                self.multiply_with(queue, product, *self.algorithms(product, 1)?.first().ok_or(refusal)?)
            }
            result => result,
        }
    }

    fn multiply_with(&self, queue: &Queue, product: &Product<'_>, algorithm: Algorithm) -> Result<()> {
        let tensors = [product.b.0, product.a.0, product.add.unwrap_or(product.out), product.out];
        tensors.iter().try_for_each(|tensor| queue.expect_here(tensor))?;
        let described = Described::new(product)?;
        let [b, a, add, out] = tensors.map(|tensor| tensor.address() as *mut c_void);
        let alpha = product.factors[0];
        let beta = product.add.map_or(0.0, |_| product.factors[1]);
        // SAFETY: the layouts describe exactly these tensors, and the workspace belongs to this stream.
        Ok(unsafe {
            result::matmul(
                self.0.0,
                described.operation,
                (&raw const alpha).cast(),
                (&raw const beta).cast(),
                b,
                described.layouts[0],
                a,
                described.layouts[1],
                add,
                described.layouts[2],
                out,
                described.layouts[3],
                &algorithm.0,
                queue.workspace().address as *mut c_void,
                WORKSPACE_BYTES,
                queue.bound()?.cast(),
            )
        }?)
    }
}

impl Drop for Blas {
    fn drop(&mut self) {
        // SAFETY: destroyed once, after every queue of the GPU.
        let _ = unsafe { result::destroy_handle(self.0.0) };
    }
}
