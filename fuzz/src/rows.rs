//! A file of rows, through to their tokens and masks.

use std::sync::{Arc, LazyLock};

use dflash_models::Progress;
use dflash_models::chat::{Chat, ChatOptions};
use dflash_nodes::data::{Corpus, Files, Forms};
use serde_json::json;

use crate::{Parser, folder, lines};

pub(crate) const PARSER: Parser = Parser { name: "rows", seeds, accepts };
const MAX_LENGTH: usize = 48;
const TEMPLATE: &str = "{{ tools | tojson if tools }}{% for m in messages %}<start>{{ m.role }}\n{{ m.reasoning_content }} \
    {{ m.content | trim }} {{ m.tool_calls | tojson if m.tool_calls }}<end>{% endfor %}\
    {% if add_generation_prompt %}<start>assistant\n{% endif %}";

static CHAT: LazyLock<Arc<Chat>> = LazyLock::new(|| {
    let added = |(id, text)| json!({"id": id, "content": text, "special": true, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false});
    let tokenizer = json!({
        "added_tokens": [added((1, "<start>")), added((2, "<end>"))],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "unk_token": "?", "vocab": {"?": 0, "<start>": 1, "<end>": 2, "a": 3, "b": 4}},
    });
    let (_folder, source) =
        folder(&[("tokenizer.json", tokenizer.to_string().as_bytes()), ("chat_template.jinja", TEMPLATE.as_bytes())]);
    Chat::load(&source, &ChatOptions::default()).ok().flatten().expect("the tokenizer is sound").into()
});

fn seeds() -> Vec<Vec<u8>> {
    let user = json!({"role": "user", "content": [{"type": "text", "text": "a"}]});
    let function = json!({"name": "f", "arguments": "{\"x\": 1e-5}"});
    let call = json!({"role": "assistant", "content": null, "reasoning": "b", "tool_calls": [{"id": "1", "function": function}]});
    let reply = json!({"role": "assistant", "content": "b b", "weight": 1});
    let completion = json!({"choices": [{"message": reply, "finish_reason": "length"}]});
    let items = json!([
        {"type": "reasoning", "content": [{"text": "a"}]}, {"type": "function_call", "call_id": "1", "name": "f", "arguments": ""},
        {"type": "function_call_output", "call_id": "1", "output": "b"}, {"type": "message", "role": "assistant", "content": [{"text": "a b"}]},
    ]);
    let mut seeds = lines([
        json!({"messages": [user, call, {"role": "tool", "content": {"y": "a"}}, reply, reply], "tools": [function], "chat_template_kwargs": {"x": 1}}),
        json!({"system": "a", "conversations": [{"from": "human", "value": "a"}, {"from": "function_call", "value": function.to_string()}, {"from": "observation", "value": "b"}, {"from": "gpt", "value": "b a"}]}),
        json!({"instruction": "a", "input": "b", "output": "a b", "history": [["a", "b"]], "category": "c"}),
        json!([{"text": "a b a"}, {"turns": ["a", "b"]}, {"input_ids": [1, 2, 3], "labels": [-100, 2, 3]}, {"input_ids": [1, 2], "loss_mask": [1, 1]}]),
        json!({"request": {"messages": [user], "reasoning_effort": "low"}, "response": completion.to_string()}),
        json!({"request": {"instructions": "a", "input": "b"}, "response": {"object": "response", "output": items}}),
        json!([{"custom_id": "1", "body": {"messages": [user]}}, {"custom_id": "1", "response": {"status_code": 200, "body": completion}, "error": null}]),
        json!([{"mix": {"source": 0, "weight": 0.5}, "text": "a b"}, {"mix": {"source": 1, "weight": 0.5}, "text": "b a"}]),
    ]);
    seeds.push([b"\xef\xbb\xbf", &seeds[2][..], b"\r\n\n", &seeds[0]].concat());
    seeds
}

fn accepts(input: &[u8]) -> bool {
    let (folder, _) = folder(&[("rows.jsonl", input)]);
    let progress: Progress = Arc::new(|_, _, _| true);
    let name = folder.path().join("rows.jsonl").display().to_string();
    let Ok(files) = Files::index(&[name], &Forms::default(), &progress) else { return false };
    let corpus = Corpus {
        files,
        forms: Forms::default(),
        chat: Some(CHAT.clone()),
        max_length: MAX_LENGTH,
        vocabulary: Some(5),
    };
    let is_usable = |&index: &usize| {
        if let Ok(prompt) = corpus.prompt(index).expect("a bad row concerns no other") {
            assert!((1..MAX_LENGTH).contains(&prompt.ids.len()));
            let _ = prompt.after(&[3, 2]);
        }
        let Ok(row) = corpus.row(index).expect("a bad row concerns no other") else { return false };
        let tokens = row.tokens;
        assert!(tokens.ids.len() == tokens.mask.len() && tokens.ids.len() <= MAX_LENGTH.min(row.length));
        assert!(tokens.ids.iter().all(|&id| id < 5) && tokens.mask.windows(2).any(|pair| pair == [true; 2]));
        true
    };
    (0..corpus.files.count().min(16)).filter(is_usable).count() > 0
}
