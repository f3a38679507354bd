//! A row's answers as they grow turn by turn, and their way into the journal, whoever writes them.

use std::sync::atomic::Ordering;
use std::time::Instant;

use dflash_engine::{Event, NodeResult, Work};
use dflash_models::Error;
use dflash_models::chat::Tokens;
use dflash_models::drafter::can_anchor;

use super::Regenerate;
use super::journal::{ANSWERS, Finished, Journal};
use crate::data::Prompt;
use crate::data::mix::Mix;
use crate::items::{Row, Rows};

/// A row on its way through its turns.
pub(super) struct Answering {
    pub(super) row: u64,
    pub(super) turn: usize,
    pub(super) prompt: Prompt,
    /// The exact tokens that the target saw and wrote. Where a template rewrites earlier turns, as by dropping their
    /// reasoning, a later prompt does not go on from them, and starts another piece.
    pieces: Vec<Tokens>,
}

impl Answering {
    fn new(row: &Row) -> Self {
        Self { row: row.number, turn: 0, prompt: row.as_prompt(), pieces: Vec::new() }
    }

    pub(super) fn record(&mut self, prompt: &[u32], reply: &[u32]) {
        let mut mask =
            self.pieces.pop_if(|last| prompt.starts_with(&last.ids)).map(|last| last.mask).unwrap_or_default();
        mask.resize(prompt.len(), false);
        mask.resize(prompt.len() + reply.len(), true);
        self.pieces.push(Tokens { ids: [prompt, reply].concat(), mask });
    }

    /// Takes up the `next` turn, and says whether there is one.
    pub(super) fn go_on(&mut self, next: dflash_models::Result<Option<Prompt>>) -> NodeResult<bool> {
        self.turn += 1;
        match next {
            Ok(next) => Ok(next.map(|next| self.prompt = next).is_some()),
            Err(Error::Row(cause)) => {
                tracing::warn!("row {} ends after turn {}, since {cause}", self.row, self.turn);
                Ok(false)
            }
            Err(error) => Err(error.into()),
        }
    }
}

/// One replica's part in the node's results.
pub(super) struct Writer<'a> {
    pub(super) node: &'a Regenerate,
    pub(super) finished: &'a Finished,
    pub(super) journal: Journal,
    pub(super) leads: bool,
    pub(super) started: Instant,
}

impl<'a> Writer<'a> {
    /// The rows that an earlier run has not answered.
    pub(super) fn unanswered<'w>(&self, work: &'w Work) -> impl Iterator<Item = Answering> + use<'a, 'w> {
        let finished = self.finished;
        let rows = work.items::<Rows>(0).flat_map(|rows| rows.0.iter());
        rows.filter(|row| !finished.has(row.number)).map(Answering::new)
    }

    pub(super) fn start(&mut self) {
        self.started = Instant::now();
        self.node.context.count_generated(0);
    }

    pub(super) fn count(&self, generated: usize) {
        let Regenerate { context, tokens, .. } = self.node;
        context.count_generated(generated as u64);
        let done = tokens.fetch_add(generated as u64, Ordering::Relaxed) + generated as u64;
        context.notify(Event::Task {
            label: &format!("{}, tokens written:", context.name),
            done,
            total: 0,
            bytes: false,
        });
    }

    pub(super) fn write(&mut self, Answering { row, prompt, mut pieces, .. }: Answering) -> NodeResult {
        pieces.retain(|piece| can_anchor(&piece.mask).next().is_some());
        let label = self.node.upstream.get::<Mix>().ok().and_then(|mix| mix.label((row as usize).wrapping_sub(1)));
        self.journal.append(row, prompt.category.as_deref(), label, &pieces)
    }

    pub(super) fn conclude(&self) -> NodeResult {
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
