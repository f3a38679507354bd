"""Our GGUF in llama.cpp's server, and `regenerate` and `eval` as that server's clients."""

import functools
import json
import shutil
import subprocess
import time

import pytest

import llama_server
import memorised
import ours
import references
import tiny

ROWS = 40


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    @functools.cache
    def make(kind):
        model = memorised.target(tmp_path_factory.mktemp(kind), kind)
        llama_server.converted(model, model / "target.gguf")
        return model

    return make


def served(model, export, folder, *options):
    """What `eval` says of the server with this export, beside our own decoding of it."""
    file = folder / "drafter.gguf"
    printed = ours.output("export", export, "--format", "gguf", "--model", model, "-o", file, *options)
    flags = printed.split("TARGET.gguf")[1].split()
    with llama_server.serving(model / "target.gguf", *flags, "--metrics") as url:
        arguments = ["--model", model, "--drafter", export, "--data", model / "prompts.jsonl", "--limit", str(ROWS)]
        return json.loads(ours.output("eval", "--server", url, *arguments, "--device", "cpu", "--json"))


def rows_that_differ(own, server):
    """By the reply and by its accepted tokens, which are those that no round ended with."""
    assert len(own) == len(server) == ROWS
    return [
        ours_row["row"]
        for ours_row, theirs in zip(own, server, strict=True)
        if (ours_row["output_ids"], sum(length - 1 for length in ours_row["acceptance_lengths"]))
        != (theirs["output_ids"], theirs["tokens"] - theirs["rounds"])
    ]


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("qwen3", {}),
        ("qwen3", {"drafter.architecture": "dflash2", "steps": 45}),
        ("yarn", {"drafter.architecture": "dspark", "pack.block_size": 7, "steps": 30}),
        ("qwen3", {"drafter.layer_types": ["sliding_attention"] * 2, "drafter.sliding_window": 12}),
        ("llama3", {}),
        ("yarn", {}),
        ("experts", {}),
    ],
)
def test_each_rows_accepted_tokens_are_evals(kind, settings, target, tmp_path):
    model = target(kind)
    export = memorised.drafter(tmp_path / "run", model, settings)
    found = served(model, export, tmp_path, "--f32")
    assert 1.3 < found["acceptance"] < 7
    assert rows_that_differ(found["prompts"], found["server"]["prompts"]) == []
    # In bf16 llama.cpp rounds the drafter's activations, and we do not on a CPU.
    rounded = served(model, export, tmp_path)["server"]
    print(found["acceptance"], found["server"]["acceptance"], rounded["acceptance"])
    assert rounded["acceptance"] == pytest.approx(found["acceptance"], rel=0.02)


def test_taps_that_are_one_off_show(target, tmp_path):
    model = target("qwen3")
    # Trained for longer, it drafts many rows by heart from any taps.
    export = memorised.drafter(tmp_path / "run", model, {"steps": 55})
    shifted = shutil.copytree(export, tmp_path / "shifted", ignore=shutil.ignore_patterns("training.json"))
    tiny.rewrite(shifted, lambda old: old | {"dflash_config": old["dflash_config"] | {"target_layer_ids": [1, 3]}})
    own, other = (served(model, folder, tmp_path, "--f32") for folder in (export, shifted))
    assert rows_that_differ(own["prompts"], own["server"]["prompts"]) == []
    differing = rows_that_differ(own["prompts"], other["server"]["prompts"])
    print(len(differing), "rows differ")
    assert len(differing) > ROWS / 2


def test_regenerate_writes_the_native_answers_and_survives_a_restart(target, tmp_path):
    model = target("qwen3")
    prompts = references.read_lines(model / "prompts.jsonl")
    data = ours.write_lines(tmp_path / "prompts.jsonl", prompts * 5)
    settings = {"model": model, "data": data, "device": "cpu", "steps": 1, "eval_tokens": 4}
    ours.train(tmp_path / "native", settings, "dflash.yaml")
    port = llama_server.free_port()
    journal = tmp_path / "served" / "regenerate"

    def written():
        return sum(part.read_text().count("\n") for part in journal.glob("part-*"))

    with llama_server.serving(model / "target.gguf", port=port) as url:
        command = ours.command("dflash.yaml", tmp_path / "served", settings | {"server": url, "regenerate.rows": 8})
        run = subprocess.Popen(command)
        while written() < 10:
            assert run.poll() is None
            time.sleep(0.01)
    assert written() < 5 * len(prompts) and run.poll() is None
    with llama_server.serving(model / "target.gguf", port=port):
        assert run.wait() == 0
    assert (journal / "answers.jsonl").read_text() == (tmp_path / "native/regenerate/answers.jsonl").read_text()
