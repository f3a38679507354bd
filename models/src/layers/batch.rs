//! What all layers share for one micro-batch. Each layer adds what it needs, unless another has.

use std::collections::hash_map::{Entry, HashMap};

use dflash_kernels::Tensor;
use dflash_kernels::ops::{Fp8, Quantised, Segments, Span, Visibility};

use super::rope::Frequencies;
use super::{DecodeStep, Phase, RopeSpec};
use crate::Result;
use crate::workspace::Workspace;

const PREPARED: &str = "a layer adds what it needs before it runs";

pub(crate) struct Batch<'a> {
    pub(crate) work: Workspace<'a>,
    /// Set in decoding, where the rows go on from a KV cache.
    pub(super) step: Option<&'a DecodeStep>,
    pub(super) positions: Tensor,
    lengths: &'a [usize],
    angles: Vec<(RopeSpec, Tensor)>,
    /// By window.
    visibility: HashMap<Option<usize>, Visibility>,
    segments: Option<Segments>,
    tokens_of_heads: Option<Tensor>,
    /// The keys and values that later layers borrow, by the layer that lends them.
    pub(super) lent: HashMap<usize, Tensor>,
    pub(super) per_layer: Option<Tensor>,
    /// Where a sublayer leaves the next one's normed input, if its FP8 scales would otherwise take a pass of their own.
    pub(super) handover: Option<(Tensor, Quantised)>,
}

impl<'a> Batch<'a> {
    /// Rows of these lengths, packed one after another.
    pub(crate) fn new(lengths: &'a [usize], step: Option<&'a DecodeStep>, work: Workspace<'a>) -> Result<Self> {
        let positions = match step {
            Some(step) => step.positions.clone(),
            None => work.column(&lengths.iter().flat_map(|&length| 0..length as u32).collect::<Vec<_>>())?,
        };
        Ok(Self {
            work,
            step,
            positions,
            lengths,
            angles: Vec::new(),
            visibility: HashMap::new(),
            segments: None,
            tokens_of_heads: None,
            lent: HashMap::new(),
            per_layer: None,
            handover: None,
        })
    }

    /// Whether each row starts at position 0, so that it needs nothing of a KV cache.
    pub(super) fn has_whole_rows(&self) -> bool {
        self.step.is_none_or(|step| step.phase == Phase::Prefill)
    }

    /// The most tokens that one row has in it.
    pub(super) fn longest(&self) -> usize {
        self.lengths.iter().copied().max().unwrap_or(0)
    }

    pub(super) fn lent_by(&self, layer: usize) -> &Tensor {
        self.lent.get(&layer).expect(PREPARED)
    }

    pub(super) fn per_layer(&self) -> &Tensor {
        self.per_layer.as_ref().expect(PREPARED)
    }

    pub(super) fn add_handover(&mut self, hidden: usize) -> Result<()> {
        if self.handover.is_none() {
            let normed = self.work.take(self.positions.rows(), hidden)?;
            let quantised = self.work.fp8_room(&normed, false, Fp8::E4m3)?;
            self.handover = Some((normed, quantised));
        }
        Ok(())
    }

    pub(super) fn add_tokens_of_heads(&mut self, heads: usize) -> Result<()> {
        if self.tokens_of_heads.is_none() {
            let mut tokens = vec![0; self.positions.rows() * heads];
            tokens.chunks_mut(heads).zip(0u32..).for_each(|(own, token)| own.fill(token));
            self.tokens_of_heads = Some(self.work.column(&tokens)?);
        }
        Ok(())
    }

    /// The token of each head of each token.
    pub(super) fn tokens_of_heads(&self) -> &Tensor {
        self.tokens_of_heads.as_ref().expect(PREPARED)
    }

    pub(super) fn add_angles(&mut self, rope: &RopeSpec, frequencies: &Frequencies) -> Result<()> {
        if self.angles.iter().all(|(known, _)| known != rope) {
            self.angles.push((rope.clone(), frequencies.angles(&self.positions, self.work)?));
        }
        Ok(())
    }

    pub(super) fn angles(&self, rope: &RopeSpec) -> &Tensor {
        &self.angles.iter().find(|(known, _)| known == rope).expect(PREPARED).1
    }

    pub(super) fn add_visibility(&mut self, window: Option<usize>) -> Result<()> {
        if let Entry::Vacant(entry) = self.visibility.entry(window) {
            let spans = Span::causal(self.lengths, window);
            entry.insert(Visibility::new(self.work.stream, self.work.arena, &spans, spans.len())?);
        }
        Ok(())
    }

    pub(super) fn visibility(&self, window: Option<usize>) -> &Visibility {
        self.visibility.get(&window).expect(PREPARED)
    }

    pub(super) fn add_segments(&mut self, heads: usize) -> Result<()> {
        if self.segments.is_none() {
            self.segments = Some(Segments::new(self.work.stream, self.work.arena, self.lengths, heads)?);
        }
        Ok(())
    }

    pub(super) fn segments(&self) -> &Segments {
        self.segments.as_ref().expect(PREPARED)
    }
}
