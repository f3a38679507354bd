//! A tiny model with a tokenizer, some rows, and the program run on them.
#![allow(dead_code)]

pub mod runs;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use safetensors::tensor::{Dtype, TensorView};
use serde_json::{Value, json};

pub const WORDS: usize = 24;
const SPECIAL: [&str; 6] = ["<unk>", "<s>", "<end>", "<user>", "<assistant>", "<spare>"];
const TEMPLATE: &str = "{{ bos_token }}{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no system turns') }}\
                        {% endif %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}";

pub fn shipped(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("pipelines").join(name)
}

/// A chat whose reply counts upwards from where the question stopped, which a drafter can learn.
pub fn chat(number: usize) -> Value {
    let words =
        |from: usize, count| (from..from + count).map(|i| format!("w{}", i % WORDS)).collect::<Vec<_>>().join(" ");
    json!({"messages": [{"role": "user", "content": words(number, 3)}, {"role": "assistant", "content": words(number + 3, 8 + number % 7)}]})
}

pub struct Ran {
    pub status: i32,
    pub out: String,
    pub err: String,
}

impl Ran {
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert!(!err.contains("panicked"), "{err}");
        Self { status: output.status.code().unwrap(), out, err }
    }

    #[track_caller]
    pub fn succeeded(self) -> Self {
        assert_eq!(self.status, 0, "{}", self.err);
        self
    }

    #[track_caller]
    pub fn failed(&self, status: i32, parts: &[&str]) {
        assert!(
            self.status == status && parts.iter().all(|part| self.err.contains(part)),
            "{}: {}",
            self.status,
            self.err
        );
    }
}

/// A working directory with `model/` and `rows.jsonl`.
pub struct Project(tempfile::TempDir);

impl Project {
    pub fn new(rows: usize) -> Self {
        let project = Self(tempfile::tempdir().unwrap());
        fs::create_dir(project.path("model")).unwrap();
        let tokens: Vec<_> = SPECIAL.map(String::from).into_iter().chain((0..WORDS).map(|i| format!("w{i}"))).collect();
        let added = |(id, text)| json!({"id": id, "content": text, "special": true, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false});
        let start = json!([{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]);
        let tokenizer = json!({
            "added_tokens": SPECIAL.iter().enumerate().map(added).collect::<Vec<_>>(),
            "pre_tokenizer": {"type": "WhitespaceSplit"},
            "post_processor": {"type": "TemplateProcessing", "single": start, "pair": start, "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}}},
            "model": {"type": "WordLevel", "unk_token": "<unk>", "vocab": tokens.iter().zip(0..).map(|(text, id)| (text.clone(), json!(id))).collect::<Value>()},
        });
        project.write("model/tokenizer.json", tokenizer.to_string());
        project.write(
            "model/tokenizer_config.json",
            json!({"bos_token": "<s>", "unk_token": {"content": "<unk>"}, "chat_template": TEMPLATE}).to_string(),
        );
        project.configure(json!({}));
        project.write_weights(|name| name != "lm_head.weight");
        project.write_rows(&(0..rows).map(|number| chat(number).to_string()).collect::<Vec<_>>());
        project
    }

    pub fn configure(&self, changes: Value) {
        let mut config = json!({
            "model_type": "llama", "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 4, "num_attention_heads": 2,
            "num_key_value_heads": 1, "vocab_size": SPECIAL.len() + WORDS, "tie_word_embeddings": true, "bos_token_id": 1,
        });
        config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        self.write("model/config.json", config.to_string());
    }

    /// Gives the model an LM head of its own.
    pub fn untie(&self) {
        self.configure(json!({"tie_word_embeddings": false}));
        self.write_weights(|_| true);
    }

    /// Writes the tensors whose name passes `keep`.
    pub fn write_weights(&self, keep: impl Fn(&str) -> bool) {
        let layer: [(&str, &[usize]); 9] = [
            ("input_layernorm", &[32]),
            ("post_attention_layernorm", &[32]),
            ("self_attn.q_proj", &[32, 32]),
            ("self_attn.k_proj", &[16, 32]),
            ("self_attn.v_proj", &[16, 32]),
            ("self_attn.o_proj", &[32, 32]),
            ("mlp.gate_proj", &[48, 32]),
            ("mlp.up_proj", &[48, 32]),
            ("mlp.down_proj", &[32, 48]),
        ];
        let layers = (0..4).flat_map(|i| layer.map(|(name, shape)| (format!("layers.{i}.{name}"), shape.to_vec())));
        let table = vec![SPECIAL.len() + WORDS, 32];
        let rest = [("embed_tokens", table.clone()), ("norm", vec![32]), ("../lm_head", table)];
        let shapes = layers.chain(rest.map(|(name, shape)| (name.to_owned(), shape)));
        let noise =
            |count: usize, salt: usize| (0..count).map(|i| ((i * i + salt) as f32).sin() * 0.4).collect::<Vec<_>>();
        let tensors: Vec<_> = shapes
            .zip(0..)
            .map(|((name, shape), salt)| {
                (format!("model.{name}.weight").replace("model.../", ""), noise(shape.iter().product(), salt), shape)
            })
            .collect();
        let kept = tensors.iter().filter(|(name, ..)| keep(name));
        let views = kept.map(|(name, values, shape)| {
            (name, TensorView::new(Dtype::F32, shape.clone(), bytemuck::cast_slice(values)).unwrap())
        });
        safetensors::serialize_to_file(views, None, &self.path("model/model.safetensors")).unwrap();
    }

    pub fn write_rows(&self, lines: &[String]) {
        self.write("rows.jsonl", lines.join("\n") + "\n");
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).unwrap();
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    pub fn json(&self, name: &str) -> Value {
        serde_json::from_slice(&self.read(name)).unwrap()
    }

    pub fn lines(&self, name: &str) -> Vec<Value> {
        serde_json::Deserializer::from_slice(&self.read(name)).into_iter().map(Result::unwrap).collect()
    }

    /// One figure of each line in a run's metrics.
    pub fn metric(&self, output: &str, key: &str) -> Vec<f64> {
        self.lines(&format!("{output}/metrics.jsonl"))
            .iter()
            .map(|line| line[key].as_f64().unwrap_or(f64::NAN))
            .collect()
    }

    pub fn weights(&self, output: &str) -> Vec<u8> {
        self.read(&format!("{output}/drafter/model.safetensors"))
    }

    pub fn program(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_dflash-flow"));
        command
            .current_dir(self.0.path())
            .env("DFLASH_FLOW_CACHE", self.path("cache"))
            .env("HF_HUB_OFFLINE", "1")
            .env_remove("RUST_LOG");
        command.args(arguments);
        command
    }

    /// The shipped training pipeline on this project, for 6 steps.
    pub fn command(&self, output: &str, settings: &[&str]) -> Command {
        self.pipeline("train.yaml", output, &[&["steps=6"], settings].concat())
    }

    /// A shipped pipeline on this project. A setting such as `drafter.lr=1` is a node's parameter.
    pub fn pipeline(&self, file: &str, output: &str, settings: &[&str]) -> Command {
        let mut command = self.program(&["run", shipped(file).to_str().unwrap()]);
        let base = ["model=model", "data=rows.jsonl", "device=cpu", &format!("output={output}")];
        for setting in base.iter().chain(settings) {
            command.arg("--set").arg(match setting.split_once('.') {
                Some((node @ ("loader" | "target" | "pack" | "drafter"), rest)) if rest.starts_with("devices") => {
                    format!("nodes.{node}.{rest}")
                }
                Some((node @ ("loader" | "target" | "pack" | "drafter"), rest)) => {
                    format!("nodes.{node}.params.{rest}")
                }
                _ => setting.to_string(),
            });
        }
        command
    }

    /// The same command as so many ranks, whose CPU devices train together as GPUs do. Returns what rank 0 said.
    pub fn as_ranks(count: usize, command: impl Fn() -> Command + Sync) -> Ran {
        let rank = |rank: usize| {
            let place = [("RANK", rank), ("WORLD_SIZE", count), ("DFLASH_FLOW_TEST_COLLECTIVE", 1)];
            Ran::of(command().envs(place.map(|(name, value)| (name, value.to_string()))))
        };
        std::thread::scope(|scope| {
            let others: Vec<_> = (1..count).map(|number| scope.spawn(move || rank(number))).collect();
            let first = rank(0);
            for other in others.into_iter().map(|other| other.join().unwrap()) {
                assert_eq!(other.status, first.status, "{}\n{}", other.err, first.err);
            }
            first
        })
    }

    /// Compiles a mock of NVIDIA's driver, which a program finds with the project in `LD_LIBRARY_PATH`.
    pub fn install_driver(&self, source: &str) {
        self.write("driver.c", source);
        let arguments = ["-shared", "-fPIC", "-o", "libcuda.so", "driver.c"];
        assert!(Command::new("cc").args(arguments).current_dir(self.path("")).status().unwrap().success());
        fs::copy(self.path("libcuda.so"), self.path("libcuda.so.1")).unwrap();
    }

    pub fn run(&self, output: &str, settings: &[&str]) -> Ran {
        Ran::of(&mut self.command(output, settings))
    }
}
