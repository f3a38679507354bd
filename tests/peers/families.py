"""Tiny configs of the families with experts, latent attention or Gemma's layers."""

from pathlib import Path
from typing import Any

import torch

import tiny

QWEN = {"num_experts": 9, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
SHARED = QWEN | {"shared_expert_intermediate_size": 16}
SIGMOID = {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 16, "first_k_dense_replace": 1}
LATENT = SIGMOID | {
    "num_key_value_heads": 4,
    "q_lora_rank": 32,
    "kv_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 12,
    "v_head_dim": 8,
}
YARN = {"rope_type": "yarn", "rope_theta": 700.0, "factor": 4.0, "original_max_position_embeddings": 512}
GEMMA = {
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 9,
    "layer_types": ["sliding_attention", "full_attention"] * 3,
    "num_hidden_layers": 6,
    "final_logit_softcapping": 3.0,
    "tie_word_embeddings": False,
}
K_IS_V = GEMMA | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}

# By name: the model type and its settings.
FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "qwen3_moe": ("qwen3_moe", QWEN | {"head_dim": 16, "norm_topk_prob": True, "mlp_only_layers": [2]}),
    "qwen3_5_moe": ("qwen3_5_moe_text", SHARED),
    "qwen3_next": ("qwen3_next", SHARED),
    "gemma4 with experts": (
        "gemma4_text",
        K_IS_V
        | {"hidden_size_per_layer_input": 0, "enable_moe_block": True}
        | {"num_experts": 9, "top_k_experts": 3, "moe_intermediate_size": 32},
    ),
    "gemma4 small": (
        "gemma4_text",
        GEMMA
        | {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": 256}
        | {"num_kv_shared_layers": 3, "use_double_wide_mlp": True},
    ),
    "gemma4 dense": ("gemma4_unified_text", K_IS_V),
    "gpt_oss": (
        "gpt_oss",
        {"num_local_experts": 6, "num_experts_per_tok": 2, "head_dim": 16, "sliding_window": 9}
        | {"hidden_size": 64, "intermediate_size": 96, "rope_parameters": YARN | {"truncate": False}},
    ),
    "glm4_moe": ("glm4_moe", SIGMOID | {"head_dim": 16, "use_qk_norm": True, "attention_bias": True}),
    "deepseek_v3": (
        "deepseek_v3",
        LATENT | {"n_group": 4, "topk_group": 2, "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.8}},
    ),
    "glm4_moe_lite": ("glm4_moe_lite", LATENT | {"n_shared_experts": 2}),
    "glm_moe_dsa": ("glm_moe_dsa", LATENT | {"index_topk": 300, "index_head_dim": 16, "index_n_heads": 2}),
    "minimax_m2": (
        "minimax_m2",
        {"num_local_experts": 7, "num_experts_per_tok": 2, "head_dim": 16, "partial_rotary_factor": 0.5},
    ),
}


def target(folder: Path, name: str, dtype: torch.dtype = torch.float32, **changes: Any) -> Path:
    """Saves the tiny model of that name."""
    model_type, settings = FAMILIES[name]
    return tiny.target(folder, model_type, dtype, **settings | changes)
