"""What the tests on a GPU share."""

import pytest

import ours
import references
import trained


@pytest.fixture(scope="session")
def settings(tmp_path_factory):
    """GSM8K against a small target trained on it. A step has two or three micro-batches."""
    folder, rows = tmp_path_factory.mktemp("gsm8k"), references.read_lines(ours.data("conversations/gsm8k_test.jsonl"))
    return {
        "model": trained.target(folder / "target", rows[:-100]),
        "data": ours.write_lines(folder / "rows.jsonl", rows[:-100]),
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
