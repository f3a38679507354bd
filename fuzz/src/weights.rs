//! A checkpoint with one matrix in any format, which JSON describes; or else the bytes of a safetensors file.

use std::sync::LazyLock;

use dflash_kernels::{Device, DeviceId, DeviceOptions, Devices};
use dflash_models::decode::{Decoder, DecoderConfig, Request};
use dflash_models::target::TargetModel;
use dflash_models::{Precision, Source};
use safetensors::tensor::{Dtype, TensorView};
use serde_json::{Value, json};

use crate::{Parser, config, folder, lines};

pub(crate) const PARSER: Parser = Parser { name: "weights", seeds, accepts };
const LARGEST_TENSOR: usize = 1 << 16;
const MATRICES: [&str; 6] =
    ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.o_proj", "mlp.gate_proj", "mlp.up_proj"];

static CPU: LazyLock<Device> =
    LazyLock::new(|| Devices::with_options(DeviceOptions::default()).open(DeviceId::Cpu(0)).expect("there is a CPU"));

fn seeds() -> Vec<Vec<u8>> {
    let packed = |format: &str| {
        let weights = json!({"num_bits": 4, "type": "int", "group_size": 16});
        json!({"quant_method": "compressed-tensors", "format": format, "ignore": ["re:.*attn.*"], "config_groups": {"a": {"targets": ["Linear"], "weights": weights}}})
    };
    let described = [
        (Value::Null, json!({"weight": ["BF16", [32, 32]], "pre_quant_scale": ["F16", [32]]})),
        (
            json!({"quant_method": "fp8", "weight_block_size": [16, 16]}),
            json!({"weight": ["F8_E4M3", [32, 32]], "weight_scale_inv": ["F32", [2, 2]]}),
        ),
        (
            json!({"quant_algo": "NVFP4", "exclude_modules": ["*attn*"]}),
            json!({"weight": ["U8", [32, 16]], "weight_scale": ["F8_E4M3", [32, 2]], "weight_scale_2": ["F32", []]}),
        ),
        (
            packed("nvfp4-pack-quantized"),
            json!({"weight_packed": ["U8", [32, 16]], "weight_scale": ["U8", [32, 1]], "weight_global_scale": ["F32", [1]]}),
        ),
        (
            packed("pack-quantized"),
            json!({"weight_packed": ["I32", [32, 4]], "weight_scale": ["BF16", [32, 2]], "weight_zero_point": ["I32", [4, 2]], "weight_g_idx": ["I32", [32]]}),
        ),
        (
            packed("int-quantized"),
            json!({"weight": ["I8", [32, 32]], "weight_scale": ["F32", [32, 1]], "weight_zero_point": ["I8", [32, 1]]}),
        ),
        (
            json!({"quant_method": "awq", "bits": 4, "group_size": 16}),
            json!({"qweight": ["I32", [32, 4]], "qzeros": ["I32", [2, 4]], "scales": ["F16", [2, 32]]}),
        ),
        (
            json!({"quant_method": "gptq", "bits": 4, "group_size": 16, "desc_act": true}),
            json!({"qweight": ["I32", [4, 32]], "qzeros": ["I32", [2, 4]], "scales": ["F16", [2, 32]], "g_idx": ["I32", [32]]}),
        ),
    ];
    let seed = |(keys, tensors): (Value, Value)| {
        let is_4bit = ["U8", "I32"].iter().any(|dtype| tensors.to_string().contains(dtype));
        json!({"quantization": keys, "tensors": tensors, "bytes": [1, 0, 0, 0], "keep": is_4bit})
    };
    let mut seeds = lines(described.map(seed));
    seeds.extend(file(&json!({"tensors": {"weight": ["F32", [32, 32]]}})));
    seeds
}

/// All other tensors are sound.
fn file(described: &Value) -> Option<Vec<u8>> {
    let plain = |name: String, shape: &[usize]| (format!("model.{name}.weight"), Dtype::BF16, shape.to_vec());
    let mut tensors = vec![plain("embed_tokens".into(), &[8, 32]), plain("norm".into(), &[32])];
    for layer in 0..2 {
        tensors
            .extend(["input", "post_attention"].map(|name| plain(format!("layers.{layer}.{name}_layernorm"), &[32])));
        tensors.extend(MATRICES.map(|name| plain(format!("layers.{layer}.{name}"), &[32, 32])));
    }
    tensors.push(plain("layers.1.mlp.down_proj".into(), &[32, 32]));
    for (name, header) in described["tensors"].as_object()? {
        let (dtype, shape) = serde_json::from_value(header.clone()).ok()?;
        tensors.push((format!("model.layers.0.mlp.down_proj.{name}"), dtype, shape));
    }
    let pattern: Vec<u8> = serde_json::from_value(described["bytes"].clone()).unwrap_or(vec![0]);
    let bytes: Vec<_> = pattern.into_iter().cycle().take(LARGEST_TENSOR).collect();
    let views = tensors.into_iter().map(|(name, dtype, shape)| {
        let bits = shape.iter().try_fold(dtype.bitsize(), |bits, &size| bits.checked_mul(size))?;
        Some((name, TensorView::new(dtype, shape, bytes.get(..bits / 8)?).ok()?))
    });
    safetensors::serialize(views.collect::<Option<Vec<_>>>()?, None).ok()
}

/// Decodes a token, which reads every weight.
fn decode(source: Source, keep_4bit: bool) -> dflash_models::Result<()> {
    let mut config = DecoderConfig::new(TargetModel::open(source, None)?.into(), Precision::Native, 4, Vec::new());
    config.keep_4bit = Some(keep_4bit);
    config.shrink_to(&CPU, 1)?;
    let stream = CPU.stream()?;
    let mut decoder = Decoder::load(&config, 1 << 20, &stream)?;
    decoder.submit(Request { prompt: vec![1], most: 1, seed: 0, tag: () })?;
    let answers = decoder.advance(&stream)?;
    assert!(answers[0].reply[0] < 8);
    Ok(())
}

fn accepts(input: &[u8]) -> bool {
    let described: Value = serde_json::from_slice(input).unwrap_or_default();
    let mut config = config();
    config["quantization_config"] = described["quantization"].clone();
    let weights = file(&described).unwrap_or_else(|| input.into());
    let (_folder, source) = folder(&[("config.json", config.to_string().as_bytes()), ("model.safetensors", &weights)]);
    decode(source, described["keep"] == true).is_ok()
}
