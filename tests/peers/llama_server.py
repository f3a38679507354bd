"""llama.cpp's server, as xllamacpp embeds it, and its converter for targets.

As a program it stands in for `llama-server`, with those of its flags that the docs use.
"""

import argparse
import contextlib
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path

import source_packages

# The converter knows published tokenizers by a hash. Those of the tests split text as GPT-2's does.
CONVERT = """
import runpy, conversion.base
conversion.base.TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
runpy.run_path("convert_hf_to_gguf.py", run_name="__main__")
"""


def converted(model: Path, file: Path) -> Path:
    """A target in f32."""
    source = source_packages.llama_converter()
    arguments = [str(model), "--outtype", "f32", "--outfile", str(file)]
    subprocess.run([sys.executable, "-c", CONVERT, *arguments], cwd=source, check=True)
    return file


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


@contextlib.contextmanager
def started(command: list[str], port: int, **options: object) -> Iterator[str]:
    """Gives the address of any server once it is healthy, and kills it afterwards."""
    with subprocess.Popen(command, start_new_session=True, **options) as process:  # type: ignore[call-overload]
        try:
            while True:
                assert process.poll() is None, "the server has ended"
                with contextlib.suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            subprocess.run(["pkill", "-KILL", "-s", str(process.pid)])


def serving(target: Path, *flags: object, port: int | None = None) -> contextlib.AbstractContextManager[str]:
    port = port or free_port()
    return started([sys.executable, __file__, "-m", str(target), "--port", str(port), *map(str, flags)], port)


def main() -> None:
    import xllamacpp

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", required=True)
    parser.add_argument("-md")
    parser.add_argument("--spec-type", choices=["draft-dflash", "draft-dspark"])
    parser.add_argument("--spec-draft-n-max", type=int, default=3)
    parser.add_argument("--port", type=int, default=8080)
    parser.add_argument("--metrics", action="store_true")
    args = parser.parse_args()
    params = xllamacpp.CommonParams()
    params.model.path = args.m
    params.hostnames = ["127.0.0.1"]
    params.port = args.port
    params.endpoint_metrics = args.metrics
    params.n_ctx = 4096
    params.n_parallel = 4
    params.verbosity = 1
    # As exact as it can be: an f32 KV cache, and attention that rounds nothing.
    params.flash_attn_type = xllamacpp.llama_flash_attn_type.LLAMA_FLASH_ATTN_TYPE_DISABLED
    for part in (params, params.speculative.draft):
        part.cache_type_k = part.cache_type_v = xllamacpp.ggml_type.GGML_TYPE_F32
        part.cpuparams.n_threads = part.cpuparams_batch.n_threads = 1
    if args.spec_type:
        name = f"COMMON_SPECULATIVE_TYPE_{args.spec_type.upper().replace('-', '_')}"
        params.speculative.types = [getattr(xllamacpp.common_speculative_type, name)]
        params.speculative.draft.mparams.path = args.md
        params.speculative.draft.n_max = args.spec_draft_n_max
    _server = xllamacpp.Server(params)
    threading.Event().wait()


if __name__ == "__main__":
    main()
