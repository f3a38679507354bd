//! `tiktoken.model`, the vocabulary of Kimi's tokenizer, as a byte-level BPE.

use std::collections::HashMap;
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use tokenizers::Tokenizer;

use crate::hub::read_text;
use crate::{Error, Result};

/// The special tokens that follow the vocabulary.
const RESERVED: usize = 256;

/// How text is cut before merging. The file does not say: it is in the tokenizer's class.
fn pattern() -> String {
    let letters = |cases: &str| format!(r"[{cases}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]");
    let upper = letters(r"\p{Lu}\p{Lt}");
    let lower = letters(r"\p{Ll}");
    let word = |body: String| format!(r"[^\r\n\p{{L}}\p{{N}}]?{body}(?i:'s|'t|'re|'ve|'m|'ll|'d)?");
    let words = [format!("{upper}*{lower}+"), format!("{upper}+{lower}*")].map(word).join("|");
    format!(r"\p{{Han}}+|{words}|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+")
}

/// The character that stands for each byte: itself if it is printable, and else the next from U+0100.
fn alphabet() -> Vec<char> {
    let mut spare = '\u{100}'..;
    let stand_in = |byte: u8| match byte {
        b'!'..=b'~' | 0xa1..=0xac | 0xae.. => Some(char::from(byte)),
        _ => spare.next(),
    };
    (0..=255).filter_map(stand_in).collect()
}

/// Each line holds a token in base64, and its rank, which is its id.
pub(super) fn load(path: &Path, config: &Value) -> Result<Tokenizer> {
    if config["tokenizer_class"] != "TikTokenTokenizer" {
        let class = &config["tokenizer_class"];
        return Err(Error::in_file(path)(format!(
            "how the tokenizer_class {class} cuts text is not known; convert it to tokenizer.json"
        )));
    }
    let alphabet = alphabet();
    let entry = |line: &str| {
        let (token, rank) = line.split_once(' ')?;
        let bytes = BASE64_STANDARD.decode(token).ok()?;
        Some((bytes.into_iter().map(|byte| alphabet[usize::from(byte)]).collect(), rank.trim().parse().ok()?))
    };
    let text = read_text(path)?;
    let lines = (1..).zip(text.lines()).filter(|(_, line)| !line.is_empty());
    let entries = lines.map(|(number, line)| {
        entry(line).ok_or_else(|| format!("line {number} is not a token in base64 and its rank"))
    });
    let ranks: HashMap<String, u32> = entries.collect::<Result<_, _>>().map_err(Error::in_file(path))?;
    if let Some(byte) = alphabet.iter().position(|byte| !ranks.contains_key(&byte.to_string())) {
        return Err(Error::in_file(path)(format!("it has no token for the byte {byte}; download it again")));
    }

    // tiktoken joins any two neighbours that make a token, the lowest rank first.
    let mut merges = Vec::new();
    for (token, rank) in &ranks {
        let cuts = token.char_indices().skip(1).map(|(at, _)| token.split_at(at));
        merges.extend(cuts.filter_map(|pair| Some((rank, ranks.get(pair.0)?, ranks.get(pair.1)?, pair))));
    }
    merges.sort_unstable();
    let added = |id: usize| {
        let given = &config["added_tokens_decoder"][id.to_string()];
        json!({
            "id": id, "content": given["content"].as_str().map_or(format!("<|reserved_token_{id}|>"), String::from),
            "special": given["special"] != false, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        })
    };
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
    let split = json!({"type": "Split", "pattern": {"Regex": pattern()}, "behavior": "Isolated", "invert": false});
    let whole = json!({
        "added_tokens": (ranks.len()..ranks.len() + RESERVED).map(added).collect::<Value>(),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, bytes]},
        "decoder": bytes,
        "model": {"type": "BPE", "vocab": ranks, "merges": merges.iter().map(|merge| merge.3).collect::<Vec<_>>(), "ignore_merges": true},
    });
    whole.to_string().parse().map_err(Error::in_file(path))
}
