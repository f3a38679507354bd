//! A target's `config.json`.

use serde::Deserialize;
use serde_json::Value;

use crate::rope::rotary_keys;
use crate::shape::{MOST_LAYERS, Shape, optional, required, size, token_ids};
use crate::source::read_json;
use crate::{Error, Result, Rope, Source};

/// The architectures that can be a target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    /// `llama`.
    Llama,
    /// `mistral`.
    Mistral,
    /// `qwen2`.
    Qwen2,
    /// `qwen3`.
    Qwen3,
    /// `qwen3_5` and `qwen3_5_text`: Qwen3.5 and Qwen3.6.
    Qwen35,
    /// Any other, which only a plugin can run.
    Other,
}

const FAMILIES: [(&str, Family); 6] = [
    ("llama", Family::Llama),
    ("mistral", Family::Mistral),
    ("qwen2", Family::Qwen2),
    ("qwen3", Family::Qwen3),
    ("qwen3_5", Family::Qwen35),
    ("qwen3_5_text", Family::Qwen35),
];

const BY_PLUGIN: &str = "run it through transformers, as pipelines/transformers-target.yaml does";

/// How a layer mixes its tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mixer {
    /// Causal attention, over all earlier tokens or a window of them.
    Attention(Option<usize>),
    /// The gated delta rule.
    Delta(DeltaShape),
}

/// The heads of a gated delta layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub struct DeltaShape {
    /// Query heads, and key heads as many.
    #[serde(rename = "linear_num_key_heads")]
    pub key_heads: usize,
    /// Dimensions in each.
    #[serde(rename = "linear_key_head_dim")]
    pub key_dim: usize,
    /// Value heads.
    #[serde(rename = "linear_num_value_heads")]
    pub value_heads: usize,
    /// Dimensions in each.
    #[serde(rename = "linear_value_head_dim")]
    pub value_dim: usize,
}

/// All that running a target takes from its config.
#[derive(Clone, Debug)]
pub struct TargetConfig {
    /// The architecture.
    pub family: Family,
    /// The sizes.
    pub shape: Shape,
    /// Each layer's mixer.
    pub layers: Vec<Mixer>,
    /// The rotary base and scaling.
    pub rope: Rope,
    /// How many of a head's dimensions turn.
    pub rotary_dims: usize,
    /// Whether the head is the embedding.
    pub tied: bool,
    /// Biases on the q, k and v projections.
    pub qkv_bias: bool,
    /// A bias on attention's output projection.
    pub output_bias: bool,
    /// Biases in the MLP.
    pub mlp_bias: bool,
    /// The rows and columns that share a scale, in a checkpoint stored as FP8 blocks.
    pub scale_block: Option<[usize; 2]>,
    /// The start token, if the config names one.
    pub start_tokens: Vec<u32>,
    /// The end tokens.
    pub end_tokens: Vec<u32>,
    /// The padding token.
    pub padding_tokens: Vec<u32>,
}

impl TargetConfig {
    /// Reads a model's config. Architectures and quantisations that cannot be run are refused here, by name.
    pub fn load(source: &Source) -> Result<Self> {
        let path = source.require("config.json")?;
        Self::from_json(&read_json(&path)?).map_err(Error::in_file(path))
    }

    /// Like [`TargetConfig::load`], for a config in memory.
    pub fn from_json(top: &Value) -> Result<Self, String> {
        let config = if top["text_config"].is_object() { &top["text_config"] } else { top };
        let family = family(top, config)?;
        let usual_head_dim =
            [(Family::Qwen3, 128), (Family::Qwen35, 256)].into_iter().find(|(other, _)| *other == family);
        let shape = Shape::from_config(config, usual_head_dim.map(|(_, size)| size))?;
        let share = if family == Family::Qwen35 {
            rotary_keys(config).get("partial_rotary_factor").map_or(Some(0.25), Value::as_f64)
        } else {
            Some(1.0)
        };
        let rotary_dims = share.map(|share| (shape.head_dim as f64 * share) as usize);
        let flag = |key| optional::<bool>(config, key).map(Option::unwrap_or_default);
        let attention_bias = flag("attention_bias")? && !matches!(family, Family::Mistral | Family::Qwen2);
        if family == Family::Qwen35 && (attention_bias || config["attn_output_gate"] == false) {
            return Err("a Qwen3.5 model with attention_bias, or without attn_output_gate, is not supported".into());
        }
        Ok(Self {
            family,
            shape,
            layers: layers(config, family)?,
            rope: Rope::from_config(config, shape.max_positions)?,
            rotary_dims: (rotary_dims.filter(|dims| (2..=shape.head_dim).contains(dims) && dims % 2 == 0))
                .ok_or("partial_rotary_factor must leave an even number of a head's dimensions")?,
            tied: optional(top, "tie_word_embeddings")?.unwrap_or(flag("tie_word_embeddings")?),
            qkv_bias: attention_bias || family == Family::Qwen2,
            output_bias: attention_bias,
            mlp_bias: flag("mlp_bias")? && family == Family::Llama,
            scale_block: scale_block(top, config)?,
            start_tokens: token_ids(config, "bos_token_id"),
            end_tokens: token_ids(config, "eos_token_id"),
            padding_tokens: token_ids(config, "pad_token_id"),
        })
    }

    /// Like [`TargetConfig::load`], for a target that need not be run: any config with a Llama's keys will do.
    pub fn load_for_drafter(source: &Source) -> Result<Self> {
        Self::load(source).or_else(|refusal| {
            let top: Value = read_json(&source.require("config.json")?)?;
            Self::from_sizes(if top["text_config"].is_object() { &top["text_config"] } else { &top })
                .map_err(|_| refusal)
        })
    }

    /// What a drafter needs to know of a target that a plugin runs, from sizes under the keys of a Llama's config.
    pub fn from_sizes(sizes: &Value) -> Result<Self, String> {
        let mut config = sizes.as_object().cloned().ok_or("it must be an object")?;
        config
            .retain(|key, _| !key.contains("expert") && !["quantization_config", "hidden_act"].contains(&key.as_str()));
        config.insert("model_type".into(), "llama".into());
        let family = FAMILIES.iter().find(|(name, _)| sizes["model_type"] == *name).map(|(_, family)| *family);
        Ok(Self { family: family.unwrap_or(Family::Other), ..Self::from_json(&config.into())? })
    }

    /// The taps to use when none are given: up to five, spread from layer 1 to the third last.
    pub fn default_taps(&self) -> Vec<usize> {
        let layers = self.layers.len();
        match layers.saturating_sub(3).min(5) {
            0 | 1 => vec![(layers / 2).min(layers.saturating_sub(2))],
            count => (0..count)
                .map(|j| (1.0 + (j * (layers - 4)) as f64 / (count - 1) as f64).round_ties_even() as usize)
                .collect(),
        }
    }

    /// Refuses taps that do not ascend, or that reach the last layer.
    pub fn check_taps(&self, taps: &[usize]) -> Result<()> {
        let layers = self.layers.len();
        if taps.is_empty() || !taps.is_sorted_by(|a, b| a < b) {
            return Err(Error::Settings(format!("taps {taps:?} must name at least one layer, in ascending order")));
        }
        match taps.iter().find(|&&tap| tap >= layers - 1) {
            Some(tap) => Err(Error::Settings(format!(
                "tap {tap} is not possible: the model has {layers} layers, counted from 0, and the last is never \
                 tapped. Its default taps are {:?}",
                self.default_taps()
            ))),
            None => Ok(()),
        }
    }
}

fn family(top: &Value, config: &Value) -> Result<Family, String> {
    let name = top["model_type"].as_str().ok_or("model_type is missing")?;
    if let Some(experts) = ["num_experts", "num_local_experts", "n_routed_experts"]
        .iter()
        .find_map(|key| config[key].as_u64().filter(|&n| n > 0))
    {
        return Err(format!(
            "model_type {name:?} is a mixture of {experts} experts, which is not supported; {BY_PLUGIN}"
        ));
    }
    let known = FAMILIES.iter().find(|(other, _)| *other == name).map(|(_, family)| *family);
    known.ok_or_else(|| {
        format!(
            "model_type {name:?} is not supported; these are: {}. Or {BY_PLUGIN}",
            FAMILIES.map(|(name, _)| name).join(", ")
        )
    })
}

/// Refuses every quantisation but FP8 weights with scales, which are widened as they load.
fn scale_block(top: &Value, config: &Value) -> Result<Option<[usize; 2]>, String> {
    let Some(keys) =
        [top, config].map(|config| &config["quantization_config"]).into_iter().find(|keys| !keys.is_null())
    else {
        return Ok(None);
    };
    let method: Vec<_> = ["quant_method", "quant_algo", "format"].iter().filter_map(|key| keys[key].as_str()).collect();
    if !matches!(method[..], ["fp8" | "fbgemm_fp8"] | ["compressed-tensors", "float-quantized"]) {
        return Err(format!(
            "the checkpoint is quantised ({}), which is not supported; use it in bf16 or FP8",
            method.join(", ")
        ));
    }
    let group = keys["config_groups"].as_object().and_then(|groups| groups.values().next()).unwrap_or(&Value::Null);
    let block: Option<[std::num::NonZeroUsize; 2]> =
        optional(keys, "weight_block_size")?.or(optional(&group["weights"], "block_structure")?);
    Ok(block.map(|block| block.map(usize::from)))
}

fn layers(config: &Value, family: Family) -> Result<Vec<Mixer>, String> {
    let count = required(config, "num_hidden_layers")?;
    if !(2..=MOST_LAYERS).contains(&count) {
        return Err(format!("num_hidden_layers is {count}, outside 2 to {MOST_LAYERS}"));
    }
    // Left out is not null: transformers then assumes a window.
    let window = || {
        config.get("sliding_window").map_or(Ok(Some(4096)), |_| {
            optional::<std::num::NonZeroUsize>(config, "sliding_window").map(|w| w.map(usize::from))
        })
    };
    let window = match family {
        Family::Llama => return Ok(vec![Mixer::Attention(None); count]),
        Family::Mistral => return Ok(vec![Mixer::Attention(window()?); count]),
        _ if config["use_sliding_window"] == true => window()?,
        _ => None,
    };
    let (interval, first_sliding) =
        (size(config, "full_attention_interval")?.unwrap_or(4), optional(config, "max_window_layers")?.unwrap_or(28));
    let implied = |layer: usize| match family {
        Family::Qwen35 if !(layer + 1).is_multiple_of(interval) => "linear_attention",
        _ if window.is_some() && layer >= first_sliding => "sliding_attention",
        _ => "full_attention",
    };
    let types: Vec<&str> = optional(config, "layer_types")?.unwrap_or_else(|| (0..count).map(implied).collect());
    if types.len() != count {
        return Err(format!("layer_types has {} entries for {count} layers", types.len()));
    }
    let mixer = |name| match name {
        "full_attention" => Ok(Mixer::Attention(None)),
        "sliding_attention" => Ok(Mixer::Attention(window)),
        "linear_attention" if family == Family::Qwen35 => delta_shape(config).map(Mixer::Delta),
        other => Err(format!("the layer type {other:?} is not supported")),
    };
    types.into_iter().map(mixer).collect()
}

fn delta_shape(config: &Value) -> Result<DeltaShape, String> {
    let shape = DeltaShape::deserialize(config).map_err(|error| error.to_string())?;
    let sizes = [shape.key_heads, shape.key_dim, shape.value_heads, shape.value_dim];
    if sizes.iter().any(|size| !(1..=1024).contains(size)) || !shape.value_heads.is_multiple_of(shape.key_heads) {
        return Err(format!("the gated delta layers' heads do not fit together: {shape:?}"));
    }
    match (size(config, "linear_conv_kernel_dim")?, config["output_gate_type"].as_str()) {
        (None | Some(4), None | Some("swish" | "silu")) => Ok(shape),
        _ => Err("only linear_conv_kernel_dim 4 and output_gate_type swish are supported".into()),
    }
}
