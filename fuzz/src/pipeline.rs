//! A pipeline file with its variables. A last line that starts with `#` holds arguments of `--set`.

use std::path::Path;
use std::sync::LazyLock;

use dflash_engine::{Pipeline, Registry, from_yaml, to_yaml};

use crate::{Parser, lines};

pub(crate) const PARSER: Parser = Parser { name: "pipeline", seeds, accepts };
const FILES: [&str; 5] = [
    include_str!("../../pipelines/dflash.yaml"),
    include_str!("../../pipelines/sweep.yaml"),
    include_str!("../../pipelines/tracked.yaml"),
    include_str!("../../pipelines/qwen3.6-27b.yaml"),
    "extends: train.yaml\nvars: {a: '${b}/$${c}', b: '${output}', data: [{path: '${a}', weight: 2, fields: {text: t}}]}\n\
     checkpoint: {every: 1h}\n#steps=3 edges.0.bytes=1GiB nodes.target.devices=[[cpu:0,cpu:1]]",
];

static REGISTRY: LazyLock<Registry> = LazyLock::new(dflash_nodes::registry);

fn seeds() -> Vec<Vec<u8>> {
    let as_json = lines(FILES.map(|text| from_yaml(text).expect("it is YAML")));
    FILES.map(Vec::from).into_iter().chain(as_json).collect()
}

fn accepts(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    let settings = text.lines().last().and_then(|line| line.strip_prefix('#')).unwrap_or_default();
    let settings: Vec<_> = settings.split_whitespace().map(String::from).collect();
    let path = Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../pipelines/fuzzed.yaml"));
    let pipeline = match Pipeline::parse(&text, path, &settings, &REGISTRY) {
        Ok(pipeline) => pipeline,
        Err(error) => {
            assert!(!error.to_string().is_empty());
            return false;
        }
    };
    // What a run records of itself must be the same pipeline.
    let written = to_yaml(&pipeline.settings());
    if !written.contains("${") && !written.contains("<<") {
        let again =
            Pipeline::parse(&written, path, &[], &REGISTRY).unwrap_or_else(|error| panic!("{error}\n{written}"));
        assert_eq!(again.settings(), pipeline.settings());
    }
    !pipeline.outline().nodes.is_empty()
}
