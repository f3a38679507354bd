#!/usr/bin/env bash
# Builds a release archive for this machine's platform, in the folder given or in target/, and prints its path.
set -euo pipefail
out=$(realpath -m "${1:-$(dirname "$0")/../target}")
cd "$(dirname "$0")/.."

cargo build --release --locked --bin dflash-flow >&2
program=${CARGO_TARGET_DIR:-target}/release/dflash-flow
name=$("$program" --version | tr ' ' -)-$(uname -m)-linux
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

mkdir -p "$work/$name" "$out"
strip -o "$work/$name/dflash-flow" "$program"
git ls-files -z README.md 'LICENSE-*' docs pipelines | xargs -0 cp --parents -t "$work/$name"
tar -C "$work" --owner=0 --group=0 --sort=name -czf "$out/$name.tar.gz" "$name"
(cd "$out" && sha256sum "$name.tar.gz" >"$name.tar.gz.sha256")
echo "$out/$name.tar.gz"
