"""The families of families.py on a GPU, at the layer widths of published models but with fewer layers and experts."""

import json

import pytest
import torch
import transformers

import ours
import references
import tiny

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

SIGMOID = {"n_routed_experts": 16, "first_k_dense_replace": 1}
GEMMA = {"layer_types": ["sliding_attention", "full_attention"] * 2}
HYBRID = {"num_experts": 32, "layer_types": ["linear_attention", "full_attention"] * 2}
# A published config or else transformers' defaults, and what differs from that.
MODELS = {
    "qwen3_moe": ("Qwen3-30B-A3B-FP8", {"num_experts": 32}),
    "qwen3_5_moe_text": ("Qwen3.5-35B-A3B", HYBRID),
    "qwen3_next": (None, HYBRID),
    "gemma4_text": ("gemma-4-26B-A4B", GEMMA | {"num_experts": 32}),
    "gemma4_text small": (None, GEMMA | {"vocab_size_per_layer_input": 1024, "num_kv_shared_layers": 2}),
    "gpt_oss": ("gpt-oss-20b", {"num_local_experts": 8, "layer_types": GEMMA["layer_types"]}),
    "glm4_moe": (None, SIGMOID | {"head_dim": 128, "use_qk_norm": True, "attention_bias": True}),
    "deepseek_v3": ("Kimi-K2.5", SIGMOID | {"n_routed_experts": 10, "first_k_dense_replace": 2}),
    "glm4_moe_lite": (None, {"n_routed_experts": 16}),
    "minimax_m2": (None, {"num_local_experts": 16, "partial_rotary_factor": 0.5}),
}


@torch.no_grad()
def build(name, folder):
    published, changes = MODELS[name]
    config = json.loads(ours.data(f"configs/{published}.config.json").read_text()) if published else {}
    config = config.get("text_config", config)
    config = {key: config[key] for key in config.keys() - {"model_type", "quantization_config", "auto_map"}}
    config |= {"num_hidden_layers": 4, "vocab_size": 1024, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(name.split()[0], **config | changes | {"tie_word_embeddings": False})
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = tiny.randomise(transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16))
    if "gemma" in name:
        # Its scores have no scale, so trained queries are short.
        for layer in model.model.layers:
            layer.self_attn.q_norm.weight *= layer.self_attn.head_dim**-0.5
    model.eval().save_pretrained(folder)
    return model


@pytest.mark.parametrize("name", MODELS)
def test_features_and_decoding(name, tmp_path, monkeypatch):
    folder, taps, rows = tmp_path / "model", [0, 1, 2], tiny.rows([1, 63, 64, 65, 200, 2048], 1024)
    model = build(name, folder)

    def features():
        return torch.cat([references.features(model, torch.tensor([row["ids"]]).cuda(), taps)[0] for row in rows])

    theirs = features()
    model.float()
    expected = features()
    found = ours.numbers(folder, taps, rows, device="cuda:0")["features"].view(expected.shape)
    by_tap = zip(*(all_taps.chunk(3, 1) for all_taps in (found, theirs, expected)), strict=True)
    ratios = [ours.distance(our_tap, exact) / ours.distance(their_tap, exact) for our_tap, their_tap, exact in by_tap]
    # In FP8 the CPU's imitation, which is checked against PyTorch, gives the error to expect.
    in_fp8 = (ours.numbers(folder, taps, rows[:-1], device=device, fp8=True)["features"] for device in ["cuda", "cpu"])
    error, imitated = (ours.distance(values, expected[:-2048]) for values in in_fp8)
    print(f"{name}: our error over transformers' {max(ratios):.2f}; in FP8 {error:.3f}, and imitated {imitated:.3f}")
    assert max(ratios) <= 1.2 and error <= 1.2 * imitated
    with monkeypatch.context() as portable:
        portable.setenv("DFLASH_FLOW_PORTABLE", "1")
        with_int8 = ours.numbers(folder, taps, rows[:-1], device="cuda", fp8=True)["features"]
    assert ours.distance(with_int8, expected[:-2048]) <= 1.2 * imitated

    prompts = [{"input_ids": row["ids"]} for row in tiny.rows([1, 2, 5, 17, 70, 200] * 2, 1024)]
    changes = {"model": folder, "data": ours.write_lines(tmp_path / "prompts.jsonl", prompts), "max_length": 256}
    changes |= {"max_new_tokens": 48, "steps": 60, "layers": 1, "drafter.intermediate_size": 1024, "drafter.loss": "kl"}
    ours.train(tmp_path / "run", changes | {"held-out.split": "train", "evaluate.rows": 3}, "dflash.yaml")
    trials = json.loads((tmp_path / "run" / "evaluate" / "eval.json").read_text())["prompts"]
    answers = references.read_lines(tmp_path / "run" / "regenerate" / "answers.jsonl")
    for trial in trials:
        prompt, reply = answers[trial["row"] - 1]["input_ids"][: trial["prompt_tokens"]], trial["output_ids"]
        answers.append({"input_ids": prompt + reply, "loss_mask": [0] * len(prompt) + [1] * len(reply)})

    # Rounding flips a near tie between experts now and then, so transformers' own bf16 gives the share to expect.
    def likeliest():
        return torch.cat(
            [
                model(torch.tensor([a["input_ids"][:-1]]).cuda())
                .logits[0]
                .argmax(-1)[torch.tensor(a["loss_mask"][1:]) == 1]
                for a in answers
            ]
        ).cpu()

    with torch.no_grad():
        exact = likeliest()
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, device_map="cuda")
        rounded = likeliest()
    written = torch.tensor(
        [id for a in answers for id, counts in zip(a["input_ids"], a["loss_mask"], strict=True) if counts]
    )
    missed, expected_misses = (float((tokens != exact).float().mean()) for tokens in (written, rounded))
    print(
        f"{name}: {missed:.3f} of our tokens are not the likeliest in f32, and {expected_misses:.3f} of transformers'"
    )
    assert missed <= 1.5 * expected_misses + 0.02
