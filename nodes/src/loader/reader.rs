//! The running loader: its place in the data, and the rows that it rejects.

use dflash_engine::{Counts, Mark, MarkKind, NodeResult, Outputs, Resume, Step, Worker};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::{Data, Loader};
use crate::data::steps::{Dealer, balance};
use crate::items::{Row, Rows};

/// This many rejected rows never stop a run, whatever their share.
const TOLERATED: u64 = 10;

/// All that the steps to come depend on. It travels on every mark.
#[derive(Default, Serialize, Deserialize)]
struct Cursor {
    /// Steps sent.
    steps: u64,
    /// Micro-batches cut, over all ranks.
    batches: usize,
    counts: Counts,
    /// Whether the held-out rows have been read before.
    has_scored: bool,
}

pub(super) struct Reader<'a> {
    loader: &'a Loader,
    dealer: Dealer,
    cursor: Cursor,
    /// Whether the last step sent still lacks its held-out rows.
    owes_scores: bool,
    last_reject: String,
}

impl<'a> Reader<'a> {
    pub(super) fn new(loader: &'a Loader) -> Self {
        Self {
            loader,
            dealer: loader.dealer(),
            cursor: Cursor::default(),
            owes_scores: false,
            last_reject: String::new(),
        }
    }

    /// The usable ones of these rows. The others are rejected if they are read `for_first_time`.
    fn read(&mut self, indices: Vec<usize>, epoch: u64, step: u64, for_first_time: bool) -> NodeResult<Vec<Row>> {
        let loader = self.loader;
        let read = indices.into_par_iter().map(|index| Ok((index, loader.row(index, epoch)?)));
        let mut rows = Vec::new();
        for (index, verdict) in read.collect::<NodeResult<Vec<_>>>()? {
            match (verdict, &loader.data) {
                (Ok(row), _) => rows.push(row),
                (Err(cause), Data::Files(corpus)) if for_first_time => {
                    let origin = corpus.files.origin(index);
                    self.cursor.counts.rejected += 1;
                    self.last_reject = format!("{origin}: {cause}");
                    if self.cursor.counts.rejected <= TOLERATED {
                        tracing::warn!("rejected {}", self.last_reject);
                    }
                    loader.context.record_rejected(step, origin.file, origin.row, &cause)?;
                }
                (Err(_), _) => {}
            }
        }
        Ok(rows)
    }

    /// Stops a run whose data is mostly unusable. `all_read` says that no new rows will come.
    fn judge(&self, all_read: bool) -> NodeResult {
        let Counts { rows, rejected, .. } = self.cursor.counts;
        let limit = self.loader.params.max_rejected;
        let read = rows + rejected;
        let last = &self.last_reject;
        if rejected > TOLERATED && rejected as f64 > limit * read as f64 {
            return Err(format!(
                "{rejected} of the {read} rows read were rejected, which is over max_rejected ({limit}). \
                 rejected.jsonl lists them; the last was {last}"
            )
            .into());
        }
        if all_read && rows == 0 { Err(format!("no row is usable; the last was {last}").into()) } else { Ok(()) }
    }

    /// Every rank cuts the whole step alike and keeps its turn of it, so the cut does not depend on the ranks.
    fn send(&mut self, rows: Vec<Row>, kind: MarkKind, ends_step: bool) -> Step {
        let params = &self.loader.params;
        let rank = self.loader.context.rank;
        let mut batches = Vec::new();
        let mut rows = rows.into_iter().peekable();
        while rows.peek().is_some() {
            let batch = rows.by_ref().take(params.batch_size).collect();
            batches.extend(balance(batch, |row| row.tokens.ids.len(), params.micro_batch_tokens));
        }
        let turns = self.cursor.batches..;
        self.cursor.batches += batches.len();
        let own = turns.zip(batches).filter(|(turn, _)| turn % rank.count == rank.index);
        let envelopes = own.map(|(_, rows)| Outputs::of(Rows(rows.into()))).collect();
        Step { envelopes, kind, counts: self.cursor.counts, ends_step }
    }

    fn scores(&mut self, step: u64, ends_step: bool) -> NodeResult<Step> {
        let is_first = !std::mem::replace(&mut self.cursor.has_scored, true);
        // Always as in the first epoch, so that every score is over the same anchors.
        let rows = self.read(self.loader.scored().collect(), 0, step, is_first)?;
        Ok(self.send(rows, MarkKind::Eval, ends_step))
    }
}

impl Worker for Reader<'_> {
    fn resume(&mut self, from: &Resume) -> NodeResult {
        self.cursor = Cursor::deserialize(&from.state)?;
        Ok(())
    }

    fn next_step(&mut self) -> NodeResult<Option<Step>> {
        let loader = self.loader;
        let done = self.cursor.steps;
        let steps = loader.params.steps.unwrap_or_default();
        let scores = !loader.scored().is_empty();
        if std::mem::take(&mut self.owes_scores) {
            return self.scores(done, true).map(Some);
        } else if done == steps {
            return Ok(None);
        } else if scores && loader.scores_start && !self.cursor.has_scored {
            return self.scores(done + 1, false).map(Some);
        }
        let (epoch, indices) = self.dealer.deal(done);
        let step = done + 1;
        let indices = indices.to_vec();
        let rows = self.read(indices, epoch, step, epoch == 0)?;
        self.cursor.steps = step;
        self.cursor.counts.rows += rows.len() as u64;
        self.cursor.counts.tokens += rows.iter().map(|row| row.tokens.ids.len() as u64).sum::<u64>();
        self.judge(step == steps || step == self.dealer.steps_per_epoch())?;
        let is_due = step == steps || loader.params.eval_every.is_some_and(|every| step.is_multiple_of(every));
        self.owes_scores = scores && is_due;
        Ok(Some(self.send(rows, MarkKind::Train, !self.owes_scores)))
    }

    fn mark(&mut self, mark: &mut Mark) -> NodeResult {
        mark.state.insert(self.loader.context.name.clone(), serde_json::to_value(&self.cursor)?);
        Ok(())
    }
}
