"""`push` against a mock of the Hub, which huggingface_hub also writes to and reads from."""

import os
import subprocess
from pathlib import Path

import huggingface_hub
import pytest

import hub_mock
import ours
import tiny


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    """Fine-tuned from a folder, for a target in a folder, and measured."""
    folder = tmp_path_factory.mktemp("push")
    data = ours.write_lines(folder / "prompts.jsonl", [{"input_ids": row["ids"]} for row in tiny.rows([5] * 20)])
    settings = {"model": tiny.target(folder / "model", "llama"), "data": data, "device": "cpu", "steps": 4}
    ours.train(folder / "first", settings, "dflash.yaml")
    ours.train(folder / "run", settings | {"init": folder / "first" / "drafter"}, "adapt.yaml")
    return folder / "run" / "drafter"


def push(hub, *arguments, token=hub_mock.TOKEN):
    environment = os.environ | {"HF_ENDPOINT": hub.url, "HF_TOKEN": token, "HF_HUB_OFFLINE": "0"}
    return subprocess.run([ours.BINARY, "push", *arguments], env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("chunk", [10**9, 30_000])
def test_huggingface_hub_reads_back_what_was_pushed(chunk, export, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_XET", True)
    hub = hub_mock.Hub(chunk)
    api = huggingface_hub.HfApi(hub.url, hub_mock.TOKEN)
    # The mock takes the official client's upload too.
    other = os.urandom(100_000)
    api.create_repo("team/other")
    api.upload_file(path_or_fileobj=other, path_in_repo="other.bin", repo_id="team/other")
    assert hub.repos["team/other"]["files"] == {"other.bin": other}

    hub.outages = 1
    ran = push(hub, export, "team/drafter", "--private", "--base-model", "some/target")
    assert (ran.returncode, ran.stdout) == (0, f"{hub.url}/team/drafter\n"), ran.stderr
    files = {
        name: Path(api.hf_hub_download("team/drafter", name, cache_dir=tmp_path)).read_bytes()
        for name in hub.repos["team/drafter"]["files"]
    }
    assert set(files) == {"config.json", "model.safetensors", "README.md", "training.json"}
    assert all(files[name] == (export / name).read_bytes() for name in ("config.json", "model.safetensors"))
    assert len(files["model.safetensors"]) > 30_000 and api.model_info("team/drafter").private
    card = huggingface_hub.ModelCard(files["README.md"].decode())
    assert card.data.base_model == "some/target" and "in real decoding" in card.text and "team/drafter" in card.text
    assert not any(os.fsencode(export.parents[1].name) in data for data in files.values())


def test_what_must_not_be_published_is_refused(export):
    hub = hub_mock.Hub(10**9)
    named = [export, "team/drafter", "--base-model", "some/target"]
    assert "--base-model" in push(hub, export, "team/drafter").stderr
    wrong = push(hub, *named, token="hf_wrong")
    assert wrong.returncode == 1 and "HF_TOKEN" in wrong.stderr and "hf_wrong" not in wrong.stderr and not hub.repos
    hub.repos["team/drafter"] = {"private": False, "files": {}}
    assert "is public" in push(hub, *named, "--private").stderr and not hub.repos["team/drafter"]["files"]
    assert [push(hub, *named).returncode for _ in range(2)] == [0, 0]
