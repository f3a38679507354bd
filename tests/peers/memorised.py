"""Tiny chat models that know the sample conversations by heart, so that every program decodes the same replies."""

from pathlib import Path
from typing import Any

import torch
import transformers

import ours
import references
import trained

REPLY_WORDS = 24
SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 5, "max_position_embeddings": 512}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
SCALED = {"rope_theta": 10000.0, "factor": 8.0, "original_max_position_embeddings": 64}
# llama.cpp always normalises the experts' weights, as the published models do.
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "norm_topk_prob": True}
LINEAR = {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
TARGETS: dict[str, tuple[str, dict[str, Any]]] = {
    # llama.cpp's DFlash2 needs this width.
    "qwen3": ("qwen3", {"hidden_size": 288}),
    "llama3": (
        "llama",
        {"rope_parameters": SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}},
    ),
    "yarn": ("qwen3", {"rope_parameters": SCALED | {"rope_type": "yarn"}}),
    "experts": ("qwen3_moe", EXPERTS),
    "hybrid": (
        "qwen3_5_text",
        LINEAR | {"num_hidden_layers": 8, "linear_key_head_dim": 128, "linear_value_head_dim": 128},
    ),
}


def chats() -> list[list[dict[str, str]]]:
    """The first turn of each sample, with a short reply."""
    rows = references.read_lines(ours.ROOT / "pipelines" / "data" / "sample.jsonl")
    turns = ([next(m for m in row["messages"] if m["role"] == role) for role in ("user", "assistant")] for row in rows)
    return [[m | {"content": " ".join(m["content"].split()[:REPLY_WORDS])} for m in turn] for turn in turns]


def target(folder: Path, kind: str) -> Path:
    """Trains and saves one of TARGETS, with its prompts as prompts.jsonl and its chats as chats.jsonl."""
    torch.manual_seed(0)
    tokenizer = trained.tokenizer_for([message["content"] for chat in chats() for message in chat])
    family, own = TARGETS[kind]
    tokens = {"vocab_size": len(tokenizer), "eos_token_id": 1, "bos_token_id": None}
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **SIZES | HEADS | tokens | own)
    )
    rows = [torch.tensor(ids) for ids in tokenizer.apply_chat_template(chats())["input_ids"]]
    labels = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, fused=True)
    batches = [batch for _ in range(30) for batch in labels[torch.randperm(len(labels))].split(8)]
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, 10, len(batches))
    for batch in batches:
        model(batch.clamp(min=0), labels=batch, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    ours.write_lines(folder / "prompts.jsonl", [{"messages": chat[:1]} for chat in chats()])
    ours.write_lines(folder / "chats.jsonl", [{"messages": chat} for chat in chats()])
    return folder


def drafter(output: Path, model: Path, settings: dict[str, Any]) -> Path:
    """One that is right about half the time, so that its rounds show any fault in how it is served."""
    usual = {"model": model, "data": model / "chats.jsonl", "device": "cpu", "steps": 80, "target.taps": [0, 2]}
    ours.train(output, usual | {"drafter.optimizer": "muon", "drafter.lr": 1e-2} | settings)
    return output / "drafter"
