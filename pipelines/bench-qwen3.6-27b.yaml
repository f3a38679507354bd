# The workload W27 of docs/performance.md: Qwen3.6-27B's shapes with random weights, so only config.json is fetched.
# With --set queue=cpu the features go through pinned host memory.
version: 1
vars:
  model: Qwen/Qwen3.6-27B
  device: cuda:0
  queue: auto
  steps: 12
  precision: auto # or fp8
output: runs/bench-qwen3.6-27b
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
      taps: [1, 16, 31, 46, 61]
      weights: random
  pack:
    kind: pack
    devices: ["${queue}"]
    params: {block_size: 16, anchors: 512}
  drafter:
    kind: drafter-step
    devices: ["${device}"]
    params:
      precision: ${precision}
      layers: 5

edges:
  - {from: loader, to: target}
  - {from: target, to: pack}
  - {from: pack, to: drafter}
