# The workload W8 of docs/performance.md: Qwen3-8B's shapes with random weights, so only config.json is fetched.
version: 1
vars:
  model: Qwen/Qwen3-8B
  device: cuda:0
  steps: 12
  precision: auto # or fp8
output: runs/bench-qwen3-8b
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
      taps: [1, 9, 17, 25, 33]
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

edges:
  - {from: loader, to: target}
  - {from: target, to: pack}
  - {from: pack, to: drafter}
