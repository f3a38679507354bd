//! Finds the CUDA libraries: on the loader's path, in a toolkit, or in the `nvidia` folders that pip installs.

use std::env;
use std::path::PathBuf;
use std::sync::OnceLock;

use crate::{Error, Result};

/// A library that is loaded on first use and kept.
pub(crate) struct Library {
    file: &'static str,
    package: &'static str,
    /// Files in the same folder that the library opens by name.
    companions: Option<&'static str>,
    loaded: OnceLock<Option<Vec<libloading::Library>>>,
}

pub(crate) static NVRTC: Library =
    Library::new("libnvrtc.so.13", "'nvidia-cuda-nvrtc==13.*'", Some("libnvrtc-builtins.so.13.*"));
pub(crate) static CUBLAS_LT: Library = Library::new("libcublasLt.so.13", "'nvidia-cublas==13.*'", None);
pub(crate) static NCCL: Library = Library::new("libnccl.so.2", "nvidia-nccl-cu13", None);

impl Library {
    const fn new(file: &'static str, package: &'static str, companions: Option<&'static str>) -> Self {
        Self { file, package, companions, loaded: OnceLock::new() }
    }

    /// Loads the library. cudarc then finds it by its bare name, wherever it came from.
    pub(crate) fn load(&self) -> Result<&libloading::Library> {
        let loaded = self.loaded.get_or_init(|| folders().into_iter().find_map(|folder| self.load_from(folder)));
        let library = loaded.as_ref().and_then(|libraries| libraries.first());
        library.ok_or(Error::MissingLibrary { library: self.file, package: self.package })
    }

    fn load_from(&self, folder: PathBuf) -> Option<Vec<libloading::Library>> {
        // SAFETY: NVIDIA's libraries do nothing on loading but set themselves up.
        let open = |path: PathBuf| unsafe { libloading::Library::new(path) }.ok();
        let mut libraries = vec![open(folder.join(self.file))?];
        libraries.extend(self.companions.iter().flat_map(|pattern| under(&folder, pattern)).filter_map(open));
        Some(libraries)
    }
}

/// The places to look, best first. The empty path stands for the system's loader.
fn folders() -> Vec<PathBuf> {
    let named = |names: [&'static str; 2]| names.into_iter().filter_map(env::var_os).map(PathBuf::from);
    let mut folders: Vec<_> = named(["CUDA_HOME", "CUDA_PATH"]).map(|toolkit| toolkit.join("lib64")).collect();
    folders.push(PathBuf::new());
    folders.extend(under("/usr/local".as_ref(), "cuda*/lib64"));
    let path = env::var_os("PATH").unwrap_or_default();
    let prefixes = named(["VIRTUAL_ENV", "CONDA_PREFIX"])
        .chain(env::split_paths(&path).filter_map(|bin| Some(bin.parent()?.to_owned())))
        .chain(dirs::home_dir().map(|home| home.join(".local")))
        .filter(|prefix| prefix.is_absolute());
    folders.extend(prefixes.flat_map(|prefix| under(&prefix, "lib/python3*/*-packages/nvidia/*/lib")));
    folders
}

fn under(folder: &std::path::Path, pattern: &str) -> Vec<PathBuf> {
    let pattern = format!("{}/{pattern}", glob::Pattern::escape(&folder.to_string_lossy()));
    glob::glob(&pattern).into_iter().flatten().flatten().collect()
}
