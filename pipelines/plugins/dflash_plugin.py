"""Makes a Python class a node of dflash-flow. It needs Python 3.10 and nothing else.

    import dflash_plugin

    class Short(dflash_plugin.Node):
        def process(self, item):
            item.rows = [row for row in item.rows if len(row.input_ids) <= self.params["longest"]]
            return item

    dflash_plugin.run(Short)

What the plugin prints goes to the run's log. docs/plugins.md describes the protocol that this file speaks.
"""

import json
import math
import mmap
import os
import select
import signal
import sys
import threading
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, BinaryIO

PROTOCOL = 1
SIZES = {"u8": 1, "bf16": 2, "f16": 2, "f32": 4, "i32": 4, "u32": 4, "f64": 8, "i64": 8}
ALIGNMENT = 64


@dataclass
class Row:
    """A row of data. Its epoch and number decide its anchors."""

    number: int
    input_ids: list[int]
    loss_mask: list[int]
    epoch: int = 0


@dataclass
class Tensor:
    """Row-major bytes, for `numpy.frombuffer` or `torch.frombuffer`. One in shared memory lasts until the call ends."""

    dtype: str
    shape: Sequence[int]
    data: Any
    # Set by `Node.allocate`: where it already lies in the memory that the engine reads.
    offset: int | None = None


@dataclass
class Item:
    """Rows; features, which are rows with the tensor `features`; or anything else, for another plugin."""

    rows: list[Row] = field(default_factory=list)
    tensors: dict[str, Tensor] = field(default_factory=dict)
    data: Any = None


class _Memory:
    """A file of shared memory. Its writer makes it longer as needed."""

    def __init__(self, path: str) -> None:
        self.file = os.open(path, os.O_RDWR)
        self.map = memoryview(b"")
        self.used = 0

    def view(self, offset: int, length: int) -> memoryview:
        if offset + length > len(self.map):
            self.map = memoryview(mmap.mmap(self.file, 0))
        return self.map[offset : offset + length]

    def allocate(self, dtype: str, shape: Sequence[int]) -> Tensor:
        offset, length = -(-self.used // ALIGNMENT) * ALIGNMENT, SIZES[dtype] * math.prod(shape)
        self.used = offset + length
        if self.used > len(self.map):
            # Reserved, so that a lack of memory is an error here and not a crash on the first write.
            os.posix_fallocate(self.file, 0, self.used)
        return Tensor(dtype, shape, self.view(offset, length), offset)


class Node:
    """Override `process`, or in a node without inputs `next_step`. All else is optional."""

    # The node's name, its `params`, this replica's device, the run's seed, and the folder for its own files.
    name: str
    params: dict[str, Any]
    device: str
    seed: int
    folder: str
    replica: int
    replicas: int
    rank: int
    ranks: int
    # From `start` on: `steps`, and `rows` and `features` as the nodes after this one expect them.
    info: dict[str, Any]
    # The step being worked on, from 1, and whether its items are for "train" or for "eval".
    step: int = 0
    kind: str = "train"
    # Any small JSON value. It is in every checkpoint, and is put back before a resumed run goes on.
    state: Any = None

    _outputs: list[str]
    _memory: _Memory

    def describe(self) -> dict[str, Any]:
        """What the outputs hold, where that is not what the first input does. Called before anything loads."""
        return {}

    def start(self) -> None:
        """Loads whatever the node needs."""

    def process(self, item: Item) -> Item | Sequence[Item] | None:
        """Answers an item of the first input with items for the first output."""
        raise NotImplementedError("a node with inputs must define process")

    def process_ports(self, inputs: dict[str, list[Item]]) -> dict[str, list[Item]]:
        """Like `process`, for a node with several inputs or outputs, each under its name."""
        answers = [self.process(item) or [] for item in next(iter(inputs.values()))]
        items = [item for answer in answers for item in ([answer] if isinstance(answer, Item) else answer)]
        return dict.fromkeys(self._outputs[:1], items)

    def next_step(self) -> Sequence[Item] | None:
        """A source's micro-batches for the first output in `self.step`, or None at its end."""
        raise NotImplementedError("a node without inputs must define next_step")

    def mark(self) -> dict[str, Any] | None:
        """Ends a step. Figures that it returns go to metrics.jsonl."""
        return None

    def finish(self) -> None:
        """Ends a run in which all before this node went well."""

    def allocate(self, dtype: str, shape: Sequence[int]) -> Tensor:
        """A tensor to fill and return from this call, which then need not be copied."""
        return self._memory.allocate(dtype, shape)


class _Session:
    """Answers the engine's calls, each with the method of its name."""

    def __init__(self, node: Node) -> None:
        self.node = node

    def hello(self, call: dict[str, Any]) -> dict[str, Any]:
        for key in ("name", "params", "device", "seed", "folder", "replica", "replicas", "rank", "ranks"):
            setattr(self.node, key, call[key])
        self.inputs, self.node._outputs = ([port["name"] for port in call[side]] for side in ("inputs", "outputs"))
        self.memory, self.node._memory = (_Memory(call["memory"][side]) for side in ("input", "output"))
        return {"protocol": PROTOCOL}

    def describe(self, _: dict[str, Any]) -> dict[str, Any]:
        return self.node.describe()

    def start(self, call: dict[str, Any]) -> None:
        self.node.info = {key: call[key] for key in ("steps", "rows", "features")}
        self.node.start()

    def resume(self, call: dict[str, Any]) -> None:
        self.node.state = call["state"]

    def process(self, call: dict[str, Any]) -> dict[str, Any]:
        self.node.kind = call["kind"]
        inputs = {name: [*map(self.read, items)] for name, items in zip(self.inputs, call["inputs"], strict=True)}
        outputs = self.node.process_ports(inputs)
        if unknown := set(outputs) - set(self.node._outputs):
            raise KeyError(f"the pipeline declares no output {unknown.pop()!r}")
        return {"outputs": [[*map(self.write, outputs.get(name, []))] for name in self.node._outputs]}

    def next(self, _: dict[str, Any]) -> dict[str, Any]:
        items = self.node.next_step()
        return {"envelopes": None if items is None else [[[self.write(item)]] for item in items]}

    def mark(self, _: dict[str, Any]) -> dict[str, Any]:
        return {"metrics": self.node.mark(), "state": self.node.state}

    def finish(self, _: dict[str, Any]) -> None:
        self.node.finish()

    def read(self, item: dict[str, Any]) -> Item:
        def tensor(dtype: str, shape: list[int], offset: int) -> Tensor:
            return Tensor(dtype, shape, self.memory.view(offset, SIZES[dtype] * math.prod(shape)))

        tensors = {name: tensor(**shared) for name, shared in item["tensors"].items()}
        return Item([Row(**row) for row in item["rows"]], tensors, item["data"])

    def write(self, item: Item) -> dict[str, Any]:
        def shared(tensor: Tensor) -> dict[str, Any]:
            if tensor.offset is None:
                given, tensor = memoryview(tensor.data).cast("B"), self.node.allocate(tensor.dtype, tensor.shape)
                if len(given) != len(tensor.data):
                    raise ValueError(f"{len(given)} bytes are no {tensor.dtype} of the shape {list(tensor.shape)}")
                tensor.data[:] = given
            return {"dtype": tensor.dtype, "shape": list(tensor.shape), "offset": tensor.offset}

        rows = [vars(row) | {"loss_mask": [*map(int, row.loss_mask)]} for row in item.rows]
        return {"rows": rows, "tensors": {name: shared(one) for name, one in item.tensors.items()}, "data": item.data}

    def answer(self, call: dict[str, Any]) -> dict[str, Any]:
        self.node.step = call.get("step", self.node.step)
        reply = getattr(self, call["call"])(call) or {}
        self.node._memory.used = 0
        return reply | {"id": call["id"]}


def _take_pipes() -> tuple[BinaryIO, BinaryIO]:
    """Moves the protocol out of reach of `print`, `input` and the libraries that the plugin loads."""
    pipes = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    return pipes


def _die_with_engine(replies: BinaryIO) -> None:
    """Nobody reads the replies once the engine has been killed, and then a plugin at work must not linger."""
    poll = select.poll()
    poll.register(replies, select.POLLERR)
    poll.poll()
    os.killpg(0, signal.SIGKILL)


_PIPES = _take_pipes() if os.environ.pop("DFLASH_FLOW_PLUGIN", None) else None


def run(node: type[Node]) -> None:
    """Serves the engine until it has no more calls."""
    if _PIPES is None:
        sys.exit("This is a plugin: name it as the command of a `process` node, and let dflash-flow start it.")
    calls, replies = _PIPES
    # Schedulers signal every process of a job, and the engine needs its plugins until it has saved.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    session = _Session(node())
    threading.Thread(target=_die_with_engine, args=[replies], daemon=True).start()
    for line in calls:
        call, failed = json.loads(line), False
        try:
            reply = json.dumps(session.answer(call), allow_nan=False)
        except Exception as error:
            traceback.print_exc()
            reply, failed = json.dumps({"id": call["id"], "error": f"{type(error).__name__}: {error}"}), True
        replies.write(reply.encode() + b"\n")
        replies.flush()
        if failed:
            sys.exit(1)
