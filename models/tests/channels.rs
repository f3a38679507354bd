//! Replies in channels, under gpt-oss's own chat template.

use base64::prelude::{BASE64_STANDARD, Engine};
use dflash_models::Source;
use dflash_models::chat::{Chat, ChatOptions};
use serde_json::{Map, Value, json};

const SPECIAL: [&str; 6] = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|return|>", "<|call|>"];

#[test]
#[ignore = "needs the public files in DFLASH_FLOW_TEST_DATA"]
fn a_reply_goes_on_after_its_reasoning_and_later_prompts_hold_its_answer() {
    let folder = tempfile::tempdir().unwrap();
    let write = |name: &str, text: String| std::fs::write(folder.path().join(name), text).unwrap();
    let bytes: Vec<_> = (0..=255u8).map(|byte| format!("{} {byte}", BASE64_STANDARD.encode([byte]))).collect();
    let added: Map<_, _> = (256..).zip(SPECIAL).map(|(id, text)| (id.to_string(), json!({"content": text}))).collect();
    write("tiktoken.model", bytes.join("\n"));
    write(
        "tokenizer_config.json",
        json!({"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": added}).to_string(),
    );
    let template = std::env::var("DFLASH_FLOW_TEST_DATA").unwrap() + "/templates/gptoss.jinja";
    let options = ChatOptions { template: Some(template.into()), ..ChatOptions::default() };
    let chat = Chat::load(&Source::new(folder.path().to_str().unwrap()).unwrap(), &options).unwrap().unwrap();
    assert_eq!(chat.decode(chat.end_tokens()).unwrap(), "<|return|><|call|>");

    let message = |text: &str| chat.message(&chat.encode_text(text).unwrap()).unwrap();
    let reasoning = "<|channel|>analysis<|message|>Add them.";
    let answered = message(&format!("{reasoning}<|end|><|start|>assistant<|channel|>final<|message|>Four.<|return|>"));
    assert_eq!(answered["content"], "Four.");
    assert_eq!(message("<|channel|>final<|message|>Fo")["content"], "Fo");
    assert_eq!(message(reasoning)["content"], "");

    let user = json!({"role": "user", "content": "And?"});
    let next = chat.decode(&chat.encode_prompt(&[user.clone(), answered, user], &Value::Null).unwrap()).unwrap();
    assert!(
        next.ends_with("final<|message|>Four.<|end|><|start|>user<|message|>And?<|end|><|start|>assistant"),
        "{next}"
    );
}
