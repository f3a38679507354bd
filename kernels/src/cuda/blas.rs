//! Matrix products by cuBLASLt, with the algorithm of our choice.

use std::ffi::c_void;
use std::fmt;

use cudarc::cublaslt::sys::{
    self, cublasLtHandle_t as RawHandle, cublasLtMatmulDesc_t as Operation,
    cublasLtMatmulDescAttributes_t as DescAttribute, cublasLtMatmulPreference_t as Preferences,
    cublasLtMatmulPreferenceAttributes_t as Preference, cublasLtMatrixLayout_t as Layout, cublasStatus_t as Status,
    cudaDataType,
};

use super::gpu::OnDrop;
use super::libraries::functions;
use super::{Handle, Queue, gate};
use crate::memory::Fp8;
use crate::{Dtype, Error, Result, Tensor};

functions! { CUBLAS_LT:
    fn cublasLtCreate(handle: *mut RawHandle) -> Status;
    fn cublasLtDestroy(handle: RawHandle) -> Status;
    fn cublasLtMatmulDescCreate(operation: *mut Operation, sums: sys::cublasComputeType_t, scales: cudaDataType) -> Status;
    fn cublasLtMatmulDescSetAttribute(operation: Operation, key: DescAttribute, value: *const c_void, size: usize) -> Status;
    fn cublasLtMatmulDescDestroy(operation: Operation) -> Status;
    fn cublasLtMatrixLayoutCreate(layout: *mut Layout, dtype: cudaDataType, rows: u64, cols: u64, stride: i64) -> Status;
    fn cublasLtMatrixLayoutDestroy(layout: Layout) -> Status;
    fn cublasLtMatmulPreferenceCreate(preferences: *mut Preferences) -> Status;
    fn cublasLtMatmulPreferenceSetAttribute(preferences: Preferences, key: Preference, value: *const c_void, size: usize) -> Status;
    fn cublasLtMatmulPreferenceDestroy(preferences: Preferences) -> Status;
    fn cublasLtMatmulAlgoGetHeuristic(
        handle: RawHandle, operation: Operation, a: Layout, b: Layout, c: Layout, d: Layout, preferences: Preferences,
        count: i32, results: *mut sys::cublasLtMatmulHeuristicResult_t, found: *mut i32,
    ) -> Status;
    fn cublasLtMatmulAlgoConfigGetAttribute(
        algorithm: *const sys::cublasLtMatmulAlgo_t, key: sys::cublasLtMatmulAlgoConfigAttributes_t, value: *mut c_void,
        size: usize, written: *mut usize,
    ) -> Status;
    fn cublasLtMatmulAlgoConfigSetAttribute(
        algorithm: *mut sys::cublasLtMatmulAlgo_t, key: sys::cublasLtMatmulAlgoConfigAttributes_t, value: *const c_void,
        size: usize,
    ) -> Status;
    fn cublasLtMatmulAlgoCheck(
        handle: RawHandle, operation: Operation, a: Layout, b: Layout, c: Layout, d: Layout,
        algorithm: *const sys::cublasLtMatmulAlgo_t, result: *mut sys::cublasLtMatmulHeuristicResult_t,
    ) -> Status;
    fn cublasLtMatmul(
        handle: RawHandle, operation: Operation, alpha: *const f32, a: usize, of_a: Layout, b: usize, of_b: Layout,
        beta: *const f32, c: usize, of_c: Layout, d: usize, of_d: Layout, algorithm: *const sys::cublasLtMatmulAlgo_t,
        workspace: usize, workspace_bytes: usize, stream: *mut c_void,
    ) -> Status;
}

/// Each stream's workspace; NVIDIA recommends 32 MiB for Hopper.
pub(crate) const WORKSPACE_BYTES: usize = 32 << 20;
/// Column slices of merged projections start at multiples of 16 bytes, and no better.
const ALIGNMENT: u32 = 16;
/// How many more suggestions are asked for than are wanted, since some are passed over.
const SPARE_ALGORITHMS: usize = 8;

/// One of cuBLASLt's ways to multiply. It stays valid for as long as the library's version does.
#[derive(Clone, Copy)]
pub(crate) struct Algorithm(sys::cublasLtMatmulAlgo_t);

impl Algorithm {
    /// Itself if its clusters have four thread blocks at most, and otherwise with each smaller shape in their place. A
    /// kernel of cuBLASLt 13.1 with clusters of 2 x 4 has ended runs with an illegal instruction on a shared H200.
    fn with_small_clusters(self) -> Result<Vec<Self>> {
        use sys::cublasLtClusterShape_t::*;
        let pairs = [CUBLASLT_CLUSTER_SHAPE_2x1x1, CUBLASLT_CLUSTER_SHAPE_1x2x1];
        let others = [
            CUBLASLT_CLUSTER_SHAPE_AUTO,
            CUBLASLT_CLUSTER_SHAPE_1x1x1,
            CUBLASLT_CLUSTER_SHAPE_3x1x1,
            CUBLASLT_CLUSTER_SHAPE_1x3x1,
            CUBLASLT_CLUSTER_SHAPE_4x1x1,
            CUBLASLT_CLUSTER_SHAPE_2x2x1,
            CUBLASLT_CLUSTER_SHAPE_1x4x1,
        ];
        let key = sys::cublasLtMatmulAlgoConfigAttributes_t::CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID;
        let mut shape = 0u16;
        // SAFETY: the attribute has this size, and the pointers are valid.
        unsafe { cublasLtMatmulAlgoConfigGetAttribute(&self.0, key, (&raw mut shape).cast(), 2, &mut 0) }?.result()?;
        if pairs.iter().chain(&others).any(|&small| small as u16 == shape) {
            return Ok(vec![self]);
        }
        let reshaped = |shape: u16| {
            let mut changed = self;
            // SAFETY: as above.
            unsafe { cublasLtMatmulAlgoConfigSetAttribute(&mut changed.0, key, (&raw const shape).cast(), 2) }?
                .result()?;
            Ok(changed)
        };
        pairs.into_iter().map(|shape| reshaped(shape as u16)).collect()
    }
}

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
    operation: Operation,
    /// In cuBLASLt's order: b, a, add, out.
    layouts: Vec<Layout>,
}

impl Described {
    fn new(product: &Product<'_>) -> Result<Self> {
        let mut operation = std::ptr::null_mut();
        // SAFETY: the pointer is valid.
        unsafe {
            cublasLtMatmulDescCreate(
                &mut operation,
                sys::cublasComputeType_t::CUBLAS_COMPUTE_32F,
                cudaDataType::CUDA_R_32F,
            )
        }?
        .result()?;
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
            let mut layout = std::ptr::null_mut();
            // SAFETY: the pointer is valid.
            unsafe { cublasLtMatrixLayoutCreate(&mut layout, dtype, rows, cols, stride) }?.result()?;
            described.layouts.push(layout);
        }
        Ok(described)
    }

    fn set<T>(&self, attribute: DescAttribute, value: T) -> Result<()> {
        // SAFETY: the library reads the size given, and refuses one that is not the attribute's.
        Ok(unsafe {
            cublasLtMatmulDescSetAttribute(self.operation, attribute, (&raw const value).cast(), size_of::<T>())
        }?
        .result()?)
    }
}

impl Drop for Described {
    fn drop(&mut self) {
        // SAFETY: each was created once and is destroyed once.
        unsafe {
            for &layout in &self.layouts {
                let _ = cublasLtMatrixLayoutDestroy(layout);
            }
            let _ = cublasLtMatmulDescDestroy(self.operation);
        }
    }
}

/// A GPU's cuBLASLt handle, which streams may share because each brings its own workspace.
pub(crate) struct Blas(Handle<RawHandle>);

impl Blas {
    pub(super) fn new() -> Result<Self> {
        let mut handle = std::ptr::null_mut();
        // SAFETY: the pointer is valid.
        unsafe { cublasLtCreate(&mut handle) }?.result()?;
        Ok(Self(Handle(handle)))
    }

    /// Up to `count` algorithms for tensors of these shapes, in the library's order of preference.
    pub(crate) fn algorithms(&self, product: &Product<'_>, count: usize) -> Result<Vec<Algorithm>> {
        let described = Described::new(product)?;
        let _gate = gate::blocking_call();
        let mut preference = std::ptr::null_mut();
        // SAFETY: the pointer is valid.
        unsafe { cublasLtMatmulPreferenceCreate(&mut preference) }?.result()?;
        // SAFETY: destroyed once, after its last use.
        let _destroy = OnDrop(|| drop(unsafe { cublasLtMatmulPreferenceDestroy(preference) }));
        let layouts = &described.layouts;
        let mut found = 0;
        let workspace = WORKSPACE_BYTES;
        // Partial sums stay in f32.
        let reduction = sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32;
        // SAFETY: each attribute has the documented size, and `results` has room for all that are asked for.
        unsafe {
            let limit = Preference::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES;
            cublasLtMatmulPreferenceSetAttribute(preference, limit, (&raw const workspace).cast(), 8)?.result()?;
            for (attribute, value) in [
                (Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, ALIGNMENT),
                (Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, ALIGNMENT),
                (Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, ALIGNMENT),
                (Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, ALIGNMENT),
                (Preference::CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, reduction),
            ] {
                cublasLtMatmulPreferenceSetAttribute(preference, attribute, (&raw const value).cast(), 4)?.result()?;
            }
            let mut results: Vec<sys::cublasLtMatmulHeuristicResult_t> =
                vec![std::mem::zeroed(); count + SPARE_ALGORITHMS];
            cublasLtMatmulAlgoGetHeuristic(
                self.0.0,
                described.operation,
                layouts[0],
                layouts[1],
                layouts[2],
                layouts[3],
                preference,
                results.len() as i32,
                results.as_mut_ptr(),
                &mut found,
            )?
            .result()?;
            self.usable(&described, &results[..found as usize], count)
        }
    }

    /// The first `count` distinct algorithms with small clusters that the suggestions lead to, if they lead to any.
    fn usable(
        &self,
        Described { operation, layouts }: &Described,
        suggestions: &[sys::cublasLtMatmulHeuristicResult_t],
        count: usize,
    ) -> Result<Vec<Algorithm>> {
        let [b, a, add, out] = std::array::from_fn(|index| layouts[index]);
        let mut usable = Vec::<Algorithm>::new();
        for suggestion in suggestions {
            for algorithm in Algorithm(suggestion.algo).with_small_clusters()? {
                let mut needs = *suggestion;
                // SAFETY: the descriptions are alive, and the pointers are valid.
                let status =
                    unsafe { cublasLtMatmulAlgoCheck(self.0.0, *operation, b, a, add, out, &algorithm.0, &mut needs) }?;
                let is_new = usable.iter().all(|known| known.0.data != algorithm.0.data);
                if status.result().is_ok() && needs.workspaceSize <= WORKSPACE_BYTES && is_new {
                    usable.push(algorithm);
                }
            }
        }
        if usable.is_empty() {
            usable.extend(suggestions.iter().map(|suggestion| Algorithm(suggestion.algo)));
        }
        usable.truncate(count);
        Ok(usable)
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
        let [b, a, add, out] = tensors.map(Tensor::address);
        let alpha = product.factors[0];
        let beta = product.add.map_or(0.0, |_| product.factors[1]);
        let [of_b, of_a, of_add, of_out] = std::array::from_fn(|index| described.layouts[index]);
        let workspace = queue.workspace().address;
        let stream = queue.bound()?.cast();
        // The library loads a kernel when it first runs it.
        let _gate = gate::blocking_call();
        // SAFETY: the layouts describe exactly these tensors, and the workspace belongs to this stream.
        let status = unsafe {
            cublasLtMatmul(
                self.0.0,
                described.operation,
                &alpha,
                b,
                of_b,
                a,
                of_a,
                &beta,
                add,
                of_add,
                out,
                of_out,
                &algorithm.0,
                workspace,
                WORKSPACE_BYTES,
                stream,
            )
        };
        Ok(status?.result()?)
    }
}

impl Drop for Blas {
    fn drop(&mut self) {
        // SAFETY: destroyed once, after every queue of the GPU.
        let _ = unsafe { cublasLtDestroy(self.0.0) };
    }
}
