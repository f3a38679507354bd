//! One GPU: its context, memory and loaded code.

use std::collections::{BTreeSet, HashMap};
use std::ffi::CString;
use std::sync::{Arc, OnceLock};

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUfunction_attribute as FunctionAttribute};
use cudarc::driver::{DriverError, result};
use parking_lot::{Mutex, RwLock};

use super::blas::Blas;
use super::libraries::{CUBLAS_LT, NVRTC, Version};
use super::{Handle, Module, PORTABLE_SHARED_MEMORY, gate, support};
use crate::cache::Cache;
use crate::memory::{Block, Place, Pool};
use crate::{Error, Result};

/// Room left for what cuBLASLt, NCCL and the loaded code take after the GPU is opened.
pub(crate) const LIBRARY_MEMORY: usize = 1 << 30;

/// The GPUs that this process has opened.
static OPENED: Mutex<BTreeSet<usize>> = Mutex::new(BTreeSet::new());

pub(crate) fn has_driver() -> bool {
    // SAFETY: this only tries to load the driver's library, without which any other call would panic.
    unsafe { sys::is_culib_present() }
}

/// How many GPUs the driver sees, or why there is no driver to ask.
pub fn gpu_count() -> Result<usize, String> {
    static COUNT: OnceLock<Result<usize, String>> = OnceLock::new();
    let count = || {
        if !has_driver() {
            return Err("no NVIDIA driver is installed (libcuda.so.1 was not found)".to_owned());
        }
        match result::init().and_then(|()| result::device::get_count()) {
            Ok(count) => Ok(count as usize),
            // A toolkit's stub is no driver.
            Err(DriverError(sys::CUresult::CUDA_ERROR_NO_DEVICE | sys::CUresult::CUDA_ERROR_STUB_LIBRARY)) => Ok(0),
            Err(error) => Err(format!("the NVIDIA driver did not start ({:?})", error.0)),
        }
    };
    COUNT.get_or_init(count).clone()
}

/// The newest CUDA that the driver runs.
pub(super) fn driver_version() -> Option<Version> {
    gpu_count().ok()?;
    let mut code = 0;
    // SAFETY: the pointer is valid.
    unsafe { sys::cuDriverGetVersion(&mut code) }.result().ok()?;
    Some(Version(code as usize / 1000, code as usize / 10 % 100, 0))
}

/// A GPU's place on the PCI bus, by which other libraries know it.
pub fn bus_id(ordinal: usize) -> Option<String> {
    gpu_count().ok()?;
    let device = result::device::get(ordinal as i32).ok()?;
    let mut text = [0u8; 32];
    // SAFETY: the buffer is as long as stated.
    unsafe { sys::cuDeviceGetPCIBusId(text.as_mut_ptr().cast(), text.len() as i32, device) }.result().ok()?;
    Some(std::ffi::CStr::from_bytes_until_nul(&text).ok()?.to_str().ok()?.into())
}

#[derive(Default)]
pub(crate) struct Loaded {
    /// Locked while this one module compiles, so that it compiles once.
    module: Mutex<Option<Handle<sys::CUmodule>>>,
    functions: RwLock<HashMap<&'static str, Handle<sys::CUfunction>>>,
}

pub(crate) struct Gpu {
    ordinal: usize,
    context: Handle<sys::CUcontext>,
    name: String,
    capability: usize,
    arch: String,
    software: String,
    portable: bool,
    shared_memory: usize,
    processors: usize,
    modules: RwLock<HashMap<Module, Arc<Loaded>>>,
    blas: Blas,
}

/// Runs a closure when dropped.
pub(super) struct OnDrop<F: FnMut()>(pub(super) F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        self.0();
    }
}

impl Gpu {
    pub(crate) fn open(ordinal: usize, portable: bool) -> Result<Arc<Self>> {
        let missing = |reason: String| Error::NoDevice { device: format!("cuda:{ordinal}"), reason };
        let count = gpu_count().map_err(|reason| missing(format!("{reason}; use the device cpu to run without it")))?;
        if ordinal >= count {
            return Err(missing(format!(
                "the driver sees {count} GPU(s), numbered from 0; name one of those, or auto"
            )));
        }
        let device = result::device::get(ordinal as i32)?;
        // SAFETY: the device came from the driver.
        let attribute = |attribute| unsafe { result::device::get_attribute(device, attribute) }.map(|v| v as usize);
        let capability = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)? * 10
            + attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let name = result::device::get_name(device)?;
        let driver = driver_version().unwrap_or(Version(0, 0, 0));
        support::check_gpu(capability, driver)
            .map_err(|fault| Error::Unsupported(format!("cuda:{ordinal} ({name}) {fault}")))?;
        let software =
            format!("driver for CUDA {driver}, NVRTC {}, cuBLASLt {}", NVRTC.version()?, CUBLAS_LT.version()?);
        if OPENED.lock().insert(ordinal) {
            tracing::info!("cuda:{ordinal}: {name}, {software}");
        }
        // SAFETY: the primary context is retained for the life of the process.
        let context = unsafe {
            let context = result::primary_ctx::retain(device)?;
            result::ctx::set_current(context)?;
            Handle(context)
        };
        let blas = Blas::new()?;
        let shared_memory = attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?;
        Ok(Arc::new(Self {
            ordinal,
            context,
            name,
            capability,
            arch: format!("sm_{capability}{}", if capability == 90 && !portable { "a" } else { "" }),
            software,
            portable,
            shared_memory: if portable { shared_memory.min(PORTABLE_SHARED_MEMORY) } else { shared_memory },
            processors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            modules: RwLock::default(),
            blas,
        }))
    }

    pub(crate) fn ordinal(&self) -> usize {
        self.ordinal
    }

    pub(crate) fn model(&self) -> String {
        format!("{}{}", self.name, if self.portable { " (portable)" } else { "" })
    }

    pub(crate) fn software(&self) -> String {
        self.software.clone()
    }

    pub(crate) fn processors(&self) -> usize {
        self.processors
    }

    /// Whether a kernel with these demands can run here.
    pub(crate) fn fits(&self, needs_hopper: bool, shared_memory: usize) -> bool {
        (!needs_hopper || self.arch == "sm_90a") && shared_memory <= self.shared_memory
    }

    pub(crate) fn require_fp8(&self) -> Result<()> {
        let Self { ordinal, name, capability, .. } = self;
        let checked = support::check_fp8(*capability, OPENED.lock().len(), CUBLAS_LT.version()?);
        checked.map_err(|fault| Error::Unsupported(format!("cuda:{ordinal} ({name}) {fault}")))
    }

    /// Makes this GPU the calling thread's, as every driver call on it requires.
    pub(crate) fn bind(&self) -> Result<()> {
        // SAFETY: the context is never released.
        Ok(unsafe { result::ctx::set_current(self.context.0) }?)
    }

    pub(crate) fn blas(&self) -> Result<&Blas> {
        self.bind()?;
        Ok(&self.blas)
    }

    pub(crate) fn free_memory(&self) -> Result<u64> {
        self.bind()?;
        Ok(result::mem_get_info()?.0 as u64)
    }

    pub(crate) fn alloc(self: &Arc<Self>, bytes: usize) -> Result<Arc<Block>> {
        self.bind()?;
        let place = Place::Gpu(self.ordinal);
        let gpu = self.clone();
        let _gate = gate::setting_up("device memory");
        // SAFETY: a plain allocation.
        let address = unsafe { result::malloc_sync(bytes.max(1)) }.map_err(out_of_memory(place, bytes))?;
        // SAFETY: the block is gone, and the driver waits for work that still uses the memory.
        let free = OnDrop(move || gpu.free(|| unsafe { result::free_sync(address) }));
        Ok(Block::new(address as usize, bytes, place, free))
    }

    /// Pinned host memory that every GPU can copy to and from, and that the CPU reads at full speed.
    pub(crate) fn alloc_pinned(self: &Arc<Self>, bytes: usize) -> Result<Arc<Block>> {
        self.bind()?;
        let gpu = self.clone();
        let _gate = gate::setting_up("pinned memory");
        // SAFETY: a plain allocation.
        let pointer = unsafe { result::malloc_host(bytes.max(1), sys::CU_MEMHOSTALLOC_PORTABLE) };
        let address = pointer.map_err(out_of_memory(Place::Pinned, bytes))? as usize;
        // SAFETY: the block is gone, and queues hold a block for as long as they copy it.
        let free = OnDrop(move || gpu.free(|| unsafe { result::free_host(address as *mut _) }));
        Ok(Block::new(address, bytes, Place::Pinned, free))
    }

    fn free(&self, free: impl FnOnce() -> Result<(), DriverError>) {
        let _gate = gate::blocking_call();
        let _ = self.bind().map(|()| free());
    }

    /// Lets copies between it and `other` go directly, where the machine can do that. Otherwise the driver takes them
    /// through host memory.
    pub(crate) fn reach(&self, other: &Self) -> Result<()> {
        // On machines that need this setting, peer copies hang or lose data outside NCCL too.
        if self.ordinal == other.ordinal || std::env::var_os("NCCL_P2P_DISABLE").is_some_and(|value| value != "0") {
            return Ok(());
        }
        let _gate = gate::setting_up("peer access");
        for (own, peer) in [(self, other), (other, self)] {
            own.bind()?;
            // SAFETY: contexts are never released. A refusal says that there is no access, or that it is on already.
            let _ = unsafe { sys::cuCtxEnablePeerAccess(peer.context.0, 0) };
        }
        Ok(())
    }

    /// An empty pool of its memory.
    pub(crate) fn pool(self: &Arc<Self>) -> Pool {
        let gpu = self.clone();
        Pool::new(move |bytes| gpu.alloc(bytes))
    }

    /// An empty pool of pinned host memory.
    pub(crate) fn pinned_pool(self: &Arc<Self>) -> Pool {
        let gpu = self.clone();
        Pool::new(move |bytes| gpu.alloc_pinned(bytes))
    }

    /// Compiles and loads a module, once.
    pub(crate) fn load(&self, module: &Module, cache: &Cache) -> Result<Handle<sys::CUmodule>> {
        let entry = self.entry(module);
        let mut loaded = entry.module.lock();
        if let Some(handle) = *loaded {
            return Ok(handle);
        }
        let cubin = module.cubin(&self.arch, &self.software, cache)?;
        self.bind()?;
        let _gate = gate::setting_up("a module");
        // SAFETY: the image is NVRTC's output for this GPU, and `functions` has room for `count` handles.
        unsafe {
            let handle = result::module::load_data(cubin.as_ptr().cast())?;
            // The driver would otherwise load each kernel at its first launch, which can wait for the whole GPU.
            let mut count = 0;
            sys::cuModuleGetFunctionCount(&mut count, handle).result()?;
            let mut functions = vec![std::ptr::null_mut(); count as usize];
            sys::cuModuleEnumerateFunctions(functions.as_mut_ptr(), count, handle).result()?;
            for function in functions {
                sys::cuFuncLoad(function).result()?;
                let fixed = FunctionAttribute::CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES;
                let dynamic = self.shared_memory as i32 - result::function::get_function_attribute(function, fixed)?;
                let limit = FunctionAttribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
                result::function::set_function_attribute(function, limit, dynamic)?;
            }
            Ok(*loaded.insert(Handle(handle)))
        }
    }

    pub(crate) fn function(&self, module: &Module, name: &'static str, cache: &Cache) -> Result<sys::CUfunction> {
        let entry = self.entry(module);
        if let Some(function) = entry.functions.read().get(name) {
            return Ok(function.0);
        }
        let handle = self.load(module, cache)?;
        let symbol = CString::new(name).map_err(|error| Error::Unsupported(error.to_string()))?;
        self.bind()?;
        // SAFETY: modules are never unloaded.
        let function = unsafe { result::module::get_function(handle.0, symbol) }?;
        entry.functions.write().insert(name, Handle(function));
        Ok(function)
    }

    fn entry(&self, module: &Module) -> Arc<Loaded> {
        let known = self.modules.read().get(module).cloned();
        known.unwrap_or_else(|| self.modules.write().entry(module.clone()).or_default().clone())
    }
}

pub(super) fn out_of_memory(place: Place, bytes: usize) -> impl FnOnce(DriverError) -> Error {
    move |error| match error.0 {
        sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY => Error::OutOfMemory { place: place.to_string(), bytes: bytes as u64 },
        _ => error.into(),
    }
}
