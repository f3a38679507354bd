//! A PEFT LoRA adapter, merged into its base's matrices as they are read.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::Checkpoint;
use super::formats::StoredMatrix;
use super::shard::StoredTensor;
use crate::hub::{ADAPTER_CONFIG, read_json};
use crate::keys::{flag, only, optional};
use crate::{Error, Result, Source};

const WEIGHTS: &str = "adapter_model.safetensors";
/// What PEFT puts before the base's own names.
const WRAPPER: &str = "base_model.model.";

/// `W + scale B A`, and with DoRA each row then brought to its own length.
pub(super) struct Update {
    a: StoredTensor,
    b: StoredTensor,
    /// An embedding's product is transposed.
    is_transposed: bool,
    magnitudes: Option<StoredTensor>,
    scale: f32,
}

/// Its tensors, by the names of the base's.
pub(super) struct Adapter {
    updates: HashMap<String, Update>,
    /// Tensors that were trained whole.
    replacements: HashMap<String, StoredTensor>,
    pub(super) identity: String,
}

/// Refuses the variants of LoRA that no merge of `B A` gives.
pub(crate) fn check_config(config: &Value) -> Result<(), String> {
    let mut implemented = json!({"peft_type": "LORA", "fan_in_fan_out": false, "lora_bias": false, "use_qalora": false, "ensure_weight_tying": false});
    for key in [
        "layer_replication",
        "trainable_token_indices",
        "alora_invocation_tokens",
        "use_bdlora",
        "arrow_config",
        "kasa_config",
    ] {
        implemented[key] = Value::Null;
    }
    only(config, implemented)?;
    only(config, json!({"target_parameters": []}))?;
    // These starts change the base's own weights, which the adapter does not hold.
    match config["init_lora_weights"].as_str().filter(|start| !["gaussian", "eva", "orthogonal"].contains(start)) {
        Some(start) => Err(format!("init_lora_weights {start:?} is not supported; merge the adapter with PEFT")),
        None => Ok(()),
    }
}

/// What multiplies a module's `B A`. A key of `alpha_pattern` is a regular expression for the end of its name.
fn scale(config: &Value, module: &str, rank: usize) -> Result<f32, String> {
    let mut alpha: f32 = optional(config, "lora_alpha")?.unwrap_or(8.0);
    for pattern in config["alpha_pattern"].as_object().into_iter().flat_map(|patterns| patterns.keys()) {
        let expression =
            regex::Regex::new(&format!(r"^(.*\.)?({pattern})$")).map_err(|error| format!("alpha_pattern: {error}"))?;
        if expression.is_match(module) {
            alpha = optional(&config["alpha_pattern"], pattern)?.unwrap_or(alpha);
            break;
        }
    }
    Ok(alpha / if flag(config, "use_rslora")? { (rank as f32).sqrt() } else { rank as f32 })
}

impl Adapter {
    /// The model's adapter, if it is one. `in_base` gives a tensor's stored name, `None` for one that is no part of the
    /// language model, or why it cannot be adapted.
    pub(super) fn open(
        source: &Source,
        in_base: impl Fn(&str) -> Result<Option<String>, String>,
    ) -> Result<Option<Self>> {
        let Some(path) = source.find(ADAPTER_CONFIG)? else { return Ok(None) };
        if source.has_weights()? {
            tracing::warn!(
                "{} holds both weights and an adapter, which is merged into them; if they have it already, move {ADAPTER_CONFIG} away",
                source.name()
            );
        }
        let config: Value = read_json(&path)?;
        let file = Checkpoint::of_file(&source.require(WEIGHTS)?)?;
        let settings = ["lora_alpha", "alpha_pattern", "use_rslora"].map(|key| &config[key]);
        let identity = format!("{} and the scales {}", file.checksum(|_| true)?, json!(settings));
        let mut adapter = Self { updates: HashMap::new(), replacements: HashMap::new(), identity };
        let mut names: Vec<_> = file.names().collect();
        names.sort_unstable();
        for name in names {
            let tensor = file.tensor(name)?;
            let own = name.strip_prefix(WRAPPER).unwrap_or(name);
            let Some((module, part)) = own.split_once(".lora_") else {
                let stored = in_base(&own.replace(".base_layer", "")).map_err(|fault| tensor.fault(fault))?;
                adapter.replacements.extend(stored.map(|stored| (stored, tensor)));
                continue;
            };
            let Some(stored) = in_base(&format!("{module}.weight")).map_err(|fault| tensor.fault(fault))? else {
                continue;
            };
            let of_module = |part: &str| format!("{}{module}.lora_{part}", &name[..name.len() - own.len()]);
            let [a, b] = match part {
                "A.weight" | "B.weight" | "magnitude_vector" => ["A.weight", "B.weight"],
                "embedding_A" | "embedding_B" => ["embedding_A", "embedding_B"],
                _ => return Err(tensor.fault("is of a kind of LoRA that is not supported")),
            }
            .map(|part| file.tensor(&of_module(part)));
            let a = a?;
            let scale =
                scale(&config, module, a.shape().first().copied().unwrap_or(1)).map_err(Error::in_file(&path))?;
            let magnitudes = file.find(&of_module("magnitude_vector"))?;
            adapter
                .updates
                .insert(stored, Update { a, b: b?, is_transposed: part.starts_with("embedding"), magnitudes, scale });
        }
        if adapter.updates.is_empty() && adapter.replacements.is_empty() {
            return Err(
                source.missing(format!("{WEIGHTS} changes nothing in the language model; name the base itself"))
            );
        }
        Ok(Some(adapter))
    }

    pub(super) fn update(&self, name: &str) -> Option<&Update> {
        self.updates.get(name)
    }

    pub(super) fn replacement(&self, name: &str) -> Option<&StoredTensor> {
        self.replacements.get(name)
    }
}

fn transposed(values: &[f32], cols: usize) -> Vec<f32> {
    (0..cols).flat_map(|col| values.iter().skip(col).step_by(cols)).copied().collect()
}

impl Update {
    pub(super) fn apply(&self, matrix: StoredMatrix, shape: &[usize]) -> Result<StoredMatrix> {
        let &[height, width] = shape else {
            return Err(self.a.fault("adapts a stack of matrices, which is not supported"));
        };
        let rank = self.a.shape().first().map_or(1, |&rank| rank.max(1));
        let [outputs, inputs] = if self.is_transposed { [width, height] } else { [height, width] };
        let a = self.a.clone().shaped(&[&[rank, inputs]])?.floats()?;
        let b = self.b.clone().shaped(&[&[outputs, rank]])?.floats()?;
        let (left, right) = if self.is_transposed { (transposed(&a, inputs), transposed(&b, rank)) } else { (b, a) };
        let magnitudes = self.magnitudes.clone().map(|all| all.shaped(&[&[height]])?.floats()).transpose()?;
        let scale = self.scale;
        Ok(matrix.changed(move |row, values| {
            for (factor, line) in left[row * rank..].iter().zip(right.chunks(width)) {
                values.iter_mut().zip(line).for_each(|(value, term)| *value += scale * factor * term);
            }
            if let Some(magnitudes) = &magnitudes {
                let by = magnitudes[row] / values.iter().map(|value| value * value).sum::<f32>().sqrt();
                values.iter_mut().for_each(|value| *value *= by);
            }
        }))
    }
}
