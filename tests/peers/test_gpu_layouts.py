"""Replicas, split targets, shards and NCCL ranks on one GPU, against the plain layout. Skipped without a GPU."""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import ours
import references
from test_gpu import assert_likeliest, worst_gap

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
# With a host id of its own, each rank may use the same GPU.
ONE_CARD = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
TWICE = ["cuda:0", "cuda:0"]


def as_ranks(command, environment=None):
    """Runs a command as two ranks, and returns what each logged."""

    def rank(number):
        place = {"RANK": str(number), "WORLD_SIZE": "2", "NCCL_HOSTID": f"rank{number}"}
        variables = os.environ | ONE_CARD | place | (environment or {})
        return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=200)

    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(rank, range(2)))


def succeeded(ranks):
    assert not any(rank.returncode for rank in ranks), [rank.stderr[-2000:] for rank in ranks]
    return ranks


@pytest.mark.parametrize(
    "layout",
    [
        {"pack.devices": ["cpu"]},
        {"drafter.devices": ["cuda:0", "cuda:0", "cuda:0"], "target.devices": ["cuda:0", "cuda:0"]},
        {"target.devices": ["cpu"]},
        {"target.devices": [TWICE]},
        {"drafter.offload": True},
        {"drafter.devices": TWICE, "drafter.shard": False},
        {"target.devices": [TWICE, "cuda:0"], "drafter.devices": TWICE, "drafter.offload": True},
        {"drafter.devices": ["cpu"], "pack.devices": ["cpu"]},
    ],
)
def test_other_layouts_follow_the_plain_one(layout, settings, plain, tmp_path):
    assert worst_gap(ours.train(tmp_path, settings | layout), plain) < 0.005


def test_a_run_goes_on_from_each_layout_to_the_next(settings, tmp_path):
    settings = settings | {"drafter.schedule": "constant", "drafter.warmup": 0, "drafter.lr": 3e-4}
    expected = ours.train(tmp_path / "plain", settings)
    for steps, has_ranks, layout in [
        (5, False, {"target.devices": [TWICE], "drafter.devices": TWICE}),
        (10, True, {}),
        (15, False, {"drafter.offload": True}),
        (20, True, {"drafter.devices": TWICE, "drafter.offload": True}),
        (25, True, {"drafter.shard": False}),
        (30, False, {}),
    ]:
        command = ours.command("train.yaml", tmp_path / "moved", settings | layout | {"steps": steps})
        succeeded(as_ranks(command) if has_ranks else [subprocess.run(command, capture_output=True)])
    assert worst_gap(ours.metrics(tmp_path / "moved"), expected) < 0.005


def test_ranks_with_two_drafters_in_fp8_set_nothing_up_once_steps_flow(settings, tmp_path):
    recipe = {"drafter.precision": "fp8", "drafter.optimizer": "muon", "drafter.architecture": "dflash2"}
    settings = settings | recipe | {"checkpoint": {"every": 10}, "loader.holdout": 16}
    expected = ours.train(tmp_path / "plain", settings)
    layout = {"target.devices": [TWICE], "pack.devices": ["cpu"], "drafter.offload": True}
    edges = [("loader", "target"), ("target", "pack"), ("pack", "drafter"), ("pack", "other")]
    command = ours.command("train.yaml", tmp_path / "ranks", settings | layout)
    command += ["--set=nodes.other={kind: drafter-step}"]
    command += [f"--set=edges={json.dumps([{'from': start, 'to': end} for start, end in edges])}"]
    cold = {"RUST_LOG": "dflash=trace", "DFLASH_FLOW_CACHE": str(tmp_path / "cache")}
    log = succeeded(as_ranks(command, cold))[0].stderr
    assert "setting up pinned memory" in log and "NCCL 2." in log
    late = [
        line
        for line in log.splitlines()
        if ("setting up" in line or "tuned" in line) and ("work{" in line or "mark{" in line)
    ]
    assert not late and "setting up" not in log[log.index("step 1/") :], late[:3]
    found = [line for line in ours.metrics(tmp_path / "ranks") if line["node"] == "drafter"]
    assert worst_gap(found, expected) < 0.02


def test_ranks_that_cannot_connect_are_told_what_to_try(settings, tmp_path):
    command = ours.command("train.yaml", tmp_path, settings | {"rank_timeout": "20s"})
    for rank in as_ranks(command, {"NCCL_HOSTID": "the same"}):
        assert rank.returncode == 1 and "NCCL_P2P_DISABLE=1" in rank.stderr and "shared memory" in rank.stderr


def test_fifty_short_runs_with_two_targets_two_drafters_and_a_host_queue_all_end(settings, plain, tmp_path):
    layout = {"target.devices": TWICE, "pack.devices": ["cpu"], "drafter.devices": TWICE, "checkpoint": {"every": 10}}

    def run(number):
        output = tmp_path / str(number)
        cache = {"DFLASH_FLOW_CACHE": str(output / "cache")} if number % 9 == 0 else {}
        command = ours.command("train.yaml", output, settings | layout)
        if number % 10 == 0:
            succeeded(as_ranks(command, cache))
        else:
            subprocess.run(command, env=os.environ | cache, check=True, capture_output=True, timeout=200)
        return worst_gap(ours.metrics(output), plain)

    with ThreadPoolExecutor(5) as threads:
        assert max(threads.map(run, range(50))) < 0.005


def test_a_split_target_decodes_as_transformers_does(settings, tmp_path):
    # Rounding decides about one reply in twenty, and among 24 rows one such reply can move the mean by over 2%.
    changes = {"model": settings["model"], "data": settings["data"], "steps": 300, "holdout": 96, "eval_tokens": 32}
    ours.train(tmp_path, changes | {"regenerate.devices": [TWICE], "evaluate.devices": [TWICE]}, "dflash.yaml")
    answers = references.read_lines(tmp_path / "regenerate" / "answers.jsonl")
    assert_likeliest(settings["model"], answers[::20], 0.15)
    split = json.loads((tmp_path / "evaluate" / "eval.json").read_text())
    data = ours.write_lines(tmp_path / "held-out.jsonl", answers[-96:])
    arguments = ["--model", settings["model"], "--drafter", tmp_path / "drafter", "--data", data, "--json"]
    for device in ["cuda:0", "cuda:0,cuda:0,cuda:0"]:
        found = json.loads(ours.output("eval", *arguments, "--max-new-tokens", "32", "--device", device))
        assert found["acceptance"] == pytest.approx(split["acceptance"], rel=0.02) and found["acceptance"] > 1.2


def test_two_nccl_ranks_under_torchrun_follow_one_process_also_over_an_old_run(settings, plain, tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--no-python", "--nproc-per-node=2"]
    own_host = ["sh", "-c", 'NCCL_HOSTID=rank$RANK exec "$@"', "sh"]
    # The second time every step is one micro-batch, so that one rank or the other has no work.
    for changes in [{}, {"loader.micro_batch_tokens": 8192, "drafter.devices": ["cuda:0", "cuda:0"]}]:
        command = [*launch, *own_host, *ours.command("train.yaml", tmp_path, settings | changes), "--fresh"]
        subprocess.run(command, env=os.environ | ONE_CARD, check=True, timeout=100)
        assert worst_gap(ours.metrics(tmp_path), plain) < 0.005
        references.load_export(tmp_path / "drafter")


def test_a_rank_that_hangs_in_a_reduction_ends_the_other(settings, tmp_path):
    command = ours.command("train.yaml", tmp_path, settings | {"steps": 10**6, "rank_timeout": "3s"})
    places = [{"RANK": str(rank), "WORLD_SIZE": "2", "NCCL_HOSTID": f"rank{rank}"} for rank in range(2)]
    ranks = [
        subprocess.Popen(command, env=os.environ | ONE_CARD | p, stderr=subprocess.PIPE, text=True) for p in places
    ]
    try:
        assert any(line.startswith("step 1/") for line in ranks[0].stderr)
        ranks[1].send_signal(19)  # SIGSTOP: its sockets stay open, as those of a machine that vanished do
        start = time.monotonic()
        message = ranks[0].communicate(timeout=60)[1]
        print(f"ended after {time.monotonic() - start:.1f} s")
        assert ranks[0].returncode == 1 and "rank 1 is lost" in message, message
    finally:
        for rank in ranks:
            rank.kill()
