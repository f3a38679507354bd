//! A drafter's folder in z-lab's layout: writing it, reading its config, and checking it.

mod check;
mod config;
mod gguf;
mod servers;
mod speculators;

use std::fs::{self, File};
use std::path::Path;

pub use check::{Findings, check_export};
pub use gguf::write_gguf;
use half::bf16;
use half::slice::HalfFloatSliceExt;
use rayon::prelude::*;
pub use servers::Support;
pub(super) use speculators::BORROWED;

use super::Named;
use crate::weights::{View, write_tensors};
use crate::{Error, Result};

const WEIGHTS: &str = "model.safetensors";

/// Writes the weights in bf16, and `files` of (name, text) such as the config beside them. A new `folder` appears whole
/// or not at all, and in an old one each file is replaced whole.
pub fn export(folder: &Path, weights: &[Named], files: &[(&str, String)]) -> Result<()> {
    let round = |Named { name, values, .. }: &Named| {
        let mut rounded = vec![bf16::ZERO; values.len()];
        rounded.convert_from_f32_slice(values);
        let is_finite = rounded.iter().all(|value| value.is_finite());
        let fault = || Error::Settings(format!("{name} is no longer finite, so nothing was exported; lower lr"));
        is_finite.then_some(rounded).ok_or_else(fault)
    };
    let rounded = weights.par_iter().map(round).collect::<Result<Vec<_>>>()?;
    let write = || -> std::io::Result<()> {
        let parent = folder.parent().filter(|parent| *parent != Path::new("")).unwrap_or(Path::new("."));
        let prefix = format!(".{}.partial-", folder.file_name().unwrap_or_default().display());
        fs::create_dir_all(parent)?;
        // What a killed run left.
        for stale in
            parent.read_dir()?.flatten().filter(|entry| entry.file_name().to_string_lossy().starts_with(&prefix))
        {
            let _ = fs::remove_dir_all(stale.path());
        }
        let staging = tempfile::Builder::new().prefix(&prefix).tempdir_in(parent)?;
        let staged = |name: &str| staging.path().join(name);
        let views = weights.iter().zip(&rounded).map(|(named, values)| View::of(&named.name, &named.shape, values));
        write_tensors(&staged(WEIGHTS), views.collect())?;
        files.iter().try_for_each(|(name, text)| fs::write(staged(name), text))?;
        let names = || [WEIGHTS].into_iter().chain(files.iter().map(|(name, _)| *name));
        names().try_for_each(|name| File::open(staged(name))?.sync_all())?;
        if !folder.exists() {
            return fs::rename(staging.path(), folder);
        }
        names().try_for_each(|name| fs::rename(staged(name), folder.join(name)))
    };
    write().map_err(|error| format!("the export could not be written: {error}")).map_err(Error::in_file(folder))
}
