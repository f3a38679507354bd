"""The independent references (transformers, SpecForge, z-lab), loaded the way the comparisons need them."""

import importlib.util
import json
import runpy
import sys
import types
from pathlib import Path
from typing import Any

import torch
import transformers
from dflash import model as zlab

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def specforge() -> tuple[Any, Any]:
    """SpecForge's drafter class and training wrapper, without the serving stack that its packages import."""
    spec = importlib.util.find_spec("specforge")
    assert spec is not None and spec.submodule_search_locations
    root = Path(spec.submodule_search_locations[0])
    for folder in ["", "core", "modeling", "modeling/draft", "algorithms", "algorithms/common"]:
        package = types.ModuleType(".".join(["specforge", *Path(folder).parts]))
        package.__path__ = [str(root / folder)]
        package.__spec__ = spec
        sys.modules.setdefault(package.__name__, package)
    drafter = importlib.import_module("specforge.modeling.draft.dflash")
    training = importlib.import_module("specforge.algorithms.common.dflash_family_model")
    return drafter.DFlashDraftModel, training.OnlineDFlashModel


def speculators_loss(name: str) -> Any:
    """One of speculators' losses in plain PyTorch."""
    spec = importlib.util.find_spec("speculators")
    assert spec is not None and spec.origin
    # By its path, since the package imports a serving stack.
    return runpy.run_path(str(Path(spec.origin).parent / "losses" / "eager.py"))[name]


def load_target(model: str | Path) -> Any:
    """The target as transformers runs it, frozen."""
    target: Any = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    return target.eval().requires_grad_(False)


def load_export(folder: Path) -> Any:
    """An export through z-lab's loader, which must find every tensor and no other."""
    (name,) = json.loads((folder / "config.json").read_text())["architectures"]
    drafter, report = getattr(zlab, name).from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report
    return drafter.eval()


@torch.no_grad()
def features(target: Any, ids: torch.Tensor, taps: list[int]) -> torch.Tensor:
    """The concatenated taps for a batch of rows."""
    states = target.model(ids, output_hidden_states=True, use_cache=False).hidden_states
    return torch.cat([states[tap + 1] for tap in taps], dim=-1)


def speculate(drafter: Any, target: Any, prompt: list[int], tokens: int, stop: list[int] | None) -> Any:
    """z-lab's greedy loop, with its statistics."""
    zlab._cuda_time = lambda: 0.0  # they otherwise wait for a GPU
    return zlab.dflash_generate(drafter, target, torch.tensor([prompt]), tokens, stop, return_stats=True)


def acceptance_length(drafter: Any, target: Any, tokenizer: Any, questions: list[str], tokens: int = 64) -> float:
    """Tokens per target pass in z-lab's greedy loop, averaged over all rounds."""
    rounds: list[int] = []
    for question in questions:
        chat = [{"role": "user", "content": question}]
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        rounds += speculate(drafter, target, ids, tokens, [tokenizer.eos_token_id]).acceptance_lengths
    return sum(rounds) / len(rounds)


@torch.no_grad()
def behind_likeliest(target: Any, answers: list[dict[str, Any]]) -> torch.Tensor:
    """How far each token of the replies lies behind the target's likeliest, in deviations of the logits."""
    found = []
    for answer in answers:
        ids, mask = (torch.tensor(answer[key], device=target.device) for key in ("input_ids", "loss_mask"))
        logits = target(ids[None, :-1], use_cache=False).logits[0]
        behind = logits.max(-1).values - logits.gather(1, ids[1:, None])[:, 0]
        found.append((behind / logits.std(-1))[mask[1:] == 1])
    return torch.cat(found)


def read_lines(path: Path) -> list[dict[str, Any]]:
    """The rows of a JSON Lines file."""
    return [json.loads(line) for line in path.read_text().splitlines()]


def as_chat(row: dict[str, Any]) -> list[dict[str, str]]:
    """A GSM8K row as two messages."""
    return [{"role": "user", "content": row["question"]}, {"role": "assistant", "content": row["answer"]}]
