//! CUDA C++ to machine code, by NVRTC. Needs no GPU.

use std::ffi::{CStr, CString, c_char, c_int};
use std::fmt;
use std::hash::{Hash, Hasher};

use cudarc::nvrtc::sys::{nvrtcProgram, nvrtcResult};

use super::libraries::functions;
use crate::cache::{Cache, Section};
use crate::{Error, Result};

functions! { NVRTC:
    fn nvrtcCreateProgram(
        program: *mut nvrtcProgram, source: *const c_char, name: *const c_char,
        headers: c_int, texts: *const *const c_char, names: *const *const c_char,
    ) -> nvrtcResult;
    fn nvrtcCompileProgram(program: nvrtcProgram, count: c_int, options: *const *const c_char) -> nvrtcResult;
    fn nvrtcGetProgramLogSize(program: nvrtcProgram, size: *mut usize) -> nvrtcResult;
    fn nvrtcGetProgramLog(program: nvrtcProgram, log: *mut u8) -> nvrtcResult;
    fn nvrtcGetCUBINSize(program: nvrtcProgram, size: *mut usize) -> nvrtcResult;
    fn nvrtcGetCUBIN(program: nvrtcProgram, cubin: *mut u8) -> nvrtcResult;
    fn nvrtcDestroyProgram(program: *mut nvrtcProgram) -> nvrtcResult;
}

/// Types and helpers that stand before every module's source.
pub(crate) const PRELUDE: &str = concat!(include_str!("prelude.cuh"), include_str!("compat.cuh"));

/// CUDA source with the constants that it is specialised for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Module {
    name: &'static str,
    pub(super) source: &'static str,
    defines: Vec<(&'static str, usize)>,
}

/// The result of compiling a module.
pub struct Compiled {
    /// The machine code.
    pub cubin: Vec<u8>,
    /// The compiler's messages, with each kernel's registers and spills.
    pub log: String,
}

impl Module {
    /// A module whose `extern "C"` kernels are in `source`.
    pub fn new(name: &'static str, source: &'static str) -> Self {
        Self { name, source, defines: Vec::new() }
    }

    /// Sets a preprocessor constant.
    pub fn define(mut self, name: &'static str, value: usize) -> Self {
        self.defines.push((name, value));
        self
    }

    /// Whether it uses instructions that only Hopper GPUs have, which it says by defining `WGMMA` as 1.
    pub fn needs_hopper(&self) -> bool {
        self.defines.contains(&("WGMMA", 1))
    }

    fn options(&self, arch: &str) -> Vec<String> {
        let fixed = ["--std=c++17", "--device-as-default-execution-space", "--ptxas-options=-v"].map(String::from);
        let defines = self.defines.iter().map(|(name, value)| format!("-D{name}={value}"));
        let of_arch = [format!("--gpu-architecture={arch}"), format!("-DHOPPER={}", u8::from(arch == "sm_90a"))];
        fixed.into_iter().chain(of_arch).chain(defines).collect()
    }

    /// Compiles for an architecture such as `sm_90a`.
    pub fn compile(&self, arch: &str) -> Result<Compiled> {
        let _span = tracing::debug_span!("compile", module = %self).entered();
        let failure = |log: String| Error::Compile { module: self.to_string(), arch: arch.into(), log };
        let c_string = |text: String| CString::new(text).map_err(|error| failure(error.to_string()));
        let source = c_string(format!("{PRELUDE}\n#line 1 \"{}\"\n{}", self.name, self.source))?;
        let options = self.options(arch).into_iter().map(c_string).collect::<Result<Vec<_>>>()?;
        let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        let mut raw = std::ptr::null_mut();
        let mut size = 0;
        // SAFETY: the program is alive until `program` drops, and each buffer has the size that NVRTC gave for it.
        unsafe {
            nvrtcCreateProgram(&mut raw, source.as_ptr(), std::ptr::null(), 0, std::ptr::null(), std::ptr::null())?
                .result()?;
            let program = Program(raw);
            let status = nvrtcCompileProgram(program.0, options.len() as c_int, options.as_ptr())?.result();
            nvrtcGetProgramLogSize(program.0, &mut size)?.result()?;
            let mut log = vec![0; size];
            nvrtcGetProgramLog(program.0, log.as_mut_ptr())?.result()?;
            let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy().into_owned();
            if status.is_err() {
                return Err(failure(log));
            }
            nvrtcGetCUBINSize(program.0, &mut size)?.result()?;
            let mut cubin = vec![0; size];
            nvrtcGetCUBIN(program.0, cubin.as_mut_ptr())?.result()?;
            Ok(Compiled { cubin, log })
        }
    }

    /// The machine code, from the cache if this `software` has compiled it before.
    pub(super) fn cubin(&self, arch: &str, software: &str, cache: &Cache) -> Result<Vec<u8>> {
        let options = self.options(arch).join(" ");
        let identity = [PRELUDE, self.source, &options, software];
        if let Some(cubin) = cache.read(Section::Code, &identity) {
            return Ok(cubin);
        }
        let cubin = self.compile(arch)?.cubin;
        cache.write(Section::Code, &identity, &cubin);
        Ok(cubin)
    }
}

/// Every launch looks its module up, so the source stays out of the hash.
impl Hash for Module {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.name, &self.defines).hash(state);
    }
}

impl fmt::Display for Module {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)?;
        self.defines.iter().try_for_each(|(name, value)| write!(f, " {name}={value}"))
    }
}

struct Program(nvrtcProgram);

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: the program was created once and is destroyed once.
        let _ = unsafe { nvrtcDestroyProgram(&mut self.0) };
    }
}
