//! What a target remembers of the rows that it decodes, and how one pass reaches that.

use dflash_kernels::ops::{DeltaStep, Run, Runs};
use dflash_kernels::{Arena, Dtype, Stream, Tensor};

use super::{Mixer, TargetConfig};
use crate::{Result, column};

/// One layer's memory.
pub(crate) enum Kept {
    /// A row per cached token: its keys, then its values.
    Keys(Tensor),
    /// The recurrent states, and the layer's inputs for the last guesses, from which the right ones are committed.
    States { states: Tensor, guesses: Tensor },
}

impl TargetConfig {
    /// The bytes that decoding keeps for each token, and for each row.
    pub fn cache_bytes(&self, dtype: Dtype) -> (usize, usize) {
        self.layers.iter().fold((0, 0), |(token, row), mixer| match mixer {
            Mixer::Attention(_) => (token + dtype.bytes(1, 2 * self.shape.attention_widths().1), row),
            Mixer::Delta(heads) => (
                token,
                row + Dtype::F32.bytes(heads.value_heads, DeltaStep::state_width(heads.key_dim, heads.value_dim)),
            ),
        })
    }

    /// Each layer's memory for so many cached tokens, rows and guessed tokens.
    pub(crate) fn cache(&self, [tokens, rows, guessed]: [usize; 3], stream: &Stream) -> Result<Vec<Kept>> {
        let kept = |mixer: &Mixer| match mixer {
            Mixer::Attention(_) => {
                Ok(Kept::Keys(stream.alloc(tokens, 2 * self.shape.attention_widths().1, stream.dtype())?))
            }
            Mixer::Delta(heads) => Ok(Kept::States {
                states: stream.alloc(
                    rows * heads.value_heads,
                    DeltaStep::state_width(heads.key_dim, heads.value_dim),
                    Dtype::F32,
                )?,
                guesses: stream.alloc(guessed, heads.input_widths().iter().sum(), stream.dtype())?,
            }),
        };
        self.layers.iter().map(kept).collect()
    }
}

/// What a decoding pass is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Phase {
    /// Whole prompts.
    Prefill,
    /// One more token of each row.
    Step,
    /// A block of each row, of which only a part may be kept.
    Guess,
}

/// The tokens of a decoding pass on the device, with their places in the caches.
pub(crate) struct Placed {
    pub(crate) phase: Phase,
    pub(crate) runs: Runs,
    pub(crate) ids: Tensor,
    pub(crate) positions: Tensor,
    /// Each token's row in a cache of keys.
    pub(crate) places: Tensor,
}

impl Placed {
    pub(crate) fn new(phase: Phase, runs: &[Run], ids: &[u32], stream: &Stream, arena: &Arena) -> Result<Self> {
        let numbered = |first: fn(&Run) -> usize| {
            let numbers = runs.iter().flat_map(|run| first(run) as u32..(first(run) + run.count) as u32);
            column(stream, arena, &numbers.collect::<Vec<_>>())
        };
        Ok(Self {
            phase,
            runs: Runs::new(stream, arena, runs)?,
            ids: column(stream, arena, ids)?,
            positions: numbered(|run| run.position)?,
            places: numbered(|run| run.base + run.position)?,
        })
    }
}
