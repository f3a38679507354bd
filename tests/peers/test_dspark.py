"""DSpark against SpecForge, and the losses on the acceptance rate against speculators."""

import importlib
import json
import shutil
import subprocess

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import ours
import references
import tiny
from test_drafter import TAPS, export
from test_recipes import GAMMA, ROWS, autograd, drafter_with_weights_that_matter, muon_errors, numbers, worst_gradient


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.target(tmp_path_factory.mktemp("target"), "qwen3", head_dim=16)


def specforge_drafter(drafter):
    references.specforge()
    config = transformers.AutoConfig.from_pretrained(drafter, attn_implementation="sdpa")
    model = importlib.import_module("specforge.modeling.draft.dspark").DSparkDraftModel(config)
    model.load_state_dict(load_file(drafter / "model.safetensors"))
    return model.float()


def scrambled_dspark(folder, target, block_size):
    drafter = export(folder, target, ROWS, block_size, layers=2, architecture="dspark")[0]
    torch.manual_seed(2)
    weights = tiny.randomise(specforge_drafter(drafter)).state_dict()
    save_file(
        {name: value * (8 if "w1" in name else 1) for name, value in weights.items()}, drafter / "model.safetensors"
    )
    return drafter


def specforge_backward(model, target):
    """Leaves the step's gradients in the drafter, and returns its loss and accuracy."""
    training = importlib.import_module("specforge.algorithms.common.dflash_family_model")
    arguments = (target.lm_head, target.model.embed_tokens, model.mask_token_id, model.block_size, "sdpa", 4096, GAMMA)
    wrapper = training.OnlineDSparkModel(model, *arguments)
    losses, weights, correct, counted = 0, 0, 0, 0
    for row in ROWS:
        ids, anchors = torch.tensor([row["ids"]]), torch.tensor([row["anchors"]])
        wrapper._sample_anchor_positions = lambda *_, a=anchors: (a, torch.ones_like(a, dtype=torch.bool))
        inputs = references.features(target, ids, TAPS), torch.tensor([row["mask"]]).float()
        loss, _, metrics = wrapper(ids, *inputs, target.model(ids).last_hidden_state)
        ratios = metrics["ratio_metrics"]
        losses += loss * ratios["ce_loss"][1]
        weights += ratios["ce_loss"][1]
        correct += ratios["acc"][0]
        counted += ratios["acc"][1]
    (losses / weights).backward()
    return float((losses / weights).detach()), float(correct / counted)


@pytest.mark.parametrize(("block_size", "most_blocks"), [(7, 100), (2, 3), (31, 5)])
def test_loss_and_gradients_equal_specforges(block_size, most_blocks, folder, tmp_path):
    drafter = scrambled_dspark(tmp_path, folder, block_size)
    found, model = numbers(folder, drafter, most_blocks=most_blocks), specforge_drafter(drafter)
    expected = specforge_backward(model, references.load_target(folder))
    print(f"loss: {abs(float(found['loss']) / expected[0] - 1):.1e}")
    assert (float(found["loss"]), float(found["accuracy"])) == pytest.approx(expected, rel=1e-4)
    assert worst_gradient(found, model) < 1e-4


def test_a_run_reports_specforges_loss_and_accuracy(folder, tmp_path):
    trained = export(tmp_path / "first", folder, ROWS, 5, steps=30, layers=1, lr=0.01, architecture="dspark")[0]
    found = numbers(folder, trained)
    expected = specforge_backward(specforge_drafter(trained), references.load_target(folder))
    assert (float(found["loss"]), float(found["accuracy"])) == pytest.approx(expected, rel=1e-4) and expected[1] > 0.1
    (line,) = export(tmp_path / "second", folder, ROWS, 5, init=trained, layers=1)[1]
    assert len(line["slot_accuracy"]) == 5 and line["acceptance"] > 1.1


@pytest.mark.parametrize(
    ("architecture", "loss", "weighting"),
    [("dflash", "tv", "decay"), ("dflash", "lk", "dpace"), ("dflash2", "lk", "decay")],
)
def test_tv_and_lk_equal_speculators(architecture, loss, weighting, folder, tmp_path):
    drafter = drafter_with_weights_that_matter(tmp_path, folder, 6, architecture)
    found, model = numbers(folder, drafter, loss=loss, weighting=weighting), references.load_export(drafter)
    expected = autograd(model, references.load_target(folder), loss, weighting)
    print(f"loss: {abs(float(found['loss']) / expected[0] - 1):.1e}")
    assert (float(found["loss"]), float(found["accuracy"])) == pytest.approx(expected, rel=1e-4)
    assert worst_gradient(found, model) < 1e-4


def test_muon_leaves_the_markov_head_to_adamw(folder, tmp_path):
    drafter = scrambled_dspark(tmp_path, folder, 4)
    errors = muon_errors(numbers(folder, drafter, optimizer="muon", lr=0.01), drafter, 0.01)
    assert max(error for name, error in errors.items() if "_head." in name) < 1e-3


def test_other_trainers_layouts_give_the_same_drafter(folder, tmp_path):
    own = scrambled_dspark(tmp_path, folder, 4)
    config = json.loads((own / "config.json").read_text())
    inner = config["dflash_config"]
    heads = {key: value for key, value in config.items() if "markov" in key or "confidence" in key or "anchor" in key}
    backbone = {key: value for key, value in config.items() if key not in {*heads, *inner, "dflash_config"}}
    speculators = {"speculators_model_type": "dspark", "transformer_layer_config": backbone, "block_size": 4}
    speculators |= {"aux_hidden_state_layer_ids": [tap + 1 for tap in TAPS], "mask_token_id": inner["mask_token_id"]}
    layouts = {
        "deepspec": {key: value for key, value in config.items() if key != "dflash_config"},
        "specforge": backbone | {"architectures": ["DSparkDraftModel"], "dflash_config": inner},
        "speculators": speculators | heads,
    }
    expected = numbers(folder, own)["loss"]
    for name, layout in layouts.items():
        other = shutil.copytree(own, tmp_path / name, ignore=shutil.ignore_patterns("training.json"))
        tiny.rewrite(other, lambda _, new=layout: new, lambda old: old | {"lm_head.weight": torch.ones(211, 48)})
        assert numbers(folder, other)["loss"] == expected, name
    ours.output("check", tmp_path / "deepspec", "--model", folder)
    refusal = subprocess.run([ours.BINARY, "check", tmp_path / "specforge", "--model", folder], capture_output=True)
    assert b"markov_rank is missing at the top level" in refusal.stdout


def test_it_grows_from_a_plain_drafter_with_that_ones_labels(folder, tmp_path):
    plain = export(tmp_path / "plain", folder, ROWS, 4, steps=20, layers=1, lr=0.01)[0]
    grown = export(tmp_path / "grown", folder, ROWS, 4, init=plain, layers=1, architecture="dspark", lr=0)[0]
    assert json.loads((grown / "config.json").read_text())["sample_from_anchor"] is False
    assert ours.distance(numbers(folder, grown)["logits"], numbers(folder, plain)["logits"]) < 0.01
