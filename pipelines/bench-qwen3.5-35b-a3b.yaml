# The workload W35 of docs/performance.md: Qwen3.5-35B-A3B's shapes with random weights.
extends: bench-qwen3-30b-a3b.yaml
vars:
  model: Qwen/Qwen3.5-35B-A3B
output: runs/bench-qwen3.5-35b-a3b

nodes:
  target:
    params: {taps: [1, 10, 19, 28, 37]}
