//! The token that fills a block's slots after the anchor.

use crate::chat::Chat;
use crate::spec::{ModelSpec, SpecialTokens};
use crate::{Error, Result};

impl ModelSpec {
    /// Checks the `given` mask token, or picks an embedding row that chats never produce.
    pub fn mask_token(&self, given: Option<u32>, chat: Option<&Chat>) -> Result<u32> {
        let rows = self.vocabulary as u32;
        let SpecialTokens { start, end, padding } = &self.tokens;
        let of_config = [("an end", end), ("the start", start), ("the padding", padding)];
        let role = |token: u32| {
            let named = of_config.iter().find(|(_, tokens)| tokens.contains(&token)).map(|(role, _)| *role);
            named.or(chat.is_some_and(|chat| chat.is_structural(token)).then_some("an end, start or padding"))
        };
        if let Some(token) = given {
            let fault = match role(token) {
                _ if token >= rows => format!("is outside the embedding's {rows} rows"),
                Some(role) => format!("is {role} token"),
                None => return Ok(token),
            };
            return Err(Error::Settings(format!(
                "mask_token_id {token} {fault}; choose a token that chats never hold, or leave it out"
            )));
        }
        // With no tokenizer nothing is known of the rows, and the last is as good as any.
        let spare = chat.map_or_else(|| (0..rows).rev().take(64).collect(), |chat| chat.spare_tokens(rows));
        let usable =
            self.drafter.mask_token.into_iter().chain(spare).find(|&token| token < rows && role(token).is_none());
        usable.ok_or_else(|| {
            Error::Settings("the model has no spare token; set mask_token_id to one that your data never holds".into())
        })
    }
}
