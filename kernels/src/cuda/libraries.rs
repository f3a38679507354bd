//! Finds the newest CUDA libraries: on the loader's path, in a toolkit, or in the `nvidia` folders that pip installs.
//!
//! Their functions are taken from the handles opened here. cudarc would look them up by name again, and could meet
//! another version first.

use std::collections::HashSet;
use std::ffi::c_int;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{env, fmt};

use super::gpu::driver_version;
use crate::{Error, Result};

/// The major, the minor and the patch number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Version(pub(crate) usize, pub(crate) usize, pub(crate) usize);

impl Version {
    /// From the number that cuBLASLt and NCCL give, such as 130201.
    fn of_code(code: usize) -> Self {
        Self(code / 10_000, code / 100 % 100, code % 100)
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)?;
        if self.2 > 0 { write!(f, ".{}", self.2) } else { Ok(()) }
    }
}

/// The library's file and its package on PyPI, for one major version of CUDA.
struct Edition {
    cuda: usize,
    file: &'static str,
    package: &'static str,
}

struct Loaded {
    library: libloading::Library,
    version: Version,
    /// Files in the same folder that the library opens by name.
    _companions: Vec<libloading::Library>,
}

/// A library that is loaded on first use and kept.
pub(crate) struct Library {
    /// The newest first.
    editions: [Edition; 2],
    companions: Option<&'static str>,
    oldest: Version,
    version: unsafe fn(&libloading::Library) -> Option<Version>,
    loaded: OnceLock<Option<Loaded>>,
}

pub(crate) static NVRTC: Library = Library {
    editions: [
        Edition { cuda: 13, file: "libnvrtc.so.13", package: "'nvidia-cuda-nvrtc==13.*'" },
        Edition { cuda: 12, file: "libnvrtc.so.12", package: "'nvidia-cuda-nvrtc-cu12>=12.8'" },
    ],
    companions: Some("libnvrtc-builtins.so.*"),
    oldest: Version(12, 8, 0),
    version: |library| {
        let [mut major, mut minor] = [0; 2];
        // SAFETY: the type is nvrtc.h's.
        unsafe {
            library.get::<unsafe extern "C" fn(&mut c_int, &mut c_int) -> c_int>("nvrtcVersion").ok()?(
                &mut major, &mut minor,
            )
        };
        Some(Version(major as usize, minor as usize, 0))
    },
    loaded: OnceLock::new(),
};

pub(crate) static CUBLAS_LT: Library = Library {
    editions: [
        Edition { cuda: 13, file: "libcublasLt.so.13", package: "'nvidia-cublas==13.*'" },
        Edition { cuda: 12, file: "libcublasLt.so.12", package: "'nvidia-cublas-cu12>=12.8'" },
    ],
    companions: None,
    oldest: Version(12, 8, 0),
    version: |library| {
        // SAFETY: the type is cublasLt.h's.
        Some(Version::of_code(unsafe { library.get::<unsafe extern "C" fn() -> usize>("cublasLtGetVersion").ok()?() }))
    },
    loaded: OnceLock::new(),
};

pub(crate) static NCCL: Library = Library {
    editions: [
        Edition { cuda: 13, file: "libnccl.so.2", package: "nvidia-nccl-cu13" },
        Edition { cuda: 12, file: "libnccl.so.2", package: "nvidia-nccl-cu12" },
    ],
    companions: None,
    oldest: Version(2, 9, 0),
    version: |library| {
        let mut code = 0;
        // SAFETY: the type is nccl.h's.
        unsafe { library.get::<unsafe extern "C" fn(&mut c_int) -> c_int>("ncclGetVersion").ok()?(&mut code) };
        Some(Version::of_code(code as usize))
    },
    loaded: OnceLock::new(),
};

/// Declares functions of a [`Library`]. Each gives an error if the library is missing, and else what the function does.
macro_rules! functions {
    ($library:ident: $(fn $name:ident($($argument:ident: $type:ty),* $(,)?) -> $result:ty;)*) => {$(
        #[allow(non_snake_case, clippy::too_many_arguments)]
        unsafe fn $name($($argument: $type),*) -> $crate::Result<$result> {
            static FUNCTION: std::sync::OnceLock<unsafe extern "C" fn($($type),*) -> $result> = std::sync::OnceLock::new();
            // SAFETY: the declaration is that of the library's header, and the caller vouches for the arguments.
            unsafe { Ok($crate::cuda::libraries::$library.function(stringify!($name), &FUNCTION)?($($argument),*)) }
        }
    )*};
}
pub(crate) use functions;

impl Library {
    /// The editions that the driver can run. Without one, code can still be compiled.
    fn usable(&self) -> impl Iterator<Item = &Edition> {
        let newest = driver_version().map_or(usize::MAX, |driver| driver.0.max(12));
        self.editions.iter().filter(move |edition| edition.cuda <= newest)
    }

    fn load(&self) -> Result<&Loaded> {
        let newest = || {
            let paths =
                folders().into_iter().flat_map(|folder| self.usable().map(move |edition| folder.join(edition.file)));
            let mut seen = HashSet::new();
            let distinct = paths.filter(|path| seen.insert(path.canonicalize().unwrap_or_else(|_| path.clone())));
            let found = distinct.filter_map(|path| self.open(&path)).filter(|found| found.version >= self.oldest);
            let mut found: Vec<_> = found.collect();
            found.sort_by_key(|found| std::cmp::Reverse(found.version));
            // The others stay mapped, since their destructors may not expect to run before the process ends.
            let mut found = found.into_iter();
            let best = found.next();
            found.for_each(std::mem::forget);
            best
        };
        self.loaded.get_or_init(newest).as_ref().ok_or_else(|| {
            let Edition { file, package, .. } = self.usable().next().unwrap_or(&self.editions[0]);
            Error::MissingLibrary { library: file, package }
        })
    }

    fn open(&self, path: &Path) -> Option<Loaded> {
        // SAFETY: NVIDIA's libraries do nothing on loading but set themselves up.
        let open = |path: PathBuf| unsafe { libloading::Library::new(path) }.ok();
        let library = open(path.into())?;
        // SAFETY: the file has the name of this library.
        let version = unsafe { (self.version)(&library) }?;
        let companions = self.companions.iter().zip(path.parent()).flat_map(|(pattern, folder)| under(folder, pattern));
        Some(Loaded { library, version, _companions: companions.filter_map(open).collect() })
    }

    /// Loads it, and gives its version.
    pub(crate) fn version(&self) -> Result<Version> {
        Ok(self.load()?.version)
    }

    /// # Safety
    /// `F` must be the type of the function called `name`.
    pub(crate) unsafe fn function<F: Copy>(&self, name: &str, known: &OnceLock<F>) -> Result<F> {
        if let Some(function) = known.get() {
            return Ok(*function);
        }
        // SAFETY: passed on to the caller; the library is never unloaded.
        let symbol = unsafe { self.load()?.library.get::<F>(name) };
        let function = *symbol.map_err(|error| Error::Unsupported(error.to_string()))?;
        Ok(*known.get_or_init(|| function))
    }
}

/// The places to look. Of equal versions the first is taken. The empty path stands for the system's loader.
fn folders() -> Vec<PathBuf> {
    let named = |names: [&'static str; 2]| names.into_iter().filter_map(env::var_os).map(PathBuf::from);
    let mut folders: Vec<_> = named(["CUDA_HOME", "CUDA_PATH"]).map(|toolkit| toolkit.join("lib64")).collect();
    folders.push(PathBuf::new());
    folders.extend(under("/usr/local".as_ref(), "cuda*/lib64"));
    let path = env::var_os("PATH").unwrap_or_default();
    let prefixes = named(["VIRTUAL_ENV", "CONDA_PREFIX"])
        // The wheel puts this program into the `bin` of an environment, which need not be active.
        .chain(env::current_exe().ok().and_then(|program| Some(program.parent()?.parent()?.to_owned())))
        .chain(env::split_paths(&path).filter_map(|bin| Some(bin.parent()?.to_owned())))
        .chain(dirs::home_dir().map(|home| home.join(".local")))
        .filter(|prefix| prefix.is_absolute());
    folders.extend(prefixes.flat_map(|prefix| under(&prefix, "lib/python3*/*-packages/nvidia/*/lib")));
    folders
}

fn under(folder: &Path, pattern: &str) -> Vec<PathBuf> {
    let pattern = format!("{}/{pattern}", glob::Pattern::escape(&folder.to_string_lossy()));
    glob::glob(&pattern).into_iter().flatten().flatten().collect()
}
