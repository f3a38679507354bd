"""What the tests on a GPU share."""

import os

import pytest
from filelock import FileLock

import ours
import references
import trained


@pytest.fixture(scope="session")
def settings(tmp_path_factory):
    """GSM8K against a small target trained on it. A step has two or three micro-batches."""
    folder = tmp_path_factory.getbasetemp()
    # pytest-xdist's workers share one.
    folder = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder
    with FileLock(folder / "gsm8k.lock"):
        if not (folder / "gsm8k.jsonl").exists():
            rows = references.read_lines(ours.data("conversations/gsm8k_test.jsonl"))[:-100]
            trained.target(folder / "gsm8k-target", rows)
            ours.write_lines(folder / "gsm8k.jsonl", rows)
    return {
        "model": folder / "gsm8k-target",
        "data": folder / "gsm8k.jsonl",
        "device": "cuda:0",
        "steps": 30,
        "loader.batch_size": 8,
        "loader.micro_batch_tokens": 768,
        "drafter.lr": 1e-3,
        "drafter.sliding_window": 48,
    }


@pytest.fixture(scope="session")
def plain(settings, tmp_path_factory):
    """The metrics of those settings as they are."""
    return ours.train(tmp_path_factory.mktemp("plain"), settings)
