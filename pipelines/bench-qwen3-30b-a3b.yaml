# The workload W30 of docs/performance.md: Qwen3-30B-A3B's shapes with random weights.
version: 1
vars:
  model: Qwen/Qwen3-30B-A3B
  device: cuda:0
  steps: 12
  precision: auto # or fp8
output: runs/bench-qwen3-30b-a3b
seed: 0
checkpoint: {every: never}

nodes:
  loader:
    kind: loader
    params:
      model: ${model}
      synthetic: 4096
      batch_size: 8
      steps: ${steps}
  target:
    kind: target-forward
    devices: ["${device}"]
    params:
      model: ${model}
      precision: ${precision}
      taps: [1, 12, 23, 34, 45]
      weights: random
  pack:
    kind: pack
    params: {block_size: 16, anchors: 512}
  drafter:
    kind: drafter-step
    devices: ["${device}"]
    params:
      precision: ${precision}
      layers: 5
      heads: 32
      kv_heads: 8
      head_dim: 128
      intermediate_size: 6144

edges:
  - {from: loader, to: target}
  - {from: target, to: pack}
  - {from: pack, to: drafter}
