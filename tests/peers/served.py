"""Holds exports against vLLM's server and SGLang's model class on a CPU, row by row. docs/serving.md has the setup."""

import argparse
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import llama_server
import memorised
import ours
import tiny

ROWS = 12
SLIDING = {"drafter.layer_types": ["sliding_attention"] * 2, "drafter.sliding_window": 12}
FULL = {"drafter.layer_types": ["full_attention"] * 2, "drafter.heads": 2, "drafter.kv_heads": 1}
# Each case's target, and its drafter's settings. Without Triton, vLLM refuses the last four.
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "dflash": ("qwen3", {}),
    "sliding": ("qwen3", SLIDING),
    "llama3": ("llama3", {}),
    "experts": ("experts", {}),
    "hybrid": ("hybrid", FULL | {"target.taps": [1, 5]}),
    "dflash2": ("qwen3", {"drafter.architecture": "dflash2"}),
    "mixed": ("qwen3", {"drafter.sliding_window": 12}),
    "dspark": ("qwen3", {"drafter.architecture": "dspark", "pack.block_size": 7}),
    "lilicorr": ("qwen3", {"drafter.architecture": "lilicorr", "pack.block_size": 8, "pack.anchors": 24}),
}
Row = tuple[list[int], int]


def evaluated(model: Path, export: Path, *more: str) -> dict[str, Any]:
    arguments = ["--model", model, "--drafter", export, "--data", model / "prompts.jsonl", "--limit", str(ROWS)]
    return dict(json.loads(ours.output("eval", *map(str, arguments), "--device", "cpu", "--json", *more)))


def with_one_key_norm(export: Path) -> Path:
    """vLLM's CPU kernel of RMSNorm gives every layer's context keys the first layer's weights, so all get those."""
    copy = shutil.copytree(export, export.with_name("one-key-norm"), dirs_exist_ok=True)
    first = "layers.0.self_attn.k_norm.weight"
    tiny.rewrite(copy, tensors=lambda old: {name: old[first if "k_norm" in name else name] for name in old})
    return copy


def by_vllm(python: str, model: Path, export: Path, is_hybrid: bool) -> list[Row]:
    """Each row's reply and rounds. Its CPU build runs the gated delta rule only in bf16."""
    port = llama_server.free_port()
    block_size = json.loads((export / "config.json").read_text())["block_size"]
    drafter = {"method": "dflash", "model": str(export), "num_speculative_tokens": block_size - 1}
    command = [python, "-m", "vllm.entrypoints.openai.api_server", "--model", str(model), "--host", "127.0.0.1"]
    command += ["--port", str(port), "--speculative-config", json.dumps(drafter), "--max-model-len", "400"]
    command += ["--enforce-eager", "--no-enable-prefix-caching", "--max-num-seqs", "4"]
    command += ["--dtype", "bfloat16" if is_hybrid else "float32"]
    environment = os.environ | {"VLLM_CPU_KVCACHE_SPACE": "1", "HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1"}
    environment["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"
    with llama_server.started(command, port, env=environment, stdout=sys.stderr) as url:
        found = evaluated(model, export, "--server", url)["server"]["prompts"]
    return [(row["output_ids"], row["rounds"]) for row in found]


def by_sglang(python: str, model: Path, export: Path) -> list[Row]:
    script = Path(__file__).with_name("sglang_drafts.py")
    printed = subprocess.check_output([python, script, model, export, str(ROWS)], text=True)
    return [(reply, rounds) for reply, rounds in json.loads(printed.splitlines()[-1])]


def acceptance(rows: list[Row]) -> float:
    return sum(len(reply) - 1 for reply, _ in rows) / sum(rounds for _, rounds in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("server", choices=["vllm", "sglang"])
    parser.add_argument("python", help="that of an environment which has it")
    parser.add_argument("work", type=Path, help="a folder that keeps the targets and drafters")
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)}")
    args = parser.parse_args()
    differing = 0
    for case in args.cases or list(CASES)[: -4 if args.server == "vllm" else None]:
        kind, settings = CASES[case]
        model = args.work.resolve() / kind
        if not (model / "chats.jsonl").exists():
            memorised.target(model, kind)
        export = memorised.drafter(args.work.resolve() / f"run-{case}", model, settings)
        export = with_one_key_norm(export) if args.server == "vllm" else export
        own = [(row["output_ids"], len(row["acceptance_lengths"])) for row in evaluated(model, export)["prompts"]]
        if args.server == "vllm":
            theirs = by_vllm(args.python, model, export, kind == "hybrid")
        else:
            theirs = by_sglang(args.python, model, export)
        replies = sum(a[0] == b[0] for a, b in zip(own, theirs, strict=True))
        equal = sum(a == b for a, b in zip(own, theirs, strict=True))
        differing += ROWS - equal
        for number, (a, b) in enumerate(zip(own, theirs, strict=True), 1):
            if a[0] == b[0] and a[1] != b[1]:
                print(f"{case}, row {number}: {a[1]} rounds here and {b[1]} there")
        print(
            f"{case}: {acceptance(own):.3f} here and {acceptance(theirs):.3f} in {args.server}; "
            f"of {ROWS} rows, {replies} have the same reply and {equal} the same rounds too",
            flush=True,
        )
    sys.exit(differing > 0)


if __name__ == "__main__":
    main()
