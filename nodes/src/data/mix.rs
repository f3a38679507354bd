//! Data from several sources: each one's share of the rows drawn, and of those held out.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::Forms;

/// No more than one row in this many is held out.
pub(crate) const HELD_OUT_ONE_IN: usize = 5;

/// An entry of a loader's `data`.
#[derive(Clone, Default)]
pub(crate) struct Listed {
    pub(crate) path: String,
    pub(crate) weight: Option<f64>,
    /// In place of the loader's.
    pub(crate) forms: Option<Forms>,
}

/// What a line of `regenerate`'s answers starts with, if its prompts had several sources.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Label {
    pub(crate) source: usize,
    pub(crate) weight: Option<f64>,
}

impl Label {
    pub(super) fn of(text: &[u8]) -> Option<Self> {
        let label = Self::deserialize(&mut serde_json::Deserializer::from_slice(text.strip_prefix(b"{\"mix\":")?));
        label.ok().filter(|label| label.weight.is_none_or(|weight| weight > 0.0))
    }
}

/// Rows that follow each other, with their share of all that are drawn.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Source {
    pub(crate) rows: Range<usize>,
    pub(crate) share: f64,
}

/// The sources of some data.
#[derive(Clone, Debug, Default)]
pub(crate) struct Mix {
    pub(crate) sources: Vec<Source>,
    /// Otherwise the shares are those of the rows, and every row is drawn once an epoch.
    pub(crate) is_weighted: bool,
}

/// Shares that come to 1: by weights if there is any, where a missing one is 1, and else by rows.
fn shares(parts: &[(usize, Option<f64>)]) -> Vec<f64> {
    let is_weighted = parts.iter().any(|(_, weight)| weight.is_some());
    let size = |&(rows, weight): &(usize, Option<f64>)| if is_weighted { weight.unwrap_or(1.0) } else { rows as f64 };
    let sum: f64 = parts.iter().map(size).sum();
    parts.iter().map(|part| size(part) / sum).collect()
}

impl Mix {
    pub(crate) fn single(rows: Range<usize>) -> Self {
        Self { sources: vec![Source { rows, share: 1.0 }], is_weighted: false }
    }

    /// From each row's entry in `listed`, and its label.
    pub(super) fn of(rows: &[(usize, Option<Label>)], listed: &[Listed]) -> Self {
        let entries: Vec<_> = rows.chunk_by(|a, b| a.0 == b.0).collect();
        let of_entries: Vec<_> = entries.iter().map(|rows| (rows.len(), listed[rows[0].0].weight)).collect();
        let mut mix = Self { sources: Vec::new(), is_weighted: of_entries.iter().any(|(_, weight)| weight.is_some()) };
        for (entry, share) in entries.into_iter().zip(shares(&of_entries)) {
            let parts =
                entry.chunk_by(|a, b| a == b).map(|rows| (rows.len(), rows[0].1.and_then(|label| label.weight)));
            let mut parts: Vec<_> = parts.collect();
            // Answers that were shuffled or joined have lost their sources.
            if !entry.is_sorted_by_key(|(_, label)| label.map(|label| label.source)) {
                parts = vec![(entry.len(), None)];
            }
            for (&(count, weight), part) in parts.iter().zip(shares(&parts)) {
                let start = mix.sources.last().map_or(0, |last| last.rows.end);
                mix.sources.push(Source { rows: start..start + count, share: share * part });
                mix.is_weighted |= weight.is_some();
            }
        }
        mix.is_weighted &= mix.sources.len() > 1;
        mix
    }

    pub(crate) fn count(&self) -> usize {
        self.sources.iter().map(|source| source.rows.len()).sum()
    }

    pub(crate) fn rows(&self) -> impl Iterator<Item = usize> + Clone {
        self.sources.iter().flat_map(|source| source.rows.clone())
    }

    /// `None` if there is one source.
    pub(crate) fn label(&self, index: usize) -> Option<Label> {
        let source = self.sources.iter().position(|source| source.rows.contains(&index))?;
        (self.sources.len() > 1)
            .then(|| Label { source, weight: self.is_weighted.then_some(self.sources[source].share) })
    }

    /// The rest, and the last rows of each source: so many in all, by their shares, and one of each if that will do.
    pub(crate) fn hold_out(&self, wanted: usize) -> [Self; 2] {
        let mut counts = vec![0; self.sources.len()];
        for _ in 0..wanted.min(self.count() / HELD_OUT_ONE_IN) {
            let has_more = |&number: &usize| {
                let rows = self.sources[number].rows.len();
                counts[number] < (rows / HELD_OUT_ONE_IN).max(usize::from(rows > 1))
            };
            let claim =
                |number: usize| (counts[number] == 0, self.sources[number].share / (counts[number] as f64 + 0.5));
            let open = (0..counts.len()).rev().filter(has_more);
            let next = open.reduce(|best, other| if claim(other) >= claim(best) { other } else { best });
            next.into_iter().for_each(|next| counts[next] += 1);
        }
        let cuts = self.sources.iter().zip(counts).map(|(source, count)| source.rows.end - count);
        self.cut_at(cuts.collect())
    }

    /// The same with the last rows of all the data, as releases did that had no mixes.
    pub(crate) fn hold_out_end(&self, wanted: usize) -> [Self; 2] {
        let first = self.count() - wanted.min(self.count() / HELD_OUT_ONE_IN);
        self.cut_at(self.sources.iter().map(|source| first.clamp(source.rows.start, source.rows.end)).collect())
    }

    fn cut_at(&self, cuts: Vec<usize>) -> [Self; 2] {
        [false, true].map(|is_held_out| {
            let part = |(Source { rows, share }, &cut): (&Source, &usize)| Source {
                rows: if is_held_out { cut..rows.end } else { rows.start..cut },
                share: *share,
            };
            let sources = self.sources.iter().zip(&cuts).map(part).filter(|source| !source.rows.is_empty()).collect();
            Self { sources, is_weighted: self.is_weighted && !is_held_out }
        })
    }
}
