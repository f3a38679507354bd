"""Off Hopper, kernels apply the FP8 scales of the products that they read. A CPU does the same when it is limited to
the portable kernels, and must give the same bits as when its products apply them."""

import subprocess

import pytest

import families
import ours
import tiny
from test_drafter import TAPS, export, scrambled, supervised
from test_fp8 import SIZES


def assert_same_either_way(monkeypatch, *arguments, **request):
    expected = ours.numbers(*arguments, fp8=True, **request)
    monkeypatch.setenv("DFLASH_FLOW_PORTABLE", "1")
    found = ours.numbers(*arguments, fp8=True, **request)
    assert expected and [name for name in expected if not found[name].equal(expected[name])] == []


@pytest.mark.parametrize("name", families.FAMILIES)
def test_features_of_each_family(name, tmp_path, monkeypatch):
    assert_same_either_way(
        monkeypatch, families.target(tmp_path, name, intermediate_size=96), [0, 3], tiny.rows([70, 1])
    )


@pytest.mark.parametrize("architecture", ["dflash", "dflash2"])
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_gradients(family, architecture, tmp_path, monkeypatch):
    folder = tiny.target(tmp_path / "target", family, hidden_size=64, **SIZES)
    rows = supervised([90, 41], [[(0, 90)], [(8, 41)]], [list(range(0, 88, 3)), [9, 20, 37]])
    drafter = scrambled(export(tmp_path, folder, rows, 8, architecture=architecture)[0])
    request = {"folder": str(drafter), "gamma": 4.0, "most_blocks": 20}
    assert_same_either_way(monkeypatch, folder, TAPS, rows, drafter=request)


@pytest.mark.parametrize("is_portable", [False, True])
def test_only_then_are_scales_left_to_the_next_kernel(is_portable, tmp_path, monkeypatch):
    monkeypatch.setenv("DFLASH_FLOW_PORTABLE", str(int(is_portable)))
    monkeypatch.setenv("DFLASH_FLOW_PROFILE", "1")
    rows = [{"input_ids": row["ids"], "loss_mask": [1] * 30} for row in tiny.rows([30] * 4)]
    data = ours.write_lines(tmp_path / "rows.jsonl", rows)
    settings = {"model": tiny.target(tmp_path / "target", "qwen3", **SIZES), "data": data, "device": "cpu", "steps": 1}
    settings |= {"target.precision": "fp8", "drafter.precision": "fp8", "drafter.mask_token_id": 7}
    subprocess.run([*ours.command("train.yaml", tmp_path / "run", settings), "--trace", tmp_path / "trace"], check=True)
    trace = (tmp_path / "trace").read_text()
    assert all((name in trace) == is_portable for name in ["UnscaledMatmul", "WithScales", "ScaledMatmulIntoNorm"])
