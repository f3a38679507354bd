//! The settings of a decoder, and the size of KV cache that fits a device.

use std::sync::Arc;

use dflash_kernels::ops::Sampling;
use dflash_kernels::{Device, Dtype, Stream};

use crate::drafter::{DrafterSpec, Start};
use crate::layers::CacheForm;
use crate::target::{Layout, Tapped, TargetModel};
use crate::{Precision, Result};

/// Prompts are prefilled together up to this many tokens; a longer one goes alone.
pub(super) const PREFILL_TOKENS: usize = 4096;
/// Left free beside the KV cache, for the passes themselves.
const WORKING_MEMORY: usize = 4 << 30;
/// Weights are expanded only if that leaves a KV cache for so many rows of the greatest length.
const ROWS_BEFORE_EXPANDING: usize = 16;
const LARGEST_CPU_CACHE: usize = 6 << 30;

/// All that defines a [`Decoder`](super::Decoder).
#[derive(Clone)]
#[non_exhaustive]
pub struct DecoderConfig {
    /// The target.
    pub model: Arc<TargetModel>,
    /// What its products compute in.
    pub precision: Precision,
    /// Whether, with products in FP8, the target's KV cache is so too.
    pub fp8_kv_cache: bool,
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
    /// Whether 4-bit weights stay so. By default only if expanding them would leave too small a KV cache.
    pub keep_4bit: Option<bool>,
    /// Set once it has been fitted to devices.
    pub(crate) layout: Option<Arc<Layout>>,
}

impl DecoderConfig {
    /// Greedy decoding of one row at a time, with no drafter and as much KV cache as fits.
    pub fn new(model: Arc<TargetModel>, precision: Precision, max_length: usize, end_tokens: Vec<u32>) -> Self {
        let sampling = Sampling::GREEDY;
        Self {
            model,
            precision,
            fp8_kv_cache: true,
            drafter: None,
            rows: 1,
            cache_tokens: usize::MAX,
            max_length,
            sampling,
            end_tokens,
            keep_4bit: None,
            layout: None,
        }
    }

    /// Lowers the rows and the KV cache until `sharers` such decoders fit the device beside the target's weights.
    pub fn shrink_to(&mut self, device: &Device, sharers: usize) -> Result<()> {
        self.fit(std::slice::from_ref(device), 1, sharers)
    }

    /// The same for a target whose layers are split over `devices`. The first `threads` of those have a decoder each,
    /// with its own rows, LM head and drafter, and `sharers` such sets use the devices.
    pub fn fit(&mut self, devices: &[Device], threads: usize, sharers: usize) -> Result<()> {
        let form = self.cache_form(&devices[0]);
        let spec = &self.model.spec;
        let drafter = self.drafter.as_ref().map(|(spec, _)| spec);
        let drafter_weights = drafter.map_or(0, |spec| spec.parameter_count() * 6);
        let drafter_cache = drafter.map_or(0, |spec| spec.cache_bytes(form.dtype));
        let load_tables = |stream: &Stream| {
            self.model.lm_head(self.precision, false, stream)?;
            self.model.embedding(&self.model.weights.loader(Precision::Native, stream)).map(drop)
        };
        let tables = devices[0].costing()?;
        load_tables(&tables)?;
        let (per_token, per_row) = spec.cache_bytes(0..spec.layer_count(), form);
        let cache =
            self.rows.min(ROWS_BEFORE_EXPANDING) * (self.max_length * per_token + per_row) * threads / devices.len();
        let besides =
            |number| sharers * (cache + if number < threads { tables.unplanned_bytes() + drafter_weights } else { 0 });
        let layout = self.unfitted(&devices[0]).fitted(self.keep_4bit, devices, &besides)?;

        for (number, device) in devices.iter().enumerate() {
            let stream = &device.costing()?;
            let decoders = devices[..threads].iter().filter(|own| own.shares_memory_with(device)).count();
            let mut per_token = decoders * drafter_cache;
            let mut per_row = 0;
            for share in layout.shares.iter().filter(|share| share.device.shares_memory_with(device)) {
                layout.load_range(share.layers.clone(), stream)?;
                let (of_token, of_row) = spec.cache_bytes(share.layers.clone(), form);
                per_token += threads * of_token;
                per_row += threads * of_row;
            }
            if number < threads {
                load_tables(stream)?;
            }
            let spare = (device.room().max(0) as usize).saturating_sub(stream.unplanned_bytes()) / sharers;
            let spare = spare.saturating_sub(layout.working_bytes.saturating_sub(WORKING_MEMORY / 2));
            let spare = (spare - WORKING_MEMORY.min(spare / 2)).saturating_sub(decoders * drafter_weights);
            let spare = if device.is_gpu() { spare } else { spare.min(LARGEST_CPU_CACHE) };
            self.rows = self.rows.min(spare / 2 / per_row.max(1)).max(1);
            let fitting = spare.saturating_sub(self.rows * per_row) / per_token.max(1);
            self.cache_tokens = self.cache_tokens.min(self.rows * self.max_length).min(fitting).max(self.max_length);
        }
        self.layout = Some(layout.into());
        Ok(())
    }

    /// Where [`DecoderConfig::fit`] has put the target.
    pub fn layout(&self) -> Option<&Layout> {
        self.layout.as_deref()
    }

    /// The tokens of a row that one round verifies: the anchor, and those drafted.
    pub fn block_size(&self) -> usize {
        self.drafter.as_ref().map_or(1, |(spec, _)| spec.drafted_tokens() + 1)
    }

    /// Whether the target has recurrent states.
    pub(super) fn is_recurrent(&self) -> bool {
        let spec = &self.model.spec;
        spec.cache_bytes(0..spec.layer_count(), CacheForm::plain(Dtype::F32)).1 > 0
    }

    /// A drafter's blocks need states that are up to date, and so do the chunks of a prompt that a CPU takes.
    pub(super) fn cache_form(&self, device: &Device) -> CacheForm {
        let has_backlogs = device.is_gpu() && self.drafter.is_none();
        CacheForm { dtype: device.dtype(), is_fp8: self.fp8_kv_cache && self.precision == Precision::Fp8, has_backlogs }
    }

    /// Every layer on one device, with the drafter's taps.
    pub(super) fn unfitted(&self, device: &Device) -> Layout {
        let tapped = Tapped::only(self.drafter.as_ref().map_or(&[], |(spec, _)| &spec.taps));
        let tokens = (PREFILL_TOKENS + self.rows).max(self.max_length).max(self.rows * self.block_size());
        Layout::whole(self.model.clone(), &tapped, self.model.spec.layer_count(), self.precision.into(), tokens, device)
    }
}
