//! A trainer's weights and moments on their way to a checkpoint, and back.

use std::path::Path;

use dflash_kernels::{Stream, Tensor};

use super::parameters::Parameter;
use super::{DrafterSpec, Named, Trainer};
use crate::weights::{View, write_tensors};
use crate::{Checkpoint, Error, Result};

/// Tensors are stored under the names of the export, so that a checkpoint does not depend on their layout in memory.
const FILES: [&str; 3] = ["weights.safetensors", "mean.safetensors", "square.safetensors"];

/// A trainer's weights and moments, still on its device. Any thread may read them until its next update.
pub struct Snapshot {
    spec: DrafterSpec,
    rows: [Tensor; 3],
}

/// A [`Snapshot`] in host memory.
pub struct HostState([Vec<Named>; 3]);

impl Snapshot {
    fn read_row(&self, row: usize, stream: &Stream) -> Result<Vec<Named>> {
        let read = |parameter: &Parameter| {
            let values = stream.read(&parameter.view(&self.rows[row]))?;
            Ok(Named { name: parameter.name.clone(), shape: parameter.shape.clone(), values })
        };
        self.spec.structure().table.iter().map(read).collect()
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
        Snapshot { spec: self.drafter.spec.clone(), rows: [self.drafter.master.clone(), mean, square] }
    }

    /// Goes back to what [`HostState::write`] left in `folder` after that many updates.
    pub fn restore(&mut self, folder: &Path, updates: u64, stream: &Stream) -> Result<()> {
        for (file, row) in FILES.iter().zip(&self.snapshot().rows) {
            let stored = Checkpoint::of_file(&folder.join(file))?;
            for parameter in self.drafter.structure.table.iter() {
                stored.copy(&parameter.name, &parameter.shape, &parameter.view(row), stream)?;
            }
        }
        self.updates = updates;
        self.drafter.refresh_copies(stream)?;
        Ok(stream.synchronize()?)
    }
}
