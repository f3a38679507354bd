//! Writes a drafter in z-lab's layout.

use std::fs::{self, File};
use std::path::Path;

use dflash_kernels::Stream;
use half::bf16;
use safetensors::tensor::{Dtype, TensorView};

use super::Drafter;
use super::parameters::Tensors;
use crate::target::TargetConfig;
use crate::{Error, Result};

impl Drafter {
    /// Writes `config.json` and `model.safetensors` into a new `folder`, which appears whole or not at all.
    pub fn export(&self, folder: &Path, target: &TargetConfig, stream: &Stream) -> Result<()> {
        let mut tensors = Vec::new();
        for (name, shape, tensor) in Tensors::over(&self.config, &self.master, &self.master).named(&self.config) {
            let values: Vec<_> = stream.read(&tensor)?.into_iter().map(bf16::from_f32).collect();
            if !values.iter().all(|value| value.is_finite()) {
                return Err(Error::Settings(format!("{name} is no longer finite, so nothing was exported; lower lr")));
            }
            tensors.push((name, shape, values));
        }
        let partial = folder.with_extension("partial");
        let write = || -> Result<(), Box<dyn std::error::Error>> {
            let (config, weights) = (partial.join("config.json"), partial.join("model.safetensors"));
            let mut views = Vec::new();
            for (name, shape, values) in &tensors {
                views.push((name, TensorView::new(Dtype::BF16, shape.clone(), bytemuck::cast_slice(values))?));
            }
            fs::create_dir_all(&partial)?;
            fs::write(&config, format!("{:#}\n", self.config.to_json(target)))?;
            safetensors::serialize_to_file(views, Some([("format".into(), "pt".into())].into()), &weights)?;
            // The library leaves its file readable by its owner alone, and a server may run as someone else.
            fs::set_permissions(&weights, fs::metadata(&config)?.permissions())?;
            [config, weights].iter().try_for_each(|path| File::open(path)?.sync_all())?;
            Ok(fs::rename(&partial, folder)?)
        };
        write().map_err(|error| format!("the export could not be written: {error}")).map_err(Error::in_file(folder))
    }
}
