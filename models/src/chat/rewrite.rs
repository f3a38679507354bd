//! Changes to a template's source, for what minijinja has no setting or hook.

use minijinja::machinery::{Span, Token, tokenize};
use minijinja::syntax::SyntaxConfig;

use super::{growth, markup};

/// The tokens between a tag's delimiters.
pub(super) type Tag<'a> = &'a [(Token<'a>, Span)];

/// Text to put in at a byte of the source.
pub(super) type Insertion = (usize, String);

/// A source that cannot be split into tokens is left for the compiler to refuse.
pub(super) fn rewritten(source: &str, syntax: SyntaxConfig) -> String {
    let source = &without_generation_tags(source);
    let Ok(tokens) = tokenize(source, false, syntax).collect::<Result<Vec<_>, _>>() else { return source.into() };
    let mut changed = String::new();
    let mut done = 0;
    for tokens in tokens.split_inclusive(|(token, _)| matches!(token, Token::BlockEnd | Token::VariableEnd)) {
        let start = tokens.iter().position(|(token, _)| matches!(token, Token::BlockStart | Token::VariableStart));
        let insertions = match &tokens[start.unwrap_or_default()..] {
            [(Token::BlockStart, _), tag @ .., (Token::BlockEnd, _)] => growth::checks(tag),
            [(Token::VariableStart, _), tag @ .., (Token::VariableEnd, _)] => markup::marks(tag),
            _ => Vec::new(),
        };
        for (at, text) in insertions {
            changed.extend([&source[done..at], &text]);
            done = at;
        }
    }
    changed + &source[done..]
}

/// `{% generation %}` only marks text for transformers' own masks, so a block that always runs takes its place.
fn without_generation_tags(source: &str) -> String {
    let rewrite = |piece: &str| match piece.split_once("%}").map(|(tag, _)| tag.trim_matches(['-', '+', ' '])) {
        Some("generation") => piece.replacen("generation", "if true", 1),
        Some("endgeneration") => piece.replacen("endgeneration", "endif", 1),
        _ => piece.to_owned(),
    };
    source.split("{%").map(rewrite).collect::<Vec<_>>().join("{%")
}
