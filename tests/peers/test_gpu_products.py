"""Passes so large that Hopper multiplies in our own kernel, which tiny models never reach. Skipped without a GPU."""

import pytest
import torch
import transformers

import ours
import references
import tiny
from test_drafter import TAPS, export, scrambled, supervised
from test_fp8 import round_products

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
SIZES = {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 4, "vocab_size": 4096}
HEADS = {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
ROWS = supervised([1024] * 7 + [1000], [[(0, 1024)]] * 8, [list(range(0, 960, 10))] * 8)


@pytest.mark.parametrize("portable", ["0", "1"])
@torch.no_grad()
def test_features_are_as_close_to_f32_as_pytorchs(portable, tmp_path, monkeypatch):
    monkeypatch.setenv("DFLASH_FLOW_PORTABLE", portable)
    folder = tiny.target(tmp_path, "qwen3", torch.bfloat16, **SIZES, **HEADS)

    def features(dtype):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).cuda()
        return torch.cat([references.features(model, torch.tensor([row["ids"]]).cuda(), TAPS)[0] for row in ROWS])

    exact, in_bf16 = features(torch.float32), features(torch.bfloat16)
    round_products(monkeypatch)
    for fp8, theirs, margin in [(False, in_bf16, 1.2), (True, features(torch.float32), 1.05)]:
        found = ours.numbers(folder, TAPS, ROWS, device="cuda:0", fp8=fp8)["features"]
        error, expected = ours.distance(found, exact), ours.distance(theirs, exact)
        print(f"fp8 {fp8}: our error {error:.4f}, PyTorch's {expected:.4f}")
        assert error <= margin * expected


def test_gradients_agree_with_those_of_cublaslts_products(tmp_path, monkeypatch):
    folder = tiny.target(tmp_path / "target", "qwen3", torch.bfloat16, **SIZES, **HEADS)
    drafter = scrambled(export(tmp_path, folder, supervised([9], [[(0, 9)]], [[]]), 16, layers=2)[0])
    request = {"device": "cuda:0", "drafter": {"folder": str(drafter), "gamma": 7.0, "most_blocks": 768}}

    def gradients(fp8):
        found = ours.numbers(folder, TAPS, ROWS, fp8=fp8, **request)
        return {name: value for name, value in found.items() if name.endswith("weight") and "updated" not in name}

    own = [gradients(False), gradients(True)]
    monkeypatch.setenv("DFLASH_FLOW_PORTABLE", "1")
    expected = gradients(False)
    in_bf16, in_fp8, theirs = (
        torch.tensor([ours.distance(side[name], expected[name]) for name in expected])
        for side in (*own, gradients(True))
    )
    print(f"mean error: bf16 {in_bf16.mean():.4f}, FP8 {in_fp8.mean():.4f}, cuBLASLt's FP8 {theirs.mean():.4f}")
    assert in_fp8.mean() <= 1.05 * theirs.mean() and (in_fp8 <= 1.5 * theirs).all()
    # Those also have attention in INT8.
    assert theirs.mean() <= 1.05 * in_fp8.mean() and (theirs <= 1.5 * in_fp8).all()
    # bf16 has four bits more than FP8, and two runs in it differ by the rounding of both.
    assert (in_bf16 <= theirs / 2).all()
