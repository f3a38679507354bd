//! A trainer's weights and moments on their way to a checkpoint, and back.

use std::path::Path;

use dflash_kernels::ops::Fill;
use dflash_kernels::{Stream, Tensor};

use super::parameters::Parameter;
use super::trainer::State;
use super::{DrafterSpec, Named, Trainer};
use crate::weights::{View, write_tensors};
use crate::{Checkpoint, Error, Result};

/// Tensors are stored under the names of the export, so that a checkpoint does not depend on their layout in memory.
const FILES: [&str; 3] = ["weights.safetensors", "mean.safetensors", "square.safetensors"];

/// A trainer's weights and moments, still on its device. Any thread may read them until its next update.
pub struct Snapshot {
    spec: DrafterSpec,
    /// Absent where the trainer has them in shards.
    rows: Option<[Tensor; 3]>,
}

/// A [`Snapshot`] in host memory.
pub struct HostState([Vec<Named>; 3]);

fn read_flat(spec: &DrafterSpec, flat: &Tensor, stream: &Stream) -> Result<Vec<Named>> {
    let read = |parameter: &Parameter| {
        let values = stream.read(&parameter.view(flat))?;
        Ok(Named { name: parameter.name.clone(), shape: parameter.shape.clone(), values })
    };
    spec.structure().table.iter().map(read).collect()
}

impl Snapshot {
    fn read_row(&self, row: usize, stream: &Stream) -> Result<Vec<Named>> {
        let rows = self
            .rows
            .as_ref()
            .ok_or_else(|| Error::Settings("a sharded or offloaded state must be gathered".into()))?;
        read_flat(&self.spec, &rows[row], stream)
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
    /// Whether its master weights and moments are all on its device, so that a [`Snapshot`] can read them.
    pub fn has_whole_state(&self) -> bool {
        matches!(self.state, State::Whole(_))
    }

    /// The state after the last update.
    pub fn snapshot(&self) -> Snapshot {
        let rows = match &self.state {
            State::Whole([mean, square]) => Some([&self.drafter.master, mean, square].map(Tensor::clone)),
            State::Apart(_) => None,
        };
        Snapshot { spec: self.drafter.spec.clone(), rows }
    }

    fn gather_row(&mut self, row: usize, receives: bool, stream: &Stream) -> Result<Vec<Named>> {
        let State::Apart(shards) = &self.state else {
            return if receives { self.snapshot().read_row(row, stream) } else { Ok(Vec::new()) };
        };
        let flat = &self.drafter.master;
        shards.gather(flat, row, self.member.as_mut(), stream)?;
        let named = if receives { read_flat(&self.drafter.spec, flat, stream)? } else { Vec::new() };
        stream.run(Fill::constant(flat, 0.0))?;
        self.member.iter().try_for_each(|member| member.confirm())?;
        Ok(named)
    }

    /// The master weights, for a member that `receives` them. All members must call it, between two steps.
    pub fn gather_weights(&mut self, receives: bool, stream: &Stream) -> Result<Vec<Named>> {
        self.gather_row(0, receives, stream)
    }

    /// The same for all that resuming needs.
    pub fn gather_state(&mut self, receives: bool, stream: &Stream) -> Result<HostState> {
        let mut row = |row| self.gather_row(row, receives, stream);
        Ok(HostState([row(0)?, row(1)?, row(2)?]))
    }

    /// Goes back to what [`HostState::write`] left in `folder` after that many updates.
    pub fn restore(&mut self, folder: &Path, updates: u64, stream: &Stream) -> Result<()> {
        let whole = self.snapshot().rows;
        for (row, file) in FILES.iter().enumerate() {
            let flat = whole.as_ref().map_or(&self.drafter.master, |rows| &rows[row]);
            let stored = Checkpoint::of_file(&folder.join(file))?;
            for parameter in self.drafter.structure.table.iter() {
                stored.copy(&parameter.name, &parameter.shape, &parameter.view(flat), stream)?;
            }
            if row == 0 {
                self.drafter.refresh_copies(stream)?;
            }
            if let State::Apart(shards) = &self.state {
                shards.take_from(flat, row, stream)?;
            }
        }
        self.updates = updates;
        Ok(stream.synchronize()?)
    }
}
