"""Runs any causal language model of transformers in place of target-forward.

Parameters: `model`; optionally `taps`, `dtype` (f32 or bf16; by default bf16 on a GPU) and `trust_remote_code`.
"""

import json
from pathlib import Path
from typing import Any

import dflash_plugin
import safetensors
import torch
import transformers

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}


def stored_names(model: str) -> list[str]:
    """The tensors in the model's safetensors files."""
    index = transformers.utils.cached_file(
        model, "model.safetensors.index.json", _raise_exceptions_for_missing_entries=False
    )
    if index:
        return list(json.loads(Path(index).read_text())["weight_map"])
    with safetensors.safe_open(transformers.utils.cached_file(model, "model.safetensors"), "pt") as file:
        return list(file.keys())


def stored_name(model: Any, weight: torch.Tensor, stored: list[str]) -> str:
    """A weight's name in the files, which may have another prefix, or hold only the weight that it is tied to."""
    names = [name for name, parameter in model.named_parameters(remove_duplicate=False) if parameter is weight]
    endings = [*names, *(".".join(name.split(".")[-2:]) for name in names)]
    for ending in endings:
        found = [name for name in stored if f".{name}".endswith(f".{ending}")]
        if len(found) == 1:
            return found[0]
    raise LookupError(f"the model's files have no tensor like {names[0]}")


def sizes(config: Any) -> dict[str, Any]:
    """What the drafter's defaults come from, under the keys of a Llama's config, and what changes the logits."""
    # Where layers differ in their sizes, as Gemma 4's do, those of the first one count.
    config = config.per_layer_config[0] if getattr(config, "is_heterogeneous", False) else config
    given = {
        key: getattr(config, key, None)
        for key in (
            *("model_type", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "head_dim"),
            *("num_key_value_heads", "vocab_size", "max_position_embeddings", "rms_norm_eps"),
            *("bos_token_id", "eos_token_id", "pad_token_id"),
            *("final_logit_softcapping", "logit_scale", "logits_scaling"),
        )
    }
    rope = getattr(config, "rope_parameters", None) or {}
    rope = rope.get("full_attention", rope)
    if rope.get("rope_type") not in ("llama3", "yarn"):
        rope = {"rope_theta": rope.get("rope_theta")}
    usual = {"intermediate_size": 4 * config.hidden_size, "rope_parameters": rope}
    return usual | {key: value for key, value in given.items() if value is not None}


class TransformersTarget(dflash_plugin.Node):
    def describe(self) -> dict[str, Any]:
        name, trust = self.params["model"], self.params.get("trust_remote_code", False)
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=trust)
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=trust)
        embedding, lm_head, stored = model.get_input_embeddings(), model.get_output_embeddings(), stored_names(name)
        if getattr(lm_head, "bias", None) is not None:
            raise ValueError("the model's LM head has a bias, which a drafter cannot be trained through")
        tables = {"embedding": embedding.weight, "head": lm_head.weight}
        features = {key: stored_name(model, weight, stored) for key, weight in tables.items()}
        own = {"model": name, "taps": self.params.get("taps"), "sizes": sizes(config.get_text_config())}
        return {"features": features | own | {"final_state": True}}

    def start(self) -> None:
        device = self.device if self.device.startswith("cuda") else "cpu"
        self.dtype = self.params.get("dtype", "f32" if device == "cpu" else "bf16")
        transformers.logging.disable_progress_bar()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(
            self.params["model"],
            dtype=DTYPES[self.dtype],
            device_map=device,
            trust_remote_code=self.params.get("trust_remote_code", False),
        )

    @torch.inference_mode()
    def process(self, item: dflash_plugin.Item) -> dflash_plugin.Item:
        taps, hidden = self.info["features"]["taps"], self.info["features"]["hidden_size"]
        # transformers gives the last state after the final norm.
        picked = [tap + 1 for tap in taps] + ([-1] if self.info["features"]["final_state"] else [])
        lengths = [len(row.input_ids) for row in item.rows]
        features = self.allocate(self.dtype, [sum(lengths), len(picked) * hidden])
        shared = torch.frombuffer(features.data, dtype=DTYPES[self.dtype]).view(sum(lengths), -1)
        for row, place in zip(item.rows, shared.split(lengths), strict=True):
            ids = torch.tensor([row.input_ids], device=self.model.device)
            states = self.model.base_model(ids, output_hidden_states=True, use_cache=False).hidden_states
            place.copy_(torch.cat([states[index][0] for index in picked], dim=-1))
        return dflash_plugin.Item(item.rows, {"features": features})


dflash_plugin.run(TransformersTarget)
