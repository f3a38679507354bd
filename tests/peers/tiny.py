"""Small random targets, saved by transformers. Norms lie far from 1, so that a misplaced one shows."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file

Change = Callable[[dict[str, Any]], dict[str, Any]]

VOCABULARY = 211
SIZES = {
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 5,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-3,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
HYBRID = {
    "head_dim": 32,
    "num_hidden_layers": 6,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
}


@torch.no_grad()
def randomise(model: Any) -> Any:
    """Gives every parameter a value that matters. The gated delta layers' state decays slowly."""
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.uniform_(-6, -4)
        elif "norm" in name or name.endswith("scale"):
            parameter.uniform_(0.3, 2.0)
        elif "experts" in name and parameter.dim() == 3:
            parameter.normal_(std=parameter.shape[2] ** -0.5)
        else:
            parameter.normal_(std=0.5 if parameter.dim() != 2 else parameter.shape[1] ** -0.5)
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.2)
        elif name.endswith("correction_bias"):
            buffer.normal_(std=0.1)
    return model


def target(
    folder: Path, model_type: str, dtype: torch.dtype = torch.float32, shard: str = "1GB", **config: Any
) -> Path:
    """Saves a target of a family. `qwen3_5` is the published layout, with a vision tower."""
    torch.manual_seed(0)
    settings = SIZES | (HYBRID if model_type.startswith(("qwen3_5", "qwen3_next")) else {}) | config
    if model_type == "qwen3_5":
        vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 48}
        whole = transformers.Qwen3_5Config(text_config=settings, vision_config=vision)
        model = transformers.Qwen3_5ForConditionalGeneration(whole)
    else:
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(model_type, **settings))
    randomise(model).to(dtype).save_pretrained(folder, max_shard_size=shard)
    return folder


def rows(lengths: list[int], vocabulary: int = VOCABULARY) -> list[dict[str, Any]]:
    """Rows of random tokens."""
    generator = torch.Generator().manual_seed(1)
    return [{"ids": torch.randint(3, vocabulary, (length,), generator=generator).tolist()} for length in lengths]


def rewrite(folder: Path, config: Change | None = None, tensors: Change | None = None) -> None:
    """Puts a saved model's config and tensors through functions."""
    if config:
        (folder / "config.json").write_text(json.dumps(config(json.loads((folder / "config.json").read_text()))))
    if tensors:
        changed = tensors(load_file(folder / "model.safetensors"))
        save_file({name: tensor.contiguous().clone() for name, tensor in changed.items()}, folder / "new.safetensors")
        (folder / "new.safetensors").rename(folder / "model.safetensors")
