"""Decoding against z-lab's loop and transformers' `generate`, and sampling against the target's own distribution."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import ours
import references
import tiny

PROMPTS = [row["ids"] for row in tiny.rows([1, 2, 5, 9, 17, 40, 70, 3, 12, 33] * 3)]
TOKENS = 45
# From noise a short run learns its rows by heart, which gives the long rounds that these tests require.
MEMORISE = {"drafter.start": "random"}


def evaluate(model, drafter, data, *options, tokens=TOKENS):
    arguments = ["--model", model, "--drafter", drafter, "--data", data, "--max-new-tokens", str(tokens)]
    return json.loads(ours.output("eval", *arguments, "--device", "cpu", "--json", *options))


def trained(folder, family, drafter, **config):
    """A tiny target, its prompts, and a drafter that has learned its replies well enough to be right now and then."""
    model = tiny.target(folder / "model", family, **config)
    data = ours.write_lines(folder / "prompts.jsonl", [{"input_ids": ids} for ids in PROMPTS])
    settings = {"model": model, "data": data, "device": "cpu", "max_new_tokens": TOKENS, "steps": 120, "lr": 6e-3}
    ours.train(folder / "run", settings | MEMORISE | drafter, "dflash.yaml")
    return model, folder / "run" / "drafter", data


def assert_as_z_lab(found, drafter, target, prompts, tokens, stop):
    rounds = []
    for trial, prompt in zip(found["prompts"], prompts, strict=True):
        expected = references.speculate(drafter, target, prompt, tokens, stop)
        assert trial["output_ids"] == expected.output_ids[0, len(prompt) :].tolist()
        assert trial["acceptance_lengths"] == expected.acceptance_lengths and trial["identical"]
        rounds += expected.acceptance_lengths
    assert found["acceptance"] == pytest.approx(sum(rounds) / len(rounds)) and max(rounds) > 2 and min(rounds) == 1
    assert found["slots"][0] == pytest.approx(sum(length > 1 for length in rounds) / len(rounds))
    assert found["interval"][0] < found["acceptance"] < found["interval"][1] and found["speedup"] > 0


@pytest.mark.parametrize(
    ("family", "drafter", "config"),
    [
        ("llama", {}, {}),
        ("qwen3", {"drafter.sliding_window": 12}, {"head_dim": 16}),
        ("qwen2", {"block_size": 3}, {}),
        ("llama", {"drafter.architecture": "dflash2"}, {}),
        ("qwen3", {"drafter.architecture": "dflash2", "drafter.sliding_window": 12, "drafter.loss": "kl"}, {}),
    ],
)
def test_every_round_is_z_labs(family, drafter, config, tmp_path):
    model, export, data = trained(tmp_path, family, drafter, **config)
    found = evaluate(model, export, data)
    assert_as_z_lab(found, references.load_export(export), references.load_target(model), PROMPTS, TOKENS, [2])
    assert evaluate(model, export, data, "--rows", "7")["prompts"] == found["prompts"]


def test_the_first_run_on_smollm2_decodes_as_z_lab_does(tmp_path):
    ours.train(tmp_path / "run", {"device": "cpu"} | MEMORISE, "dflash.yaml")
    rows = references.read_lines(ours.ROOT / "pipelines" / "data" / "sample.jsonl")[-7:-3]
    chats = [row["messages"][: [m["role"] for m in row["messages"]].index("assistant")] for row in rows]
    data = ours.write_lines(tmp_path / "prompts.jsonl", [{"messages": chat} for chat in chats])
    tokenizer, export = transformers.AutoTokenizer.from_pretrained(references.SMOL), tmp_path / "run" / "drafter"
    prompts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in chats]
    found, target = evaluate(references.SMOL, export, data, tokens=32), references.load_target(references.SMOL)
    assert_as_z_lab(found, references.load_export(export), target, prompts, 32, [tokenizer.eos_token_id])


@pytest.mark.parametrize(
    ("family", "config"), [("qwen3_5", {}), ("qwen3_5_text", {}), ("mistral", {"sliding_window": 7})]
)
def test_the_tokens_are_those_of_generate(family, config, tmp_path):
    drafter = {"drafter.heads": 4, "drafter.kv_heads": 2, "drafter.head_dim": 16}
    model, export, data = trained(tmp_path, family, drafter, **config)
    found, target = evaluate(model, export, data, "--rows", "4"), references.load_target(model)
    answers = references.read_lines(tmp_path / "run" / "regenerate" / "answers.jsonl")
    for trial, prompt in zip(found["prompts"], PROMPTS, strict=True):
        expected = target.generate(torch.tensor([prompt]), max_new_tokens=TOKENS, do_sample=False, eos_token_id=2)
        assert prompt + trial["output_ids"] == expected[0].tolist()
        assert len(trial["output_ids"]) < 2 or expected[0].tolist() in [answer["input_ids"] for answer in answers]
    # Rounds that keep only a part of their block are those that roll the recurrent state back.
    assert {1, 2, 3} < {length for trial in found["prompts"] for length in trial["acceptance_lengths"]}


def assert_samples_follow_the_target(model, export, temperature, top_k, top_p, tmp_path):
    prompt, count, target = PROMPTS[3], 6000, references.load_target(model)
    data = ours.write_lines(tmp_path / "same.jsonl", [{"input_ids": prompt}] * count)
    options = [f"--temperature={temperature}", f"--top-k={top_k}", f"--top-p={top_p}", "--rows=256"]
    trials = evaluate(model, export, data, *options, tokens=3)["prompts"]
    assert all(trial["identical"] for trial in trials) and any(2 in trial["acceptance_lengths"] for trial in trials)
    drawn = torch.tensor([prompt + trial["output_ids"] for trial in trials])
    warpers = [transformers.TemperatureLogitsWarper(temperature), transformers.TopKLogitsWarper(top_k or 999)]
    warp = transformers.LogitsProcessorList([*warpers, transformers.TopPLogitsWarper(top_p)])
    for position in range(len(prompt), len(prompt) + 3):
        probabilities = warp(None, target(drawn[:, :position]).logits[:, -1]).softmax(-1).double()
        assert (probabilities.gather(1, drawn[:, position, None]) > 0).all()
        # Pearson's test, over the tokens that are expected often enough for it.
        expected, seen = probabilities.sum(0), torch.bincount(drawn[:, position], minlength=tiny.VOCABULARY)
        statistic = ((seen - expected) ** 2 / expected)[expected > 5]
        assert torch.special.gammaincc(torch.tensor(len(statistic) / 2), statistic.sum() / 2) > 1e-3


@pytest.mark.parametrize(("temperature", "top_k", "top_p"), [(1.0, 0, 1.0), (0.7, 20, 0.9), (1.5, 0, 0.5)])
def test_sampling_with_a_drafter_keeps_the_targets_distribution(temperature, top_k, top_p, tmp_path):
    model, export, _ = trained(tmp_path, "llama", {}, eos_token_id=None)
    assert_samples_follow_the_target(model, export, temperature, top_k, top_p, tmp_path)


def test_a_drafter_in_speculators_layout_decodes_alike_and_starts_a_run(tmp_path):
    model, export, data = trained(tmp_path, "qwen3", {"drafter.sliding_window": 12}, head_dim=16)
    config, theirs = json.loads((export / "config.json").read_text()), tmp_path / "theirs"
    own = {key: config.pop(key) for key in ["dflash_config", "block_size", "num_target_layers", "architectures"]}
    outer = {
        "architectures": ["DFlashSpeculator"],
        "speculators_model_type": "dflash",
        "transformer_layer_config": config,
        "aux_hidden_state_layer_ids": [tap + 1 for tap in own["dflash_config"]["target_layer_ids"]],
        "mask_token_id": own["dflash_config"]["mask_token_id"],
        "block_size": own["block_size"],
        "draft_vocab_size": tiny.VOCABULARY,
    }
    shutil.copytree(export, theirs)
    (theirs / "config.json").write_text(json.dumps(outer))
    borrowed = {"embed_tokens.weight": torch.zeros(tiny.VOCABULARY, 48), "t2d": torch.ones(tiny.VOCABULARY).bool()}
    save_file(load_file(export / "model.safetensors") | borrowed, theirs / "model.safetensors")
    assert evaluate(model, theirs, data)["prompts"] == evaluate(model, export, data)["prompts"]
    settings = {"model": model, "data": data, "device": "cpu", "init": theirs, "lr": 0, "steps": 1}
    ours.train(tmp_path / "adapted", settings, "adapt.yaml")
    for name in ["config.json", "model.safetensors"]:
        assert (tmp_path / "adapted" / "drafter" / name).read_bytes() == (export / name).read_bytes()
