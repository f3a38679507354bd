"""LoRA adapters as the model, against PEFT's `merge_and_unload`."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import ours
import references
import tiny
from test_decoding import PROMPTS
from test_formats import SIZES, distance, in_format, refusal

ATTENTION = {"target_modules": ["q_proj", "v_proj"]}


@torch.no_grad()
def adapt(model, base, folder, **settings):
    """Saves an adapter whose every tensor matters, and returns the merged model."""
    adapted = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | settings))
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter += 0.1 * torch.randn_like(parameter)
    adapted.peft_config["default"].base_model_name_or_path = str(base)
    adapted.save_pretrained(folder)
    return adapted.merge_and_unload().eval().requires_grad_(False)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", ATTENTION),
        ("qwen2", {"target_modules": "all-linear", "use_rslora": True, "bias": "all"}),
        (
            "qwen3",
            {"target_modules": "all-linear", "rank_pattern": {"k_proj": 2}, "alpha_pattern": {r"1\.mlp\..*": 20}},
        ),
        ("qwen3", ATTENTION | {"use_dora": True}),
        ("llama", {"target_modules": ["embed_tokens", "lm_head", "o_proj"]}),
        ("llama", ATTENTION | {"modules_to_save": ["embed_tokens", "lm_head", "input_layernorm"]}),
        ("qwen3_5", {"target_modules": ["q_proj", "in_proj_qkv", "in_proj_b"]}),
    ],
)
def test_features_and_answers(family, settings, tmp_path):
    base, adapter = tiny.target(tmp_path / "base", family, shard="100KB"), tmp_path / "adapter"
    merged = adapt(references.load_target(base), base, adapter, **settings)
    assert distance(adapter, merged) < 1e-5 and distance(base, merged) > 1e-2
    data = ours.write_lines(tmp_path / "prompts.jsonl", [{"input_ids": ids} for ids in PROMPTS[1:7]])
    changes = {
        "model": adapter,
        "data": data,
        "device": "cpu",
        "max_new_tokens": 8,
        "steps": 1,
        "holdout": 1,
        "eval_tokens": 2,
    }
    ours.train(tmp_path / "run", changes | {"layers": 1}, "dflash.yaml")
    assert "vllm serve MERGED " in (tmp_path / "run" / "drafter" / "README.md").read_text()
    for answer in references.read_lines(tmp_path / "run" / "regenerate" / "answers.jsonl"):
        prompt = torch.tensor([answer["input_ids"][: answer["loss_mask"].index(1)]])
        assert (
            answer["input_ids"]
            == merged.generate(prompt, max_new_tokens=8, do_sample=False, eos_token_id=2)[0].tolist()
        )


def test_a_quantised_base(tmp_path):
    merged = adapt(in_format("awq", tmp_path / "base"), tmp_path / "base", tmp_path / "adapter", **ATTENTION)
    assert distance(tmp_path / "adapter", merged) < 1e-5


def test_an_adapter_beside_its_base_is_merged_and_another_adapter_is_another_model(tmp_path, capfd):
    model = tiny.target(tmp_path / "model", "llama")
    assert distance(model, adapt(references.load_target(model), "gone/base", model, **ATTENTION)) < 1e-5
    data = ours.write_lines(tmp_path / "rows.jsonl", [{"input_ids": PROMPTS[5], "loss_mask": [1] * 40}])
    ours.train(tmp_path / "run", {"model": model, "data": data, "device": "cpu", "steps": 1})
    assert "both weights and an adapter" in capfd.readouterr().err
    config = json.loads((model / "adapter_config.json").read_text())
    (model / "adapter_config.json").write_text(json.dumps(config | {"lora_alpha": 7}))
    with pytest.raises(Exception, match="non-zero"):
        ours.train(tmp_path / "run", {"model": model, "data": data, "device": "cpu", "steps": 2})
    assert "model's weights" in capfd.readouterr().err


def test_a_base_on_the_hub_gives_its_tokenizer_and_the_adapter_its_template(tmp_path):
    merged = adapt(references.load_target(references.SMOL), references.SMOL, tmp_path, **ATTENTION)
    assert distance(tmp_path, merged) < 1e-4
    tokenizer, chat = (
        transformers.AutoTokenizer.from_pretrained(references.SMOL),
        references.as_chat({"question": "Hi?", "answer": "Yes."}),
    )
    tokenizer.chat_template = tokenizer.chat_template.replace("SmolLM", "Adapted")
    (tmp_path / "chat_template.jinja").write_text(tokenizer.chat_template)
    assert ours.tokens(tmp_path, [{"messages": chat}])[0]["ids"] == tokenizer.apply_chat_template(chat)["input_ids"]


@pytest.mark.parametrize(
    ("config", "rename", "cause"),
    [
        ({"peft_type": "IA3"}, None, 'peft_type "IA3" is not supported'),
        ({"init_lora_weights": "pissa"}, None, "pissa"),
        ({"target_parameters": ["experts.down_proj"]}, None, "target_parameters"),
        ({"base_model_name_or_path": "/no/such/base"}, None, "base_model_name_or_path cannot be used"),
        ({}, ("layers.1.", "layers.9."), "has no model.layers.9.self_attn.q_proj.weight in the base"),
        ({}, ("1.self_attn.q_proj", "1.mlp.up_proj"), "up_proj.lora_B.weight has the shape"),
        ({}, ("1.self_attn.q_proj.lora_B", "1.self_attn.k_proj.lora_B"), "k_proj.lora_A.weight is missing"),
        ({}, ("model.layers.1.self_attn.q_proj", "lm_head"), "which the model ties"),
    ],
)
def test_what_cannot_be_merged_is_refused(config, rename, cause, tmp_path):
    base = tiny.target(tmp_path / "base", "llama", **SIZES | {"head_dim": 32}, tie_word_embeddings=True)
    adapter = tmp_path / "adapter"
    adapt(references.load_target(base), base, adapter, **ATTENTION)
    path, weights = adapter / "adapter_config.json", adapter / "adapter_model.safetensors"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    if rename:
        save_file({name.replace(*rename): tensor for name, tensor in load_file(weights).items()}, adapter / "new")
        shutil.move(adapter / "new", weights)
    assert cause in refusal(adapter, tmp_path)


def test_a_revision_is_fetched_and_served(tmp_path):
    data = ours.write_lines(tmp_path / "rows.jsonl", [{"input_ids": PROMPTS[4], "loss_mask": [1] * 17}])
    settings = {"model": f"{references.SMOL}@main", "data": data, "device": "cpu", "steps": 1, "drafter.layers": 1}
    ours.train(tmp_path / "run", settings)
    assert f"vllm serve {references.SMOL} --revision main " in (tmp_path / "run" / "drafter" / "README.md").read_text()
    assert "@no-such-branch" in refusal(f"{references.SMOL}@no-such-branch", tmp_path / "run" / "drafter")
