//! Decoding with continuous batching, plain or speculative.
//!
//! A token is picked from its logits and a seed that only its row and position decide. The drafter guesses greedily,
//! and a guess is kept if it is the token that the target picks. That is rejection sampling with a certain proposal, as
//! the servers do it, and it gives the very tokens of plain decoding.

mod passes;

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use dflash_kernels::ops::{Run, Sampling, mix};
use dflash_kernels::{Arena, Cost, Device, Stream};
use passes::{Batch, Passes};

use crate::drafter::{DrafterConfig, Start};
use crate::target::{Phase, Target, TargetModel};
use crate::{Error, Precision, Result};

/// Prompts are prefilled together up to this many tokens; a longer one goes alone.
const PREFILL_TOKENS: usize = 4096;
/// While rows are decoding, new ones wait until this share of the slots is free, since each prefill reads all weights.
const REFILL_ONE_IN: usize = 16;
/// Kept free of caches, for the passes themselves.
const WORKING_MEMORY: u64 = 4 << 30;
const LARGEST_CPU_CACHE: u64 = 6 << 30;

/// All that defines a [`Decoder`].
#[derive(Clone)]
pub struct Setup {
    /// The target.
    pub model: Arc<TargetModel>,
    /// What its products compute in.
    pub precision: Precision,
    /// The drafter, with where its weights come from.
    pub drafter: Option<(DrafterConfig, Start)>,
    /// The most rows in flight.
    pub rows: usize,
    /// The most tokens of all those rows together, replies at their longest.
    pub cache_tokens: usize,
    /// The most of one.
    pub max_length: usize,
    /// How tokens are picked.
    pub sampling: Sampling,
    /// The tokens that end a reply.
    pub end_tokens: Vec<u32>,
}

impl Setup {
    /// Lowers the rows and the cached tokens until `sharers` such decoders fit the device beside the target's weights.
    pub fn shrink_to(&mut self, device: &Device, sharers: usize) -> Result<()> {
        let stream = &device.costing()?;
        Target::load_whole(&self.model, &[], self.precision, stream)?;
        self.model.head(self.precision, false, stream)?;
        let drafter =
            self.drafter.as_ref().map(|(config, _)| (config.parameters() * 6, config.cache_bytes(device.dtype())));
        let ((token, row), (weights, drafted)) =
            (self.model.config.cache_bytes(device.dtype()), drafter.unwrap_or_default());
        let spare = device.free().saturating_sub(device.plan().values().sum()) / sharers as u64;
        let spare = (spare - WORKING_MEMORY.min(spare / 2)).saturating_sub(weights as u64);
        let spare = if device.is_gpu() { spare } else { spare.min(LARGEST_CPU_CACHE) } as usize;
        self.rows = self.rows.min(spare / 2 / row.max(1)).max(1);
        let fitting = spare.saturating_sub(self.rows * row) / (token + drafted).max(1);
        self.cache_tokens = self.cache_tokens.min(self.rows * self.max_length).min(fitting).max(self.max_length);
        Ok(())
    }

    /// The drafter's, or 1.
    pub fn block_size(&self) -> usize {
        self.drafter.as_ref().map_or(1, |(config, _)| config.block_size)
    }

    /// Rows of `count` tokens each at `position`, as a rehearsal takes them.
    fn rehearsed(&self, rows: usize, count: usize, position: usize, seeds: usize) -> Batch {
        let run = |slot| Run { first: slot * count, count, position, base: 0, slot };
        Batch { runs: (0..rows).map(run).collect(), ids: vec![0; rows * count], seeds: vec![0; rows * seeds] }
    }

    /// Goes through the largest passes on a rehearsal stream. Returns the bytes of arena that they take, and the cost
    /// of prefilling `max_length` tokens and of one round of all rows.
    pub fn rehearse(&self, stream: &Stream) -> Result<(usize, [Cost; 2])> {
        let (mut passes, drafts) = (Passes::new(self, Arena::measuring(stream), stream)?, self.drafter.is_some());
        let each = PREFILL_TOKENS.div_ceil(self.rows).min(self.max_length);
        passes.target(Phase::Prefill, &self.rehearsed(self.rows, each, 0, 1), drafts, stream)?;
        // With few rows attention splits its keys, which takes more working memory.
        let block = self.block_size().min(self.max_length);
        for rows in (1..=self.rows).filter(|rows| *rows <= 128 && (rows.is_power_of_two() || drafts)) {
            self.rehearse_round(&mut passes, rows, block, stream)?;
        }
        stream.take_cost();
        passes.target(Phase::Prefill, &self.rehearsed(1, self.max_length, 0, 1), drafts, stream)?;
        let prefill = stream.take_cost();
        self.rehearse_round(&mut passes, self.rows, block, stream)?;
        // Other numbers of rows align their tensors differently.
        Ok((passes.arena.peak() + (16 << 20), [prefill, stream.take_cost()]))
    }

    fn rehearse_round(&self, passes: &mut Passes, rows: usize, block: usize, stream: &Stream) -> Result<()> {
        let batch = self.rehearsed(rows, block, 0, block);
        if self.drafter.is_none() {
            return passes.target(Phase::Step, &batch, false, stream).map(drop);
        }
        passes.drafter(&batch, stream)?;
        passes.target(Phase::Guess, &batch, true, stream)?;
        passes.commit(&batch.runs, batch.ids.len(), stream)
    }
}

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
    /// Its part of the caches.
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
    setup: Setup,
    passes: Passes,
    waiting: VecDeque<Request<T>>,
    active: Vec<Row<T>>,
    /// Whether the drafter is used, if there is one. It may change only while no row is in flight.
    pub drafts: bool,
}

impl<T> Decoder<T> {
    /// Loads the models, with an arena of the size that [`Setup::rehearse`] gave.
    pub fn new(setup: &Setup, arena_bytes: usize, stream: &Stream) -> Result<Self> {
        let passes = Passes::new(setup, Arena::new(stream, arena_bytes)?, stream)?;
        stream.synchronize()?;
        Ok(Self {
            setup: setup.clone(),
            passes,
            waiting: VecDeque::new(),
            active: Vec::new(),
            drafts: setup.drafter.is_some(),
        })
    }

    /// Queues a request. [`Error::Row`] says that it leaves no room for a reply.
    pub fn submit(&mut self, mut request: Request<T>) -> Result<()> {
        let (length, limit) = (request.prompt.len(), self.setup.max_length);
        request.most = request.most.min(limit.saturating_sub(length));
        if length == 0 || request.most == 0 {
            return Err(Error::Row(format!("a prompt of {length} tokens leaves no room for a reply within {limit}")));
        }
        self.waiting.push_back(request);
        Ok(())
    }

    /// Whether enough requests are queued to fill the next free slots.
    pub fn is_full(&self) -> bool {
        self.active.len() + self.waiting.len() > self.setup.rows + self.setup.rows / REFILL_ONE_IN
    }

    /// Whether every request has been answered.
    pub fn is_idle(&self) -> bool {
        self.active.is_empty() && self.waiting.is_empty()
    }

    /// Whether the next [`Decoder::advance`] takes in new prompts.
    pub fn will_prefill(&self) -> bool {
        let free = self.setup.rows - self.active.len();
        let is_worthwhile = free >= self.waiting.len().min(self.setup.rows / REFILL_ONE_IN);
        is_worthwhile && self.waiting.front().is_some_and(|next| self.place_for(next).is_some())
    }

    /// Makes one pass, or one round of guessing and checking, and returns the requests that it has finished.
    pub fn advance(&mut self, stream: &Stream) -> Result<Vec<Answer<T>>> {
        if self.will_prefill() {
            self.prefill(stream)?;
        } else if !self.active.is_empty() {
            self.round(stream)?;
        }
        let ends = &self.setup.end_tokens;
        let is_done =
            |row: &mut Row<T>| row.left() == 0 || row.answer.reply.last().is_some_and(|last| ends.contains(last));
        Ok(self.active.extract_if(.., is_done).map(|row| row.answer).collect())
    }

    /// The target's logits after these tokens. No row may be in flight.
    pub fn logits_after(&self, ids: &[u32], stream: &Stream) -> Result<Vec<f32>> {
        assert!(self.active.is_empty(), "the first slot is in use");
        self.passes.logits_after(ids, stream)
    }

    /// A free slot, and the first gap in the caches that holds the request. Rows are kept in the order of their gaps.
    fn place_for(&self, request: &Request<T>) -> Option<(usize, Range<usize>)> {
        let (length, mut is_taken) = (request.prompt.len() + request.most, vec![false; self.setup.rows]);
        self.active.iter().for_each(|row| is_taken[row.slot] = true);
        let starts = [0].into_iter().chain(self.active.iter().map(|row| row.room.end));
        let ends = self.active.iter().map(|row| row.room.start).chain([self.setup.cache_tokens]);
        let (start, _) = starts.zip(ends).find(|(start, end)| end - start >= length)?;
        Some((is_taken.iter().position(|is_taken| !is_taken)?, start..start + length))
    }

    fn prefill(&mut self, stream: &Stream) -> Result<()> {
        let mut batch = Batch::default();
        while let Some(place) = self.waiting.front().and_then(|next| self.place_for(next))
            && let Some(request) = self
                .waiting
                .pop_front_if(|next| batch.ids.is_empty() || batch.ids.len() + next.prompt.len() <= PREFILL_TOKENS)
        {
            let ((slot, room), count) = (place, request.prompt.len());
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
        let (mut batch, drafter) = (Batch::default(), self.setup.drafter.as_ref().filter(|_| self.drafts));
        let (block, mask_token) = drafter.map_or((1, 0), |(config, _)| (config.block_size, config.mask_token));
        for row in &self.active {
            // As in z-lab's loop, the last block is as short as what is left.
            let (position, count) = (row.position(), block.min(row.left() + 1));
            batch.runs.push(Run { first: batch.ids.len(), count, position, base: row.room.start, slot: row.slot });
            batch.ids.extend(row.answer.reply.last().into_iter().chain(std::iter::repeat_n(&mask_token, count - 1)));
            batch.seeds.extend((position..position + count).map(|position| row.seed_after(position)));
        }
        if drafter.is_some() {
            let guesses = self.passes.drafter(&batch, stream)?;
            let slots = |run: &Run| run.first + 1..run.first + run.count;
            batch.runs.iter().for_each(|run| batch.ids[slots(run)].copy_from_slice(&guesses[slots(run)]));
        }
        let phase = if drafter.is_some() { Phase::Guess } else { Phase::Step };
        let picked = self.passes.target(phase, &batch, drafter.is_some(), stream)?;
        for (row, run) in self.active.iter_mut().zip(&mut batch.runs) {
            let (guessed, picked) = (&batch.ids[run.first + 1..][..run.count - 1], &picked[run.first..][..run.count]);
            let goes_on = |(guess, token): &(&u32, &u32)| guess == token && !self.setup.end_tokens.contains(token);
            run.count = (1 + guessed.iter().zip(picked).take_while(goes_on).count()).min(row.left());
            row.answer.reply.extend(&picked[..run.count]);
            row.answer.rounds.push(run.count);
        }
        if phase == Phase::Guess { self.passes.commit(&batch.runs, batch.ids.len(), stream) } else { Ok(()) }
    }
}
