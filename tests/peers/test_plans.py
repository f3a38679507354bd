"""What a plan says of things outside the program."""

import re
import subprocess

import pytest
import yaml

import ours
import real
import references
import tiny


def plan(pipeline, model):
    return [str(ours.BINARY), "plan", str(ours.ROOT / "pipelines" / pipeline), f"--set=model={model}"]


def test_a_plugins_cost_is_said_to_be_unknown(tmp_path):
    printed = subprocess.check_output(plan("bench-plugin.yaml", tiny.target(tmp_path, "llama")), text=True)
    assert "target: a plugin's memory and time are unknown" in printed


def test_rows_that_the_kv_cache_leaves_over_are_planned_as_a_wave_of_their_own(tmp_path):
    """An H100 holds three quarters of these rows at once, and took 25.3 s."""
    (tmp_path / "config.json").write_bytes(ours.data("configs/gemma-4-26B-A4B.config.json").read_bytes())
    printed = subprocess.check_output([*plan("bench-regenerate.yaml", tmp_path), "--set=steps=1", "--gpus=1xH100"])
    assert float(re.search(rb"([\d.]+) s a step and", printed)[1]) == pytest.approx(25.3, rel=0.15)


def test_the_benchmarks_default_recipe_is_the_one_that_init_writes(tmp_path):
    data = ours.write_lines(tmp_path / "rows.jsonl", [{"question": f"What is {n} + 1?"} for n in range(3000)])
    ours.output("init", tmp_path, "--model", references.SMOL, "--data", data, "--gpus", "1xH200")
    pipeline = yaml.safe_load((tmp_path / "dflash.yaml").read_text())
    written = pipeline["nodes"]["drafter"]["params"] | pipeline["vars"]
    assert {key: written[key.removeprefix("drafter.")] for key in real.CHANGES["default"]} == real.CHANGES["default"]


def test_a_containers_memory_limit_counts(tmp_path):
    """In a mount namespace of its own, plain files stand for those of a cgroup."""
    if subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("needs user namespaces")
    command = [*plan("bench-target.yaml", tiny.target(tmp_path / "model", "llama")), "--set=devices=[cpu]"]

    def within(limit):
        for name, text in {"max": limit, "current": 0, "stat": "anon 0\nfile 0"}.items():
            (tmp_path / f"memory.{name}").write_text(f"{text}\n")
        script = 'mount --bind "$0" /sys/fs/cgroup && exec "$@"'
        return subprocess.run(["unshare", "-rm", "sh", "-c", script, tmp_path, *command], capture_output=True)

    assert within(8 << 30).returncode == 0
    assert b"DOES NOT FIT" in within(1 << 18).stdout
