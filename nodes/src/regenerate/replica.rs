//! A replica of `regenerate` that runs the target itself.

use dflash_engine::{Mark, NodeResult, Outputs, Work, Worker};
use dflash_kernels::Stream;
use dflash_models::decode::{Answer, Decoder, Request};

use super::Regenerate;
use super::answers::{Answering, Writer};

pub(super) struct Replica<'a> {
    pub(super) writer: Writer<'a>,
    pub(super) stream: Stream,
    pub(super) decoder: Decoder<Answering>,
    pub(super) max_length: usize,
}

impl Replica<'_> {
    /// Starts a turn. A row that has no room for it ends with those before.
    fn ask(&mut self, row: Answering) -> NodeResult {
        let Regenerate { params, context, .. } = self.writer.node;
        if row.prompt.ids.len() >= self.max_length {
            return self.writer.write(row);
        }
        let prompt = row.prompt.ids.clone();
        let seed = crate::decoding::seed(context.seed, row.row, row.turn);
        let submit = if row.turn == 0 { Decoder::submit } else { Decoder::submit_next_turn };
        Ok(submit(&mut self.decoder, Request { prompt, most: params.max_new_tokens, seed, tag: row })?)
    }

    fn advance(&mut self) -> NodeResult {
        self.writer.node.context.give_up_if_interrupted()?;
        for Answer { request: Request { prompt, tag: mut row, .. }, reply, .. } in self.decoder.advance(&self.stream)? {
            self.writer.count(reply.len());
            row.record(&prompt, &reply);
            if row.go_on(row.prompt.after(&reply))? { self.ask(row) } else { self.writer.write(row) }?;
        }
        Ok(())
    }
}

impl Worker for Replica<'_> {
    fn start(&mut self) {
        self.writer.start();
    }

    /// Rows stay in flight across envelopes and steps, so that the batch stays full.
    fn process(&mut self, work: &Work) -> NodeResult<Outputs> {
        for row in self.writer.unanswered(work) {
            self.ask(row)?;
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
        Ok(self.writer.journal.sync()?)
    }

    fn conclude(&mut self) -> NodeResult {
        self.writer.conclude()
    }
}
