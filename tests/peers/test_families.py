"""The families with experts, latent attention or Gemma's layers, against transformers in f32."""

import re
import subprocess

import pytest
import torch
import transformers
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import families
import ours
import references
import tiny
from families import FAMILIES
from test_decoding import MEMORISE, PROMPTS, assert_samples_follow_the_target, evaluate
from test_features import worst_distance
from test_fp8 import rounded
from test_recipes import autograd, drafter_with_weights_that_matter, numbers, worst_gradient
from tiny import rewrite

TAPS, ROWS = [0, 1, 3], tiny.rows([200, 1, 65])
DRAFTER = {"drafter.heads": 4, "drafter.kv_heads": 2, "drafter.head_dim": 16, "drafter.layers": 2}


def features(folder, rows=ROWS, taps=TAPS, **request):
    return ours.numbers(folder, taps, rows, **request)["features"]


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        *((name, {}) for name in FAMILIES),
        (
            "qwen3_moe",
            {"norm_topk_prob": False, "decoder_sparse_step": 2, "use_sliding_window": True, "sliding_window": 9},
        ),
        ("qwen3_moe", {"num_experts": 64, "num_experts_per_tok": 1, "moe_intermediate_size": 12}),
        ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False}),
        ("gemma4 dense", {"attention_bias": True, "tie_word_embeddings": True}),
    ],
)
def test_features(name, changes, tmp_path):
    assert worst_distance(families.target(tmp_path, name, **changes), TAPS, ROWS) < 1e-4


def test_all_tokens_go_to_one_expert(tmp_path):
    folder = families.target(tmp_path, "gpt_oss", num_experts_per_tok=1)
    favour = torch.tensor([0, 0, 0, 0, 100.0, 0])
    rewrite(folder, tensors=lambda saved: {name: favour if "router.bias" in name else saved[name] for name in saved})
    assert worst_distance(folder, TAPS, ROWS) < 1e-4


@pytest.mark.parametrize("name", FAMILIES)
def test_greedy_answers_are_those_of_generate_with_and_without_a_drafter(name, tmp_path):
    model, prompts, tokens = families.target(tmp_path / "model", name), PROMPTS[:8], 24
    data = ours.write_lines(tmp_path / "prompts.jsonl", [{"input_ids": ids} for ids in prompts])
    settings = {"model": model, "data": data, "device": "cpu", "max_new_tokens": tokens, "steps": 80, "lr": 6e-3}
    settings |= {"max_length": 256, "holdout": 1, "block_size": 6, "eval_tokens": 4}
    ours.train(tmp_path / "run", settings | MEMORISE | DRAFTER, "dflash.yaml")
    export, target = tmp_path / "run" / "drafter", references.load_target(model)
    trials = evaluate(model, export, data, "--rows=3", "--max-length=256", tokens=tokens)["prompts"]
    for trial, prompt in zip(trials, prompts, strict=True):
        expected = target.generate(torch.tensor([prompt]), max_new_tokens=tokens, do_sample=False, eos_token_id=2)
        assert prompt + trial["output_ids"] == expected[0].tolist() and trial["identical"]
    lengths = {length for trial in trials for length in trial["acceptance_lengths"]}
    assert 1 in lengths and lengths & {2, 3, 4, 5}
    checked = ours.output("check", export, "--model", model)
    assert ("SGLang takes no" in checked) == (name in ["glm4_moe", "minimax_m2"])
    references.load_export(export)


def test_gemmas_logits_are_capped_for_the_teacher_and_for_sampling_and_the_drafters_embedding_is_raw(tmp_path):
    model = families.target(tmp_path / "model", "gemma4 with experts", eos_token_id=None, final_logit_softcapping=1.5)
    drafter = drafter_with_weights_that_matter(tmp_path, model, 6, "dflash")
    found, reference = numbers(model, drafter, loss="kl"), references.load_export(drafter)
    expected = autograd(reference, references.load_target(model), "kl", "decay")
    assert (float(found["loss"]), float(found["accuracy"])) == pytest.approx(expected, rel=1e-4)
    assert worst_gradient(found, reference) < 1e-4
    assert_samples_follow_the_target(model, drafter, 0.5, 0, 1.0, tmp_path)


def test_experts_in_fp8_round_as_pytorch_does(tmp_path, monkeypatch):
    folder, rows = families.target(tmp_path, "qwen3_moe", intermediate_size=80), tiny.rows([9])
    target = references.load_target(folder)

    def product(x, weight):
        return rounded(x) @ rounded(weight).T

    def experts(module, x, chosen, weights):
        def one(token, expert):
            gate, up = product(x[token], module.gate_up_proj[expert]).chunk(2)
            return product(torch.nn.functional.silu(gate) * up, module.down_proj[expert])

        return torch.stack([weights[t] @ torch.stack([one(t, e) for e in chosen[t]]) for t in range(len(x))])

    monkeypatch.setattr(torch.nn.Linear, "forward", lambda layer, x: product(x, layer.weight))
    monkeypatch.setattr(type(target.model.layers[0].mlp.experts), "forward", experts)
    expected = references.features(target, torch.tensor([rows[0]["ids"]]), [0])
    assert ours.distance(features(folder, rows, [0], fp8=True), expected) < 1e-4


@pytest.mark.parametrize("name", FAMILIES)
def test_fp8_keeps_most_tokens_direction(name, tmp_path):
    """The median, since rounding sends some tokens to other experts."""
    folder = families.target(tmp_path, name, intermediate_size=96)
    exact, found = (features(folder, taps=[1], fp8=fp8).view(266, -1) for fp8 in (False, True))
    assert torch.cosine_similarity(exact, found).median() > 0.95 and not found.equal(exact)


def stacked(tensors):
    """Each layer's experts as two tensors."""
    stacks = {name: tensor for name, tensor in tensors.items() if not re.search(r"experts\.\d", name)}
    for prefix in {name.split("experts.")[0] + "experts." for name in tensors.keys() - stacks.keys()}:
        gate, up, down = (
            torch.stack([tensors[f"{prefix}{expert}.{part}_proj.weight"] for expert in range(9)])
            for part in ["gate", "up", "down"]
        )
        stacks |= {f"{prefix}gate_up_proj": torch.cat([gate, up], 1), f"{prefix}down_proj": down}
    assert len(stacks) < len(tensors)
    return stacks


def nested(model_type, prefix, head="lm_head.weight"):
    """What makes a language model's config and tensors those of a model with a vision tower."""

    def tensors(saved):
        moved = {name.replace("model.", prefix, 1).replace("lm_head.weight", head): saved[name] for name in saved}
        return moved | {"vision_tower.encoder.layers.0.weight": torch.ones(3)}

    return lambda text: {"model_type": model_type, "text_config": text}, tensors


def without(config, *keys):
    return {key: value for key, value in config.items() if key not in keys}


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("qwen3_moe", [(lambda config: without(config, "num_local_experts") | {"num_experts": 9}, None)]),
        ("qwen3_5_moe", [(None, stacked), nested("qwen3_5_moe", "model.language_model.")]),
        (
            "gemma4 with experts",
            [
                (lambda config: without(config, "per_layer_config") | families.K_IS_V, None),
                nested("gemma4", "model.language_model."),
            ],
        ),
        ("deepseek_v3", [(lambda config: config | {"model_type": "kimi_k2", "scoring_func": "sigmoid"}, None)]),
        ("deepseek_v3", [nested("kimi_k25", "language_model.model.", "language_model.lm_head.weight")]),
        (
            "minimax_m2",
            [
                (
                    lambda config: (
                        without(config, "rope_parameters", "partial_rotary_factor")
                        | {"rotary_dim": 8, "rope_theta": 5e6, "attn_type_list": [1] * 5}
                    ),
                    None,
                )
            ],
        ),
    ],
)
def test_the_published_layout_gives_what_transformers_own_does(name, changes, tmp_path):
    expected = features(families.target(tmp_path, name))
    for config, tensors in changes:
        rewrite(tmp_path, config, tensors)
    assert features(tmp_path).equal(expected)


def test_stacked_experts_stored_in_fp8_blocks(tmp_path):
    def stored(saved, as_fp8):
        generator = torch.Generator().manual_seed(0)
        for name in [name for name in saved if name.endswith("_proj")]:
            count, height, width = saved[name].shape
            scales = torch.rand(count, -(-height // 20), -(-width // 20), generator=generator) + 0.5
            codes = saved[name].to(torch.float8_e4m3fn)
            each = scales.repeat_interleave(20, 1).repeat_interleave(20, 2)[:, :height, :width]
            saved |= {name: codes, f"{name}_scale_inv": scales} if as_fp8 else {name: codes.float() * each}
        return saved

    declared = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [20, 20]}}
    plain, fp8 = (families.target(tmp_path / name, "qwen3_moe") for name in ["plain", "fp8"])
    rewrite(plain, None, lambda saved: stored(stacked(saved), False))
    rewrite(fp8, lambda config: config | declared, lambda saved: stored(stacked(saved), True))
    assert features(fp8).equal(features(plain))


def test_mxfp4_is_read_as_transformers_reads_it(tmp_path, capfd):
    def stored(saved, as_mxfp4):
        generator = torch.Generator().manual_seed(0)
        for name in [name for name in saved if name.endswith("_proj")]:
            count, inputs, outputs = saved.pop(name).shape
            blocks = torch.randint(256, (count, outputs, inputs // 32, 16), generator=generator, dtype=torch.uint8)
            scales = torch.randint(121, 126, blocks.shape[:3], generator=generator, dtype=torch.uint8)
            packed = {f"{name}_blocks": blocks, f"{name}_scales": scales}
            saved |= packed if as_mxfp4 else {name: convert_moe_packed_tensors(blocks, scales).float()}
        return saved

    plain, mxfp4 = (families.target(tmp_path / name, "gpt_oss") for name in ["plain", "mxfp4"])
    rewrite(plain, None, lambda saved: stored(saved, False))
    rewrite(
        mxfp4,
        lambda config: config | {"quantization_config": {"quant_method": "mxfp4"}},
        lambda saved: stored(saved, True),
    )
    assert features(mxfp4).equal(features(plain)) and worst_distance(plain, TAPS, ROWS) < 1e-4
    declared = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}
    rewrite(mxfp4, lambda config: config | {"quantization_config": declared})
    assert features(mxfp4, keep_4bit=True).equal(features(plain)) and "WARN" not in capfd.readouterr().err


def test_rows_past_glm_5s_index_topk_are_refused_without_its_weights(tmp_path):
    model = families.target(tmp_path / "model", "glm_moe_dsa")
    (model / "model.safetensors").unlink()
    data = ours.write_lines(
        tmp_path / "rows.jsonl", [{"input_ids": row["ids"], "loss_mask": [1] * 40} for row in tiny.rows([40])]
    )
    command = ours.command(
        "train.yaml", tmp_path / "run", {"model": model, "data": data, "device": "cpu", "loader.max_length": 301}
    )
    ran = subprocess.run(command, capture_output=True, text=True)
    assert ran.returncode and "index_topk" in ran.stderr and "set max_length to 300 or less" in ran.stderr


@pytest.mark.parametrize(
    ("config", "pipeline"),
    [
        ("Qwen3.6-35B-A3B-NVFP4", "qwen3.6-35b-a3b"),
        ("gemma-4-26B-A4B", "gemma-4-26b-a4b"),
        ("gpt-oss-20b", "gpt-oss-20b"),
    ],
)
def test_the_shipped_pipeline_and_the_one_that_init_writes_fit_an_h100(config, pipeline, tmp_path):
    transformers.AutoTokenizer.from_pretrained(references.SMOL).save_pretrained(tmp_path)
    (tmp_path / "config.json").write_bytes(ours.data(f"configs/{config}.config.json").read_bytes())
    shipped = ours.ROOT / "pipelines"
    ours.output("init", tmp_path, "--model", tmp_path, "--data", shipped / "data" / "sample.jsonl", "--gpus=1xH100")
    for path in [tmp_path / "dflash.yaml", shipped / f"{pipeline}.yaml"]:
        plan = ours.output("plan", path, f"--set=model={tmp_path}", "--gpus=1xH100")
        assert plan.count("(H100): needs") == 3 and "DOES NOT FIT" not in plan


@pytest.mark.parametrize(
    ("config", "advice"), [("gemma-4-26B-A4B", r"lacks \d.*would fit --gpus 2xRTX"), ("Kimi-K2.5", "--gpus 8xH200")]
)
def test_init_writes_nothing_for_gpus_that_are_too_small(config, advice, tmp_path):
    (tmp_path / "config.json").write_bytes(ours.data(f"configs/{config}.config.json").read_bytes())
    data = ours.write_lines(tmp_path / "prompts.jsonl", [{"input_ids": ids} for ids in PROMPTS])
    command = [ours.BINARY, "init", tmp_path, "--model", tmp_path, "--data", data, "--gpus"]
    ran = subprocess.run([*command, "1xRTX-4090"], capture_output=True, text=True)
    assert ran.returncode == 1 and re.search(advice, ran.stderr) and not (tmp_path / "dflash.yaml").exists()
    for gpus in re.findall(r"--gpus (\S+)", ran.stderr):
        subprocess.run([*command, gpus], check=True)
        (tmp_path / "dflash.yaml").unlink()


@pytest.mark.parametrize(("gpus", "fits"), [("1xRTX-4090", True), ("1xL4", False)])
def test_init_says_when_it_falls_back_to_a_leaner_recipe(gpus, fits, tmp_path):
    (tmp_path / "config.json").write_bytes(ours.data("configs/Qwen3-8B.config.json").read_bytes())
    data = ours.write_lines(tmp_path / "prompts.jsonl", [{"input_ids": ids} for ids in PROMPTS])
    command = [ours.BINARY, "init", tmp_path, "--model", tmp_path, "--data", data, "--gpus", gpus]
    said = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    written = (tmp_path / "dflash.yaml").read_text()
    assert ('optimizer: "muon"' in written) == ("shortlist" in written) == fits
    assert ("The best recipe does not fit" in said) != fits
