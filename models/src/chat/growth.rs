//! Keeps a template from filling the memory. minijinja counts instructions, but not the size of what they make.
//!
//! A value can grow again and again only by way of an assignment, a macro's argument or captured output. The source is
//! rewritten to check the first two, and the formatter checks the third.

use minijinja::machinery::Token;
use minijinja::value::{Rest, Value, ValueKind};
use minijinja::{Environment, Error, ErrorKind};

use super::rewrite::{Insertion, Tag};

/// The most bytes in a text, and the most entries in a list.
pub(super) const LONGEST_TEXT: usize = 64 << 20;
const LONGEST_LIST: usize = 1 << 20;
const CHECK: &str = "__within_limits";

pub(super) fn check(value: &Value) -> Result<(), Error> {
    let is_large = match value.kind() {
        ValueKind::Seq | ValueKind::Iterable => value.len() > Some(LONGEST_LIST),
        _ => value.as_str().is_some_and(|text| text.len() > LONGEST_TEXT),
    };
    if is_large { Err(ErrorKind::WriteFailure.into()) } else { Ok(()) }
}

pub(super) fn install(environment: &mut Environment<'_>) {
    environment.add_function(CHECK, |Rest(values): Rest<Value>| {
        values.iter().try_for_each(check).map(|()| values.into_iter().next().unwrap_or_default())
    });
}

/// For a statement that assigns, or that opens a macro.
pub(super) fn checks(tag: Tag<'_>) -> Vec<Insertion> {
    let end = tag.last().map_or(0, |(_, span)| span.end_offset as usize);
    match tag {
        // An `=` after a pipe is a filter's, in a block that is captured.
        [(Token::Ident("set"), _), rest @ ..] => match rest
            .iter()
            .find(|(token, _)| matches!(token, Token::Assign | Token::Pipe))
        {
            Some((Token::Assign, span)) => vec![(span.end_offset as usize, format!(" {CHECK}((")), (end, "))".into())],
            _ => Vec::new(),
        },
        [(Token::Ident("macro"), _), _, rest @ ..] => {
            let names = rest.windows(3).filter_map(|three| match [&three[0].0, &three[1].0, &three[2].0] {
                [
                    Token::ParenOpen | Token::Comma,
                    Token::Ident(name),
                    Token::Comma | Token::Assign | Token::ParenClose,
                ] => Some(*name),
                _ => None,
            });
            // The new tag takes over the old one's end, with its control of white space.
            vec![(end, format!(" %}}{{% set {CHECK}_ = {CHECK}({})", names.collect::<Vec<_>>().join(", ")))]
        }
        _ => Vec::new(),
    }
}
