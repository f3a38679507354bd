//! A drafter as llama.cpp reads it.

mod format;

use std::io::{self, Write};

use format::{Entry, Header};
use serde_json::Value;

use crate::chat::Chat;
use crate::drafter::{DrafterSpec, LayerType};
use crate::layers::rope_keys;
use crate::{Checkpoint, Error, Result, Rope, Source};

/// A tensor's name here and there, without `.weight` and without its layer.
const NAMES: [(&str, &str); 25] = [
    ("fc", "fc"),
    ("hidden_norm", "enc.output_norm"),
    ("norm", "output_norm"),
    ("input_layernorm", "attn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
    ("attention_conv.base_kernel", "attn_conv_base"),
    ("attention_conv.kernel_projection", "attn_conv_proj"),
    ("mlp_conv.base_kernel", "ffn_conv_base"),
    ("mlp_conv.kernel_projection", "ffn_conv_proj"),
    ("candidate_selector.hidden_projection", "selector_hidden"),
    ("candidate_selector.predecessor_codebook", "selector_predecessor"),
    ("candidate_selector.successor_codebook", "selector_successor"),
    ("markov_head.markov_w1", "markov_w1"),
    ("markov_head.markov_w2", "markov_w2"),
    ("confidence_head.proj", "conf_proj"),
    ("confidence_head.proj.bias", "conf_proj.bias"),
];

type Keys = Vec<(&'static str, Entry)>;

fn renamed(name: &str) -> Option<String> {
    let layered = name.strip_prefix("layers.").and_then(|rest| rest.split_once('.'));
    let (prefix, own) = layered.map_or((String::new(), name), |(layer, own)| (format!("blk.{layer}."), own));
    let (_, theirs) = NAMES.iter().find(|(ours, _)| *ours == own.trim_end_matches(".weight"))?;
    Some(format!(
        "{prefix}{theirs}{}",
        if theirs.ends_with("_base") || theirs.ends_with(".bias") { "" } else { ".weight" }
    ))
}

fn size(number: usize) -> Entry {
    Entry::U32(number as u32)
}

fn sizes(spec: &DrafterSpec) -> Vec<(String, Entry)> {
    let shape = spec.shape;
    let mut keys = vec![
        ("block_count", size(spec.layer_types.len())),
        ("context_length", size(shape.max_positions)),
        ("embedding_length", size(shape.hidden)),
        ("feed_forward_length", size(shape.intermediate)),
        ("attention.head_count", size(shape.heads)),
        ("attention.head_count_kv", size(shape.kv_heads)),
        ("attention.key_length", size(shape.head_dim)),
        ("attention.value_length", size(shape.head_dim)),
        ("attention.layer_norm_rms_epsilon", Entry::F32(shape.eps)),
        ("rope.freq_base", Entry::F32(spec.rope.base as f32)),
        ("block_size", size(spec.block_size)),
        // It counts the embedding as the first hidden state.
        ("target_layers", Entry::List(spec.taps.iter().map(|&tap| Entry::I32(tap as i32 + 1)).collect())),
    ];
    let slides = || spec.layer_types.iter().map(|layer| *layer == LayerType::SlidingAttention);
    if let Some(window) = spec.sliding_window {
        keys.push(("attention.sliding_window", size(window)));
        keys.push(("attention.sliding_window_pattern", Entry::List(slides().map(Entry::Bool).collect())));
    }
    // One flag serves all layers. Where they are mixed, it is that of the full ones.
    keys.push(("attention.causal", Entry::Bool(spec.is_causal.unwrap_or(slides().all(|is| is)))));
    let entry = |value: Value| value.as_bool().map_or(size(value.as_u64().unwrap_or_default() as usize), Entry::Bool);
    let own = spec.architecture.gguf_keys().into_iter().map(|(key, value)| (key, entry(value)));
    keys.into_iter().map(|(key, entry)| (key.to_owned(), entry)).chain(own).collect()
}

/// The keys of a scaled RoPE, and what each frequency is divided by where no key can say that.
fn rope(spec: &DrafterSpec, target: &Value) -> Result<(Keys, Option<Vec<f32>>)> {
    let [.., (_, scaling)] = spec.rope.to_config();
    let number = |key: &str| scaling[key].as_f64().map(|number| number as f32);
    let head_dim = spec.shape.head_dim;
    let mut keys = Vec::new();
    let mut divisors = None;
    if scaling["rope_type"] == "yarn" {
        let factor = number("factor").unwrap_or(1.0);
        keys.extend([
            ("rope.scaling.type", Entry::Text("yarn".into())),
            ("rope.scaling.factor", Entry::F32(factor)),
            (
                "rope.scaling.original_context_length",
                size(number("original_max_position_embeddings").unwrap_or_default() as usize),
            ),
            // It multiplies the usual gain.
            ("rope.scaling.attn_factor", Entry::F32(spec.rope.scale() / (1.0 + 0.1 * factor.max(1.0).ln()))),
        ]);
        let betas = [("rope.scaling.yarn_beta_fast", "beta_fast"), ("rope.scaling.yarn_beta_slow", "beta_slow")];
        keys.extend(betas.into_iter().filter_map(|(theirs, ours)| Some((theirs, Entry::F32(number(ours)?)))));
        keys.extend(scaling["truncate"].as_bool().map(|is| ("rope.scaling.yarn_truncate", Entry::Bool(is))));
    } else if !scaling.is_null() {
        let plain = Rope::unscaled(spec.rope.base).frequencies(head_dim);
        divisors =
            Some(plain.iter().zip(spec.rope.frequencies(head_dim)).map(|(plain, scaled)| plain / scaled).collect());
    }
    // The positions of such a target come in four parts, of which a drafter takes the first.
    if rope_keys(target.get("text_config").unwrap_or(target)).contains_key("mrope_section") {
        if divisors.is_some() {
            return Err(Error::Settings(
                "llama.cpp cannot scale a drafter's RoPE this way for a target with M-RoPE".into(),
            ));
        }
        keys.push(("rope.dimension_sections", Entry::List([head_dim as i32 / 2, 0, 0, 0].map(Entry::I32).into())));
    }
    Ok((keys, divisors))
}

/// llama.cpp takes a drafter's mask token only from a vocabulary, and never splits text with that. This is the plainest
/// kind, in which each token must have a text of its own.
fn vocabulary(spec: &DrafterSpec, chat: Option<&Chat>) -> [(&'static str, Entry); 3] {
    let text = |id| chat.and_then(|chat| chat.token(id)).unwrap_or_else(|| format!("[unused {id}]"));
    [
        ("model", Entry::Text("llama".into())),
        ("tokens", Entry::List((0..spec.shape.vocabulary as u32).map(|id| Entry::Text(text(id))).collect())),
        ("mask_token_id", Entry::U32(spec.mask_token)),
    ]
}

/// Writes the drafter that `spec` describes and `drafter` holds, for a target with this tokenizer. Its matrices are
/// bf16 unless they are wanted `in_f32`.
pub fn write_gguf(
    spec: &DrafterSpec,
    drafter: &Source,
    target: &Source,
    chat: Option<&Chat>,
    in_f32: bool,
    out: &mut dyn Write,
) -> io::Result<()> {
    let config = target.json("config.json").map_err(io::Error::other)?.unwrap_or_default();
    let (rope_keys, divisors) = rope(spec, &config).map_err(io::Error::other)?;
    let own = sizes(spec).into_iter().chain(rope_keys.into_iter().map(|(key, entry)| (key.into(), entry)));
    let mut metadata = vec![("general.architecture".to_owned(), Entry::Text("dflash".into()))];
    metadata.extend(own.map(|(key, entry)| (format!("dflash.{key}"), entry)));
    metadata.extend(vocabulary(spec, chat).map(|(key, entry)| (format!("tokenizer.ggml.{key}"), entry)));
    let ours = spec.tensors();
    let header = |(name, shape): &(String, Vec<usize>)| {
        let name = renamed(name).ok_or_else(|| io::Error::other(format!("llama.cpp has no tensor like {name}")))?;
        Ok(Header { name, shape: shape.clone(), is_bf16: shape.len() == 2 && !in_f32 })
    };
    let mut headers = ours.iter().map(header).collect::<io::Result<Vec<_>>>()?;
    headers.extend(divisors.as_ref().map(|divisors| Header {
        name: "rope_freqs.weight".into(),
        shape: vec![divisors.len()],
        is_bf16: false,
    }));
    let weights = Checkpoint::open(drafter).map_err(io::Error::other)?;
    format::write(out, &metadata, &headers, |number| match ours.get(number) {
        Some((name, shape)) => weights.read(name, shape).map_err(io::Error::other),
        None => Ok(divisors.clone().unwrap_or_default()),
    })
}
