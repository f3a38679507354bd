//! Measures a running server, a request at a time, by the change in its own counters.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use dflash_engine::NodeResult;
use serde::Serialize;
use serde_json::{Map, Value};

use super::Acceptance;
use crate::SamplingParams;
use crate::data::Corpus;
use crate::server::{Ask, Counters, Question, Refusal, Server};

const TIMEOUT: Duration = Duration::from_secs(600);
/// A server may count a request a little after it has answered.
const SETTLING: Duration = Duration::from_millis(20);

/// How a server is asked.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct ServerTest {
    /// The address before `/chat/completions`.
    pub url: String,
    /// The model's name there, and the one to try if that is not given.
    pub names: [Option<String>; 2],
    /// The most tokens in a reply.
    pub max_new_tokens: usize,
    /// How they are picked.
    pub sampling: SamplingParams,
    /// Decides what is sampled.
    pub seed: u64,
    /// For the server's chat template.
    pub variables: Map<String, Value>,
}

/// One turn of one row.
#[derive(Serialize)]
struct Turn {
    row: u64,
    turn: usize,
    category: Option<String>,
    /// Where the server tells them.
    output_ids: Option<Vec<u32>>,
    /// Those after the first, which the prefill gives.
    tokens: usize,
    rounds: usize,
}

/// What a server's drafter achieved.
#[derive(Serialize)]
pub struct ServerScore {
    /// Over all prompts.
    #[serde(flatten)]
    pub overall: Acceptance,
    /// As a client sees them, so with the prefills.
    tokens_per_s: f64,
    categories: BTreeMap<String, Acceptance>,
    prompts: Vec<Turn>,
}

impl fmt::Display for ServerScore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "server: acceptance length {}", self.overall)?;
        self.categories
            .iter()
            .try_for_each(|(name, acceptance)| write!(f, "\n  {}: {acceptance}", name.escape_debug()))?;
        write!(f, "\n  {:.1} tokens/s for one request at a time, prefills included", self.tokens_per_s)
    }
}

fn settled(server: &Server) -> Result<Counters, Refusal> {
    std::thread::sleep(SETTLING);
    server.counters()
}

impl ServerTest {
    /// Asks the first `rows` of the corpus. `tell` gets each row's index, with the cause if it is rejected.
    pub fn measure(&self, corpus: &Corpus, rows: usize, tell: &dyn Fn(usize, Option<&str>)) -> NodeResult<ServerScore> {
        let server =
            Server::connect(&self.url, self.names.each_ref().map(Option::as_deref), TIMEOUT, Arc::new(|| false))?;
        let first = server.counters()?;
        let mut before = first;
        let mut prompts = Vec::new();
        let mut seconds = 0.0;
        for index in 0..rows {
            let (mut next, category) = match corpus.conversation(index)? {
                Ok((conversation, category)) => (Some(conversation), category),
                Err(cause) => {
                    tell(index, Some(&cause));
                    continue;
                }
            };
            let row = index as u64 + 1;
            tell(index, None);
            for turn in 0.. {
                let Some(conversation) = next else { break };
                let seed = crate::decoding::seed(self.seed, row, turn);
                let ask = Ask { most: self.max_new_tokens, sampling: self.sampling, seed };
                let start = Instant::now();
                let reply = match server.ask(Question::Chat(&conversation, &self.variables), ask) {
                    Err(Refusal::Request(cause)) => {
                        tell(index, Some(&cause));
                        break;
                    }
                    reply => reply?,
                };
                seconds += start.elapsed().as_secs_f64();
                let after = settled(&server)?;
                let counted = after
                    .since(std::mem::replace(&mut before, after))
                    .ok_or("the server has restarted; measure again")?;
                let tokens =
                    reply.lengths[1].ok_or("the server does not tell how many tokens it wrote")?.saturating_sub(1);
                if counted.drafts > tokens as u64 + 1 {
                    return Err("the server drafts for other clients too, so its counters say nothing of these rows; measure an idle one".into());
                }
                // llama-server makes no draft for a last token, and vLLM counts what it accepts past the limit.
                let undrafted = counted.accepted.map_or(0, |accepted| tokens.saturating_sub(accepted as usize));
                let rounds = (counted.drafts as usize).max(undrafted).min(tokens);
                next = conversation.after(reply.answer());
                prompts.push(Turn {
                    row,
                    turn: turn + 1,
                    category: category.clone(),
                    output_ids: reply.ids,
                    tokens,
                    rounds,
                });
            }
        }
        if before.drafts == first.drafts {
            return Err(if prompts.is_empty() {
                "no row is usable"
            } else {
                "the server has drafted nothing; was it started with a drafter?"
            }
            .into());
        }
        let of = |is_wanted: &dyn Fn(&Turn) -> bool| {
            Acceptance::of_rounds(
                prompts.iter().filter(|turn| is_wanted(turn)).map(|turn| (turn.row, turn.tokens, turn.rounds)),
            )
        };
        let names: std::collections::BTreeSet<_> = prompts.iter().filter_map(|turn| turn.category.as_ref()).collect();
        Ok(ServerScore {
            overall: of(&|_| true),
            tokens_per_s: prompts.iter().map(|turn| turn.tokens + 1).sum::<usize>() as f64 / seconds,
            categories: names
                .into_iter()
                .map(|name| (name.clone(), of(&|turn| turn.category.as_ref() == Some(name))))
                .collect(),
            prompts,
        })
    }
}
