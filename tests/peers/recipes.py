"""The table of recipes in docs/performance.md: each trains for the same wall time, and `eval` then decodes with it."""

import argparse
import json
import subprocess
from pathlib import Path
from typing import Any

import ours
import references
import trained

Settings = dict[str, Any]
ALONE: dict[str, Settings] = {
    "plain": {},
    "echo": {"drafter.start": "echo"},
    "muon": {"drafter.optimizer": "muon"},
    "dflash2": {"drafter.architecture": "dflash2"},
    "dpace": {"drafter.weighting": "dpace"},
    "kl": {"drafter.loss": "kl"},
    "target-argmax": {"drafter.loss": "target-argmax"},
    "few-anchors": {"pack.anchors": 12},
    "all-anchors": {"pack.anchors": 96},
}
MIXES = [f"echo+dflash2+all-anchors{more}" for more in ("", "+dpace", "+muon")]
BASE: dict[str, Settings] = {
    "cpu": {"loader.batch_size": 2, "pack.block_size": 4, "drafter.layers": 1, "drafter.lr": 2e-3},
    "cuda": {"loader.batch_size": 8, "pack.block_size": 8, "drafter.layers": 2, "drafter.lr": 2e-3},
}
ROWS, QUESTIONS, TRIAL_STEPS = 600, {"cpu": 40, "cuda": 100}, {"cpu": 8, "cuda": 100}
LEEWAY, TRIES = 0.11, 6


def answers(model: Path | str, rows: list[dict[str, Any]], device: str, work: Path) -> Path:
    """The target's greedy answers of 96 tokens."""
    if not (found := work / "answers" / "regenerate" / "answers.jsonl").exists():
        settings = {"model": model, "data": ours.write_lines(work / "rows.jsonl", rows), "device": device, "steps": 1}
        ours.train(work / "answers", settings, "dflash.yaml")
    return found


def train(output: Path, settings: Settings) -> list[float]:
    """The seconds of each step."""
    subprocess.run([*ours.command("train.yaml", output, settings), "--fresh"], check=True, capture_output=True)
    return [line["seconds"] for line in ours.metrics(output)]


def measure(name: str, settings: Settings, seconds: float, questions: Path, work: Path) -> Settings:
    """Trains with two seeds for as many steps as fit the time, going by a short trial, and again if that misses."""
    trial = train(work / "trial", settings | {"steps": TRIAL_STEPS[settings["device"]]})[2:]
    steps, result = round(seconds * len(trial) / sum(trial)), dict[str, Any](recipe=name, runs=[])
    for seed in (0, 1):
        output = work / f"{name}-{seed}"
        for _ in range(TRIES):
            took = sum(train(output, settings | {"steps": steps, "seed": seed}))
            if abs(took / seconds - 1) <= LEEWAY:
                break
            steps = round(steps * seconds / took)
        else:
            raise SystemExit(f"{name} missed its time {TRIES} times; give it more seconds, or a quieter machine")
        files = ["--model", settings["model"], "--drafter", output / "drafter", "--data", questions]
        options = ["--device", settings["device"], "--max-new-tokens", "64", "--rows", "100", "--json"]
        length = json.loads(ours.output("eval", *files, *options))["acceptance"]
        result["runs"].append({"steps": steps, "seconds": round(took, 1), "acceptance": round(length, 3)})
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="GSM8K's test.jsonl")
    parser.add_argument("device", choices=list(BASE), help="SmolLM2 on the cpu, or a small trained target on cuda")
    parser.add_argument("seconds", type=float, help="of training, for each recipe and seed")
    parser.add_argument("work", type=Path, help="a folder, in which the target and its answers are kept")
    parser.add_argument("recipes", nargs="*", default=[*ALONE, *MIXES], help="changes, joined by +")
    args = parser.parse_args()
    rows, work = references.read_lines(args.gsm8k), args.work
    work.mkdir(parents=True, exist_ok=True)
    model = references.SMOL if args.device == "cpu" else work / "target"
    if isinstance(model, Path) and not model.exists():
        trained.target(model, rows[800:], steps=1000)  # none of the prompts below
    base = {"model": model, "device": args.device, "data": answers(model, rows[:ROWS], args.device, work)}
    base |= BASE[args.device] | {"pack.anchors": 32, "checkpoint": {"every": "never"}}
    questions = ours.write_lines(work / "questions.jsonl", rows[700 : 700 + QUESTIONS[args.device]])
    for name in args.recipes:
        changes = {key: value for change in name.split("+") for key, value in ALONE[change].items()}
        print(json.dumps(measure(name, base | changes, args.seconds, questions, work)), flush=True)


if __name__ == "__main__":
    main()
