//! From a `config.json` to a [`ModelSpec`], with a file for each family. Nothing here computes, and nothing elsewhere
//! asks which family a model is.

mod decoder;
mod mixture;
#[cfg(test)]
mod tests;

pub(crate) use decoder::{Biases, Decoder};
use serde_json::Value;

use crate::hub::{ADAPTER_CONFIG, read_json};
use crate::keys::positive;
use crate::spec::{DrafterDefaults, ModelSpec};
use crate::weights::check_adapter;
use crate::{Error, Result, Source};

register!(FAMILIES: Family = FAMILY in [
    deepseek_v3,
    gemma4,
    glm4_moe,
    glm4_moe_lite,
    glm_moe_dsa,
    gpt_oss,
    granite,
    kimi_k2,
    llama,
    minimax_m2,
    mistral,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_5_moe,
    qwen3_moe,
    qwen3_next,
]);

const BY_PLUGIN: &str = "run it through transformers, as pipelines/transformers-target.yaml does";

/// The models that share a `model_type`.
struct Family {
    model_types: &'static [&'static str],
    /// Reads a config, and refuses what cannot be run.
    describe: fn(Config<'_>) -> Result<ModelSpec, String>,
    /// Adjusts the drafter that the target's own sizes suggest. It applies also where a plugin runs the target, so
    /// what would change the shape of such a pipeline's drafter belongs in `describe`.
    drafter: fn(&mut DrafterDefaults),
}

/// A `config.json`.
#[derive(Clone, Copy)]
struct Config<'a> {
    top: &'a Value,
    /// The language model's keys, which a multimodal config nests.
    text: &'a Value,
}

impl<'a> Config<'a> {
    fn new(top: &'a Value) -> Self {
        Self { top, text: if top["text_config"].is_object() { &top["text_config"] } else { top } }
    }

    /// The language model's keys, with these where it leaves one out.
    fn or_defaults(self, defaults: Value) -> Value {
        let keys = [&defaults, self.text].into_iter().filter_map(Value::as_object).flatten();
        keys.map(|(key, value)| (key.clone(), value.clone())).collect()
    }
}

fn find(model_type: &str) -> Option<&'static Family> {
    FAMILIES.iter().find(|family| family.model_types.contains(&model_type))
}

impl ModelSpec {
    /// Reads a model's config. Architectures and quantisations that cannot be run are refused here, by name.
    pub fn load(source: &Source) -> Result<Self> {
        if let Some(path) = source.find(ADAPTER_CONFIG)? {
            check_adapter(&read_json(&path)?).map_err(Error::in_file(path))?;
        }
        let path = source.require("config.json")?;
        let mut top: Value = read_json(&path)?;
        // modelopt may declare its formats only in a file of its own.
        if top.is_object() && [&top, &top["text_config"]].iter().all(|keys| keys["quantization_config"].is_null()) {
            let own = source.json::<Value>("hf_quant_config.json")?.unwrap_or_default();
            if own["quantization"]["quant_algo"].is_string() {
                top["quantization_config"] = own["quantization"].clone();
            }
        }
        Self::from_json(&top).map_err(Error::in_file(path))
    }

    /// Like [`ModelSpec::load`], for a config in memory.
    pub fn from_json(top: &Value) -> Result<Self, String> {
        let config = Config::new(top);
        let name = top["model_type"].as_str().ok_or("model_type is missing")?;
        let Some(family) = find(name) else {
            let known: Vec<_> = FAMILIES.iter().flat_map(|family| family.model_types).copied().collect();
            return Err(format!(
                "model_type {name:?} is not supported; these are: {}. Or {BY_PLUGIN}",
                known.join(", ")
            ));
        };
        Ok((family.describe)(config)?.of_type(name))
    }

    /// Like [`ModelSpec::load`], for a target that need not be run: any config with a Llama's keys will do.
    pub fn load_for_drafter(source: &Source) -> Result<Self> {
        Self::load(source).or_else(|refusal| {
            let top: Value = read_json(&source.require("config.json")?)?;
            Self::from_sizes(Config::new(&top).text).map_err(|_| refusal)
        })
    }

    /// What a drafter needs to know of a target that a plugin runs, from sizes under the keys of a Llama's config.
    pub(crate) fn from_sizes(sizes: &Value) -> Result<Self, String> {
        let mut keys = sizes.as_object().cloned().ok_or("it must be an object")?;
        keys.retain(|key, _| !key.contains("expert") && !["quantization_config", "hidden_act"].contains(&key.as_str()));
        let mut spec = llama::describe(Config::new(&keys.into()))?;
        let cap = "final_logit_softcapping";
        spec.logits.cap = (!sizes[cap].is_null()).then(|| positive(sizes, cap, 1.0)).transpose()?;
        spec.logits.scale = positive(sizes, "logit_scale", 1.0)? / positive(sizes, "logits_scaling", 1.0)?;
        Ok(spec.of_type(sizes["model_type"].as_str().unwrap_or_default()))
    }

    /// Names it, and gives it the drafter of that family if there is one.
    pub(crate) fn of_type(mut self, model_type: &str) -> Self {
        find(model_type).iter().for_each(|family| (family.drafter)(&mut self.drafter));
        Self { model_type: model_type.into(), ..self }
    }
}
