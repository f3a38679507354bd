"""Drafters that speculators itself builds and saves give its logits here, and start a run."""

import sys
from unittest.mock import MagicMock

import pytest
import torch
import transformers
from safetensors.torch import load_file

import ours
import references
import tiny

TAPS, ANCHOR, BLOCK = [0, 2], 20, 4
FULL, SLIDING = "full_attention", "sliding_attention"
DFLASH2 = {"selector_rank": 8, "selector_top_k": 4}


def saved_by_speculators(folder, model, kind, layer_types, **settings):
    sys.modules.setdefault("speculators.train.data", MagicMock())  # it imports a serving stack
    import speculators

    # speculators trains with a window measured from the anchor, and z-lab measures it from each slot. This one is
    # too wide to tell them apart.
    window = {"use_sliding_window": True, "sliding_window": 32} if SLIDING in layer_types else {}
    shape = tiny.SIZES | {"num_hidden_layers": len(layer_types), "layer_types": layer_types, "head_dim": 16}
    layers = transformers.Qwen3Config(**shape, **window, rope_parameters={"rope_type": "default", "rope_theta": 500.0})
    layers._attn_implementation = "sdpa"
    serving = {
        "algorithm": kind,
        "default_proposal_method": "greedy",
        "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": BLOCK - 1}],
        "verifier": {"name_or_path": str(model), "architectures": ["Qwen3ForCausalLM"]},
    }
    config = speculators.SpeculatorModelConfig.registry[kind](
        transformer_layer_config=layers,
        block_size=BLOCK,
        mask_token_id=7,
        aux_hidden_state_layer_ids=[tap + 1 for tap in TAPS],
        speculators_config=serving,
        **{"draft_vocab_size": tiny.VOCABULARY} | settings,
    )
    drafter = tiny.randomise(speculators.SpeculatorModel.registry[kind](config))
    kept = torch.arange(tiny.VOCABULARY - config.draft_vocab_size, tiny.VOCABULARY)
    if len(kept) < tiny.VOCABULARY:
        drafter.load_vocab_mappings(torch.arange(tiny.VOCABULARY) >= kept[0], kept - torch.arange(len(kept)))
    drafter.lm_head.weight.data.fill_(torch.nan)  # only then is it taken from the target
    drafter.load_verifier_weights()
    drafter.eval().save_pretrained(folder)
    return drafter, kept


@pytest.mark.parametrize(
    ("kind", "layer_types", "settings"),
    [
        ("dflash", [FULL, FULL], {}),
        ("dflash", [SLIDING, FULL], {"draft_vocab_size": 100}),
        ("dflash", [SLIDING], {"sliding_window_non_causal": True}),
        ("dflash2", [SLIDING, FULL], DFLASH2),
        ("dflash2", [SLIDING, FULL], DFLASH2 | {"sliding_window_non_causal": False}),
    ],
)
def test_a_drafter_saved_by_speculators_gives_its_logits_and_starts_a_run(kind, layer_types, settings, tmp_path):
    model, theirs = tiny.target(tmp_path / "model", "qwen3", head_dim=16), tmp_path / "theirs"
    drafter, kept = saved_by_speculators(theirs, model, kind, layer_types, **settings)
    (row,) = tiny.rows([30])
    ids = torch.tensor([row["ids"]])
    features = references.features(references.load_target(model), ids, TAPS)
    only_anchor, unused = (torch.arange(30)[None] == ANCHOR).float(), torch.zeros(1, 30, 48)
    expected = drafter._backbone_forward(features, ids, only_anchor, unused, torch.zeros_like(ids), max_anchors=1)[1]

    request = {"folder": str(theirs), "gamma": 1.0, "most_blocks": 1}
    found = ours.numbers(model, TAPS, [row | {"mask": [True] * 30, "anchors": [ANCHOR]}], drafter=request)["logits"]
    error = ours.distance(found.view(BLOCK - 1, -1)[:, kept], expected[0, 1:])
    print(f"logits: {error:.1e}")
    assert error < 1e-4

    data = ours.write_lines(tmp_path / "prompts.jsonl", [{"input_ids": r["ids"]} for r in tiny.rows([5, 9, 17] * 4)])
    changes = {"model": model, "data": data, "device": "cpu", "init": theirs, "lr": 0, "steps": 1}
    ours.train(tmp_path / "run", changes, "adapt.yaml")
    before = load_file(theirs / "model.safetensors")
    after = load_file(tmp_path / "run" / "drafter" / "model.safetensors")
    references.load_export(tmp_path / "run" / "drafter")
    assert all(before[name].bfloat16().equal(tensor) for name, tensor in after.items())
