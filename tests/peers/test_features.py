"""Target features against transformers, in f32."""

import json

import pytest
import torch
from huggingface_hub import snapshot_download

import ours
import references
import tiny

LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "rope_theta": 700.0, "factor": 4.0, "original_max_position_embeddings": 512}
CASES = {
    "llama": ("llama", {"head_dim": 16, "rope_parameters": LLAMA3}),
    "llama with biases, tied": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "llama in f16, linear": ("llama", {"dtype": torch.float16, "rope_scaling": {"rope_type": "linear", "factor": 3.0}}),
    "mistral with a window": ("mistral", {"sliding_window": 17}),
    "mistral with some layers sliding": (
        "mistral",
        {"sliding_window": 17, "layer_types": ["sliding_attention", "full_attention"] * 2 + ["full_attention"]},
    ),
    "mistral without": ("mistral", {"sliding_window": None}),
    "qwen2 in bf16, sharded": ("qwen2", {"dtype": torch.bfloat16, "shard": "40KB"}),
    "qwen2, later layers slide": ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 2}),
    "qwen3": ("qwen3", {"head_dim": 32, "rope_parameters": {"rope_type": "default", "rope_theta": 321.0}}),
    "qwen3 with yarn": ("qwen3", {"head_dim": 32, "rope_parameters": YARN}),
    "qwen3_5 as text": ("qwen3_5_text", {}),
    "qwen3_5 as published": ("qwen3_5", {"shard": "200KB"}),
}


def worst_distance(folder, taps, rows):
    """Ours runs the rows packed together, and transformers each alone."""
    target = references.load_target(folder)
    expected = [references.features(target, torch.tensor([row["ids"]]), taps)[0] for row in rows]
    found = (
        ours.numbers(folder, taps, rows)["features"].view(-1, expected[0].shape[1]).split([len(e) for e in expected])
    )
    pairs = (
        zip(f.chunk(len(taps), 1), e.chunk(len(taps), 1), strict=True) for f, e in zip(found, expected, strict=True)
    )
    worst = max(ours.distance(*tap) for row in pairs for tap in row)
    print(f"worst row and tap: {worst:.1e}")
    return worst


@pytest.mark.parametrize("case", CASES)
def test_tiny_targets(case, tmp_path):
    model_type, settings = CASES[case]
    taps = [0, 3, 4] if model_type.startswith("qwen3_5") else [0, 2, 3]
    assert worst_distance(tiny.target(tmp_path, model_type, **settings), taps, tiny.rows([200, 1, 63, 64, 65])) < 1e-4


def test_the_rotary_keys_of_transformers_4(tmp_path):
    path = tiny.target(tmp_path, "qwen3", head_dim=32) / "config.json"
    config = json.loads(path.read_text())
    del config["rope_parameters"]
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    path.write_text(json.dumps(config | {"rope_theta": 900.0, "rope_scaling": scaling}))
    assert worst_distance(tmp_path, [1, 3], tiny.rows([150])) < 1e-4


def test_smollm2():
    folder = snapshot_download(references.SMOL, allow_patterns=["*.json", "*.safetensors"])
    chats = references.read_lines(ours.ROOT / "pipelines" / "data" / "sample.jsonl")[-3:]
    assert worst_distance(folder, [1, 14, 27], [{"ids": row["ids"]} for row in ours.tokens(folder, chats)]) < 1e-4
