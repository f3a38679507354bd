//! `extends`.

mod support;

use dflash_flow::engine::Pipeline;
use serde_json::{Value, json};
use support::*;

fn load(project: &Project, text: &str, settings: &[&str]) -> Result<Value, String> {
    project.write("own.yaml", text);
    let settings: Vec<_> = settings.iter().map(|&setting| setting.into()).collect();
    let loaded = Pipeline::load(&project.path("own.yaml"), &settings, &dflash_flow::nodes::registry());
    loaded.map(|pipeline| pipeline.settings()).map_err(|error| error.to_string())
}

#[test]
fn maps_merge_lists_replace_and_null_removes_a_node_with_its_edges() {
    let project = Project::new(0);
    let base = format!("extends: {}\n", shipped("dflash.yaml").display());
    let own = "vars: {layers: 3}\nnodes:\n  held-out: null\n  evaluate: null\n  target: {devices: [cpu:0, cpu:1]}\n  pack: {params: {anchors: 9}}\n";
    let settings = load(&project, &(base.clone() + own), &["lr=0.5"]).unwrap();
    let nodes = &settings["nodes"];
    assert_eq!(nodes["pack"]["params"], json!({"block_size": 8, "anchors": 9}));
    assert_eq!([&nodes["drafter"]["params"]["layers"], &nodes["drafter"]["params"]["lr"]], [3.0, 0.5]);
    assert_eq!(nodes["target"]["devices"], json!(["cpu:0", "cpu:1"]));
    assert_eq!([nodes.as_object().unwrap().len(), settings["edges"].as_array().unwrap().len()], [6, 4]);
    // `${here}` is the folder of the file that says it.
    assert_eq!(nodes["prompts"]["params"]["data"], shipped("data/sample.jsonl").to_str().unwrap());
    assert!(load(&project, &(base + own), &["eval_tokens=3"]).unwrap_err().contains("unknown variable"));
}

#[test]
fn a_fault_is_placed_in_its_own_file_and_a_circle_is_refused() {
    let project = Project::new(0);
    project.write("base.yaml", "nodes:\n  loader:\n    kind: loader\n    params: {model: m, data: d, batch_size: 0}\n");
    let faults = load(&project, "extends: base.yaml\nnodes:\n  loader: {params: {shufle: true}}\n", &[]).unwrap_err();
    assert!(faults.contains("base.yaml:4:") && faults.contains("own.yaml:3:"), "{faults}");
    assert!(load(&project, "extends: own.yaml", &[]).unwrap_err().contains("in a circle"));
    assert!(load(&project, "extends: absent.yaml", &[]).unwrap_err().contains("no file \"absent.yaml\""));
    assert!(load(&project, "extends: base.yaml\nnodes: {loder: null}", &[]).unwrap_err().contains("loder"));
}
