//! A drafter's first weights.

use std::sync::Arc;

use dflash_kernels::ops::Fill;
use dflash_kernels::{Stream, Tensor};

use super::export::BORROWED;
use super::heads::Dflash;
use super::parameters::{DEVIATION, Init, Parameter};
use super::{DrafterSpec, echo};
use crate::model::TargetModel;
use crate::weights::seed_for;
use crate::{Checkpoint, Result, Source};

/// Where the first weights come from.
#[derive(Clone)]
pub enum Start {
    /// Seeded noise.
    Random(u64),
    /// Seeded noise, arranged so that the drafter begins by echoing the target.
    Echo(u64),
    /// A stored drafter.
    From(Source),
    /// A stored plain drafter, with seeded noise for what its new architecture adds.
    Extend(Source, u64),
}

/// Master weights must not start on values of bf16. Their rounded copy would then lose every update under half a unit
/// in the last place, all of them alike, where otherwise the roundings cancel.
fn draw(parameter: &Parameter, flat: &Tensor, seed: u64, stream: &Stream) -> Result<()> {
    let tensor = &parameter.view(flat);
    let seed = seed_for(&format!("drafter {}", parameter.name), seed);
    Ok(match parameter.init {
        Init::Normal => stream.run(Fill::normal(tensor, seed, DEVIATION).unrounded()),
        Init::Noise(deviation) => stream.run(Fill::normal(tensor, seed, deviation).unrounded()),
        Init::Constant(value) => stream.run(Fill::constant(tensor, value)),
        Init::Rows(values) => (0..tensor.rows())
            .zip(values.iter().cycle())
            .try_for_each(|(row, &value)| stream.run(Fill::constant(&tensor.slice_rows(row..row + 1), value))),
    }?)
}

/// Reads the parameters that are `stored`, and refuses a file with others.
fn load(source: &Source, spec: &DrafterSpec, stored: &[&Parameter], flat: &Tensor, stream: &Stream) -> Result<()> {
    if stream.is_dry_run() {
        return Ok(());
    }
    let checkpoint = Checkpoint::open(source)?;
    let names: Vec<_> = stored.iter().map(|parameter| spec.stored_name(&parameter.name, &checkpoint)).collect();
    let is_known = |name: &str| names.iter().any(|known| known == name) || BORROWED.contains(&name);
    if let Some(name) = checkpoint.names().filter(|name| !is_known(name)).min() {
        return Err(
            source.missing(format!("the tensor {name} is no part of the drafter that its config.json describes"))
        );
    }
    for (parameter @ Parameter { shape, init, .. }, name) in stored.iter().zip(&names) {
        let values = checkpoint.read(name, shape)?;
        if !values.iter().all(|value| value.is_finite()) {
            return Err(source.missing(format!("the tensor {name} holds values that are not finite")));
        }
        // What starts at zero may stay there.
        if *init != Init::Constant(0.0) && values.iter().all(|&value| value == 0.0) {
            return Err(source.missing(format!("the tensor {name} is all zeros, so the file is damaged")));
        }
        stream.write(&parameter.view(flat), &values)?;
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
    pub(super) fn fill(&self, spec: &DrafterSpec, target: &TargetModel, flat: &Tensor, stream: &Stream) -> Result<()> {
        let table = spec.structure().table;
        let mut stored: Vec<_> = table.iter().collect();
        if let Self::Random(seed) | Self::Echo(seed) | Self::Extend(_, seed) = self {
            table.iter().try_for_each(|parameter| draw(parameter, flat, *seed, stream))?;
            let plain = DrafterSpec { architecture: Arc::new(Dflash), ..spec.clone() };
            let plain = plain.structure().table;
            stored.retain(|parameter| plain.has(&parameter.name));
        }
        if let Self::Echo(_) = self {
            echo::arrange(spec, target, flat, stream)?;
        }
        self.source().map_or(Ok(()), |source| load(source, spec, &stored, flat, stream))
    }
}
