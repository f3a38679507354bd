"""The workload Real of docs/performance.md: trains recipes on a real model's own answers, and decodes with each."""

import argparse
import json
import statistics
import subprocess
from pathlib import Path
from typing import Any

import ours

Settings = dict[str, Any]
CHANGES: dict[str, Settings] = {
    "plain": {},
    "echo": {"drafter.start": "echo"},
    "muon": {"drafter.optimizer": "muon", "drafter.lr": 4e-3},
    "dpace": {"drafter.weighting": "dpace"},
    "fp8": {"precision": "fp8"},
    "shortlist": {"drafter.shortlist": 4096},
    **{name: {"drafter.architecture": name} for name in ("dflash2", "dspark", "lilicorr")},
    **{name: {"drafter.loss": name} for name in ("ce", "target-argmax", "kl", "tv", "lk")},
}
# What `init` writes for this target on a GPU.
CHANGES["default"] = ours.settings_of("dflash2+dpace+muon+kl+shortlist", CHANGES) | {
    "drafter.start": "zero",
    "drafter.equilibrate": True,
    "drafter.momentum": 0.85,
    "drafter.lr": 6e-3,
    "drafter.schedule": "constant",
    "drafter.weight_decay": 0.1,
    "drafter.average": 0.1,
}
ANSWERED, ANSWERS_EACH, FOR_TUNING = 1119, 24, 1000


def answers(model: str, questions: list[Settings], others: list[Settings], device: str, work: Path) -> Path:
    """The model's answers, in which question `n` has the rows `n`, `n + ANSWERED` and so on, from 1. Those to
    the other prompts follow."""
    found = work / "answers" / "regenerate" / "answers.jsonl"
    if not found.exists():
        prompts = ours.write_lines(work / "prompts.jsonl", questions[:ANSWERED] * ANSWERS_EACH + others * ANSWERS_EACH)
        settings = {"model": model, "device": device, "rows": 1024, "prompts.data": prompts, "prompts.max_length": 512}
        settings |= {"prompts.synthetic": None, "prompts.steps": None, "regenerate.weights": "pretrained"}
        settings |= {"regenerate.temperature": 0.7, "regenerate.max_new_tokens": 192}
        subprocess.run(ours.command("bench-regenerate.yaml", work / "answers", settings), check=True)
    return found


def train(output: Path, settings: Settings) -> float:
    """The seconds of its steps."""
    subprocess.run([*ours.command("bench-real.yaml", output, settings), "--fresh"], check=True)
    return float(sum(line["seconds"] for line in ours.metrics(output)))


def steps_within(seconds: float, output: Path, settings: Settings) -> int:
    """By the middle of a short run, with 3% to spare."""
    train(output, settings | {"steps": 70})
    return int(0.97 * seconds / statistics.mean(line["seconds"] for line in ours.metrics(output)[10:60]))


def judge(drafter: Path, settings: Settings, questions: Path, rows: int) -> Settings:
    """`eval`'s report on 128 greedy tokens for each question."""
    files = ["--model", settings["model"], "--drafter", drafter, "--data", questions, "--device", settings["device"]]
    return dict(json.loads(ours.output("eval", *files, "--max-new-tokens", "128", "--rows", str(rows), "--json")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="GSM8K's test.jsonl")
    parser.add_argument("work", type=Path, help="a folder, in which the answers are kept")
    parser.add_argument("recipes", nargs="+", help=f"parts joined by +: {', '.join(CHANGES)}, or KEY=JSON")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--tuning", action="store_true", help="judge by questions 1,001 to 1,119, and spare them")
    parser.add_argument("--seconds", type=float, help="train for as many steps as fit, and not for 800")
    parser.add_argument("--mt-bench", type=Path, help="its question.jsonl: half are trained on too, and half judged")
    args = parser.parse_args()
    work: Path = args.work
    work.mkdir(parents=True, exist_ok=True)
    questions = [json.loads(line) for line in args.gsm8k.read_text().splitlines()]
    chats = [json.loads(line) for line in args.mt_bench.read_text().splitlines()] if args.mt_bench else []
    others = [{"question": chat["turns"][0]} for chat in chats]
    data = answers(args.model, questions, others[::2], args.device, work)
    judged = questions[FOR_TUNING:ANSWERED] if args.tuning else questions[ANSWERED:]
    if args.tuning:
        spared = {n + 1 for n in range(ANSWERED * ANSWERS_EACH) if n % ANSWERED >= FOR_TUNING}
        rows = map(json.loads, data.read_text().splitlines())
        data = ours.write_lines(work / "spared.jsonl", [row for row in rows if row["row"] not in spared])
    every, few = (ours.write_lines(work / f"{count}.jsonl", judged[:count]) for count in (len(judged), 10))
    for number, recipe in enumerate(args.recipes):
        settings = {"model": args.model, "device": args.device, "data": data} | ours.settings_of(recipe, CHANGES)
        if args.seconds:
            settings["steps"] = steps_within(args.seconds, work / "trial", settings)
        for seed in args.seeds:
            output = work / f"{number}-{seed}"
            seconds = train(output, settings | {"seed": seed})
            result = {"recipe": recipe, "seed": seed, "steps": len(ours.metrics(output)), "seconds": round(seconds, 1)}
            result["acceptance"] = round(judge(output / "drafter", settings, every, 100)["acceptance"], 3)
            result["speedup"] = round(judge(output / "drafter", settings, few, 1)["speedup"], 2)
            if others:
                unseen = ours.write_lines(work / "mt-bench.jsonl", others[1::2])
                result["mt_bench"] = round(judge(output / "drafter", settings, unseen, 100)["acceptance"], 3)
            print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
