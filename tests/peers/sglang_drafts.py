"""Decodes with SGLang's drafter classes on a CPU, where its server does not: the attention and the loop are ours.

It takes a target, an export and a number of rows, and prints each row's reply and rounds.
"""

import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file
from sglang.srt import distributed, runtime_context
from sglang.srt.layers.radix_attention import AttentionType
from sglang.srt.models import dflash, dspark, lilicorr

MOST_TOKENS = 256


class Attention(torch.nn.Module):
    """A block's attention over the context and itself, as the layer's own settings describe it."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.window: int = layer.sliding_window_size
        self.is_causal: bool = layer.attn_type == AttentionType.DECODER
        self.head_dim: int = layer.head_dim
        self.context: list[torch.Tensor] = []

    def forward(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, _: None) -> torch.Tensor:
        k, v = (torch.cat(parts) for parts in zip(self.context, (k, v), strict=True))
        behind = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
        mask = ((behind >= 0) | (not self.is_causal)) & ((behind <= self.window) | (self.window < 0))
        heads = [x.reshape(len(x), -1, self.head_dim).transpose(0, 1) for x in (q, k, v)]
        out = torch.nn.functional.scaled_dot_product_attention(*heads, attn_mask=mask, enable_gqa=True)
        return out.transpose(0, 1).flatten(1)


def load(export: Path) -> Any:
    config = transformers.AutoConfig.from_pretrained(export)
    (name,) = config.architectures
    drafter = getattr({"Qwen3DSparkModel": dspark, "LiLiCorrDraftModel": lilicorr}.get(name, dflash), name)(config)
    for parameter in drafter.parameters():
        parameter.data.fill_(torch.nan)
    stored = load_file(export / "model.safetensors")
    drafter.load_weights((name, tensor.float()) for name, tensor in stored.items())
    assert sum(p.numel() for p in drafter.parameters()) == sum(t.numel() for t in stored.values()), "a tensor is unused"
    assert all(parameter.isfinite().all() for parameter in drafter.parameters()), "a parameter was not filled"
    for layer in drafter.layers:
        layer.self_attn.attn = Attention(layer.self_attn)
    return drafter


def by_markov_head(drafter: Any, logits: torch.Tensor, anchor: torch.Tensor) -> list[int]:
    tokens = [anchor[None]]
    for row in logits:
        bias, _ = drafter.markov_head.step_bias(tokens[-1], hidden_states=None, state=None)
        tokens.append((row + bias).argmax(-1))
    return [int(token) for token in tokens[1:]]


def draft(drafter: Any, target: Any, features: torch.Tensor, anchor: torch.Tensor) -> list[int]:
    """The tokens that it expects after the anchor, which follows those features."""
    context = drafter.project_target_hidden(features)
    for layer in drafter.layers:
        k, v = layer.self_attn.kv_proj_only(context)
        k = layer.self_attn.apply_k_rope(torch.arange(len(context)), layer.self_attn.apply_k_norm(k.contiguous()))
        layer.self_attn.attn.context = [k, v]
    block = torch.tensor([int(anchor)] + [drafter.draft_config.mask_token_id] * (drafter.block_size - 1))
    positions = torch.arange(len(block)) + len(context)
    embed = target.get_input_embeddings()
    hidden = drafter(block, positions, None, embed(block)).hidden_states
    hidden = hidden if getattr(drafter, "sample_from_anchor", False) else hidden[1:]
    logits = target.lm_head(hidden)
    greedy = {"uniforms": torch.zeros(1, len(hidden)), "temperatures": torch.ones(1), "greedy_mask": torch.ones(1) > 0}
    if isinstance(drafter, dspark.DSparkDraftModel):
        return by_markov_head(drafter, logits, anchor)
    if isinstance(drafter, lilicorr.LiLiCorrDraftModel):
        values, tokens = logits[None].log_softmax(-1).topk(drafter.lilicorr.candidate_topk)
        candidates = {"token_embeddings": embed(tokens), "candidate_tokens": tokens, "candidate_log_probs": values}
        states = {"pass_hidden": hidden[None], "anchor_hidden": context[-1:], "anchor_valid": torch.ones(1) > 0}
        return list(drafter.lilicorr.select_with_proposal(**candidates, **states, **greedy)[0][0].tolist())
    if (selector := drafter.candidate_selector) is None:
        return list(logits.argmax(-1).tolist())
    values, tokens = logits[None].topk(selector.top_k)
    scores = selector.build_lattice(
        candidate_ids=tokens, unary_logits=values, hidden_states=hidden[None], anchor_token_ids=anchor[None]
    )
    return list(selector.sample_path(candidate_ids=tokens, scores=scores, **greedy)[0][0].tolist())


@torch.no_grad()
def main(model: Path, export: Path, rows: int) -> None:
    target = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    drafter = load(export)
    found = []
    for line in (model / "prompts.jsonl").read_text().splitlines()[:rows]:
        prompt = tokenizer.apply_chat_template(json.loads(line)["messages"], add_generation_prompt=True)["input_ids"]
        ids = target.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=MOST_TOKENS)
        states = target(ids, output_hidden_states=True).hidden_states
        features = torch.cat([states[tap + 1][0] for tap in drafter.draft_config.target_layer_ids], dim=-1)
        at, rounds = len(prompt), 0
        while at + 1 < ids.shape[1]:
            pairs = zip(draft(drafter, target, features[:at], ids[0, at]), ids[0, at + 1 :].tolist(), strict=False)
            at += 1 + [*(drafted == right for drafted, right in pairs), False].index(False)
            rounds += 1
        found.append([ids[0, len(prompt) :].tolist(), rounds])
    print(json.dumps(found))


if __name__ == "__main__":
    os.environ["SGLANG_RAGGED_VERIFY_MODE"] = "compact"  # or it leaves DSpark's confidence head out
    torch.compiler.set_stance("force_eager")
    with runtime_context.get_context().override_server_args(device="cpu"), tempfile.TemporaryDirectory() as folder:
        distributed.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        distributed.initialize_model_parallel()
        main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
