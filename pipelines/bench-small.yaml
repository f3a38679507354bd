# The workload Small of docs/performance.md. Its data is the first 600 rows of GSM8K's test set.
version: 1
vars:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  data: gsm8k-600.jsonl
  device: cpu
output: runs/bench-small
seed: 0
checkpoint: {every: never}

nodes:
  loader:
    kind: loader
    params:
      model: ${model}
      data: ${data}
      batch_size: 4
      steps: 150
      shuffle: false
  target:
    kind: target-forward
    devices: ["${device}"]
    params:
      model: ${model}
      taps: [1, 14, 27]
  pack:
    kind: pack
    params: {block_size: 8, anchors: 32}
  drafter:
    kind: drafter-step
    devices: ["${device}"]
    params:
      layers: 2
      lr: 2.0e-3
      gamma: 4
      mask_token_id: 16

edges:
  - {from: loader, to: target}
  - {from: target, to: pack}
  - {from: pack, to: drafter}
