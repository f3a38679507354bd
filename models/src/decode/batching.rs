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

/// About so many tokens are prefilled in the time of one decoding pass over few rows.
const GPU_PREFILL_GAIN: usize = 256;
const CPU_PREFILL_GAIN: usize = 16;
/// And so many for each row of a full one.
const LEAST_PREFILL_GAIN: usize = 3;

/// The most tokens of a prompt that one decoding pass takes. On a GPU it is 1, since each mix of lengths is a CUDA graph.
const CPU_CHUNK: usize = 32;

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
    /// The tokens at the end of its prompt that the target has yet to see.
    unseen: usize,
}

/// A row that has just finished, whose part of the KV cache is still as it left it.
struct Vacated {
    seen: Vec<u32>,
    slot: usize,
    room: Range<usize>,
}

impl<T> Row<T> {
    /// The position of the first token that the target has yet to see.
    fn position(&self) -> usize {
        self.answer.request.prompt.len() + self.answer.reply.len() - self.unseen.max(1)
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
    /// Each with the tokens of KV cache that it is to get.
    waiting: VecDeque<(Request<T>, usize)>,
    active: Vec<Row<T>>,
    vacated: Vec<Vacated>,
    prefill_gain: usize,
    chunk: usize,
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
            vacated: Vec::new(),
            chunk: if stream.device().is_gpu() { 1 } else { CPU_CHUNK },
            prefill_gain: if stream.device().is_gpu() { GPU_PREFILL_GAIN } else { CPU_PREFILL_GAIN },
            drafts: config.drafter.is_some(),
        })
    }

    /// Queues a request. [`Error::Row`] says that it leaves no room for a reply.
    pub fn submit(&mut self, mut request: Request<T>) -> Result<()> {
        let needed = self.room_for(&mut request)?;
        self.waiting.push_back((request, needed));
        Ok(())
    }

    /// The same for the next turn of an answer that the last [`Decoder::advance`] gave. It keeps the KV cache of the
    /// tokens that both start with, if decoding the rest is cheaper than prefilling all.
    pub fn submit_next_turn(&mut self, mut request: Request<T>) -> Result<()> {
        let needed = self.room_for(&mut request)?;
        let length = request.prompt.len();
        let at_once = (self.active.len() + self.chunk).min(self.config.rows);
        let gain = (self.prefill_gain / at_once).max(LEAST_PREFILL_GAIN);
        let kept = self.vacated.iter().map(|old| self.reusable(old, &request.prompt)).zip(0..).max();
        let kept = kept.filter(|&(kept, _)| (length - kept) * gain <= length);
        match kept.map(|(kept, index)| (kept, self.vacated.swap_remove(index))) {
            Some((kept, Vacated { slot, room, .. })) if room.start + needed <= self.next_in_use(room.end) => {
                let room = room.start..room.end.max(room.start + needed);
                let answer = Answer { request, reply: Vec::new(), rounds: Vec::new() };
                self.admit(Row { answer, slot, room, unseen: length - kept });
            }
            // With twice the room, a chat of any length is prefilled only a few times.
            Some(_) => self.waiting.push_back((request, (2 * needed).min(self.config.max_length))),
            None => self.waiting.push_back((request, needed)),
        }
        Ok(())
    }

    /// Shortens a request's reply to what `max_length` allows, and returns the tokens of KV cache that it needs.
    fn room_for(&self, request: &mut Request<T>) -> Result<usize> {
        let length = request.prompt.len();
        let limit = self.config.max_length;
        request.most = request.most.min(limit.saturating_sub(length));
        if length == 0 || request.most == 0 {
            return Err(Error::Row(format!("a prompt of {length} tokens leaves no room for a reply within {limit}")));
        }
        Ok(length + request.most)
    }

    /// How many of a prompt's tokens a finished row has cached. A template may rewrite a reply, or a tokenizer split it
    /// anew, and a recurrent state cannot go back to where that happened.
    fn reusable(&self, old: &Vacated, prompt: &[u32]) -> usize {
        let shared = old.seen.iter().zip(&prompt[..prompt.len() - 1]).take_while(|(seen, token)| seen == token).count();
        if shared < old.seen.len() && self.config.is_recurrent() { 0 } else { shared }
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
        is_worthwhile && self.waiting.front().is_some_and(|&(_, length)| self.place_for(length).is_some())
    }

    /// Makes one pass, or one round of drafting and verifying, and returns the requests that it has finished.
    pub fn advance(&mut self, stream: &Stream) -> Result<Vec<Answer<T>>> {
        self.vacated.clear();
        if self.will_prefill() {
            self.prefill(stream)?;
        } else if !self.active.is_empty() {
            self.round(stream)?;
        }
        let ends = &self.config.end_tokens;
        let is_done =
            |row: &mut Row<T>| row.left() == 0 || row.answer.reply.last().is_some_and(|last| ends.contains(last));
        let done: Vec<_> = self.active.extract_if(.., is_done).collect();
        // `evaluate` compares and times answers, which must not depend on each other.
        for Row { answer: Answer { request, reply, .. }, slot, room, .. } in
            done.iter().filter(|_| self.config.drafter.is_none())
        {
            let seen = [&request.prompt, &reply[..reply.len() - 1]].concat();
            self.vacated.push(Vacated { seen, slot: *slot, room: room.clone() });
        }
        Ok(done.into_iter().map(|row| row.answer).collect())
    }

    /// The target's logits after these tokens. No row may be in flight, and none may go on from an earlier one after it.
    pub fn logits_after(&self, ids: &[u32], stream: &Stream) -> Result<Vec<f32>> {
        assert!(self.active.is_empty(), "the first slot is in use");
        self.passes.logits_after(ids, stream)
    }

    /// Where the free part of the KV cache ends that starts here.
    fn next_in_use(&self, from: usize) -> usize {
        let starts = self.active.iter().map(|row| row.room.start).chain(self.vacated.iter().map(|old| old.room.start));
        starts.filter(|&start| start >= from).min().unwrap_or(self.config.cache_tokens)
    }

    /// Rows are kept in the order of their parts of the KV cache.
    fn admit(&mut self, row: Row<T>) {
        self.active.insert(self.active.partition_point(|other| other.room.start < row.room.start), row);
    }

    /// A free slot, and the first gap in the KV cache that holds so many tokens.
    fn place_for(&self, length: usize) -> Option<(usize, Range<usize>)> {
        let mut is_taken = vec![false; self.config.rows];
        self.active.iter().for_each(|row| is_taken[row.slot] = true);
        let starts = [0].into_iter().chain(self.active.iter().map(|row| row.room.end));
        let ends = self.active.iter().map(|row| row.room.start).chain([self.config.cache_tokens]);
        let (start, _) = starts.zip(ends).find(|(start, end)| end - start >= length)?;
        Some((is_taken.iter().position(|is_taken| !is_taken)?, start..start + length))
    }

    fn prefill(&mut self, stream: &Stream) -> Result<()> {
        let mut batch = HostBatch::default();
        while let Some((slot, room)) = self.waiting.front().and_then(|&(_, length)| self.place_for(length))
            && let Some((request, _)) = self
                .waiting
                .pop_front_if(|(next, _)| batch.ids.is_empty() || batch.ids.len() + next.prompt.len() <= PREFILL_TOKENS)
        {
            let count = request.prompt.len();
            batch.runs.push(Run { first: batch.ids.len(), count, position: 0, base: room.start, slot });
            batch.ids.extend(&request.prompt);
            let row = Row { answer: Answer { request, reply: Vec::new(), rounds: Vec::new() }, slot, room, unseen: 0 };
            batch.seeds.push(row.seed_after(count - 1));
            self.admit(row);
        }
        for (run, token) in batch.runs.iter().zip(self.passes.target(Phase::Prefill, &batch, self.drafts, stream)?) {
            self.active.iter_mut().filter(|row| row.slot == run.slot).for_each(|row| row.answer.reply.push(token));
        }
        Ok(())
    }

    fn round(&mut self, stream: &Stream) -> Result<()> {
        let mut batch = HostBatch::default();
        let drafter = self.config.drafter.as_ref().filter(|_| self.drafts);
        let (block, mask_token) = drafter.map_or((1, 0), |(spec, _)| (spec.drafted_tokens() + 1, spec.mask_token));
        // The arena has room for a token in each slot, and prompts may use that of the free ones.
        let mut spare = self.config.rows - self.active.len();
        for row in &self.active {
            // As in z-lab's loop, the last block is as short as what is left.
            let position = row.position();
            let more = spare.min(row.unseen.clamp(1, self.chunk) - 1);
            spare -= more;
            let count = block.min(row.left() + 1) + more;
            batch.runs.push(Run { first: batch.ids.len(), count, position, base: row.room.start, slot: row.slot });
            match row.answer.reply.last() {
                Some(&anchor) => {
                    batch.ids.extend([anchor].into_iter().chain(std::iter::repeat_n(mask_token, count - 1)))
                }
                None => batch.ids.extend(&row.answer.request.prompt[position..][..count]),
            }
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
            if row.unseen > 0 {
                row.unseen -= run.count;
                row.answer.reply.extend(picked.last().filter(|_| row.unseen == 0));
                continue;
            }
            let goes_on = |(draft, token): &(&u32, &u32)| draft == token && !self.config.end_tokens.contains(token);
            run.count = (1 + drafted.iter().zip(picked).take_while(goes_on).count()).min(row.left());
            row.answer.reply.extend(&picked[..run.count]);
            row.answer.rounds.push(run.count);
        }
        if phase == Phase::Verify { self.passes.commit(&batch.runs, batch.ids.len(), stream) } else { Ok(()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Precision;
    use crate::testing::Fixture;

    #[test]
    fn a_chats_kv_cache_is_kept_between_its_turns_and_changes_no_answer() {
        let cases = [("qwen3", 1, false), ("qwen3", 8, true), ("qwen3_5_text", 2, false), ("qwen3_5_text", 8, true)];
        for (family, rows, rewrites) in cases {
            let fixture = Fixture::new(family);
            let stream = fixture.work().stream;
            let mut config = DecoderConfig::new(fixture.model.clone(), Precision::Native, 1200, Vec::new());
            config.rows = rows;
            config.sampling.temperature = 1.0;
            config.shrink_to(stream.device(), 1).unwrap();
            let load = || Decoder::load(&config, 64 << 20, stream).unwrap();
            let mut decoder = load();
            let mut prefilled = 0;
            let mut chats = [vec![1, 2, 3], vec![4]];
            let request = |chats: &[Vec<u32>; 2], which: usize, turn| Request {
                prompt: chats[which].clone(),
                most: 4,
                seed: turn,
                tag: (which, turn),
            };
            (0..rows.min(2)).for_each(|which| decoder.submit(request(&chats, which, 0)).unwrap());
            while !decoder.is_idle() {
                let waiting =
                    |decoder: &Decoder<_>| decoder.waiting.iter().map(|(next, _)| next.prompt.len()).sum::<usize>();
                prefilled += waiting(&decoder);
                let answers = decoder.advance(stream).unwrap();
                prefilled -= waiting(&decoder);
                for Answer { request: Request { tag: (which, turn), .. }, reply, .. } in answers {
                    if turn % 15 == 14 {
                        let mut fresh = load();
                        fresh.submit(request(&chats, which, turn)).unwrap();
                        let alone =
                            std::iter::repeat_with(|| fresh.advance(stream).unwrap()).find_map(|mut done| done.pop());
                        assert_eq!(reply, alone.unwrap().reply, "{family}, turn {turn}");
                    }
                    let is_rewritten = rewrites && (family == "qwen3" || turn == 28);
                    chats[which].extend(reply.into_iter().skip(is_rewritten.into()).chain([turn as u32 % 16, 5]));
                    if turn < 149 {
                        decoder.submit_next_turn(request(&chats, which, turn + 1)).unwrap();
                    }
                }
            }
            let tokens = chats.concat().len();
            assert!(prefilled < 3 * tokens, "{prefilled} tokens were prefilled for chats of {tokens}");
        }
    }
}
