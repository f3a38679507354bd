//! The `loader` node.

mod params;
mod reader;

use std::sync::Arc;

use dflash_engine::{
    Context, Declaration, Description, Needs, Node, NodeResult, Placement, Port, StageReport, Steps, Worker,
};
use dflash_models::chat::{Chat, ChatOptions, Tokens};
use params::{Params, Split};
use rand::RngExt;
use serde_json::{Value, json};

use crate::data::mix::{HELD_OUT_ONE_IN, Mix};
use crate::data::steps::{Dealer, Purpose, generator};
use crate::data::{Corpus, DataError, Files, Verdict};
use crate::forecast::{Assumptions, Forecast, Remarks, Typical};
use crate::items::{HasHeldOutRows, Row, Rows, RowsInfo, content, need};
use crate::{devices, identity};

/// The length of a synthetic epoch.
const SYNTHETIC_STEPS: usize = 100;
/// The identity's key that tells a mix's held-out rows from the last rows of all its data.
const BY_SOURCE: &str = "held-out rows";
/// Held-out rows are scored this often in a run, unless `eval_every` says otherwise.
const EVALUATIONS: u64 = 10;

/// A plan reads this many rows.
const SAMPLED: usize = 256;
/// What a row that has not been tokenised is taken to have.
const BYTES_PER_TOKEN: usize = 4;

enum Data {
    Files(Box<Corpus>),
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
    /// The rows to learn from, and those that are held out.
    split: [Mix; 2],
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

    const READS: &'static [(&'static str, &'static str)] = &[("data", content::DATA), ("holdout_data", content::DATA)];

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
        params.template_options.iter_mut().for_each(|options| options.retain(|_, value| !value.is_null()));
        params.template_options.take_if(|options| options.is_empty());
        let max_length = *params.max_length.get_or_insert(params.synthetic.unwrap_or(4096));
        let rows = SYNTHETIC_STEPS * params.batch_size;
        let assumed = context.find::<Assumptions>();
        let stated = assumed.as_ref().and_then(|assumed| assumed.rows);
        let known = assumed.and_then(|assumed| assumed.data.lock().get(&context.name).cloned());
        let stand_in =
            known.or(stated.map(|(rows, length)| Typical { rows, sample: vec![(length.min(max_length), 0)] }));
        let data = match params.synthetic {
            Some(length) => Data::Synthetic(length.min(max_length), rows),
            None if params.listed().iter().flatten().any(|entry| context.is_to_come(entry.path.as_ref())) => {
                let written = context.find::<Forecast>().and_then(|forecast| forecast.written.lock().clone());
                Data::ToCome(written.unwrap_or(Typical { rows, sample: vec![(max_length, max_length)] }))
            }
            None if let Some(typical) = stand_in => Data::Assumed(typical),
            None => {
                let forms = params.forms();
                let source = devices::source(&params.model, &context)?;
                let files = Files::index_listed(params.listed(), &forms, &devices::progress(&context))?;
                let template = params.chat_template.as_ref().map(Into::into);
                let variables = params.template_options.clone().unwrap_or_default();
                let chat = Chat::load(&source, &ChatOptions { template, variables, now: Some(context.started()) })?;
                Data::Files(Corpus { files, forms, chat: chat.map(Arc::new), max_length, vocabulary: None }.into())
            }
        };
        let split = data.split(&params, &context);
        Ok(Self { params, context, data, split, vocabulary: None, as_prompts: false, scores_start: false })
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
        if self.dealt().count() == 0 {
            return Err(format!("no row is held out, since that takes {HELD_OUT_ONE_IN} rows of data or more").into());
        }
        let mut description = Description::default().with(self.dealt().clone());
        if self.context.find::<Forecast>().is_some() {
            let typical = self.typical()?;
            if let (Some(assumed), Data::Files(corpus)) = (self.context.find::<Assumptions>(), &self.data) {
                let all = Typical { rows: corpus.files.mix.count(), ..typical.clone() };
                assumed.data.lock().insert(self.context.name.clone(), all);
            }
            description = description.with(typical);
        }
        let per_epoch = self.dealer().steps_per_epoch();
        let scores = self.scores();
        let Params { model, batch_size, micro_batch_tokens, epochs, steps, eval_every, max_length, .. } =
            &mut self.params;
        *epochs = if self.as_prompts { Some(1) } else { epochs.or(steps.is_none().then_some(Self::DEFAULT_EPOCHS)) };
        let by_epochs = epochs.map_or(u64::MAX, |epochs| epochs.saturating_mul(per_epoch));
        let steps = *steps.insert(steps.unwrap_or(u64::MAX).min(by_epochs));
        *eval_every = eval_every.or(scores.then(|| steps.div_ceil(EVALUATIONS)));
        let max_length = max_length.unwrap_or_default();
        Ok(description.with(Steps(steps)).with(HasHeldOutRows(scores)).with(RowsInfo {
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
        let free = [
            "model",
            "data",
            "holdout_data",
            "chat_template",
            "epochs",
            "steps",
            "micro_batch_tokens",
            "eval_every",
            "max_rejected",
        ];
        let Data::Files(corpus) = &self.data else { return identity(&self.params, &free, []) };
        let Corpus { files, chat, .. } = &**corpus;
        let mix = &files.mix;
        let shares = mix.is_weighted.then(|| mix.sources.iter().map(|s| format!("{:.6}", s.share)).collect::<Vec<_>>());
        let forms: Vec<_> = self.params.listed().concat().into_iter().map(|entry| entry.forms).collect();
        let at_end = mix.hold_out_end(self.params.holdout.unwrap_or_default());
        let counts = self.split[1].sources.iter().map(|source| source.rows.len()).collect::<Vec<_>>();
        let own = json!({
            "data": files.identity(),
            "shares": shares,
            "fields of entries": forms.iter().any(Option::is_some).then_some(forms),
            BY_SOURCE: (!at_end[1].rows().eq(self.split[1].rows())).then_some(counts),
        });
        let of_chat = chat.as_ref().map(|chat| chat.identity().clone()).unwrap_or_default();
        identity(&self.params, &free, [own, of_chat])
    }

    fn worker(&self, _: usize) -> NodeResult<Box<dyn Worker + '_>> {
        Ok(Box::new(reader::Reader::new(self)))
    }
}

impl Data {
    fn split(&self, params: &Params, context: &Context) -> [Mix; 2] {
        let wanted = params.holdout.unwrap_or_default();
        let files = match self {
            Self::Files(corpus) => &corpus.files,
            Self::Synthetic(_, rows) | Self::ToCome(Typical { rows, .. }) | Self::Assumed(Typical { rows, .. }) => {
                let has_own = !params.listed()[1].is_empty();
                return Mix::single(0..*rows).hold_out(if has_own {
                    params.holdout.unwrap_or(usize::MAX)
                } else {
                    wanted
                });
            }
        };
        let first = files.mix.count();
        if first < files.count() {
            let count = (files.count() - first).min(params.holdout.unwrap_or(usize::MAX));
            return [files.mix.clone(), Mix::single(first..first + count)];
        }
        // A run keeps the split that it began with, in all its stages.
        let data = files.identity();
        let held_out_end = |stage: &StageReport| {
            stage.nodes.iter().any(|node| {
                let recorded = |key: &str| stage.identity.get(&format!("{node}'s {key}"));
                recorded("data").is_some_and(|old| *old == data)
                    && recorded("holdout").is_some_and(|old| *old == wanted)
                    && recorded(BY_SOURCE).is_none()
            })
        };
        if context.earlier_stages().iter().any(held_out_end) {
            files.mix.hold_out_end(wanted)
        } else {
            files.mix.hold_out(wanted)
        }
    }
}

impl Loader {
    /// Its passes over the data, where neither `epochs` nor `steps` is set.
    pub const DEFAULT_EPOCHS: u64 = 6;

    /// The rows that make up the steps.
    fn dealt(&self) -> &Mix {
        &self.split[usize::from(self.params.split == Some(Split::Holdout))]
    }

    /// Whether the held-out rows are scored between steps.
    fn scores(&self) -> bool {
        !self.as_prompts && self.params.split != Some(Split::Holdout) && self.split[1].count() > 0
    }

    /// Rows from all over the data, for a plan.
    fn typical(&self) -> NodeResult<Typical> {
        let rows = self.dealt().count();
        let mut sample = Vec::new();
        if let Data::ToCome(written) = &self.data {
            let seen =
                |&(tokens, reply): &(usize, usize)| if self.as_prompts { (tokens - reply, 0) } else { (tokens, reply) };
            return Ok(Typical { rows, sample: written.sample.iter().map(seen).collect() });
        }
        if let Data::Assumed(data) = &self.data {
            return Ok(Typical { rows, sample: data.sample.iter().map(|&row| self.assumed(row)).collect() });
        }
        let sampled = self.dealt().rows().step_by(rows.div_ceil(SAMPLED));
        for index in sampled.clone() {
            let tokens = match (self.row(index, 0), &self.data) {
                (Err(DataError::Model(_)), Data::Files(corpus)) if corpus.chat.is_none() => {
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
        let shuffle = self.params.shuffle.then_some(self.context.seed);
        Dealer::new(self.dealt().clone(), !self.as_prompts, self.params.batch_size, shuffle)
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
