# The workload W8 of docs/performance.md: Qwen3-8B's shapes with random weights, so only config.json is fetched.
extends: train.yaml
vars:
  model: Qwen/Qwen3-8B
  device: cuda:0
  steps: 12
  precision: auto # or fp8
output: runs/bench-qwen3-8b
checkpoint: {every: never}

nodes:
  loader:
    params: {data: null, max_length: null, synthetic: 4096, batch_size: 8}
  target:
    params: {precision: "${precision}", taps: [1, 9, 17, 25, 33], weights: random}
  pack:
    params: {block_size: 16, anchors: 512}
  drafter:
    params: {precision: "${precision}", layers: 5, lr: null}
