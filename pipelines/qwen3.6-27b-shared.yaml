# Qwen3.6-27B with a target and a drafter on every GPU. No GPU waits for another kind of work and no features are
# copied, so this balances best. Each GPU must hold both; docs/devices.md has the sizes.
version: 1
vars:
  model: Qwen/Qwen3.6-27B
  data: ${here}/data/sample.jsonl # replace it: --set data=my-conversations.jsonl
  devices: [cuda:0, cuda:1, cuda:2, cuda:3]
  precision: auto # or fp8
output: runs/qwen3.6-27b-shared
seed: 0

nodes:
  loader:
    kind: loader
    params:
      model: ${model}
      data: ${data}
      batch_size: 32
      max_length: 4096
      epochs: 6
  target:
    kind: target-forward
    devices: ${devices}
    params:
      model: ${model}
      precision: ${precision}
      taps: [1, 16, 31, 46, 61]
  pack:
    kind: pack
    params: {block_size: 16, anchors: 512}
  drafter:
    kind: drafter-step
    devices: ${devices}
    params:
      precision: ${precision}
      layers: 5
      lr: 6.0e-4
      schedule: cosine
      warmup: 0.04
      clip: 1.0
      gamma: 7

edges:
  - {from: loader, to: target}
  - {from: target, to: pack}
  - {from: pack, to: drafter}
