"""Granite's four multipliers against transformers: in the features, the teacher logits and decoding."""

import pytest
import torch

import ours
import references
import tiny
from test_decoding import PROMPTS, TOKENS, assert_as_z_lab, assert_samples_follow_the_target, evaluate, trained
from test_features import worst_distance
from test_fp8 import SIZES, round_products
from test_gpu import assert_likeliest
from test_recipes import autograd, drafter_with_weights_that_matter, numbers, worst_gradient

MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.11,
    "logits_scaling": 0.7,
}


@pytest.mark.parametrize("config", [{}, MULTIPLIERS, MULTIPLIERS | {"attention_bias": True, "mlp_bias": True}])
def test_features(config, tmp_path):
    assert worst_distance(tiny.target(tmp_path, "granite", **config), [0, 2, 3], tiny.rows([200, 1, 65])) < 1e-4


def test_features_in_fp8(tmp_path, monkeypatch):
    folder, rows = tiny.target(tmp_path, "granite", **SIZES, **MULTIPLIERS), tiny.rows([9])
    round_products(monkeypatch)
    expected = references.features(references.load_target(folder), torch.tensor([rows[0]["ids"]]), [0])
    assert ours.distance(ours.numbers(folder, [0], rows, fp8=True)["features"], expected) < 1e-4


def test_the_teacher_logits_are_scaled_and_the_drafters_embedding_and_logits_are_not(tmp_path):
    folder = tiny.target(tmp_path / "target", "granite", tie_word_embeddings=True, **MULTIPLIERS)
    drafter = drafter_with_weights_that_matter(tmp_path, folder, 6, "dflash")
    found, model = numbers(folder, drafter, loss="kl"), references.load_export(drafter)
    expected = autograd(model, references.load_target(folder), "kl", "decay")
    assert (float(found["loss"]), float(found["accuracy"])) == pytest.approx(expected, rel=1e-4)
    assert worst_gradient(found, model) < 1e-4


def test_greedy_decoding_and_sampling(tmp_path):
    model, export, data = trained(tmp_path, "granite", {}, eos_token_id=None, **MULTIPLIERS)
    drafter, target = references.load_export(export), references.load_target(model)
    assert_as_z_lab(evaluate(model, export, data), drafter, target, PROMPTS, TOKENS, None)
    assert_samples_follow_the_target(model, export, 1.0, 0, 1.0, tmp_path)
    assert "SGLang takes no granite target" in ours.output("check", export, "--model", model)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "vocab_size": 256}
    model, rows = (
        tiny.target(tmp_path / "model", "granite", torch.bfloat16, **sizes, **MULTIPLIERS),
        tiny.rows([200, 65]),
    )
    exact, imitated, in_bf16, in_fp8 = (
        ours.numbers(model, [0, 3], rows, fp8=fp8, device=device)["features"]
        for device in ["cpu", "cuda"]
        for fp8 in [False, True]
    )
    # Two roundings to FP8 soon part ways, so only their errors compare.
    assert ours.distance(in_bf16, exact) < 2e-2 and ours.distance(in_fp8, exact) < 1.2 * ours.distance(imitated, exact)
    data = ours.write_lines(tmp_path / "prompts.jsonl", [{"input_ids": ids} for ids in PROMPTS])
    ours.train(tmp_path / "run", {"model": model, "data": data}, "dflash.yaml")
    assert_likeliest(model, references.read_lines(tmp_path / "run" / "regenerate" / "answers.jsonl"), 0.3)
