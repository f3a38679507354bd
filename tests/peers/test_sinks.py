"""The sinks of metrics, read back through each service's own client."""

import json
import os
import struct
import subprocess
import time

import pytest

import ours
import tiny

STEPS = 400


@pytest.fixture
def settings(tmp_path):
    rows = [{"input_ids": row["ids"], "loss_mask": [1] * 60} for row in tiny.rows([60] * 16)]
    data = ours.write_lines(tmp_path / "rows.jsonl", rows)
    usual = {"model": tiny.target(tmp_path / "model", "llama"), "data": data, "device": "cpu"}
    steady = {"drafter.schedule": "constant", "drafter.warmup": 0, "loader.eval_every": 50}
    return usual | steady | {"steps": STEPS, "checkpoint": {"every": 100}, "loader.holdout": 3}


def killed_and_resumed(output, settings, has_sent):
    """It is killed once the service holds steps that the checkpoint lacks."""
    endless = settings | {"steps": 10**6, "checkpoint": {"every": 5, "keep": 10**6}}
    run = subprocess.Popen(ours.command("tracked.yaml", output, endless))
    while not has_sent():
        assert run.poll() is None
        time.sleep(0.1)
    run.kill()
    run.wait()
    for later in (output / "checkpoints").glob("step-*"):
        if later.name != "step-5":
            later.rename(output.parent / later.name)
    return ours.train(output, settings, "tracked.yaml")


def wandb_history(folder):
    """A .wandb file is LevelDB's log of protobuf records, after a header of 7 bytes."""
    from wandb.proto import wandb_internal_pb2

    (file,) = folder.glob("wandb/offline-run-*/*.wandb")
    data, at, pending, rows = file.read_bytes(), 7, b"", []
    while at + 7 <= len(data):
        _, length, kind = struct.unpack_from("<IHB", data, at)
        pending, at = pending + data[at + 7 : at + 7 + length], at + 7 + length
        at += -at % 32768 if -at % 32768 < 7 else 0
        if kind in (1, 4):
            items, pending = wandb_internal_pb2.Record.FromString(pending).history.item, b""
            rows += [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}] if items else []
    return rows


def test_wandb_holds_every_step_once(settings, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    folder = tmp_path / "run" / "tracker"

    def has_sent():
        return any(file.stat().st_size > 30_000 for file in folder.glob("wandb/offline-run-*/*.wandb"))

    lines = killed_and_resumed(tmp_path / "run", settings, has_sent)
    held = wandb_history(folder)
    assert [(row["_step"], row["loss"]) for row in held] == [(line["step"], line["loss"]) for line in lines]
    assert len(held) == STEPS and held[-1]["eval_acceptance"] == lines[-1]["eval_acceptance"]


def test_mlflow_holds_every_step_once(settings, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    from mlflow import MlflowClient

    store = tmp_path / "store"

    def has_sent():
        return any(file.read_text().count("\n") > 10 for file in store.glob("*/*/metrics/rows"))

    tracked = settings | {"tracker": "mlflow", "tracking": {"tracking_uri": store.as_uri()}}
    lines = killed_and_resumed(tmp_path / "run", tracked, has_sent)
    client = MlflowClient(store.as_uri())
    (run,) = client.search_runs([client.get_experiment_by_name("dflash-flow").experiment_id])
    for key in ("loss", "rows", "cross_entropy"):
        held = [(point.step, point.value) for point in client.get_metric_history(run.info.run_id, key)]
        assert held == [(line["step"], line[key]) for line in lines] and len(held) == STEPS
    assert run.info.status == "FINISHED" and run.data.params["drafter.layers"] == "2"


@pytest.mark.parametrize("body", ["raise OSError('down')", "__import__('os')._exit(3)", "__import__('time').sleep(99)"])
def test_a_sink_that_fails_or_hangs_does_not_stop_training(body, settings, tmp_path):
    script = tmp_path / "sink.py"
    script.write_text(
        "import dflash_plugin\nclass Broken(dflash_plugin.Node):\n"
        f"    def process(self, item):\n        if item.data['step'] == 3: {body}\ndflash_plugin.run(Broken)\n"
    )
    own = {"steps": 12, "tracker.command": ["python3", script], "tracker.timeout": "3s"}
    environment = os.environ | {"PYTHONPATH": str(ours.ROOT / "pipelines" / "plugins")}
    command = ours.command("tracked.yaml", tmp_path / "run", settings | own)
    ran = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert ran.returncode == 0 and "training goes on without tracker" in ran.stderr, ran.stderr
    assert len(ours.metrics(tmp_path / "run")) == 12


def test_a_signal_saves_a_run_with_a_sink_that_was_added_on_the_way(settings, tmp_path):
    settings |= {"checkpoint": {"every": 10**6}}
    ours.train(tmp_path / "run", settings | {"steps": 4})
    tracked = {"steps": 10**6, "tracker": "mlflow", "tracking": {"tracking_uri": "nonsense://"}}
    run = subprocess.Popen(ours.command("tracked.yaml", tmp_path / "run", settings | tracked))
    while (tmp_path / "run" / "metrics.jsonl").read_text().count("\n") < 20:
        assert run.poll() is None
        time.sleep(0.01)
    run.terminate()
    assert run.wait() == 143
    assert (tmp_path / "run" / "checkpoints" / f"step-{len(ours.metrics(tmp_path / 'run'))}").is_dir()
