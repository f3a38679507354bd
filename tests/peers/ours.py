"""Runs dflash-flow and its probe, as built by `cargo test --release --workspace`."""

import json
import os
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import pytest
import torch
from safetensors.torch import load_file

ROOT = Path(__file__).parents[2]
BUILD = Path(os.environ.get("DFLASH_FLOW_BUILD", ROOT / "target" / "release"))
BINARY, PROBE = BUILD / "dflash-flow", BUILD / "examples" / "probe"
DATA = Path(os.environ.get("DFLASH_FLOW_TEST_DATA", ROOT.parent / "shared" / "data"))


def data(name: str) -> Path:
    """A public file that is not part of this repository. The test is skipped without the folder of them."""
    if not DATA.is_dir():
        pytest.skip("needs the public files in DFLASH_FLOW_TEST_DATA")
    return DATA / name


def numbers(model: Path | str, taps: list[int], rows: list[dict[str, Any]], **request: Any) -> dict[str, torch.Tensor]:
    """Flat tensors by name: `features`, and with a `drafter` its logits, metrics and gradients."""
    with tempfile.TemporaryDirectory() as folder:
        asked, answered = Path(folder, "request.json"), Path(folder, "numbers.safetensors")
        asked.write_text(json.dumps({"model": str(model), "device": "cpu", "taps": taps, "rows": rows, **request}))
        subprocess.run([PROBE, "numbers", asked, answered], check=True)
        return {name: tensor.clone() for name, tensor in load_file(answered).items()}


def tokens(model: Path | str, rows: list[dict[str, Any]], *options: str) -> list[dict[str, Any]]:
    """Each row's `ids` and `mask`, or the `cause` of its rejection."""
    with tempfile.TemporaryDirectory() as folder:
        data = write_lines(Path(folder, "rows.jsonl"), rows)
        return file_tokens(model, data, *options)


def file_tokens(model: Path | str, file: Path | str, *options: str) -> list[dict[str, Any]]:
    """The same for a file, as the `data` command prints it."""
    arguments = ["data", str(file), "--model", str(model), "--json", "--max-length", "100000", *options]
    ran = subprocess.run([BINARY, *arguments], capture_output=True, text=True)
    usable = map(json.loads, ran.stdout.split("\n")[:-1])
    found = {row["row"]: {"ids": row["input_ids"], "mask": row["loss_mask"]} for row in usable}
    found |= {int(row): {"cause": cause} for row, cause in re.findall(r"rejected .*, row (\d+): (.*)", ran.stderr)}
    assert found, ran.stderr
    return [row for _, row in sorted(found.items())]


def output(*arguments: Path | str) -> str:
    """What a command prints."""
    return subprocess.check_output([BINARY, *arguments], text=True)


def write_lines(path: Path, rows: list[dict[str, Any]]) -> Path:
    """Writes JSON Lines."""
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def command(pipeline: str, output: Path, settings: dict[str, Any]) -> list[str]:
    """The command that runs a shipped pipeline. A setting such as `drafter.lr` is a node's parameter."""

    def argument(key: str, value: Any) -> str:
        node, _, name = key.partition(".")
        key = f"nodes.{key}" if name == "devices" else f"nodes.{node}.params.{name}" if name else key
        return f"--set={key}={json.dumps(value, default=str)}"

    arguments = [argument(key, value) for key, value in {"output": output, **settings}.items()]
    return [str(BINARY), "run", str(ROOT / "pipelines" / pipeline), *arguments]


def settings_of(parts: str, named: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """From parts joined by +, each a name or a setting in JSON such as `drafter.lr=2e-3`."""
    settings: dict[str, Any] = {}
    for key, _, value in (part.partition("=") for part in parts.split("+") if part):
        settings |= {key: json.loads(value)} if value else named[key]
    return settings


def train(output: Path, settings: dict[str, Any], pipeline: str = "train.yaml") -> list[dict[str, Any]]:
    """Runs a shipped pipeline and returns its metrics."""
    subprocess.run(command(pipeline, output, settings), check=True)
    return metrics(output)


def regenerate(
    folder: Path, model: Path | str, prompts: list[dict[str, Any]], device: str, **params: Any
) -> list[dict[str, Any]]:
    """The lines of answers.jsonl, from a `regenerate` with these parameters."""
    loader = {"model": model, "data": write_lines(folder / "prompts.jsonl", prompts), "max_length": 256}
    nodes = {
        "prompts": {"kind": "loader", "params": loader},
        "regenerate": {"kind": "regenerate", "devices": [device], "params": {"model": model, **params}},
    }
    pipeline = {"output": folder / "run", "nodes": nodes, "edges": [{"from": "prompts", "to": "regenerate"}]}
    (folder / "pipeline.yaml").write_text(json.dumps(pipeline, default=str))
    subprocess.run([BINARY, "run", folder / "pipeline.yaml"], check=True)
    return [json.loads(line) for line in (folder / "run" / "regenerate" / "answers.jsonl").read_text().splitlines()]


def metrics(output: Path) -> list[dict[str, Any]]:
    """The lines of a run's metrics.jsonl."""
    return [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]


def distance(found: torch.Tensor, expected: torch.Tensor) -> float:
    """The norm of the difference, relative to the norm of what was expected."""
    found, expected = (tensor.detach().flatten().double().cpu() for tensor in (found, expected))
    assert found.shape == expected.shape
    return float((found - expected).norm() / expected.norm())
