//! A trainer's weights and moments on their way to a checkpoint, and back.

use std::path::Path;

use dflash_kernels::ops::Fill;
use dflash_kernels::{Stream, Tensor};

use super::average::AVERAGE;
use super::parameters::Parameter;
use super::trainer::State;
use super::{DrafterSpec, Named, Trainer};
use crate::weights::{View, write_tensors};
use crate::{Checkpoint, Error, Result};

/// Tensors are stored under the names of the export, so that a checkpoint does not depend on their layout in memory.
const FILES: [&str; 4] = ["weights.safetensors", "mean.safetensors", "square.safetensors", "average.safetensors"];

/// A trainer's weights and moments, still on its device. Any thread may read them until its next update.
pub struct Snapshot {
    spec: DrafterSpec,
    /// Absent where the trainer has them in shards.
    rows: Option<Vec<Tensor>>,
}

/// A [`Snapshot`] in host memory.
pub struct HostState(Vec<Vec<Named>>);

/// Which of a state's so many rows has the weights to export.
fn exported(rows: usize) -> usize {
    if rows > AVERAGE { AVERAGE } else { 0 }
}

fn read_flat(spec: &DrafterSpec, flat: &Tensor, stream: &Stream) -> Result<Vec<Named>> {
    let read = |parameter: &Parameter| {
        let values = stream.read(&parameter.view(flat))?;
        Ok(Named { name: parameter.name.clone(), shape: parameter.shape.clone(), values })
    };
    spec.structure().table.iter().map(read).collect()
}

impl Snapshot {
    fn rows(&self) -> Result<&[Tensor]> {
        self.rows.as_deref().ok_or_else(|| Error::Settings("a sharded or offloaded state must be gathered".into()))
    }

    fn read_row(&self, row: usize, stream: &Stream) -> Result<Vec<Named>> {
        read_flat(&self.spec, &self.rows()?[row], stream)
    }

    /// The weights alone, or their average if there is one.
    pub fn read_weights(&self, stream: &Stream) -> Result<Vec<Named>> {
        self.read_row(exported(self.rows()?.len()), stream)
    }

    /// All that resuming needs.
    pub fn read(&self, stream: &Stream) -> Result<HostState> {
        (0..self.rows()?.len()).map(|row| self.read_row(row, stream)).collect::<Result<_>>().map(HostState)
    }
}

impl HostState {
    /// Writes a file for the weights, for each moment and for their average, and gives back the weights to export.
    pub fn write(mut self, folder: &Path) -> Result<Vec<Named>> {
        for (file, tensors) in FILES.iter().zip(&self.0) {
            let views = tensors.iter().map(|named| View::of(&named.name, &named.shape, &named.values));
            let path = folder.join(file);
            write_tensors(&path, views.collect()).map_err(Error::in_file(path))?;
        }
        Ok(self.0.swap_remove(exported(self.0.len())))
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
            State::Whole(rows) => Some(rows.clone()),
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

    /// The weights to export, for a member that `receives` them. All members must call it, between two steps.
    pub fn gather_weights(&mut self, receives: bool, stream: &Stream) -> Result<Vec<Named>> {
        self.gather_row(exported(self.drafter.state_rows()), receives, stream)
    }

    /// The same for all that resuming needs.
    pub fn gather_state(&mut self, receives: bool, stream: &Stream) -> Result<HostState> {
        (0..self.drafter.state_rows())
            .map(|row| self.gather_row(row, receives, stream))
            .collect::<Result<_>>()
            .map(HostState)
    }

    /// Goes back to what [`HostState::write`] left in `folder` after that many updates.
    pub fn restore(&mut self, folder: &Path, updates: u64, stream: &Stream) -> Result<()> {
        let whole = self.snapshot().rows;
        for (row, file) in FILES[..self.drafter.state_rows()].iter().enumerate() {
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
