"""What we write for other programs, read by those programs: Graphviz, Mermaid, TensorBoard, JSON Schema, a terminal."""

import json
import os
import pty
import re
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import jsonschema
import pytest
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import ours
import tiny

SHIPPED = sorted((ours.ROOT / "pipelines").glob("*.yaml"))
HOSTILE = 'a"b\\N <b>&amp; `c` %%{init: {}}%% $$x$$ ]|;#\nend\x1b'
SVG_TEXT = "{http://www.w3.org/2000/svg}text"


def graph(pipeline, form):
    return ours.output("graph", pipeline, "--format", form)


def texts(svg):
    return [element.text for element in ElementTree.fromstring(svg).iter(SVG_TEXT)]


def graphviz(pipeline, form):
    ran = subprocess.run(["dot", f"-T{form}"], input=graph(pipeline, "dot"), capture_output=True, text=True)
    assert (ran.returncode, ran.stderr) == (0, "")
    return ran.stdout


def mermaid(pipelines, folder):
    files = [folder / f"{number}.mmd" for number in range(len(pipelines))]
    for file, pipeline in zip(files, pipelines, strict=True):
        file.write_text(graph(pipeline, "mermaid"))
    printed = subprocess.check_output(["node", Path(__file__).with_name("mermaid.mjs"), *files], text=True)
    return [json.loads(line) for line in printed.splitlines()]


def extended(pipeline):
    """The nodes and edges of a file, with those that it inherits."""
    own = yaml.safe_load(pipeline.read_text())
    base = extended(pipeline.parent / own["extends"]) if "extends" in own else {"nodes": {}}
    changed = {name: node and base["nodes"].get(name, {}) | node for name, node in own.get("nodes", {}).items()}
    nodes = {name: node for name, node in (base["nodes"] | changed).items() if node}
    return {"nodes": nodes, "edges": own.get("edges") or base["edges"]}


def test_graphviz_and_mermaid_accept_every_shipped_pipeline(tmp_path):
    for pipeline, parsed in zip(SHIPPED, mermaid(SHIPPED, tmp_path), strict=True):
        file = extended(pipeline)
        arrows = len(file["edges"]) + sum("after" in node for node in file["nodes"].values())
        laid_out = json.loads(graphviz(pipeline, "json"))
        names = [one["label"].split("\\n")[0] for one in laid_out["objects"] if not one["name"].startswith("cluster")]
        assert (sorted(names), len(laid_out["edges"])) == (sorted(file["nodes"]), arrows)
        names = [label[0] for label in parsed["nodes"]]
        assert (sorted(names), len(parsed["edges"])) == (sorted(file["nodes"]), arrows)
        assert set(file["nodes"]) <= set(texts(graph(pipeline, "svg")))


def test_names_stay_text_and_drawing_runs_no_plugin(tmp_path):
    def node(side):
        return {"kind": "process", "params": {"command": ["touch", str(tmp_path / "ran")], side: {"p": HOSTILE}}}

    pipeline = tmp_path / "hostile.yaml"
    file = {"nodes": {"end": node("outputs"), "graph": node("inputs")}, "edges": [{"from": "end", "to": "graph"}]}
    pipeline.write_text(json.dumps(file))
    shown = HOSTILE.replace("\n", "\\n").replace("\x1b", "\\u{1b}")
    assert shown in texts(graphviz(pipeline, "svg")) and shown in texts(graph(pipeline, "svg"))
    assert json.loads(graph(pipeline, "json"))["edges"][0]["item"] == HOSTILE
    ((label,),) = (parsed["edges"] for parsed in mermaid([pipeline], tmp_path))
    assert " ".join(label).startswith(shown)  # It breaks long lines at spaces.
    assert "is valid" in ours.output("validate", pipeline) and not (tmp_path / "ran").exists()


def test_the_schema_takes_every_shipped_pipeline_and_finds_mistakes():
    schema = json.loads(ours.output("schema"))
    jsonschema.Draft7Validator.check_schema(schema)
    validator = jsonschema.Draft7Validator(schema)
    for pipeline in SHIPPED:
        validator.validate(yaml.safe_load(pipeline.read_text()))
    text = (ours.ROOT / "pipelines" / "train.yaml").read_text()
    for right, wrong in [
        ("lr:", "rate:"),
        ("layers: 2", "layers: 0"),
        ("kind: pack", "kind: pak"),
        ("to: pack", "t: a"),
    ]:
        assert right in text and not validator.is_valid(yaml.safe_load(text.replace(right, wrong))), wrong


@pytest.fixture
def settings(tmp_path):
    rows = [{"input_ids": row["ids"], "loss_mask": [1] * len(row["ids"])} for row in tiny.rows([20] * 30)]
    data = ours.write_lines(tmp_path / "rows.jsonl", rows)
    return {"model": tiny.target(tmp_path / "model", "llama"), "data": data, "device": "cpu", "loader.holdout": 4}


def test_tensorboard_reads_our_scalars_once_each_after_a_resume(settings, tmp_path):
    ours.train(tmp_path / "out", settings | {"steps": 5, "checkpoint": {"every": 3}})
    (tmp_path / "out" / "checkpoints" / "step-5" / "state.json").unlink()
    lines = ours.train(tmp_path / "out", settings | {"steps": 9})
    events = EventAccumulator(str(tmp_path / "out")).Reload()
    assert [line["step"] for line in lines] == list(range(1, 10))
    for key in ["loss", "accuracy", "acceptance", "lr", "grad_norm", "tokens_per_s", "eval_acceptance"]:
        found = events.Scalars(f"drafter/{key}")
        assert [event.step for event in found] == [line["step"] for line in lines]
        assert [event.value for event in found] == pytest.approx([line[key] for line in lines], rel=1e-6)


def test_a_terminal_gets_the_live_graph(settings, tmp_path):
    reader, writer = pty.openpty()
    command = ours.command("train.yaml", tmp_path / "out", settings | {"steps": 400})
    with subprocess.Popen(command, stderr=writer, stdout=subprocess.DEVNULL, env=os.environ | {"TERM": "xterm"}):
        os.close(writer)
        shown = subprocess.run(["cat"], stdin=reader, capture_output=True).stdout.decode()
    for pattern in [r"target +\[[# ]+\] busy +\d+% +starved", r"-> drafter \[[# ]+\] \d/2 blocks", "<- limits"]:
        assert len(re.findall(pattern, shown)) > 1, shown
    assert re.search(r"\d+ tokens/s +\w+ left +loss [\d.]+ +acceptance", shown) and "The limiting stage is" in shown
