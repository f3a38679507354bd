"""Process plugins, well and badly behaved, and the example in Rust."""

import itertools
import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest
import torch
import transformers

import ours
import references
import tiny

PLUGINS = ours.ROOT / "pipelines" / "plugins"
LENGTHS = [20, 45, 33, 64, 9, 50, 31, 40, 28, 37]


@pytest.fixture
def settings(tmp_path):
    rows = [{"input_ids": row["ids"], "loss_mask": [1] * len(row["ids"])} for row in tiny.rows(LENGTHS)]
    data = ours.write_lines(tmp_path / "rows.jsonl", rows)
    return {"model": tiny.target(tmp_path / "model", "qwen3", head_dim=16), "data": data, "device": "cpu", "steps": 6}


def plugin(folder, body):
    """The command of a node whose class has this body. The helper beside it is the one that the program prints."""
    (folder / "dflash_plugin.py").write_text(ours.output("python-helper"))
    file = folder / f"plugin{len(list(folder.glob('plugin*')))}.py"
    head = "import os, struct, subprocess, sys, time\nfrom dflash_plugin import *\nprint('hello')\nclass It(Node):\n"
    file.write_text(head + textwrap.indent(textwrap.dedent(body), "    ") + "\nrun(It)\n")
    return [sys.executable, str(file)]


def survivors(folder):
    """The processes whose command line names the folder, once they have had a moment to go."""
    for _ in range(100):
        found = subprocess.run(["pgrep", "-af", f"{folder}/"], capture_output=True, text=True).stdout
        if not found:
            break
        time.sleep(0.05)
    return found


def losses(lines):
    return [line["loss"] for line in lines if line["node"] == "drafter"]


@pytest.mark.parametrize("model", ["tiny", "distilled", "hybrid", references.SMOL])
def test_the_transformers_target_gives_the_native_losses(model, settings, tmp_path):
    if model == "hybrid":
        settings |= {"model": tiny.target(tmp_path / "hybrid", "qwen3_5"), "target.devices": ["cpu:0", "cpu:1"]}
    elif model == "distilled":
        settings |= {"drafter.loss": "kl"}
    elif model != "tiny":
        settings = {"model": model, "device": "cpu", "steps": 3, "loader.batch_size": 2}
    native = losses(ours.train(tmp_path / "native", settings))
    found = losses(ours.train(tmp_path / "plugin", settings, "transformers-target.yaml"))
    print("largest gap", max(abs(a - b) for a, b in zip(found, native, strict=True)))
    assert found == pytest.approx(native, abs=1e-4)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("granite", {"logits_scaling": 4.0}),
        ("gemma4_text", {"final_logit_softcapping": 2.0, "head_dim": 16, "global_head_dim": 32}),
    ],
)
def test_the_transformers_target_distils_from_scaled_and_capped_logits(family, config, settings, tmp_path):
    small = {"hidden_size_per_layer_input": 0} if family == "gemma4_text" else {}
    settings |= {"model": tiny.target(tmp_path / family, family, **config, **small), "drafter.loss": "kl"}
    # A family has a drafter shape of its own, so both start from one export.
    ours.train(tmp_path / "first", settings)
    settings |= {"drafter.init": tmp_path / "first" / "drafter"}
    native = losses(ours.train(tmp_path / "native", settings))
    found = losses(ours.train(tmp_path / "plugin", settings, "transformers-target.yaml"))
    assert found == pytest.approx(native, abs=1e-4)


@pytest.mark.parametrize("family", ["gpt2", "olmoe"])
def test_z_lab_decodes_with_a_drafter_for_an_architecture_that_we_lack(family, settings, tmp_path):
    sizes = {"num_experts": 4, "num_experts_per_tok": 2} if "moe" in family else {}
    settings["model"] = tiny.target(tmp_path / family, family, **sizes)
    refused = subprocess.run(ours.command("train.yaml", tmp_path / "a", settings), capture_output=True, text=True)
    assert refused.returncode == 1 and "transformers-target.yaml" in refused.stderr
    found = losses(ours.train(tmp_path / "b", settings | {"steps": 30}, "transformers-target.yaml"))
    assert found[-1] < found[0] - 0.3
    target = transformers.AutoModelForCausalLM.from_pretrained(settings["model"]).eval()
    drafter, prompt = references.load_export(tmp_path / "b" / "drafter"), torch.tensor([[5, 6, 7]])
    decoded = references.speculate(drafter, target, prompt[0].tolist(), 12, None).output_ids
    assert torch.equal(decoded, target.generate(prompt, max_new_tokens=12, do_sample=False, eos_token_id=None))


def test_the_row_filter_drops_rows_and_its_state_survives_a_resume(settings, tmp_path):
    ours.train(tmp_path / "out", settings | {"steps": 3}, "row-filter.yaml")
    lines = ours.train(tmp_path / "out", settings, "row-filter.yaml")
    dropped = [line["dropped"] for line in lines if line["node"] == "filter"]
    assert (len(dropped), dropped[2], dropped[5]) == (6, 4, 8)
    kept = sum(length for length in LENGTHS if length >= 32)
    assert sum(line["tokens"] for line in lines if line["node"] == "drafter") == 2 * kept


def test_features_and_items_of_their_own_cross_between_plugins_unchanged(settings, tmp_path):
    wrap = """
    def process(self, item):
        return Item(item.rows, {"x": item.tensors["features"]}, {"word": self.params["word"], "on": self.device})
    """
    unwrap = """
    def process(self, item):
        assert item.data["word"] == "$(a); b" and item.data["on"] in ("cpu:0", "cpu:1")
        return Item(item.rows, {"features": item.tensors["x"]})
    """

    def node(body, takes, gives):
        ports = {"inputs": {"in": takes}, "outputs": {"out": gives}, "params": {"word": "$(a); b"}}
        return {"kind": "process", "devices": ["cpu:0", "cpu:1"], "params": {"command": plugin(tmp_path, body)} | ports}

    # Between plugins, the name of a drafter's metrics is one like any other.
    nodes = {"wrap": node(wrap, "features", "metrics"), "unwrap": node(unwrap, "metrics", "features")}
    chain = ["loader", "target", "wrap", "unwrap", "pack", "drafter"]
    edges = [{"from": a, "to": b} for a, b in itertools.pairwise(chain)]
    settings |= {"loader.micro_batch_tokens": 64}
    more = [f"--set=nodes.{name}={json.dumps(node)}" for name, node in nodes.items()]
    subprocess.run([*ours.command("train.yaml", tmp_path / "out", settings | {"edges": edges}), *more], check=True)
    assert losses(ours.metrics(tmp_path / "out")) == losses(ours.train(tmp_path / "plain", settings))


def test_a_source_of_its_own_feeds_the_target(settings, tmp_path):
    body = """
    def describe(self):
        return {"steps": 4, "rows": {"model": self.params["model"], "most_tokens": 20, "most_rows": 1}}
    def next_step(self):
        return [Item([Row(n, list(range(n, n + 20)), [True] * 20)]) for n in (1, 2)] if self.step <= 4 else None
    """
    params = {"command": plugin(tmp_path, body), "outputs": {"rows": "rows"}, "params": {"model": "${model}"}}
    source = f"--set=nodes.loader={json.dumps({'kind': 'process', 'params': params})}"
    subprocess.run([*ours.command("train.yaml", tmp_path / "out", settings), source], check=True)
    assert [line["tokens"] for line in ours.metrics(tmp_path / "out")] == [40] * 4


def test_the_protocol_can_be_spoken_without_the_helper(settings, tmp_path):
    script = tmp_path / "echo.mjs"
    script.write_text("""
    import { createInterface } from "node:readline";
    for await (const line of createInterface(process.stdin)) {
      const { id, inputs } = JSON.parse(line);
      console.log(JSON.stringify({ id, protocol: 1, outputs: inputs }));
    }""")
    echoed = ours.train(tmp_path / "out", settings | {"filter.command": ["node", script]}, "row-filter.yaml")
    assert losses(echoed) == losses(ours.train(tmp_path / "plain", settings))


RAW = "import dflash_plugin; out = dflash_plugin._PIPES[1]; out.write({}); out.flush(); time.sleep(99)"
FAULTS = {
    "raises": ("raise ValueError('no such thing')", ["failed in process: ValueError: no such thing", "status: 1"]),
    "exits": ("os._exit(7)", ["ended without answering process", "exit status: 7"]),
    "segfaults": ("os.kill(os.getpid(), 11)", ["ended without answering", "SIGSEGV"]),
    "hangs": ("time.sleep(99)", ["did not answer process within 3s", "SIGKILL"]),
    "rubbish": (RAW.format(r"b'\xff\x1b[2J rubbish\n'"), ['rubbish", which is not a line of JSON']),
    "oversized": (RAW.format("b'x' * (80 << 20)"), ["a line of over 64 MiB"]),
    "shape": ("return Item(item.rows, {'features': self.allocate('f32', [3, 5])})", ["of the shape [3, 5], but must"]),
    "outside": ("t = item.tensors['features']; t.offset = 1 << 40; return item", ["passes the shared memory's"]),
    "token": ("item.rows[0].input_ids[0] = 999; return item", ["token 999, outside the target's vocabulary"]),
    "too many": ("return Item(item.rows * 2, item.tensors)", ["were planned for"]),
}


def with_node(command, settings, output):
    ports = {"inputs": {"in": "features"}, "outputs": {"out": "features"}}
    node = {"kind": "process", "params": {"command": command, "timeout": "3s"} | ports}
    edges = [{"from": a, "to": b} for a, b in [("loader", "target"), ("target", "mine"), ("mine", "pack")]]
    settings = settings | {"edges": [*edges, {"from": "pack", "to": "drafter"}]}
    return [*ours.command("train.yaml", output, settings), f"--set=nodes.mine={json.dumps(node)}"]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_plugin_at_fault_ends_the_run_and_leaves_nothing(fault, settings, tmp_path):
    action, parts = FAULTS[fault]
    body = f"""
    def process(self, item):
        subprocess.Popen([sys.executable, "-c", "import time; time.sleep(99)", __file__])
        print("last words")
        {action}
    """
    before = set(Path("/dev/shm").iterdir())
    command = with_node(plugin(tmp_path, body), settings, tmp_path / "out")
    ran = subprocess.run(command, capture_output=True, text=True, timeout=60)
    error = ran.stderr[ran.stderr.index("error: mine: the plugin") :]
    assert ran.returncode == 1 and all(part in error for part in [*parts, "It ended with", "| last words"]), error
    assert "\x1b" not in ran.stderr and not survivors(tmp_path) and set(Path("/dev/shm").iterdir()) <= before


@pytest.mark.parametrize("signals", [[signal.SIGKILL], [signal.SIGINT, signal.SIGTERM]])
def test_no_plugin_outlives_a_run_that_is_ended_at_once(signals, settings, tmp_path):
    command = plugin(tmp_path, "def process(self, item):\n    print('busy')\n    time.sleep(99)")
    command = [*with_node(command, settings, tmp_path / "out"), "--set=nodes.mine.params.timeout=99s"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as run:
        for number, awaited in zip(signals, ["busy", "a second signal exits"], strict=False):
            assert any(awaited in line for line in run.stderr)
            os.killpg(run.pid, number)
        assert run.wait(15) in (-signal.SIGKILL, 128 + signal.SIGTERM)
    assert not survivors(tmp_path)


def test_the_rust_example_tunes_its_kernel_in_the_shared_registry(settings, tmp_path):
    command = ours.command("plugins/rust/pipeline.yaml", tmp_path / "out", settings | {"loader.batch_size": 10})
    environment = os.environ | {"DFLASH_FLOW_CACHE": str(tmp_path / "cache")}
    subprocess.run([ours.BUILD / "examples" / "feature-meter", *command[1:]], check=True, env=environment)
    expected = float(ours.numbers(settings["model"], [1, 2], tiny.rows(LENGTHS))["features"].abs().max())
    peaks = [line["peak"] for line in ours.metrics(tmp_path / "out") if line["node"] == "meter"]
    assert peaks == pytest.approx([expected] * 6, rel=1e-5)
    assert "| peak | 512 x 96 |" in subprocess.check_output(
        [ours.BINARY, "kernels", "list"], env=environment, text=True
    )
