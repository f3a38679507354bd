"""For timing: answers every micro-batch with the same random bytes, as features in bf16."""

import random
from typing import Any

import dflash_plugin


class ConstantFeatures(dflash_plugin.Node):
    def describe(self) -> dict[str, Any]:
        return {"features": {"model": self.params["model"], "random": True}}

    def start(self) -> None:
        self.width = len(self.info["features"]["taps"]) * self.info["features"]["hidden_size"]
        self.values = memoryview(random.randbytes(2 * self.width) * self.info["rows"]["most_tokens"])

    def process(self, item: dflash_plugin.Item) -> dflash_plugin.Item:
        tokens = sum(len(row.input_ids) for row in item.rows)
        features = dflash_plugin.Tensor("bf16", [tokens, self.width], self.values[: 2 * tokens * self.width])
        return dflash_plugin.Item(item.rows, {"features": features})


dflash_plugin.run(ConstantFeatures)
