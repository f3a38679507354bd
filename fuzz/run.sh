#!/usr/bin/env bash
# Fuzzes each parser for so many seconds: fuzz/run.sh 600 [rows pipeline plugin weights]. It needs a C++ compiler.
set -euo pipefail

# As cargo's wrapper of rustc, it adds libFuzzer's counters and Rust's own checks to this workspace's crates alone.
if [[ ${1##*/} == rustc ]]; then
    [[ " $* " == *" --crate-name dflash_"* || " $* " == *" --crate-name fuzz "* ]] || exec "$@"
    exec "$@" -Copt-level=1 -Cdebug-assertions -Coverflow-checks -Cpasses=sancov-module \
        -Cllvm-args=-sanitizer-coverage-{level=4,inline-8bit-counters,pc-table,trace-compares}
fi

script=$(realpath "$0")
cd "$(dirname "$script")/.."
seconds=$1
shift
(($#)) || set -- rows pipeline plugin weights
RUSTC_WORKSPACE_WRAPPER=$script cargo build --release --locked --workspace --features dflash-fuzz/libfuzzer --bin fuzz
build=${CARGO_TARGET_DIR:-target}
for parser; do
    corpus=$build/fuzz/$parser
    mkdir -p "$corpus"
    DFLASH_FUZZ=$parser DFLASH_FUZZ_CORPUS=$corpus "$build/release/fuzz" "$corpus" -max_total_time="$seconds" -timeout=20 \
        -max_len=16384 -artifact_prefix="$corpus-" -print_final_stats=1
done
