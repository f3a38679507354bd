//! A trainer's weights and moments on their way to a checkpoint, and back.

use std::path::Path;

use dflash_kernels::{Stream, Tensor};

use super::parameters::named;
use super::{DrafterConfig, Trainer};
use crate::weights::{View, write_tensors};
use crate::{Checkpoint, Error, Result};

/// Tensors are stored under the names of the export, so that a checkpoint does not depend on their layout in memory.
const FILES: [&str; 3] = ["weights.safetensors", "mean.safetensors", "square.safetensors"];

/// One tensor in host memory.
pub struct Named {
    /// As in the export.
    pub name: String,
    /// Likewise.
    pub shape: Vec<usize>,
    /// Its elements.
    pub values: Vec<f32>,
}

/// A trainer's weights and moments, still on its device. Any thread may read them until its next update.
pub struct Snapshot {
    config: DrafterConfig,
    rows: [Tensor; 3],
}

/// A [`Snapshot`] in host memory.
pub struct HostState([Vec<Named>; 3]);

impl Snapshot {
    fn read_row(&self, row: usize, stream: &Stream) -> Result<Vec<Named>> {
        let read = |(name, shape, tensor)| Ok(Named { name, shape, values: stream.read(&tensor)? });
        named(&self.config, &self.rows[row]).into_iter().map(read).collect()
    }

    /// The weights alone.
    pub fn read_weights(&self, stream: &Stream) -> Result<Vec<Named>> {
        self.read_row(0, stream)
    }

    /// All that resuming needs.
    pub fn read(&self, stream: &Stream) -> Result<HostState> {
        Ok(HostState([self.read_row(0, stream)?, self.read_row(1, stream)?, self.read_row(2, stream)?]))
    }
}

impl HostState {
    /// Writes a file for the weights and one for each moment, and gives the weights back.
    pub fn write(self, folder: &Path) -> Result<Vec<Named>> {
        for (file, tensors) in FILES.iter().zip(&self.0) {
            let views = tensors.iter().map(|named| View::of(&named.name, &named.shape, &named.values));
            let path = folder.join(file);
            write_tensors(&path, views.collect()).map_err(Error::in_file(path))?;
        }
        let [weights, ..] = self.0;
        Ok(weights)
    }
}

impl Trainer {
    /// The state after the last update.
    pub fn snapshot(&self) -> Snapshot {
        let [mean, square] = self.moments.clone();
        Snapshot { config: self.drafter.config.clone(), rows: [self.drafter.master.clone(), mean, square] }
    }

    /// Goes back to what [`HostState::write`] left in `folder` after that many updates.
    pub fn restore(&mut self, folder: &Path, updates: u64, stream: &Stream) -> Result<()> {
        let Snapshot { config, rows } = self.snapshot();
        for (file, row) in FILES.iter().zip(&rows) {
            let stored = Checkpoint::of_file(&folder.join(file))?;
            for (name, shape, tensor) in named(&config, row) {
                stored.copy(&name, &shape, &tensor, stream)?;
            }
        }
        self.updates = updates;
        self.drafter.round(stream)?;
        Ok(stream.synchronize()?)
    }
}
