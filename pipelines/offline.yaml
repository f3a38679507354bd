# Offline training: one stage stores the features of one epoch, and the next trains on them with no target loaded.
# To train again on stored features, keep the second stage alone and point `folder` at them.
version: 1
vars:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  data: ${here}/data/sample.jsonl
  device: auto
  epochs: 6
output: runs/offline
seed: 0

nodes:
  loader:
    kind: loader
    params:
      model: ${model}
      data: ${data}
      batch_size: 4
      max_length: 1024
      epochs: 1
  target:
    kind: target-forward
    devices: ["${device}"]
    params:
      model: ${model}
  features:
    kind: feature-write

  reader:
    kind: feature-read
    after: features
    params:
      folder: {from: features}
      epochs: ${epochs}
  pack:
    kind: pack
    params: {block_size: 8, anchors: 32}
  drafter:
    kind: drafter-step
    devices: ["${device}"]
    params:
      layers: 2
      lr: 2.0e-3

edges:
  - {from: loader, to: target}
  - {from: target, to: features}
  - {from: reader, to: pack}
  - {from: pack, to: drafter}
