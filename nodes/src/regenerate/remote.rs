//! A replica of `regenerate` that asks a server, with a thread for each row in flight.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Once};
use std::time::Duration;

use dflash_engine::{Mark, NodeResult, Outputs, Work, Worker};
use dflash_models::Error;
use dflash_models::chat::Chat;

use super::answers::{Answering, Writer};
use super::{Params, Regenerate};
use crate::data::{Prompt, leave_open};
use crate::items::RowsInfo;
use crate::server::{Ask, Question, Refusal, Reply, Server};

const POLL: Duration = Duration::from_millis(50);
const USUAL_TIMEOUT: Duration = Duration::from_secs(600);
/// The run stops when the rows that the server refuses pass both this many and one in so many.
const TOLERATED: usize = 10;
const TOLERATED_ONE_IN: usize = 20;

/// What the threads share.
struct Asker {
    server: Server,
    chat: Arc<Chat>,
    params: Params,
    max_length: usize,
    seed: u64,
    warning: Once,
}

struct Answered {
    row: Answering,
    generated: usize,
    /// Why its last turn has no reply.
    refusal: Option<String>,
}

impl Asker {
    fn answer(&self, mut row: Answering) -> NodeResult<Answered> {
        let mut generated = 0;
        while let room @ 1.. = self.max_length.saturating_sub(row.prompt.ids.len()) {
            let seed = crate::decoding::seed(self.seed, row.row, row.turn);
            let ask = Ask { most: self.params.max_new_tokens.min(room), sampling: self.params.sampling, seed };
            let of_chat = row.prompt.conversation().map(|turn| Question::Chat(turn, self.chat.variables()));
            let reply = match self.server.ask(of_chat.unwrap_or(Question::Tokens(&row.prompt.ids)), ask) {
                Err(Refusal::Request(cause)) => return Ok(Answered { row, generated, refusal: Some(cause) }),
                reply => reply?,
            };
            let [prompt, ids] = match self.tokens(&row.prompt, &reply) {
                Err(Error::Row(cause)) => return Ok(Answered { row, generated, refusal: Some(cause) }),
                tokens => tokens?,
            };
            generated += ids.len();
            row.record(&prompt, &ids);
            if !row.go_on(row.prompt.after_message(reply.answer()))? {
                break;
            }
        }
        Ok(Answered { row, generated, refusal: None })
    }

    /// The ids of a prompt and its reply: the server's own, or else as the template writes them.
    fn tokens(&self, prompt: &Prompt, reply: &Reply) -> dflash_models::Result<[Vec<u32>; 2]> {
        if let Some(theirs) =
            reply.lengths[0].filter(|&theirs| reply.prompt_ids.is_none() && theirs != prompt.ids.len())
        {
            self.warning.call_once(|| {
                tracing::warn!(
                    "the server counts {theirs} tokens in a prompt that has {} here; check that both have the same model \
                     and chat template",
                    prompt.ids.len()
                );
            });
        }
        let seen = reply.prompt_ids.as_ref().unwrap_or(&prompt.ids).clone();
        match (&reply.ids, prompt.conversation()) {
            (Some(ids), _) => Ok([seen, ids.clone()]),
            (None, None) => Ok([seen, self.chat.encode_plain(reply.message["content"].as_str().unwrap_or_default())?]),
            (None, Some(turn)) => {
                let mut messages = turn.past.clone();
                messages
                    .iter_mut()
                    .filter(|message| message["role"] == "assistant")
                    .for_each(|earlier| earlier["weight"] = 0.into());
                messages.push(reply.message.clone());
                let mut whole = self.chat.encode_with(&messages, &turn.tools, &turn.variables)?;
                if reply.is_cut {
                    leave_open(&mut whole, &self.chat);
                }
                let end = whole.mask.iter().rposition(|&is| is).map_or(0, |last| last + 1);
                let start = whole.mask[..end].iter().rposition(|&is| !is).map_or(0, |before| before + 1);
                Ok([whole.ids[..start].into(), whole.ids[start..end].into()])
            }
        }
    }
}

pub(super) struct Remote<'a> {
    writer: Writer<'a>,
    asker: Arc<Asker>,
    results: (Sender<NodeResult<Answered>>, Receiver<NodeResult<Answered>>),
    in_flight: usize,
    received: usize,
    refused: usize,
    last_refusal: String,
}

impl<'a> Remote<'a> {
    /// Nothing is written until the server has answered, so that a wrong address or name can just be mended.
    pub(super) fn new(node: &Regenerate, writer: impl FnOnce() -> NodeResult<Writer<'a>>) -> NodeResult<Self> {
        let Regenerate { params, context, upstream, .. } = node;
        let url = params.server.as_deref().unwrap_or_default();
        let RowsInfo { chat, max_length, .. } = upstream.get()?;
        let chat = chat.clone().ok_or("a server's replies need the model's tokenizer")?;
        let run = context.clone();
        let names = [params.server_model.as_deref(), Some(&params.model)];
        let timeout = params.server_timeout.map_or(USUAL_TIMEOUT, |span| span.0);
        let server = Server::connect(url, names, timeout, Arc::new(move || run.is_stopping()))?;
        let asker = Asker {
            server,
            chat,
            params: params.clone(),
            max_length: *max_length,
            seed: context.seed,
            warning: Once::new(),
        };
        let last_refusal = String::new();
        Ok(Self {
            writer: writer()?,
            asker: asker.into(),
            results: channel(),
            in_flight: 0,
            received: 0,
            refused: 0,
            last_refusal,
        })
    }

    /// Writes the rows that come in, until at `most` so many are in flight.
    fn wait(&mut self, most: usize) -> NodeResult {
        loop {
            let is_full = self.in_flight > most;
            let Ok(answered) = self.results.1.recv_timeout(if is_full { POLL } else { Duration::ZERO }) else {
                self.writer.node.context.give_up_if_interrupted()?;
                if is_full { continue } else { return Ok(()) }
            };
            let Answered { row, generated, refusal } = answered?;
            self.in_flight -= 1;
            self.received += 1;
            if let Some(cause) = refusal {
                self.refused += usize::from(row.turn == 0);
                self.last_refusal = format!("turn {} of row {} has no reply: {cause}", row.turn + 1, row.row);
                tracing::warn!("{}", self.last_refusal);
            }
            self.writer.count(generated);
            self.writer.write(row)?;
            // A resumed run meets the rows that were refused before first.
            let asked = self.received + self.writer.finished.count();
            if self.refused > TOLERATED.max(asked / TOLERATED_ONE_IN) {
                return Err(format!("{} of {asked} rows got no reply; {}", self.refused, self.last_refusal).into());
            }
        }
    }
}

impl Worker for Remote<'_> {
    fn start(&mut self) {
        self.writer.start();
    }

    fn process(&mut self, work: &Work) -> NodeResult<Outputs> {
        for row in self.writer.unanswered(work) {
            self.wait(self.asker.params.rows.unwrap_or(1) - 1)?;
            let asker = self.asker.clone();
            let results = self.results.0.clone();
            std::thread::Builder::new().spawn(move || {
                let answered = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| asker.answer(row)));
                let _ = results.send(answered.unwrap_or_else(|_| Err("a request panicked".into())));
            })?;
            self.in_flight += 1;
        }
        Ok(Outputs::default())
    }

    /// As where the target runs here, the journal says what is done.
    fn mark(&mut self, mark: &mut Mark) -> NodeResult {
        mark.save.iter().for_each(|save| save.decline());
        Ok(())
    }

    fn finish(&mut self) -> NodeResult {
        self.wait(0)?;
        if self.refused > 0 && self.refused == self.received + self.writer.finished.count() {
            return Err(format!("no row got a reply; {}", self.last_refusal).into());
        }
        Ok(self.writer.journal.sync()?)
    }

    fn conclude(&mut self) -> NodeResult {
        self.writer.conclude()
    }
}
