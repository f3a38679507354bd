"""Sends a drafter's metrics to Weights & Biases. Its `params` go to `wandb.init`."""

import time
from pathlib import Path
from typing import Any

import dflash_plugin
import dflash_sink


class Wandb(dflash_sink.Sink):
    def open(self, run_id: str, name: str, settings: dict[str, Any]) -> int:
        import wandb

        # An offline run cannot be continued. It is written again in full, and `wandb sync` must not find the old one.
        folder = Path(self.folder)
        for old in folder.glob("wandb/offline-run-*"):
            (folder / "superseded").mkdir(exist_ok=True)
            old.rename(folder / "superseded" / f"{time.time_ns()}-{old.name}")
        usual: dict[str, Any] = {"project": "dflash-flow", "name": name, "config": settings}
        own: dict[str, Any] = {"id": run_id, "dir": folder, "resume": "allow"}
        self.run = wandb.init(**usual | self.params | own)
        return int(self.run.step) - 1

    def send(self, lines: list[dict[str, Any]]) -> None:
        for line in lines:
            self.run.log(dflash_sink.figures(line), step=line["step"], commit=True)

    def close(self) -> None:
        self.run.finish()


dflash_plugin.run(Wandb)
