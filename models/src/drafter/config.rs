//! The drafter's shape: its defaults for a target, and its `config.json` in z-lab's layout.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Architecture, Dflash2};
use crate::shape::{MOST_LAYERS, optional, required};
use crate::source::read_json;
use crate::target::{Family, TargetConfig};
use crate::{Error, Result, Rope, Shape, Source};

/// What a layer's slots see of the context.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum LayerType {
    /// All before the anchor, and the whole block.
    FullAttention,
    /// A window of it, and the block up to the slot itself.
    SlidingAttention,
}

/// The settings that a user may give in place of the defaults.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[allow(missing_docs)]
pub struct Overrides {
    pub architecture: Option<Architecture>,
    pub layers: Option<usize>,
    pub layer_types: Option<Vec<LayerType>>,
    pub sliding_window: Option<usize>,
    pub heads: Option<usize>,
    pub kv_heads: Option<usize>,
    pub head_dim: Option<usize>,
    pub intermediate_size: Option<usize>,
    pub mask_token_id: Option<u32>,
}

/// All that defines a drafter but its weights.
#[derive(Clone, Debug, PartialEq)]
pub struct DrafterConfig {
    /// The sizes.
    pub shape: Shape,
    /// Each layer's type.
    pub layer_types: Vec<LayerType>,
    /// The sliding layers' window; `None` if there are none.
    pub sliding_window: Option<usize>,
    /// If set, whether every layer's slots see only earlier slots, whatever its type.
    pub is_causal: Option<bool>,
    /// Slots in a block, the anchor included.
    pub block_size: usize,
    /// The target's layers whose outputs are the features.
    pub taps: Vec<usize>,
    /// How many layers the target has.
    pub target_layers: usize,
    /// The token in the slots after the anchor.
    pub mask_token: u32,
    /// The rotary base and scaling.
    pub rope: Rope,
    /// Set for DFlash2.
    pub dflash2: Option<Dflash2>,
}

/// The decay of the slots' weights that suits a block size.
pub fn default_gamma(block_size: usize) -> f64 {
    let size = block_size as f64;
    match block_size {
        ..=10 => size / 2.0,
        11..=16 => 5.0 + (size - 10.0) / 3.0,
        _ => 7.0 * size / 16.0,
    }
}

impl DrafterConfig {
    /// A new drafter for a target. `mask_token` stands unless the overrides name another.
    pub fn for_target(
        target: &TargetConfig,
        taps: &[usize],
        block_size: usize,
        mask_token: u32,
        given: &Overrides,
    ) -> Result<Self> {
        let hybrid = target.family == Family::Qwen35;
        let usual = if hybrid { Shape { heads: 32, kv_heads: 8, head_dim: 128, ..target.shape } } else { target.shape };
        let layers = given.layers.or(given.layer_types.as_ref().map(Vec::len)).unwrap_or(5);
        // A window without layer types would do nothing, so it asks for the hybrids' pattern too.
        let slides = |layer| (hybrid || given.sliding_window.is_some()) && layer + 1 < layers;
        let usual_type = |layer| if slides(layer) { LayerType::SlidingAttention } else { LayerType::FullAttention };
        let layer_types = given.layer_types.clone().unwrap_or_else(|| (0..layers).map(usual_type).collect());
        if layer_types.len() != layers {
            return Err(Error::Settings(format!("layer_types has {} entries for {layers} layers", layer_types.len())));
        }
        let config = Self {
            shape: Shape {
                heads: given.heads.unwrap_or(usual.heads),
                kv_heads: given.kv_heads.unwrap_or(usual.kv_heads),
                head_dim: given.head_dim.unwrap_or(usual.head_dim),
                intermediate: given.intermediate_size.unwrap_or(usual.intermediate),
                ..usual
            },
            sliding_window: layer_types
                .contains(&LayerType::SlidingAttention)
                .then(|| given.sliding_window.unwrap_or(2048)),
            layer_types,
            is_causal: None,
            block_size,
            taps: taps.into(),
            target_layers: target.layers.len(),
            mask_token: given.mask_token_id.unwrap_or(mask_token),
            rope: target.rope.for_drafter(),
            dflash2: None,
        };
        config.grown_to(given.architecture)
    }

    /// The same drafter, with DFlash2's parts if those are asked for and it has none.
    pub fn grown_to(mut self, architecture: Option<Architecture>) -> Result<Self> {
        self.dflash2 = self.dflash2.or((architecture == Some(Architecture::Dflash2)).then(Dflash2::default));
        self.check().map_err(Error::Settings).map(|()| self)
    }

    /// Which kind of drafter it is.
    pub fn architecture(&self) -> Architecture {
        if self.dflash2.is_some() { Architecture::Dflash2 } else { Architecture::Dflash }
    }

    /// The width of a token's taps.
    pub fn feature_width(&self) -> usize {
        self.taps.len() * self.shape.hidden
    }

    /// The overrides that would give this drafter.
    pub fn as_overrides(&self) -> Overrides {
        Overrides {
            architecture: Some(self.architecture()),
            layers: Some(self.layer_types.len()),
            layer_types: Some(self.layer_types.clone()),
            sliding_window: self.sliding_window,
            heads: Some(self.shape.heads),
            kv_heads: Some(self.shape.kv_heads),
            head_dim: Some(self.shape.head_dim),
            intermediate_size: Some(self.shape.intermediate),
            mask_token_id: Some(self.mask_token),
        }
    }

    fn check(&self) -> Result<(), String> {
        let Self { block_size, sliding_window, .. } = *self;
        if !(1..=MOST_LAYERS).contains(&self.layer_types.len()) || !(2..=32).contains(&block_size) {
            return Err(format!(
                "a drafter has 1 to {MOST_LAYERS} layers and blocks of 2 to 32, not {} and {block_size}",
                self.layer_types.len()
            ));
        }
        match sliding_window {
            Some(window) if window < block_size => {
                Err(format!("sliding_window {window} must be at least the block size {block_size}"))
            }
            _ => self.shape.check().and(self.dflash2.map_or(Ok(()), |sizes| sizes.check(self.shape))),
        }
    }

    /// Refuses a drafter that was made for another target, naming both sizes.
    pub fn check_fits(&self, target: &TargetConfig) -> Result<()> {
        let pairs = [
            ("hidden size", self.shape.hidden, target.shape.hidden),
            ("vocabulary", self.shape.vocabulary, target.shape.vocabulary),
            ("number of target layers", self.target_layers, target.layers.len()),
        ];
        match pairs.into_iter().find(|(_, ours, theirs)| ours != theirs) {
            Some((what, ours, theirs)) => {
                Err(Error::Settings(format!("the drafter's {what} is {ours}, but the target's is {theirs}")))
            }
            None => Ok(()),
        }
    }

    /// Reads the config of a drafter in z-lab's layout or in speculators'. Without a target to hold it against, it is
    /// good only for its taps and its block size.
    pub fn load(source: &Source, target: Option<&TargetConfig>) -> Result<Self> {
        let path = source.require("config.json")?;
        let (config, layers) = (read_json(&path)?, target.map_or(MOST_LAYERS, |target| target.layers.len()));
        let translated = super::layouts::from_speculators(&config, layers);
        let drafter = translated
            .and_then(|translated| Self::from_json(&translated.unwrap_or(config)))
            .map_err(Error::in_file(path))?;
        target
            .map_or(Ok(()), |target| drafter.check_fits(target).and_then(|()| target.check_taps(&drafter.taps)))
            .map(|()| drafter)
    }

    /// Reads a config in z-lab's layout.
    pub fn from_json(config: &Value) -> Result<Self, String> {
        let own = &config["dflash_config"];
        let Some(architecture) = Architecture::of(config).filter(|_| own.is_object()) else {
            return Err(format!(
                "it is no DFlashDraftModel or DFlash2DraftModel with a dflash_config; its architectures are {}",
                config["architectures"]
            ));
        };
        let changes_logits = [
            "input_embedding_scale",
            "output_multiplier",
            "final_logit_softcapping",
            "projector_type",
            "attention_bias",
        ];
        let is_neutral = |value: &Value| value.is_null() || *value == false || value.as_f64() == Some(1.0);
        if let Some(key) = changes_logits.iter().find(|&key| !is_neutral(&own[key]) || !is_neutral(&config[key])) {
            return Err(format!("{key} is not supported"));
        }
        let (shape, layers) = (Shape::from_config(config, Some(128))?, required(config, "num_hidden_layers")?);
        let layer_types = optional(config, "layer_types")?.unwrap_or(vec![LayerType::FullAttention; layers]);
        let slides = layer_types.contains(&LayerType::SlidingAttention);
        if layer_types.len() != layers || (slides && config["use_sliding_window"] != true) {
            return Err(format!("layer_types must have {layers} entries, and sliding layers need use_sliding_window"));
        }
        let drafter = Self {
            shape,
            layer_types,
            sliding_window: slides.then(|| required(config, "sliding_window")).transpose()?,
            is_causal: optional(config, "is_causal")?,
            block_size: required(own, "block_size").or_else(|_| required(config, "block_size"))?,
            taps: optional(own, "target_layer_ids")?.ok_or("dflash_config.target_layer_ids is missing")?,
            target_layers: required(config, "num_target_layers")?,
            mask_token: optional(own, "mask_token_id")?.ok_or("dflash_config.mask_token_id is missing")?,
            rope: Rope::from_config(config, shape.max_positions)?,
            dflash2: (architecture == Architecture::Dflash2).then(|| Dflash2::from_json(config)).transpose()?,
        };
        drafter.check().map(|()| drafter)
    }

    /// The `config.json` that vLLM, SGLang and z-lab's code all read alike. Keys are written even where readers have
    /// a default, since theirs are not the target's.
    pub fn to_json(&self, target: &TargetConfig) -> Value {
        let Shape { hidden, intermediate, heads, kv_heads, head_dim, vocabulary, max_positions, eps } = self.shape;
        let mut config = json!({
            "architectures": [self.architecture().class()],
            "model_type": "qwen3",
            "block_size": self.block_size,
            "num_target_layers": self.target_layers,
            "dflash_config": {"target_layer_ids": self.taps, "mask_token_id": self.mask_token},
            "num_hidden_layers": self.layer_types.len(),
            "layer_types": self.layer_types,
            "sliding_window": self.sliding_window,
            "use_sliding_window": self.sliding_window.is_some(),
            "max_window_layers": self.layer_types.len(),
            "hidden_size": hidden,
            "intermediate_size": intermediate,
            "num_attention_heads": heads,
            "num_key_value_heads": kv_heads,
            "head_dim": head_dim,
            "vocab_size": vocabulary,
            "max_position_embeddings": max_positions,
            // By way of text, so that 1e-6 does not become 9.99999997e-7.
            "rms_norm_eps": eps.to_string().parse::<f64>().ok(),
            "hidden_act": "silu",
            "attention_bias": false,
            "attention_dropout": 0.0,
            "tie_word_embeddings": false,
            "dtype": "bfloat16",
            "torch_dtype": "bfloat16",
            "bos_token_id": target.start_tokens.first(),
            "eos_token_id": target.end_tokens.first(),
        });
        for (key, value) in
            self.rope.to_config().into_iter().chain(self.is_causal.map(|causal| ("is_causal", causal.into())))
        {
            config[key] = value;
        }
        self.dflash2.iter().for_each(|sizes| sizes.write(&mut config));
        config
    }
}
