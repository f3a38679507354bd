//! A plugin's answers to `describe` and `process`.

use std::sync::LazyLock;

use dflash_models::Source;
use serde_json::json;

use crate::{Parser, config, folder, lines};

pub(crate) const PARSER: Parser = Parser { name: "plugin", seeds, accepts };

static MODEL: LazyLock<(tempfile::TempDir, Source)> =
    LazyLock::new(|| folder(&[("config.json", config().to_string().as_bytes())]));

fn seeds() -> Vec<Vec<u8>> {
    let rows = json!([{"epoch": 0, "number": 1, "input_ids": [1, 2], "loss_mask": [0, 1]}]);
    let tensor = |dtype: &str, offset: u64| json!({"dtype": dtype, "shape": [2, 32], "offset": offset});
    let own = json!({"rows": rows, "tensors": {"a": tensor("u8", 0), "b": tensor("i64", 128)}, "data": {"x": 1}});
    let foreign =
        json!({"model": "m", "taps": [0], "final_state": true, "sizes": config(), "embedding": "e", "head": "h"});
    lines([
        json!({"outputs": [[{"rows": rows}], [{"rows": rows, "tensors": {"features": tensor("f32", 64)}}], [own]]}),
        json!({"outputs": [[], [{"rows": rows, "tensors": {"features": tensor("bf16", 0)}}]]}),
        json!({"steps": 3, "rows": {"model": "m", "most_tokens": 4, "most_rows": 2}, "features": foreign, "identity": [1], "outputs": []}),
    ])
}

fn accepts(input: &[u8]) -> bool {
    dflash_nodes::replay_answer(input, &[1; 1024], &MODEL.1).is_ok()
}
