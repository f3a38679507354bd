//! The `loader` node.

mod params;

use std::path::Path;
use std::sync::Arc;

use dflash_engine::{
    Context, Counts, Declaration, Description, Mark, MarkKind, Needs, Node, NodeResult, Outputs, Placement, Port, Step,
    Steps, Worker,
};
use dflash_models::Error;
use dflash_models::chat::{Chat, Tokens};
use dflash_models::drafter::can_anchor;
use params::{Params, Paths};
use rand::RngExt;
use rayon::prelude::*;

use crate::data::files::Files;
use crate::data::row::parse_row;
use crate::data::steps::{Dealer, Purpose, balance, generator};
use crate::items::{Row, Rows, RowsInfo, need};

/// This many rejected rows never stop a run, whatever their share.
const TOLERATED: u64 = 10;
/// The length of a synthetic epoch.
const SYNTHETIC_STEPS: usize = 100;

enum Data {
    Files(Files, Option<Arc<Chat>>),
    /// Rows of this length.
    Synthetic(usize),
}

pub(crate) struct Loader {
    params: Params,
    context: Context,
    data: Data,
    max_length: usize,
    vocabulary: Option<u32>,
}

impl Node for Loader {
    type Params = Params;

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
        let neither = params.data.is_none() && params.synthetic.is_none();
        neither
            .then(|| ("data", "data is missing: give a JSON Lines file, a folder or a glob".into()))
            .into_iter()
            .collect()
    }

    fn new(mut params: Params, context: Context) -> NodeResult<Self> {
        let max_length = *params.max_length.get_or_insert(params.synthetic.unwrap_or(4096));
        let data = match (params.synthetic, &params.data) {
            (Some(length), _) => Data::Synthetic(length),
            (None, data) => {
                let files = Files::index(match data {
                    Some(Paths::One(path)) => std::slice::from_ref(path),
                    Some(Paths::Many(paths)) => paths,
                    None => &[],
                })?;
                let chat = Chat::load(
                    &crate::devices::source(&params.model, &context)?,
                    params.chat_template.as_deref().map(Path::new),
                )?;
                Data::Files(files, chat.map(Arc::new))
            }
        };
        Ok(Self { params, context, data, max_length, vocabulary: None })
    }

    fn needs(&mut self, needs: &mut Needs) -> NodeResult {
        self.vocabulary = needs.take(need::VOCABULARY)?;
        Ok(())
    }

    fn describe(&mut self, _: &[Description]) -> NodeResult<Description> {
        let per_epoch = self.dealer().steps_per_epoch();
        let Params { model, batch_size, micro_batch_tokens, epochs, steps, .. } = &mut self.params;
        *epochs = epochs.or(steps.is_none().then_some(6));
        let steps =
            Steps(*steps.insert(
                steps.unwrap_or(u64::MAX).min(epochs.map_or(u64::MAX, |epochs| epochs.saturating_mul(per_epoch))),
            ));
        let most_tokens = self.max_length.max(*micro_batch_tokens).min(*batch_size * self.max_length);
        let chat = if let Data::Files(_, chat) = &self.data { chat.clone() } else { None };
        Ok(Description::default().with(steps).with(RowsInfo {
            model: model.clone(),
            chat,
            most_tokens,
            most_rows: *batch_size,
        }))
    }

    fn params(&self) -> &Params {
        &self.params
    }

    fn worker(&self, _: usize) -> NodeResult<Box<dyn Worker + '_>> {
        Ok(Box::new(Reader {
            loader: self,
            dealer: self.dealer(),
            done: 0,
            batches: 0,
            counts: Counts::default(),
            last_reject: String::new(),
        }))
    }
}

impl Loader {
    fn dealer(&self) -> Dealer {
        let Params { batch_size, shuffle, .. } = self.params;
        let rows = if let Data::Files(files, _) = &self.data { files.len() } else { SYNTHETIC_STEPS * batch_size };
        Dealer::new(rows, batch_size, shuffle.then_some(self.context.seed))
    }

    /// A row's tokens, or the cause of its rejection.
    fn tokens(&self, index: usize) -> NodeResult<Result<Tokens, String>> {
        let mut tokens = match &self.data {
            Data::Synthetic(length) => {
                let vocabulary =
                    self.vocabulary.ok_or("synthetic rows need a target downstream, for its vocabulary")?;
                let mut random = generator(self.context.seed, index as u64, Purpose::Synthetic);
                Tokens {
                    ids: (0..*length).map(|_| random.random_range(0..vocabulary)).collect(),
                    mask: vec![true; *length],
                }
            }
            Data::Files(files, chat) => match files.read(index)?.map(|text| parse_row(&text, chat.as_deref())) {
                Some(Ok(tokens)) => tokens,
                Some(Err(Error::Row(cause))) => return Ok(Err(cause)),
                Some(Err(error)) => return Err(error.into()),
                None => return Ok(Err("it is longer than 16 MiB".into())),
            },
        };
        let was_cut = tokens.ids.len() > self.max_length;
        tokens.ids.truncate(self.max_length);
        tokens.mask.truncate(self.max_length);
        let vocabulary = self.vocabulary.unwrap_or(u32::MAX);
        Ok(match tokens.ids.iter().find(|&&id| id >= vocabulary) {
            Some(id) => Err(format!("its token {id} is outside the target's vocabulary of {vocabulary}")),
            None if can_anchor(&tokens.mask).next().is_some() => Ok(tokens),
            None if was_cut => Err(format!("its first {} tokens hold no reply; raise max_length", self.max_length)),
            None => Err("it has no two supervised tokens in a row".into()),
        })
    }
}

struct Reader<'a> {
    loader: &'a Loader,
    dealer: Dealer,
    /// Steps sent.
    done: u64,
    /// Micro-batches cut, over all ranks.
    batches: usize,
    counts: Counts,
    last_reject: String,
}

impl Reader<'_> {
    fn reject(&mut self, index: usize, cause: &str) -> NodeResult {
        self.counts.rejected += 1;
        self.last_reject = cause.into();
        let Data::Files(files, _) = &self.loader.data else { return Ok(()) };
        let origin = files.origin(index);
        let line =
            if u64::from(origin.line) == origin.row { String::new() } else { format!(" (line {})", origin.line) };
        self.last_reject = format!("{}, row {}{line}: {cause}", origin.file.display(), origin.row);
        if self.counts.rejected <= TOLERATED {
            tracing::warn!("rejected {}", self.last_reject);
        }
        self.loader.context.record_rejected(origin.file, origin.row, cause)
    }

    /// Stops a run whose data is mostly unusable. `all_read` says that no new rows will come.
    fn judge(&self, all_read: bool) -> NodeResult {
        let (Counts { rows, rejected, .. }, limit) = (self.counts, self.loader.params.max_rejected);
        if rejected > TOLERATED && rejected as f64 > limit * (rows + rejected) as f64 {
            let read = rows + rejected;
            return Err(format!(
                "{rejected} of the {read} rows read were rejected, which is over max_rejected ({limit}). \
                 rejected.jsonl lists them; the last was {}",
                self.last_reject
            )
            .into());
        }
        if all_read && rows == 0 {
            Err(format!("no row is usable; the last was {}", self.last_reject).into())
        } else {
            Ok(())
        }
    }
}

impl Worker for Reader<'_> {
    fn next_step(&mut self) -> NodeResult<Option<Step>> {
        let loader = self.loader;
        let steps = loader.params.steps.unwrap_or_default();
        if self.done == steps {
            return Ok(None);
        }
        let (epoch, indices) = self.dealer.deal(self.done);
        let read: Vec<_> =
            indices.par_iter().map(|&index| Ok((index, loader.tokens(index)?))).collect::<NodeResult<_>>()?;
        let mut rows = Vec::new();
        for (index, tokens) in read {
            match tokens {
                Ok(tokens) => {
                    self.counts.rows += 1;
                    self.counts.tokens += tokens.ids.len() as u64;
                    rows.push(Row { epoch, number: index as u64 + 1, tokens });
                }
                // Later epochs meet the same rows again.
                Err(cause) if epoch == 0 => self.reject(index, &cause)?,
                Err(_) => {}
            }
        }
        self.done += 1;
        self.judge(self.done == steps || self.done == self.dealer.steps_per_epoch())?;
        // Every rank cuts the whole step alike and keeps its turn of it, so the cut does not depend on the ranks.
        let (batches, rank) =
            (balance(rows, |row| row.tokens.ids.len(), loader.params.micro_batch_tokens), loader.context.rank);
        let turns = self.batches..;
        self.batches += batches.len();
        let own = turns.zip(batches).filter(|(turn, _)| turn % rank.count == rank.index);
        let envelopes = own.map(|(_, rows)| Outputs::of(Rows(rows.into()))).collect();
        Ok(Some(Step { envelopes, kind: MarkKind::Train, counts: self.counts }))
    }

    fn mark(&mut self, mark: &mut Mark) -> NodeResult {
        mark.state
            .insert(self.loader.context.name.clone(), serde_json::json!({"steps": self.done, "counts": self.counts}));
        Ok(())
    }
}
