//! The running loader: its place in the data, and the rows that it rejects.

use std::collections::VecDeque;

use dflash_engine::{Counts, Mark, MarkKind, NodeResult, Outputs, Resume, Step, Worker};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::{Data, Loader};
use crate::data::steps::{Dealer, Draw, balance, share_of};
use crate::items::{Row, Rows};

/// This many rejected rows never stop a run, whatever their share.
const TOLERATED: u64 = 10;
/// Each of several ranks reads its rows this many steps early, so that its tally has reached the others in time.
const LOOKAHEAD: u64 = 32;

/// What a rank has found in its share of some rows.
#[derive(Default, Serialize, Deserialize)]
struct Tally {
    rows: u64,
    tokens: u64,
    /// Each row's index and cause, if it was read for the first time.
    rejected: Vec<(usize, String)>,
}

/// All that the steps to come depend on. It travels on every mark.
#[derive(Default, Serialize, Deserialize)]
struct Cursor {
    /// Steps sent.
    steps: u64,
    counts: Counts,
    /// Whether the held-out rows have been read before.
    has_scored: bool,
}

pub(super) struct Reader<'a> {
    loader: &'a Loader,
    dealer: Dealer,
    cursor: Cursor,
    /// This rank's share of the steps after the cursor.
    ahead: VecDeque<(Vec<Row>, Tally)>,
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
            ahead: VecDeque::new(),
            owes_scores: false,
            last_reject: String::new(),
        }
    }

    /// The usable ones of this rank's share of these rows. The others are rejected at their first draw.
    fn read(&self, draws: &[Draw], step: u64) -> NodeResult<(Vec<Row>, Tally)> {
        let loader = self.loader;
        let own = share_of(draws, |(index, _)| loader.estimated_tokens(index), loader.context.rank, step);
        let read = own.into_par_iter().map(|(index, pass)| Ok((index, pass, loader.row(index, pass)?)));
        let mut rows = Vec::new();
        let mut tally = Tally::default();
        for (index, pass, verdict) in read.collect::<NodeResult<Vec<_>>>()? {
            match verdict {
                Ok(row) => rows.push(row),
                Err(cause) => tally.rejected.extend((pass == 0).then_some((index, cause))),
            }
        }
        tally.rows = rows.len() as u64;
        tally.tokens = rows.iter().map(|row| row.tokens.ids.len() as u64).sum();
        Ok((rows, tally))
    }

    /// Records the rows that any rank has rejected for a step.
    fn reject(&mut self, tallies: &[Tally], step: u64) -> NodeResult {
        let Loader { data: Data::Files(corpus), context, .. } = self.loader else { return Ok(()) };
        for (index, cause) in
            tallies.iter().flat_map(|tally| &tally.rejected).filter(|(index, _)| *index < corpus.files.count())
        {
            let origin = corpus.files.origin(*index);
            self.cursor.counts.rejected += 1;
            self.last_reject = format!("{origin}: {cause}");
            if self.cursor.counts.rejected <= TOLERATED && context.rank.index == 0 {
                tracing::warn!("rejected {}", self.last_reject);
            }
            context.record_rejected(step, origin.file, origin.row, cause)?;
        }
        Ok(())
    }

    /// This rank's rows of the step after the cursor, which then counts those of all ranks.
    fn advance(&mut self, steps: u64) -> NodeResult<Vec<Row>> {
        let context = &self.loader.context;
        let topic = |step: u64| format!("step {step}");
        let step = self.cursor.steps + 1;
        let last = steps.min(step + if context.rank.count > 1 { LOOKAHEAD } else { 0 });
        for coming in step + self.ahead.len() as u64..=last {
            let draws = self.dealer.deal(coming - 1);
            let share = self.read(&draws, coming)?;
            context.offer(&topic(coming), &share.1);
            self.ahead.push_back(share);
        }
        let (rows, tally) = self.ahead.pop_front().unwrap_or_default();
        let tallies = context.all_gather(&topic(step), tally)?;
        // A rank that has offered this step has gathered that one.
        context.withdraw(&topic(step.saturating_sub(LOOKAHEAD + 1)));
        self.reject(&tallies, step)?;
        self.cursor.steps = step;
        self.cursor.counts.rows += tallies.iter().map(|tally| tally.rows).sum::<u64>();
        self.cursor.counts.tokens += tallies.iter().map(|tally| tally.tokens).sum::<u64>();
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

    fn send(&self, rows: Vec<Row>, kind: MarkKind, ends_step: bool) -> Step {
        let params = &self.loader.params;
        let mut batches = Vec::new();
        let mut rows = rows.into_iter().peekable();
        while rows.peek().is_some() {
            let batch = rows.by_ref().take(params.batch_size).collect();
            batches.extend(balance(batch, |row| row.tokens.ids.len(), params.micro_batch_tokens));
        }
        let envelopes = batches.into_iter().map(|rows| Outputs::of(Rows(rows.into()))).collect();
        Step { envelopes, kind, counts: self.cursor.counts, ends_step }
    }

    fn scores(&mut self, step: u64, ends_step: bool) -> NodeResult<Step> {
        let is_first = !std::mem::replace(&mut self.cursor.has_scored, true);
        // Always as in the first epoch, so that every score is over the same anchors.
        let (rows, tally) = self.read(&self.loader.split[1].rows().map(|row| (row, 0)).collect::<Vec<_>>(), step)?;
        if is_first {
            self.reject(&self.loader.context.all_gather("the held-out rows", tally)?, step)?;
        }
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
        let scores = loader.scores();
        if std::mem::take(&mut self.owes_scores) {
            return self.scores(done, true).map(Some);
        } else if done == steps {
            return Ok(None);
        } else if scores && loader.scores_start && !self.cursor.has_scored {
            return self.scores(done + 1, false).map(Some);
        }
        let step = done + 1;
        let rows = self.advance(steps)?;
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
