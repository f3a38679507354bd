"""The training times of docs/performance.md, on random weights. Each result is printed as soon as it is known."""

import argparse
import json
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import ours

Settings = dict[str, Any]
PIPELINES = {
    "W8": "bench-qwen3-8b.yaml",
    "C8": "bench-qwen3-8b.yaml",
    "W27": "bench-qwen3.6-27b.yaml",
    "W30": "bench-qwen3-30b-a3b.yaml",
    "W35": "bench-qwen3.5-35b-a3b.yaml",
}
CHANGES: dict[str, Settings] = {
    "fp8": {"precision": "fp8"},
    "shortlist": {"drafter.shortlist": 16384},
    "large": {"loader.micro_batch_tokens": 16384, "pack.pass_slots": 32768},
}


def milliseconds_per_row(pipeline: str, settings: Settings, steps: int) -> float:
    """Over every step of a run, which is ended before its export. The target works ahead, so some steps leave out
    part of its time and others have more than their share."""
    with tempfile.TemporaryDirectory() as folder:
        metrics = Path(folder, "metrics.jsonl")
        with subprocess.Popen(ours.command(pipeline, Path(folder), settings | {"steps": steps})) as run:
            while not metrics.exists() or metrics.read_text().count("\n") < steps:
                if run.poll():
                    raise SystemExit(run.returncode)
                time.sleep(0.05)
            run.kill()
        timed = [json.loads(line) for line in metrics.read_text().split("\n")[:steps]]
    return float(1e3 * sum(line["seconds"] for line in timed) / sum(line["rows"] for line in timed))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = f"one of {', '.join(PIPELINES)}, then parts joined by +: {', '.join(CHANGES)}, or KEY=JSON"
    parser.add_argument("workloads", nargs="+", help=parts)
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--chats", type=Path, help="the rows of C8, as input_ids with a loss_mask")
    args = parser.parse_args()
    for workload in args.workloads:
        name, _, parts = workload.partition("+")
        settings = ours.settings_of(parts, CHANGES)
        if name == "C8":
            settings |= {"loader.synthetic": None, "loader.data": args.chats, "loader.batch_size": 32}
        result = milliseconds_per_row(PIPELINES[name], settings, args.steps)
        print(json.dumps({"workload": workload, "ms_per_row": round(result, 1)}), flush=True)


if __name__ == "__main__":
    main()
