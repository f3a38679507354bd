//! What some data comes to: its lengths, its supervised share, and its rejected rows by cause.

use std::collections::BTreeMap;

use dflash_nodes::data::{Corpus, Usable, Verdict};

use crate::terminal::one_line;

/// The most causes that are listed.
const MOST_CAUSES: usize = 10;
/// Words of a cause, and the flag that would mend it.
const FLAGS: [(&str, &str); 8] = [
    ("fields", "--field USUAL=OWN, as in --field prompt=query"),
    ("unknown role", "--role OWN=USUAL, as in --role customer=user"),
    ("max_length", "a higher --max-length"),
    ("no assistant message", "--prompts for `data`, or no --keep-replies for `init`: the target then answers them"),
    ("needs a loss_mask", "--field loss_mask=OWN"),
    ("has no content", "--field content=OWN"),
    ("store that result", ""),
    ("template", "--chat-template FILE"),
];

/// Rows that were rejected for one cause.
struct Rejected {
    count: usize,
    /// The first of them, with its own words.
    origin: String,
    cause: String,
}

#[derive(Default)]
pub(crate) struct Census {
    /// How many usable rows have each length, before any cut.
    lengths: BTreeMap<usize, usize>,
    tokens: usize,
    supervised: usize,
    causes: BTreeMap<String, Rejected>,
}

/// A row to learn from, or `as_prompt` one to answer.
pub(crate) fn read(corpus: &Corpus, index: usize, as_prompt: bool) -> Verdict<Usable> {
    if !as_prompt {
        return corpus.row(index);
    }
    Ok(corpus.prompt(index)?.map(|prompt| {
        let length = prompt.ids.len();
        Usable { tokens: dflash_models::chat::Tokens { ids: prompt.ids, mask: vec![false; length] }, length }
    }))
}

impl Census {
    pub(crate) fn add(&mut self, Usable { tokens, length }: &Usable) {
        *self.lengths.entry(*length).or_default() += 1;
        self.tokens += tokens.ids.len();
        self.supervised += tokens.mask.iter().filter(|&&is| is).count();
    }

    /// Causes that differ only in their numbers are one.
    pub(crate) fn reject(&mut self, origin: String, cause: &str) {
        let kind = cause.chars().filter(|c| !c.is_ascii_digit()).collect();
        self.causes.entry(kind).or_insert_with(|| Rejected { count: 0, origin, cause: one_line(cause) }).count += 1;
    }

    pub(crate) fn usable(&self) -> usize {
        self.lengths.values().sum()
    }

    pub(crate) fn rejected(&self) -> usize {
        self.causes.values().map(|rejected| rejected.count).sum()
    }

    pub(crate) fn describe(&self, max_length: usize) -> String {
        let usable = self.usable();
        let rejected = self.rejected();
        let cut = self.lengths.range(max_length + 1..).map(|(_, rows)| rows).sum::<usize>();
        let quantile = |percent: usize| {
            let mut seen = self.lengths.iter().scan(0, |sum, (length, rows)| Some((length, *sum += rows, *sum)));
            seen.find(|(.., sum)| sum * 100 >= usable * percent).map_or(0, |(length, ..)| *length)
        };
        format!(
            "{} rows: {usable} usable, {rejected} rejected, {cut} truncated to {max_length} tokens\n{} tokens, of which {} \
             ({:.0}%) are supervised\nlengths: shortest {}, median {}, 90% up to {}, 99% up to {}, longest {}{}",
            usable + rejected,
            self.tokens,
            self.supervised,
            100.0 * self.supervised as f64 / self.tokens.max(1) as f64,
            quantile(0),
            quantile(50),
            quantile(90),
            quantile(99),
            quantile(100),
            self.causes(),
        )
    }

    /// The commonest first, each on new lines.
    pub(crate) fn causes(&self) -> String {
        let mut all: Vec<_> = self.causes.values().collect();
        all.sort_by_key(|rejected| std::cmp::Reverse(rejected.count));
        let line = |Rejected { count, origin, cause }: &&Rejected| {
            let flag = FLAGS.iter().find(|(words, _)| cause.contains(words)).filter(|(_, flag)| !flag.is_empty());
            let flag = flag.map(|(_, flag)| format!("\n    try {flag}")).unwrap_or_default();
            format!("\n{count} like {origin}, because {cause}{flag}")
        };
        let rest = all
            .len()
            .checked_sub(MOST_CAUSES)
            .filter(|&rest| rest > 0)
            .map(|rest| format!("\nand {rest} rarer causes"));
        all.iter().take(MOST_CAUSES).map(line).chain(rest).collect()
    }
}
