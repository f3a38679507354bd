"""FP8 on the CPU: its rounding against PyTorch's, what it costs on real weights, and checkpoints stored in it."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import ours
import references
import tiny
from test_drafter import TAPS, export, scrambled, specforge_backward, specforge_model, supervised

SIZES = {"intermediate_size": 80, "head_dim": 16, "vocab_size": 224}


def rounded(x):
    """Each row scaled to E4M3's range and halved until it is bounded, rounded by PyTorch and scaled back."""
    peak, total = x.abs().amax(-1, keepdim=True), x.abs().sum(-1, keepdim=True)
    scale = (peak / 448).clamp(min=1e-30)
    while (is_long := peak / scale * (total / scale) > 240**2).any():
        scale = torch.where(is_long, 2 * scale, scale)
    return (x * scale.reciprocal()).to(torch.float8_e4m3fn).float() * scale


class RoundedLinear(torch.autograd.Function):
    """A linear layer whose three products each take rounded factors."""

    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(x, weight)
        return rounded(x) @ rounded(weight).T

    @staticmethod
    def backward(context, d_out):
        x, weight = context.saved_tensors
        return rounded(d_out) @ rounded(weight.T).T, rounded(d_out.flatten(0, -2).T) @ rounded(x.flatten(0, -2).T).T


def round_products(monkeypatch):
    monkeypatch.setattr(torch.nn.Linear, "forward", lambda layer, x: RoundedLinear.apply(x, layer.weight))


def test_the_imitation_rounds_as_pytorch_does(tmp_path, monkeypatch):
    folder, rows = tiny.target(tmp_path, "qwen3", **SIZES), tiny.rows([9])
    round_products(monkeypatch)
    expected = references.features(references.load_target(folder), torch.tensor([rows[0]["ids"]]), [0])
    assert ours.distance(ours.numbers(folder, [0], rows, fp8=True)["features"], expected) < 1e-4


def test_smollm2s_taps_keep_their_direction():
    pairs = references.read_lines(ours.data("conversations/gsm8k_test.jsonl"))[:4]
    rows, taps = [{"ids": row["ids"]} for row in ours.tokens(references.SMOL, pairs)], [1, 8, 14, 20, 27]
    exact, found = (
        ours.numbers(references.SMOL, taps, rows, fp8=fp8)["features"].view(-1, 5, 576) for fp8 in (False, True)
    )
    cosines = torch.cosine_similarity(exact, found, dim=-1).mean(0)
    print(f"mean cosine by tap: {cosines}")
    assert cosines.min() >= 0.99 and not found.equal(exact)


def test_smollm2_mostly_picks_f32s_tokens_from_an_fp8_kv_cache(tmp_path):
    pairs = references.read_lines(ours.data("conversations/gsm8k_test.jsonl"))[:8]
    rows = [{"messages": references.as_chat(pair)[:1]} for pair in pairs]
    answers = ours.regenerate(tmp_path, references.SMOL, rows, "cpu", precision="fp8", max_new_tokens=24)
    behind = references.behind_likeliest(references.load_target(references.SMOL), answers)
    agreement = float((behind == 0).float().mean())
    print(f"{agreement:.1%} of {len(behind)} tokens are f32's likeliest; {behind.mean():.4f} deviations behind")
    assert agreement > 0.85 and behind.mean() < 0.02


def test_gradients_are_as_close_to_f32_as_specforges_with_the_same_rounding(tmp_path, monkeypatch):
    """Merged matrices share their scales, so the two round differently and only their errors compare."""
    folder = tiny.target(tmp_path / "target", "qwen3", **SIZES)
    rows = supervised([90, 41], [[(0, 90)], [(8, 41)]], [list(range(0, 88, 3)), [9, 20, 37]])
    drafter = scrambled(export(tmp_path, folder, rows, 8)[0])
    found = ours.numbers(
        folder, TAPS, rows, drafter={"folder": str(drafter), "gamma": 4.0, "most_blocks": 20}, fp8=True
    )

    def gradients():
        target = references.load_target(folder)
        model = specforge_model(drafter, target, 8, 4.0)
        specforge_backward(model, target, rows)
        return {name: value.grad for name, value in model.draft_model.named_parameters()}

    exact = gradients()
    round_products(monkeypatch)
    theirs = gradients()
    errors = [torch.tensor([ours.distance(side[name], exact[name]) for name in exact]) for side in (found, theirs)]
    print(f"mean error: ours {errors[0].mean()}, theirs {errors[1].mean()}")
    assert errors[0].mean() <= 1.5 * errors[1].mean() and errors[0].max() <= 1.5 * errors[1].max()


@pytest.mark.parametrize(
    ("config", "suffix", "covered"),
    [
        ({"quant_method": "fp8", "weight_block_size": [32, 32]}, "_scale_inv", (32, 32)),
        ({"quant_method": "compressed-tensors", "format": "float-quantized"}, "_scale", (1, 999)),
        ({"quant_method": "fp8"}, "_scale", (999, 999)),
    ],
)
def test_a_checkpoint_stored_in_fp8_equals_its_widened_self(config, suffix, covered, tmp_path):
    stored, converted = (tiny.target(tmp_path / name, "qwen3", **SIZES) for name in ("stored", "converted"))
    codes, floats = (load_file(folder / "model.safetensors") for folder in (stored, converted))
    for name in [name for name in floats if name.endswith("_proj.weight")]:
        rows, cols = (torch.arange(size) // step for size, step in zip(floats[name].shape, covered, strict=True))
        scales = torch.empty(rows[-1] + 1, cols[-1] + 1).uniform_(0.002, 0.02)
        codes[name], codes[name + suffix] = (floats[name] / scales[rows][:, cols]).to(torch.float8_e4m3fn), scales
        floats[name] = codes[name].float() * scales[rows][:, cols]
    save_file(codes, stored / "new"), save_file(floats, converted / "new")
    for folder in (stored, converted):
        (folder / "new").replace(folder / "model.safetensors")
    path = stored / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": config}))
    for fp8 in (False, True):
        found, expected = (ours.numbers(f, [0, 3], tiny.rows([20]), fp8=fp8)["features"] for f in (stored, converted))
        assert found.equal(expected)
