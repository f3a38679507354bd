//! Gemma 4: norms on both sides of each sublayer, GELU, and wider heads in the layers that do not slide. Some have
//! experts beside the MLP, and the small ones have per-layer embeddings and later layers that borrow keys and values.

use dflash_kernels::ops::{Activation, Router};
use serde_json::{Value, json};

use super::{Biases, Config, Decoder, Family, mixture, qwen2};
use crate::keys::{flag, only, optional, positive, required, size};
use crate::layers::{
    AttentionSpec, FeedForwardSpec, KvSource, LayerSpec, LinearSpec, MixerSpec, MlpSpec, NormSpec, ParallelSpec,
    PerLayerEmbeddingSpec, PerLayerGateSpec, PostNormsSpec, RopeSpec,
};
use crate::spec::{DrafterDefaults, ModelSpec};
use crate::{Rope, Shape};

pub(super) const FAMILY: Family = Family {
    model_types: &["gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"],
    describe,
    drafter: |_| {},
};

const FULL: &str = "full_attention";
const SLIDING: &str = "sliding_attention";

/// What all layers are described from.
struct Gemma<'a> {
    decoder: Decoder,
    config: &'a Value,
    types: Vec<&'a str>,
    /// The layers from this one on borrow their keys and values.
    first_borrower: usize,
    /// The width of a layer's own embedding, if it has one.
    per_layer: Option<usize>,
    router: Option<Router>,
}

fn describe(config: Config<'_>) -> Result<ModelSpec, String> {
    let is_unified = config.top["model_type"].as_str().is_some_and(|name| name.contains("unified"));
    let text = &config.or_defaults(json!({
        "tie_word_embeddings": true, "global_head_dim": 512, "sliding_window": if is_unified { 1024 } else { 512 },
        "hidden_size_per_layer_input": if is_unified { 0 } else { 256 },
        "rope_parameters": {
            SLIDING: {"rope_theta": 1e4},
            FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        },
    }));
    let gemma = Gemma::read(Config { text, ..config })?;
    let decoder = &gemma.decoder;
    let mixers = (0..decoder.layers).map(|layer| gemma.attention(layer).map(MixerSpec::Attention));
    let mut spec = decoder.with_mixers(mixers.collect::<Result<_, _>>()?);
    spec.layers.iter_mut().enumerate().try_for_each(|(number, layer)| gemma.complete(number, layer))?;
    spec.embedding_scale = (spec.hidden as f32).sqrt();
    spec.rounds_embedding_scale = true;
    spec.per_layer_embedding = gemma.per_layer.map(|width| gemma.per_layer_embedding(width)).transpose()?;
    let cap = "final_logit_softcapping";
    spec.logits.cap = (!text[cap].is_null()).then(|| positive(text, cap, 1.0)).transpose()?;
    for key in [cap, "rope_parameters", "num_kv_shared_layers"] {
        spec.identity.insert(key.into(), text[key].clone());
    }
    spec.drafter = DrafterDefaults {
        shape: Shape { heads: 32, kv_heads: 8, head_dim: 128, intermediate: 2 * spec.hidden, ..decoder.shape },
        rope: Rope::from_config(&json!({"rope_theta": text["rope_parameters"][FULL]["rope_theta"]}), 0)?,
        sliding_window: Some(2048),
        taps: 6,
        mask_token: Some(4),
        ..spec.drafter
    };
    match gemma.router {
        Some(rule) => spec.routed_by(rule),
        None => Ok(spec),
    }
}

impl<'a> Gemma<'a> {
    fn read(config: Config<'a>) -> Result<Self, String> {
        let text = config.text;
        only(text, json!({"hidden_activation": "gelu_pytorch_tanh", "use_bidirectional_attention": "vision"}))?;
        let decoder = Decoder {
            biases: Biases::of_attention(config)?,
            qk_norm: true,
            ..Decoder::read_mixture(config, Some(256))?
        };
        let mut types =
            qwen2::layer_types(&decoder, config, |layer| Some(if layer % 6 == 5 { FULL } else { SLIDING }))?;
        // As transformers does.
        types[decoder.layers - 1] = FULL;
        let borrowers = optional(text, "num_kv_shared_layers")?.unwrap_or(0);
        let has_per_layer = text["hidden_size_per_layer_input"] != 0;
        let has_experts = flag(text, "enable_moe_block")?;
        Ok(Self {
            first_borrower: decoder.layers.saturating_sub(borrowers),
            per_layer: if has_per_layer { size(text, "hidden_size_per_layer_input")? } else { None },
            router: has_experts.then(|| mixture::router(text, "num_experts", "top_k_experts")).transpose()?,
            decoder,
            config: text,
            types,
        })
    }

    /// A layer's heads: as published, or as transformers saves them by layer.
    fn shape(&self, layer: usize) -> Result<Shape, String> {
        let published = json!({
            "head_dim": self.config["global_head_dim"],
            "num_key_value_heads": flag(self.config, "attention_k_eq_v")?.then(|| &self.config["num_global_key_value_heads"]),
        });
        let own = match self.config["per_layer_config"].as_object() {
            Some(saved) => saved.iter().find(|(number, _)| number.parse() == Ok(layer)).map(|(_, own)| own),
            None => (self.types[layer] == FULL).then_some(&published),
        };
        let own = own.unwrap_or(&Value::Null);
        let mut keys = own.as_object().into_iter().flat_map(|own| own.keys());
        if let Some(key) = keys.find(|key| published.get(key).is_none()) {
            return Err(format!("{key} in per_layer_config is not supported"));
        }
        let usual = self.decoder.shape;
        let head_dim = size(own, "head_dim")?.unwrap_or(usual.head_dim);
        let shape = Shape { head_dim, kv_heads: size(own, "num_key_value_heads")?.unwrap_or(usual.kv_heads), ..usual };
        shape.check().map(|()| shape)
    }

    /// `proportional` RoPE pairs the two halves of the whole head, and leaves all but the first pairs still.
    fn rope(&self, layer: usize, shape: Shape) -> Result<RopeSpec, String> {
        let keys = self.config["rope_parameters"][self.types[layer]].as_object();
        let mut keys = keys.cloned().ok_or_else(|| format!("rope_parameters has nothing for {}", self.types[layer]))?;
        let mut share = 1.0;
        if keys.get("rope_type").is_some_and(|kind| kind == "proportional") {
            share = positive(&keys.clone().into(), "partial_rotary_factor", 1.0)?.min(1.0);
            keys.insert("rope_type".into(), "linear".into());
            keys.entry("factor").or_insert(1.into());
        }
        let rope = Rope::from_config(&json!({"rope_parameters": keys}), shape.max_positions)?;
        let pairs = shape.head_dim / 2;
        Ok(RopeSpec { rope, dims: shape.head_dim, still_pairs: pairs - (share * pairs as f32) as usize })
    }

    fn attention(&self, layer: usize) -> Result<AttentionSpec, String> {
        let shape = self.shape(layer)?;
        let slides = qwen2::slides(self.types[layer])?;
        let window = slides.then(|| required(self.config, "sliding_window")).transpose()?;
        let own = Decoder { shape, rope: self.rope(layer, shape)?, ..self.decoder.clone() };
        let mut attention = AttentionSpec { scale: 1.0, value_norm: Some(shape.eps), ..own.attention(layer, window) };
        let (q_width, kv_width) = shape.attention_widths();
        let values = if !slides && flag(self.config, "attention_k_eq_v")? { "k_proj" } else { "v_proj" };
        let mut projections = &[("q_proj", q_width), ("k_proj", kv_width), (values, kv_width)][..];
        let lender = self.types[..self.first_borrower].iter().rposition(|name| *name == self.types[layer]);
        if layer >= self.first_borrower {
            let lender = lender.filter(|&lender| self.shape(lender) == Ok(shape));
            let fault = format!("num_kv_shared_layers leaves layer {layer} no earlier one like it to borrow from");
            attention.kv_source = KvSource::Borrowed(lender.ok_or(fault)?);
            attention.qk_norms[1] = None;
            projections = &projections[..1];
        } else if lender == Some(layer) && self.types[self.first_borrower..].contains(&self.types[layer]) {
            attention.kv_source = KvSource::Lent(layer);
        }
        attention.qkv =
            LinearSpec::merged(&format!("layers.{layer}.self_attn."), projections, shape.hidden, own.biases.qkv);
        Ok(attention)
    }

    /// Gives a layer all that follows its attention.
    fn complete(&self, number: usize, layer: &mut LayerSpec) -> Result<(), String> {
        let Shape { hidden, intermediate, .. } = self.decoder.shape;
        let prefix = &format!("layers.{number}.");
        let norm = |module: &str| self.decoder.norm(format!("{prefix}{module}"), hidden);
        let is_doubled = number >= self.first_borrower && flag(self.config, "use_double_wide_mlp")?;
        let mlp = self.decoder.mlp(&format!("{prefix}mlp."), intermediate * (1 + usize::from(is_doubled)));
        let mlp = MlpSpec { activation: Activation::GeGlu, ..mlp };
        layer.feed_forward_norm = norm("pre_feedforward_layernorm");
        layer.feed_forward = match self.router {
            None => FeedForwardSpec::Mlp(mlp),
            Some(rule) => {
                let mut experts = self.decoder.experts(prefix, rule, required(self.config, "moe_intermediate_size")?);
                let router_norm = NormSpec { name: format!("{prefix}router.scale"), ..norm("") };
                experts.activation = Activation::GeGlu;
                experts.router.weight = format!("{prefix}router.proj.weight");
                experts.router.expert_scales = Some(format!("{prefix}router.per_expert_scale"));
                experts.router.own_norm = Some((router_norm, (hidden as f32).sqrt().recip()));
                FeedForwardSpec::Parallel(Box::new(ParallelSpec {
                    mlp,
                    after_mlp: norm("post_feedforward_layernorm_1"),
                    before_experts: norm("pre_feedforward_layernorm_2"),
                    experts,
                    after_experts: norm("post_feedforward_layernorm_2"),
                }))
            }
        };
        // The two terms of a per-layer embedding are summed over the root of 2, which this projection takes in.
        let gate = |width| PerLayerGateSpec {
            layer: number,
            gate: LinearSpec::merged(prefix, &[("per_layer_input_gate", width)], hidden, false),
            output: LinearSpec {
                scale: 0.5f32.sqrt(),
                ..LinearSpec::merged(prefix, &[("per_layer_projection", hidden)], width, false)
            },
        };
        layer.post_norms = Some(PostNormsSpec {
            mixer: norm("post_attention_layernorm"),
            feed_forward: norm("post_feedforward_layernorm"),
            per_layer: self.per_layer.map(|width| (gate(width), norm("post_per_layer_input_norm"))),
            factor: format!("{prefix}layer_scalar"),
        });
        Ok(())
    }

    fn per_layer_embedding(&self, width: usize) -> Result<PerLayerEmbeddingSpec, String> {
        let Shape { hidden, vocabulary, .. } = self.decoder.shape;
        let rows = size(self.config, "vocab_size_per_layer_input")?.unwrap_or(262_144);
        if rows < vocabulary {
            return Err(format!("vocab_size_per_layer_input is {rows}, less than the vocabulary's {vocabulary}"));
        }
        let cols = self.decoder.layers * width;
        let projection = LinearSpec::merged("", &[("per_layer_model_projection", cols)], hidden, false);
        Ok(PerLayerEmbeddingSpec {
            table: "embed_tokens_per_layer.weight".into(),
            shape: (rows, cols),
            projection: LinearSpec { scale: (hidden as f32).sqrt().recip(), ..projection },
            norm: self.decoder.norm("per_layer_projection_norm".into(), width),
        })
    }
}
