//! The `loader` node.

mod params;
mod reader;

use std::ops::Range;

use std::sync::Arc;

use dflash_engine::{Context, Declaration, Description, Needs, Node, NodeResult, Placement, Port, Steps, Worker};
use dflash_models::chat::{Chat, ChatOptions, Tokens};
use params::{Params, Split};
use rand::RngExt;
use serde_json::{Value, json};

use crate::data::steps::{Dealer, Purpose, generator};
use crate::data::{Corpus, DataError, Files, Verdict};
use crate::forecast::{Assumptions, Forecast, Remarks, Typical};
use crate::items::{Row, Rows, RowsInfo, content, need};
use crate::{devices, identity};

/// The length of a synthetic epoch.
const SYNTHETIC_STEPS: usize = 100;
/// No more than one row in this many is held out.
const HELD_OUT_ONE_IN: usize = 5;
/// Held-out rows are scored this often in a run, unless `eval_every` says otherwise.
const EVALUATIONS: u64 = 10;

/// A plan reads this many rows.
const SAMPLED: usize = 256;
/// What a row that has not been tokenised is taken to have.
const BYTES_PER_TOKEN: usize = 4;

enum Data {
    Files(Corpus),
    /// Random rows of this length, and so many.
    Synthetic(usize, usize),
    /// In a plan, what an earlier stage has yet to write.
    ToCome(Typical),
    /// In a plan, data that was read before or that the user has described. No supervised tokens means all.
    Assumed(Typical),
}

/// The `loader` node.
pub struct Loader {
    params: Params,
    context: Context,
    data: Data,
    vocabulary: Option<u32>,
    /// Whether rows are to be answered, and not learned from.
    as_prompts: bool,
    /// Whether held-out rows are scored before the first step too.
    scores_start: bool,
}

impl Node for Loader {
    type Params = Params;

    const ADVICE: &'static str = "give the process more cores, put the data on a faster disk, or tokenise it \
                                  beforehand with `dflash-flow data --json`";

    const READS: &'static [(&'static str, &'static str)] = &[("data", content::DATA)];

    fn declare() -> Declaration {
        Declaration {
            kind: "loader",
            about: "Reads, shuffles and tokenises rows, and sends each step as micro-batches without padding.",
            inputs: vec![],
            outputs: vec![Port::of::<Rows>("rows")],
            placement: Placement::OneCpu,
        }
    }

    fn check(params: &Params) -> Vec<(&'static str, String)> {
        params.faults()
    }

    fn new(mut params: Params, context: Context) -> NodeResult<Self> {
        let max_length = *params.max_length.get_or_insert(params.synthetic.unwrap_or(4096));
        let rows = SYNTHETIC_STEPS * params.batch_size;
        let assumed = context.find::<Assumptions>();
        let stated = assumed.as_ref().and_then(|assumed| assumed.rows);
        let known = assumed.and_then(|assumed| assumed.data.lock().get(&context.name).cloned());
        let stand_in =
            known.or(stated.map(|(rows, length)| Typical { rows, sample: vec![(length.min(max_length), 0)] }));
        let data = match params.synthetic {
            Some(length) => Data::Synthetic(length.min(max_length), rows),
            None if params.paths().iter().any(|name| context.is_to_come(name.as_ref())) => {
                let written = context.find::<Forecast>().and_then(|forecast| forecast.written.lock().clone());
                Data::ToCome(written.unwrap_or(Typical { rows, sample: vec![(max_length, max_length)] }))
            }
            None if let Some(typical) = stand_in => Data::Assumed(typical),
            None => {
                let forms = params.forms();
                let source = devices::source(&params.model, &context)?;
                let files = Files::index(params.paths(), &forms, &devices::progress(&context))?;
                let template = params.chat_template.as_ref().map(Into::into);
                let variables = params.template_options.clone().unwrap_or_default();
                let chat = Chat::load(&source, &ChatOptions { template, variables, now: Some(context.started()) })?;
                Data::Files(Corpus { files, forms, chat: chat.map(Arc::new), max_length, vocabulary: None })
            }
        };
        Ok(Self { params, context, data, vocabulary: None, as_prompts: false, scores_start: false })
    }

    fn needs(&mut self, needs: &mut Needs) -> NodeResult {
        self.vocabulary = needs.take(need::VOCABULARY)?;
        self.as_prompts = needs.take(need::PROMPTS)?.unwrap_or_default();
        self.scores_start = needs.take(need::BASELINE)?.unwrap_or_default();
        if let Data::Files(corpus) = &mut self.data {
            corpus.vocabulary = self.vocabulary;
        }
        Ok(())
    }

    fn describe(&mut self, _: &[Description]) -> NodeResult<Description> {
        if self.dealt().is_empty() {
            return Err(format!("no row is held out, since that takes {HELD_OUT_ONE_IN} rows of data or more").into());
        }
        let mut description = Description::default();
        if self.context.find::<Forecast>().is_some() {
            let typical = self.typical()?;
            if let (Some(assumed), Data::Files(corpus)) = (self.context.find::<Assumptions>(), &self.data) {
                let all = Typical { rows: corpus.files.count(), ..typical.clone() };
                assumed.data.lock().insert(self.context.name.clone(), all);
            }
            description = description.with(typical);
        }
        let per_epoch = self.dealer().steps_per_epoch();
        let scores = !self.scored().is_empty();
        let Params { model, batch_size, micro_batch_tokens, epochs, steps, eval_every, max_length, .. } =
            &mut self.params;
        *epochs = if self.as_prompts { Some(1) } else { epochs.or(steps.is_none().then_some(6)) };
        let by_epochs = epochs.map_or(u64::MAX, |epochs| epochs.saturating_mul(per_epoch));
        let steps = *steps.insert(steps.unwrap_or(u64::MAX).min(by_epochs));
        *eval_every = eval_every.or(scores.then(|| steps.div_ceil(EVALUATIONS)));
        let max_length = max_length.unwrap_or_default();
        Ok(description.with(Steps(steps)).with(RowsInfo {
            model: model.clone(),
            chat: if let Data::Files(corpus) = &self.data { corpus.chat.clone() } else { None },
            mask_token: None,
            max_length,
            most_tokens: max_length.max(*micro_batch_tokens).min(*batch_size * max_length),
            most_rows: *batch_size,
        }))
    }

    fn params(&self) -> &Params {
        &self.params
    }

    fn identity(&self) -> NodeResult<Value> {
        let free =
            ["model", "data", "chat_template", "epochs", "steps", "micro_batch_tokens", "eval_every", "max_rejected"];
        let Data::Files(Corpus { files, chat, .. }) = &self.data else { return identity(&self.params, &free, []) };
        let of_chat = chat.as_ref().map(|chat| chat.identity().clone()).unwrap_or_default();
        identity(&self.params, &free, [json!({"data": files.identity()}), of_chat])
    }

    fn worker(&self, _: usize) -> NodeResult<Box<dyn Worker + '_>> {
        Ok(Box::new(reader::Reader::new(self)))
    }
}

impl Loader {
    /// The rows at the end of the data that are never learned from.
    fn held_out(&self) -> Range<usize> {
        let rows = match &self.data {
            Data::Files(corpus) => corpus.files.count(),
            Data::Synthetic(_, rows) | Data::ToCome(Typical { rows, .. }) | Data::Assumed(Typical { rows, .. }) => {
                *rows
            }
        };
        rows - self.params.holdout.unwrap_or_default().min(rows / HELD_OUT_ONE_IN)..rows
    }

    /// The rows that make up the steps.
    fn dealt(&self) -> Range<usize> {
        if self.params.split == Some(Split::Holdout) { self.held_out() } else { 0..self.held_out().start }
    }

    /// The rows that are scored between steps.
    fn scored(&self) -> Range<usize> {
        if self.as_prompts || self.params.split == Some(Split::Holdout) { 0..0 } else { self.held_out() }
    }

    /// Rows from all over the data, for a plan.
    fn typical(&self) -> NodeResult<Typical> {
        let rows = self.dealt().len();
        let mut sample = Vec::new();
        if let Data::ToCome(written) = &self.data {
            let seen =
                |&(tokens, reply): &(usize, usize)| if self.as_prompts { (tokens - reply, 0) } else { (tokens, reply) };
            return Ok(Typical { rows, sample: written.sample.iter().map(seen).collect() });
        }
        if let Data::Assumed(data) = &self.data {
            return Ok(Typical { rows, sample: data.sample.iter().map(|&row| self.assumed(row)).collect() });
        }
        let sampled = self.dealt().step_by(rows.div_ceil(SAMPLED));
        for index in sampled.clone() {
            let tokens = match (self.row(index, 0), &self.data) {
                (Err(DataError::Model(_)), Data::Files(Corpus { chat: None, .. })) => {
                    Remarks::add(
                        &self.context,
                        format!("the model has no tokenizer, so {BYTES_PER_TOKEN} bytes of a row count as a token"),
                    );
                    return Ok(Typical {
                        rows,
                        sample: sampled.map(|index| self.assumed((self.estimated_tokens(index), 0))).collect(),
                    });
                }
                (row, _) => row?.map(|row| row.tokens),
            };
            sample.extend(tokens.map(|Tokens { ids, mask }| (ids.len(), mask.iter().filter(|&&is| is).count())));
        }
        if sample.is_empty() {
            Err("no row is usable; `dflash-flow data` shows why".into())
        } else {
            Ok(Typical { rows, sample })
        }
    }

    /// A row of so many tokens as it would be dealt. A prompt that would leave no room is taken to fill half.
    fn assumed(&self, (tokens, supervised): (usize, usize)) -> (usize, usize) {
        let max_length = self.params.max_length.unwrap_or_default();
        match (self.as_prompts, supervised) {
            (true, _) => (if tokens < max_length { tokens } else { max_length / 2 }, 0),
            (false, 0) => (tokens, tokens),
            (false, _) => (tokens, supervised),
        }
    }

    fn estimated_tokens(&self, index: usize) -> usize {
        let Data::Files(corpus) = &self.data else { return 1 };
        corpus.files.bytes(index).div_ceil(BYTES_PER_TOKEN).min(corpus.max_length)
    }

    fn dealer(&self) -> Dealer {
        Dealer::new(self.dealt(), self.params.batch_size, self.params.shuffle.then_some(self.context.seed))
    }

    fn row(&self, index: usize, epoch: u64) -> Verdict<Row> {
        let row = |tokens, prompt| Row { epoch, number: index as u64 + 1, tokens, prompt };
        Ok(match &self.data {
            Data::ToCome(_) | Data::Assumed(_) => Err("a plan has only its length".into()),
            Data::Synthetic(length, _) => {
                let mut random = generator(self.context.seed, index as u64, Purpose::Synthetic);
                let ids = (0..*length).map(|_| random.random_range(0..self.vocabulary.unwrap_or(256))).collect();
                Ok(row(Tokens { ids, mask: vec![!self.as_prompts; *length] }, None))
            }
            Data::Files(corpus) if self.as_prompts => corpus.prompt(index)?.map(|prompt| {
                row(Tokens { ids: prompt.ids.clone(), mask: vec![false; prompt.ids.len()] }, Some(prompt.into()))
            }),
            Data::Files(corpus) => corpus.row(index)?.map(|usable| row(usable.tokens, None)),
        })
    }
}
