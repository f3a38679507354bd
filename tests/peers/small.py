"""The Small workload of docs/performance.md: trained by dflash-flow or by SpecForge, judged by z-lab's loop."""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers

import ours
import references

ROWS, BATCH, QUESTIONS, TAPS = 600, 4, 24, [1, 14, 27]


def train_ours(rows: list[dict[str, Any]], seed: int, pipeline: str, work: Path) -> tuple[Path, float]:
    """Returns the export and the tokens per second."""
    ours.train(work / "run", {"data": ours.write_lines(work / "rows.jsonl", rows), "seed": seed}, pipeline)
    return work / "run" / "drafter", json.loads((work / "run" / "summary.json").read_text())["tokens_per_s"]


def train_specforge(target: Any, tokenizer: Any, rows: list[dict[str, Any]], work: Path) -> tuple[Path, float]:
    """Returns the export and the tokens per second. Rows run one at a time, so none is padded."""
    drafter_class, wrapper_class = references.specforge()
    shape = ["vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"]
    settings = {key: getattr(target.config, key) for key in [*shape, "head_dim", "rms_norm_eps", "rope_parameters"]}
    settings |= {"num_hidden_layers": 2, "num_target_layers": target.config.num_hidden_layers, "block_size": 8}
    settings |= {"dflash_config": {"mask_token_id": 16, "target_layer_ids": TAPS}, "attn_implementation": "sdpa"}
    drafter = drafter_class(transformers.Qwen3Config(**settings))
    wrapper = wrapper_class(drafter, target.lm_head, target.model.embed_tokens, 16, 8, "sdpa", 32, 4.0, 0)
    optimizer = torch.optim.AdamW(drafter.parameters(), lr=2e-3, weight_decay=0.0, fused=True)
    steps = len(rows) // BATCH
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, round(0.04 * steps), steps)
    layers = target.model.layers
    target.model.layers = layers[: TAPS[-1] + 1]  # like ours, the peer skips the layers past the last tap
    tapped: list[torch.Tensor] = []
    hooks = [layers[tap].register_forward_hook(lambda _m, _i, out: tapped.append(out)) for tap in TAPS]
    tokens, start = 0, time.perf_counter()
    for step in range(steps):
        weight = 0.0
        for row in rows[step * BATCH : (step + 1) * BATCH]:
            chat = references.as_chat(row)
            ids = tokenizer.apply_chat_template(chat, return_tensors="pt")["input_ids"]
            prompt = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True)["input_ids"]
            mask = torch.zeros(ids.shape)
            mask[:, len(prompt) : -1] = 1
            tapped.clear()
            target.model(ids, use_cache=False)
            total, row_weight = wrapper(ids, torch.cat(tapped, dim=-1), mask)[2]["loss_terms"]
            total.backward()
            weight += float(row_weight)
            tokens += ids.numel()
        for parameter in drafter.parameters():
            parameter.grad /= weight
        torch.nn.utils.clip_grad_norm_(drafter.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    rate = tokens / (time.perf_counter() - start)
    target.model.layers = layers
    for hook in hooks:
        hook.remove()
    drafter.save_pretrained(work / "drafter")
    return work / "drafter", rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="GSM8K's test.jsonl")
    parser.add_argument("trainer", choices=["dflash-flow", "specforge"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--regenerate", action="store_true", help="for dflash-flow: train on the target's own answers")
    args = parser.parse_args()
    pipeline = "bench-small-regenerated.yaml" if args.regenerate else "bench-small.yaml"
    torch.manual_seed(args.seed)
    rows = references.read_lines(args.gsm8k)
    target = references.load_target(references.SMOL)
    tokenizer = transformers.AutoTokenizer.from_pretrained(references.SMOL)
    with tempfile.TemporaryDirectory() as work:
        if args.trainer == "dflash-flow":
            export, rate = train_ours(rows[:ROWS], args.seed, pipeline, Path(work))
        else:
            export, rate = train_specforge(target, tokenizer, rows[:ROWS], Path(work))
        questions = [row["question"] for row in rows[-QUESTIONS:]]
        length = references.acceptance_length(references.load_export(export), target, tokenizer, questions)
    print(json.dumps({"tokens_per_s": round(rate, 1), "acceptance_length": round(length, 3)}))


if __name__ == "__main__":
    main()
