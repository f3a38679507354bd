"""Measures the loader on 100,000 and 1,000,000 rows of GSM8K: time to the first step, memory, and tokens a second."""

import argparse
import gzip
import itertools
import json
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import pyarrow.json
import pyarrow.parquet

BINARY = Path(os.environ.get("DFLASH_FLOW_BUILD", Path(__file__).parents[2] / "target" / "release")) / "dflash-flow"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def run(data: Path, steps: int) -> tuple[float, float, float]:
    """The seconds, peak megabytes and tokens a second of a pipeline that is a loader alone, on one thread."""
    pipeline, output = data.with_name("loader.yaml"), data.with_name("output")
    loader = {"kind": "loader", "params": {"model": MODEL, "data": str(data), "steps": steps, "batch_size": 32}}
    pipeline.write_text(json.dumps({"output": str(output), "nodes": {"loader": loader}}))
    start, peak = time.perf_counter(), 0.0
    environment = os.environ | {"RAYON_NUM_THREADS": "1"}
    with subprocess.Popen([BINARY, "run", pipeline, "--fresh"], env=environment, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()
            peak = max(peak, int(status[0]) * 1024 / 1e6 if status else 0)
            time.sleep(0.005)
    assert process.returncode == 0
    return time.perf_counter() - start, peak, json.loads((output / "summary.json").read_text())["tokens_per_s"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="GSM8K's test.jsonl")
    lines = parser.parse_args().gsm8k.read_bytes().splitlines(keepends=True)
    for rows in (100_000, 1_000_000):
        with tempfile.TemporaryDirectory() as folder:
            plain, packed, table = (Path(folder, f"rows.{kind}") for kind in ("jsonl", "jsonl.gz", "parquet"))
            plain.write_bytes(b"".join(itertools.islice(itertools.cycle(lines), rows)))
            with plain.open("rb") as source, gzip.open(packed, "wb", compresslevel=1) as sink:
                shutil.copyfileobj(source, sink)
            pyarrow.parquet.write_table(pyarrow.json.read_json(plain), table, use_dictionary=False)
            for file in (plain, packed, table):
                seconds, peak, _ = run(file, 1)
                print(f"{rows} rows, {file.name}: first step after {seconds:.1f} s, {peak:.0f} MB", flush=True)
            _, peak, rate = run(plain, 100)
            print(f"{rows} rows: {rate:.0f} tokens/s on one core, {peak:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
