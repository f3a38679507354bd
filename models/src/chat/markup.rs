//! In Jinja2, text that is added to `safe` text is escaped as HTML. In minijinja `+` just joins them.

use minijinja::Environment;
use minijinja::machinery::Token;

use super::rewrite::{Insertion, Tag};

/// A noncharacter, which stands on both sides of safe text until the sum is done.
const EDGE: char = '\u{fdd2}';

fn escaped(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('\'', "&#39;").replace('"', "&#34;")
}

pub(super) fn install(environment: &mut Environment<'_>) {
    environment.add_filter("__marked_safe", |text: &str| format!("{EDGE}{text}{EDGE}"));
    environment.add_function("__escape_unmarked", |sum: &str| {
        let part = |(number, part): (usize, &str)| if number % 2 == 1 { part.into() } else { escaped(part) };
        if sum.contains(EDGE) { sum.split(EDGE).enumerate().map(part).collect() } else { sum.to_owned() }
    });
}

/// For an expression that is printed, if it is such a sum. `~` escapes nothing.
pub(super) fn marks(tag: Tag<'_>) -> Vec<Insertion> {
    let has = |is: fn(&Token<'_>) -> bool| tag.iter().any(|(token, _)| is(token));
    let safe = tag.windows(2).filter(|two| matches!(two, [(Token::Pipe, _), (Token::Ident("safe"), _)]));
    let marks: Vec<_> = safe.map(|two| (two[1].1.start_offset as usize, "__marked_".into())).collect();
    if marks.is_empty() || !has(|token| matches!(token, Token::Plus)) || has(|token| matches!(token, Token::Tilde)) {
        return Vec::new();
    }
    let open = (tag[0].1.start_offset as usize, "__escape_unmarked(".into());
    [vec![open], marks, vec![(tag[tag.len() - 1].1.end_offset as usize, ")".into())]].concat()
}
