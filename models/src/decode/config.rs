//! The settings of a decoder, and the size of KV cache that fits a device.

use std::sync::Arc;

use dflash_kernels::ops::Sampling;
use dflash_kernels::{Device, Stream};

use crate::drafter::{DrafterSpec, Start};
use crate::target::{Tapped, Target, TargetModel};
use crate::{Precision, Result};

/// Prompts are prefilled together up to this many tokens; a longer one goes alone.
pub(super) const PREFILL_TOKENS: usize = 4096;
/// Left free beside the KV cache, for the passes themselves.
const WORKING_MEMORY: u64 = 4 << 30;
const LARGEST_CPU_CACHE: u64 = 6 << 30;

/// All that defines a [`Decoder`](super::Decoder).
#[derive(Clone)]
#[non_exhaustive]
pub struct DecoderConfig {
    /// The target.
    pub model: Arc<TargetModel>,
    /// What its products compute in.
    pub precision: Precision,
    /// The drafter, with where its weights come from.
    pub drafter: Option<(DrafterSpec, Start)>,
    /// The most rows in flight.
    pub rows: usize,
    /// The KV cache's tokens: those of all rows together, replies at their longest.
    pub cache_tokens: usize,
    /// The most of one.
    pub max_length: usize,
    /// How tokens are picked.
    pub sampling: Sampling,
    /// The tokens that end a reply.
    pub end_tokens: Vec<u32>,
}

impl DecoderConfig {
    /// Greedy decoding of one row at a time, with no drafter and as much KV cache as fits.
    pub fn new(model: Arc<TargetModel>, precision: Precision, max_length: usize, end_tokens: Vec<u32>) -> Self {
        let sampling = Sampling::GREEDY;
        Self { model, precision, drafter: None, rows: 1, cache_tokens: usize::MAX, max_length, sampling, end_tokens }
    }

    /// Lowers the rows and the KV cache until `sharers` such decoders fit the device beside the target's weights.
    pub fn shrink_to(&mut self, device: &Device, sharers: usize) -> Result<()> {
        let stream = &device.costing()?;
        self.load_target(stream)?;
        self.model.lm_head(self.precision, false, stream)?;
        let drafter = self.drafter.as_ref().map(|(spec, _)| spec);
        let drafter_weights = drafter.map_or(0, |spec| spec.parameter_count() * 6);
        let (per_token, per_row) = self.model.spec.cache_bytes(device.dtype());
        let per_token = per_token + drafter.map_or(0, |spec| spec.cache_bytes(device.dtype()));
        let spare = device.free().saturating_sub(device.plan().values().sum()) / sharers as u64;
        let spare = (spare - WORKING_MEMORY.min(spare / 2)).saturating_sub(drafter_weights as u64);
        let spare = if device.is_gpu() { spare } else { spare.min(LARGEST_CPU_CACHE) } as usize;
        self.rows = self.rows.min(spare / 2 / per_row.max(1)).max(1);
        let fitting = spare.saturating_sub(self.rows * per_row) / per_token.max(1);
        self.cache_tokens = self.cache_tokens.min(self.rows * self.max_length).min(fitting).max(self.max_length);
        Ok(())
    }

    /// The drafter's, or 1.
    pub fn block_size(&self) -> usize {
        self.drafter.as_ref().map_or(1, |(spec, _)| spec.block_size)
    }

    /// Every layer, with the drafter's taps.
    pub(super) fn load_target(&self, stream: &Stream) -> Result<Target> {
        let tapped = Tapped::only(self.drafter.as_ref().map_or(&[], |(spec, _)| &spec.taps));
        Target::load_range(&self.model, 0..self.model.spec.layer_count(), &tapped, self.precision, stream)
    }
}
