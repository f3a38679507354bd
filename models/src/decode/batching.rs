//! Continuous batching, and the speculative loop.

use std::collections::VecDeque;
use std::ops::Range;

use dflash_kernels::ops::{Run, mix};
use dflash_kernels::{Arena, Stream};

use super::DecoderConfig;
use super::config::PREFILL_TOKENS;
use super::passes::{HostBatch, Passes};
use crate::layers::Phase;
use crate::{Error, Result};

/// While rows are decoding, new ones wait until this share of the slots is free, since each prefill reads all weights.
const REFILL_ONE_IN: usize = 16;

/// A prompt to answer.
pub struct Request<T> {
    /// Its ids, fewer than `max_length`.
    pub prompt: Vec<u32>,
    /// The most tokens in the reply.
    pub most: usize,
    /// Decides what is sampled.
    pub seed: u64,
    /// Comes back with the answer.
    pub tag: T,
}

/// A finished request.
pub struct Answer<T> {
    /// As it was given, with `most` lowered to what `max_length` allows.
    pub request: Request<T>,
    /// The reply, with its end token if it reached one.
    pub reply: Vec<u32>,
    /// The tokens that each round after the prefill gave.
    pub rounds: Vec<usize>,
}

struct Row<T> {
    answer: Answer<T>,
    slot: usize,
    /// Its part of the KV cache.
    room: Range<usize>,
}

impl<T> Row<T> {
    /// The position of the last token picked, which the target has yet to see.
    fn position(&self) -> usize {
        self.answer.request.prompt.len() + self.answer.reply.len() - 1
    }

    fn left(&self) -> usize {
        self.answer.request.most - self.answer.reply.len()
    }

    fn seed_after(&self, position: usize) -> u64 {
        mix(mix(self.answer.request.seed).wrapping_add(position as u64))
    }
}

/// A target, perhaps with a drafter, that answers many prompts at once.
pub struct Decoder<T> {
    config: DecoderConfig,
    passes: Passes,
    waiting: VecDeque<Request<T>>,
    active: Vec<Row<T>>,
    /// Whether the drafter is used, if there is one. It may change only while no row is in flight.
    pub drafts: bool,
}

impl<T> Decoder<T> {
    /// Loads the models, with an arena of the size that [`DecoderConfig::dry_run`] gave.
    pub fn load(config: &DecoderConfig, arena_bytes: usize, stream: &Stream) -> Result<Self> {
        let passes = Passes::new(config, Arena::new(stream, arena_bytes)?, stream)?;
        stream.synchronize()?;
        Ok(Self {
            config: config.clone(),
            passes,
            waiting: VecDeque::new(),
            active: Vec::new(),
            drafts: config.drafter.is_some(),
        })
    }

    /// Queues a request. [`Error::Row`] says that it leaves no room for a reply.
    pub fn submit(&mut self, mut request: Request<T>) -> Result<()> {
        let length = request.prompt.len();
        let limit = self.config.max_length;
        request.most = request.most.min(limit.saturating_sub(length));
        if length == 0 || request.most == 0 {
            return Err(Error::Row(format!("a prompt of {length} tokens leaves no room for a reply within {limit}")));
        }
        self.waiting.push_back(request);
        Ok(())
    }

    /// Whether enough requests are queued to fill the next free slots.
    pub fn is_full(&self) -> bool {
        self.active.len() + self.waiting.len() > self.config.rows + self.config.rows / REFILL_ONE_IN
    }

    /// Whether every request has been answered.
    pub fn is_idle(&self) -> bool {
        self.active.is_empty() && self.waiting.is_empty()
    }

    /// Whether the next [`Decoder::advance`] takes in new prompts.
    pub fn will_prefill(&self) -> bool {
        let free = self.config.rows - self.active.len();
        let is_worthwhile = free >= self.waiting.len().min(self.config.rows / REFILL_ONE_IN);
        is_worthwhile && self.waiting.front().is_some_and(|next| self.place_for(next).is_some())
    }

    /// Makes one pass, or one round of drafting and verifying, and returns the requests that it has finished.
    pub fn advance(&mut self, stream: &Stream) -> Result<Vec<Answer<T>>> {
        if self.will_prefill() {
            self.prefill(stream)?;
        } else if !self.active.is_empty() {
            self.round(stream)?;
        }
        let ends = &self.config.end_tokens;
        let is_done =
            |row: &mut Row<T>| row.left() == 0 || row.answer.reply.last().is_some_and(|last| ends.contains(last));
        Ok(self.active.extract_if(.., is_done).map(|row| row.answer).collect())
    }

    /// The target's logits after these tokens. No row may be in flight.
    pub fn logits_after(&self, ids: &[u32], stream: &Stream) -> Result<Vec<f32>> {
        assert!(self.active.is_empty(), "the first slot is in use");
        self.passes.logits_after(ids, stream)
    }

    /// A free slot, and the first gap in the KV cache that holds the request. Rows are kept in the order of their gaps.
    fn place_for(&self, request: &Request<T>) -> Option<(usize, Range<usize>)> {
        let length = request.prompt.len() + request.most;
        let mut is_taken = vec![false; self.config.rows];
        self.active.iter().for_each(|row| is_taken[row.slot] = true);
        let starts = [0].into_iter().chain(self.active.iter().map(|row| row.room.end));
        let ends = self.active.iter().map(|row| row.room.start).chain([self.config.cache_tokens]);
        let (start, _) = starts.zip(ends).find(|(start, end)| end - start >= length)?;
        Some((is_taken.iter().position(|is_taken| !is_taken)?, start..start + length))
    }

    fn prefill(&mut self, stream: &Stream) -> Result<()> {
        let mut batch = HostBatch::default();
        while let Some((slot, room)) = self.waiting.front().and_then(|next| self.place_for(next))
            && let Some(request) = self
                .waiting
                .pop_front_if(|next| batch.ids.is_empty() || batch.ids.len() + next.prompt.len() <= PREFILL_TOKENS)
        {
            let count = request.prompt.len();
            batch.runs.push(Run { first: batch.ids.len(), count, position: 0, base: room.start, slot });
            batch.ids.extend(&request.prompt);
            let row = Row { answer: Answer { request, reply: Vec::new(), rounds: Vec::new() }, slot, room };
            batch.seeds.push(row.seed_after(count - 1));
            self.active.insert(self.active.partition_point(|other| other.room.start < row.room.start), row);
        }
        for (run, token) in batch.runs.iter().zip(self.passes.target(Phase::Prefill, &batch, self.drafts, stream)?) {
            self.active.iter_mut().filter(|row| row.slot == run.slot).for_each(|row| row.answer.reply.push(token));
        }
        Ok(())
    }

    fn round(&mut self, stream: &Stream) -> Result<()> {
        let mut batch = HostBatch::default();
        let drafter = self.config.drafter.as_ref().filter(|_| self.drafts);
        let (block, mask_token) = drafter.map_or((1, 0), |(spec, _)| (spec.block_size, spec.mask_token));
        for row in &self.active {
            // As in z-lab's loop, the last block is as short as what is left.
            let position = row.position();
            let count = block.min(row.left() + 1);
            batch.runs.push(Run { first: batch.ids.len(), count, position, base: row.room.start, slot: row.slot });
            batch.ids.extend(row.answer.reply.last().into_iter().chain(std::iter::repeat_n(&mask_token, count - 1)));
            batch.seeds.extend((position..position + count).map(|position| row.seed_after(position)));
        }
        if drafter.is_some() {
            let drafts = self.passes.drafter(&batch, stream)?;
            let slots = |run: &Run| run.first + 1..run.first + run.count;
            batch.runs.iter().for_each(|run| batch.ids[slots(run)].copy_from_slice(&drafts[slots(run)]));
        }
        let phase = if drafter.is_some() { Phase::Verify } else { Phase::Decode };
        let picked = self.passes.target(phase, &batch, drafter.is_some(), stream)?;
        for (row, run) in self.active.iter_mut().zip(&mut batch.runs) {
            let drafted = &batch.ids[run.first + 1..][..run.count - 1];
            let picked = &picked[run.first..][..run.count];
            let goes_on = |(draft, token): &(&u32, &u32)| draft == token && !self.config.end_tokens.contains(token);
            run.count = (1 + drafted.iter().zip(picked).take_while(goes_on).count()).min(row.left());
            row.answer.reply.extend(&picked[..run.count]);
            row.answer.rounds.push(run.count);
        }
        if phase == Phase::Verify { self.passes.commit(&batch.runs, batch.ids.len(), stream) } else { Ok(()) }
    }
}
