#!/usr/bin/env bash
# Builds the wheel for this machine's platform, in the folder given or in target/wheels. It needs `pip install maturin`.
set -euo pipefail
out=$(realpath -m "${1:-$(dirname "$0")/../target/wheels}")
cd "$(dirname "$0")/.."
maturin build --release --out "$out"
