//! What `regenerate` puts in the history between a row's turns.

mod support;

use serde_json::{Value, json};
use support::*;

const TEMPLATE: &str = "{% for m in messages %}<{{ m.role | replace('tool', 'spare') }}>{{ m.content }}<end>{% endfor %}\
                        {% if add_generation_prompt %}<assistant>{{ opening }}{% endif %}";

/// For each reply that the first row gets, the ids before it.
fn prompts(project: &Project, output: &str, row: Value) -> Vec<Vec<u64>> {
    project.write("model/chat_template.jinja", TEMPLATE);
    project.write_rows(&[row].into_iter().chain((0..9).map(chat)).map(|row| row.to_string()).collect::<Vec<_>>());
    Ran::of(&mut project.pipeline("dflash.yaml", output, &["max_new_tokens=4", "eval_tokens=4", "steps=1"]))
        .succeeded();
    let pieces =
        project.lines(&format!("{output}/regenerate/answers.jsonl")).into_iter().filter(|line| line["row"] == 1);
    let of_piece = |piece: Value| {
        let [ids, mask]: [Vec<u64>; 2] =
            ["input_ids", "loss_mask"].map(|key| serde_json::from_value(piece[key].clone()).unwrap());
        (1..ids.len()).filter(|&at| mask[at] > mask[at - 1]).map(|at| ids[..at].to_vec()).collect::<Vec<_>>()
    };
    pieces.flat_map(of_piece).collect()
}

#[test]
fn each_turn_of_an_agents_trace_is_answered_from_the_logged_history() {
    let turns =
        [("user", "w1"), ("assistant", "w2"), ("tool", "w3"), ("assistant", "w4"), ("tool", "w5"), ("assistant", "w6")];
    let row = json!({"messages": turns.map(|(role, content)| json!({"role": role, "content": content}))});
    let logged = [3, 7, 2, 4, 8, 2, 5, 9, 2, 4, 10, 2, 5, 11, 2, 4];
    assert_eq!(prompts(&Project::new(0), "out", row), [&logged[..4], &logged[..10], &logged]);
}

#[test]
fn a_reply_cut_inside_its_reasoning_ends_the_row() {
    let project = Project::new(0);
    let tokenizer = String::from_utf8(project.read("model/tokenizer.json")).unwrap();
    project.write("model/tokenizer.json", tokenizer.replace("\"w23\"", "\"<think>\""));
    let row = |opening: &str| json!({"turns": ["w1", "w2"], "chat_template_kwargs": {"opening": opening}});
    assert_eq!(prompts(&project, "plain", row("w3")).len(), 2);
    assert_eq!(prompts(&project, "thinking", row("<think>")), [[3, 7, 2, 4, 29]]);
}
