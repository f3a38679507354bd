# The workload W27 of docs/performance.md: Qwen3.6-27B's shapes with random weights, so only config.json is fetched.
# With --set queue=cpu the features go through pinned host memory.
extends: bench-qwen3-8b.yaml
vars:
  model: Qwen/Qwen3.6-27B
  queue: auto
output: runs/bench-qwen3.6-27b

nodes:
  target:
    params: {taps: [1, 16, 31, 46, 61]}
  pack:
    devices: ["${queue}"]
