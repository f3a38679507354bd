"""Quantised checkpoints, against the weights that the libraries which write them read back."""

import json
import subprocess

import pytest
import torch

import families
import ours
import references
import tiny
from quantisers import FORMATS
from test_decoding import PROMPTS

SIZES = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64, "vocab_size": 256, "num_hidden_layers": 3}
TAPS, ROWS = [0, 1], tiny.rows([40, 3])


def quantise(folder, config, quantiser_of):
    """Stores the matrices for which there is a quantiser, and returns transformers' model with what they now mean."""
    plain, meant = folder.with_name("plain"), {}

    def stored(saved):
        for name in [name for name in saved if quantiser_of(name)]:
            tensors, meant[name] = quantiser_of(name)(saved.pop(name))
            saved |= {name.removesuffix("weight") + suffix: tensor for suffix, tensor in tensors.items()}
        return saved

    plain.mkdir()
    for file in folder.iterdir():
        (plain / file.name).write_bytes(file.read_bytes())
    tiny.rewrite(folder, lambda saved: saved | {"quantization_config": config}, stored)
    tiny.rewrite(plain, None, lambda saved: saved | meant)
    return references.load_target(plain)


def in_format(name, folder):
    config, quantiser = FORMATS[name]
    return quantise(tiny.target(folder, "qwen3", **SIZES), config, lambda name: "_proj" in name and quantiser)


def distance(folder, target, **request):
    expected = torch.cat([references.features(target, torch.tensor([row["ids"]]), TAPS)[0] for row in ROWS])
    return ours.distance(ours.numbers(folder, TAPS, ROWS, **request)["features"], expected)


@pytest.mark.parametrize("name", FORMATS)
def test_features(name, tmp_path):
    target = in_format(name, tmp_path / "model")
    assert distance(tmp_path / "model", target) < 1e-5
    if torch.cuda.is_available():
        assert distance(tmp_path / "model", target, device="cuda") < 2e-2


@pytest.mark.parametrize(
    "name",
    ["modelopt nvfp4", "nvfp4", "mxfp4", "int4", "int4, asymmetric", "awq", "gptq", "gptq, reordered", "gptq_v2"],
)
def test_features_with_weights_kept_in_4_bits(name, tmp_path, capfd):
    model = tmp_path / "model"
    target = in_format(name, model)
    assert distance(model, target, keep_4bit=True) < 1e-5
    if torch.cuda.is_available():
        assert distance(model, target, keep_4bit=True, device="cuda") < 2e-2
    for device in ["cpu", "cuda"][: 1 + torch.cuda.is_available()]:
        kept, expanded = (distance(model, target, keep_4bit=keep, fp8=True, device=device) for keep in [True, False])
        assert kept == pytest.approx(expanded, rel=0.2)
    assert "WARN" not in capfd.readouterr().err


def test_a_matrix_that_is_not_as_declared_is_expanded(tmp_path, capfd):
    config, quantiser = FORMATS["int4"]
    model = tiny.target(tmp_path / "model", "qwen3", **SIZES)
    target = quantise(model, config, lambda name: "_proj" in name and "k_proj" not in name and quantiser)
    assert distance(model, target, keep_4bit=True) < 1e-5
    assert "q_proj.weight is not in the 4-bit format" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("config", "of_attention", "of_others"),
    [
        ({"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}, "modelopt fp8", "modelopt nvfp4"),
        ({"quant_method": "compressed-tensors", "format": "mixed-precision"}, "int8", "int4"),
        (FORMATS["awq"][0], "awq", "awq"),
        ({"quant_algo": "NVFP4", "exclude_modules": ["*self_attn*"]}, "modelopt fp8", "modelopt nvfp4"),
        (FORMATS["gptq, reordered"][0], "gptq, reordered", "gptq, reordered"),
    ],
)
def test_mixed_formats_with_quantised_experts_and_lm_head_answer_as_transformers_does(
    config, of_attention, of_others, tmp_path, capfd
):
    def quantiser_of(name):
        return ("_proj" in name or "lm_head" in name) and FORMATS[of_attention if "attn" in name else of_others][1]

    model = families.target(tmp_path / "model", "qwen3_moe", **SIZES)
    target = quantise(model, config, quantiser_of)
    data = ours.write_lines(tmp_path / "prompts.jsonl", [{"input_ids": ids} for ids in PROMPTS[:6]])
    settings = {
        "model": model,
        "data": data,
        "device": "cpu",
        "max_new_tokens": 12,
        "steps": 2,
        "holdout": 1,
        "eval_tokens": 2,
    }
    keeps = "exclude_modules" in config or "desc_act" in config
    ours.train(tmp_path / "run", settings | {"regenerate.keep_4bit": keeps}, "dflash.yaml")
    log = capfd.readouterr().err
    assert ("kept in 4 bits" in log) == keeps and "4-bit format" not in log
    answers = [
        answer["input_ids"] for answer in references.read_lines(tmp_path / "run" / "regenerate" / "answers.jsonl")
    ]
    expected = [
        target.generate(torch.tensor([ids]), max_new_tokens=12, do_sample=False)[0].tolist() for ids in PROMPTS[:6]
    ]
    assert answers == expected and distance(model, target) < 1e-5


@pytest.mark.parametrize(
    ("name", "tensor", "change"),
    [
        ("modelopt nvfp4", "weight_scale_2", None),
        ("modelopt nvfp4", "weight", lambda tensor: tensor[:, :-8]),
        ("modelopt nvfp4", "weight_scale", lambda tensor: tensor.float()),
        ("modelopt fp8", "weight_scale", lambda _: torch.ones(3, 5)),
        ("nvfp4", "weight_global_scale", None),
        ("mxfp4", "weight_scale", lambda tensor: tensor[:-1]),
        ("int4", "weight_packed", lambda tensor: tensor.T),
        ("int4", "weight_scale", lambda tensor: tensor[:, :0]),
        ("int4, asymmetric", "weight_zero_point", lambda tensor: tensor[:1]),
        ("int8", "weight_scale", None),
        ("awq", "qzeros", lambda tensor: tensor.float()),
        ("awq", "scales", lambda tensor: tensor[:0]),
        ("gptq, 8 bits, reordered", "g_idx", lambda tensor: tensor - 1),
        ("gptq", "qweight", lambda tensor: tensor.T[:-1]),
    ],
)
def test_a_damaged_tensor_is_named(name, tensor, change, tmp_path):
    model, damaged = tmp_path / "model", f"model.layers.1.mlp.down_proj.{tensor}"
    in_format(name, model)

    def damage(saved):
        original = saved.pop(damaged)
        return saved | ({damaged: change(original)} if change else {})

    tiny.rewrite(model, None, damage)
    assert f"the tensor {damaged} " in refusal(model, tmp_path)


@pytest.mark.parametrize(("name", "label"), [("awq", "gptq"), ("gptq", "awq")])
def test_a_mislabelled_checkpoint_is_refused(name, label, tmp_path):
    in_format(name, tmp_path / "model")
    tiny.rewrite(tmp_path / "model", lambda config: config | {"quantization_config": FORMATS[label][0]})
    assert "q_proj.qweight has the shape" in refusal(tmp_path / "model", tmp_path)


def refusal(model, folder):
    """What a run says that must fail."""
    data = folder / "rows.jsonl"
    data.write_text(json.dumps({"input_ids": ROWS[0]["ids"], "loss_mask": [1] * 40}))
    settings = {"model": model, "data": data, "device": "cpu", "target.taps": TAPS, "steps": 1}
    ran = subprocess.run(ours.command("train.yaml", folder / "run", settings), capture_output=True, text=True)
    assert ran.returncode and "panic" not in ran.stderr
    return ran.stderr
