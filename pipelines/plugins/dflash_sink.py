"""What sinks of metrics share: each step reaches the service once, and training never waits for it."""

import json
import threading
import time
import traceback
from pathlib import Path
from typing import Any

import dflash_plugin

Figures = dict[str, float]
# After a failure a sink rests for so many seconds, and then sends all that the service lacks.
REST = 30
# How long the end of a run waits for the last steps.
LAST_WAIT = 120


def figures(line: dict[str, Any]) -> Figures:
    """The numbers in a line of metrics. Those by slot count from 1."""
    flat = {key: value for key, value in line.items() if key not in ("step", "time")}
    for key, values in line.items():
        if isinstance(values, list):
            flat |= {f"{key}/{slot}": value for slot, value in enumerate(values, 1)}
    return {key: value for key, value in flat.items() if isinstance(value, int | float)}


class Sink(dflash_plugin.Node):
    """Override `open`, `send` and `close`. They run on a thread of their own, and may raise.

    The lines come from the run's metrics.jsonl, so what a kill or a failure kept from the service is sent later.
    """

    def open(self, run_id: str, name: str, settings: dict[str, Any]) -> int:
        """Finds or makes the service's run, and gives the last step that it holds."""
        raise NotImplementedError

    def send(self, lines: list[dict[str, Any]]) -> None:
        """Sends further steps, in order."""
        raise NotImplementedError

    def close(self) -> None:
        """Ends the service's run."""

    def start(self) -> None:
        self._drafter: str | None = None
        self._news = threading.Event()
        self._ending = threading.Event()
        self._thread = threading.Thread(target=self._serve, daemon=True)

    def process(self, item: dflash_plugin.Item) -> None:
        if self._drafter is None:
            self._drafter = item.data["node"]
            self._thread.start()
        self._news.set()

    def finish(self) -> None:
        if self._drafter is None:
            # A resumed run that has no step left may still owe the service its last ones.
            edges = self._summary()["graph"]["edges"]
            source = next(edge["from"] for edge in edges if edge["to"].split(".")[0] == self.name)
            self.process(dflash_plugin.Item(data={"node": source.split(".")[0]}))
        self._ending.set()
        self._news.set()
        self._thread.join(LAST_WAIT)
        if self._thread.is_alive():
            print(f"the service has not answered for {LAST_WAIT} s, so it lacks the last steps")

    def _summary(self) -> dict[str, Any]:
        return dict(json.loads((Path(self.folder).parent / "summary.json").read_text()))

    def _run_id(self) -> str:
        """The same after a resume, and new when the stage starts over, since its folder is then moved aside."""
        path = Path(self.folder) / "run-id"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.with_suffix(".partial").write_text(f"{time.time_ns():x}")
            path.with_suffix(".partial").rename(path)
        return path.read_text()

    def _serve(self) -> None:
        while True:
            is_last_try = self._ending.is_set()
            try:
                return self._follow()
            except Exception as error:
                cause = "".join(traceback.format_exception_only(error)).strip()
                print(f"metrics are not being sent, and training goes on: {cause}")
                if is_last_try or isinstance(error, ImportError):
                    return None
                self._ending.wait(REST)

    def _follow(self) -> None:
        output = Path(self.folder).parent
        nodes = self._summary()["settings"]["nodes"]
        # A plugin's parameters may hold a secret.
        settings = {name: node["params"] for name, node in nodes.items() if node["kind"] != "process"}
        sent = self.open(self._run_id(), f"{output.resolve().name}/{self._drafter}", settings)
        with (output / "metrics.jsonl").open("rb") as file:
            rest = b""
            while True:
                is_last = self._ending.is_set()
                self._news.clear()
                *whole, rest = (rest + file.read()).split(b"\n")
                lines = [line for line in map(json.loads, whole) if line["node"] == self._drafter]
                if new := [line for line in lines if line["step"] > sent]:
                    self.send(new)
                if is_last:
                    return self.close()
                if not self._ending.is_set():
                    self._news.wait()
