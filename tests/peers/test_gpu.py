"""All that needs a GPU, apart from `dflash-flow kernels check`. Skipped without one."""

import json
import os
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

import ours
import references
import tiny

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def worst_gap(found, expected, key="loss"):
    assert [(m["rows"], m["tokens"]) for m in found] == [(m["rows"], m["tokens"]) for m in expected]
    gap = max(abs(a[key] / b[key] - 1) for a, b in zip(found, expected, strict=True))
    print(f"largest gap in a step's {key}: {gap:.1e}")
    return gap


def held_out_length(model, export, count):
    """The acceptance length in z-lab's loop, over the last questions."""
    rows = references.read_lines(ours.data("conversations/gsm8k_test.jsonl"))[-count:]
    target, drafter = references.load_target(model), references.load_export(export)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    return references.acceptance_length(drafter, target, tokenizer, [row["question"] for row in rows])


def test_the_loss_follows_the_cpus_and_zlab_decodes_with_the_export(settings, tmp_path):
    gpu, cpu = (ours.train(tmp_path / d, settings | {"device": d, "steps": 200}) for d in ["cuda", "cpu"])
    print(f"loss from {gpu[0]['loss']:.2f} to {gpu[-1]['loss']:.2f}")
    assert worst_gap(gpu, cpu) < 0.02
    length = held_out_length(settings["model"], tmp_path / "cuda" / "drafter", 24)
    print(f"acceptance length: {length:.3f}")
    assert length > 1.1


def test_two_target_replicas_start_cold_ten_times_and_tune_each_key_once(settings, plain, tmp_path):
    def cold(number):
        output = tmp_path / str(number)
        environment = os.environ | {"DFLASH_FLOW_CACHE": str(output / "cache"), "RUST_LOG": "dflash_kernels=debug"}
        command = ours.command("train.yaml", output, settings | {"target.devices": ["cuda:0", "cuda:0"]})
        log = subprocess.run(command, env=environment, check=True, capture_output=True, text=True).stderr
        keys = re.findall(r"tuning\{(.*?)\}: tuned", log)
        assert len(keys) == len(set(keys)) == len(list((output / "cache" / "winners").iterdir())) > 0
        assert "tuned" not in log[log.index("step 1/") :]
        assert worst_gap(ours.metrics(output), plain) < 0.005
        return len(keys)

    with ThreadPoolExecutor(5) as threads:
        counts = set(threads.map(cold, range(10)))
    print(f"keys tuned in each run: {counts}")
    assert len(counts) == 1


def test_a_missing_card_and_a_model_too_large_are_refused(settings, tmp_path):
    def refusal(changes):
        ran = subprocess.run(ours.command("train.yaml", tmp_path, settings | changes), capture_output=True, text=True)
        assert ran.returncode == 1
        return ran.stderr

    assert "cuda:64 does not exist: the driver sees" in refusal({"device": "cuda:64"})
    assert "does not fit on cuda:0" in refusal({"drafter.layers": 64, "drafter.intermediate_size": 2**20})
    assert "must be one of [64, 128, 256, 512], not 96" in refusal({"drafter.head_dim": 96})


def test_the_27b_layers_are_as_close_to_f32_as_transformers_in_bf16(tmp_path):
    config = json.loads(ours.data("configs/Qwen3.6-27B.config.json").read_text())["text_config"]
    config |= {"num_hidden_layers": 5, "layer_types": config["layer_types"][:5], "vocab_size": 1024}
    config |= {"bos_token_id": 1, "eos_token_id": 2}
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.Qwen3_5TextConfig(**config), dtype=torch.bfloat16
        )
    tiny.randomise(model).eval().save_pretrained(tmp_path)
    taps, rows = [0, 2, 3], tiny.rows([1, 63, 64, 65, 200, 2048], 1024)

    def features():
        return torch.cat([references.features(model, torch.tensor([row["ids"]]).cuda(), taps)[0] for row in rows])

    theirs = features()
    model.float()
    expected = features()
    found = ours.numbers(tmp_path, taps, rows, device="cuda:0")["features"].view(expected.shape)
    for tap, our_tap, their_tap, exact in zip(taps, *(t.chunk(3, 1) for t in (found, theirs, expected)), strict=True):
        error, allowed = ours.distance(our_tap, exact), ours.distance(their_tap, exact)
        print(f"tap {tap}: ours {error:.2e}, transformers {allowed:.2e}")
        assert error <= 1.5 * allowed


def test_a_killed_run_goes_on_within_the_spread_between_runs(settings, tmp_path):
    settings = settings | {"steps": 400, "checkpoint": {"every": 20}, "loader.holdout": 16, "drafter.lr": 3e-4}
    with ThreadPoolExecutor(3) as threads:
        first, *others = threads.map(lambda name: ours.train(tmp_path / name, settings), "abc")
    for kill, signal in enumerate([9, 15, 9, 9], 1):
        with subprocess.Popen(ours.command("train.yaml", tmp_path / "killed", settings)) as run:
            while not (tmp_path / "killed" / "checkpoints" / f"step-{60 * kill}").exists():
                assert run.poll() is None
                time.sleep(0.001)
            time.sleep(0.02 * kill)
            run.send_signal(signal)
        assert run.returncode == (-9 if signal == 9 else 143)
    resumed = ours.train(tmp_path / "killed", settings)
    assert [line["step"] for line in resumed] == list(range(1, 401))
    assert worst_gap(resumed, first) <= 2 * max(worst_gap(other, first) for other in others)
    moved = ours.train(tmp_path / "killed", settings | {"device": "cpu", "steps": 403})
    assert worst_gap(moved[400:], ours.train(tmp_path / "a", settings | {"steps": 403})[400:]) < 0.02


def assert_likeliest(model, answers, margin):
    """Every token that we wrote is, but for rounding, the likeliest by transformers in f32."""
    worst = float(references.behind_likeliest(references.load_target(model).cuda(), answers).max())
    print(f"the furthest from the likeliest: {worst:.3f} deviations of the logits")
    assert worst < margin


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_the_whole_path_decodes_as_transformers_and_z_lab_do(precision, settings, tmp_path):
    changes = {"model": settings["model"], "data": settings["data"], "steps": 600, "holdout": 24, "eval_tokens": 64}
    changes |= {"regenerate.devices": ["cuda:0", "cuda:0"], "regenerate.precision": precision}
    ours.train(tmp_path, changes | {"target.precision": precision, "evaluate.precision": precision}, "dflash.yaml")
    answers = references.read_lines(tmp_path / "regenerate" / "answers.jsonl")
    assert_likeliest(settings["model"], answers[::20], 0.15 if precision == "bf16" else 0.8)
    found = json.loads((tmp_path / "evaluate" / "eval.json").read_text())
    drafter, target = references.load_export(tmp_path / "drafter"), references.load_target(settings["model"])
    prompts = [answer["input_ids"][: answer["loss_mask"].index(1)] for answer in answers[-24:]]
    rounds = [n for ids in prompts for n in references.speculate(drafter, target, ids, 64, [1]).acceptance_lengths]
    identical, expected = sum(trial["identical"] for trial in found["prompts"]), sum(rounds) / len(rounds)
    print(
        f"acceptance length {found['acceptance']:.3f}, z-lab {expected:.3f}; {identical} identical; {found['speedup']}"
    )
    assert found["interval"][0] < expected < found["interval"][1] and found["acceptance"] > 1.5


def test_a_hybrid_decodes_and_rolls_back(tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 256, "vocab_size": 256}
    heads = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    model = tiny.target(tmp_path / "model", "qwen3_5_text", torch.bfloat16, **sizes, **heads)
    prompts = [{"input_ids": row["ids"]} for row in tiny.rows([1, 2, 5, 9, 17, 40, 70, 200] * 4)]
    changes = {"model": model, "data": ours.write_lines(tmp_path / "prompts.jsonl", prompts), "steps": 300}
    ours.train(tmp_path / "run", changes | {"held-out.split": "train", "evaluate.rows": 3}, "dflash.yaml")
    trials = json.loads((tmp_path / "run" / "evaluate" / "eval.json").read_text())["prompts"]
    answers = references.read_lines(tmp_path / "run" / "regenerate" / "answers.jsonl")
    for trial in trials:
        prompt, reply = answers[trial["row"] - 1]["input_ids"][: trial["prompt_tokens"]], trial["output_ids"]
        answers.append({"input_ids": prompt + reply, "loss_mask": [0] * len(prompt) + [1] * len(reply)})
    assert_likeliest(model, answers, 0.3)
    assert {1, 2, 3} < {length for trial in trials for length in trial["acceptance_lengths"]}


@pytest.mark.parametrize(("precision", "margin"), [("bf16", 0.01), ("fp8", 0.2)])
@pytest.mark.parametrize(("family", "head_dim"), [("qwen3", 128), ("qwen3_5_text", 256)])
def test_many_rows_decode_as_transformers_does(family, head_dim, precision, margin, tmp_path):
    """So many that attention is one kernel, and that slots are used again. The CPU's FP8 lies up to 0.14 behind."""
    sizes = {"hidden_size": 128, "intermediate_size": 256, "vocab_size": 256, "head_dim": head_dim}
    sizes |= {"num_attention_heads": 8, "num_key_value_heads": 4}
    sizes |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    model = tiny.target(tmp_path / "model", family, torch.bfloat16, **sizes)
    prompts = [{"input_ids": row["ids"]} for row in tiny.rows([1, 2, 5, 9, 17, 40, 70, 120] * 50)]
    settings = {"rows": 160, "max_new_tokens": 40, "precision": precision}
    answers = ours.regenerate(tmp_path, model, prompts, "cuda:0", **settings)
    assert references.behind_likeliest(references.load_target(model).cuda(), answers[::7]).mean() < margin


def test_decoding_can_be_profiled(settings, tmp_path):
    changes = {"model": settings["model"], "rows": 2, "steps": 1, "regenerate.max_new_tokens": 8}
    command = [*ours.command("bench-regenerate.yaml", tmp_path / "run", changes), "--trace", tmp_path / "trace.json"]
    subprocess.run(command, env=os.environ | {"DFLASH_FLOW_PROFILE": "1"}, check=True)
    assert (tmp_path / "trace.json").read_text().count("Sample") >= 8
