"""The recipes beyond plain DFlash on a GPU. Skipped without one."""

import json

import pytest
import torch

import ours
import real
import references
import tiny
from test_drafter import supervised
from test_gpu import held_out_length, worst_gap
from test_gpu_layouts import as_ranks, succeeded
from test_recipes import drafter_with_weights_that_matter, muon_errors, numbers

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
ALL_CHANGES = {
    "drafter.architecture": "dflash2",
    "drafter.start": "echo",
    "drafter.loss": "kl",
    "drafter.weighting": "dpace",
    "drafter.optimizer": "muon",
}


@pytest.mark.parametrize("changes", [*({k: v} for k, v in ALL_CHANGES.items()), ALL_CHANGES], ids=str)
def test_the_loss_follows_the_cpus(changes, settings, tmp_path):
    gpu, cpu = (ours.train(tmp_path / d, settings | changes | {"device": d}) for d in ["cuda", "cpu"])
    assert worst_gap(gpu, cpu) < 0.02


NEWER = {
    "tv": {"drafter.loss": "tv"},
    "lk": {"drafter.loss": "lk"},
    "shortlist": {"drafter.shortlist": 512},
    "shortlist-kl": {"drafter.shortlist": 512, "drafter.architecture": "dflash2", "drafter.loss": "kl"},
    "shortlist-fp8": {"drafter.shortlist": 512, "drafter.precision": "fp8"},
    "default": real.CHANGES["default"] | {"drafter.shortlist": 512, "drafter.lr": 1e-3},
    "dspark": {"drafter.architecture": "dspark", "pack.block_size": 7},
    "dspark-dpace": {"drafter.architecture": "dspark", "drafter.loss": "ce", "drafter.weighting": "dpace"},
    "dspark-fp8": {"drafter.architecture": "dspark", "drafter.precision": "fp8", "drafter.optimizer": "muon"},
    "lilicorr": {"drafter.architecture": "lilicorr", "pack.block_size": 8},
    "lilicorr-dpace": {"drafter.architecture": "lilicorr", "drafter.loss": "lk", "drafter.weighting": "dpace"},
    # The same kernels, with labels that no rounding of the target's logits decides.
    "lilicorr-ce-l1": {"drafter.architecture": "lilicorr", "drafter.loss": "ce-l1", "drafter.weighting": "dpace"},
    "lilicorr-fp8": {"drafter.architecture": "lilicorr", "drafter.precision": "fp8", "pack.block_size": 8},
}


@pytest.mark.parametrize("name", NEWER)
def test_the_newer_heads_and_losses_follow_the_cpus(name, settings, tmp_path):
    short = settings | {"steps": 12, "pack.anchors": 24, "drafter.layers": 2} | NEWER[name]
    gpu, cpu = (ours.train(tmp_path / device, short | {"device": device}) for device in ["cuda", "cpu"])
    # From noise, LiLiCorr's own terms are means over a handful of slots, and two runs on one GPU part by up to 2.8%.
    assert worst_gap(gpu, cpu, "cross_entropy" if "lilicorr" in name else "loss") < 0.02


@pytest.mark.parametrize("name", [name for name in NEWER if "lilicorr" in name])
def test_lilicorrs_whole_loss_and_its_gradient_are_the_cpus_at_trained_weights(name, settings, tmp_path):
    recipe = settings | {"drafter.layers": 2} | NEWER[name]
    ours.train(tmp_path, recipe | {"steps": 150})
    # Rounding decides one in fifty of `lk`'s labels. Over 8 rows that alone moves the loss by up to 2.4%.
    short = recipe | {"steps": 3, "loader.batch_size": 64, "pack.anchors": 24}
    short |= {"drafter.init": tmp_path / "drafter", "drafter.lr": 0}
    gpu, cpu = (ours.train(tmp_path / device, short | {"device": device}) for device in ["cuda", "cpu"])
    assert worst_gap(gpu, cpu) < 0.02
    assert worst_gap(gpu[:1], cpu[:1], "grad_norm") < 0.05


@pytest.mark.parametrize("architecture", ["dspark", "lilicorr"])
def test_eval_drafts_as_on_a_cpu(architecture, settings, tmp_path):
    recipe = {"drafter.architecture": architecture, "drafter.optimizer": "muon", "drafter.layers": 2}
    ours.train(tmp_path, settings | recipe | {"steps": 300, "pack.block_size": 8, "pack.anchors": 64})
    rows = references.read_lines(ours.data("conversations/gsm8k_test.jsonl"))[-24:]
    files = ["--model", settings["model"], "--drafter", tmp_path / "drafter"]
    files += ["--data", ours.write_lines(tmp_path / "q.jsonl", rows), "--max-new-tokens", "48", "--json"]
    gpu, cpu = (json.loads(ours.output("eval", *files, "--device", device)) for device in ["cuda:0", "cpu"])
    print(f"acceptance length {gpu['acceptance']:.3f}, on a CPU {cpu['acceptance']:.3f}")
    assert gpu["interval"][0] < cpu["acceptance"] < gpu["interval"][1] and gpu["acceptance"] > 1.3


def test_held_out_rows_meet_the_same_average_on_every_layout(settings, tmp_path):
    recipe = settings | NEWER["default"] | {"drafter.layers": 2, "loader.holdout": 32, "loader.eval_every": 15}
    layouts = {"one": {}, "sharded": {"drafter.devices": ["cuda:0"] * 2, "drafter.offload": True}}
    one, sharded = (ours.train(tmp_path / name, recipe | layout) for name, layout in layouts.items())
    assert worst_gap(sharded, one) < 0.02
    assert worst_gap(sharded[14::15], one[14::15], "eval_cross_entropy") < 0.005


def test_muons_update_is_pytorchs(tmp_path):
    folder = tiny.target(tmp_path / "target", "qwen3", hidden_size=128, intermediate_size=320, head_dim=64)
    drafter = drafter_with_weights_that_matter(tmp_path, folder, 4, "dflash2")
    rows = supervised([120] * 8, [[(0, 120)]] * 8, [list(range(119))] * 8)
    found = numbers(folder, drafter, rows, "cuda:0", 999, optimizer="muon", lr=0.01)
    errors = muon_errors(found, drafter, 0.01)
    assert max(errors.values()) < 0.02, errors


def test_replicas_ranks_and_a_resumed_run_follow_one_process(settings, tmp_path):
    settings = settings | ALL_CHANGES | {"drafter.schedule": "constant", "drafter.warmup": 0, "drafter.lr": 3e-4}
    one = ours.train(tmp_path / "one", settings)
    ours.train(tmp_path / "moved", settings | {"steps": 15})
    assert worst_gap(ours.train(tmp_path / "moved", settings | {"drafter.devices": ["cuda:0"] * 3}), one) < 0.005
    succeeded(as_ranks(ours.command("train.yaml", tmp_path / "ranks", settings)))
    assert worst_gap(ours.metrics(tmp_path / "ranks"), one) < 0.005


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_eval_decodes_with_dflash2_as_z_lab_does(precision, settings, tmp_path):
    changes = ALL_CHANGES | {"steps": 400, "target.precision": precision, "drafter.precision": precision}
    ours.train(tmp_path, settings | changes)
    rows, export = references.read_lines(ours.data("conversations/gsm8k_test.jsonl"))[-24:], tmp_path / "drafter"
    ours.output("check", export, "--model", settings["model"])
    files = ["--model", settings["model"], "--drafter", export, "--data", ours.write_lines(tmp_path / "q.jsonl", rows)]
    found = json.loads(ours.output("eval", *files, "--max-new-tokens", "64", "--json"))
    expected = held_out_length(settings["model"], export, 24)
    print(f"acceptance length {found['acceptance']:.3f}, z-lab {expected:.3f}")
    assert found["interval"][0] < expected < found["interval"][1] and found["acceptance"] > 1.5
