//! One running replica of `regenerate`.

use std::sync::atomic::Ordering;
use std::time::Instant;

use dflash_engine::{Event, Mark, NodeResult, Outputs, Work, Worker};
use dflash_kernels::Stream;
use dflash_models::Error;
use dflash_models::chat::Tokens;
use dflash_models::decode::{Answer, Decoder, Request};
use dflash_models::drafter::can_anchor;

use super::Regenerate;
use super::journal::{ANSWERS, Finished, Journal};
use crate::data::Prompt;
use crate::items::Rows;

/// A row on its way through its turns.
pub(super) struct Conversation {
    row: u64,
    turn: usize,
    prompt: Prompt,
    /// The exact tokens that the target saw and wrote. Where a template rewrites earlier turns, as by dropping their
    /// reasoning, a later prompt does not go on from them, and starts another piece.
    pieces: Vec<Tokens>,
}

pub(super) struct Replica<'a> {
    pub(super) node: &'a Regenerate,
    pub(super) finished: &'a Finished,
    pub(super) stream: Stream,
    pub(super) decoder: Decoder<Conversation>,
    pub(super) journal: Journal,
    pub(super) leads: bool,
    pub(super) started: Instant,
}

impl Replica<'_> {
    fn write(&mut self, Conversation { row, prompt, mut pieces, .. }: Conversation) -> NodeResult {
        pieces.retain(|piece| can_anchor(&piece.mask).next().is_some());
        self.journal.append(row, prompt.category.as_deref(), &pieces)
    }

    /// Starts a turn. A conversation that has no room for it ends with those before.
    fn ask(&mut self, conversation: Conversation) -> NodeResult {
        let Regenerate { params, context, .. } = self.node;
        if conversation.prompt.ids.len() >= self.node.planned().setups[0].max_length {
            return self.write(conversation);
        }
        let prompt = conversation.prompt.ids.clone();
        let seed = crate::decoding::seed(context.seed, conversation.row, conversation.turn);
        Ok(self.decoder.submit(Request { prompt, most: params.max_new_tokens, seed, tag: conversation })?)
    }

    fn advance(&mut self) -> NodeResult {
        let Regenerate { context, tokens, .. } = self.node;
        context.give_up_if_interrupted()?;
        for Answer { request: Request { prompt, tag: mut conversation, .. }, reply, .. } in
            self.decoder.advance(&self.stream)?
        {
            context.count_generated(reply.len() as u64);
            let done = tokens.fetch_add(reply.len() as u64, Ordering::Relaxed) + reply.len() as u64;
            context.notify(Event::Task {
                label: &format!("{}, tokens written:", context.name),
                done,
                total: 0,
                bytes: false,
            });
            let mut mask = conversation
                .pieces
                .pop_if(|last| prompt.starts_with(&last.ids))
                .map(|last| last.mask)
                .unwrap_or_default();
            mask.resize(prompt.len(), false);
            mask.resize(prompt.len() + reply.len(), true);
            conversation.pieces.push(Tokens { ids: [&prompt[..], &reply].concat(), mask });
            match conversation.prompt.after(&reply) {
                Ok(Some(prompt)) => self.ask(Conversation { turn: conversation.turn + 1, prompt, ..conversation }),
                Ok(None) => self.write(conversation),
                Err(Error::Row(cause)) => {
                    tracing::warn!(
                        "{}: row {} ends after turn {}, since {cause}",
                        context.name,
                        conversation.row,
                        conversation.turn + 1
                    );
                    self.write(conversation)
                }
                Err(error) => Err(error.into()),
            }?;
        }
        Ok(())
    }
}

impl Worker for Replica<'_> {
    fn start(&mut self) {
        self.started = Instant::now();
        self.node.context.count_generated(0);
    }

    /// Rows stay in flight across envelopes and steps, so that the batch stays full.
    fn process(&mut self, work: &Work) -> NodeResult<Outputs> {
        let finished = self.finished;
        for row in work.items::<Rows>(0).flat_map(|rows| rows.0.iter()).filter(|row| !finished.has(row.number)) {
            self.ask(Conversation { row: row.number, turn: 0, prompt: row.as_prompt(), pieces: Vec::new() })?;
        }
        while self.decoder.is_full() {
            self.advance()?;
        }
        Ok(Outputs::default())
    }

    /// Its own files say what is done. A resumed stage starts at its first step, and passes over those rows.
    fn mark(&mut self, mark: &mut Mark) -> NodeResult {
        mark.save.iter().for_each(|save| save.decline());
        Ok(())
    }

    fn finish(&mut self) -> NodeResult {
        while !self.decoder.is_idle() {
            self.advance()?;
        }
        Ok(self.journal.sync()?)
    }

    fn conclude(&mut self) -> NodeResult {
        let Regenerate { context, folder, tokens, .. } = self.node;
        if !self.leads || context.rank.index > 0 {
            return Ok(());
        }
        let tokens = tokens.load(Ordering::Relaxed);
        let seconds = self.started.elapsed().as_secs_f64();
        let all = Finished::scan(folder)?;
        let path = folder.join(ANSWERS);
        if all.count() == 0 {
            return Err("the target gave no reply of two tokens or more; is it an instruction-tuned model?".into());
        }
        all.merge(&path)?;
        let earlier = Some(self.finished.count())
            .filter(|&rows| rows > 0)
            .map(|rows| format!(", {rows} of them before this run"));
        let result = format!(
            "{} rows answered{}; {tokens} tokens at {:.0} tokens/s, in {}",
            all.count(),
            earlier.unwrap_or_default(),
            tokens as f64 / seconds,
            path.display()
        );
        context.notify(Event::Result(&format!("{}: {result}", context.name)));
        context.note(&context.name, result.into());
        Ok(())
    }
}
