"""LiLiCorr against Model-Optimizer."""

import json
import subprocess

import pytest
import torch
from safetensors.torch import load_file

import ours
import references
import tiny
from test_drafter import export, supervised
from test_recipes import GAMMA, numbers, worst_gradient

# So few tokens that labels are often among the candidates. The rows are one batch to Model-Optimizer.
VOCABULARY = 14
ROWS = supervised([36, 36], [[(0, 20), (22, 36)], [(5, 36)]], [[0, 3, 8, 11, 18, 25, 29], [5, 6, 12, 19, 24, 27, 33]])
ROWS = [row | {"ids": [3 + token % (VOCABULARY - 4) for token in row["ids"]]} for row in ROWS]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.target(tmp_path_factory.mktemp("target"), "qwen3", head_dim=16, vocab_size=VOCABULARY)


def named_as_there(tensors):
    """Model-Optimizer numbers the modules that the servers, and so our exports, have names for."""
    numbers = {
        "feature_norm": "feature_mlp.0",
        "feature_mlp.up_proj": "feature_mlp.1",
        "feature_mlp.down_proj": "feature_mlp.3",
    }
    numbers |= {"mlp.up_proj": "mlp.0", "mlp.down_proj": "mlp.2"}
    for named, numbered in numbers.items():
        tensors = {name.replace(named, numbered) if "lilicorr" in name else name: x for name, x in tensors.items()}
    return tensors


def converted(folder, config):
    """The target with Model-Optimizer's drafter in it, as an export's config describes that."""
    import modelopt.torch.speculative as speculative

    own = config["dflash_config"]
    sizes = ["num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim", "intermediate_size"]
    sizes += ["rms_norm_eps", "layer_types"]
    settings = {
        "block_size": config["block_size"],
        "mask_token_id": own["mask_token_id"],
        "architecture_config": own | {key: config[key] for key in sizes},
        "use_torch_compile": False,
        "self_logit_distillation": False,
        "loss_objective": "decay",
        "loss_decay_factor": GAMMA,
        "lilicorr_w_ce": 0.25,
        "lilicorr_w_pen": 0.25,
        "lilicorr_w_margin": 0.0,
    }
    model = references.load_target(folder)
    speculative.convert(model, [("dflash", {f"dflash_{key}": value for key, value in settings.items()})])
    return model.train()


def modelopt_backward(model):
    """Leaves the step's gradients in the drafter, and returns the loss and its metrics."""
    ids, mask, anchors = (torch.tensor([row[key] for row in ROWS]) for key in ("ids", "mask", "anchors"))
    model._sample_anchor_positions = lambda *_: (anchors, torch.ones_like(anchors, dtype=torch.bool))
    found = model(input_ids=ids, loss_mask=mask.float())
    found.loss.backward()
    return float(found.loss.detach()), found["lilicorr_metrics"]


NARROW = {"lilicorr_hidden_size": 24, "lilicorr_factor_dim": 10, "lilicorr_num_heads": 3, "lilicorr_vector_eps": 0.4}


@pytest.mark.parametrize(
    ("block_size", "sizes"), [(6, {}), (4, NARROW | {"conv_kernel_size": None, "conv_group_size": None})]
)
def test_loss_and_gradients_equal_model_optimizers(block_size, sizes, folder, tmp_path):
    own = export(tmp_path, folder, ROWS, block_size, layers=2, architecture="lilicorr")[0]
    config = json.loads((own / "config.json").read_text())
    model = converted(folder, config | {"dflash_config": config["dflash_config"] | sizes})
    if not sizes:
        model.dflash_module.load_state_dict(named_as_there(load_file(own / "model.safetensors")))
    torch.manual_seed(2)
    head = tiny.randomise(model.dflash_module).lilicorr
    # Some vectors are then shorter than the narrow head's vector_eps, and some longer.
    for parameter in head.in_head.parameters():
        parameter.data *= 0.2
    model.get_exporter().export(tmp_path / "theirs")
    found = numbers(folder, tmp_path / "theirs", ROWS, most_blocks=100)
    loss, metrics = modelopt_backward(model)
    print(f"loss: {abs(float(found['loss']) / loss - 1):.1e}")
    assert float(found["loss"]) == pytest.approx(loss, rel=1e-4)
    assert metrics["lilicorr_oracle_prefix"] > 0.8 and metrics["lilicorr_penalty"] > 0.05
    assert worst_gradient(named_as_there(found), model.dflash_module) < 1e-4
    checked = subprocess.run([ours.BINARY, "check", tmp_path / "theirs", "--model", folder], capture_output=True)
    assert b"only as lilicorr.feature_norm.weight" in checked.stdout


def test_a_trained_one_has_model_optimizers_acceptance(folder, tmp_path):
    own = export(tmp_path, folder, ROWS, 4, steps=25, layers=2, lr=0.01, architecture="lilicorr")[0]
    model = converted(folder, json.loads((own / "config.json").read_text()))
    model.dflash_module.load_state_dict(named_as_there(load_file(own / "model.safetensors")))
    whole = [row | {"anchors": [a for a in row["anchors"] if sum(row["mask"][a : a + 4]) == 4]} for row in ROWS]
    expected = 1 + modelopt_backward(model)[1]["lilicorr_selected_prefix"]
    assert float(numbers(folder, own, whole)["acceptance"]) == pytest.approx(expected) and expected > 1.5
    ours.output("check", own, "--model", folder)
    gguf = [ours.BINARY, "export", own, "--model", folder, "--format", "gguf", "-o", tmp_path / "drafter.gguf"]
    assert "llama.cpp: no, it has no LiLiCorr" in subprocess.run(gguf, capture_output=True, text=True).stderr


@pytest.mark.parametrize("architecture", ["dspark", "lilicorr"])
def test_in_fp8_the_heads_learn_as_in_f32(architecture, tmp_path):
    target = tiny.target(tmp_path / "target", "qwen3", head_dim=16, hidden_size=64, intermediate_size=64, vocab_size=16)
    recipe = {"steps": 50, "layers": 1, "lr": 3e-3, "loss": "ce", "architecture": architecture}
    runs = (export(tmp_path / name, target, ROWS, 4, precision=name, **recipe)[1] for name in ("auto", "fp8"))
    exact, rounded = (metrics[-1]["accuracy"] for metrics in runs)
    print(f"accuracy: {exact:.3f}, in FP8 {rounded:.3f}")
    assert exact > 0.7 and rounded > 0.95 * exact
