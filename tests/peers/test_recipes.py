"""What goes beyond plain DFlash: D-PACE against SpecForge, DFlash2 and distillation against autograd, and Muon."""

import json
import math

import pytest
import torch
from safetensors.torch import load_file, save_file

import ours
import references
import tiny
from test_drafter import TAPS, export, scrambled, specforge_backward, specforge_model, supervised

GAMMA = 3.0
ROWS = supervised(
    [90, 40, 12], [[(0, 30), (32, 90)], [(8, 40)], [(3, 9)]], [[0, 5, 27, 28, 50, 70, 80, 88], [20, 37], [3, 7]]
)


def numbers(target, drafter, rows=ROWS, device="cpu", most_blocks=5, **recipe):
    training = {"folder": str(drafter), "gamma": GAMMA, "most_blocks": most_blocks, **recipe}
    return ours.numbers(target, TAPS, rows, device=device, drafter=training)


def stored_name(name):
    return name.replace("_codebook.weight", "_codebook")


def worst_gradient(found, model):
    errors = {name: ours.distance(found[stored_name(name)], value.grad) for name, value in model.named_parameters()}
    print(f"worst gradient: {max(errors.values()):.1e}")
    return max(errors.values())


def drafter_with_weights_that_matter(folder, target, block_size, architecture, **shape):
    drafter = export(folder, target, ROWS, block_size, layers=2, architecture=architecture, **shape)[0]
    torch.manual_seed(2)
    model = tiny.randomise(references.load_export(drafter))
    weights = {
        stored_name(name): value * (8 if "codebook" in name else 1) for name, value in model.state_dict().items()
    }
    save_file(weights, drafter / "model.safetensors")
    return drafter


def block_loss(model, target, ids, mask, anchor, loss, weighting):
    """One block through z-lab's modules: its weighted loss, the sum of its weights, and which slots were right."""
    size, table = model.block_size, target.model.embed_tokens.weight
    tokens = torch.tensor([[ids[anchor]] + [model.mask_token_id] * (size - 1)])
    context = references.features(target, torch.tensor([ids]), TAPS)[:, :anchor]
    hidden = model(torch.arange(anchor + size)[None], noise_embedding=table[tokens], target_hidden=context)[0]
    slots = torch.tensor([k for k in range(1, size) if anchor + k < len(ids) and mask[anchor + k]])
    hidden, teacher = hidden[slots], target(torch.tensor([ids])).logits[0, anchor + slots - 1]
    labels = torch.tensor(ids)[anchor + slots] if loss == "ce" else teacher.argmax(-1)
    logits = target.lm_head(hidden)
    losses = surprise = torch.nn.functional.cross_entropy(logits, labels, reduction="none")
    if loss == "kl":
        losses = torch.nn.functional.kl_div(logits.log_softmax(-1), teacher.softmax(-1), reduction="none").sum(-1)
    if loss in ("tv", "lk"):
        losses = references.speculators_loss({"tv": "tv_loss", "lk": "lk_hybrid_loss"}[loss])(logits, teacher)
    right = logits.argmax(-1) == labels
    if selector := getattr(model, "candidate_selector", None):
        candidates = logits.topk(selector.top_k).indices
        has_label = (candidates == labels[:, None]).any(-1)
        candidates[~has_label, -1] = labels[~has_label]
        query = selector.predecessor_codebook(torch.tensor(ids)[anchor + slots - 1]) * selector.hidden_projection(
            hidden
        )
        scores = logits.gather(1, candidates) + (selector.successor_codebook(candidates) @ query[..., None])[..., 0]
        places = (candidates == labels[:, None]).int().argmax(-1)
        losses = losses + torch.nn.functional.cross_entropy(scores, places, reduction="none")
        right = has_label & (scores.argmax(-1) == places)
    weights = torch.exp((1 - slots) / GAMMA)
    if weighting == "dpace":
        weights = ((1 + torch.exp(-surprise.detach())) / 2).cumprod(0).flip(0).cumsum(0).flip(0)
    return (weights * losses).sum(), weights.sum(), right


def autograd(model, target, loss, weighting, rows=ROWS):
    """Leaves the step's gradients in the model, and returns its loss and accuracy."""
    blocks = [block_loss(model, target, r["ids"], r["mask"], a, loss, weighting) for r in rows for a in r["anchors"]]
    losses, weights, right = zip(*blocks, strict=True)
    total = sum(losses) / (len(rows) if weighting == "dpace" else sum(weights))
    total.backward()
    return float(total.detach()), float(torch.cat(right).float().mean())


@pytest.mark.parametrize(("block_size", "most_blocks"), [(16, 100), (4, 3), (32, 2)])
def test_dpace_equals_specforges(block_size, most_blocks, tmp_path):
    folder = tiny.target(tmp_path / "target", "qwen3", head_dim=16)
    # A drafter that has learned these rows a little, so that its probabilities move the weights.
    drafter = export(tmp_path, folder, ROWS, block_size, steps=40, layers=2, lr=0.01, weighting="dpace")[0]
    found, target = numbers(folder, drafter, most_blocks=most_blocks, weighting="dpace"), references.load_target(folder)
    model = specforge_model(drafter, target, block_size, None)
    model.loss_type = "dpace"
    loss, accuracy = specforge_backward(model, target, ROWS)
    print(f"loss: {abs(float(found['loss']) / loss - 1):.1e}")
    assert (float(found["loss"]), float(found["accuracy"])) == pytest.approx((loss, accuracy), rel=1e-4)
    assert accuracy > 0.1 and worst_gradient(found, model.draft_model) < 1e-4


@pytest.mark.parametrize(
    ("architecture", "loss", "weighting", "family", "shape"),
    [
        ("dflash", "kl", "decay", "llama", {}),
        ("dflash", "target-argmax", "decay", "qwen3", {}),
        ("dflash", "kl", "dpace", "qwen3_5_text", {"heads": 4, "kv_heads": 2, "head_dim": 16}),
        ("dflash2", "ce", "decay", "qwen3", {}),
        ("dflash2", "ce", "dpace", "llama", {"sliding_window": 8}),
        ("dflash2", "kl", "dpace", "qwen3", {}),
        ("dflash2", "target-argmax", "decay", "llama", {}),
    ],
)
def test_gradients_equal_autograds_through_z_labs_modules(architecture, loss, weighting, family, shape, tmp_path):
    folder = tiny.target(tmp_path / "target", family)
    drafter = drafter_with_weights_that_matter(tmp_path, folder, 6, architecture, **shape)
    found, model = numbers(folder, drafter, loss=loss, weighting=weighting), references.load_export(drafter)
    expected = autograd(model, references.load_target(folder), loss, weighting)
    print(f"loss: {abs(float(found['loss']) / expected[0] - 1):.1e}")
    assert (float(found["loss"]), float(found["accuracy"])) == pytest.approx(expected, rel=1e-4)
    assert worst_gradient(found, model) < 1e-4


def muon_errors(found, start, lr):
    """How far each tensor's update is from PyTorch's for the same gradient."""
    errors, scale = {}, min(1.0, 1 / float(found["grad_norm"]))
    for name, before in load_file(start / "model.safetensors").items():
        weight = torch.nn.Parameter(before.float().clone())
        weight.grad = found[name].view(weight.shape) * scale
        is_matrix = weight.dim() == 2 and "codebook" not in name and "_head." not in name
        muon = {"adjust_lr_fn": "match_rms_adamw"} if is_matrix else {}
        (torch.optim.Muon if is_matrix else torch.optim.AdamW)([weight], lr=lr, weight_decay=0, **muon).step()
        errors[name] = ours.distance(found[f"updated {name}"].view(weight.shape) - before, weight - before)
    print(f"worst update: {max(errors.values()):.1e}")
    return errors


@pytest.mark.parametrize("architecture", ["dflash", "dflash2"])
def test_muons_update_is_pytorchs(architecture, tmp_path):
    folder = tiny.target(tmp_path / "target", "qwen3", head_dim=16)
    drafter = drafter_with_weights_that_matter(tmp_path, folder, 4, architecture)
    rows = supervised([60] * 8, [[(0, 60)]] * 8, [list(range(59))] * 8)
    errors = muon_errors(numbers(folder, drafter, rows, most_blocks=999, optimizer="muon", lr=0.01), drafter, 0.01)
    assert max(errors.values()) < 0.02, errors


def equilibrating(orthogonalise, fc):
    """PyTorch's Newton-Schulz rounds, with the columns scaled as docs/recipes.md says."""

    def scaled(update, *arguments):
        norms = update.bfloat16().float().norm(dim=0)
        factors = 1 / (norms / norms.square().mean().sqrt() + 1 / 30)
        result = orthogonalise(update.bfloat16() * factors, *arguments)
        return result * factors if update.shape == fc.shape else result

    return scaled


@pytest.mark.parametrize("momentum, equilibrate", [(0.95, False), (0.8, False), (0.85, True)])
def test_a_run_with_muon_follows_pytorchs(momentum, equilibrate, tmp_path, monkeypatch):
    folder = tiny.target(tmp_path / "target", "llama")
    rows = supervised([60] * 4, [[(0, 60)]] * 4, [list(range(59))] * 4)
    start = scrambled(export(tmp_path / "first", folder, rows, 4)[0])
    recipe = {"init": start, "lr": 0.01, "weight_decay": 0.5, "gamma": 2.0, "optimizer": "muon"}
    recipe |= {"momentum": momentum, "equilibrate": equilibrate} if momentum != 0.95 else {}
    trained, metrics = export(tmp_path / "second", folder, rows, 4, steps=10, **recipe)
    target = references.load_target(folder)
    model = specforge_model(start, target, 4, 2.0)
    matrices, rest = ([w for w in model.draft_model.parameters() if w.dim() == dim] for dim in (2, 1))
    if equilibrate:
        fc, name = model.draft_model.fc.weight, "_zeropower_via_newtonschulz"
        assert sum(matrix.shape == fc.shape for matrix in matrices) == 1
        monkeypatch.setattr(torch.optim._muon, name, equilibrating(getattr(torch.optim._muon, name), fc))
    muon = torch.optim.Muon(matrices, weight_decay=0.5, momentum=momentum, adjust_lr_fn="match_rms_adamw")
    for line, optimizers in zip(metrics, [(muon, torch.optim.AdamW(rest, weight_decay=0.5))] * 10, strict=True):
        assert line["loss"] == pytest.approx(specforge_backward(model, target, rows)[0], rel=2e-3)
        torch.nn.utils.clip_grad_norm_(model.draft_model.parameters(), 1.0)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = line["lr"]
            optimizer.step()
            optimizer.zero_grad()
    found, before = load_file(trained / "model.safetensors"), load_file(start / "model.safetensors")
    assert max(ours.distance(found[name], w) for name, w in model.draft_model.named_parameters()) < 5e-3
    assert ours.distance(before["fc.weight"], model.draft_model.fc.weight) > 0.05


def test_the_export_is_the_moving_average_of_each_steps_weights(tmp_path):
    folder = tiny.target(tmp_path / "target", "llama")
    rows = supervised([60] * 4, [[(0, 60)]] * 4, [[0]] * 4)
    data = ours.write_lines(tmp_path / "rows.jsonl", [{"input_ids": r["ids"], "loss_mask": r["mask"]} for r in rows])
    settings = {"model": folder, "data": data, "device": "cpu", "steps": 12, "checkpoint": {"every": 1, "keep": 12}}
    ours.train(tmp_path / "run", settings | {"drafter.average": 0.25, "drafter.lr": 0.02})
    saved = [tmp_path / "run" / "checkpoints" / f"step-{step}" / "drafter" for step in range(1, 13)]
    steps = [load_file(checkpoint / "weights.safetensors") for checkpoint in saved]
    # From the fourth step on, step t weighs as t - 1 choose 3.
    shares = [math.comb(step, 3) / math.comb(12, 4) for step in range(12)]
    exported = load_file(tmp_path / "run" / "drafter" / "model.safetensors")
    for name, found in load_file(saved[-1] / "average.safetensors").items():
        expected = sum(share * weights[name] for share, weights in zip(shares, steps, strict=True))
        assert ours.distance(found, expected) < 1e-6 < ours.distance(steps[-1][name], expected)
        assert torch.equal(exported[name], found.bfloat16())


@pytest.mark.parametrize("precision", ["f32", "fp8"])
def test_the_zero_start_has_silent_layers_and_learns(precision, tmp_path):
    folder = tiny.target(
        tmp_path / "target", "qwen3", hidden_size=64, intermediate_size=128, head_dim=16, vocab_size=224
    )
    rows = supervised([60] * 4, [[(0, 60)]] * 4, [[0]] * 4)
    noise, zero = (
        load_file(export(tmp_path / start, folder, rows, 4, lr=0, start=start)[0] / "model.safetensors")
        for start in ("random", "zero")
    )
    final_norm = 0.3 * references.load_target(folder).model.norm.weight
    assert ours.distance(zero.pop("norm.weight"), final_norm) < 4e-3
    for name, weight in zero.items():
        assert torch.equal(weight, noise[name] * ("o_proj" not in name and "down_proj" not in name)), name
    recipe = {"start": "zero", "optimizer": "muon", "equilibrate": True, "lr": 0.02, "precision": precision}
    trained, metrics = export(tmp_path / "trained", folder, rows, 4, steps=30, **recipe)
    assert metrics[-1]["skipped"] == 0 and metrics[-1]["loss"] < 0.98 * metrics[0]["loss"]
    assert ours.distance(load_file(trained / "model.safetensors")["fc.weight"], zero["fc.weight"]) > 0.5


def test_dflash2_starts_from_a_plain_drafter_with_its_logits(tmp_path):
    folder = tiny.target(tmp_path / "target", "llama")
    plain = export(tmp_path / "plain", folder, ROWS, 4, steps=20, layers=2, lr=0.01)[0]
    grown = export(tmp_path / "grown", folder, ROWS, 4, init=plain, architecture="dflash2", lr=0)[0]
    config = json.loads((grown / "config.json").read_text())
    sizes = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 256, "selector_top_k": 16}
    assert config["architectures"] == ["DFlash2DraftModel"] and sizes.items() < config["dflash_config"].items()
    before, after = numbers(folder, plain), numbers(folder, grown)
    assert ours.distance(after["logits"], before["logits"]) < 1e-5
    assert float(after["accuracy"]) == pytest.approx(float(before["accuracy"]), abs=0.03)
    references.load_export(grown)
