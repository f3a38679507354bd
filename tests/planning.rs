//! `plan` and `init`, for GPUs that are not there and models that have only a config.

mod support;

use std::path::Path;

use serde_json::{Value, json};
use support::*;

/// Qwen3-8B's sizes, with no weights.
fn eight_billion() -> Project {
    let project = Project::new(12);
    project.configure(json!({
        "model_type": "qwen3", "hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "head_dim": 128,
        "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 151_936, "tie_word_embeddings": false,
    }));
    std::fs::remove_file(project.path("model/model.safetensors")).unwrap();
    project
}

#[test]
fn a_plan_needs_neither_weights_nor_the_cards() {
    let project = eight_billion();
    let file = shipped("bench-qwen3-8b.yaml");
    let plan =
        |more: &[&str]| Ran::of(project.program(&["plan", file.to_str().unwrap(), "--set", "model=model"]).args(more));
    let stages: Value = serde_json::from_str(&plan(&["--gpus", "4xH200", "--json"]).succeeded().out).unwrap();
    let stage = &stages[0];
    let memory = &stages[0]["memory"][0]["purposes"];
    // 34 layers of 192.9 million weights with the embedding and the LM head, in bf16; and 18 bytes for each of the drafter's.
    assert!((memory["frozen weights"].as_f64().unwrap() / (2.0 * (34.0 * 192.9e6 + 2.0 * 622.3e6)) - 1.0).abs() < 0.01);
    assert!((memory["drafter's state"].as_f64().unwrap() / (18.0 * 1048.6e6) - 1.0).abs() < 0.01);
    // 132 TFLOP a row cannot take less than 192 ms.
    assert!((0.192..0.26).contains(&(stage["seconds_per_step"].as_f64().unwrap() / 8.0)), "{stage:#}");
    assert!(stage["limiting"] == "drafter" && stage["split"].as_str().unwrap().starts_with("of 4 GPU(s)"), "{stage:#}");
    let cramped = plan(&["--gpus", "rtx4090"]);
    cramped.failed(1, &["does not fit"]);
    assert!(cramped.out.contains("DOES NOT FIT") && !project.path("runs").exists());
    let advised = cramped.out.lines().filter_map(|line| line.strip_prefix("    --set "));
    let advised: Vec<_> = advised.flat_map(|setting| ["--set", setting.trim_matches('\'')]).collect();
    plan(&[&["--gpus", "rtx4090"], &advised[..]].concat()).succeeded();
    plan(&["--gpus", "A100", "--set", "precision=fp8"]).failed(1, &["the A100 has no fp8"]);
    plan(&["--gpus", "2xH1000"]).failed(2, &["with one of H200"]);
}

#[test]
fn shards_and_offloading_take_the_drafters_state_off_a_gpu() {
    let project = eight_billion();
    let file = shipped("bench-qwen3-8b.yaml");
    let bytes_a_weight = |settings: &[&str], device: &str, purpose: &str| {
        let mut command =
            project.program(&["plan", file.to_str().unwrap(), "--set=model=model", "--gpus=4xH200", "--json"]);
        let stages: Value = serde_json::from_str(&Ran::of(command.args(settings)).succeeded().out).unwrap();
        let memory = stages[0]["memory"].as_array().unwrap().iter().find(|memory| memory["device"] == device).unwrap();
        (memory["purposes"][purpose].as_f64().unwrap() / 1048.6e6).round()
    };
    let four = "--set=nodes.drafter.devices=[cuda:0, cuda:1, cuda:2, cuda:3]";
    let offload = "--set=nodes.drafter.params.offload=true";
    assert_eq!(bytes_a_weight(&[four], "cuda:3", "drafter's state"), 6.0 + 12.0 / 4.0);
    assert_eq!(bytes_a_weight(&[four, "--set=nodes.drafter.params.shard=false"], "cuda:3", "drafter's state"), 18.0);
    assert_eq!(bytes_a_weight(&[offload], "cuda:0", "drafter's state"), 6.0);
    assert_eq!(bytes_a_weight(&[four, offload], "cpu:0", "drafter's optimizer"), 12.0);
}

/// The pipeline that `init` writes, and its plan, which must fit and use every GPU in every stage.
fn init_and_plan(project: &Project, gpus: &str) -> (Value, Vec<Value>) {
    let file = format!("{gpus}/dflash.yaml");
    Ran::of(&mut project.program(&["init", gpus, "--model", "model", "--data", "rows.jsonl", "--gpus", gpus]))
        .succeeded();
    let planned = Ran::of(&mut project.program(&["plan", &file, "--gpus", gpus, "--json"])).succeeded();
    let stages: Vec<Value> = serde_json::from_str(&planned.out).unwrap();
    for stage in &stages {
        let used = stage["memory"].as_array().unwrap().iter().filter(|memory| memory["device"] != "cpu:0");
        assert!(gpus.starts_with(&format!("{}x", used.count())), "{stage:#}");
    }
    let seconds: Vec<_> = stages.iter().map(|stage| stage["seconds"].as_f64().unwrap()).collect();
    assert!(seconds[2] <= seconds.iter().sum::<f64>() / 10.0, "{seconds:?}");
    let pipeline = dflash_flow::engine::from_yaml(&String::from_utf8(project.read(&file)).unwrap()).unwrap();
    assert_eq!([&pipeline["vars"]["layers"], &pipeline["vars"]["anchors"]], [5, 512]);
    (pipeline, stages)
}

/// A thousand prompts, and a model that has only its config.
fn with_config_alone(project: Project) -> Project {
    project.write_rows(&(0..1000).map(|number| chat(number).to_string()).collect::<Vec<_>>());
    for file in ["tokenizer.json", "tokenizer_config.json", "model.safetensors"] {
        let _ = std::fs::remove_file(project.path("model").join(file));
    }
    project
}

#[test]
fn init_saves_only_as_much_memory_as_the_gpus_need() {
    let project = with_config_alone(eight_billion());
    let both = json!(["cuda:0", "cuda:1"]);
    let (roomy, stages) = init_and_plan(&project, "2xH200");
    assert!(
        ["target", "drafter", "regenerate", "evaluate"].iter().all(|node| roomy["nodes"][node]["devices"] == both),
        "{roomy:#}"
    );
    assert!(
        roomy["vars"]["precision"] == "fp8" && roomy["nodes"]["drafter"]["params"]["offload"].is_null(),
        "{roomy:#}"
    );
    let recipe = ["optimizer", "loss", "batch_size", "lr"].map(|name| roomy["vars"][name].clone());
    assert_eq!(json!(recipe), json!(["muon", "kl", 8, 4.2e-4]));
    assert_eq!(roomy["nodes"]["drafter"]["params"]["shortlist"], 16_384);
    assert_eq!(stages[1]["settings"], json!([]), "plan knows of no better layout");
    assert_eq!(init_and_plan(&project, "2xA100-40GB").0["vars"]["precision"], "auto");
    assert_eq!(init_and_plan(&project, "1xRTX-4090").0["nodes"]["drafter"]["params"]["offload"], true);
    let text = String::from_utf8(project.read("2xH200/dflash.yaml")).unwrap();
    assert!(text.contains("  steps: null # null for six epochs\n"), "{text}");
}

#[test]
fn a_plan_takes_rows_and_their_length_in_place_of_data() {
    let project = with_config_alone(eight_billion());
    let file = shipped("qwen3-8b.yaml");
    let plan = |more: &[&str]| {
        Ran::of(
            project
                .program(&["plan", file.to_str().unwrap(), "--set=model=model", "--set=data=absent", "--gpus=H200"])
                .args(more),
        )
    };
    plan(&[]).failed(1, &["absent"]);
    plan(&["--rows", "10"]).failed(2, &["--length"]);
    let [few, many] = ["3200", "32000"].map(|rows| {
        serde_json::from_str::<Value>(&plan(&["--rows", rows, "--length", "700", "--json"]).succeeded().out).unwrap()[0]
            .take()
    });
    assert!(
        few["tokens_per_row"] == 700.0 && many["steps"].as_u64() > few["steps"].as_u64().map(|steps| 9 * steps),
        "{few:#}"
    );
}

fn seventy_billion() -> Project {
    let project = Project::new(0);
    project.configure(json!({
        "hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64,
        "num_key_value_heads": 8, "vocab_size": 128_256, "tie_word_embeddings": false,
    }));
    with_config_alone(project)
}

#[test]
fn a_70b_is_split_over_eight_gpus() {
    let (pipeline, _) = init_and_plan(&seventy_billion(), "8xH100");
    assert!(pipeline["nodes"]["regenerate"]["devices"][0].is_array(), "{pipeline:#}");
}

#[test]
fn a_70b_is_refused_on_one_gpu_with_what_would_fit() {
    let project = seventy_billion();
    let refused =
        Ran::of(&mut project.program(&["init", "one", "--model", "model", "--data", "rows.jsonl", "--gpus", "L40S"]));
    refused.failed(1, &["no layout of regenerate fits 1 GPU(s): the closest lacks", "It would fit --gpus "]);
    assert!(!project.path("one").exists());
    let advised = refused.err.split_once("--gpus ").unwrap().1.split_whitespace().next().unwrap();
    init_and_plan(&project, advised);
}

fn published(model: &str) -> Project {
    let configs = Path::new(&std::env::var_os("DFLASH_FLOW_TEST_DATA").unwrap()).join("configs");
    let project = with_config_alone(Project::new(0));
    for file in ["config.json", "hf_quant_config.json"] {
        std::fs::read(configs.join(format!("{model}.{file}")))
            .into_iter()
            .for_each(|text| project.write(&format!("model/{file}"), text));
    }
    project
}

#[test]
#[ignore = "needs the public configs in DFLASH_FLOW_TEST_DATA"]
fn published_nvfp4_models_fit_the_gpus_that_serve_them() {
    for (model, gpus) in [
        ("Qwen3.6-35B-A3B-NVFP4", "1xRTX-PRO-6000"),
        ("Gemma-4-31B-IT-NVFP4", "2xH100"),
        ("Qwen3-235B-A22B-NVFP4", "4xRTX-PRO-6000"),
    ] {
        init_and_plan(&published(model), gpus);
    }
}

#[test]
#[ignore = "needs the public configs in DFLASH_FLOW_TEST_DATA"]
fn kimi_fits_eight_h200s_in_4_bits() {
    let (_, stages) = init_and_plan(&published("Kimi-K2.5"), "8xH200");
    assert!(stages[1]["remarks"].to_string().contains("kept in 4 bits"));
}

fn planned(project: &Project, file: &str, settings: &[&str]) -> Value {
    let mut command = project.program(&["plan", shipped(file).to_str().unwrap(), "--gpus", "H200", "--json"]);
    ["model=model", "data=rows.jsonl"].iter().chain(settings).for_each(|setting| _ = command.args(["--set", setting]));
    Ran::of(&mut command).succeeded().out.parse().unwrap()
}

fn bytes(stage: &Value, is_wanted: impl Fn(&str) -> bool) -> f64 {
    let purposes =
        stage["memory"].as_array().unwrap().iter().flat_map(|memory| memory["purposes"].as_object().unwrap());
    purposes.filter(|(purpose, _)| is_wanted(purpose)).map(|(_, bytes)| bytes.as_f64().unwrap()).sum()
}

#[test]
fn a_plan_counts_a_checkpoints_host_memory_and_evaluates_the_drafter_that_will_be_trained() {
    let project = eight_billion();
    let [shallow, deep] = ["layers=1", "layers=5"].map(|layers| planned(&project, "dflash.yaml", &[layers]));
    // Each of the drafter's layers has 192.9 million weights.
    let more = |stage: usize, is_wanted: fn(&str) -> bool| {
        (bytes(&deep[stage], is_wanted) - bytes(&shallow[stage], is_wanted)) / (4.0 * 192.9e6)
    };
    assert!(more(2, |_| true) >= 2.0, "{deep:#}");
    assert!((more(1, |purpose| purpose.contains("checkpoint")) - 12.0).abs() < 0.01, "{deep:#}");
}

#[test]
fn an_fp8_target_may_keep_its_kv_cache_unrounded() {
    let project = eight_billion();
    let file = shipped("bench-regenerate.yaml");
    let bytes_a_value = |settings: &[&str]| {
        let arguments = ["--set=model=model", "--set=precision=fp8", "--gpus=H200", "--json"];
        let ran = Ran::of(project.program(&["plan", file.to_str().unwrap()]).args(arguments).args(settings));
        let stages: Value = serde_json::from_str(&ran.succeeded().out).unwrap();
        // 256 rows of 640 tokens, and 36 layers with keys and values of 8 heads of 128.
        (stages[0]["memory"][0]["purposes"]["regenerate's KV cache"].as_f64().unwrap() / (163_840.0 * 73_728.0)).round()
    };
    assert_eq!(bytes_a_value(&[]), 1.0);
    assert_eq!(bytes_a_value(&["--set=nodes.regenerate.params.fp8_kv_cache=false"]), 2.0);
}
