//! A drafter's first weights.

use dflash_kernels::ops::{Convolution, Fill};
use dflash_kernels::{Stream, Tensor};

use super::parameters::named;
use super::{DrafterConfig, echo};
use crate::target::TargetModel;
use crate::{Checkpoint, Result, Source, seed_for};

/// The deviation of the noise.
pub(super) const DEVIATION: f32 = 0.02;

/// Where the first weights come from.
#[derive(Clone)]
pub enum Start {
    /// Seeded noise.
    Random(u64),
    /// Seeded noise, arranged so that the drafter begins by echoing the target.
    Echo(u64),
    /// A stored drafter.
    From(Source),
    /// A stored plain drafter, with seeded noise for what DFlash2 adds. At first that changes next to nothing.
    Extend(Source, u64),
}

/// Matrices and codebooks are normal, norms are 1, and convolutions pass their input through.
///
/// Master weights must not start on values of bf16. Their rounded copy would then lose every update under half a unit
/// in the last place, all of them alike, where otherwise the roundings cancel.
fn draw(name: &str, tensor: &Tensor, seed: u64, stream: &Stream) -> Result<()> {
    if name.ends_with("base_kernel") {
        let tap = |row: usize| {
            stream
                .run(Fill::constant(&tensor.slice_rows(row..row + 1), f32::from(row.is_multiple_of(Convolution::TAPS))))
        };
        return Ok((0..tensor.rows()).try_for_each(tap)?);
    }
    Ok(stream.run(match name {
        _ if name.ends_with("norm.weight") => Fill::constant(tensor, 1.0),
        _ if name.ends_with("kernel_projection.weight") => Fill::constant(tensor, 0.0),
        _ => Fill::normal(tensor, seed_for(&format!("drafter {name}"), seed), DEVIATION).unrounded(),
    })?)
}

/// Reads all the tensors of `config` that are `stored`, and refuses a file with others.
fn load(source: &Source, stored: &[(String, Vec<usize>, Tensor)], stream: &Stream) -> Result<()> {
    if stream.is_dry_run() {
        return Ok(());
    }
    let checkpoint = Checkpoint::open(source)?;
    let is_known =
        |name: &str| stored.iter().any(|(known, ..)| known == name) || super::layouts::BORROWED.contains(&name);
    if let Some(name) = checkpoint.names().filter(|name| !is_known(name)).min() {
        return Err(
            source.missing(format!("the tensor {name} is no part of the drafter that its config.json describes"))
        );
    }
    for (name, shape, tensor) in stored {
        let values = checkpoint.read(name, shape)?;
        if !values.iter().all(|value| value.is_finite()) {
            return Err(source.missing(format!("the tensor {name} holds values that are not finite")));
        }
        stream.write(tensor, &values)?;
        stream.pace()?;
    }
    Ok(())
}

impl Start {
    /// The drafter that it loads, if any.
    pub fn source(&self) -> Option<&Source> {
        match self {
            Self::Random(_) | Self::Echo(_) => None,
            Self::From(source) | Self::Extend(source, _) => Some(source),
        }
    }

    /// Gives the flat f32 row its first values.
    pub(super) fn fill(
        &self,
        config: &DrafterConfig,
        target: &TargetModel,
        flat: &Tensor,
        stream: &Stream,
    ) -> Result<()> {
        let mut tensors = named(config, flat);
        if let Self::Random(seed) | Self::Echo(seed) | Self::Extend(_, seed) = self {
            tensors.iter().try_for_each(|(name, _, tensor)| draw(name, tensor, *seed, stream))?;
            let plain = DrafterConfig { dflash2: None, ..config.clone() }.tensors();
            tensors.retain(|(name, ..)| plain.iter().any(|(known, _)| known == name));
        }
        if let Self::Echo(_) = self {
            echo::arrange(config, target, flat, stream)?;
        }
        self.source().map_or(Ok(()), |source| load(source, &tensors, stream))
    }
}
