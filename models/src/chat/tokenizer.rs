//! `tokenizer.json`, read as transformers 5 reads it.

use std::path::Path;

use serde_json::Value;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::{AddedToken, NormalizerWrapper, Tokenizer};

use crate::hub::read_text;
use crate::{Error, Result};

/// Adds the tokens that only `tokenizer_config.json` lists, in the order of their ids.
fn add_listed_tokens(tokenizer: &mut Tokenizer, config: &Value) -> tokenizers::Result<()> {
    let listed = config["added_tokens_decoder"].as_object().into_iter().flatten();
    let mut listed: Vec<_> =
        listed.filter_map(|(id, token)| Some((id.parse::<u32>().ok()?, token["content"].as_str()?, token))).collect();
    listed.sort_by_key(|(id, ..)| *id);
    let known = tokenizer.get_added_tokens_decoder();
    let added = |(_, text, token): (u32, &str, &Value)| {
        let is = |key: &str| token[key] == true;
        let normalized = token["normalized"].as_bool().unwrap_or(!is("special"));
        AddedToken::from(text, is("special"))
            .lstrip(is("lstrip"))
            .rstrip(is("rstrip"))
            .single_word(is("single_word"))
            .normalized(normalized)
    };
    tokenizer.add_tokens(listed.into_iter().filter(|(id, ..)| !known.contains_key(id)).map(added)).map(drop)
}

/// For two values of `tokenizer_class`, transformers takes only the vocabulary from the file and splits text in that
/// class's own way. The servers tokenise prompts through transformers, so its ids are the ones to train on.
pub(super) fn load(path: &Path, config: &Value, model_type: Option<&str>) -> Result<Tokenizer> {
    let mut tokenizer: Tokenizer = read_text(path)?.parse().map_err(Error::in_file(path))?;
    tokenizer.with_padding(None).with_truncation(None).map_err(Error::in_file(path))?;
    add_listed_tokens(&mut tokenizer, config).map_err(Error::in_file(path))?;
    // For the other families it trusts the model's type over the class.
    let class = config["tokenizer_class"].as_str().filter(|_| matches!(model_type, None | Some("llama")));
    let prefix = config["add_prefix_space"].as_bool();
    match class.map(|class| class.trim_end_matches("Fast")) {
        Some("GPT2Tokenizer") => {
            tokenizer.with_pre_tokenizer(Some(ByteLevel::new(prefix.unwrap_or(false), true, true)))
        }
        // Some byte-level models name this class by mistake, and transformers makes exceptions of those.
        Some("LlamaTokenizer") if tokenizer.token_to_id("▁").is_some() => {
            let scheme = match (prefix, config["legacy"].as_bool()) {
                (Some(false), _) => PrependScheme::Never,
                (_, Some(true)) => PrependScheme::Always,
                _ => PrependScheme::First,
            };
            tokenizer.with_pre_tokenizer(Some(Metaspace::new('▁', scheme, false)))
        }
        _ => return Ok(tokenizer),
    };
    tokenizer.with_normalizer(None::<NormalizerWrapper>).map_err(Error::in_file(path))?;
    Ok(tokenizer)
}
