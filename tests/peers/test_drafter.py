"""The drafter's loss, gradients and updates against SpecForge, and its export against z-lab's code."""

import json

import pytest
import torch
from safetensors.torch import load_file

import ours
import references
import tiny
from test_features import LLAMA3, YARN

FULL, SLIDING = "full_attention", "sliding_attention"
TAPS = [0, 2]


def supervised(lengths, spans, anchors):
    rows = tiny.rows(lengths)
    for row, parts, drawn in zip(rows, spans, anchors, strict=True):
        row["mask"] = [any(start <= i < end for start, end in parts) for i in range(len(row["ids"]))]
        row["anchors"] = drawn
    return rows


def export(folder, target, rows, block_size, steps=1, **drafter):
    """Trains on token rows with every possible anchor, and returns the export and the metrics."""
    folder.mkdir(exist_ok=True)
    data = ours.write_lines(folder / "rows.jsonl", [{"input_ids": r["ids"], "loss_mask": r["mask"]} for r in rows])
    settings = {"model": target, "data": data, "device": "cpu", "steps": steps, "target.taps": TAPS}
    settings |= {"pack.block_size": block_size, "pack.anchors": 4096, "loader.max_length": 2048}
    settings |= {f"drafter.{key}": value for key, value in drafter.items()}
    return folder / "run" / "drafter", ours.train(folder / "run", settings)


def scrambled(folder):
    """Gives an export weights that all matter, in f32."""
    torch.manual_seed(2)
    config = (folder / "config.json").read_text()
    tiny.randomise(references.load_export(folder)).save_pretrained(folder)
    (folder / "config.json").write_text(config)
    return folder


def specforge_model(folder, target, block_size, gamma):
    drafter_class, wrapper_class = references.specforge()
    drafter = drafter_class.from_pretrained(folder, dtype=torch.float32, attn_implementation="sdpa")
    embedding = target.model.embed_tokens
    return wrapper_class(drafter, target.lm_head, embedding, drafter.mask_token_id, block_size, "sdpa", 4096, gamma, 0)


def specforge_backward(model, target, rows):
    """Leaves the step's gradients in the model, and returns its loss and accuracy."""
    losses, weights, correct, counted = [], 0.0, 0.0, 0.0
    for row in rows:
        ids, anchors = torch.tensor([row["ids"]]), torch.tensor([row["anchors"]])
        model._sample_anchor_positions = lambda *_, a=anchors: (a, torch.ones_like(a, dtype=torch.bool))
        found = model(ids, references.features(target, ids, TAPS), torch.tensor([row["mask"]]).float())[2]
        losses.append(found["loss_terms"][0])
        weights += 1 if model.loss_type == "dpace" else found["loss_terms"][1]
        correct += found["ratio_metrics"]["acc"][0]
        counted += found["ratio_metrics"]["acc"][1]
    loss = sum(losses) / weights
    loss.backward()
    return float(loss), float(correct / counted)


@pytest.mark.parametrize(
    ("layer_types", "block_size", "most_blocks"),
    [
        ([FULL, FULL], 16, 100),
        ([SLIDING, SLIDING], 4, 3),
        ([SLIDING, FULL, SLIDING], 5, 100),
        ([FULL], 2, 7),
        ([FULL], 32, 4),
    ],
)
def test_loss_and_gradients_equal_specforges(layer_types, block_size, most_blocks, tmp_path):
    folder = tiny.target(tmp_path / "target", "qwen3", head_dim=16)
    rows = supervised(
        [90, 40, 12], [[(0, 30), (36, 90)], [(8, 40)], [(3, 9)]], [[0, 5, 27, 28, 50, 70, 80, 88], [37], [3, 7]]
    )
    shape = {"layers": len(layer_types), "layer_types": layer_types} | (
        {"sliding_window": 8} if SLIDING in layer_types else {}
    )
    drafter = scrambled(export(tmp_path, folder, rows, block_size, **shape)[0])
    found = ours.numbers(folder, TAPS, rows, drafter={"folder": str(drafter), "gamma": 3.0, "most_blocks": most_blocks})
    target = references.load_target(folder)
    model = specforge_model(drafter, target, block_size, 3.0)
    loss, accuracy = specforge_backward(model, target, rows)
    errors = {name: ours.distance(found[name], value.grad) for name, value in model.draft_model.named_parameters()}
    print(f"loss: {abs(float(found['loss']) / loss - 1):.1e}, worst gradient: {max(errors.values()):.1e}")
    assert float(found["loss"]) == pytest.approx(loss, rel=1e-4)
    assert float(found["accuracy"]) == pytest.approx(accuracy, abs=1e-6)
    assert len(errors) == 3 + 11 * len(layer_types)
    assert max(errors.values()) < 1e-4, errors


def test_a_warm_started_run_follows_specforge_with_torchs_adamw(tmp_path):
    folder = tiny.target(tmp_path / "target", "llama")
    rows = supervised([30, 21], [[(4, 30)], [(0, 21)]], [list(range(4, 29)), list(range(20))])
    start = scrambled(export(tmp_path / "first", folder, rows, 4)[0])
    recipe = {"init": start, "lr": 3e-3, "weight_decay": 0.5, "clip": 0.7, "gamma": 2.0, "warmup": 0.25}
    trained, metrics = export(tmp_path / "second", folder, rows, 4, steps=12, **recipe)
    target = references.load_target(folder)
    model = specforge_model(start, target, 4, 2.0)
    optimizer = torch.optim.AdamW(model.draft_model.parameters(), weight_decay=0.5)
    for line in metrics:
        loss, accuracy = specforge_backward(model, target, rows)
        norm = float(torch.nn.utils.clip_grad_norm_(model.draft_model.parameters(), 0.7))
        assert (line["loss"], line["grad_norm"], line["accuracy"]) == pytest.approx((loss, norm, accuracy), rel=1e-4)
        optimizer.param_groups[0]["lr"] = line["lr"]
        optimizer.step()
        optimizer.zero_grad()
    weights = load_file(trained / "model.safetensors")
    assert max(ours.distance(weights[name], w.bfloat16()) for name, w in model.draft_model.named_parameters()) < 1e-3


@pytest.mark.parametrize(
    ("family", "config", "is_causal"),
    [
        ("qwen3", {"head_dim": 16}, None),
        ("qwen3", {"head_dim": 16, "rope_parameters": YARN}, True),
        ("llama", {"rope_parameters": LLAMA3}, False),
        ("qwen3_5_text", {}, None),
    ],
)
def test_zlab_gets_our_logits_from_the_export_alone(family, config, is_causal, tmp_path):
    """Sliding and full layers mixed, window 8, block 4, at position 1000."""
    folder = tiny.target(tmp_path / "target", family, **config)
    (row,) = supervised([1010], [[(990, 1010)]], [[1000]])
    shape = {"layers": 3, "layer_types": [SLIDING, FULL, SLIDING], "sliding_window": 8}
    drafter = export(tmp_path, folder, [row], 4, steps=8, lr=0.02, **shape)[0]
    if is_causal is not None:
        path = drafter / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"is_causal": is_causal}))
    found = ours.numbers(folder, TAPS, [row], drafter={"folder": str(drafter), "gamma": 1.0, "most_blocks": 1})
    target, model = references.load_target(folder), references.load_export(drafter)
    ids = torch.tensor([row["ids"]])
    block = torch.tensor([[row["ids"][1000]] + [model.mask_token_id] * (model.block_size - 1)])
    context = references.features(target, ids[:, :1000], model.target_layer_ids)
    hidden = model(torch.arange(1004)[None], noise_embedding=target.model.embed_tokens(block), target_hidden=context)
    error = ours.distance(found["logits"], model.compute_logits(hidden[0, 1:], target.lm_head))
    print(f"logits: {error:.1e}")
    assert error < 1e-4
    assert {tensor.dtype for tensor in load_file(drafter / "model.safetensors").values()} == {torch.bfloat16}


def test_zlab_decodes_with_the_first_pipelines_drafter(tmp_path):
    metrics = ours.train(tmp_path, {"device": "cpu", "steps": 4})
    assert metrics[-1]["loss"] < metrics[0]["loss"]
    target, drafter = references.load_target(references.SMOL), references.load_export(tmp_path / "drafter")
    prompt = torch.tensor([[1, 4093, 198, 4898, 314, 260, 6376, 4461, 47, 2, 198, 1, 520, 9531, 198]])
    assert drafter.mask_token_id == 16
    assert drafter.spec_generate(target, prompt, 12, [2]).equal(
        target.generate(prompt, max_new_tokens=12, do_sample=False)
    )
