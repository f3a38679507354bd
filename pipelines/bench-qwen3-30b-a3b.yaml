# The workload W30 of docs/performance.md: Qwen3-30B-A3B's shapes with random weights.
extends: bench-qwen3-8b.yaml
vars:
  model: Qwen/Qwen3-30B-A3B
output: runs/bench-qwen3-30b-a3b

nodes:
  target:
    params: {taps: [1, 12, 23, 34, 45]}
  drafter:
    params: {heads: 32, kv_heads: 8, head_dim: 128, intermediate_size: 6144}
