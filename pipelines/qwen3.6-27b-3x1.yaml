# Qwen3.6-27B on four GPUs of 80 GB or more: three targets feed one drafter, which keeps up if rows have few anchors.
version: 1
vars:
  model: Qwen/Qwen3.6-27B
  data: ${here}/data/sample.jsonl # replace it: --set data=my-conversations.jsonl
  precision: auto # or fp8
output: runs/qwen3.6-27b-3x1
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
    devices: [cuda:0, cuda:1, cuda:2]
    params:
      model: ${model}
      precision: ${precision}
      taps: [1, 16, 31, 46, 61]
  pack:
    kind: pack
    devices: [cpu] # features wait in pinned host memory
    params: {block_size: 16, anchors: 256}
  drafter:
    kind: drafter-step
    devices: [cuda:3]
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
  - {from: pack, to: drafter, capacity: 32, bytes: 16GiB}
